"""Ties, NaN, infinities, extremes and empty arrays."""

import math

import numpy as np
import pytest

import keras_pooling
from keras_pooling import ops
from tests.conformance import OPS, Case, agree, check, data, random_cases, signal
from tests.frameworks import GRAPH, JIT, NUMPY, TORCH, XLA

inf, nan = math.inf, math.nan
narrow_and_wide = pytest.mark.parametrize(("size", "stride"), [(3, 2), (12, 1), (12, 12)])


@narrow_and_wide
@pytest.mark.parametrize("fill", [1, -inf, inf, nan])
def test_the_first_of_equal_cells_wins(fill, size, stride, uncompiled):
    x = np.full((1, 13, 14, 2), fill, "float32")
    x[:, 0, :2] = -inf  # the first in row-major order is then not the first in column-major order
    for indices in (False, True):
        options = {"pool_size": size, "strides": stride, "return_indices": indices}
        check(Case("max_pool", x, options), uncompiled)


@pytest.mark.parametrize("shape", [(2, 14, 17), (2, 6, 14, 3)], ids=str)
@narrow_and_wide
def test_a_maximum_keeps_the_sign_of_its_first_zero(size, stride, shape, uncompiled):
    x = np.random.default_rng(0).choice(np.float32([-0.0, 0.0, -1]), shape)
    case = Case("max_pool", x, {"pool_size": size, "strides": stride, "padding": "same"})
    agree(case, np.signbit(uncompiled.call(case, x)[0]), np.signbit(case.expected().values))


@pytest.mark.parametrize("op", ["max_pool", "average_pool", "lp_pool"])
@pytest.mark.parametrize("value", [inf, -inf, nan, 1e30])
@narrow_and_wide
def test_an_outlier_reaches_only_its_own_windows(op, value, size, stride, uncompiled):
    x = data(np.random.default_rng(0), (1, 61, 2), "float32", "distinct")
    x[0, [14, 60], 0] = value
    dy = np.ones(200)
    dy[2] = 1 if op == "lp_pool" else value
    check(Case(op, x, {"pool_size": size, "strides": stride}, dy=dy), uncompiled)


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_nan_can_be_skipped(rank, route):
    x = data(np.random.default_rng(0), (1, *[5] * rank, 2), "float32", "negative")
    x.flat[::3] = nan
    options = {"pool_size": 3, "strides": 2, "propagate_nans": False}
    check(Case("max_pool", x, options), route, gradient=rank == 2 or not route.traced)


@pytest.mark.parametrize(
    ("dtype", "values", "p"),
    [
        ("float16", [300, -400], 2),
        ("bfloat16", [3e30, -4e30], 2),
        ("float32", [3e30, -4e30], 2),
        ("float32", [3e-30, -4e-30], 2),
        ("float32", [[1e-30, 0], [0, 0]], 3),
        ("float32", [[30, -40], [0, 0]], 500),
        ("float64", [3e200, -4e200], 3),
        ("float32", [3, -4], 1e30),
        ("float32", [3, -4], 0.1),
        ("int8", [-128, 127], 2),
    ],
    ids=str,
)
def test_lp_overflows_nothing_on_the_way(dtype, values, p, uncompiled):
    x = signal(values, dtype)
    case = Case("lp_pool", x, {"pool_size": 2, "p": p})
    (y,) = uncompiled.call(case, x)
    wanted = case.expected().values
    agree(case, y, wanted, wanted * (2**-7 if x.itemsize == 2 else 1e-5))
    check(case, uncompiled)


@pytest.mark.parametrize("p", [0.5, 1, 2, 3, inf])
@pytest.mark.parametrize(
    ("adapter", "name"), [(TORCH, "auto"), (GRAPH, "auto"), (JIT, "auto")], ids=str
)
def test_a_window_of_zeros_has_no_lp_gradient(p, adapter, name):
    case = Case("lp_pool", signal([0, 0, 0, -2]), {"pool_size": 2, "p": p})
    case.values, case.gradient = [0, 2], [0, 0, 0, -1]
    with keras_pooling.use_engine(name):
        check(case, adapter)


@pytest.mark.parametrize("odd", [1.0, 0.0, 1e-30, 1e-8, 1e8, 1e30, np.inf, np.nan])
def test_the_2_norm_is_right_beside_one_odd_window(uncompiled, odd):
    x = signal([3, -4, 0, 0, odd, -odd, odd])  # the last cell is in no window
    check(Case("lp_pool", x, {"pool_size": 2}), uncompiled)


def test_a_long_float32_sum_does_not_drift(uncompiled):
    x = np.full((1, 2**18, 2), 0.1, "float32")
    (y,) = uncompiled.call(lambda x: ops.adaptive_average_pool(x, 1), x)
    agree("mean", y, x[:, :1], 1e-5)


def emptied(op, axis):
    (case,) = random_cases(OPS.index(op), 1, ops=[op])
    if axis == "channels":
        axis = -1 if case.options["data_format"] == "channels_last" else 1
    case.x, *others = (a.take([], axis) for a in (case.x, *case.others))
    case.others = tuple(others)
    return case


@pytest.mark.each_value(2)
@pytest.mark.parametrize("op", OPS)
def test_an_empty_batch(op, route):
    check(emptied(op, 0), route)


@pytest.mark.parametrize("op", [op for op in OPS if "channel" not in op])
def test_no_channels(op, uncompiled):
    check(emptied(op, "channels"), uncompiled)


@pytest.mark.parametrize("adapter", [GRAPH, XLA, JIT], ids=str)
@pytest.mark.parametrize("op", ["max_pool", "fractional_average_pool"])
def test_no_channels_compiled(op, adapter):
    check(emptied(op, "channels"), adapter)


@pytest.mark.parametrize("op", [ops.channel_max_pool, ops.channel_average_pool])
def test_pooling_no_channels_gives_none(op, uncompiled):
    assert uncompiled.call(lambda x: op(x, 2), np.ones((2, 3, 0), "float32"))[0].shape == (2, 3, 0)


@pytest.mark.parametrize("op", ["max_pool", "average_pool"])
def test_a_repeat_gives_the_same_bits(op, differentiable):
    rng = np.random.default_rng(0)
    x, dy = (data(rng, (4, 40, 40, 24), "float32", "distinct") for _ in range(2))
    case = Case(op, x, {"pool_size": 3, "strides": 1, "padding": "same"})
    runs = [differentiable.vjp(case, dy, x) for _ in range(3)]
    assert len({y.tobytes() + dx.tobytes() for (y,), dx in runs}) == 1


@pytest.mark.parametrize("op", ["max_pool", "fractional_max_pool", "adaptive_max_pool"])
@pytest.mark.parametrize("data_format", ["channels_last", "channels_first"])
def test_unpooling_returns_each_maximum_to_its_cell(op, data_format, uncompiled):
    x = data(np.random.default_rng(0), (2, 6, 6, 6), "float32", "distinct")
    options = {
        "max_pool": {"pool_size": 4, "ceil_mode": True},
        "adaptive_max_pool": {"output_size": 3},
    }
    options = options.get(op, {"pooling_ratio": 1.5, "seed": 0})
    pool = Case(op, x, {**options, "data_format": data_format, "return_indices": True})
    (y,) = uncompiled.call(lambda x: ops.max_unpool(*pool(x), 6, data_format), x)
    agree(pool, y, x * np.isin(x, pool.expected().values))


@pytest.mark.parametrize(
    ("adapter", "name"),
    [(GRAPH, "numba"), (GRAPH, "auto"), (XLA, "auto"), (JIT, "auto"), (JIT, "portable")],
    ids=str,
)
@pytest.mark.parametrize(
    ("dtype", "strays"),
    [("int32", [-1, 3]), ("int64", [2**32 + 1, -(2**32)]), ("uint32", [2**32 - 1, 3])],
)
def test_a_traced_index_out_of_range_is_dropped(dtype, strays, adapter, name):
    indices = signal([2, *strays], dtype)
    case = Case("max_unpool", signal([1, 2, 3]), {"output_size": 3}, others=(indices,))
    case.values, case.gradient = [0, 0, 1], [1, 0, 0]
    with keras_pooling.use_engine(name):
        check(case, adapter)


def test_a_result_never_shares_memory_with_the_input(engine):
    x = data(np.random.default_rng(0), (2, 4, 3), "float32")
    for op in (ops.max_pool, ops.average_pool, ops.lp_pool, ops.channel_max_pool):
        assert not np.shares_memory(op(x, 1), x)
        tensor = TORCH.tensor(x)
        assert op(tensor, 1).data_ptr() != tensor.data_ptr()
    values, indices = NUMPY.call(lambda x: ops.max_pool(x, 1, return_indices=True), x)
    assert values.flags.writeable
    assert indices.flags.writeable
