"""What can be known of the CUDA engine without a GPU: it compiles, and is right on the host."""

import ctypes
import itertools
import os
import re
import subprocess
import sys

import numpy as np
import pytest

from benchmarks.counts import instructions
from keras_pooling.ops.core.host import HOST
from keras_pooling.ops.core.primitives import Primitive
from keras_pooling.ops.core.windows import Axis, Draw, Windows
from keras_pooling.ops.engines import cuda
from keras_pooling.ops.engines.cuda import planning, records
from keras_pooling.ops.engines.cuda.variants import Variant
from keras_pooling.ops.geometry import sliding
from keras_pooling.ops.geometry.unpooling import Unpooling
from tests.conformance import DTYPES, FLOATS


def variants_of(primitive, dtype, rank, channels, size, stride, side=40, batch=2**6, **flags):
    rules = sliding.rules(rank, size, stride, "same")
    windows = Windows(1, sliding.axes(HOST, rules, (side,) * rank), **flags)
    planner = planning.Planner(primitive, windows, (batch, *windows.input_sizes, channels), ())
    return {launch.variant for launch in planner.build(dtype, windows.winner_dtype, True).launches}


def variants():
    """Each type on the loops that need the most registers, and float32 on every kind of loop."""
    found, primitives = (
        {Variant("transpose"), Variant("draw")},
        [p for p in Primitive if not p.is_norm],
    )
    for primitive, channels in itertools.product(primitives, (1, 2, 16)):
        for dtype in FLOATS if primitive.backward or primitive.reads_winners else DTYPES:
            if channels > 1 or dtype in (*FLOATS, "uint8", "int64"):
                found |= variants_of(primitive, dtype, 3, channels, 3, 2)
        for rank, size, stride in (
            (1, 2, 2),
            (2, 2, 2),
            (2, 3, 2),
            (2, 3, 1),
            (3, 3, 1),
            (2, 4, 4),
            (2, 13, 1),
        ):
            found |= variants_of(primitive, "float32", rank, channels, size, stride)
        for rank, batch in itertools.product((2, 3), (1, 2**6)):
            found |= variants_of(
                primitive, "float32", rank, channels, 3, 2, 200, batch, indexed=True
            )
        found |= variants_of(primitive, "float32", 3, channels, 3, 2, side=2**11, indexed=True)
    found |= variants_of(Primitive.ARGMAX, "float16", 2, 16, 3, 2, skip_nans=True)
    for dtype, skip_nans in ("float32", False), ("bfloat16", True), ("uint8", False):
        flags = {"smallest": True, "skip_nans": skip_nans}
        found |= variants_of(Primitive.ARGMAX, dtype, 2, 16, 3, 2, **flags)
    for side, dtype in (8, "int8"), (2**11, "float32"):
        windows = Windows(1, (Axis(Unpooling(), side, 4, None),) * 3, indexed=True)
        planner = planning.Planner(Primitive.SCATTER_ADD, windows, (1, 4, 4, 4, 16), ())
        found |= {
            launch.variant for launch in planner.build(dtype, windows.winner_dtype, True).launches
        }
    return sorted(found)


def largest_of_each_kind():
    """For each op and each way to read, the variant with the most axes."""
    by_rank = sorted(variants(), key=lambda v: v.rank)
    return {(v.file, v.op, v.lanes > 1, v.offset): v for v in by_rank}.values()


@pytest.mark.slow_except("largest_of_each_kind-sm_90")
@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
@pytest.mark.parametrize("chosen", [largest_of_each_kind, variants])
def test_kernels_compile_and_stay_in_registers(chosen, architecture, monkeypatch):
    monkeypatch.setenv("CUDA_CACHE_DISABLE", "1")  # a cached build has no report
    local = r"(\d+) bytes (?:stack frame|spill stores|spill loads)"
    found = {v: set(re.findall(local, instructions.compiled(v, architecture)[1])) for v in chosen()}
    spilling = [f"{variant}: {sizes}" for variant, sizes in found.items() if sizes != {"0"}]
    assert not spilling, "\n".join(spilling)


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("case", instructions.MAIN_CASES, ids=lambda case: case.name)
def test_narrow_windows_cost_few_instructions_and_write_whole_packs(case, backward):
    variant, found = instructions.count(case, backward)
    assert found <= (7 if case.dtype == "float32" else 10)
    if backward or not case.first:
        wide_stores = sum("STG.E.128" in line for line in instructions.listing(variant))
        assert wide_stores >= variant.run


def test_a_kernel_with_a_loop_is_not_counted():
    with pytest.raises(ValueError, match="has a loop"):
        instructions.count(instructions.Case("max", (5, 5)), backward=False)


@pytest.mark.parametrize("random_cases", ["18", pytest.param("39", marks=pytest.mark.slow)])
def test_emulated_kernels_match_the_reference_under_the_sanitizers(random_cases):
    runtime = subprocess.check_output(["g++", "-print-file-name=libasan.so"], text=True).strip()
    done = subprocess.run(
        [sys.executable, "-m", "tests.engines.emulation", "0", random_cases],
        env={**os.environ, "LD_PRELOAD": runtime, "ASAN_OPTIONS": "detect_leaks=0"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-4000:]
    ops = "max", "min", "nanmax", "sum", "sum_transpose", "scatter_add"
    assert set(done.stdout.split()) >= {
        *(f"{file}:max" for file in ("transpose", "displacement", "gather", "draw")),
        *(f"{file}:{op}" for file in ("narrow", "reduce") for op in ops),
        "scatter:scatter_add",
    }


@pytest.mark.parametrize("divisor", [1, 2, 3, 7, 641, 2**16 + 1, 2**30, 2**31 - 1])
def test_division_by_multiplication_is_exact(divisor):
    _, magic, shift = records.divider(divisor)
    top = 2**31 - 1
    for n in (0, 1, divisor - 1, divisor, top - top % divisor - 1, top - top % divisor, top):
        assert magic < 2**32
        assert ((n * magic >> 32) + n) % 2**32 >> shift == n // divisor


def test_the_address_in_a_dlpack_capsule():
    x = np.arange(12, dtype="int32")[5:]
    assert ctypes.c_int32.from_address(cuda.capsule_pointer(x.__dlpack__())).value == 5


def test_a_gpu_without_cupy_gets_stock_ops_and_the_reason():
    script = """
import sys
sys.modules["cupy"] = None
from keras_pooling.ops import routing
print(routing.explanation(routing.Context("torch", "cuda"), "float32"))
"""
    said = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert said.startswith("portable: ") and "because CuPy, of the extra `cuda`" in said


@pytest.mark.slow
def test_cupy_and_the_frameworks_on_mock_devices(tmp_path):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--tb=short"]
    env = {**os.environ, "CUPY_CACHE_DIR": str(tmp_path)}
    done = subprocess.run([*command, "tests/engines/on_device.py"], env=env, capture_output=True)
    assert done.returncode == 0, (done.stdout + done.stderr).decode()[-8000:]


def launches_of(primitive, axes, shape, samples=(), **flags):
    windows = Windows(1, axes, **flags)
    planner = planning.Planner(primitive, windows, shape, samples)
    return planner.build("float32", windows.winner_dtype, True).launches


@pytest.mark.parametrize("primitive", [Primitive.SUM, Primitive.ARGMAX])
def test_a_long_window_is_shared_among_threads(primitive):
    axes = sliding.axes(HOST, sliding.rules(1, 16000), (16000,))
    parts, _ = launches_of(primitive, axes, (8, 16000, 64))
    assert parts.threads > 100 * 128


def test_the_gradient_of_a_long_fractional_average_stays_in_float32():
    axes, draw = (Axis(None, 5000, 3000, 3, shared=1),), Draw(False, True, False)
    _, spread = launches_of(Primitive.SUM_TRANSPOSE, axes, (1, 3000, 8), (1,), draw=draw)
    assert spread.variant.work == "float32"
