"""A run's geometry as NumPy records, which a kernel reads through one pointer.

Tuples of arrays would do too, but they double the time that Numba takes to compile a kernel.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from keras_pooling.ops.engines.numba.tiles import Line


def record_type(*fields: str) -> np.dtype:
    return np.dtype([(field, np.int64) for field in fields], align=True)


LINE = record_type(*Line._fields, "tile_count", "target_pitch", "window_pitch")
"""A `Line` with addresses for arrays. A pitch is the distance between two samples' rows."""


def pack(kind: np.dtype, *rows: tuple[Any, ...]) -> np.ndarray:
    """An array stands for its address, so the caller has to keep it alive."""
    plain = [tuple(v.ctypes.data if isinstance(v, np.ndarray) else v for v in row) for row in rows]
    return np.array(plain, kind)


def pitch(rows: np.ndarray) -> int:
    return rows.shape[1] if len(rows) > 1 else 0


def line(axis: Line) -> tuple[Any, ...]:
    return (*axis, len(axis.tiles), pitch(axis.start), pitch(axis.origin))


def _reader(kind: Any, result: Any) -> Any:
    @intrinsic
    def entry(_: Any, address: Any, index: Any) -> Any:
        def build(context: Any, b: Any, signature: Any, args: Any) -> Any:
            pointer = b.inttoptr(args[0], context.get_value_type(kind).as_pointer())
            value = b.load(b.gep(pointer, [args[1]]))
            return b.sext(value, ir.IntType(64)) if kind == types.int32 else value

        return result(types.int64, types.int64), build

    return entry


int32_at = _reader(types.int32, types.int64)
int64_at = _reader(types.int64, types.int64)
float64_at = _reader(types.float64, types.float64)
