"""Pooling behind a convolution on JAX, where stock ops may take the kernels' place."""

import logging

import numpy as np
import pytest

from keras_pooling import ops
from tests import reference
from tests.conformance import agree, data, inf, nan
from tests.frameworks import JAX

CHAINS = {
    "bias": lambda nn, x: x + 0.5,
    "scaled": lambda nn, x: x * -2,
    "tanh": lambda nn, x: nn.tanh(x),
}
POOLS = {
    "max": ("max_pool", {}),
    "max, skipping NaN": ("max_pool", {"propagate_nans": False}),
    "padded max": ("max_pool", {"padding": "same"}),
    "padded average": ("average_pool", {"padding": "same"}),
}


def convolved(x, channels=32):
    """Copies or doubles the one channel of `x`, so that special values reach the pooling."""
    kernel = np.resize(np.float32([1, 2]), (1, 1, 1, channels))
    layouts = "NHWC", "HWIO", "NHWC"
    return JAX.module.lax.conv_general_dilated(x, kernel, (1, 1), "VALID", None, None, layouts)


def special(size):
    rng = np.random.default_rng(0)
    x = data(rng, (4, size, size, 1), "float32")
    for value, share in ((-inf, 0.4), (inf, 0.05), (nan, 0.1)):
        x[rng.random(x.shape) < share] = value
    return x


def engines(caplog, function, x):
    with caplog.at_level(logging.DEBUG, "keras_pooling"):
        caplog.clear()
        result = JAX.module.jit(function)(x)
    ours = (record for record in caplog.records if record.name == "keras_pooling")
    return result, {record.getMessage().partition(":")[0] for record in ours}


def fused():
    return {"portable" if JAX.module.__version_info__ >= (0, 10) else "numba"}


@pytest.mark.parametrize("chain", CHAINS)
@pytest.mark.parametrize("pool", POOLS)
@pytest.mark.parametrize("size", [3, 24, 25])  # XLA fuses only the larger two
def test_results_are_those_of_the_reference(chain, pool, size, caplog):
    (name, options), x = POOLS[pool], special(size)

    def before(x):
        return CHAINS[chain](JAX.module.nn, convolved(x))

    y, found = engines(caplog, lambda x: getattr(ops, name)(before(x), 2, **options), x)
    assert found == (fused() if options.get("propagate_nans", True) else {"numba"})
    wanted = getattr(reference, name)(np.asarray(before(x)), 2, **options).values
    agree(f"{chain}, {pool}", np.asarray(y), wanted, 1e-6)


def test_the_kernels_serve_where_nothing_would_fuse(caplog):
    jax, x = JAX.module, special(8)
    for function in (
        lambda x: ops.max_pool(x + 1, 2),
        lambda x: read_again_later(jax.nn, x, lambda y: ops.max_pool(y, 2)),
        lambda x: ops.max_pool(convolved(x, 16), 2),
        lambda x: ops.max_pool(convolved(x), 3, 2),
        lambda x: ops.max_pool(jax.nn.leaky_relu(convolved(x)), 2),
        lambda x: ops.max_pool(jax.numpy.maximum(convolved(x), 1), 2),
        jax.grad(lambda x: ops.average_pool(jax.nn.relu(convolved(x)), 2).std()),
    ):
        assert engines(caplog, function, x)[1] == {"numba"}


def test_two_poolings_of_one_shape_each_get_their_own_route(caplog):
    def both(x):
        return ops.max_pool(convolved(x), 2), ops.max_pool(x.repeat(32, 3), 2)

    (first, second), found = engines(caplog, both, special(8))
    assert found == fused() | {"numba"}
    np.testing.assert_array_equal(first[..., ::2], second[..., ::2])


def block(x, kernel=None):
    if kernel is None:
        kernel = np.random.default_rng(0).random((1, 1, x.shape[3], 32), "float32") / x.shape[3]
    layouts = "NHWC", "HWIO", "NHWC"
    return JAX.module.lax.conv_general_dilated(x, kernel, (1, 1), "VALID", None, None, layouts)


def with_two_nans(size):
    x = data(np.random.default_rng(0), (4, size, size, 1), "float32")
    x[0, 5, 9] = x[2, 20, 3] = nan
    return x


def eagerly(function, x):
    with JAX.module.disable_jit():
        return JAX.module.tree.map(np.asarray, function(JAX.tensor(x)))


@pytest.mark.parametrize("op", [ops.max_pool, ops.average_pool, ops.min_pool])
@pytest.mark.parametrize("size", [32, 27])
def test_a_fused_relu_may_lose_nan_and_changes_no_other_window(op, size):
    def function(x):
        return op(JAX.module.nn.relu(block(x)), 2)

    y, wanted = (
        JAX.module.jit(function)(with_two_nans(size)),
        eagerly(function, with_two_nans(size)),
    )
    is_fused = op is not ops.min_pool
    agree("others", np.asarray(y), np.ma.masked_invalid(wanted) if is_fused else wanted, 1e-5)


def read_again_later(nn, x, pool):
    y = nn.relu(block(x))
    return pool(y), block(y)


def read_again_through_an_alias(nn, x, pool):
    y = nn.relu(block(x))
    return pool(JAX.module.lax.stop_gradient(y)), y


KEEP_NAN = {
    "a skip connection": lambda nn, x, pool: [pool(block(x[::-1]) + nn.relu(block(x)) + x)],
    "a later reader": read_again_later,
    "an alias": read_again_through_an_alias,
    "a result of the program": lambda nn, x, pool: (pool(y := nn.relu(block(x))), y),
    "a kernel of equal weights": lambda nn, x, pool: [
        pool(nn.relu(block(x.repeat(32, 3), JAX.module.numpy.full((1, 1, 32, 32), 1 / 32))))
    ],
    "in the caller": lambda nn, x, pool: [JAX.module.jit(pool)(nn.relu(block(x)))],
}


@pytest.mark.parametrize("model", KEEP_NAN)
@pytest.mark.parametrize("op", [ops.max_pool, ops.average_pool])
@pytest.mark.parametrize("size", [32, 27])
def test_a_nan_that_reaches_the_pooling_is_kept(model, op, size):
    def function(x):
        return KEEP_NAN[model](JAX.module.nn, x, lambda y: op(y, 2))

    x = with_two_nans(size)
    for y, wanted in zip(JAX.module.jit(function)(x), eagerly(function, x), strict=True):
        assert np.isnan(wanted).any()
        agree(model, np.asarray(y), wanted, 1e-5)


def test_the_ops_before_a_pooling_are_left_as_they_are():
    jax, x = JAX.module, np.full((1, 24, 24, 1), 32, "float32")

    def before(x):
        return block(jax.nn.relu(x.astype("float8_e4m3fn")).astype("float32"))

    y = jax.jit(lambda x: ops.max_pool(before(x), 2))(x)
    agree("float8", np.asarray(y), np.asarray(jax.jit(before)(x))[:, ::2, ::2])
