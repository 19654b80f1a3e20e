"""The ways to reduce the windows of a tile. Each works on a vector of elements at a time."""

from typing import Any, NamedTuple

import numpy as np

from keras_pooling.ops.engines.numba.lanes import (
    backward,
    is_strided,
    merge,
    nothing,
    prefetch,
    read,
    scaled,
    width,
    within,
    write,
)
from keras_pooling.ops.engines.numba.records import Cursor, origin, scale, taps
from keras_pooling.ops.engines.numba.runtime import fused, inline, keep_loops_rolled, step
from keras_pooling.ops.engines.numba.tiles import Box


class Tile(NamedTuple):
    lines: tuple[Cursor, Cursor, Cursor]
    first: tuple[int, int, int]
    stop: tuple[int, int, int]
    """The range of targets."""
    low: tuple[int, int, int]
    high: tuple[int, int, int]
    """The range of sources."""
    channels: int
    """Unless views are strided, a vector's worth or more. The last one overlaps its neighbour."""
    local: bool
    """Whether labels count from each window's first cell."""
    window: int
    """For strided views, the cells in a window of the last axis."""
    ratio: float
    lead: int
    """The input is prefetched `lead` elements past `ratio` times the target's offset; 0 is off."""


@fused
def _row(
    source: Any,
    sources: Box,
    tile: Tile,
    i: int,
    j: int,
    rows: np.ndarray,
    weights: np.ndarray,
) -> tuple[int, float]:
    """Notes the offsets, labels and weights of a target row's source rows.

    Returns their number, and what they add to a divisor.
    """
    keep_loops_rolled()
    (outer, middle, _), back = tile.lines, backward(source)
    weighs, divides = back & scaled(source), ~back & scaled(source)
    (i0, depth), (j0, height), n = taps(outer, i), taps(middle, j), 0
    for s in range(depth):
        for t in range(height):
            u, v = i0 + s * outer.step, j0 + t * middle.step
            rows[0, n] = sources.offset + u * sources.strides[0] + v * sources.strides[1]
            weights[n] = scale(outer, u, weighs) * scale(middle, v, weighs)
            if back:
                u, v = i - origin(outer, u), j - origin(middle, v)
            elif tile.local:
                u, v = u - i0, v - j0
            rows[1, n] = u * outer.radix + v * middle.radix
            n += 1
    return n, scale(outer, i, divides) * scale(middle, j, divides)


@fused
def _target(
    source: Any,
    target: Any,
    out: int,
    tile: Tile,
    k: int,
    noted: tuple[int, float],
    rows: np.ndarray,
    weights: np.ndarray,
) -> None:
    """Target `k` of the row at `out`. With strided views, a vector of targets from there on."""
    keep_loops_rolled()
    line, channels, lanes, back = tile.lines[2], tile.channels, width(source), backward(source)
    weighs, divides = back & scaled(source), ~back & scaled(source)
    (n, area), (k0, length), gap = noted, taps(line, k), line.step
    divisor, corner = area * scale(line, k, divides), k0 * tile.local
    for vector in range(1 if is_strided(source) else (channels + lanes - 1) // lanes):
        c = 0 if is_strided(source) else min(vector * lanes, channels - lanes)
        if not back and tile.lead:  # one stream in order, which windows of several rows are not
            prefetch(
                source,
                int((out + k * channels + c) * tile.ratio) + tile.lead,
                int(lanes * tile.ratio),
            )
        result = nothing(source, rows[1, 0] + k0)
        for r in range(n):
            row, label, weight = rows[0, r] + c, rows[1, r], weights[r]
            for t in range(length):
                w = k0 + t * gap
                tap = k - origin(line, w) if back else w
                cell = read(
                    source, row + w * channels, label + tap, weight * scale(line, w, weighs)
                )
                result = merge(result, within(source, cell, tile.window - tap))
        write(target, out + k * channels + c, result, corner, divisor)


@step
def direct(
    source: Any,
    sources: Box,
    target: Any,
    targets: Box,
    tile: Tile,
    rows: np.ndarray,
    weights: np.ndarray,
) -> None:
    """Reads every source of every target: the fastest way unless windows overlap much."""
    keep_loops_rolled()
    for i in range(tile.first[0], tile.stop[0]):
        for j in range(tile.first[1], tile.stop[1]):
            noted = _row(source, sources, tile, i, j, rows, weights)
            out = targets.offset + i * targets.strides[0] + j * targets.strides[1]
            for k in range(tile.first[2], tile.stop[2]):
                _target(source, target, out, tile, k, noted, rows, weights)


@step
def strided(
    wide: Any,
    sources: Box,
    narrow: Any,
    targets: Box,
    tile: Tile,
    launch: Any,
    rows: np.ndarray,
    weights: np.ndarray,
) -> None:
    """`direct` for few channels, with vectors that run along the row.

    `wide` is a strided source and target for the interior; `narrow` takes the ends one by one.
    """
    keep_loops_rolled()
    first, stop, unit = tile.first[2], tile.stop[2], launch.interior_step
    touched = (width(wide[0]) + tile.channels - 1) // tile.channels
    hop = width(wide[0]) // tile.channels // unit * unit
    begin = max(first + (launch.interior_start - first) % unit, launch.interior_start)
    last = begin + (min(stop, launch.interior_stop) - touched - begin) // unit * unit
    begin, end = (begin, last + hop) if last >= begin else (stop, stop)
    for i in range(tile.first[0], tile.stop[0]):
        for j in range(tile.first[1], tile.stop[1]):
            noted = _row(wide[0], sources, tile, i, j, rows, weights)
            out = targets.offset + i * targets.strides[0] + j * targets.strides[1]
            k = begin
            while k < end:
                _target(wide[0], wide[1], out, tile, min(k, last), noted, rows, weights)
                k += hop
            for e in range(first, stop - (end - begin)):
                k = e if e < begin else e + (end - begin)
                _target(narrow[0], narrow[1], out, tile, k, noted, rows, weights)


@step
def _slide(
    source: Any,
    at: int,
    pitch: int,
    target: Any,
    out: int,
    gap: int,
    line: Cursor,
    windows: tuple[int, int, bool],
    stack: Any,
) -> None:
    """One row of windows, at about three merges a cell whatever their width.

    A window is a suffix of the cells before `pivot`, kept on `stack`, joined to the run of cells
    after it. Nothing is ever subtracted, so no infinity, NaN or rounding error outlives its window.
    """
    keep_loops_rolled()
    (begin, stop, local), lanes, back = windows, width(source), backward(source)
    weighs, divides = back & scaled(source), ~back & scaled(source)
    step, period, radix = line.step, line.period, line.radix
    for i in range(begin, min(begin + period, stop)):
        base = pivot = end = -1
        ahead = nothing(source, 0)
        while i < stop:
            first, count = taps(line, i)
            last = first + (count - 1) * step
            result = nothing(source, 0)
            if count <= 5:  # too few to repay the stack
                for t in range(count):
                    w = first + t * step
                    cell = read(source, at + w * pitch, w * radix, scale(line, w, weighs))
                    result = cell if t == 0 else merge(result, cell)
            elif first >= pivot:
                base, pivot, end = first, last + step, last + step
                for t in range(count):
                    w = last - t * step
                    cell = read(source, at + w * pitch, w * radix, scale(line, w, weighs))
                    result = merge(cell, result)
                    write(stack, (w - base) * lanes, result, 0, 1.0)
            else:
                while end <= last:
                    weight = scale(line, end, weighs)
                    cell = read(source, at + end * pitch, end * radix, weight)
                    ahead = cell if end == pivot else merge(ahead, cell)
                    end += step
                result = read(stack, (first - base) * lanes, 0, 1.0)
                if end > pivot:
                    result = merge(result, ahead)
            divisor = scale(line, i, divides)
            write(target, out + i * gap, result, first * radix * local, divisor)
            i += period


@inline
def separable(
    source: Any,
    sources: Box,
    target: Any,
    targets: Box,
    tile: Tile,
    halfway: Any,
    stack: Any,
) -> None:
    """One axis at a time, the last first, which keeps the first maximum in row-major order."""
    lanes, (lines, first, stop, low, high, channels, local, _, _, _) = width(source), tile
    row = (stop[2] - first[2]) * lanes
    # `halfway` holds a plane for each source of the first axis, after one plane of source rows.
    plane, spare = (stop[1] - first[1]) * row, (high[1] - low[1]) * row
    flat = lines[1].radix == 0
    for vector in range((channels + lanes - 1) // lanes):
        c = min(vector * lanes, channels - lanes)
        for i in range(low[0], high[0]):
            planes, windows = spare + (i - low[0]) * plane, (first[2], stop[2], local)
            for j in range(low[1], high[1]):
                at = sources.offset + i * sources.strides[0] + j * sources.strides[1] + c
                out = (planes if flat else (j - low[1]) * row) - first[2] * lanes
                _slide(source, at, channels, halfway, out, lanes, lines[2], windows, stack)
            windows = first[1], stop[1], local
            for k in range(0 if flat else stop[2] - first[2]):
                at, out = k * lanes - low[1] * row, planes + k * lanes - first[1] * row
                _slide(halfway, at, row, halfway, out, row, lines[1], windows, stack)
        windows = first[0], stop[0], local
        for j in range(first[1], stop[1]):
            for k in range(first[2], stop[2]):
                at = spare + (j - first[1]) * row + (k - first[2]) * lanes - low[0] * plane
                out = targets.offset + j * targets.strides[1] + k * channels + c
                _slide(
                    halfway, at, plane, target, out, targets.strides[0], lines[0], windows, stack
                )
