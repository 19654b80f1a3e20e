"""ONNX's own pooling ops, for the exporter that traces with TorchScript.

Keras traces an open size as 1, at which a window need not fit. The node holds no size, so the
trace only needs a result with the right number of channels.
"""

from typing import Any

import torch

from keras_pooling.ops.core.host import HOST
from keras_pooling.ops.core.windows import Windows
from keras_pooling.ops.geometry import stock_windows


class _Pooling(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, name: str, attributes: Any, sizes: Any) -> torch.Tensor:
        return x.new_zeros((*x.shape[:2], *sizes))

    @staticmethod
    def symbolic(graph: Any, x: Any, name: str, attributes: Any, sizes: Any) -> Any:
        return graph.op(name, x, **dict(attributes))


def pooling(selects: bool, x: torch.Tensor, windows: Windows) -> torch.Tensor | None:
    rules: list[Any] = [axis.rule for axis in windows.axes]
    counts_padding = stock_windows.counts_padding(windows)
    if windows.divisor or (counts_padding and any(rule.ceil_mode for rule in rules)):
        return None
    attributes: dict[str, Any] = {
        "kernel_shape_i": [rule.window_size for rule in rules],
        "strides_i": [rule.stride for rule in rules],
        **({"count_include_pad_i": 1} if counts_padding else {}),
    }
    if windows.static or all(rule.pads for rule in rules):
        pads = [
            rule.padding_at_any_size
            if rule.pads
            else rule.padding(HOST, axis.input_size, axis.output_size)
            for rule, axis in zip(rules, windows.axes)
        ]
        attributes["pads_i"] = [cells for end in zip(*pads) for cells in end]
    elif all(rule.stride <= rule.window_size for rule in rules):
        attributes["auto_pad_s"] = "SAME_UPPER"
    else:  # ONNX Runtime comes to negative padding where windows leave gaps
        return None
    name, last = "MaxPool" if selects else "AveragePool", x.ndim - 1
    x = x if windows.first == 2 else x.permute(0, last, *range(1, last))
    y = _Pooling.apply(x, name, tuple(attributes.items()), [*map(int, windows.output_sizes)])
    return y if windows.first == 2 else y.permute(0, *range(2, last + 1), 1)
