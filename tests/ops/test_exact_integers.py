"""Sums of integers are exact, and their means are rounded once."""

import itertools
from fractions import Fraction

import dask.array as da
import numpy as np
import pytest

from keras_pooling import ops, use_engine
from tests import reference
from tests.frameworks import JAX, JIT, TENSORFLOW, TORCH

NARROW = ("int8", "uint8", "int16", "uint16", "int32", "uint32")


def noise(shape, dtype):
    info = np.iinfo(dtype)
    return np.random.default_rng(0).integers(info.min, info.max, shape, dtype, endpoint=True)


def exact_means(x, kept=None, **options):
    """Python's fractions, for channels last."""
    axes = reference.regular_windows(x.shape[1:-1], **options)
    y = np.zeros((len(x), *map(len, axes), x.shape[-1]), object)
    for at in itertools.product(*map(range, y.shape[:-1])):
        windows = [axis[i] for axis, i in zip(axes, at[1:])]
        box = np.ix_(*(window.cells for window in windows))
        cells = x[at[0]][box].reshape(-1, x.shape[-1])
        counted = cells if kept is None else cells[kept[at[0]][box].ravel()]
        divisor = int(np.prod([w.divisor for w in windows])) - len(cells) + len(counted)
        y[at] = [Fraction(int(total), max(divisor, 1)) for total in counted.sum(0, "int64")]
    return y


SHAPES = {
    "plain": ((2, 12, 12, 3), {"pool_size": (2, 3)}),
    "buffered": ((1, 30, 30, 24), {"pool_size": (7, 3), "strides": 1, "padding": "same"}),
    "separable": ((1, 40, 40, 8), {"pool_size": 19, "strides": 1, "padding": "same"}),
    "large windows": ((2, 12, 18, 130), {"pool_size": (6, 9)}),
    "across planes": ((40, 20, 20, 1), {"pool_size": (5, 7), "strides": (1, 5)}),
    "axis by axis": ((1, 40, 44, 1), {"pool_size": (23, 21), "strides": 1}),
    "volume": ((1, 14, 14, 14, 8), {"pool_size": 7, "strides": 1}),
}


@pytest.mark.each_value(2)
@pytest.mark.parametrize("engine", ["numba", "numpy"])
@pytest.mark.parametrize("dtype", NARROW)
@pytest.mark.parametrize("loop", SHAPES)
def test_a_mean_is_rounded_once(engine, dtype, loop):
    shape, options = SHAPES[loop]
    x = noise(shape, dtype)
    exact, result = exact_means(x, **options), "float64" if "32" in dtype else "float32"
    with use_engine(engine):
        y, rounded = ops.average_pool(x, **options), ops.average_pool(x, **options, dtype=dtype)
    np.testing.assert_array_equal(y, exact.astype(float).astype(result), strict=True)
    np.testing.assert_array_equal(rounded, np.vectorize(round)(exact).astype(dtype), strict=True)


def with_64_bits(route, function, x):
    """A second operand of 64 bits makes the adapter turn on JAX's wide types."""
    return route.call(lambda x, _: function(x), x, np.zeros(1))[0]


@pytest.mark.parametrize("dtype", ["uint8", "int32", "int64"])
def test_ties_go_to_the_even_number_on_every_engine(route, dtype):
    x = np.zeros((1, 80, 6, 1), dtype)
    x[0, :, 0, 0] = np.arange(80) * 3 - (0 if dtype == "uint8" else 120)
    y = with_64_bits(route, lambda x: ops.average_pool(x, (1, 6), dtype=dtype), x)
    assert y.dtype == dtype
    assert y.ravel().tolist() == [round(Fraction(int(n), 6)) for n in x[0, :, 0, 0]]


def test_sums_of_32x32_uint16_on_every_engine(route):
    x = noise((1, 64, 32, 2), "uint16")
    options = {"divisor_override": 1, "dtype": "int64"}
    y = with_64_bits(route, lambda x: ops.average_pool(x, 32, **options), x)
    wanted = x.reshape(1, 2, 32, 1, 32, 2).sum((2, 4), "int64")
    np.testing.assert_array_equal(y, wanted, strict=True)


@pytest.mark.parametrize("dtype", [*NARROW, "int64", "uint64"])
def test_saturated_blocks_keep_their_value(uncompiled, dtype):
    for value in np.iinfo(dtype).min, np.iinfo(dtype).max:
        x = np.full((1, 32, 32, 1), value, dtype)
        (y,) = uncompiled.call(lambda x: ops.average_pool(x, 32, dtype=dtype), x)
        assert y.item() == value


@pytest.mark.parametrize(
    "pool",
    [
        lambda x: ops.average_pool(x, 32),
        lambda x: ops.average_pool(x, 32, mask=np.arange(1024).reshape(1, 32, 32) % 7 > 0),
        lambda x: ops.adaptive_average_pool(x, 1),
        lambda x: ops.fractional_average_pool(x, output_size=1, seed=0),
        lambda x: ops.channel_average_pool(x[:, 0, :, 0], 32),
        ops.global_average_pool,
    ],
)
@pytest.mark.parametrize("adapter", [TENSORFLOW, TORCH], ids=str)
def test_every_average_of_saturated_uint16(pool, adapter):
    x = np.full((1, 32, 32, 1), 65535, "uint16")
    for y in pool(x), *adapter.call(pool, x):
        assert (y.dtype, y.item()) == ("float32", 65535)


@pytest.mark.parametrize(
    "pool",
    [
        lambda x: ops.average_pool(x, 2),
        lambda x: ops.average_pool(da.from_array(x, 2), 2).compute(),
        lambda x: ops.average_pool(x, 2, mask=np.ones((4, 2), bool)),
        lambda x: ops.adaptive_average_pool(x, 1),
        lambda x: ops.fractional_average_pool(x, 2),
        lambda x: ops.channel_average_pool(x[..., 0], 2),
        lambda x: ops.blur_pool(x, 2, 1),
        lambda x: ops.spatial_pyramid_pool(x, (1,), "average"),
        ops.global_average_pool,
        ops.sequence_pool,
    ],
)
@pytest.mark.parametrize("dtype", ["int32", "uint32", "int64"])
def test_wide_integers_in_arrays_average_to_float64(pool, dtype):
    x = (1_800_000_000 + 10 * np.arange(8)).astype(dtype).reshape(4, 2, 1)
    np.testing.assert_array_equal(pool(x).ravel(), x.mean(1).ravel(), strict=True)


def test_a_sum_beyond_float64_is_exact():
    x = np.full(2**22 + 3, 2**32 - 1, "uint32")
    total = ops.average_pool(x, len(x), axes=0, divisor_override=1, dtype="uint64")
    assert total.item() == len(x) * (2**32 - 1)


@pytest.mark.parametrize("count_include_pad", [False, True])
def test_masked_means(count_include_pad):
    x, kept = noise((2, 9, 8, 2), "uint16"), noise((2, 9, 8), "int8") > 20
    options = {"pool_size": 3, "strides": 2, "padding": 1, "count_include_pad": count_include_pad}
    wanted = np.vectorize(round)(exact_means(x, kept, **options))
    np.testing.assert_array_equal(ops.average_pool(x, **options, mask=kept, dtype="u2"), wanted)
    hidden = np.ma.masked_equal(np.uint8([9, 9, 9, 3]), 9)
    assert ops.average_pool(hidden, 2, axes=0, dtype="uint8").tolist() == [None, 3]


def test_floats_take_a_float_type_and_keep_their_gradient(differentiable):
    x = np.float32([2**24, 1]).reshape(1, 2, 1)
    (y,), dx = differentiable.vjp(
        lambda x: ops.average_pool(x, 2, dtype="float64"), np.ones((1, 1, 1)), x
    )
    assert (y.item(), dx.ravel().tolist()) == (2**23 + 0.5, [0.5, 0.5])


def test_a_type_in_any_spelling():
    frameworks = TORCH.module, TENSORFLOW.module, JAX.module.numpy, np
    for dtype in " UInt16", "<u2", np.dtype("uint16"), *(each.uint16 for each in frameworks):
        assert ops.average_pool(np.uint8([1, 2]), 2, axes=0, dtype=dtype).dtype == "uint16"


@pytest.mark.parametrize(
    ("given", "dtype", "divisor", "reason"),
    [
        ("float32", "int64", None, "must be a float type"),
        ("bool", "uint8", None, "must be a float type"),
        ("uint8", "bool", None, "must be a float type"),
        ("uint16", "int16", None, "whole range"),
        ("int8", "uint64", 1, "whole range"),
        ("uint64", "int64", 1, "whole range"),
        ("uint8", "int32", 1, "64 bits"),
        ("uint8", "complex64", None, "an integer type"),
        ("uint8", "floot", None, "an integer type"),
    ],
)
def test_a_type_that_cannot_hold_the_result_is_refused(given, dtype, divisor, reason):
    with pytest.raises(ValueError, match=f"{reason}.*Received: dtype='{dtype}'"):
        ops.average_pool(np.ones(2, given), 2, axes=0, divisor_override=divisor, dtype=dtype)


def test_what_cannot_be_exact_is_refused():
    with pytest.raises(ValueError, match="cannot hold these sums"):
        ops.average_pool([2**62] * 4, 4, axes=0, divisor_override=1, dtype="int64")
    with pytest.raises(ValueError, match="jax_enable_x64"):
        JIT.call(lambda x: ops.average_pool(x, 32, dtype="uint16"), noise((1, 32, 32, 1), "uint16"))
