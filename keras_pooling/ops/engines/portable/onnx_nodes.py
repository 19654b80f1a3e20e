"""ONNX's own pooling ops, for the exporters that can emit an ONNX op given its name."""

from typing import Any

import numpy as np

from keras_pooling.ops.core import arguments
from keras_pooling.ops.core.arrays import Array, Arrays
from keras_pooling.ops.core.host import HOST
from keras_pooling.ops.core.windows import Windows
from keras_pooling.ops.core.work import Work
from keras_pooling.ops.engines.portable.exported import RuntimeOp
from keras_pooling.ops.geometry import roi, stock_windows


def check_sizes(xp: Arrays, x: Array, is_fixed: bool) -> None:
    """Raises for a jax2onnx export at dynamic sizes, where it cannot compute cell positions."""
    if xp.context.for_onnx and xp.context.framework == "JAX" and not is_fixed:
        raise arguments.needs_fixed_sizes(x.shape)


def _attributes(windows: Windows) -> dict[str, Any] | None:
    """Returns the attributes of ONNX's `MaxPool` or `AveragePool` for undilated regular windows.

    Returns None if the op cannot express the windows.
    """
    rules = windows.rules
    counts_padding = stock_windows.counts_padding(windows)
    if windows.divisor or (counts_padding and any(rule.ceil_mode for rule in rules)):
        return None
    attributes: dict[str, Any] = {
        "kernel_shape": tuple(rule.window_size for rule in rules),
        "strides": tuple(rule.stride for rule in rules),
        **({"count_include_pad": 1} if counts_padding else {}),
    }
    if windows.static or all(rule.pads for rule in rules):
        pads = [
            rule.padding_at_any_size
            if rule.pads
            else rule.padding(HOST, axis.input_size, axis.output_size)
            for rule, axis in zip(rules, windows.axes)
        ]
        attributes["pads"] = tuple(cells for end in zip(*pads) for cells in end)
    elif all(rule.stride <= rule.window_size for rule in rules):
        attributes["auto_pad"] = "SAME_UPPER"
    else:
        # With `auto_pad`, ONNX Runtime computes negative padding if the stride exceeds the window.
        return None
    return attributes


def _pooling(xp: Arrays, work: Work, x: Array) -> Array:
    windows, attributes = work.windows, _attributes(work.windows) or {}
    name, last = "MaxPool" if work.is_maximum else "AveragePool", x.ndim - 1
    x = x if windows.first == 2 else xp.transpose(x, (0, last, *range(1, last)))
    y = xp.onnx_node(name, [x], (*x.shape[:2], *windows.output_sizes), **attributes)
    return y if windows.first == 2 else xp.transpose(y, (0, *range(2, last + 1), 1))


POOLING = RuntimeOp(lambda work: _attributes(work.windows) is not None, _pooling)


def has_roi_align(xp: Arrays, bins: roi.Bins, x: Array) -> bool:
    """Whether the export can use ONNX's `RoiAlign`.

    It needs a fixed `sampling_ratio`. With adaptive sampling, ONNX Runtime would allocate memory
    for every cell of a box, however large the box is.
    """
    if not (xp.context.export and xp.context.export.has_roi_align) or bins.sampling_ratio is None:
        return False
    return x.ndim == 4 and xp.dtype(x) == "float32"


def roi_align(xp: Arrays, bins: roi.Bins, x: Array, boxes: Array) -> Array:
    """Applies ONNX's `RoiAlign`, which takes a flat list of "xyxy" boxes, to channels-last `x`."""
    (batch, count, _), channels = xp.shape(boxes), xp.shape(x)[3]
    scales = np.tile(np.broadcast_to(bins.spatial_scale, 2), 2)
    corners = xp.reshape(roi.in_cells(xp, boxes, scales), (-1, 4))
    corners = xp.cast(xp.take(corners, np.array([1, 0, 3, 2]), 1), "float32")
    samples = xp.reshape(xp.broadcast(xp.expand_dims(xp.arange(batch), 1), (batch, count)), (-1,))
    y = xp.onnx_node(
        "RoiAlign",
        [xp.transpose(x, (0, 3, 1, 2)), corners, samples],
        (batch * count, channels, *bins.output_size),
        coordinate_transformation_mode="half_pixel" if bins.aligned else "output_half_pixel",
        output_height=bins.output_size[0],
        output_width=bins.output_size[1],
        sampling_ratio=bins.sampling_ratio,
    )
    return xp.reshape(xp.transpose(y, (0, 2, 3, 1)), (batch, -1, *bins.output_size, channels))
