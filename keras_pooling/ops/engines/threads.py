"""The threads that CPU kernels run on."""

import contextlib
import contextvars
import ctypes
import functools
import itertools
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from keras_pooling.ops.core.arguments import refusal

_VARIABLE = "KERAS_POOLING_NUM_THREADS"
_TASK = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_PARALLEL = ctypes.CFUNCTYPE(None, _TASK, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)
_PROCESS = os.getpid()
_team = contextvars.ContextVar("team", default=("", 0))


def count() -> int:
    value = os.environ.get(_VARIABLE, "").strip()
    if not value:
        cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None
        return len(cores) if cores else os.cpu_count() or 1
    if not (value.isascii() and value.isdigit() and 1 <= int(value) <= 4096):
        raise refusal(_VARIABLE, "must be a whole number from 1 to 4096", value)
    return int(value)


@functools.cache
def _pool(size: int, process: int) -> ThreadPoolExecutor:
    """One for each process: a forked child has its parent's pool but none of the threads."""
    return ThreadPoolExecutor(size, "keras_pooling")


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
def _parallel(library: str) -> Any:
    try:
        return _PARALLEL(("GOMP_parallel", ctypes.CDLL(library)))
    except AttributeError:  # it was built with other threads, or none
        return None


def _on_team(parallel: Any, size: int, wanted: int, work: Callable[[], None]) -> None:
    arrivals, errors = itertools.count(), []

    def task(_: Any) -> None:
        try:
            if next(arrivals) < wanted:
                work()
        except BaseException as error:  # it cannot cross the C frames
            errors.append(error)

    parallel(_TASK(task), None, size, 0)  # a smaller team would end the spare threads
    if errors:
        raise errors[0]


def share(work: Callable[[np.ndarray], None], most: int) -> None:
    """Runs `work(counter)` on up to `most` threads. They take their jobs from the counter."""
    counter = np.zeros(1, np.int64)
    if most < 2:
        return work(counter)
    helpers, size, (library, lent) = [], count(), _team.get()
    wanted, process = min(most, size), os.getpid()
    # OpenMP's threads do not survive a fork.
    if 1 < wanted <= lent and process == _PROCESS and (parallel := _parallel(library)):
        return _on_team(parallel, lent, wanted, lambda: work(counter))
    with contextlib.suppress(RuntimeError):  # once Python is shutting down, no thread will help
        for _ in range(wanted - 1):
            helpers.append(_pool(size - 1, process).submit(work, counter))
    try:
        work(counter)
    finally:
        for helper in helpers:
            if not helper.cancel():
                helper.result()
