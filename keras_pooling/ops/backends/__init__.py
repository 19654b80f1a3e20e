"""Finds the backend of an array. A framework is imported only once one of its arrays is seen.

TensorFlow, JAX and torch each have a folder with at least these files:

- `__init__`: implements `Backend`, and runs a primitive on the engine that `routing` chose;
- `context`: builds the `Context` from which `routing` chooses an engine;
- `namespace`: the array namespace;
- `sampling`: the extra array functions that ROI align needs;
- `forms`: the forms of the `portable` engine, in the order in which they are tried;
- `derivatives`: the primitives' derivative and batching rules;
- `buffers`: hands a tensor's memory to an engine, and wraps the results;
- `native`: the op through which a compiled program calls the CPU kernels;
- `unstable`: every private or unstable API that the others need.
"""

import contextlib
import contextvars
import functools
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from keras_pooling.ops.core.arrays import Array, Arrays
from keras_pooling.ops.core.protocols import Backend

of_symbolic: contextvars.ContextVar[Backend | None] = contextvars.ContextVar("twin", default=None)
"""The backend of Keras's symbolic tensors. It is None unless a twin is being built.

A twin is the equivalent of one of our layers in Keras's own layers and ops (`models/twins.py`).
"""


@contextlib.contextmanager
def symbolic(backend: Backend) -> Iterator[None]:
    token = of_symbolic.set(backend)
    try:
        yield
    finally:
        of_symbolic.reset(token)


def _load(package: str) -> Backend | None:
    """Imports the backend for a package. Each import is spelled out, so that mypy checks it."""
    if package == "tensorflow":
        from keras_pooling.ops.backends import tensorflow

        return tensorflow
    if package in ("jax", "jaxlib"):
        from keras_pooling.ops.backends import jax

        return jax
    if package == "torch":
        from keras_pooling.ops.backends import torch

        return torch
    if package == "cupy":
        from keras_pooling.ops.backends import cupy

        return cupy
    return None


@functools.cache
def _of_type(kind: type) -> Backend:
    for base in kind.__mro__:
        if backend := _load(base.__module__.partition(".")[0]):
            return backend
    from keras_pooling.ops.backends import numpy

    return numpy


def of(x: Array) -> Backend:
    kind: type = type(x)
    return _of_type(kind)


def adopt(x: Any) -> tuple[Backend, Array]:
    """Returns the backend of `x`, and `x` converted to that backend's ordinary array type."""
    if type(x).__module__.startswith("keras.") and hasattr(x, "value"):  # a Keras variable
        x = x.value
    backend = of(x)
    return backend, backend.adopt(x)


def read_keeping_mask(x: Any) -> Any:
    """Converts an array-like to a NumPy array, or to a `MaskedArray` if it has a mask.

    Tensors and Keras objects are returned unchanged.
    """
    is_keras = type(x).__module__.startswith("keras")
    read = None if is_keras else getattr(of(x), "read", None)
    return read(x) if read else x


def tracing_namespace(packages: Sequence[str] = ("jax", "tensorflow", "torch")) -> Arrays | None:
    """Returns the namespace of the framework that is tracing right now, or None.

    This is for calls that have no tensor argument from which to tell the framework.
    """
    for package in packages:
        if sys.modules.get(package) is not None and (backend := _load(package)):
            xp = backend.arrays(None)
            if xp.tracing():
                return xp
    return None
