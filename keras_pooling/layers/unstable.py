"""Holds every use of Keras's private attributes.

Each function checks that its argument has the attribute. If a Keras release removes one, only the
feature that needs it stops working. No layer needs one to pool, train, save or export.
"""

from typing import Any

import keras

REMAT = ("_remat_mode",)
"""The attribute for a layer's or op's `RematScope`. If Keras drops it, copies lose their scope."""
PATHS = ("_path", "_parent_path")
"""The attributes for a layer's or variable's path. If Keras drops them, copies get new paths."""


def has_remat_scope(layer: keras.Layer) -> bool:
    return any(getattr(layer, name, None) is not None for name in REMAT)


def symbolic_mask(x: keras.KerasTensor) -> Any:
    """The mask that a symbolic tensor carries, or None."""
    return getattr(x, "_keras_mask", None)


def replace_symbolic_mask(x: keras.KerasTensor, old: Any, new: keras.KerasTensor) -> None:
    """Replaces the mask of `x` if it is `old`. A subclass's `compute_mask` may have set another."""
    if symbolic_mask(x) is old:
        x._keras_mask = new


def input_layer(x: keras.KerasTensor) -> Any:
    """The `InputLayer` behind a model's input. The converters need its name and its settings."""
    if not hasattr(x, "_keras_history"):
        raise _missing_attribute_error("_keras_history", "To convert a model, use an earlier Keras")
    return x._keras_history.operation


def compile_arguments(model: keras.Model) -> dict[str, Any]:
    """Returns the arguments of `compile`. `get_compile_config` serialises them, losing lambdas."""
    if not hasattr(model, "_compile_config"):
        raise _missing_attribute_error("_compile_config", "Convert the model before you compile it")
    return model._compile_config.config


def torch_modules(layer: keras.Layer) -> dict[str, Any]:
    """On torch, returns the attributes that are layers. torch stores them apart, in `_modules`."""
    return vars(layer).get("_modules", {})


def lists_torch_parameters(layer: keras.Layer) -> bool:
    """Whether a layer's `torch_params` exist yet. Reading that property would create them."""
    return "_torch_params" in torch_modules(layer)


def _missing_attribute_error(name: str, remedy: str) -> Exception:
    return RuntimeError(
        f"Keras {keras.__version__} lacks the private attribute `{name}`, which the converters "
        f"need. The layers still work. {remedy}."
    )
