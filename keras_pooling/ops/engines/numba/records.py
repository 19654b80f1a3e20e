"""A run's geometry as NumPy records, which a kernel reads through one pointer.

Tuples of arrays would do too, but they double the time that Numba takes to compile a kernel.
"""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from keras_pooling.ops.engines.numba.runtime import step
from keras_pooling.ops.engines.numba.tiles import Line


def record_type(*fields: str, floats: tuple[str, ...] = ()) -> np.dtype:
    return np.dtype([(field, "f8" if field in floats else "i8") for field in fields], align=True)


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


class Cursor(NamedTuple):
    """One sample's rows of a `LINE`. Unlike the record, it need not be reread after each store."""

    start: int
    taps: int
    origin: int
    scale: int
    step: int
    period: int
    radix: int


@step
def cursor(line: Any, sample: int) -> Cursor:
    targets, windows = sample * line.target_pitch, sample * line.window_pitch
    start, count = line.start + 4 * targets, line.taps + 4 * targets
    origins, scales = line.origin + 4 * windows, line.scale + 8 * windows
    return Cursor(start, count, origins, scales, line.step, line.period, line.radix)


@step
def taps(line: Cursor, target: int) -> tuple[int, int]:
    """A target's first source, and their number."""
    return int32_at(line.start, target), int32_at(line.taps, target)


@step
def origin(line: Cursor, window: int) -> int:
    return int32_at(line.origin, window)


@step
def scale(line: Cursor, window: int, used: bool) -> float:
    return float64_at(line.scale, window) if used else 1.0
