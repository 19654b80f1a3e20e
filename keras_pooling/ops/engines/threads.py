"""How many threads the CPU kernels run on, and whose."""

import contextlib
import contextvars
import ctypes
import functools
import os
from collections.abc import Iterator

from keras_pooling.ops.core.arguments import refusal

_VARIABLE = "KERAS_POOLING_NUM_THREADS"
MOST = 4096
_PROCESS = os.getpid()
_team = contextvars.ContextVar("team", default=("", 0))


def count() -> int:
    value = os.environ.get(_VARIABLE, "").strip()
    if not value:
        cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None
        return len(cores) if cores else os.cpu_count() or 1
    if not (value.isascii() and value.isdigit() and 1 <= int(value) <= MOST):
        raise refusal(_VARIABLE, f"must be a whole number from 1 to {MOST}", value)
    return int(value)


@contextlib.contextmanager
def borrowed(library: str, size: int) -> Iterator[None]:
    """Lends kernels the OpenMP team of a loaded library.

    Such a team spins for milliseconds after each of its ops, and so starves any other threads.
    """
    token = _team.set((library, size))
    try:
        yield
    finally:
        _team.reset(token)


@functools.cache
def _parallel(library: str) -> int:
    function = getattr(ctypes.CDLL(library), "GOMP_parallel", None)  # it may have other threads
    return 0 if function is None else ctypes.cast(function, ctypes.c_void_p).value or 0


def team(wanted: int) -> tuple[int, int]:
    """The address of `GOMP_parallel` and its team's size, if `wanted` threads are on loan."""
    library, lent = _team.get()
    if 1 < wanted <= lent and os.getpid() == _PROCESS:  # OpenMP's threads do not survive a fork
        return _parallel(library), lent  # a smaller team would end the spare threads
    return 0, 0
