"""Gradients to the third order, against finite differences of the reference."""

import functools
import itertools
import math

import numpy as np
import pytest

import keras_pooling
from keras_pooling import ops
from tests.conformance import FLOATS, ROUNDING, Case, agree, numpy_dtype, signal
from tests.frameworks import GRAPH, JAX, JIT, ROUTES, XLA

SHAPES = {1: (2, 11, 3), 2: (2, 3, 6, 5), 3: (1, 5, 4, 5, 2)}
CORE = {
    "max_pool": {"pool_size": 3, "strides": 2, "padding": "same"},
    "average_pool": {"pool_size": 3, "strides": 2, "padding": "same"},
    "fractional_max_pool": {"pooling_ratio": 1.5, "overlapping": True, "seed": 3},
    "fractional_average_pool": {"pooling_ratio": 1.5, "overlapping": True, "seed": 3},
}
REST = {
    "max_unpool": {"output_size": 4},
    "adaptive_max_pool": {"output_size": 3},
    "adaptive_average_pool": {"output_size": 3},
    "blur_pool": {"pool_size": 4},
    "lp_pool": {"pool_size": 3, "strides": 2, "padding": "same", "p": 3},
}


@functools.cache
def problem(op, rank):
    """The loss is `sum(w * y**4)`. Each later order differentiates the one before along `v`."""
    rng, shape = np.random.default_rng(rank), SHAPES[rank]
    size = math.prod(shape)
    x = (rng.permutation(size).reshape(shape) - size // 2 + 0.5) / 128  # exact in bfloat16
    layout = {"data_format": "channels_first" if rank == 2 else "channels_last"}
    others = (rng.integers(0, 4**rank, shape, "int32"),) if op == "max_unpool" else ()
    case = Case(op, x, {**(CORE | REST)[op], **layout}, others=others)
    w = rng.integers(-4, 5, case.expected().values.shape) / 4
    v = rng.integers(-4, 5, shape) / 4

    def loss(x):
        return (w * case.expected(x).values ** 4).sum()

    def slope(x):
        result = case.expected(x)
        return result.gradient(4 * w * result.values**3)

    step = 1e-6
    nudges = np.eye(size).reshape(size, *shape) * step
    first = np.reshape([loss(x + nudge) - loss(x - nudge) for nudge in nudges], shape) / (2 * step)
    second = (slope(x + step * v) - slope(x - step * v)) / (2 * step)
    step = 2**-10  # too short to change a winner
    third = (slope(x + step * v) - 2 * slope(x) + slope(x - step * v)) / step**2
    return case, w, v, (first, second, third)[: 3 if op in CORE else 2]


def check_orders(adapter, op, rank, dtype):
    case, w, v, wanted = problem(op, rank)

    def orders(x, w, v, *others):
        def order(k, x):
            if k == 0:
                y = case(x, *others)
                return [(y * y) * (y * y)]
            lower, slope = adapter.pull(functools.partial(order, k - 1), x, w if k == 1 else v)
            return [slope, *lower]

        return order(len(wanted), x)[-2::-1]

    arrays = [a.astype(numpy_dtype(dtype)) for a in (case.x, w, v)]
    found = adapter.call(orders, *arrays, *case.others)
    assert len(found) > 0
    for k, (got, expected) in enumerate(zip(found, wanted, strict=True), 1):
        assert got.dtype.name == dtype
        allowed = max(3 * ROUNDING[dtype], 1e-7) * abs(expected).max()
        assert allowed > 0
        agree(f"order {k}", got, expected, allowed)


@pytest.mark.each_value(4)
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("rank", SHAPES)
@pytest.mark.parametrize("op", CORE | REST)
def test_eager(op, rank, dtype, differentiable):
    check_orders(differentiable, op, rank, dtype)


def spread_over(routes):
    """Each compilation is slow, so a route gets each op, rank and type but not each mixture."""
    for turn, (adapter, engine) in enumerate(routes):
        mixtures = zip(CORE | REST, itertools.cycle(np.roll(list(SHAPES), turn).tolist()))
        for (op, rank), dtype in zip(mixtures, itertools.cycle(np.roll(FLOATS, turn).tolist())):
            yield adapter, engine, op, rank, dtype


@pytest.mark.slow_except("-(max|average|fractional_max|lp)_pool-[12]|graph-portable|unpool")
@pytest.mark.parametrize(
    ("adapter", "name", "op", "rank", "dtype"),
    [
        *spread_over([(GRAPH, "numba"), (GRAPH, "portable"), (XLA, "auto"), (JIT, "portable")]),
        *((GRAPH, "auto", "max_pool", rank, "float32") for rank in SHAPES),
        *((JIT, "auto", op, 1 + number % 3, "float64") for number, op in enumerate(CORE | REST)),
        *((JIT, "auto", op, 2, dtype) for op in CORE for dtype in FLOATS[:3]),
        *((JAX, "auto", op, 1, "float32") for op in CORE),
    ],
    ids=str,
)
def test_compiled(adapter, name, op, rank, dtype):
    with keras_pooling.use_engine(name):
        check_orders(adapter, op, rank, dtype)


@pytest.mark.parametrize(("adapter", "name"), [r for r in ROUTES if r[0].differentiable], ids=str)
def test_a_gradient_penalty_reaches_the_winners_alone(adapter, name):
    x = signal(np.random.default_rng(0).permutation(100).reshape(10, 10) - 50)
    case = Case("fractional_max_pool", x, {"pooling_ratio": 1.5, "seed": 0})

    def penalty(x, ones):
        return adapter.pull(lambda x: [case(x) ** 2], x, ones)[1] ** 2

    with keras_pooling.use_engine(name):
        _, found = adapter.vjp(penalty, np.ones_like(x), x, np.ones((1, 6, 6, 1), "float32"))
    agree(
        "penalty", found, 8 * x * np.isin(np.arange(100), case.expected().indices).reshape(x.shape)
    )


def test_the_first_of_tied_cells_gets_every_order(differentiable):
    def orders(x, ones, v):
        def first(x):
            return [differentiable.pull(lambda x: [ops.max_pool(x, 2) ** 3], x, ones)[1]]

        def second(x):
            return [differentiable.pull(first, x, v)[1]]

        return [*first(x), *second(x), differentiable.pull(second, x, v)[1]]

    x = signal(np.full((2, 2, 2), 2))
    found = differentiable.call(orders, x, signal([[[1]]]), np.ones_like(x))
    assert [dx.ravel().tolist() for dx in found] == [[slope] + [0] * 7 for slope in (12, 12, 6)]


def test_the_euclidean_norm_is_curved_at_a_cell_that_is_zero(differentiable):
    def slope(x, one):
        return differentiable.pull(lambda x: [ops.lp_pool(x, 2)], x, one)[1]

    x = signal([[0, 0], [3, 4]], "float64")
    v = signal([[1, 0], [0, 0]], "float64")
    _, curvature = differentiable.vjp(slope, v, x, signal([[1]], "float64"))
    agree("curvature", curvature, v / 5, 1e-12)


def test_empty_batches_have_empty_second_gradients(differentiable):
    def slope(x, dy):
        return differentiable.pull(lambda x: [ops.max_pool(x, 2) ** 2], x, dy)[1]

    x = np.zeros((0, 4, 4, 1), "float32")
    (first,), second = differentiable.vjp(slope, x, x, x[:, :2, :2])
    assert first.shape == second.shape == x.shape
