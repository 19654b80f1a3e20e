"""A function that TorchScript's exporter writes as the ONNX node that it names.

Keras traces an open size as 1, at which a window need not fit. The node holds no size, so the
trace only needs zeros in the place of its result.
"""

from typing import Any

import torch


class Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, name: str, attributes: Any, shape: Any, *inputs: Any) -> torch.Tensor:
        return inputs[0].new_zeros(shape)

    @staticmethod
    def symbolic(graph: Any, name: str, attributes: Any, shape: Any, *inputs: Any) -> Any:
        typed = {key + ("_s" if type(value) is str else "_i"): value for key, value in attributes}
        return graph.op(name, *inputs, **typed)
