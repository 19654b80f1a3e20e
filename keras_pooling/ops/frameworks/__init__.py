"""Finds the framework of an array. Each framework's module has the same four functions:

- `adopt(x)`: the input in the form that the other three take;
- `arrays(x)`: its array namespace;
- `site(x)`: where it lives, for the choice of engine;
- `run(primitive, windows, operands, listings)`: a primitive, with its derivatives attached.
"""

import functools
import importlib
import sys
from typing import Any

from keras_pooling.ops.arrays import Array, Arrays

_MODULES = {
    "tensorflow": "tensorflow",
    "jax": "jax",
    "jaxlib": "jax",
    "torch": "torch",
    "cupy": "cupy",
}


@functools.cache
def _of_type(kind: type) -> Any:
    for base in kind.__mro__:
        # The module's name tells the framework without importing any other.
        if name := _MODULES.get(base.__module__.partition(".")[0]):
            return importlib.import_module(f"{__name__}.{name}")
    return importlib.import_module(f"{__name__}.numpy")


def of(x: Array) -> Any:
    kind: type = type(x)
    return _of_type(kind)


def adopt(x: Any) -> tuple[Any, Array]:
    """The framework of `x`, and `x` as its plain kind of array."""
    if type(x).__module__.startswith("keras.") and hasattr(x, "value"):  # a Keras variable
        x = x.value
    framework = of(x)
    return framework, framework.adopt(x)


def tracer() -> Arrays | None:
    """The namespace of a framework that is tracing right now, for calls that take no tensor."""
    for name in ("jax", "tensorflow", "torch"):
        if sys.modules.get(name) is not None:
            xp = importlib.import_module(f"{__name__}.{name}").arrays(None)
            if xp.tracing():
                return xp
    return None
