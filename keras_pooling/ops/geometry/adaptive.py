"""Adaptive windows: a given number of them, evenly spread over an axis of any length."""

from dataclasses import dataclass

import numpy as np

from keras_pooling.ops.core.arguments import refusal
from keras_pooling.ops.core.arrays import Array, Arrays, Size
from keras_pooling.ops.core.windows import Axis, Table
from keras_pooling.ops.geometry import sliding
from keras_pooling.ops.geometry.sliding import Sliding
from keras_pooling.ops.geometry.tables import listing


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


MOST_FOLLOWING = 2**15
"""The most windows over a stretch, so that its table can be worked out in int32."""


def over_stretches(xp: Arrays, kept: Array, length: int) -> Array:
    """A listing for each row of `kept`, of windows from its first true step to its last.

    A row with none gets the last step alone.
    """
    _, n = xp.shape(kept)
    steps, i = xp.cast(xp.arange(n), "int32"), xp.cast(xp.arange(length + 1), "int32")
    flags, last = xp.cast(kept, "int32"), xp.asarray(n - 1, "int32")
    first = last - xp.max(flags * (last - steps), 1)
    size = (xp.maximum(xp.max(flags * steps, 1) - first, 0) + 1)[:, None]
    # `i * size` may not fit.
    whole, rest = first[:, None] + i * (size // length), i * (size % length)
    start, stop = whole + rest // length, whole + (rest + (length - 1)) // length
    return listing(xp, start[:, :-1], stop[:, 1:] - start[:, :-1])


def unbroken(xp: Arrays, kept: Array) -> np.ndarray | None:
    """A 1-D mask's rows, if the host knows them and each has one run of true steps.

    Windows over the stretches then hold no masked step, which saves a copy of the input.
    """
    known = xp.host(kept)
    if known is None or not known.size:
        return None
    rows = known.reshape(len(known), -1)
    runs = rows[:, 0] + (rows[:, 1:] > rows[:, :-1]).sum(1)
    return rows if (runs == 1).all() else None


def listed_axis(xp: Arrays, size: Size, length: int) -> Axis:
    """The axis for those listings, whose stretches may have any size up to its own."""
    size = axis(xp, size, length).size
    span = min(size, size // length + 2) if type(size) is int else None
    return Axis(None, size, length, span, piles=True)
