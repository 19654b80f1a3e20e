"""Compiles kernels, keeps them on disk, and runs them on several threads."""

import contextlib
import functools
import hashlib
import os
import platform
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from keras_pooling.ops.arguments import refusal

X86 = platform.machine().lower() in ("x86_64", "amd64")
_THREADS = "KERAS_POOLING_NUM_THREADS"

# Kernels allocate nothing, so they do without Numba's reference counts and its slow compilation.
_OPTIONS = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}
step = numba.njit(no_cpython_wrapper=True, **_OPTIONS)
"""Decorates a function that kernels call."""
fused = numba.njit(no_cpython_wrapper=True, forceinline=True, **_OPTIONS)
"""The same for one in a hot loop, which LLVM then always inlines."""
inline = numba.njit(inline="always", **_OPTIONS)
"""The same for one that they call once, which is then not compiled twice."""

BYTES = numba.types.Array(numba.uint8, 1, "C")


@functools.cache
def _source_digest() -> str:
    here = Path(__file__).parent
    return hashlib.sha256(b"".join(map(Path.read_bytes, sorted(here.glob("*.py"))))).hexdigest()


def compiled(function: Callable[..., None], variant: Any, *arguments: Any) -> Callable[..., None]:
    """The entry point of `function` for these Numba types. It checks no type when called."""
    # Numba's cache notices changes to one source file only, and two processes can confuse the
    # variants that share a name. A name of its own for each build avoids both.
    key = repr((variant, _source_digest(), numba.config.BOUNDSCHECK))
    function.__qualname__ = f"{function.__name__}_{hashlib.sha256(key.encode()).hexdigest()[:20]}"
    dispatcher = numba.njit(nogil=True, **_OPTIONS)(function)
    with contextlib.suppress(RuntimeError):  # no folder is writable
        dispatcher.enable_caching()
    _dispatchers[variant] = dispatcher
    return dispatcher.compile(arguments)


_dispatchers: dict[Any, Any] = {}
"""They own the machine code."""


@intrinsic
def claim(_: Any, counter: Any) -> Any:
    """The number of a job that no other thread has."""

    def build(context: Any, b: Any, signature: Any, args: Any) -> Any:
        data = context.make_array(counter)(context, b, args[0]).data
        return b.atomic_rmw("add", data, ir.IntType(64)(1), "monotonic")

    return numba.int64(counter), build


@intrinsic
def keep_loops_rolled(_: Any) -> Any:
    """Has LLVM optimise the calling function for size.

    Loops over a window make two or three turns. Unrolled by 32, they spend longer getting ready.
    """
    return numba.none(), lambda _, b, *__: b.function.attributes.add("optsize")


STANDARD_FLOATS = 0x1F80


@intrinsic
def swap_float_mode(_: Any, mode: Any) -> Any:
    """Sets x86's MXCSR and returns the old value.

    TensorFlow's and XLA's threads flush denormals to zero, which would make a result depend on
    the thread that computed it.
    """

    def build(context: Any, b: Any, signature: Any, args: Any) -> Any:
        if not X86:
            return args[0]
        old, new = (cgutils.alloca_once_value(b, args[0]) for _ in range(2))
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t])
        for name, slot in (("stmxcsr", old), ("ldmxcsr", new)):
            function = cgutils.get_or_insert_function(b.module, kind, f"llvm.x86.sse.{name}")
            b.call(function, [b.bitcast(slot, cgutils.voidptr_t)])
        return b.load(old)

    return numba.int32(numba.int32), build


def empty(shape: Sequence[int], dtype: np.dtype, size: int) -> np.ndarray:
    """An array of `size` elements. A large one starts on a cache line, as the frameworks want."""
    size *= dtype.itemsize
    if size < 2**14:
        return np.empty(shape, dtype)
    memory = np.empty(size + 63, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % 64)


def threads() -> int:
    value = os.environ.get(_THREADS, "").strip()
    if not value:
        cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None
        return len(cores) if cores else os.cpu_count() or 1
    if not (value.isascii() and value.isdigit() and 1 <= int(value) <= 4096):
        raise refusal(_THREADS, "must be a whole number from 1 to 4096", value)
    return int(value)


@functools.cache
def _pool(size: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(size, "keras_pooling")


if hasattr(os, "register_at_fork"):  # a forked child has the pool but none of its threads
    os.register_at_fork(after_in_child=_pool.cache_clear)


def share(work: Callable[[np.ndarray], None], most: int) -> None:
    """Runs `work(counter)` on up to `most` threads, this one among them."""
    counter = np.zeros(1, np.int64)
    if most < 2:
        return work(counter)
    helpers, size = [], threads()
    with contextlib.suppress(RuntimeError):  # once Python is shutting down, no thread will help
        for _ in range(min(most, size) - 1):
            helpers.append(_pool(size - 1).submit(work, counter))
    try:
        work(counter)
    finally:
        for helper in helpers:
            if not helper.cancel():
                helper.result()
