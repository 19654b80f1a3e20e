"""Ops under `torch.compile`. Dynamo records the call, and the compiler traces its body.

Importing this imports Dynamo, which takes seconds, so that waits until Dynamo is running.
"""

from typing import Any

import torch

from keras_pooling.ops.backends.torch import native
from keras_pooling.ops.core.registry import OPS


@torch.compiler.allow_in_graph
def call(name: str, *args: Any, **kwargs: Any) -> Any:
    with native.under_dynamo():
        return OPS[name](*args, **kwargs)


@torch.compiler.disable
def untraced(function: Any, *args: Any) -> Any:
    return function(*args)
