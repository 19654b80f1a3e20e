"""How many threads the CPU kernels run on, and whose."""

import ctypes
import functools
import os
from typing import NamedTuple

from keras_pooling.ops.core.arguments import refusal

_VARIABLE = "KERAS_POOLING_NUM_THREADS"
MOST = 4096
_PROCESS = os.getpid()


def count() -> int:
    value = os.environ.get(_VARIABLE, "").strip()
    if not value:
        cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None
        return len(cores) if cores else os.cpu_count() or 1
    if not (value.isascii() and value.isdigit() and 1 <= int(value) <= MOST):
        raise refusal(_VARIABLE, f"must be a whole number from 1 to {MOST}", value)
    return int(value)


class Lender(NamedTuple):
    """A library's OpenMP team. It spins for milliseconds after each op, and would starve ours."""

    library: str
    size: int


@functools.cache
def _parallel(library: str) -> int:
    function = getattr(ctypes.CDLL(library), "GOMP_parallel", None)  # it may have other threads
    return 0 if function is None else ctypes.cast(function, ctypes.c_void_p).value or 0


def team(wanted: int, lender: Lender | None) -> tuple[int, int]:
    """The address of `GOMP_parallel` and its team's size, if it can lend `wanted` threads."""
    if lender and 1 < wanted <= lender.size and os.getpid() == _PROCESS:  # none survives a fork
        return _parallel(lender.library), lender.size  # a smaller team would end the spare threads
    return 0, 0
