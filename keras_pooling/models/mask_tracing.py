"""Finds out which outputs of a layer carry a mask when the model runs.

A `KerasTensor` does not show this reliably: it lacks a mask that comes out of a nested model or a
custom layer. So the layer is traced on the backend's own abstract tensors, as Keras does to infer
shapes.
"""

import warnings
from collections.abc import Callable
from typing import Any

import keras

from keras_pooling.layers.masking import mask_of, rank_of, with_mask
from keras_pooling.layers.traversal import layers_within, overrides


def makes_masks(layer: Any) -> bool:
    """Whether the layer or one of its sublayers may create a mask for an input that has none."""
    return isinstance(layer, keras.Layer) and any(
        isinstance(each, keras.layers.Masking)
        or getattr(each, "mask_zero", False)
        or (isinstance(each, keras.layers.Lambda) and each.supports_masking)
        or "compute_mask" in overrides(each)
        for each in layers_within(layer)
    )


class _Traced(keras.Operation):
    def __init__(self, function: Callable[[list[Any]], Any]) -> None:
        super().__init__(name="traced")
        self.function = function

    def call(self, tensors: list[Any]) -> Any:
        self.function(tensors)
        return tensors[0]


def traced(function: Callable[[list[Any]], Any], inputs: list[Any]) -> None:
    """Calls `function` on abstract backend tensors with the shapes and types of `inputs`."""
    with warnings.catch_warnings(action="ignore"):  # Keras warns when a layer drops a mask.
        _Traced(function).compute_output_spec(inputs)


def output_mask_ranks(layer: Any, call: Any, given_rank: Callable[[Any], int]) -> list[int]:
    """Returns the rank of each output's mask, or 0 if it has none. `call` is `(args, kwargs)`."""
    flat = keras.tree.flatten(call)
    ranks: list[int] = []
    places = [i for i, each in enumerate(flat) if isinstance(each, keras.KerasTensor)]

    def trace(tensors: list[Any]) -> None:
        filled = list(flat)
        for i, x in zip(places, tensors):
            rank = given_rank(flat[i])
            filled[i] = (
                with_mask(x, keras.ops.ones(keras.ops.shape(x)[:rank], "bool")) if rank else x
            )
        args, kwargs = keras.tree.pack_sequence_as(call, filled)
        ranks[:] = [rank_of(mask_of(y)) for y in keras.tree.flatten(layer(*args, **kwargs))]

    traced(trace, [flat[i] for i in places])
    return ranks
