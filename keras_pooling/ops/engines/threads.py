"""How many threads the CPU kernels run on, and whether they are ours or torch's."""

import ctypes
import functools
import os
from typing import NamedTuple

import joblib

from keras_pooling.ops.core.arguments import argument_error

_VARIABLE = "KERAS_POOLING_NUM_THREADS"
MOST_THREADS = 4096
_PROCESS = os.getpid()


@functools.cache
def _cores(process: int) -> int:
    """Counts the cores that the process's affinity and control group allow.

    Reading those is slow, so the count is cached for each process ID.
    """
    return min(joblib.cpu_count(), MOST_THREADS)


def count() -> int:
    value = os.environ.get(_VARIABLE, "").strip()
    if not value:
        # Dask, joblib and torchrun set this for each worker. It may be a list, with one count for
        # each level of nested parallelism.
        shared = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
        return min(_cores(os.getpid()), (shared.isdecimal() and int(shared)) or MOST_THREADS)
    if not (value.isascii() and value.isdigit() and 1 <= int(value) <= MOST_THREADS):
        raise argument_error(_VARIABLE, f"must be a whole number from 1 to {MOST_THREADS}", value)
    return int(value)


class BorrowedThreads(NamedTuple):
    """Another library's OpenMP threads, on which the kernels can run.

    They busy-wait for a while after each op, so our own threads would compete with them for cores.
    """

    library: str
    size: int


@functools.cache
def _gomp_parallel_address(library: str) -> int:
    """Returns the address of `GOMP_parallel`, or 0 if the library does not use GNU OpenMP."""
    function = getattr(ctypes.CDLL(library), "GOMP_parallel", None)
    return 0 if function is None else ctypes.cast(function, ctypes.c_void_p).value or 0


def team(wanted: int, borrowed: BorrowedThreads | None) -> tuple[int, int]:
    """Returns the address of `GOMP_parallel` and the number of threads in the OpenMP team.

    The address is 0 if the call cannot run `wanted` threads on that team.
    """
    forked = os.getpid() != _PROCESS  # the child of a fork has none of those threads
    if borrowed and 1 < wanted <= borrowed.size and not forked:
        # The whole team is used, because OpenMP would end the threads that a smaller one left out.
        return _gomp_parallel_address(borrowed.library), borrowed.size
    return 0, 0
