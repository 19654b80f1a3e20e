"""What every public op owes: accuracy at real sizes and magnitudes, and every transform."""

import functools

import jax
import numpy as np
import pytest
import tensorflow as tf
import torch

from keras_pooling import ops, use_engine
from tests.checklist import ROWS, TAKES_NO_FLOATS, X
from tests.conformance import agree
from tests.frameworks import GRAPH, JIT, NUMPY, TENSORFLOW, TORCH, XLA

X32 = X.astype("float32")
V = np.random.default_rng(1).standard_normal(X.shape).astype("float32")
LEVEL, STEP = 200.1, 1e-4
each_row = pytest.mark.parametrize("row", ROWS, ids=str)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def test_every_public_op_has_a_row():
    assert {row.op for row in ROWS} | TAKES_NO_FLOATS == set(ops.__all__)
    assert {row.op for row in ROWS if row.wide} == {row.op for row in ROWS}


@functools.cache
def jacobian(row):
    """By central differences of the reference."""
    units = np.eye(X.size).reshape(-1, *X.shape) * STEP
    return np.stack([(row.expected(X + u) - row.expected(X - u)).ravel() for u in units], 1) / (
        2 * STEP
    )


def curvature(row):
    """The second derivative along `V` of half the sum of the squared results."""
    low, middle, high = (
        (row.expected(X + k * STEP * V.astype(float)) ** 2).sum() / 2 for k in (-1, 0, 1)
    )
    return np.array((low - 2 * middle + high) / STEP**2)


def close(what, found, wanted, tolerance=2e-5):
    agree(what, np.asarray(found).ravel(), wanted.ravel(), tolerance * abs(wanted).max())


def check(row, found):
    """`found` is keyed by a kind of derivative, a colon and the way in which it was taken."""
    matrix, y = jacobian(row), row.expected(X)
    wanted = {
        "values": y,
        "gradient": matrix.T @ y.ravel(),
        "tangent": matrix @ V.ravel(),
        "jacobian": matrix,
        "curvature": curvature(row),
    }
    for way, value in found.items():
        close(way, value, wanted[way.partition(":")[0]], 2e-4)


@pytest.mark.slow_except("average|mean_pool$|lp|blur|sequence|roi|-max_pool$")
@pytest.mark.each_value(1)
@pytest.mark.parametrize("row", [row for row in ROWS if row.wide], ids=str)
@pytest.mark.parametrize("sizes", [(12_000_000,), (3000, 4000)], ids=["signal", "photograph"])
@pytest.mark.parametrize(
    "adapter", [NUMPY, *map(slow, (TORCH, JIT, GRAPH, XLA, "unknown sizes"))], ids=str
)
def test_tens_of_millions_of_cells_do_not_drift(row, sizes, adapter):
    x, pool = np.full((1, *sizes, 2), LEVEL, "float32"), lambda x: row.wide(x, sizes)
    if adapter == "unknown sizes":
        spec = tf.TensorSpec((*[None] * (x.ndim - 1), 2))
        y = tf.function(pool, [spec], autograph=False)(x).numpy()
    else:
        (y,) = adapter.call(pool, x)
    assert y.size and max(y.max() - LEVEL, LEVEL - y.min()) <= 2e-5 * LEVEL


@pytest.mark.each_value(1)
@each_row
@pytest.mark.parametrize("adapter", [TORCH, slow(TENSORFLOW), slow(JIT)], ids=str)
def test_very_large_and_very_small_values(row, adapter):
    """Every op scales with its input, so its gradient does not."""
    y = row.expected(X)
    for scale in (1e-25, 1e25):
        (found,), dx = adapter.vjp(row.call, y.astype("float32"), (X * scale).astype("float32"))
        close("values", found, y * scale)
        close("gradient", dx, jacobian(row).T @ y.ravel(), 2e-4)


@each_row
@pytest.mark.parametrize("adapter", [NUMPY, TORCH, slow(TENSORFLOW), slow(JIT)], ids=str)
def test_integers_that_float32_cannot_hold(row, adapter):
    x = (X * 8 + 26.4).round().astype("int32") + (
        1_700_000_001 if row.op != "max_unpool" else 2**24
    )
    (y,) = adapter.call(row.call, x)
    wanted = row.expected(x.astype(float))
    is_mean = "average" in row.op or row.op in ("blur_pool", "sequence_pool") or "tiles" in str(row)
    floats = "float64" if is_mean and adapter is NUMPY else "float32"
    assert y.dtype == ("int32" if row.selects or row.op == "max_unpool" else floats)
    agree("values", y, wanted, 4e-6 * abs(wanted))


def half_square(row, x, total=None):
    return (total or (lambda y: y.sum()))(row.call(x) ** 2) / 2


@pytest.mark.slow_except(
    "-(max_pool|average_pool skipping|fractional_max_pool|lp_pool|max_unpool|roi_align)$"
)
@each_row
@pytest.mark.parametrize("engine", ["auto", slow("portable")])
def test_the_transforms_of_jax(row, engine):
    loss = functools.partial(half_square, row)

    def in_a_branch(x):
        return jax.lax.cond(x[0, 0, 0, 0] < 99, loss, lambda x: x.sum(), x)

    def in_a_loop(x):
        return jax.lax.scan(lambda total, x: (total + jax.checkpoint(loss)(x), None), 0.0, x[None])[
            0
        ]

    def ways(x):
        return {
            "values: vmap": jax.vmap(row.call, 2)(jax.numpy.stack([V, x], 2))[1],
            "gradient: a function in a branch": jax.grad(jax.jit(in_a_branch))(x),
            "gradient: a rematerialised loop": jax.grad(in_a_loop)(x),
            "jacobian: batched gradients": jax.jacrev(row.call)(x),
            "tangent: forward mode": jax.jvp(row.call, (x,), (V,))[1],
            "curvature: forward over reverse": (jax.jvp(jax.grad(loss), (x,), (V,))[1] * V).sum(),
        }

    with use_engine(engine):
        check(row, jax.jit(ways)(X32))


@each_row
@pytest.mark.parametrize("engine", ["auto", "portable"])
def test_the_transforms_of_torch(row, engine):
    x, v, loss = (
        torch.tensor(X32, requires_grad=True),
        torch.tensor(V),
        functools.partial(half_square, row),
    )
    func, stacked = torch.func, torch.stack([v, x.detach()], 2)
    with use_engine(engine):
        (slope,) = torch.autograd.grad(loss(x), x, create_graph=True)
        with torch.autocast("cpu"):
            autocast = row.call(x)
            (autocast_slope,) = torch.autograd.grad(loss(x), x)
        with torch.autograd.forward_ad.dual_level():
            dual = row.call(torch.autograd.forward_ad.make_dual(x.detach(), v))
            tangent = torch.autograd.forward_ad.unpack_dual(dual).tangent
        found = {
            "values: vmap": func.vmap(row.call, 2)(stacked)[1],
            "values: autocast": autocast,
            "gradient: autocast": autocast_slope,
            "gradient: vmap": func.vmap(func.grad(loss), 2)(stacked)[1],
            "jacobian: batched gradients": torch.autograd.functional.jacobian(
                row.call, x, vectorize=True
            ),
            "jacobian: forward mode": func.jacfwd(row.call)(x),
            "tangent: dual tensors": tangent,
            "curvature: reverse over reverse": (torch.autograd.grad(slope, x, v)[0] * v).sum(),
            "curvature: forward over reverse": (func.jvp(func.grad(loss), (x,), (v,))[1] * v).sum(),
        }
    check(row, {way: value.detach() for way, value in found.items()})


def traced(function):
    return tf.function(function, autograph=False)


def gradient(function, x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = function(x)
    return tf.convert_to_tensor(tape.gradient(y, x))


def tangent(function, x):
    with tf.autodiff.ForwardAccumulator(x, tf.constant(V)) as forward:
        y = function(x)
    return forward.jvp(y)


@pytest.mark.slow_except(
    "-(min_pool|max_pool masked|average_pool|fractional_max_pool|lp_pool|max_unpool|roi_align)$"
)
@each_row
@pytest.mark.parametrize(
    ("engine", "thorough"),
    [("auto", False), slow("auto", True), slow("numba", True), slow("portable", True)],
)
def test_the_transforms_of_tensorflow(row, engine, thorough):
    x, loss = tf.constant(X32), functools.partial(half_square, row, total=tf.reduce_sum)

    def batched():
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = row.call(x)
        return tape.jacobian(y, x)

    def in_a_branch(x):
        return tf.cond(x[0, 0, 0, 0] < 99, lambda: loss(x), lambda: tf.reduce_sum(x))

    def along(x):
        return tf.reduce_sum(gradient(loss, x) * V)

    ways = {
        "gradient: a tape round a function": lambda: gradient(traced(loss), x),
        "curvature: reverse over reverse": lambda: tf.reduce_sum(gradient(along, x) * V),
    }
    if thorough:
        ways = {
            "values: vectorized_map": lambda: tf.vectorized_map(row.call, tf.stack([V, x]))[1],
            "gradient: a branch": traced(lambda: gradient(in_a_branch, x)),
            "gradient: a loop": traced(lambda: gradient(lambda x: tf.map_fn(loss, x[None]), x)),
            "jacobian: batched gradients": batched,
            "tangent: forward mode": lambda: tangent(row.call, x),
            "tangent: in a function": traced(lambda: tangent(row.call, x)),
            "tangent: round a function": lambda: tangent(traced(row.call), x),
            **({} if engine == "auto" else ways),
        }
    with use_engine(engine):
        check(row, {way: take() for way, take in ways.items()})
