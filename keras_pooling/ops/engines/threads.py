"""How many threads the CPU kernels run on, and whether they are ours or torch's."""

import ctypes
import functools
import os
from typing import NamedTuple

import joblib

from keras_pooling.ops.core.arguments import refusal

_VARIABLE = "KERAS_POOLING_NUM_THREADS"
MOST = 4096
_PROCESS = os.getpid()


@functools.cache
def _cores(process: int) -> int:
    """As many as its affinity and its control group allow. Reading those takes a while."""
    return min(joblib.cpu_count(), MOST)


def count() -> int:
    value = os.environ.get(_VARIABLE, "").strip()
    if not value:
        # Dask, joblib and torchrun set this for each worker. It may list one count for each level.
        shared = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
        return min(_cores(os.getpid()), (shared.isdecimal() and int(shared)) or MOST)
    if not (value.isascii() and value.isdigit() and 1 <= int(value) <= MOST):
        raise refusal(_VARIABLE, f"must be a whole number from 1 to {MOST}", value)
    return int(value)


class BorrowedThreads(NamedTuple):
    """A library's OpenMP threads, which spin for a while after each op and would starve ours."""

    library: str
    size: int


@functools.cache
def _parallel(library: str) -> int:
    function = getattr(
        ctypes.CDLL(library), "GOMP_parallel", None
    )  # None if it does not use GNU OpenMP
    return 0 if function is None else ctypes.cast(function, ctypes.c_void_p).value or 0


def team(wanted: int, borrowed: BorrowedThreads | None) -> tuple[int, int]:
    """The address of `GOMP_parallel` and its team's size, if it can lend `wanted` threads."""
    forked = os.getpid() != _PROCESS  # the child of a fork has none of those threads
    if borrowed and 1 < wanted <= borrowed.size and not forked:
        # The whole team is used, because OpenMP would end the threads that a smaller one left out.
        return _parallel(borrowed.library), borrowed.size
    return 0, 0
