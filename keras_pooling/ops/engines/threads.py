"""How many threads the CPU kernels run on, and whether they are ours or torch's."""

import contextlib
import ctypes
import functools
import itertools
import math
import os
from pathlib import Path
from typing import NamedTuple

from keras_pooling.ops.core.arguments import refusal

_VARIABLE = "KERAS_POOLING_NUM_THREADS"
MOST = 4096
_OWN_GROUPS, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_QUOTA_FILES = ("{}/cpu.max",), ("cpu/{}/cpu.cfs_quota_us", "cpu/{}/cpu.cfs_period_us")
"""Where the two versions of control groups keep a quota and its period."""
_PROCESS = os.getpid()


@functools.cache
def _quota() -> int:
    """The cores that this process's control group and those above it allow, rounded up."""
    found = [MOST]
    with contextlib.suppress(OSError):  # Linux alone has control groups
        groups = [line.split(":", 2)[2] for line in _OWN_GROUPS.read_text().splitlines()]
        for group in (Path(path.lstrip("/")) for path in groups):
            for folder, names in itertools.product((group, *group.parents), _QUOTA_FILES):
                with contextlib.suppress(
                    OSError, ValueError
                ):  # there is no such group, or no limit
                    files = (_GROUPS / name.format(folder) for name in names)
                    time, period = map(int, " ".join(map(Path.read_text, files)).split())
                    found += [math.ceil(time / period)] * (time > 0)
    return min(found)


def count() -> int:
    value = os.environ.get(_VARIABLE, "").strip()
    if not value:
        cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None
        return min(len(cores) if cores else os.cpu_count() or 1, _quota())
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
