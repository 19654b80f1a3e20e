"""The engines, which compute the primitives, and whether each works on this machine."""

import functools
from typing import Any

from keras_pooling.ops.core import caching, probing
from keras_pooling.ops.core.context import Context
from keras_pooling.ops.core.protocols import Engine, Route

# `threads` records the process ID when it is imported, so it must be imported before any fork.
from keras_pooling.ops.engines import threads as threads


@functools.cache
def load(name: str) -> Engine[Any]:
    """Imports an engine on first use, because Numba and CuPy are slow to import."""
    with caching.compile_lock:
        if name == "numba":
            from keras_pooling.ops.engines import numba

            return numba
        if name == "cuda":
            from keras_pooling.ops.engines import cuda

            return cuda
        from keras_pooling.ops.engines import numpy

        return numpy


def _load_numba() -> None:
    load("numba")


def fallback(name: str, context: Context, dtype: str) -> Route | None:
    """Returns the route to take in an engine's place, or None if that engine works here."""
    if name == "numba":
        if reason := probing.obstacle("Numba", _load_numba):
            return Route("portable", reason)
        if reason := load(name).obstacle(dtype):
            return Route("numpy", reason)
        reason = context.probe_program and context.probe_program()
    elif name == "cuda":
        cuda: Any = load(name)
        reason = cuda.obstacle(dtype) or next(filter(None, map(cuda.trial, context.gpus)), None)
    else:
        return None
    return Route("portable", reason) if reason else None
