"""The two ways to reduce the windows of a tile. Both work on many channels at once."""

from typing import Any, NamedTuple

import numpy as np

from keras_pooling.ops.engines.numba.lanes import backward, merge, nothing, read, width, write
from keras_pooling.ops.engines.numba.runtime import step
from keras_pooling.ops.engines.numba.tiles import Box, Line


class Tile(NamedTuple):
    sample: int
    """The row of the tables."""
    first: tuple[int, int, int]
    stop: tuple[int, int, int]
    """The range of targets."""
    low: tuple[int, int, int]
    high: tuple[int, int, int]
    """The range of sources."""
    channels: int
    """At least a vector's worth. The last vector overlaps the one before it."""
    local: bool
    """Whether labels count from each window's first cell."""


@step
def _taps(line: Line, sample: int, target: int) -> tuple[int, int]:
    row = sample if len(line.start) > 1 else 0
    return np.int64(line.start[row, np.uint64(target)]), np.int64(
        line.count[row, np.uint64(target)]
    )


@step
def _origin(line: Line, sample: int, window: int) -> int:
    return np.int64(line.origin[sample if len(line.origin) > 1 else 0, np.uint64(window)])


@step
def _scale(line: Line, sample: int, window: int) -> float:
    if line.scale.size == 1:
        return line.scale[0, 0]
    return line.scale[sample if len(line.scale) > 1 else 0, np.uint64(window)]


@step
def direct(
    source: Any,
    sources: Box,
    target: Any,
    targets: Box,
    axes: tuple[Line, Line, Line],
    tile: Tile,
    rows: np.ndarray,
    weights: np.ndarray,
) -> None:
    """Reads every source of every target: the fastest way unless windows overlap much."""
    outer, middle, inner = axes
    sample, lanes, back = tile.sample, width(source), backward(source)
    for i in range(tile.first[0], tile.stop[0]):
        for j in range(tile.first[1], tile.stop[1]):
            # The source rows of this target row: their offsets, labels and weights.
            (i0, depth), (j0, height), n = _taps(outer, sample, i), _taps(middle, sample, j), 0
            for s in range(depth):
                for t in range(height):
                    u, v = i0 + s * outer.step, j0 + t * middle.step
                    rows[0, n] = sources.offset + u * sources.strides[0] + v * sources.strides[1]
                    if back:
                        weights[n] = _scale(outer, sample, u) * _scale(middle, sample, v)
                        u, v = i - _origin(outer, sample, u), j - _origin(middle, sample, v)
                    elif tile.local:
                        u, v = u - i0, v - j0
                    rows[1, n] = u * outer.radix + v * middle.radix
                    n += 1
            area = 1.0 if back else _scale(outer, sample, i) * _scale(middle, sample, j)
            out = targets.offset + i * targets.strides[0] + j * targets.strides[1]
            for k in range(tile.first[2], tile.stop[2]):
                k0, length = _taps(inner, sample, k)
                divisor = 1.0 if back else area * _scale(inner, sample, k)
                origin = k0 if tile.local else 0
                for vector in range((tile.channels + lanes - 1) // lanes):
                    c = min(vector * lanes, tile.channels - lanes)
                    result = nothing(source, rows[1, 0] + k0)
                    for r in range(n):
                        for t in range(length):
                            w = k0 + t * inner.step
                            label = rows[1, r] + (k - _origin(inner, sample, w) if back else w)
                            weight = weights[r] * _scale(inner, sample, w) if back else 1.0
                            at = rows[0, r] + w * sources.strides[2] + c
                            result = merge(result, read(source, at, label, weight))
                    write(target, out + k * targets.strides[2] + c, result, origin, divisor)


@step
def _slide(
    source: Any,
    at: int,
    pitch: int,
    target: Any,
    out: int,
    gap: int,
    line: Line,
    a: int,
    tile: Tile,
    stack: Any,
) -> None:
    """One row of windows, at about three merges a cell whatever their width.

    A window is a suffix of the cells before `pivot`, kept on `stack`, joined to the run of cells
    after it. Nothing is ever subtracted, so no infinity, NaN or rounding error outlives its window.
    """
    sample, lanes, back = tile.sample, width(source), backward(source)
    for residue in range(min(line.period, tile.stop[a] - tile.first[a])):
        base = pivot = end = -1
        ahead = nothing(source, 0)
        i = tile.first[a] + residue
        while i < tile.stop[a]:
            first, count = _taps(line, sample, i)
            last = first + (count - 1) * line.step
            result = nothing(source, 0)
            if count > 0 and first >= pivot:
                base, pivot, end = first, last + line.step, last + line.step
                for t in range(count):
                    w = last - t * line.step
                    weight = _scale(line, sample, w) if back else 1.0
                    result = merge(read(source, at + w * pitch, w * line.radix, weight), result)
                    write(stack, (w - base) * lanes, result, 0, 1.0)
            elif count > 0:
                while end <= last:
                    weight = _scale(line, sample, end) if back else 1.0
                    cell = read(source, at + end * pitch, end * line.radix, weight)
                    ahead = cell if end == pivot else merge(ahead, cell)
                    end += line.step
                result = read(stack, (first - base) * lanes, 0, 1.0)
                if end > pivot:
                    result = merge(result, ahead)
            origin = first * line.radix if tile.local else 0
            write(target, out + i * gap, result, origin, 1.0 if back else _scale(line, sample, i))
            i += line.period


@step
def separable(
    source: Any,
    sources: Box,
    target: Any,
    targets: Box,
    axes: tuple[Line, Line, Line],
    tile: Tile,
    halfway: Any,
    stack: Any,
) -> None:
    """One axis at a time, the last first, which keeps the first maximum in row-major order."""
    lanes, (first, stop, low, high) = width(source), tile[1:5]
    row = (stop[2] - first[2]) * lanes
    # `halfway` holds a plane for each source of the first axis, after one plane of source rows.
    plane, spare = (stop[1] - first[1]) * row, (high[1] - low[1]) * row
    flat = axes[1].radix == 0
    for vector in range((tile.channels + lanes - 1) // lanes):
        c = min(vector * lanes, tile.channels - lanes)
        for i in range(low[0], high[0]):
            planes = spare + (i - low[0]) * plane
            for j in range(low[1], high[1]):
                at = sources.offset + i * sources.strides[0] + j * sources.strides[1] + c
                out = (planes if flat else (j - low[1]) * row) - first[2] * lanes
                _slide(source, at, sources.strides[2], halfway, out, lanes, axes[2], 2, tile, stack)
            for k in range(0 if flat else stop[2] - first[2]):
                at, out = k * lanes - low[1] * row, planes + k * lanes - first[1] * row
                _slide(halfway, at, row, halfway, out, row, axes[1], 1, tile, stack)
        for j in range(first[1], stop[1]):
            for k in range(first[2], stop[2]):
                at = spare + (j - first[1]) * row + (k - first[2]) * lanes - low[0] * plane
                out = targets.offset + j * targets.strides[1] + k * targets.strides[2] + c
                _slide(halfway, at, plane, target, out, targets.strides[0], axes[0], 0, tile, stack)
