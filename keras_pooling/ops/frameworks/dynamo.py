"""Ops under `torch.compile`. Dynamo records the call, and the compiler traces its body."""

from typing import Any

import torch

from keras_pooling.ops import pooling, seeds


@torch.compiler.allow_in_graph
def _node(name: str, *args: Any, **kwargs: Any) -> Any:
    return pooling.OPS[name](*args, **kwargs)


def call(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if "seed" in kwargs:  # a generator is no graph value, but its next state is
        kwargs = {**kwargs, "seed": seeds.advanced(kwargs["seed"])}
    return _node(name, *args, **kwargs)


@torch.compiler.disable
def untraced(function: Any, *args: Any) -> Any:
    return function(*args)
