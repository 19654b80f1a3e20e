"""The tuned CPU engine: SIMD kernels on threads, compiled on first use and cached on disk."""

import functools
import math
from collections.abc import Sequence

import numba
import numpy as np
from llvmlite import binding

from keras_pooling.ops.core import dtypes, primitives
from keras_pooling.ops.core.host import HOST
from keras_pooling.ops.core.primitives import Primitive
from keras_pooling.ops.core.windows import Windows
from keras_pooling.ops.engines.numba import planning, runtime
from keras_pooling.ops.geometry.tables import tables_of

_NO_WINNERS = np.empty(0, np.uint8)
_PIECE = 2**20
"""Bytes of a scattered view that are copied at a time."""


@functools.cache
def obstacle(dtype: str) -> str | None:
    if numba.config.DISABLE_JIT:
        return "NUMBA_DISABLE_JIT is set"
    if dtype == "float16" and runtime.X86:
        features = numba.config.CPU_FEATURES
        if "+f16c" not in (
            binding.get_host_cpu_features().flatten() if features is None else features
        ):
            return "this processor cannot convert float16"
    return None


@functools.lru_cache(maxsize=256)
def _prepare(
    primitive: Primitive,
    windows: Windows,
    operands: tuple[tuple[tuple[int, ...], np.dtype], ...],
    listings: tuple[bytes, ...],
) -> tuple[tuple[int, ...], list[np.dtype], planning.Plan | None]:
    """The results' shape and types, and how to fill them."""
    shapes, names = [shape for shape, _ in operands], [dtype.name for _, dtype in operands]
    primitives.check(primitive, windows, shapes)
    shape, types = primitives.results(primitive, windows, shapes[0], names[0])
    plan = None
    if math.prod(shape):
        rows = [
            np.frombuffer(t, np.int32).reshape(-1, 2, m) for t, m in zip(listings, windows.lengths)
        ]
        if any(len(t) not in (1, shape[0]) for t in rows):
            raise ValueError(
                f"Per-sample windows must match the batch. Received: shape={shapes[0]}"
            )
        tables = tables_of(HOST, windows, [t[0] if len(t) == 1 else t for t in rows])
        plan = planning.plan(primitive, windows, tables, shapes[0], names[0], names[-1])
    return shape, [dtypes.numpy_dtype(name) for name in types], plan


def _bytes(x: np.ndarray) -> np.ndarray:
    return x.ravel().view(np.uint8)  # `ravel` copies what is not contiguous


def run(
    primitive: Primitive,
    windows: Windows,
    operands: Sequence[np.ndarray],
    listings: Sequence[np.ndarray],
    outputs: Sequence[np.ndarray] | None = None,
) -> Sequence[np.ndarray]:
    x = operands[0]
    if outputs is None and not operands[-1].flags.c_contiguous and x.ndim == windows.rank + 2:
        # The memory may be in the other layout, as with torch's `channels_last` memory format.
        here, there = (-1, 1) if windows.first == 1 else (1, -1)
        moved = [np.moveaxis(operand, here, there) for operand in operands]
        if moved[-1].flags.c_contiguous:
            primitives.check(primitive, windows, [operand.shape for operand in operands])
            made = run(primitive, windows._replace(first=3 - windows.first), moved, listings)
            return [np.moveaxis(result, there, here) for result in made]
    described = tuple([(operand.shape, operand.dtype) for operand in operands])
    tables = tuple([np.asarray(t, np.int32).tobytes() for t in listings])
    shape, types, plan = _prepare(primitive, windows, described, tables)
    if outputs is None:
        outputs = [runtime.empty(shape, dtype, math.prod(shape)) for dtype in types]
    if plan is None:
        return outputs
    if not x.flags.c_contiguous and x.nbytes > 2 * _PIECE and len(x) > 1:
        step = max(_PIECE * len(x) // x.nbytes, len(x) // 16, 1)
        for i in range(0, len(x), step):
            own = [t[i : i + step] if t.ndim == 3 else t for t in listings]
            pieces = [np.ascontiguousarray(operand[i : i + step]) for operand in operands]
            run(primitive, windows, pieces, own, [output[i : i + step] for output in outputs])
        return outputs
    winners = (*operands[1:], *outputs[1:], _NO_WINNERS)[0]
    plan(_bytes(x), _bytes(outputs[0]), _bytes(winners))
    return outputs
