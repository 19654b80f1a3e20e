"""Chooses the engine that runs the primitives."""

import contextlib
import contextvars
import functools
import os
from collections.abc import Iterator
from typing import Any

from keras_pooling.ops.core import arguments, caching
from keras_pooling.ops.core.protocols import Engine, Site
from keras_pooling.ops.engines import threads as threads  # it has to be there before any fork

NAMES = ("auto", "numpy", "numba", "cuda", "portable")
_VARIABLE = "KERAS_POOLING_ENGINE"
_named: contextvars.ContextVar[str | None] = contextvars.ContextVar("engine", default=None)


def use_engine(name: str) -> contextlib.AbstractContextManager[None]:
    """A context manager that makes this thread's ops run on the named engine.

    The variable `KERAS_POOLING_ENGINE` sets the default. A compiled function keeps the engine that
    it was traced with, and a gradient runs on the engine of its forward pass.

    Args:
        name: `"auto"`, `"numpy"`, `"numba"`, `"cuda"` or `"portable"`. A named engine that cannot
            serve an input raises a `RuntimeError` with the reason.

    Example:
        >>> import numpy as np, keras_pooling
        >>> with keras_pooling.use_engine("numpy"):
        ...     keras_pooling.explain(np.zeros((1, 4, 1))).split(":")[0]
        'numpy'
    """
    return _using(arguments.option("name", name, NAMES))


@contextlib.contextmanager
def _using(name: str) -> Iterator[None]:
    token = _named.set(name)
    try:
        yield
    finally:
        _named.reset(token)


def requested() -> str:
    return _named.get() or arguments.option(_VARIABLE, os.environ.get(_VARIABLE) or "auto", NAMES)


@functools.cache
def load(name: str) -> Engine[Any]:
    """An engine with kernels. Numba and CuPy take long to import, so each waits for its turn."""
    with caching.preparing:
        if name == "numba":
            from keras_pooling.ops.engines import numba

            return numba
        if name == "cuda":
            from keras_pooling.ops.engines import cuda

            return cuda
        from keras_pooling.ops.engines import numpy

        return numpy


def _obstacle(name: str, site: Site, dtype: str) -> str | None:
    """Why the engine cannot serve, or None if it can."""
    if name == "portable":
        return None
    if site.barred:
        return site.barred
    if site.device != ("cuda" if name == "cuda" else "cpu"):
        return f"it needs {'an NVIDIA GPU' if name == 'cuda' else 'the CPU'}"
    engine: Any = load(name)
    reason = engine.obstacle(dtype)
    return reason or (engine.trial(site.gpu or 0) if name == "cuda" else None)


def choose(site: Site, dtype: str, name: str) -> tuple[str, str]:
    """The engine to use when `name` is asked for, and the reason."""
    if name != "auto":
        if obstacle := _obstacle(name, site, dtype):
            raise RuntimeError(f"The {name!r} engine cannot serve {site.what}: {obstacle}.")
        return name, "it was asked for by name"
    if reason := site.barred or site.unwise:
        return "portable", reason
    if site.device not in ("cpu", "cuda"):
        return "portable", f"there are no kernels for {site.device}"
    best, second = ("numba", "numpy") if site.device == "cpu" else ("cuda", "portable")
    obstacle = _obstacle(best, site, dtype)
    if obstacle:
        return second, obstacle
    return best, "it is the fastest on this device" if best == "numba" else "it passed a trial here"
