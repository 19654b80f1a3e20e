"""Adaptive windows: a given number of them, evenly spread over an axis of any length."""

from dataclasses import dataclass

from keras_pooling.ops.core.arguments import refusal
from keras_pooling.ops.core.arrays import Arrays, Size
from keras_pooling.ops.core.windows import Axis, Table
from keras_pooling.ops.geometry import sliding
from keras_pooling.ops.geometry.sliding import Sliding


@dataclass(frozen=True)
class Adaptive:
    def table(self, xp: Arrays, size: Size, length: Size) -> Table:
        i = xp.arange(length)
        start = i * size // length
        count = ((i + 1) * size + (length - 1)) // length - start
        return Table(start, count, count)


def axis(xp: Arrays, size: Size, length: int | None) -> Axis:
    """With no `length`, each cell is a window."""
    if length is None:
        return sliding.axes(xp, (Sliding(1, 1),), (size,))[0]
    size = xp.fixed(size)
    if type(size) is int:
        span = size // length if size % length == 0 else min(size, size // length + 2)
        return Axis(Adaptive(), size, length, span)
    size = xp.require_size(size, lambda: refusal("inputs", "must have a cell on each axis", 0))
    return Axis(Adaptive(), size, length, None)
