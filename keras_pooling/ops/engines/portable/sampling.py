"""ROI align in stock ops. No shape depends on the boxes' values.

A bin with few sampling points gathers the cells next to each point. Any other bin reads all the
cells that it covers, in one of two ways: in tiles, whose number depends on the boxes' sizes, or by
multiplying the input by one weight matrix for each axis.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from keras_pooling.ops.core.arrays import Array, Size
from keras_pooling.ops.core.sampling import SamplingArrays
from keras_pooling.ops.geometry import roi

_MOST_GATHERS = 64
"""The most cells that a bin gathers, since the program grows with their number. This allows a
`sampling_ratio` of 2 in 3-D, and of 4 in 2-D."""
_FEWEST_LINES = 8
"""Each step of `_product` reads at least this many lines of the input."""
_MOST_CELLS_PER_BIN = 128
"""Matrices read the whole input for each box. They are still faster than tiles if the input has at
most this many cells per bin."""
_TILE_SIZES = {1: 16, 2: 4, 3: 3}
"""A tile's cells along each axis, by the rank."""
_STEPS_PER_INPUT = 16
"""A step of `_by_tiles` reads about `1 / _STEPS_PER_INPUT` of the input. Much smaller steps would
be wasteful, because the gradient of each step writes an array as large as the input."""


class Source(NamedTuple):
    """Each level as `(batch, cells, channels)`, and the boxes along each axis."""

    levels: Sequence[Array]
    boxes: Sequence[roi.Extent]
    offset: Array | None = None
    """For each box, the row at which its level starts when all levels are concatenated."""


def by_rows(
    xp: SamplingArrays, bins: roi.Bins, boxes: Array, cells: Size
) -> Callable[..., Array] | None:
    """Returns the function that samples a `Source` of `cells` cells, or None for `by_matrices`."""
    if bins.sampling_ratio and (2 * bins.sampling_ratio) ** len(bins.output_size) <= _MOST_GATHERS:
        return _by_gathers
    is_small = type(cells) is int and cells <= _MOST_CELLS_PER_BIN * math.prod(bins.output_size)
    is_symbolic = type(cells) is not int and not xp.context.dynamic_sizes
    if is_small or is_symbolic or 0 in boxes.shape:
        return None
    return _by_tiles if xp.can_loop_on_values(boxes) else None


def _by_gathers(xp: SamplingArrays, bins: roi.Bins, source: Source) -> Array:
    pairs = zip(source.boxes, bins.output_size)
    y = _weighted(xp, source, [roi.taps(xp, box, m, bins.sampling_ratio or 0) for box, m in pairs])
    (batch, count, *_), channels = xp.shape(source.boxes[0].start), xp.shape(y)[2]
    return xp.reshape(y, (batch, count, *bins.output_size, channels))


def _weighted(xp: SamplingArrays, source: Source, taps: Sequence[tuple[Array, Array]]) -> Array:
    """Returns one row of channels for each bin. `taps` has each axis's cells and weights."""
    cells, weights = taps[0]
    for box, (more_cells, more_weights) in zip(source.boxes[1:], taps[1:]):
        cells = _outer(xp, operator.add, cells * box.cells, more_cells)
        weights = _outer(xp, operator.mul, weights, more_weights)
    cells = cells if source.offset is None else cells + source.offset
    return xp.weighted_levels(source.levels, cells, xp.cast(weights, xp.dtype(source.levels[0])))


def _outer(
    xp: SamplingArrays, combine: Callable[[Array, Array], Array], a: Array, b: Array
) -> Array:
    """Pairs every bin and tap of `a` with every one of `b`. Both are (batch, boxes, bins, taps)."""
    (*boxes, bins, taps), (*_, more_bins, more_taps) = xp.shape(a), xp.shape(b)
    if xp.context.compiler == "torch.export":  # Core ML has no tensors of six axes
        i, j, s, t = np.indices((bins, more_bins, taps, more_taps)).reshape(4, -1)
        a = xp.take(xp.reshape(a, (*boxes, bins * taps)), i * taps + s, 2)
        b = xp.take(xp.reshape(b, (*boxes, more_bins * more_taps)), j * more_taps + t, 2)
    else:
        a, b = xp.expand_dims(xp.expand_dims(a, 3), 5), xp.expand_dims(xp.expand_dims(b, 2), 4)
    return xp.reshape(combine(a, b), (*boxes, bins * more_bins, taps * more_taps))


def _by_tiles(xp: SamplingArrays, bins: roi.Bins, source: Source) -> Array:
    """Numbers the tiles of all the bins of a sample, and sums a fixed number of tiles per step.

    A result is one bin of one box. `along` has each result's number of tiles on each axis. `stops`
    is the cumulative sum of the tile counts, so a result's tiles are numbered up to `stops - 1`.
    """
    joined = xp.concatenate(source.levels, 1) if len(source.levels) > 1 else source.levels[0]
    (batch, cells, channels), rank = xp.shape(joined), len(bins.output_size)
    count, width = xp.shape(source.boxes[0].start)[1], _TILE_SIZES[rank]
    results, index = count * math.prod(bins.output_size), xp.dtype(source.boxes[0].origin)
    reaches = [roi.reach(xp, *pair) for pair in zip(source.boxes, bins.output_size)]
    along = [(length + (width - 1)) // width for _, length in reaches]
    tiles = along[0]
    for more in along[1:]:
        tiles = _outer(xp, operator.mul, tiles, more)
    tiles = xp.reshape(tiles, (batch, results))
    stops = xp.cast(xp.cumsum(tiles), index)
    # The tiles of one bin are spread over `lanes` partial sums, since one long sum would accumulate
    # rounding error.
    lanes = 1 + cells // (_STEPS_PER_INPUT * width**rank * (1 + xp.non_negative(results - 1)))
    step_size, last = results * lanes, xp.asarray(results - 1, index)

    def step(number: Any, rows: Array, constants: Any) -> Array:
        all_boxes, offset, reaches, along, tiles, stops, last = constants
        slots = xp.cast(xp.arange(step_size), index)
        numbers = slots + xp.asarray(number * step_size, index)
        found = xp.cast(xp.searchsorted(stops, numbers), index)
        result = xp.minimum(found, last)
        owner = result // math.prod(bins.output_size)

        def taken(field: Any, at: Array = owner) -> Any:
            """Gathers `field[at]` for each tile of this step. By default `at` is the tile's box."""
            if field is None or not len(field.shape):
                return field
            flat = xp.reshape(field, (batch, math.prod(xp.shape(field)[1:])))
            return xp.take(flat, at, 1)[:, :, None, None]

        tile = taken(tiles - stops, result) + numbers[:, None, None]
        boxes, rest = [roi.Extent(*map(taken, box)) for box in all_boxes], result
        taps: list[tuple[Array, Array]] = []
        for a, m in reversed(list(enumerate(bins.output_size))):
            place, rest = rest % m, rest // m
            first, many = (taken(each, owner * m + place) for each in (reaches[a][0], along[a]))
            run = first + tile % many * width + xp.cast(xp.arange(width + 2), index)
            tile = tile // many
            place = xp.cast(place, xp.dtype(rows))[:, :, None, None]
            weights = roi.weights_of(xp, boxes[a], m, bins.sampling_ratio, place, run)
            weights = xp.where((found <= last)[:, :, None, None], weights, 0.0)
            positions = boxes[a].position_of(xp, run[:, :, :, :width])
            taps.insert(0, roi.without_zeros(xp, boxes[a], positions, weights))
        y = _weighted(xp, Source([rows], boxes, taken(offset)), taps)
        lane = slots % xp.asarray(lanes, index)
        y = xp.added_rows(y, result * xp.asarray(lanes, index) + lane, step_size)
        return xp.sum(xp.reshape(y, (batch, results, lanes, channels)), 2)

    most = xp.maximum(xp.max(xp.reshape(stops, (-1,)), 0), 1)  # an empty batch has no maximum
    steps = (most - 1) // xp.asarray(1 + xp.non_negative(step_size - 1), index) + 1
    constants = source.boxes, source.offset, reaches, along, tiles, stops, last
    y = xp.linear_sum(step, steps, joined, constants)
    return xp.reshape(y, (batch, count, *bins.output_size, channels))


def by_matrices(xp: SamplingArrays, bins: roi.Bins, x: Array, boxes: Sequence[roi.Extent]) -> Array:
    """Samples `x`, whose channels are last."""
    axes = zip(boxes, xp.shape(x)[1:], bins.output_size)
    matrices = [roi.matrix(xp, box, n, m, bins.sampling_ratio) for box, n, m in axes]
    dtype = xp.dtype(x)
    # An export multiplies in the boxes' type, since ONNX Runtime's int8 product may saturate.
    if xp.context.runtime:
        return xp.cast(_product(xp, xp.cast(x, xp.dtype(matrices[0])), matrices), dtype)
    largest = float(np.finfo(dtype).max)
    finite = xp.module.abs(x) <= largest
    y = _product(xp, xp.where(finite, x, 0), matrices)

    def non_finite() -> Array:
        """Returns the infinity or NaN to add to each bin that reads one, and 0 elsewhere.

        A matrix product would spread them to every bin, since `0 * inf` is NaN. So this multiplies
        masks of their positions instead.
        """
        reach = [xp.cast(matrix > 0, dtype) for matrix in matrices]
        above, below = (
            _product(xp, 1 - xp.cast(within, dtype), reach) > 0
            for within in (x <= largest, x >= -largest)
        )
        zeros = xp.module.zeros_like(y)
        return xp.where(above, np.inf, zeros) + xp.where(below, -np.inf, zeros)

    return xp.plus_if(y, ~finite, non_finite)


def _product(xp: SamplingArrays, x: Array, matrices: Sequence[Array]) -> Array:
    """Applies a matrix to each axis.

    A line is the cells along the last axis. Each step takes about as many lines as there are bins
    along the other axes, so that no intermediate result is much larger than the output.
    """
    batch, *sizes, width, channels = xp.shape(x)
    count, bins = xp.shape(matrices[0])[1], [int(matrix.shape[2]) for matrix in matrices]
    last = xp.reshape(matrices[-1], (batch, count * bins[-1], width))
    if not sizes:
        return xp.reshape(xp.matmul(last, x), (batch, count, *bins, channels))
    lines, rows = math.prod(sizes), math.prod(bins[:-1])
    x, step_size = xp.reshape(x, (batch, lines, width, channels)), max(rows, _FEWEST_LINES)
    cannot_loop = xp.context.runtime or xp.context.compiler == "torch.jit"
    at_once = cannot_loop and type(lines) is not int
    step_size, steps = (lines, 1) if at_once else (step_size, (lines + step_size - 1) // step_size)

    def step(number: Any) -> Array:
        wanted = xp.arange(step_size) + number * step_size
        taken = xp.minimum(wanted, xp.asarray(lines - 1, xp.dtype(wanted)))
        weights = xp.take(matrices[-2], taken % sizes[-1], 3)
        if len(sizes) > 1:
            outer = xp.take(matrices[0], taken // sizes[-1], 3)
            weights = xp.expand_dims(outer, 3) * xp.expand_dims(weights, 2)
        weights = xp.reshape(weights, (batch, count, 1, rows, step_size))
        part = xp.transpose(xp.take(x, taken, 1), (0, 2, 1, 3))
        part = xp.matmul(last, xp.reshape(part, (batch, width, step_size * channels)))
        part = xp.reshape(part, (batch, count, bins[-1], step_size, channels))
        return xp.matmul(weights * xp.cast(wanted <= taken, xp.dtype(x)), part)

    y = xp.sum_of(step, steps)
    return xp.reshape(xp.transpose(y, (0, 1, 3, 2, 4)), (batch, count, *bins, channels))
