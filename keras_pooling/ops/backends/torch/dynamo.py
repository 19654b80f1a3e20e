"""Ops under `torch.compile`. Dynamo records the call, and the compiler traces its body.

Importing this module imports Dynamo, which takes seconds. So import it only once Dynamo is running.
"""

from typing import Any

import torch

from keras_pooling.ops.backends.torch import context
from keras_pooling.ops.core.registry import OPS


@torch.compiler.allow_in_graph
def call(name: str, *args: Any, **kwargs: Any) -> Any:
    with context.under_dynamo():
        return OPS[name](*args, **kwargs)


@torch.compiler.assume_constant_result
def call_while_tracing(function: Any, x: torch.Tensor) -> Any:
    """Calls `function` once, at trace time. Its result becomes a constant in the graph."""
    with context.under_dynamo():
        return function(x)


@torch.compiler.disable
def untraced(function: Any, *args: Any) -> Any:
    return function(*args)
