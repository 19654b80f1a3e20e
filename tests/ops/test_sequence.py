"""`sequence_pool`, and the global and pyramid ops that it shares its masks with."""

import functools

import numpy as np
import pytest

from keras_pooling import ops
from tests import reference
from tests.conformance import data, inf, nan, numpy_dtype
from tests.frameworks import EAGER, GRAPH, JIT, NUMPY, TENSORFLOW, TORCH, XLA

MODES = tuple(reference.SEQUENCE_MODES)
SELECTING = ("max", "min", "first", "last")
MASK = np.array([[1, 1, 1, 0, 0, 0], [0, 0, 1, 0, 1, 1], [0] * 6, [1] * 6, [0, 0, 0, 1, 0, 0]])
KEPT = MASK.astype(bool)
X = data(np.random.default_rng(0), (5, 6, 3), "float32", "distinct")
PADDED = np.where(KEPT[..., None], X, np.float32(nan))
ADAPTERS = (NUMPY, TENSORFLOW, TORCH, GRAPH, XLA, JIT)
each_adapter = pytest.mark.parametrize("adapter", ADAPTERS, ids=repr)
differentiable = pytest.mark.parametrize("adapter", ADAPTERS[1:], ids=repr)


def slopes(function, x, dy, step=1e-6):
    """The gradient of a NumPy function, by central differences."""
    dx = np.zeros(x.shape)
    for cell in np.ndindex(x.shape):
        nudge = np.zeros(x.shape)
        nudge[cell] = step
        dx[cell] = np.sum((function(x + nudge) - function(x - nudge)) * dy) / (2 * step)
    return dx


def check(adapter, pool, wanted, x, *others):
    """`wanted` computes on the host what `pool` should, from `x` alone."""
    values = wanted(x)
    if adapter.differentiable:
        dy = data(np.random.default_rng(1), values.shape, "float32")
        (y,), dx = adapter.vjp(pool, dy, x, *others)
        np.testing.assert_allclose(dx, slopes(wanted, x, dy), 1e-4, 1e-4)
    else:
        (y,) = adapter.call(pool, x, *others)
    np.testing.assert_allclose(y, values.astype("float32"), 1e-5, 1e-6, strict=True)


@pytest.mark.each_value(2)
@each_adapter
@pytest.mark.parametrize("layout", ["channels_last", "channels_first"])
@pytest.mark.parametrize("masked", [True, False])
def test_every_mode_equals_the_reference(adapter, layout, masked):
    x = PADDED if masked else X
    check(
        adapter,
        lambda x, mask: ops.sequence_pool(x, MODES, layout, mask=mask if masked else None),
        lambda x: reference.sequence_pool(x, MODES, layout, KEPT if masked else None),
        x if layout == "channels_last" else np.moveaxis(x, 2, 1).copy(),
        MASK.astype("int32"),
    )


@each_adapter
def test_weights_count_and_get_their_gradient(adapter):
    modes, weights = ("std", "sum", "mean"), np.where(KEPT, abs(X[..., 0]) + 0.1, np.float32(nan))

    def wanted(x, weights):
        samples = list(zip(x.astype(float), weights.astype(float), KEPT))
        rows = [
            [reference.weighted_statistics(x[k], w[k], m) for m in modes] for x, w, k in samples
        ]
        return np.reshape(rows, (5, -1))

    def pool(x, weights):
        return ops.sequence_pool(x, modes, mask=MASK, weights=weights)

    check(adapter, pool, lambda x: wanted(x, weights), PADDED, weights)
    check(adapter, lambda w, x: pool(x, w), lambda w: wanted(PADDED, w), weights, PADDED)


def test_weights_that_sum_to_zero_give_zeros():
    assert not ops.sequence_pool(X, ("mean", "std"), weights=np.zeros((5, 6))).any()


@differentiable
def test_deviation_is_accurate_far_from_zero_and_flat_where_constant(adapter):
    x = np.stack([1e4 + np.arange(300) % 7 / 64, np.full(300, 0.1)], 1)[None].astype("float32")
    (y,), dx = adapter.vjp(lambda x: ops.sequence_pool(x, "std"), np.ones((1, 2), "float32"), x)
    np.testing.assert_allclose(y, [[x[0, :, 0].astype(float).std(), 0]], 1e-4)
    assert not dx[..., 1].any()


@pytest.mark.parametrize("adapter", EAGER, ids=repr)
@pytest.mark.parametrize("dtype", ["bool", "uint8", "int8", "uint32", "int64", "bfloat16"])
@pytest.mark.parametrize("mask", [KEPT, None], ids=["masked", "whole"])
def test_selecting_modes_are_exact_in_the_input_type(adapter, dtype, mask):
    x = data(np.random.default_rng(0), X.shape, dtype)
    wanted = np.zeros((5, 4, 3), x.dtype)
    for number, kept in enumerate(np.ones_like(KEPT) if mask is None else mask):
        if kept.any():
            wanted[number] = [reference.SEQUENCE_MODES[m](x[number, kept]) for m in SELECTING]
    (y,) = adapter.call(lambda x: ops.sequence_pool(x, SELECTING, mask=mask), x)
    np.testing.assert_array_equal(y, wanted.reshape(5, -1), strict=True)
    (y,) = adapter.call(lambda x: ops.sequence_pool(x, ["max", "mean"], mask=mask), x)
    mean = "float64" if adapter.name == "numpy" and x.itemsize >= 4 else "float32"
    assert y.dtype == numpy_dtype(dtype if dtype == "bfloat16" else mean)


@pytest.mark.parametrize("adapter", EAGER, ids=repr)
def test_an_empty_batch_gives_an_empty_result(adapter):
    (y,) = adapter.call(lambda x, m: ops.sequence_pool(x, MODES, mask=m), X[:0], KEPT[:0])
    assert y.shape == (0, 27)


def test_a_step_is_no_view_of_the_input():
    assert not np.shares_memory(ops.sequence_pool(X, "first"), X)


@each_adapter
@pytest.mark.parametrize("name", ["max", "min", "average"])
def test_global_ops_take_a_mask_of_cells(adapter, name):
    reduce = functools.partial(getattr(np, name), axis=0)
    check(
        adapter,
        lambda x, mask: getattr(ops, f"global_{name}_pool")(x, mask=mask, keepdims=True),
        lambda x: reference.global_pool(x, reduce, KEPT)[:, None, None],
        PADDED.reshape(5, 2, 3, 3),
        KEPT.reshape(5, 2, 3),
    )


@differentiable
def test_a_kept_infinity_gets_the_gradient_of_a_minimum(adapter):
    x, dy = np.array([[[-5], [inf], [inf]]], "float32"), np.ones((1, 1), "float32")
    (y,), dx = adapter.vjp(lambda x: ops.global_min_pool(x, mask=[[0, 1, 1]]), dy, x)
    assert (y.item(), dx.ravel().tolist()) == (inf, [0, 1, 0])


@each_adapter
def test_generalized_mean_takes_an_exponent_for_each_channel(adapter):
    x, p = abs(PADDED) + 0.1, np.array([1, 2.5, 6], "float32")

    def wanted(x, p):
        return reference.global_pool(x, functools.partial(reference.generalized_mean, p=p), KEPT)

    def pool(x, p):
        return ops.generalized_mean_pool(x, p, mask=MASK)

    check(adapter, pool, lambda x: wanted(x, p.astype(float)), x, p)
    check(adapter, lambda p, x: pool(x, p), lambda p: wanted(x, p.astype(float)), p, x)


@each_adapter
def test_a_pyramid_that_follows_its_mask_ignores_the_padding(adapter):
    def wanted(x):
        levels = [reference.adaptive_max_pool(x[:, 1:5], n).values for n in (1, 3)]
        return np.concatenate(levels, 1).reshape(5, -1)

    mask = [[0, 1, 1, 1, 1, 0]] * 5
    check(
        adapter,
        lambda x: ops.spatial_pyramid_pool(x, (1, 3), mask=mask, follow_mask=True),
        wanted,
        X,
    )


@pytest.mark.parametrize(
    ("op", "name", "options"),
    [
        (ops.sequence_pool, "mode", {"mode": "median"}),
        (ops.sequence_pool, "mode", {"mode": ()}),
        (ops.sequence_pool, "mode", {"mode": "max", "weights": MASK}),
        (ops.sequence_pool, "weights", {"weights": MASK[:, :5]}),
        (ops.sequence_pool, "mask", {"mask": MASK.T}),
        (ops.sequence_pool, "mask", {"mask": MASK * 2}),
        (ops.global_max_pool, "mask", {"mask": MASK[0]}),
        (ops.global_average_pool, "keepdims", {"keepdims": "yes"}),
        (ops.generalized_mean_pool, "p", {"p": 0}),
        (ops.generalized_mean_pool, "p", {"p": [1, 2]}),
        (ops.generalized_mean_pool, "epsilon", {"epsilon": -1}),
        (ops.spatial_pyramid_pool, "levels", {"levels": ()}),
        (ops.spatial_pyramid_pool, "mode", {"mode": "min"}),
    ],
)
def test_bad_arguments_are_named(op, name, options):
    with pytest.raises(ValueError, match=f"`{name}` .*Received: {name}"):
        op(X, **options)


def test_a_sequence_has_one_axis_of_steps():
    with pytest.raises(ValueError, match="1 spatial axis"):
        ops.sequence_pool(X[None])


@pytest.mark.parametrize("levels", [(2, 3), (1, 2, 4)])
def test_a_pyramid_on_a_wide_input_gives_each_level_its_own_windows(levels):
    x = np.random.default_rng(0).standard_normal((2, 9, 25, 3), "float32")
    wanted = [reference.adaptive_max_pool(x, level).values.reshape(2, -1) for level in levels]
    np.testing.assert_array_equal(ops.spatial_pyramid_pool(x, levels), np.concatenate(wanted, 1))
