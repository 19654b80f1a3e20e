"""Fast pooling for Keras 3, with one answer on TensorFlow, JAX and torch.

The public API is what `__all__` lists here, in `ops`, in `layers` and in the `compat` modules.
"""

import importlib
from typing import TYPE_CHECKING, Any

from keras_pooling import _registration, ops
from keras_pooling.ops.engines import use_engine
from keras_pooling.ops.entry import explain

if TYPE_CHECKING:
    from keras_pooling import compat, layers, plotting
    from keras_pooling.models.averaging import predict_averaged

__version__ = "0.1.0"
__all__ = ["compat", "explain", "layers", "ops", "plotting", "predict_averaged", "use_engine"]

_registration.register_layers_with_keras()


def __getattr__(name: str) -> Any:
    # Importing Keras fixes its backend and takes seconds, so it waits until it is needed.
    if name in ("compat", "layers", "plotting"):
        return importlib.import_module(f"{__name__}.{name}")
    if name == "predict_averaged":
        importlib.import_module(f"{__name__}.layers")  # says so if Keras has no backend
        return importlib.import_module(f"{__name__}.models.averaging").predict_averaged
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
