"""The kernel in which every target gathers from its sources: max, sum, spread and most of place."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numba
import numpy as np

from keras_pooling.ops.engines.numba import records, runtime
from keras_pooling.ops.engines.numba.lanes import Format, extent, view
from keras_pooling.ops.engines.numba.records import cursor, int64_at
from keras_pooling.ops.engines.numba.reductions import Tile, direct, separable, strided
from keras_pooling.ops.engines.numba.runtime import (
    STANDARD_FLOATS,
    claim,
    keep_loops_rolled,
    step,
    swap_float_mode,
)
from keras_pooling.ops.engines.numba.tiles import Box
from keras_pooling.ops.engines.numba.weaving import unweave, weave, woven


class Variant(NamedTuple):
    """What a kernel is compiled for."""

    form: Format
    source: str
    target: str
    winners: str
    separable: bool
    woven: bool


class Launch(NamedTuple):
    """The jobs of one run: each is a tile of a group of planes.

    A plane is one index of the axes before the pooled ones or, with `bands`, a band of one.
    """

    channels: int
    samples: int
    planes: int
    """For each sample that has a table of its own."""
    local: bool
    group: int = 1
    bands: int = 1
    source_shift: int = 0
    target_shift: int = 0
    label_shift: int = 0
    """From one band to the next."""
    regions: np.ndarray = np.zeros(9, np.int64)
    """The edges, in the scratch bytes, of the values and labels of four views."""
    ratio: float = 0
    lead: int = 0
    """As in `Tile`."""
    window: int = 0
    interior_start: int = 0
    interior_stop: int = 0
    interior_step: int = 1
    """For a strided variant, the last axis's window and its `tiles.interior`."""


LAUNCH = records.record_type(*Launch._fields, floats=("ratio",))


@step
def _region(base: int, launch: Any, number: int) -> tuple[int, int]:
    edge = int64_at(launch.regions, number)
    return base + edge, int64_at(launch.regions, number + 1) - edge


@step
def _tile(lines: np.ndarray, job: int, launch: Any) -> tuple[Tile, int, int]:
    """A job's tile, its sample, and the first plane of its group."""
    a, b, c = lines[0], lines[1], lines[2]
    job, k = job // c.tile_count, c.tiles + 32 * (job % c.tile_count)
    job, j = job // b.tile_count, b.tiles + 32 * (job % b.tile_count)
    job, i = job // a.tile_count, a.tiles + 32 * (job % a.tile_count)
    groups = (launch.planes + launch.group - 1) // launch.group

    def column(n: int) -> tuple[int, int, int]:
        return int64_at(i, n), int64_at(j, n), int64_at(k, n)

    sample, ranges = job // groups, (column(0), column(1), column(2), column(3))
    cursors = cursor(a, sample), cursor(b, sample), cursor(c, sample)
    tile = Tile(
        cursors,
        *ranges,
        launch.channels,
        launch.local != 0,
        launch.window,
        launch.ratio,
        launch.lead,
    )
    return tile, sample, job % groups * launch.group


@functools.cache
def kernel(variant: Variant) -> Callable[..., None]:
    form, is_separable, is_woven = variant.form, variant.separable, variant.woven
    reads = form.op == "place"
    as_source = form.stored(variant.source, variant.winners if reads else "")
    as_target = form.stored(variant.target, "" if reads else variant.winners)
    is_strided, single = form.stride > 0, form._replace(lanes=1, stride=0, channels=0)
    as_one_source = single.stored(variant.source, variant.winners if reads else "")
    as_one_target = single.stored(variant.target, "" if reads else variant.winners)
    as_source_tile = form.stored(form.values, form.labels if reads else "")
    as_partial = form.stored(form.values, "" if reads else form.labels)

    def gather(
        x: np.ndarray,
        y: np.ndarray,
        winners: np.ndarray,
        launch: Any,
        lines: np.ndarray,
        scratch: np.ndarray,
        rows: np.ndarray,
        weights: np.ndarray,
        counter: np.ndarray,
    ) -> None:
        keep_loops_rolled()
        mode = swap_float_mode(STANDARD_FLOATS)
        source = view(extent(x), extent(winners), as_source)
        target = view(extent(y), extent(winners), as_target)
        base = (extent(scratch)[0] + 63) & -64
        if is_strided:
            one_source = view(extent(x), extent(winners), as_one_source)
            narrow = one_source, view(extent(y), extent(winners), as_one_target)
        if is_woven:
            source_tile = view(_region(base, launch, 0), _region(base, launch, 1), as_source_tile)
            target_tile = view(_region(base, launch, 2), _region(base, launch, 3), as_partial)
        if is_separable:
            halfway = view(_region(base, launch, 4), _region(base, launch, 5), as_partial)
            stack = view(_region(base, launch, 6), _region(base, launch, 7), as_partial)
        a, b, c, channels = lines[0], lines[1], lines[2], launch.channels
        strides_in = (b.sources * c.sources * channels, c.sources * channels, channels)
        strides_out = (b.targets * c.targets * channels, c.targets * channels, channels)
        size_in, size_out = a.sources * strides_in[0], a.targets * strides_out[0]
        while True:
            tile, sample, first = _tile(lines, claim(counter), launch)
            cursors, lo, hi, low, high, _, local, _, _, _ = tile
            if sample >= launch.samples:
                break
            count = min(launch.group, launch.planes - first)
            first += sample * launch.planes
            if is_woven:
                for p in range(launch.group):  # spare lanes repeat the last plane
                    plane, band = divmod(first + min(p, count - 1), launch.bands)
                    rows[2, p] = plane * size_in + band * launch.source_shift
                    rows[3, p] = plane * size_out + band * launch.target_shift
                    rows[4, p] = band * launch.label_shift
                tile = Tile(cursors, lo, hi, low, high, channels * launch.group, local, 0, 0.0, 0)
                inside, outside = woven(low, high, tile.channels), woven(lo, hi, tile.channels)
                weave(source, rows[2], strides_in, low, high, source_tile)
                if is_separable:
                    separable(source_tile, inside, target_tile, outside, tile, halfway, stack)
                else:
                    direct(source_tile, inside, target_tile, outside, tile, rows, weights)
                unweave(target_tile, target, rows[3], rows[4], strides_out, lo, hi)
            else:
                for plane in range(first, first + count):
                    inside = Box(plane * size_in, strides_in)
                    outside = Box(plane * size_out, strides_out)
                    if is_separable:
                        separable(source, inside, target, outside, tile, halfway, stack)
                    elif is_strided:
                        wide = source, target
                        strided(wide, inside, narrow, outside, tile, launch, rows, weights)
                    else:
                        direct(source, inside, target, outside, tile, rows, weights)
        swap_float_mode(mode)  # the last `claim`, being atomic, has flushed any streamed stores

    data, geometry = runtime.BYTES, (numba.from_dtype(LAUNCH), numba.from_dtype(records.LINE)[::1])
    notes = numba.int64[:, ::1], numba.float64[::1], numba.int64[::1]
    return runtime.compiled(gather, variant, data, data, data, *geometry, data, *notes)
