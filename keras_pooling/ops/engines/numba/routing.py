"""The kernel that follows winners one by one: pick, and place where windows are large."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numba
import numpy as np

from keras_pooling.ops.core import dtypes
from keras_pooling.ops.core.windows import Table, Windows
from keras_pooling.ops.engines import threads
from keras_pooling.ops.engines.numba import runtime, tiles
from keras_pooling.ops.engines.numba.lanes import Format, extent, merge, nothing, read, view, write
from keras_pooling.ops.engines.numba.runtime import STANDARD_FLOATS, claim, swap_float_mode

BAND = 2**16
"""Elements that are zeroed at a time, so that they are still cached when values arrive."""


class Route(NamedTuple):
    """The jobs of one run: each is a band of a group of planes."""

    corners: tuple[np.ndarray, np.ndarray, np.ndarray]
    """For each axis, sample and window, what it adds to the offset of the window's first cell."""
    offsets: np.ndarray
    """For each one-byte winner, its offset from there."""
    bands: np.ndarray
    """A range of elements, then the ranges on the first and last axis of the windows over it."""
    lengths: tuple[int, int, int]
    channels: int
    cells: int
    planes: int
    planes_per_sample: int
    group: int


@functools.cache
def _kernel(places: bool, dtype: str, winner_dtype: str) -> Callable[..., None]:
    form = Format("copy", 1, dtypes.widened(dtype), "")
    as_data, as_sums = form.stored(dtype), form.stored(form.values)
    local, staged = winner_dtype == "uint8", places and dtype in dtypes.HALVES

    def follow(
        x: np.ndarray,
        y: np.ndarray,
        winners: np.ndarray,
        route: Route,
        scratch: np.ndarray,
        counter: np.ndarray,
    ) -> None:
        mode = swap_float_mode(STANDARD_FLOATS)
        cells, values = view(extent(x), (0, 0), as_data), view(extent(y), (0, 0), as_data)
        sums = view(extent(scratch), (0, 0), as_sums) if staged else cells
        channels, (depth, height, width), zero = route.channels, route.lengths, nothing(cells, 0)

        def visit(window: int, corner: int, base: int, size: int) -> None:
            winner = winners[np.uint64(window)]
            at = corner + (
                route.offsets[winner] if local else min(max(winner, -1), route.cells) * channels
            )
            if np.uint64(at) >= np.uint64(size):
                if not places:
                    write(values, window, zero, 0, 1.0)
            elif places:
                total = merge(read(sums, base + at, 0, 1.0), read(values, window, 0, 1.0))
                write(sums, base + at, total, 0, 1.0)
            else:
                write(values, window, read(cells, base + at, 0, 1.0), 0, 1.0)

        while True:
            job = claim(counter)
            first, band = job // len(route.bands) * route.group, route.bands[job % len(route.bands)]
            if first >= route.planes:
                break
            low, size, k0, k1 = band[0], band[1] - band[0], band[4], band[5]
            for plane in range(first, min(first + route.group, route.planes)):
                sample, home = (
                    plane // route.planes_per_sample,
                    plane * route.cells * channels + low,
                )
                a, b, c = route.corners
                outer, middle, inner = a[sample % len(a)], b[sample % len(b)], c[sample % len(c)]
                base = 0 if staged else home
                for e in range(size if places else 0):
                    write(sums, base + e, zero, 0, 1.0)
                for i in range(band[2], band[3]):
                    for j in range(height):
                        row = ((plane * depth + i) * height + j) * width
                        start = (outer[i] + middle[j] if local else 0) - low
                        if channels == 1:
                            for k in range(k0, k1):
                                visit(
                                    row + k,
                                    start + (inner[np.uint64(k)] if local else 0),
                                    base,
                                    size,
                                )
                            continue
                        for k in range(k0, k1):
                            corner = start + (inner[k] if local else 0)
                            for e in range(channels):
                                visit((row + k) * channels + e, corner + e, base, size)
                for e in range(size if staged else 0):
                    write(cells, home + e, read(sums, e, 0, 1.0), 0, 1.0)
        swap_float_mode(mode)

    table, data = np.zeros((1, 1), np.int64), runtime.BYTES
    route = numba.typeof(Route((table,) * 3, table[0], table, (1, 1, 1), 1, 1, 1, 1, 1))
    codes = numba.from_dtype(np.dtype(winner_dtype))[::1]
    variant = places, dtype, winner_dtype
    return runtime.compiled(follow, variant, data, data, codes, route, data, numba.int64[::1])


def _bands(places: bool, windows: Windows, table: Table, channels: int, planes: int) -> np.ndarray:
    """Cuts the first axis: for place, by cells, so that no two jobs add to the same one."""
    axis, slab = windows.axes[0], math.prod(windows.sizes[1:]) * channels
    start = table.start.reshape(-1, axis.length)
    end = start + (table.count.reshape(start.shape) - 1) * axis.dilation
    if places:
        extent = int((end - start).max()) + 1
        length = max(BAND // slab, 4 * (extent - 1), 1)  # windows on an edge are visited twice
        if planes == 1 and axis.size * slab > BAND:
            length = min(length, -(-axis.size // 2))
        low = np.arange(0, axis.size, length)
        high = np.minimum(low + length, axis.size)
        first = np.searchsorted(np.maximum.accumulate(end.max(0)), low)
        stop = np.searchsorted(np.minimum.accumulate(start.min(0)[::-1])[::-1], high)
    else:
        length = max(BAND // (math.prod(windows.lengths[1:]) * channels), 1)
        first = np.arange(0, axis.length, length)
        stop = np.minimum(first + length, axis.length)
        low, high = first * 0, first * 0 + axis.size
    others = (0, 1) if windows.rank == 1 else (0, windows.lengths[-1])
    ranges = (*others, first, stop) if windows.rank == 1 else (first, stop, *others)
    return np.stack(np.broadcast_arrays(low * slab, high * slab, *ranges), 1).astype(np.int64)


def plan(
    places: bool,
    windows: Windows,
    tables: Sequence[Table],
    shape: tuple[int, ...],
    dtype: str,
    winner_dtype: str,
) -> Callable[[np.ndarray, np.ndarray, np.ndarray], None]:
    """A function of the operand's bytes, the result's bytes and the winners."""
    planes, channels = math.prod(shape[: windows.first]), math.prod(shape[windows.stop :])
    corners, lengths = [np.zeros((1, 1), np.int64)] * 3, [1, 1, 1]
    offsets, codes = np.zeros(256, np.int64), np.arange(256)
    pitches = windows._replace(indexed=True).radices
    for a, slot in enumerate(tiles.SLOTS[windows.rank]):
        lengths[slot], pitch = windows.lengths[a], np.int64(pitches[a] * channels)
        if windows.local:
            corners[slot] = np.ascontiguousarray(tables[a].start * pitch).reshape(-1, lengths[slot])
            offsets += codes // windows.radices[a] * pitch
            codes = codes % windows.radices[a]
    cells = math.prod(windows.sizes)
    bands = _bands(places, windows, tables[0], channels, planes)
    size = max(cells, math.prod(lengths)) * channels
    sizes = channels, cells, planes, planes // shape[0], max(BAND // size, 1)
    route = Route(tuple(corners), offsets, bands, tuple(lengths), *sizes)  # type: ignore[arg-type]
    room = 4 * int((bands[:, 1] - bands[:, 0]).max()) if places and dtype in dtypes.HALVES else 0
    kernel = _kernel(places, dtype, winner_dtype)
    most = min(planes * size // BAND, -(-planes // route.group) * len(bands))

    def run(source: np.ndarray, target: np.ndarray, winners: np.ndarray) -> None:
        x, y = (target, source) if places else (source, target)
        codes = winners.view(winner_dtype)
        threads.share(lambda jobs: kernel(x, y, codes, route, np.empty(room, np.uint8), jobs), most)

    return run
