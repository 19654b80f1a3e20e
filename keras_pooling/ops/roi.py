"""ROI align (K. He and others, arXiv 1703.06870), in stock ops on every framework.

A bin with few samples gathers the cells beside them. Any other is a product with a matrix for each
axis, whose shapes do not depend on the boxes' values.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from keras_pooling.ops import entry
from keras_pooling.ops.core import dtypes
from keras_pooling.ops.core.arguments import AXIS_LIMIT, Sizes, refusal
from keras_pooling.ops.core.arrays import Array, Arrays, ArrayT
from keras_pooling.ops.geometry import roi

_MOST_GATHERS = 64
"""A program grows with the cells that a bin gathers. This allows 2 samples in 3-D, and 4 in 2-D."""
_FEWEST_LINES = 8
"""The matrices take at least this many lines of the input in a step."""


@entry.op
def roi_align(
    inputs: ArrayT | Sequence[Any],
    boxes: Any,
    output_size: Sizes,
    data_format: str | None = "channels_last",
    *,
    spatial_scale: float = 1.0,
    sampling_ratio: int | None = 2,
    aligned: bool = True,
) -> ArrayT:
    """Divides each box into bins, and takes the mean of points interpolated in each bin.

    A point more than a cell outside the input counts as 0. A box with a coordinate that is not
    finite gives zeros, and boxes get no gradient.

    Args:
        inputs: An array with a batch axis, 1 to 3 spatial axes and a channel axis.
        boxes: `(batch, count, 2 * rank)`: the starts along the spatial axes, and then the ends.
            In 2-D that is Keras's `"yxyx"`.
        output_size: The number of bins, along all axes or along each.
        data_format: `"channels_last"`, `"channels_first"`, or `None` for Keras's setting.
        spatial_scale: Turns the boxes' units into cells, such as `1 / 16` for a stride of 16.
        sampling_ratio: The points in a bin along each axis. `None`, 0 and -1 mean as many as the
            bin is cells wide, rounded up, which takes longer.
        aligned: Cell `i` spans `i` to `i + 1`. With `False` its centre is at `i`, and a box is at
            least one cell wide, as in the first Mask R-CNN.

    Returns:
        `(batch, count, *output_size, channels)`, or `(batch, count, channels, *output_size)`, in
        the input's type if that is a float and otherwise in float32.

    Example:
        >>> from keras_pooling import ops
        >>> ops.roi_align([[[0.0], [2.0], [4.0], [8.0]]], [[[1, 3]]], 2).ravel().tolist()
        [2.0, 4.25]
    """
    source = entry.spatial(inputs, data_format, "ROIAlign")
    xp, rank, dtype = source.xp, source.rank, dtypes.averaged(source.xp.dtype(source.x))
    bins = roi.bins(rank, output_size, spatial_scale, sampling_ratio, aligned)
    boxes = _read_boxes(source, boxes)
    source.check_fits("output_size", output_size, (xp.shape(boxes)[1], *bins.output_size))
    cells = math.prod(source.sizes)
    if type(cells) is int and cells >= AXIS_LIMIT:
        raise refusal("inputs", "must have fewer than 2**31 cells a sample", source.shape)
    x = xp.cast(source.x, dtypes.widened(dtype))
    if source.first == 2:
        x = xp.transpose(x, (0, *range(2, rank + 2), 1))
    gathers = bins.sampling_ratio and (2 * bins.sampling_ratio) ** rank <= _MOST_GATHERS
    y = xp.fused(_by_gathers if gathers else _by_matrices, bins, x, xp.constant(boxes))
    if source.first == 2:
        y = xp.transpose(y, (0, 1, rank + 2, *range(2, rank + 2)))
    return xp.cast(y, dtype)


def _read_boxes(source: entry.Input, boxes: Any) -> Array:
    boxes = source.companion("boxes", boxes, dtypes.summed(source.xp.dtype(source.x)))
    shape, batch = source.xp.shape(boxes), source.shape[0]
    if len(shape) != 3 or entry.sizes_differ(shape, (batch, None, 2 * source.rank)):
        raise ValueError(
            f"`boxes` must be (batch, count, {2 * source.rank}), with the batch size of the input, "
            f"{tuple(source.x.shape)}. Received: boxes.shape={tuple(boxes.shape)}"
        )
    return boxes


def _by_gathers(xp: Arrays, bins: roi.Bins, x: Array, boxes: Array) -> Array:
    (batch, *sizes, channels), count = xp.shape(x), xp.shape(boxes)[1]
    axes = zip(roi.extents(xp, boxes, bins), sizes, bins.output_size)
    taps = [roi.taps(xp, *extent, n, m, bins.sampling_ratio or 0) for extent, n, m in axes]
    cells, weights = taps[0]
    for n, (more_cells, more_weights) in zip(sizes[1:], taps[1:]):
        cells = _outer(xp, operator.add, cells * xp.asarray(n, xp.dtype(cells)), more_cells)
        weights = _outer(xp, operator.mul, weights, more_weights)
    shape = batch, count * math.prod(bins.output_size), xp.shape(cells)[3]
    cells, weights = xp.reshape(cells, shape), xp.reshape(weights, shape)
    y = xp.weighted_rows(xp.reshape(x, (batch, math.prod(sizes), channels)), cells, weights)
    return xp.reshape(y, (batch, count, *bins.output_size, channels))


def _outer(xp: Arrays, combine: Callable[[Array, Array], Array], a: Array, b: Array) -> Array:
    """Pairs every bin and tap of `a` with every one of `b`. Both are (batch, boxes, bins, taps)."""
    (*boxes, bins, taps), (*_, more_bins, more_taps) = xp.shape(a), xp.shape(b)
    a = xp.reshape(a, (*boxes, bins, 1, taps, 1))
    b = xp.reshape(b, (*boxes, 1, more_bins, 1, more_taps))
    return xp.reshape(combine(a, b), (*boxes, bins * more_bins, taps * more_taps))


def _by_matrices(xp: Arrays, bins: roi.Bins, x: Array, boxes: Array) -> Array:
    axes = zip(roi.extents(xp, boxes, bins), xp.shape(x)[1:], bins.output_size)
    matrices = [roi.matrix(xp, *extent, n, m, bins.sampling_ratio) for extent, n, m in axes]
    dtype = xp.dtype(x)
    largest = float(np.finfo(dtype).max)
    finite = xp.module.abs(x) <= largest
    y = _product(xp, xp.where(finite, x, 0), matrices)

    def non_finite() -> Array:
        """A product would spread these to every bin, so only their places are pooled."""
        reach = [xp.cast(matrix > 0, dtype) for matrix in matrices]
        above, below = (
            _product(xp, 1 - xp.cast(within, dtype), reach) > 0
            for within in (x <= largest, x >= -largest)
        )
        zeros = xp.module.zeros_like(y)
        return xp.where(above, np.inf, zeros) + xp.where(below, -np.inf, zeros)

    return xp.plus_if(y, ~finite, non_finite)


def _product(xp: Arrays, x: Array, matrices: Sequence[Array]) -> Array:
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

    y = xp.sum_of(step, (lines + step_size - 1) // step_size)
    return xp.reshape(xp.transpose(y, (0, 1, 3, 2, 4)), (batch, count, *bins, channels))
