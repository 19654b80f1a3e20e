"""Computes where the bins of ROI align sample one axis, and the resulting weight of each cell.

Positions are in cells, and count from a cell near each box's start, so that they are as exact at
the end of a long axis as at its beginning. Whether a sample lies in range, and how many samples a
bin takes, is decided without dividing by a constant, because XLA rounds such a division
differently.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from keras_pooling.ops.core import arguments
from keras_pooling.ops.core.arguments import argument_error
from keras_pooling.ops.core.arrays import Array, Arrays, Size

_OUT_OF_RANGE = -8.0
_SLACK = 1e-6
"""Relative tolerance, so that rounding cannot move a box at a level's threshold down a level."""
_JUST_BELOW_ONE = 1 - 2.0**-22
_LARGEST = 2.0**100
"""Coordinates are clipped to this, so that no box size overflows. Samples at such coordinates are
far out of range anyway."""


class Bins(NamedTuple):
    """The arguments of `roi_align` that place the samples."""

    output_size: tuple[int, ...]
    spatial_scale: float | tuple[float, ...]
    sampling_ratio: int | None
    aligned: bool


def bins(rank: int, output_size: Any, spatial_scale: Any, ratio: Any, aligned: Any) -> Bins:
    samples = 0 if ratio is None else arguments.as_int(ratio, -1)
    if samples is None:
        rule = "must be a whole number from 1 to 2**24, or None, 0 or -1 to follow each box's size"
        raise argument_error("sampling_ratio", rule, ratio)
    return Bins(
        arguments.sizes("output_size", output_size, rank),
        _scales(spatial_scale, rank),
        samples if samples > 0 else None,
        arguments.flag("aligned", aligned),
    )


def _scales(given: Any, rank: int) -> float | tuple[float, ...]:
    entries = arguments.per_axis("spatial_scale", given, rank)
    scales = tuple(arguments.positive("spatial_scale", entry) for entry in entries)
    return scales[0] if len(set(scales)) == 1 else scales


class Pyramid(NamedTuple):
    """The arguments of `multiscale_roi_align` that give each box its level."""

    strides: tuple[float, ...]
    canonical_size: float
    canonical_stride: float

    def reached(self, xp: Arrays, boxes: Array, rank: int) -> list[Array]:
        """For each level but the first, which boxes are large enough: `(batch, boxes, 1)`."""
        unit = self.canonical_stride / self.canonical_size * (1 + _SLACK)
        extents = xp.maximum(boxes[:, :, rank:] - boxes[:, :, :rank], 0.0) * unit
        # Core ML's converter refuses a slice of a whole axis.
        sides = [extents[:, :, a : a + 1] for a in range(rank)] if rank > 1 else [extents]
        volume = math.prod(sides)
        return [volume >= stride**rank for stride in self.strides[1:]]


def pyramid(strides: Any, canonical_size: Any, canonical_stride: Any) -> Pyramid:
    read = tuple(arguments.positive("strides", each) for each in arguments.items(strides) or ())
    if not read or any(a >= b for a, b in itertools.pairwise(read)):
        raise argument_error("strides", "must be a sequence of rising numbers", strides)
    return Pyramid(
        read,
        arguments.positive("canonical_size", canonical_size),
        arguments.positive("canonical_stride", canonical_stride),
    )


def on_level(xp: Arrays, boxes: Array, reached: Sequence[Array], level: int) -> Array:
    """Keeps the boxes of `level`, and replaces the others by empty boxes that are out of range."""
    own = reached[level - 1] if level else None
    if level < len(reached):
        own = ~reached[level] if own is None else xp.both(own, ~reached[level])
    return boxes if own is None else xp.where(own, boxes, -_LARGEST)


class Extent(NamedTuple):
    """The boxes along one axis. Each field is `(batch, boxes, 1, 1)`, or broadcasts to that."""

    origin: Array
    """The cell from which the positions count, as an integer."""
    start: Array
    size: Array
    cells: Array
    """The length of the axis, as an integer."""

    def position_of(self, xp: Arrays, cell: Any) -> Array:
        return xp.cast(-self.origin + cell, xp.dtype(self.start))


def _clip(xp: Arrays, x: Array, low: Any, high: Any) -> Array:
    return xp.minimum(xp.maximum(x, low), high)


def _ceil(xp: Arrays, x: Array) -> Array:
    return -xp.module.floor(-x)


def in_cells(xp: Arrays, boxes: Array, scales: np.ndarray) -> Array:
    """Multiplies each coordinate by its scale. A box that is not finite is moved out of range."""
    marks = xp.expand_dims(xp.sum(boxes - boxes, 2), 2)
    scaled = _clip(xp, boxes * xp.asarray(scales, xp.dtype(boxes)), -_LARGEST, _LARGEST)
    return xp.where(xp.isnan(marks), _OUT_OF_RANGE, scaled)


def extents(
    xp: Arrays, bins: Bins, parts: Sequence[Array], sizes: Sequence[Size], own_scale: Any = None
) -> list[Extent]:
    """Returns the boxes' extent along each axis. A box that is not finite is moved out of range.

    The boxes are the sum of `parts`: the rounded coordinates and, optionally, their rounding
    errors. With `own_scale`, each box has a scale of its own, which is at most
    `bins.spatial_scale`.
    """
    rank, dtype, index = len(bins.output_size), xp.dtype(parts[0]), xp.small_index_dtype()
    scales = np.broadcast_to(bins.spatial_scale, rank).tolist()
    # `marks` is NaN for a box that is not finite, and 0 otherwise. When the condition of a `where`
    # is `isnan`, even tf2onnx exports a true select, which does not let NaN through.
    marks = xp.expand_dims(xp.sum(parts[0] - parts[0], 2), 2)
    limit = min(_LARGEST / max(scales), _LARGEST)
    parts = [_clip(xp, xp.where(xp.isnan(marks), 0.0, part), -limit, limit) for part in parts]
    marks, *parts = (xp.expand_dims(part, 3) for part in (marks, *parts))
    made = []
    for a, (n, scale) in enumerate(zip(sizes, scales)):
        scale = scale if own_scale is None else own_scale
        starts, ends = ([part[:, :, at : at + 1] for part in parts] for at in (a, rank + a))
        lengths = [end - start for start, end in zip(starts, ends)]
        size, starts = sum(lengths[1:], lengths[0]) * scale, [start * scale for start in starts]
        last = xp.asarray(n, dtype) * _JUST_BELOW_ONE
        origin = xp.module.floor(_clip(xp, sum(starts[1:], starts[0]), 0.0, last))
        start = sum(starts[1:], starts[0] - origin)
        start, size = (start - 0.5, size) if bins.aligned else (start, xp.maximum(size, 1.0))
        start = xp.where(xp.isnan(marks), _OUT_OF_RANGE, start)
        made.append(Extent(xp.cast(origin, index), start, size, xp.asarray(n, index)))
    return made


def taps(xp: Arrays, box: Extent, m: int, g: int) -> tuple[Array, Array]:
    """The two cells beside each of a bin's `g` samples, and their weights.

    Both are `(batch, boxes, m, 2 * g)`, and have been through `without_zeros`.
    """
    dtype, steps = xp.dtype(box.start), 2 * m * g
    low, end = box.position_of(xp, 0), box.position_of(xp, box.cells)
    odd = xp.asarray(np.arange(1, steps, 2).reshape(m, g), dtype)
    scaled = box.start * steps + box.size * odd
    in_range = xp.both(scaled >= (low - 1) * steps, scaled <= end * steps)
    position = _clip(xp, xp.where(in_range, scaled / steps, 0.0), low, end - 1)
    below, share = xp.module.floor(position), xp.cast(in_range, dtype) / g
    weights = xp.concatenate([(1 - (position - below)) * share, (position - below) * share], 3)
    return without_zeros(xp, box, xp.concatenate([below, below + 1], 3), weights)


def without_zeros(xp: Arrays, box: Extent, positions: Array, weights: Array) -> tuple[Array, Array]:
    """Converts whole positions to cells, and removes zero weights from bins that have others.

    Afterwards a bin's weights are all above 0, or all 0. A tap of weight 0 would spread a NaN in
    its cell, since 0 times NaN is NaN. So it is moved to the bin's last cell with a positive
    weight, and shares that cell's weight.
    """
    low, weighs = box.position_of(xp, 0), weights > 0
    last = xp.expand_dims(xp.max(xp.where(weighs, positions, low), 3), 3)
    positions = xp.where(weighs, positions, last)
    sharing = xp.cast(positions >= last, xp.dtype(weights))
    shared = xp.expand_dims(xp.sum(weights * sharing, 3) / xp.sum(sharing, 3), 3)
    cells = xp.minimum(box.origin + xp.cast(positions, xp.dtype(box.origin)), box.cells - 1)
    return cells, xp.where(positions >= last, shared, weights)


def reach(xp: Arrays, box: Extent, m: int) -> tuple[Array, Array]:
    """The first cell that each bin may read, and how many. Both are `(batch, boxes, m, 1)`."""
    low, last = box.position_of(xp, 0), box.position_of(xp, box.cells - 1)
    edges = box.start + box.size / m * xp.asarray(np.arange(m + 1)[:, None], xp.dtype(box.start))
    one, other = xp.module.floor(edges[:, :, :-1]), xp.module.floor(edges[:, :, 1:])
    first, final = (
        xp.cast(_clip(xp, position, low, last), xp.dtype(box.origin))
        for position in (xp.minimum(one, other), xp.maximum(one, other) + 1)
    )
    return box.origin + first, final - first + 1


def weights_of(xp: Arrays, box: Extent, m: int, g: Any, place: Array, cells: Array) -> Array:
    """Returns the weights of a run of adjacent cells in the bins numbered `place`.

    `m` is the number of bins, and `g` the samples in a bin, or None to follow each box's size. The
    last axis of `cells` holds the run, followed by two more cells.

    Interpolation is linear between two cells, so the samples there can all be counted at their mean
    position. The cost therefore does not depend on the number of samples.
    """
    start, size = box.start, box.size
    if g is None:
        nearest = xp.module.floor(size / m + 0.5)
        g = xp.maximum(nearest + xp.cast(nearest * m < size, xp.dtype(size)), 0.0)
    else:
        g = xp.minimum(xp.module.abs(size), 0.0) + g
    place = xp.where(size < 0, m - 1 - place, place)  # a reversed box is read from its low end
    start, size = start + xp.minimum(size, 0.0), xp.module.abs(size)
    total, low, end = xp.maximum(g * m, 1.0), box.position_of(xp, 0), box.position_of(xp, box.cells)

    def samples_before(edge: Array) -> Array:
        # The division comes last, because XLA may compute this expression twice and fuse only one
        # copy, so that the two would round differently.
        count = ((edge - start) * total - 0.5 * size) / xp.maximum(size, 1 / _LARGEST)
        return _clip(xp, count, -_LARGEST, _LARGEST)  # tf2onnx's select turns infinity into NaN

    # Gap `i` runs from cell `i - 1` to cell `i`. The last gap of the axis includes its end.
    gaps = box.position_of(xp, cells)
    up_to_end = xp.where(start + size <= end, total, xp.module.floor(samples_before(end)) + 1)
    counts = xp.where(gaps > end, up_to_end, _ceil(xp, samples_before(gaps - 1)))
    counts, gaps = _clip(xp, counts, place * g, (place + 1) * g), gaps[:, :, :, :-1]
    first, stop = counts[:, :, :, :-1], counts[:, :, :, 1:]
    position = start + (first + stop) / 2 * (size / total)
    upper = xp.where(gaps <= low, 1.0, _clip(xp, position - (gaps - 1), 0.0, 1.0))
    upper = xp.where(gaps >= end, 0.0, upper)
    share = (stop - first) / xp.maximum(g, 1.0)
    return (share * upper)[:, :, :, :-1] + (share * (1 - upper))[:, :, :, 1:]


def matrix(xp: Arrays, box: Extent, n: Size, m: int, g: Any) -> Array:
    """The weight of each of the `n` cells in each bin, as `(batch, boxes, m, n)`."""
    place = xp.asarray(np.arange(m)[:, None], xp.dtype(box.start))
    return weights_of(xp, box, m, g, place, xp.cast(xp.arange(n + 2), xp.dtype(box.origin)))
