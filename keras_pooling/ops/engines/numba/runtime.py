"""Compiles kernels and keeps them on disk, and gives them what they need of the processor."""

import contextlib
import functools
import hashlib
import platform
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

X86 = platform.machine().lower() in ("x86_64", "amd64")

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
