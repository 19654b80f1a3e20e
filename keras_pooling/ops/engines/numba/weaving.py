"""Weaves the same tile of several planes into one, so that the planes become channels.

This is what vectorises channels-first and few-channel inputs. A woven tile fits in the cache.
"""

from typing import Any, TypeAlias

import numpy as np

from keras_pooling.ops.engines.numba.lanes import move, turn, width
from keras_pooling.ops.engines.numba.runtime import inline, step
from keras_pooling.ops.engines.numba.tiles import Box

Triple: TypeAlias = tuple[int, int, int]


@step
def _eight(row: np.ndarray, p: int, plus: int) -> tuple[int, ...]:
    a, b, c, d = row[p] + plus, row[p + 1] + plus, row[p + 2] + plus, row[p + 3] + plus
    return a, b, c, d, row[p + 4] + plus, row[p + 5] + plus, row[p + 6] + plus, row[p + 7] + plus


@step
def _ramp(a: int, d: int) -> tuple[int, ...]:
    return a, a + d, a + 2 * d, a + 3 * d, a + 4 * d, a + 5 * d, a + 6 * d, a + 7 * d


@step
def _runs(low: Triple, high: Triple, strides: Triple) -> Triple:
    """A tile as rows that are contiguous in its plane: their numbers on two axes, and length."""
    depth, height, length = high[0] - low[0], high[1] - low[1], (high[2] - low[2]) * strides[2]
    if length == strides[1]:
        height, length = 1, length * height
        if length == strides[0]:
            depth, length = 1, length * depth
    return depth, height, length


@step
def woven(low: Triple, high: Triple, channels: int) -> Box:
    row = (high[2] - low[2]) * channels
    plane = (high[1] - low[1]) * row
    return Box(-(low[0] * plane + low[1] * row + low[2] * channels), (plane, row, channels))


@inline
def weave(
    source: Any, offsets: np.ndarray, strides: Triple, low: Triple, high: Triple, tile: Any
) -> None:
    """Copies the cells from `low` to `high` of the planes at `offsets` into `tile`."""
    lanes, (depth, height, length) = width(tile), _runs(low, high, strides)
    for i in range(depth):
        for j in range(height):
            at = (low[0] + i) * strides[0] + (low[1] + j) * strides[1] + low[2] * strides[2]
            out = (i * height + j) * length * lanes
            if length < 8:
                for e in range(length):
                    for p in range(lanes):
                        move(source, offsets[p] + at + e, tile, out + e * lanes + p, 0)
                continue
            for group in range(lanes // 8):
                p = 8 * group
                for block in range((length + 7) // 8):
                    e = min(8 * block, length - 8)
                    columns = _ramp(out + e * lanes + p, lanes)
                    turn(source, _eight(offsets, p, at + e), tile, columns, _ramp(0, 0))


@inline
def unweave(
    tile: Any,
    target: Any,
    offsets: np.ndarray,
    shifts: np.ndarray,
    strides: Triple,
    low: Triple,
    high: Triple,
) -> None:
    """The reverse of `weave`. Each plane's labels grow by its entry of `shifts`."""
    lanes, (depth, height, length) = width(tile), _runs(low, high, strides)
    for i in range(depth):
        for j in range(height):
            out = (low[0] + i) * strides[0] + (low[1] + j) * strides[1] + low[2] * strides[2]
            at = (i * height + j) * length * lanes
            if length < 8:
                for e in range(length):
                    for p in range(lanes):
                        move(tile, at + e * lanes + p, target, offsets[p] + out + e, shifts[p])
                continue
            for group in range(lanes // 8):
                p = 8 * group
                for block in range((length + 7) // 8):
                    e = min(8 * block, length - 8)
                    rows = _ramp(at + e * lanes + p, lanes)
                    turn(tile, rows, target, _eight(offsets, p, out + e), _eight(shifts, p, 0))
