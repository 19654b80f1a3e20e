"""Every kind of loop of the numba engine, on inputs that the slow reference can check.

Left alone, the engine gives small inputs one plain loop, so the thresholds are lowered here.
"""

import itertools
import math
import os
import subprocess
import sys

import numpy as np
import pytest

from keras_pooling import ops, use_engine
from keras_pooling.ops.engines import numba, threads
from keras_pooling.ops.engines.numba.kernels import large_windows, window_kernel
from keras_pooling.ops.engines.numba.runtime import loop_choice, planning, tiles
from tests import conformance
from tests.conformance import Case
from tests.engines import stretches
from tests.engines.adapter import SINGLE_PRIMITIVE_OPS, Engine

NUMBA = Engine("numba", numba.run)


@pytest.fixture
def variants(monkeypatch):
    """The gathering kernels that a test has reached, with tiles of a few cells."""
    limits = {"SMALL": 0, "JOB": 300, "INTERLEAVED_TILE": 1000, "SEPARABLE_TILE": 1500, "BAND": 100}
    for name, value in limits.items():
        monkeypatch.setattr(loop_choice, name, value)
    reached, kernel = set(), window_kernel.kernel
    monkeypatch.setattr(
        window_kernel, "kernel", lambda variant: reached.add(variant) or kernel(variant)
    )
    planning.plan.cache_clear()
    yield reached
    planning.plan.cache_clear()


def cases(channels, seed, count):
    """Random float32 cases, with their channels repeated or cut to the given number."""
    kinds = [op for op in SINGLE_PRIMITIVE_OPS if "channel" not in op]
    rng = np.random.default_rng(seed)
    for case in conformance.random_cases(seed, count, ops=kinds):
        axis = -1 if case.options["data_format"] == "channels_last" else 1
        chosen = rng.integers(0, case.x.shape[axis], channels)
        case.x, *others = (a.take(chosen, axis) for a in (case.x, *case.others))
        case.others = tuple(others)
        case.options.pop("propagate_nans", None)
        yield case


def overlapping(size):
    """Windows at stride 1, on many channels and on few."""
    options = {"pool_size": size, "strides": 1, "padding": "same"}
    for shape in (1, 14, 13, 9), (16, 14, 13, 1):
        x = conformance.data(np.random.default_rng(0), shape, "float32", "special")
        yield Case("average_pool", x, options)
        yield Case("max_pool", x, options)
        yield Case("max_pool", x, {**options, "return_indices": True})


def test_a_long_regular_axis_has_the_table_of_a_short_one(variants, monkeypatch):
    monkeypatch.setattr(tiles, "LONG_AXIS", 0)
    rng = np.random.default_rng(4)
    for channels, size, stride, dilation, padding in [
        (1, 3, 2, 1, "same"),
        (1, 13, 1, 1, "causal"),
        (2, 2, 5, 3, "valid"),
        (16, 3, 2, 1, (2, 1)),
        (16, 7, 2, 2, "same"),
    ]:
        options = {"pool_size": size, "strides": stride, "dilation_rate": dilation}
        options |= {"padding": padding, "ceil_mode": True}
        x = conformance.data(rng, (1, 600 // channels + 90, channels), "float32", "special")
        NUMBA.check(Case("max_pool", x, {**options, "return_indices": channels == 2}, dy=x.ravel()))
        NUMBA.check(Case("average_pool", x, {**options, "count_include_pad": True}, dy=x.ravel()))
    image = conformance.data(rng, (1, 31, 37, 8), "float32")
    NUMBA.check(Case("max_pool", image, {"pool_size": 3, "strides": 2, "padding": "same"}))
    assert variants and all(variant.short_tables for variant in variants)


def test_slabs_that_windows_share_are_reduced_once(variants):
    volume = conformance.data(np.random.default_rng(0), (1, 9, 6, 7, 8), "bfloat16")
    options = {"pool_size": 3, "strides": 1, "padding": 1}
    for case in (
        *overlapping(5),
        *(Case(op, volume, options) for op in ("max_pool", "average_pool")),
    ):
        NUMBA.check(case)
    buffered = {(v.form.op, v.interleaved) for v in variants if v.buffered}
    assert buffered == set(itertools.product(("max", "sum"), (False, True)))


LARGE_WINDOWS = {
    "global": ("max_pool", (2, 7, 7, 70), {"pool_size": 7}),
    "skipping NaN": ("min_pool", (2, 103, 129), {"pool_size": 51, "propagate_nans": False}),
    "padded and dilated": (
        "max_pool",
        (1, 23, 37, 130),
        {"pool_size": (6, 9), "strides": (11, 17), "dilation_rate": 2, "padding": "same"},
    ),
    "adaptive": ("adaptive_max_pool", (1, 4, 7, 19, 131), {"output_size": (2, 2, 2)}),
    "mean": ("average_pool", (2, 13, 20, 130), {"pool_size": (6, 9), "padding": "same"}),
    "two blocks": ("average_pool", (1, 49, large_windows.BLOCK + 5), {"pool_size": 49}),
}


@pytest.mark.each_value(1)
@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16", "int32"])
@pytest.mark.parametrize("name", LARGE_WINDOWS)
def test_large_windows_are_read_in_runs(variants, name, dtype):
    op, shape, options = LARGE_WINDOWS[name]
    x = conformance.data(np.random.default_rng(0), shape, dtype, "special")
    NUMBA.check(Case(op, x, options))
    if op != "average_pool":
        NUMBA.check(Case(op, x, {**options, "return_indices": True}))
    assert any(variant.large_windows for variant in variants)


@pytest.mark.parametrize("op", [ops.average_pool, ops.lp_pool])
def test_reading_in_runs_changes_no_bit_of_a_sum(variants, monkeypatch, op):
    x = np.random.default_rng(0).standard_normal((2, 14, 20, 70), "float32")
    in_runs = op(x, (7, 20))
    monkeypatch.setattr(loop_choice, "_LARGE_WINDOW", math.inf)
    planning.plan.cache_clear()
    np.testing.assert_array_equal(op(x, (7, 20)), in_runs)
    assert {variant.large_windows for variant in variants} == {False, True}


def test_random_cases_on_every_loop(variants):
    for case in [*cases(37, 0, 100), *cases(3, 1, 60), *overlapping((13, 11))]:
        NUMBA.check(case)
    loops = {(v.form.op, v.separable > 0, v.interleaved) for v in variants}
    for op in ("max", "sum", "sum_transpose"):
        assert {(op, a, b) for a in (False, True) for b in (False, True)} <= loops
    assert ("scatter_add", False, False) in loops


@pytest.mark.parametrize("op", ["max_pool", "average_pool"])
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((1, 500, 1), {"pool_size": 7, "strides": 5, "padding": "same"}),
        ((1, 333, 2), {"pool_size": 2, "strides": 5, "dilation_rate": 3, "padding": "causal"}),
        ((1, 400, 1), {"pool_size": 31, "strides": 1, "padding": "same", "dilation_rate": 2}),
        ((1, 70, 7, 3), {"pool_size": 3, "strides": 2, "padding": 1, "ceil_mode": True}),
        ((3, 41, 5, 6, 1), {"pool_size": 2}),
    ],
)
def test_a_lone_plane_is_interleaved_from_bands(variants, op, shape, options):
    x = conformance.data(np.random.default_rng(0), shape, "float32", "special")
    extra = {"return_indices": True} if op == "max_pool" else {"count_include_pad": True}
    NUMBA.check(Case(op, x, {**options, **extra}, dy=np.arange(-8, 9) / 4))
    assert variants
    assert all(variant.interleaved for variant in variants)


@pytest.mark.slow_except("1-1|3-2")
@pytest.mark.parametrize(("channels", "stride"), [(1, 1), (1, 2), (3, 2), (5, 3)])
def test_vectors_run_along_the_rows_of_few_channels(variants, channels, stride):
    rng = np.random.default_rng(stride)
    for size, padding in itertools.product((1, 2, 3, 4), ("valid", "same", ((0, 0), (1, 0)))):
        if size == 1 and padding not in ("valid", "same"):
            continue
        shape = 2, 3, stride * int(rng.integers(60, 400) // channels + 48) + size, channels
        x = conformance.data(rng, shape, "float32", "special")
        options = {"pool_size": (2, size), "strides": (1, stride), "padding": padding}
        options["ceil_mode"] = size == 3
        NUMBA.check(Case("max_pool", x, options, dy=np.arange(-8, 9) / 4))
        NUMBA.check(Case("average_pool", x, options, dy=np.arange(-8, 9) / 4))
        if channels == 3:
            NUMBA.check(Case("max_pool", x, {**options, "return_indices": True}))
    ops_reached = {v.form.op for v in variants if v.form.stride == stride}
    assert ops_reached == {"max", "sum", "sum_transpose"}


@pytest.mark.parametrize("misalignment", [0, 1])
def test_a_large_result_is_written_past_the_cache(variants, monkeypatch, misalignment):
    monkeypatch.setattr(loop_choice, "STREAMED", 0)

    def shifted(shape, dtype, empty=numba.empty):
        size = math.prod(shape)
        return empty((2**14 + size,), dtype)[misalignment : size + misalignment].reshape(shape)

    monkeypatch.setattr(numba, "empty", shifted)
    x = conformance.data(np.random.default_rng(0), (2, 7, 9, 64), "float32", "special")
    NUMBA.check(Case("max_pool", x, {"pool_size": 2}))
    assert {v.form.op for v in variants if v.form.streams} == {"max", "scatter_add"}


@pytest.mark.parametrize(
    ("dtype", "channels", "op"),
    [
        ("bfloat16", 40, "average_pool"),
        ("bfloat16", 3, "max_pool"),
        ("float16", 40, "max_pool"),
        ("float16", 3, "average_pool"),
        ("float64", 20, "max_pool"),
        ("uint8", 70, "max_pool"),
        ("int8", 3, "max_pool"),
        ("uint64", 3, "max_pool"),
        ("uint8", 1, "max_pool"),
        ("int16", 9, "average_pool"),
    ],
)
def test_other_types_on_vectors(variants, dtype, channels, op):
    x = conformance.data(
        np.random.default_rng(1), (8, 11, 49 if channels == 1 else 19, channels), dtype, "special"
    )
    NUMBA.check(Case(op, x, {"pool_size": 3, "strides": 2, "padding": "same"}))
    assert variants
    assert all(variant.form.lanes >= 8 for variant in variants)


def test_any_number_of_threads_gives_the_same_bits(variants, monkeypatch):
    x = np.random.default_rng(2).standard_normal((3, 30, 30, 37), "float32")
    runs = set()
    for count in ("1", "2", " 7 "):
        monkeypatch.setenv("KERAS_POOLING_NUM_THREADS", count)
        made = []
        for op, size in ("average_pool", 3), ("average_pool", 9), ("max_pool", 3), ("max_pool", 9):
            (y,), dx = NUMBA.vjp(
                Case(op, x, {"pool_size": size, "strides": 1, "padding": "same"}), x, x
            )
            made += y.tobytes(), dx.tobytes()
        runs.add(tuple(made))
    assert len(runs) == 1


@pytest.mark.parametrize("value", ["0", "-1", "two", "1.5"])
def test_a_bad_number_of_threads_is_refused(monkeypatch, value):
    monkeypatch.setenv("KERAS_POOLING_NUM_THREADS", value)
    with pytest.raises(ValueError, match=f"KERAS_POOLING_NUM_THREADS='{value}'"):
        threads.count()


def test_large_views_are_read_in_pieces_or_in_place():
    x = np.random.default_rng(3).standard_normal((6, 80, 160, 32), "float32")
    views = x[::-1, :, ::2], np.moveaxis(np.moveaxis(x, -1, 1).copy(), 1, -1)
    for view in views:
        options = {"seed": 1, "per_sample": True, "return_indices": True}
        got = ops.fractional_max_pool(view, 1.5, **options)
        with use_engine("numpy"):
            np.testing.assert_array_equal(got, ops.fractional_max_pool(view, 1.5, **options))


def test_denormals_count_where_the_caller_flushes_them():
    import torch

    x = np.array([1, 3, 2], "int32").view("float32").reshape(1, 3, 1)
    torch.set_flush_denormal(True)
    try:
        _, index = ops.max_pool(x, 3, return_indices=True)
    finally:
        torch.set_flush_denormal(False)
    assert index.item() == 1


def test_the_bounds_check_catches_an_overrun():
    script = """
import numpy as np
from keras_pooling.ops.core.host import HOST
from keras_pooling.ops.engines import numba
from keras_pooling.ops.core.windows import Axis
from keras_pooling.ops.core.windows import Windows
from keras_pooling.ops.core.primitives import Primitive
illegal = np.array([[3], [2]], "int32")
numba.run(Primitive.MAX, Windows(1, (Axis(None, 4, 1, 2),)), [np.zeros((1, 4, 1), "f4")], [illegal])
"""
    env = {**os.environ, "NUMBA_BOUNDSCHECK": "1"}
    done = subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, text=True)
    assert "IndexError" in done.stderr


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8"])
@pytest.mark.parametrize("shape", [(2, 301, 270), (1, 13, 29, 256), (1, 5, 6, 17, 300)])
def test_large_windows_on_many_channels(variants, shape, dtype):
    x = conformance.data(np.random.default_rng(0), shape, dtype, "special")
    size = (*[1] * (x.ndim - 3), 2)
    dilated = {"pool_size": (*shape[1:-2], shape[-2] // 2), "dilation_rate": size}
    for case in (
        Case("adaptive_max_pool", x, {"output_size": size}),
        Case("adaptive_max_pool", x, {"output_size": size, "return_indices": True}),
        Case("adaptive_average_pool", x, {"output_size": size}),
        Case("max_pool", x, {**dilated, "propagate_nans": False}),
    ):
        NUMBA.check(case)
    assert {v.form.op for v in variants} >= {"max", "sum"}


def test_each_sample_has_its_own_stretch(variants):
    for case in stretches.cases():
        NUMBA.check(case)
    assert {v.form.op for v in variants} >= {"max", "sum", "sum_transpose"}
