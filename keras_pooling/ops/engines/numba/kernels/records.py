"""The structures that Python fills and the native code reads."""

import ctypes
import enum
import inspect
from typing import Any

SLOTS = {1: (2,), 2: (0, 2), 3: (0, 1, 2)}
"""A kernel always has three axes. These are the pooled ones, for each rank."""


class _Annotated(type(ctypes.Structure)):  # type: ignore[misc]
    def __init__(cls, *args: Any) -> None:
        super().__init__(*args)
        if members := inspect.get_annotations(cls).items():
            word = ctypes.c_int64
            cls._fields_ = [(name, word if kind is int else kind) for name, kind in members]


Structure: Any = _Annotated("Structure", (ctypes.Structure,), {})
"""The base of C structures whose members are declared by annotation. `int` is a 64-bit word."""


def array(kind: Any, length: int) -> Any:
    return (ctypes.c_int64 if kind is int else kind) * length


class Status(enum.IntEnum):
    DONE = 0
    NO_MEMORY = 1
    OVERRUN = 2
    """A kernel went out of bounds. This is detected only under `NUMBA_BOUNDSCHECK`."""


class AxisRecord(Structure):
    """One axis, from targets to sources. The five tables are offsets from `Call.tables`."""

    start: int
    count: int
    """int32: for each target, its first source and their number."""
    origin: int
    widths: int
    """int32: each window's first cell and, for a runtime table, its number of cells."""
    scale: int
    """float64: for each window, its divisor; backward, the reciprocal."""
    target_pitch: int
    window_pitch: int
    """The distance between two samples' rows in those tables; 0 if they share one."""
    sources: int
    targets: int
    dilation: int
    """The distance between two sources of a target."""
    period: int
    """Targets this far apart have sources that are equal modulo `dilation`."""
    index_stride: int
    """How much a winner's index grows with each cell of this axis."""
    removed: int
    stride: int
    alike_window: int
    alike_cell: int
    """As in `tiles.ShortAxis`."""
    width: int
    """For drawn windows of one width, that width."""


class Cut(Structure):
    """The targets of one axis from `first` to `stop`, in `tiles` tiles of `length`."""

    first: int
    stop: int
    length: int
    tiles: int


class Region(Structure):
    """Where values and their indices lie in a thread's scratch memory."""

    values: int
    indices: int
    end: int


Axes: Any = array(AxisRecord, 3)
Cuts: Any = array(Cut, 3)
Addresses: Any = array(int, 3)


class Launch(Structure):
    """Jobs of one shape. A job is one tile of a group of planes."""

    jobs: int
    cuts: Cuts
    planes: int
    """The planes of each sample. With `bands`, each band of a plane counts as one."""
    group: int
    bands: int
    source_shift: int
    target_shift: int
    index_shift: int
    """How much the source offset, target offset and winner's index grow from band to band."""
    prefetch_lead: int
    prefetch_ratio: int
    """The kernel prefetches the input at the target's offset times the ratio, plus the lead."""
    window: int
    interior_start: int
    interior_stop: int
    """For vectors along rows: the last axis's window size, and its `tiles.interior`."""
    dilated_size: int
    """The most cells from a window's first to its last, on the first pooled axis."""
    rows: Region
    lanes: Region
    source_tile: Region
    target_tile: Region
    partials: Region
    stack: Region


class Sizes(Structure):
    """The bytes in each buffer of a call."""

    source: int
    target: int
    indices: int
    cells: int


class PlanRecord(Structure):
    """All that a call needs besides its buffers."""

    execute: int
    work: int
    kernel: int
    derive: int
    """The addresses of C functions. Without runtime tables, `derive` is 0."""
    pool: int
    threads: int
    """The most threads to use. A small call uses fewer, since waking one takes time."""
    launches: int
    """The address of an array of `Launch`."""
    jobs: int
    axes: Axes
    samples: int
    channels: int
    winners_are_offsets: int
    """Whether winners are offsets from each window's first cell, and not flat positions."""
    tables: int
    known_bytes: int
    table_bytes: int
    """The tables' address, the size of those that are known in advance, and the size of all."""
    offsets: int
    """For the index kernel: each one-byte winner's offset from its window's first cell."""
    scratch_bytes: int
    """The scratch memory that each thread needs."""
    sizes: Sizes


class Call(Structure):
    """One run of a plan. The caller fills the members down to `team_size`; the rest start at 0."""

    plan: int
    source: int
    target: int
    indices: int
    """The winners, read or written. For a norm's gradient it holds the norms."""
    cells: int
    """For a norm's gradient, the input of the forward pass."""
    runtime_tables: Addresses
    threads: int
    team: int
    team_size: int
    """`GOMP_parallel` and its number of threads, to run on OpenMP's threads instead of ours."""
    tables: int
    scratch: int
    threads_joined: int
    next_job: int
    """Atomic counters. The first assigns scratch memory to threads, and the second jobs."""
    status: int


class Job(Structure):
    """What a kernel is given besides the call."""

    launch: int
    number: int
    scratch: int
