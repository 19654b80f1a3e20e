"""The kernel in which every target gathers from its sources: max, sum, spread and most of place."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numba
import numpy as np

from keras_pooling.ops.engines.numba import runtime
from keras_pooling.ops.engines.numba.lanes import Format, view
from keras_pooling.ops.engines.numba.reductions import Tile, direct, separable
from keras_pooling.ops.engines.numba.runtime import STANDARD_FLOATS, claim, swap_float_mode
from keras_pooling.ops.engines.numba.tiles import UNIT, Box, Line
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

    axes: tuple[Line, Line, Line] = (UNIT,) * 3
    channels: int = 1
    samples: int = 1
    planes: int = 1
    """For each sample that has a table of its own."""
    group: int = 1
    bands: int = 1
    band_shifts: tuple[int, int, int] = (0, 0, 0)
    """From one band to the next: in the source, in the target and in the labels."""
    local: bool = False
    regions: tuple[int, ...] = (0,) * 9
    """The edges in the scratch bytes of the values and labels of four views."""


@functools.cache
def kernel(variant: Variant) -> Callable[..., None]:
    form, is_separable, is_woven = variant.form, variant.separable, variant.woven
    reads = form.op == "place"
    as_source = form.stored(variant.source, variant.winners if reads else "")
    as_target = form.stored(variant.target, "" if reads else variant.winners)
    as_source_tile = form.stored(form.values, form.labels if reads else "")
    as_partial = form.stored(form.values, "" if reads else form.labels)

    def gather(
        x: np.ndarray,
        y: np.ndarray,
        winners: np.ndarray,
        launch: Launch,
        scratch: np.ndarray,
        rows: np.ndarray,
        weights: np.ndarray,
        counter: np.ndarray,
    ) -> None:
        mode = swap_float_mode(STANDARD_FLOATS)
        axes, channels, edge = launch.axes, launch.channels, launch.regions
        source, target = view(x, winners, as_source), view(y, winners, as_target)
        source_tile = view(scratch[edge[0] : edge[1]], scratch[edge[1] : edge[2]], as_source_tile)
        target_tile = view(scratch[edge[2] : edge[3]], scratch[edge[3] : edge[4]], as_partial)
        halfway = view(scratch[edge[4] : edge[5]], scratch[edge[5] : edge[6]], as_partial)
        stack = view(scratch[edge[6] : edge[7]], scratch[edge[7] : edge[8]], as_partial)
        row_in, row_out = axes[2].sources * channels, axes[2].targets * channels
        strides_in = (axes[1].sources * row_in, row_in, channels)
        strides_out = (axes[1].targets * row_out, row_out, channels)
        size_in, size_out = axes[0].sources * strides_in[0], axes[0].targets * strides_out[0]
        a, b, c = axes[0].tiles, axes[1].tiles, axes[2].tiles
        groups = (launch.planes + launch.group - 1) // launch.group
        while True:
            job = claim(counter)
            job, k = job // len(c), job % len(c)
            job, j = job // len(b), job % len(b)
            job, i = job // len(a), job % len(a)
            sample, first = job // groups, job % groups * launch.group
            if sample >= launch.samples:
                break
            lo, hi = (a[i, 0], b[j, 0], c[k, 0]), (a[i, 1], b[j, 1], c[k, 1])
            low, high = (a[i, 2], b[j, 2], c[k, 2]), (a[i, 3], b[j, 3], c[k, 3])
            count = min(launch.group, launch.planes - first)
            first += sample * launch.planes
            if is_woven:
                for p in range(launch.group):  # spare lanes repeat the last plane
                    plane = first + min(p, count - 1)
                    plane, band = plane // launch.bands, plane % launch.bands
                    rows[2, p] = plane * size_in + band * launch.band_shifts[0]
                    rows[3, p] = plane * size_out + band * launch.band_shifts[1]
                    rows[4, p] = band * launch.band_shifts[2]
                tile = Tile(sample, lo, hi, low, high, channels * launch.group, launch.local)
                inside, outside = woven(low, high, tile.channels), woven(lo, hi, tile.channels)
                weave(source, rows[2], strides_in, low, high, source_tile)
                if is_separable:
                    separable(source_tile, inside, target_tile, outside, axes, tile, halfway, stack)
                else:
                    direct(source_tile, inside, target_tile, outside, axes, tile, rows, weights)
                unweave(target_tile, target, rows[3], rows[4], strides_out, lo, hi)
            else:
                tile = Tile(sample, lo, hi, low, high, channels, launch.local)
                for plane in range(first, first + count):
                    inside = Box(plane * size_in, strides_in)
                    outside = Box(plane * size_out, strides_out)
                    if is_separable:
                        separable(source, inside, target, outside, axes, tile, halfway, stack)
                    else:
                        direct(source, inside, target, outside, axes, tile, rows, weights)
        swap_float_mode(mode)

    arrays = numba.int64[:, ::1], numba.float64[::1], numba.int64[::1]
    buffers = (runtime.BYTES,) * 3
    return runtime.compiled(
        gather, variant, *buffers, numba.typeof(Launch()), runtime.BYTES, *arrays
    )
