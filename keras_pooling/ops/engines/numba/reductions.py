"""The two ways to reduce the windows of a tile. Both work on many channels at once."""

from typing import Any, NamedTuple

import numpy as np

from keras_pooling.ops.engines.numba.lanes import (
    backward,
    merge,
    nothing,
    read,
    scaled,
    width,
    write,
)
from keras_pooling.ops.engines.numba.records import float64_at, int32_at
from keras_pooling.ops.engines.numba.runtime import inline, step
from keras_pooling.ops.engines.numba.tiles import Box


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
def _taps(line: Any, sample: int, target: int) -> tuple[int, int]:
    at = sample * line.target_pitch + target
    return int32_at(line.start, at), int32_at(line.count, at)


@step
def _origin(line: Any, sample: int, window: int) -> int:
    return int32_at(line.origin, sample * line.window_pitch + window)


@step
def _scale(line: Any, sample: int, window: int, used: bool) -> float:
    return float64_at(line.scale, sample * line.window_pitch + window) if used else 1.0


@step
def direct(
    source: Any,
    sources: Box,
    target: Any,
    targets: Box,
    lines: np.ndarray,
    tile: Tile,
    rows: np.ndarray,
    weights: np.ndarray,
) -> None:
    """Reads every source of every target: the fastest way unless windows overlap much."""
    outer, middle, inner = lines[0], lines[1], lines[2]
    sample, channels, lanes, back = tile.sample, tile.channels, width(source), backward(source)
    weighs, divides, gap = back & scaled(source), ~back & scaled(source), inner.step
    for i in range(tile.first[0], tile.stop[0]):
        for j in range(tile.first[1], tile.stop[1]):
            # The source rows of this target row: their offsets, labels and weights.
            (i0, depth), (j0, height), n = _taps(outer, sample, i), _taps(middle, sample, j), 0
            for s in range(depth):
                for t in range(height):
                    u, v = i0 + s * outer.step, j0 + t * middle.step
                    rows[0, n] = sources.offset + u * sources.strides[0] + v * sources.strides[1]
                    weights[n] = _scale(outer, sample, u, weighs) * _scale(
                        middle, sample, v, weighs
                    )
                    if back:
                        u, v = i - _origin(outer, sample, u), j - _origin(middle, sample, v)
                    elif tile.local:
                        u, v = u - i0, v - j0
                    rows[1, n] = u * outer.radix + v * middle.radix
                    n += 1
            area = _scale(outer, sample, i, divides) * _scale(middle, sample, j, divides)
            out = targets.offset + i * targets.strides[0] + j * targets.strides[1]
            for k in range(tile.first[2], tile.stop[2]):
                k0, length = _taps(inner, sample, k)
                divisor, origin = area * _scale(inner, sample, k, divides), k0 * tile.local
                for vector in range((channels + lanes - 1) // lanes):
                    c = min(vector * lanes, channels - lanes)
                    result = nothing(source, rows[1, 0] + k0)
                    for r in range(n):
                        for t in range(length):
                            w = k0 + t * gap
                            label = rows[1, r] + (k - _origin(inner, sample, w) if back else w)
                            weight = weights[r] * _scale(inner, sample, w, weighs)
                            at = rows[0, r] + w * channels + c
                            result = merge(result, read(source, at, label, weight))
                    write(target, out + k * channels + c, result, origin, divisor)


@step
def _slide(
    source: Any,
    at: int,
    pitch: int,
    target: Any,
    out: int,
    gap: int,
    line: Any,
    windows: tuple[int, int, int, bool],
    stack: Any,
) -> None:
    """One row of windows, at about three merges a cell whatever their width.

    A window is a suffix of the cells before `pivot`, kept on `stack`, joined to the run of cells
    after it. Nothing is ever subtracted, so no infinity, NaN or rounding error outlives its window.
    """
    (sample, begin, stop, local), lanes, back = windows, width(source), backward(source)
    weighs, divides = back & scaled(source), ~back & scaled(source)
    step, period, radix = line.step, line.period, line.radix
    for i in range(begin, min(begin + period, stop)):
        base = pivot = end = -1
        ahead = nothing(source, 0)
        while i < stop:
            first, count = _taps(line, sample, i)
            last = first + (count - 1) * step
            result = nothing(source, 0)
            if count > 0 and first >= pivot:
                base, pivot, end = first, last + step, last + step
                for t in range(count):
                    w = last - t * step
                    cell = read(source, at + w * pitch, w * radix, _scale(line, sample, w, weighs))
                    result = merge(cell, result)
                    write(stack, (w - base) * lanes, result, 0, 1.0)
            elif count > 0:
                while end <= last:
                    weight = _scale(line, sample, end, weighs)
                    cell = read(source, at + end * pitch, end * radix, weight)
                    ahead = cell if end == pivot else merge(ahead, cell)
                    end += step
                result = read(stack, (first - base) * lanes, 0, 1.0)
                if end > pivot:
                    result = merge(result, ahead)
            divisor = _scale(line, sample, i, divides)
            write(target, out + i * gap, result, first * radix * local, divisor)
            i += period


@inline
def separable(
    source: Any,
    sources: Box,
    target: Any,
    targets: Box,
    lines: np.ndarray,
    tile: Tile,
    halfway: Any,
    stack: Any,
) -> None:
    """One axis at a time, the last first, which keeps the first maximum in row-major order."""
    lanes, (sample, first, stop, low, high, channels, local) = width(source), tile
    row = (stop[2] - first[2]) * lanes
    # `halfway` holds a plane for each source of the first axis, after one plane of source rows.
    plane, spare = (stop[1] - first[1]) * row, (high[1] - low[1]) * row
    flat = lines[1].radix == 0
    for vector in range((channels + lanes - 1) // lanes):
        c = min(vector * lanes, channels - lanes)
        for i in range(low[0], high[0]):
            planes, windows = spare + (i - low[0]) * plane, (sample, first[2], stop[2], local)
            for j in range(low[1], high[1]):
                at = sources.offset + i * sources.strides[0] + j * sources.strides[1] + c
                out = (planes if flat else (j - low[1]) * row) - first[2] * lanes
                _slide(source, at, channels, halfway, out, lanes, lines[2], windows, stack)
            windows = sample, first[1], stop[1], local
            for k in range(0 if flat else stop[2] - first[2]):
                at, out = k * lanes - low[1] * row, planes + k * lanes - first[1] * row
                _slide(halfway, at, row, halfway, out, row, lines[1], windows, stack)
        windows = sample, first[0], stop[0], local
        for j in range(first[1], stop[1]):
            for k in range(first[2], stop[2]):
                at = spare + (j - first[1]) * row + (k - first[2]) * lanes - low[0] * plane
                out = targets.offset + j * targets.strides[1] + k * channels + c
                _slide(
                    halfway, at, plane, target, out, targets.strides[0], lines[0], windows, stack
                )
