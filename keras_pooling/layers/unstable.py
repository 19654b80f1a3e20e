"""Every private attribute of Keras's that we use.

Each function probes the object that it is given. If the attribute is gone, only the feature that
needs it stops: no layer needs one to pool, train, save or export.
"""

from typing import Any

import keras

REMAT = ("_remat_mode",)
"""Where a layer or an op keeps its `RematScope`. Without it, a converter's copy has no scope."""
PATHS = ("_path", "_parent_path")
"""Where a layer or a variable keeps its path. Without them, a copy gets a path of its own."""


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
        raise _gone("_keras_history", "To convert a model, use an earlier Keras")
    return x._keras_history.operation


def compile_arguments(model: keras.Model) -> dict[str, Any]:
    """What `compile` was given. `get_compile_config` would encode it, which loses a lambda."""
    if not hasattr(model, "_compile_config"):
        raise _gone("_compile_config", "Convert the model before you compile it")
    return model._compile_config.config


def torch_modules(layer: keras.Layer) -> dict[str, Any]:
    """On torch, the layers among a layer's attributes, which are kept apart from the others."""
    return vars(layer).get("_modules", {})


def lists_torch_parameters(layer: keras.Layer) -> bool:
    """Whether a layer has made its `torch_params`. Reading that property would make them."""
    return "_torch_params" in torch_modules(layer)


def _gone(name: str, remedy: str) -> Exception:
    return RuntimeError(
        f"Keras {keras.__version__} lacks the private attribute `{name}`, which the converters "
        f"need. The layers still work. {remedy}."
    )
