"""An `autograd.Function` that TorchScript's exporter writes as one ONNX node of the type `name`.

Keras traces a dynamic size as 1, where the window may not fit, so `forward` cannot really pool. It
returns zeros instead, which is enough because the ONNX node does not store any size.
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
