"""ROI align (K. He and others, arXiv 1703.06870), on one map or on a feature pyramid."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from keras_pooling.ops.core import arguments, dtypes
from keras_pooling.ops.core.arguments import AXIS_LIMIT, Sizes, argument_error
from keras_pooling.ops.core.arrays import Array, Arrays, ArrayT
from keras_pooling.ops.core.sampling import SamplingArrays
from keras_pooling.ops.engines.portable import onnx_nodes, sampling
from keras_pooling.ops.geometry import roi
from keras_pooling.ops.inputs import entry

_LONGEST_FOR_FLOAT32_BOXES = 2**16
"""On a longer axis, rounding a coordinate to float32 could move it by over 1/500 of a cell."""
_LOW_BITS = 2**12


@entry.op
def roi_align(
    inputs: ArrayT | Sequence[Any],
    boxes: Any,
    output_size: Sizes,
    data_format: str | None = "channels_last",
    *,
    spatial_scale: float | Sequence[float] = 1.0,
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
        spatial_scale: Turns the boxes' units into cells, such as `1 / 16` for a stride of 16. It
            is one number, or one for each axis.
        sampling_ratio: The points in a bin along each axis. `None`, 0 and -1 use the bin's width in
            cells, rounded up, which is slower.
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
    bins = roi.bins(source.rank, output_size, spatial_scale, sampling_ratio, aligned)
    parts = _read_boxes(source, boxes)
    source.check_fits("output_size", output_size, (source.xp.shape(parts[0])[1], *bins.output_size))
    _check_cells("inputs", [source])
    return _in_callers_format(
        source,
        source.backend.sampling_arrays(source.xp).fused(
            _on_one_map, bins, _channels_last(source), *parts
        ),
    )


@entry.op
def multiscale_roi_align(
    levels: Sequence[ArrayT],
    boxes: Any,
    output_size: Sizes,
    data_format: str | None = "channels_last",
    *,
    strides: Sequence[float],
    canonical_size: float = 224,
    canonical_stride: float = 16,
    sampling_ratio: int | None = 2,
    aligned: bool = True,
) -> ArrayT:
    """`roi_align` of each box on the level of a feature pyramid that suits its size.

    A box's size is the geometric mean of its extents. It takes the level with the largest stride
    that is at most `canonical_stride * size / canonical_size`, or else the first level (T.-Y. Lin
    and others, arXiv 1612.03144). For strides that double, that is torchvision's rule.

    Args:
        levels: The feature maps, finest first. They share their batch, channels and type.
        boxes: As in `roi_align`, in the units of stride 1, such as the image's pixels.
        output_size: The number of bins, along all axes or along each.
        data_format: `"channels_last"`, `"channels_first"`, or `None` for Keras's setting.
        strides: One rising number for each level.
        canonical_size: The size of a box that takes the level of `canonical_stride`.
        canonical_stride: The stride of that level.
        sampling_ratio: As in `roi_align`.
        aligned: As in `roi_align`.

    Returns:
        What `roi_align` gives for each box on its level, with `spatial_scale=1 / stride`.

    Example:
        >>> import numpy as np
        >>> from keras_pooling import ops
        >>> levels = [np.full((1, 64, 64, 1), 8.0), np.full((1, 32, 32, 1), 16.0)]
        >>> boxes = [[[0, 0, 100, 100], [0, 0, 224, 224]]]
        >>> ops.multiscale_roi_align(levels, boxes, 1, strides=(8, 16)).ravel().tolist()
        [8.0, 16.0]
    """
    pyramid = roi.pyramid(strides, canonical_size, canonical_stride)
    sources = _read_levels(levels, data_format, len(pyramid.strides))
    finest, xp = sources[0], sources[0].xp
    bins = roi.bins(finest.rank, output_size, 1 / pyramid.strides[0], sampling_ratio, aligned)
    parts = _read_boxes(finest, boxes)
    finest.check_fits("output_size", output_size, (xp.shape(parts[0])[1], *bins.output_size))
    _check_cells("levels", sources)
    maps = [_channels_last(source) for source in sources]
    return _in_callers_format(
        finest,
        finest.backend.sampling_arrays(xp).fused(_on_a_pyramid, (bins, pyramid), *maps, *parts),
    )


def _read_levels(levels: Any, data_format: Any, count: int) -> list[entry.Input]:
    if not isinstance(levels, list | tuple) or len(levels) != count:
        rule = f"must be a list with an array for each of the {count} `strides`"
        raise argument_error(
            "levels", rule, levels, ValueError if isinstance(levels, list | tuple) else TypeError
        )
    with arguments.renamed(inputs="levels"):
        sources = [entry.spatial(x, data_format, "MultiScaleROIAlign") for x in levels]
    kinds = {(each.xp.module, each.xp.dtype(each.x), each.rank) for each in sources}
    shared = [(each.shape[0], each.channels) for each in sources]
    if len(kinds) > 1 or any(entry.sizes_differ(shared[0], each) for each in shared):
        rule = "must share their framework, type, rank, batch and channels"
        raise argument_error(
            "levels", rule, [(each.xp.dtype(each.x), tuple(each.x.shape)) for each in sources]
        )
    return sources


def _check_cells(name: str, sources: Sequence[entry.Input]) -> None:
    cells = sum(math.prod(source.sizes) for source in sources)
    onnx_nodes.check_sizes(sources[0].xp, sources[0].x, is_fixed=type(cells) is int)
    if type(cells) is int and cells >= AXIS_LIMIT:
        raise argument_error(name, "must have fewer than 2**31 cells a sample", sources[0].shape)


def _channels_last(source: entry.Input) -> Array:
    x = source.xp.cast(source.x, dtypes.summed(source.xp.dtype(source.x)))
    return x if source.first == 1 else source.xp.transpose(x, (0, *range(2, source.rank + 2), 1))


def _in_callers_format(source: entry.Input, y: Array) -> Array:
    """Gives a result the input's layout and type."""
    xp, rank = source.xp, source.rank
    y = y if source.first == 1 else xp.transpose(y, (0, 1, rank + 2, *range(2, rank + 2)))
    return xp.cast(y, dtypes.averaged(xp.dtype(source.x)))


def _read_boxes(source: entry.Input, boxes: Any) -> list[Array]:
    """Returns the boxes as one or two arrays that add up to them, in the dtype of the sums.

    There is a second array only if rounding to float32 could matter. It holds the low bits.
    """
    if source.xp.context.quantised:
        raise ValueError(
            "ROI align cannot be quantised, because 8 bits cannot place a box. Convert the layers "
            "before it and after it to integers, as two models, and keep it in floats."
        )
    with arguments.renamed(inputs="boxes"):
        _, own, boxes = entry.read(boxes, "a layer")
    shape, batch = own.shape(boxes), source.shape[0]
    if len(shape) != 3 or entry.sizes_differ(shape, (batch, None, 2 * source.rank)):
        raise ValueError(
            f"`boxes` must be (batch, count, {2 * source.rank}), with the batch size of the input, "
            f"{tuple(source.x.shape)}. Received: boxes.shape={tuple(boxes.shape)}"
        )
    dtype, given, parts = dtypes.summed(source.xp.dtype(source.x)), own.dtype(boxes), [boxes]
    if source.xp.context.for_onnx and source.xp.context.framework != "JAX":
        dtype = "float64"  # ONNX Runtime's quantiser does not quantise float64
    if dtype == "float32" and any(
        type(n) is not int or n > _LONGEST_FOR_FLOAT32_BOXES for n in source.sizes
    ):
        if given == "float64":
            parts = [rounded := own.cast(own.cast(boxes, dtype), given), boxes - rounded]
        elif given in dtypes.INTEGERS and dtypes.itemsize(given) >= 4:
            boxes = own.cast(boxes, "int64") if given.startswith("u") else boxes
            parts = [boxes - (low := boxes % _LOW_BITS), low]
    return [source.xp.stop_gradient(source.array_argument("boxes", part, dtype)) for part in parts]


def _rows(xp: Arrays, x: Array) -> Array:
    batch, *sizes, channels = xp.shape(x)
    return xp.reshape(x, (batch, math.prod(sizes), channels)) if sizes[1:] else x


def _on_one_map(xp: SamplingArrays, bins: roi.Bins, x: Array, *parts: Array) -> Array:
    if onnx_nodes.has_roi_align(xp, bins, x):
        return onnx_nodes.roi_align(xp, bins, x, parts[0])
    sizes = xp.shape(x)[1:-1]
    if form := sampling.by_rows(xp, bins, parts[0], math.prod(sizes)):
        return form(xp, bins, sampling.Source([_rows(xp, x)], roi.extents(xp, bins, parts, sizes)))
    # LiteRT's XNNPACK fails on the empty matrices of zero boxes. So if the number of boxes is
    # unknown, a dummy box is added, and its result is dropped.
    has_spare = xp.context.runtime == "LiteRT" and parts[0].shape[1] is None
    parts = tuple(xp.pad(part, 1, 0, 1, 0) if has_spare else part for part in parts)
    y = sampling.by_matrices(xp, bins, x, roi.extents(xp, bins, parts, sizes))
    return y[:, :-1] if has_spare else y


def _on_a_pyramid(
    xp: SamplingArrays, options: tuple[roi.Bins, roi.Pyramid], *arrays: Array
) -> Array:
    """Runs ROI align on all levels as one concatenated list of rows, where a form allows that.

    Each box then has the sizes and the row offset of its own level.
    """
    bins, pyramid = options
    maps, parts = arrays[: len(pyramid.strides)], arrays[len(pyramid.strides) :]
    reached = pyramid.reached(xp, sum(parts[1:], parts[0]), len(bins.output_size))
    sizes, scales = [xp.shape(x)[1:-1] for x in maps], [1 / each for each in pyramid.strides]
    *offsets, cells = itertools.accumulate(map(math.prod, sizes), initial=0)
    form = sampling.by_rows(xp, bins, parts[0], cells)
    if form is None:
        found = []
        for level, (x, scale) in enumerate(zip(maps, scales)):
            own = roi.on_level(xp, parts[0], reached, level)
            found.append(_on_one_map(xp, bins._replace(spatial_scale=scale), x, own, *parts[1:]))
        return sum(found[1:], found[0])

    def of_each_box(values: Sequence[Any], dtype: str = xp.small_index_dtype()) -> Array:
        chosen = xp.asarray(values[0], dtype)
        for large_enough, value in zip(reached, values[1:]):
            chosen = xp.where(xp.expand_dims(large_enough, 3), xp.asarray(value, dtype), chosen)
        return chosen

    own_sizes = [of_each_box(axis) for axis in zip(*sizes)]
    boxes = roi.extents(xp, bins, parts, own_sizes, of_each_box(scales, xp.dtype(parts[0])))
    rows = [_rows(xp, x) for x in maps]
    return form(xp, bins, sampling.Source(rows, boxes, of_each_box(offsets)))
