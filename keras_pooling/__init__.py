"""Fast pooling for Keras 3, with the same results on TensorFlow, JAX and torch.

The public API is what `__all__` lists here, in `ops`, in `layers` and in the `compat` modules.
"""

import importlib
from typing import TYPE_CHECKING, Any

from keras_pooling import _registration, ops
from keras_pooling.ops.inputs.entry import explain
from keras_pooling.ops.routing import use_engine

if TYPE_CHECKING:
    from keras_pooling import compat, layers, plotting
    from keras_pooling.models.averaging import ensemble, predict_averaged
    from keras_pooling.models.converting import from_keras, replace_layers, to_keras

__version__ = "0.5.0"
__all__ = [
    "compat",
    "ensemble",
    "explain",
    "from_keras",
    "layers",
    "ops",
    "plotting",
    "predict_averaged",
    "replace_layers",
    "to_keras",
    "use_engine",
]
_MODELS_MODULE_BY_FUNCTION = {
    "ensemble": "averaging",
    "from_keras": "converting",
    "predict_averaged": "averaging",
    "replace_layers": "converting",
    "to_keras": "converting",
}

_registration.register_layers_with_keras()


def __getattr__(name: str) -> Any:
    # Importing Keras fixes its backend and takes seconds, so the modules below load on first use.
    if name in ("compat", "layers", "plotting"):
        return importlib.import_module(f"{__name__}.{name}")
    if name in _MODELS_MODULE_BY_FUNCTION:
        # Importing `layers` first gives a clear error if Keras has no backend.
        importlib.import_module(f"{__name__}.layers")
        return getattr(
            importlib.import_module(f"{__name__}.models.{_MODELS_MODULE_BY_FUNCTION[name]}"), name
        )
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
