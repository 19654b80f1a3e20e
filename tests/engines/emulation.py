"""Runs the CUDA source on the host under the sanitizers, driven by the engine's real launches.

`test_cuda.py` starts this as a program, because AddressSanitizer has to be loaded first.
"""

import contextlib
import ctypes
import functools
import itertools
import math
import os
import subprocess
import sys
import tempfile
import weakref
from pathlib import Path

import numpy as np

from keras_pooling import ops
from keras_pooling.ops.engines import cuda
from keras_pooling.ops.engines.cuda import planning
from keras_pooling.ops.engines.cuda.variants import THREADS
from tests import conformance
from tests.engines import narrow_cases, stretches
from tests.engines.adapter import SINGLE_PRIMITIVE_OPS, Engine

_FOLDER = tempfile.TemporaryDirectory()
_COMPILE = [
    *("g++", "-std=c++17", "-shared", "-fPIC", "-w", "-pipe", "-fno-gnu-unique"),
    *("-include", str(Path(__file__).with_name("host.h")), "-x", "c++", "-"),
]
if "libasan" in os.environ.get("LD_PRELOAD", ""):
    _COMPILE += "-fsanitize=address,alignment,signed-integer-overflow", "-fno-sanitize-recover=all"
    # Linking the sanitizers' libraries takes as long as compiling, so the process brings them.
    _COMPILE += "-nostdlib", "-fno-exceptions"
    ctypes.CDLL("libubsan.so.1", ctypes.RTLD_GLOBAL)
_LIBC = ctypes.CDLL(None)
_LIBC.malloc.restype, _LIBC.malloc.argtypes = ctypes.c_void_p, [ctypes.c_size_t]
_LIBC.free.argtypes = [ctypes.c_void_p]
LAUNCHED = set()
WITH_BARRIERS = ("draw", "scatter")


@functools.cache
def _library(variant):
    LAUNCHED.add(variant)
    path = f"{_FOLDER.name}/{len(LAUNCHED)}.so"
    code, plain = variant.code() + "EXPORT_GRID", {**os.environ, "LD_PRELOAD": ""}
    subprocess.run([*_COMPILE, "-o", path], input=code, text=True, check=True, env=plain)
    return ctypes.CDLL(path)


def argument_bytes(variant):
    return _library(variant).argument_bytes()


def launch(variant, argument, blocks, threads, reverse=True):
    assert len(argument) == argument_bytes(variant), f"{variant} takes another argument"
    numbers = blocks, threads, variant.file in WITH_BARRIERS, reverse
    _library(variant).grid(argument, *map(ctypes.c_long, numbers))


class HostQueue:
    """Memory comes from `malloc` at its exact size, so the sanitizer sees any overrun."""

    device, stream = 0, 0
    current = contextlib.nullcontext

    def __init__(self, reverse):
        self.reverse = reverse

    def allocate(self, shape, dtype, offset=0):
        kind = conformance.numpy_dtype(dtype)
        size = (math.prod(shape) + offset) * kind.itemsize
        address = _LIBC.malloc(size)
        memory = (ctypes.c_uint8 * size).from_address(address)
        weakref.finalize(memory, _LIBC.free, address)
        ctypes.memset(address, 0x7B, size)
        array = np.frombuffer(memory, kind)[offset:].reshape(shape)
        return cuda.Buffer(address + offset * kind.itemsize, tuple(shape), dtype, array, self)

    def upload(self, array, offset=0):
        buffer = self.allocate(array.shape, array.dtype.name, offset)
        buffer.owner[...] = array
        return buffer

    def capturing(self):
        return False

    def fill(self, buffer, byte):
        ctypes.memset(buffer.pointer, byte, buffer.owner.nbytes)

    def launch(self, variant, threads, words):
        # The kernels with barriers number their blocks, and not their threads.
        assert 0 < threads <= planning.MOST_THREADS or variant.file in WITH_BARRIERS
        argument = np.array(words, np.int64).tobytes()
        launch(variant, argument, -(-threads // THREADS), THREADS, self.reverse)


def engine(offset=0, reverse=True):
    """`offset` elements lie before each operand, as in a view. `reverse` orders the threads."""

    def run(primitive, windows, operands, runtime_tables):
        queue = HostQueue(reverse)
        buffers = [queue.upload(operand, offset) for operand in operands]
        return [np.array(b.owner) for b in cuda.run(primitive, windows, buffers, runtime_tables)]

    return Engine("emulated CUDA", run)


def _loop_cases():
    """One case for each kind of loop, whatever the random ones happen to reach."""
    rng = np.random.default_rng(0)
    for shape, dtype, options in [
        ((2, 9, 37, 8), "float32", {"pool_size": 3, "strides": 2, "padding": "same"}),
        ((2, 5, 37, 3), "float32", {"pool_size": 3, "strides": 2, "padding": "same"}),
        ((1, 6, 7, 8), "float16", {"pool_size": 2}),
        ((1, 6, 7, 6, 8), "bfloat16", {"pool_size": 3, "strides": 1, "padding": "same"}),
        ((1, 9, 11, 2), "float64", {"pool_size": 5, "strides": 1, "dilation_rate": (1, 2)}),
        ((2, 9, 16), "uint8", {"pool_size": 2}),
    ]:
        x = conformance.data(rng, shape, dtype, "special")
        for op in ("max_pool", "average_pool"):
            yield conformance.Case(op, x, options, "loops", dy=rng.integers(-8, 9, 101) / 4)
    x = conformance.data(rng, (2, 40, 4), "float32", "special")
    for op in ("max_pool", "min_pool"):
        for size, propagates in itertools.product((3, 5), (False, True)):
            options = {"pool_size": size, "propagate_nans": propagates}
            yield conformance.Case(op, x, options, "loops")


def _check_that_the_order_of_threads_changes_no_bit(case):
    dy = np.random.default_rng(0).standard_normal(case.expected().values.shape, "float32")
    one, other = (engine(reverse=order).vjp(case, dy, case.x)[1] for order in (False, True))
    assert one.tobytes() == other.tobytes(), case


def _check_that_integers_are_summed_exactly():
    x = np.random.default_rng(0).integers(2**31, 2**32, (1, 40, 40, 2), "uint32")
    for size in 2, 20:
        blocks = 1, 40 // size, size, 40 // size, size, 2
        sums = functools.partial(
            ops.average_pool, pool_size=size, divisor_override=1, dtype="int64"
        )
        (found,) = engine().call(sums, x)
        np.testing.assert_array_equal(found, x.reshape(blocks).sum((2, 4), "int64"), strict=True)


def main(seed, count):
    _check_that_integers_are_summed_exactly()
    loops = list(_loop_cases())
    for case in [*conformance.ROWS, *loops]:
        engine().check(case)
    for case in narrow_cases.cases():
        engine().check(case)
    for case in narrow_cases.with_shared_winners():
        _check_that_the_order_of_threads_changes_no_bit(case)
    narrow_cases.check_that_every_loop_ran(LAUNCHED)
    wide = conformance.data(np.random.default_rng(0), (2, 700, 3, 2), "float32", "special")
    for op in ("max_pool", "average_pool"):  # few windows, so long that they are reduced in parts
        options = {"pool_size": (500, 2), "strides": (300, 1), "padding": "same"}
        engine().check(conformance.Case(op, wide, options))
        engine().check(conformance.Case(op, wide[:, :, 0], {"pool_size": 700}))
    long = conformance.data(np.random.default_rng(0), (2, 1000, 1), "float32")
    for pseudo_random in (False, True):  # more windows than a block has threads
        options = {"output_size": 700, "pseudo_random": pseudo_random, "per_sample": True}
        engine().check(conformance.Case("fractional_max_pool", long, {**options, "seed": (3, 9)}))
    for case in stretches.cases():
        engine().check(case)
    for case in loops[:4]:
        engine(offset=1).check(case)
    for case in conformance.random_cases(
        seed, count, conformance.FLOATS * 2 + conformance.DTYPES, SINGLE_PRIMITIVE_OPS
    ):
        engine().check(case)
    # What a tensor of more than 2**31 elements gets: several launches and 64-bit offsets.
    # A table is transposed an axis at a time, so a launch has room for the longest, of 70 cells.
    planning.MOST_THREADS, planning.UINT32_OFFSET_LIMIT = 70, 0
    cuda._plan.cache_clear()
    for case in conformance.random_cases(seed + 1, count // 3, ops=SINGLE_PRIMITIVE_OPS):
        engine().check(case)
    assert "libasan" in os.environ["LD_PRELOAD"]
    print(*sorted({f"{v.file}:{v.op}" for v in LAUNCHED}))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
