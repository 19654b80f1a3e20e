"""The tuned CPU engine: SIMD kernels on threads, compiled on first use and cached on disk.

`runtime` makes a plan for each new shape, and runs it on threads. The loops are in `kernels`,
written in the small language of `codegen`. This file is the entry point for NumPy arrays, and
`runtime/plan_directory.py` is the one for compiled programs.
"""

import ctypes
import functools
import math
from collections.abc import Callable, Sequence

import numba
import numpy as np
from llvmlite import binding

from keras_pooling.ops.core import dtypes, primitives
from keras_pooling.ops.core.primitives import Primitive
from keras_pooling.ops.core.windows import Windows
from keras_pooling.ops.engines import threads
from keras_pooling.ops.engines.numba.codegen.vectors import CACHE_LINE
from keras_pooling.ops.engines.numba.kernels import records
from keras_pooling.ops.engines.numba.kernels.records import Status
from keras_pooling.ops.engines.numba.runtime import execution, planning

_PIECE = 2**20
"""A non-contiguous input is copied and pooled in pieces of about this many bytes."""
_MOST_PIECES = 16
_ALIGNED = 2**8
"""A result of at least this many bytes starts on a cache line, so that a framework can use its
memory without a copy."""
_c_function = functools.cache(ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.POINTER(records.Call)))
_FAILURES: dict[int, Callable[[], Exception]] = {
    Status.NO_MEMORY: lambda: MemoryError("There is no memory for the kernel's scratch."),
    Status.OVERRUN: lambda: IndexError("A kernel would have overrun a buffer."),
}


@functools.cache
def obstacle(dtype: str) -> str | None:
    if numba.config.DISABLE_JIT:
        return "NUMBA_DISABLE_JIT is set"
    if dtype == "float16" and execution.X86:
        features = numba.config.CPU_FEATURES
        if "+f16c" not in (
            binding.get_host_cpu_features().flatten() if features is None else features
        ):
            return "this processor cannot convert float16"
    return None


def address(x: np.ndarray) -> int:
    """Returns `x.ctypes.data`, but several times as fast.

    It reads the data pointer directly: that is the first member of `PyArrayObject` after the
    header.
    """
    return ctypes.c_size_t.from_address(id(x) + object.__basicsize__).value


def empty(shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
    size = math.prod(shape) * dtype.itemsize
    if size < _ALIGNED:
        return np.empty(shape, dtype)
    memory = np.empty(size + CACHE_LINE - 1, np.uint8)
    return np.ndarray(shape, dtype, memory, -address(memory) % CACHE_LINE)


def run(
    primitive: Primitive,
    windows: Windows,
    operands: Sequence[np.ndarray],
    runtime_tables: Sequence[np.ndarray],
    outputs: Sequence[np.ndarray] | None = None,
) -> Sequence[np.ndarray]:
    x = operands[0]
    if outputs is None and not operands[-1].flags.c_contiguous and x.ndim == windows.rank + 2:
        # The memory may be in the other layout, as with torch's `channels_last` memory format.
        here, there = (-1, 1) if windows.first == 1 else (1, -1)
        moved = [np.moveaxis(operand, here, there) for operand in operands]
        if moved[-1].flags.c_contiguous:
            shapes = [array.shape for array in (*operands, *runtime_tables)]
            primitives.check(primitive, windows, *primitive.split(shapes))
            made = run(primitive, windows._replace(first=3 - windows.first), moved, runtime_tables)
            return [np.moveaxis(result, there, here) for result in made]
    plan = planning.plan(
        primitive,
        windows,
        tuple([array.shape for array in (*operands, *runtime_tables)]),
        tuple([dtypes.name_of(operand.dtype) for operand in operands]),
    )
    if outputs is None:
        outputs = [empty(plan.shape, dtypes.numpy_dtype(dtype)) for dtype in plan.types]
    if not x.flags.c_contiguous and x.nbytes > 2 * _PIECE and len(x) > 1:
        samples = max(_PIECE * len(x) // x.nbytes, len(x) // _MOST_PIECES, 1)
        for i in range(0, len(x), samples):
            part = slice(i, i + samples)
            own = [
                t[part] if t.ndim > windows.runtime_table_rank and len(t) > 1 else t
                for t in runtime_tables
            ]
            pieces = [np.ascontiguousarray(operand[part]) for operand in operands]
            run(primitive, windows, pieces, own, [output[part] for output in outputs])
    elif plan.record.jobs:
        operands = [np.ascontiguousarray(operand) for operand in operands]
        runtime_tables = [
            np.ascontiguousarray(runtime_table, np.int32) for runtime_table in runtime_tables
        ]
        buffers = operands[0], outputs[0], *operands[1:], *outputs[1:]
        execute(plan, [*map(address, buffers)], [*map(address, runtime_tables)])
    return outputs


def execute(
    plan: planning.Plan,
    buffers: Sequence[int],
    runtime_tables: Sequence[int],
    borrowed: threads.BorrowedThreads | None = None,
) -> None:
    """Runs a plan on contiguous memory. The addresses are in the order of a `Call`'s members."""
    call = records.Call(plan.address, *buffers, threads=1)
    if runtime_tables:
        call.runtime_tables[: len(runtime_tables)] = runtime_tables
    if plan.record.threads > 1:
        call.threads = min(plan.record.threads, threads.count())
        call.team, call.team_size = threads.team(call.threads, borrowed)
        if not call.team:
            execution.start_workers(call.threads)
    status = _c_function(plan.record.execute)(call)
    if status:
        raise _FAILURES[status]()
