"""Where the bins of ROI align sample one axis, and what each cell then weighs.

Starts and sizes are `(batch, boxes, 1, 1)`, in cells. Whether a sample lies in range, and how many
samples a bin takes, is decided without dividing by a constant, which XLA would round otherwise.
"""

from typing import Any, NamedTuple

import numpy as np

from keras_pooling.ops.core import arguments
from keras_pooling.ops.core.arguments import refusal
from keras_pooling.ops.core.arrays import Array, Arrays, Size

_OUT_OF_RANGE = -8.0
_LARGEST = 2.0**100
"""Coordinates are cut to this, so that no size overflows. Their samples are far out of range."""


class Bins(NamedTuple):
    """The arguments of `roi_align` that place the samples."""

    output_size: tuple[int, ...]
    spatial_scale: float
    sampling_ratio: int | None
    aligned: bool


def bins(rank: int, output_size: Any, spatial_scale: Any, ratio: Any, aligned: Any) -> Bins:
    samples = 0 if ratio is None else arguments.whole(ratio, -1)
    if samples is None:
        rule = "must be a whole number from 1 to 2**24, or None, 0 or -1 to follow each box's size"
        raise refusal("sampling_ratio", rule, ratio)
    return Bins(
        arguments.sizes("output_size", output_size, rank),
        arguments.positive("spatial_scale", spatial_scale),
        samples if samples > 0 else None,
        arguments.flag("aligned", aligned),
    )


def _clip(xp: Arrays, x: Array, low: Any, high: Any) -> Array:
    return xp.minimum(xp.maximum(x, low), high)


def _ceil(xp: Arrays, x: Array) -> Array:
    return -xp.module.floor(-x)


def extents(xp: Arrays, boxes: Array, bins: Bins) -> list[tuple[Array, Array]]:
    """The start and size on each axis. A box that is not finite is moved out of range."""
    rank, dtype = len(bins.output_size), xp.dtype(boxes)
    finite = xp.module.abs(boxes) <= float(np.finfo(dtype).max)
    whole = xp.expand_dims(xp.min(xp.cast(finite, dtype), 2), 2) > 0
    limit = min(_LARGEST / bins.spatial_scale, _LARGEST)
    boxes = _clip(xp, xp.where(whole, boxes, 0.0), -limit, limit)
    starts = boxes[:, :, :rank] * bins.spatial_scale
    sizes = (boxes[:, :, rank:] - boxes[:, :, :rank]) * bins.spatial_scale
    starts, sizes = (starts - 0.5, sizes) if bins.aligned else (starts, xp.maximum(sizes, 1.0))
    starts, sizes = (xp.expand_dims(a, 3) for a in (xp.where(whole, starts, _OUT_OF_RANGE), sizes))
    return [(starts[:, :, a : a + 1], sizes[:, :, a : a + 1]) for a in range(rank)]


def taps(xp: Arrays, start: Array, size: Array, n: Size, m: int, g: int) -> tuple[Array, Array]:
    """The two cells beside each of a bin's `g` samples, and their weights.

    Both are `(batch, boxes, m, 2 * g)`. Either all of a bin's weights are above 0, or none is.
    """
    dtype, steps = xp.dtype(start), 2 * m * g
    end = xp.asarray(n, dtype)
    scaled = start * steps + size * xp.asarray(np.arange(1, steps, 2).reshape(m, g), dtype)
    in_range = xp.both(scaled >= -steps, scaled <= end * steps)
    position = _clip(xp, xp.where(in_range, scaled / steps, 0.0), 0.0, end - 1)
    below, share = xp.module.floor(position), xp.cast(in_range, dtype) / g
    weights = xp.concatenate([(1 - (position - below)) * share, (position - below) * share], 3)
    cells = xp.concatenate([below, below + 1], 3)
    # A weight of 0 would let NaN through, so such a tap takes part of another tap's weight.
    last = xp.expand_dims(xp.max(xp.where(weights > 0, cells, 0.0), 3), 3)
    cells = xp.where(weights > 0, cells, last)
    sharing = xp.cast(cells >= last, dtype)
    shared = xp.expand_dims(xp.sum(weights * sharing, 3) / xp.sum(sharing, 3), 3)
    return xp.cast(cells, xp.small_index_dtype()), xp.where(cells >= last, shared, weights)


def matrix(xp: Arrays, start: Array, size: Array, n: Size, m: int, g: Any) -> Array:
    """What each cell weighs in each bin, as `(batch, boxes, m, n)`. `g` may be None.

    The samples between two cells weigh as many samples at their mean position would. So the cost
    does not depend on their number.
    """
    dtype = xp.dtype(start)
    if g is None:
        nearest = xp.module.floor(size / m + 0.5)
        g = xp.maximum(nearest + xp.cast(nearest * m < size, dtype), 0.0)
    else:
        g = size * 0 + g
    place = xp.asarray(np.arange(m)[:, None], dtype)
    place = xp.where(size < 0, m - 1 - place, place)  # a reversed box is read from its low end
    start, size = start + xp.minimum(size, 0.0), xp.module.abs(size)
    total, end = xp.maximum(g * m, 1.0), xp.asarray(n, dtype)

    def samples_before(edge: Array) -> Array:
        return (start - edge) * -total / xp.maximum(size, 1 / _LARGEST) - 0.5

    # Gap `i` runs from cell `i - 1` to cell `i`. The last one includes its end.
    gaps = xp.cast(xp.arange(n + 1), dtype)
    up_to_end = xp.where(start + size <= end, total, xp.module.floor(samples_before(end)) + 1)
    counts = xp.concatenate([_ceil(xp, samples_before(gaps - 1)), up_to_end], 3)
    counts = _clip(xp, counts, place * g, (place + 1) * g)
    first, stop = counts[:, :, :, :-1], counts[:, :, :, 1:]
    position = start + (first + stop) / 2 * (size / total)
    upper = xp.where(gaps < 1, 1.0, _clip(xp, position - (gaps - 1), 0.0, 1.0))
    upper = xp.where(gaps >= end, 0.0, upper)
    share = (stop - first) / xp.maximum(g, 1.0)
    return (share * upper)[:, :, :, :-1] + (share * (1 - upper))[:, :, :, 1:]
