"""How a kernel sees its job: a tile of three axes, and the views of its buffers."""

import copy
import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import ir

from keras_pooling.ops.engines.numba.codegen import code
from keras_pooling.ops.engines.numba.codegen.code import (
    Int,
    Ints,
    Record,
    Value,
    Variable,
    Word,
    builder,
)
from keras_pooling.ops.engines.numba.kernels import records
from keras_pooling.ops.engines.numba.kernels.memory import Memory


@dataclasses.dataclass
class _Computed:
    """A table whose entries are computed instead of loaded."""

    entry: Callable[[Word], Word]

    def __getitem__(self, index: Any) -> Any:
        return self.entry(index)


class TileAxis:
    """One axis of a tile: its targets from `first` to `stop`, and one sample's tables."""

    def __init__(self, axis: Any, tables: Int, sample: Int, first: Int, stop: Int) -> None:
        self.first, self.stop = first, stop
        self.sources = axis.sources
        self.targets = axis.targets
        self.index_stride = axis.index_stride
        self.dilation, self.period = axis.dilation, axis.period
        targets, windows = sample * axis.target_pitch, sample * axis.window_pitch
        self.start = Ints(tables + axis.start + 4 * targets, 32)
        self.count = Ints(tables + axis.count + 4 * targets, 32)
        self.origin = Ints(tables + axis.origin + 4 * windows, 32)
        self._scale = code.pointer(tables + axis.scale + 8 * windows, ir.DoubleType())

    def scale(self, window: Word) -> Value:
        return builder().load(builder().gep(self._scale, [code.raw(window)]))

    def at_full_size(self, axis: Any, transposed: bool) -> "TileAxis":
        """Presents the tables of a `tiles.ShortAxis` as those of the whole axis."""

        def windows_skipped(window: Word) -> Int:
            return code.minimum(code.maximum(0 - axis.alike_window + window, 0), axis.removed)

        def cells_skipped(cell: Word) -> Int:
            """How many of the removed windows lie before this cell."""
            past = code.maximum(0 - axis.alike_cell + cell, 0)
            return code.minimum(past // code.maximum(axis.stride, 1), axis.removed)

        def entries(table: Any, skipped: Callable[[Word], Int], unit: Word, gain: Word) -> Any:
            def entry(index: Word) -> Word:
                count = skipped(index)
                return table[index - count * unit] + count * gain

            return _Computed(entry)

        whole: Any = copy.copy(self)
        skipped, unit = (cells_skipped, axis.stride) if transposed else (windows_skipped, 1)
        whole.start = entries(self.start, skipped, unit, 1 if transposed else axis.stride)
        whole.count = entries(self.count, skipped, unit, 0)
        whole.origin = entries(self.origin, windows_skipped, 1, axis.stride)
        whole.scale = lambda window: self.scale(window - windows_skipped(window))
        return whole

    def as_identity(self) -> "TileAxis":
        """The axis as if it were not pooled: the only source of target `i` is source `i`."""
        axis: Any = copy.copy(self)
        axis.start = _Computed(lambda i: i)
        axis.count = _Computed(lambda _: 1)
        axis.index_stride = 0
        axis.scale = lambda _: ir.DoubleType()(1)
        return axis

    def reach(self) -> tuple[Int, Int]:
        """The range of the sources that this tile's targets read."""
        low, high = Variable(self.sources), Variable(0)
        for target in code.loop(self.first, self.stop):
            start, count = self.start[target], self.count[target]
            with code.when(count > 0):
                low.set(code.minimum(low.get(), start))
                high.set(code.maximum(high.get(), start + (count - 1) * self.dilation + 1))
        return code.minimum(low.get(), high.get()), high.get()


class Tile(NamedTuple):
    """One job. `call`, `plan` and `launch` are its `Call`, `PlanRecord` and `Launch`, loaded."""

    call: Any
    plan: Any
    launch: Any
    scratch: Int
    axes: tuple[TileAxis, ...]
    first_plane: Int
    stop_plane: Int
    channels: Word

    def buffer(self, name: str, dtype: str, streams: bool = False) -> Memory:
        """The call's buffer of this name: "source", "target", "indices" or "cells"."""
        return Memory(getattr(self.call, name), getattr(self.plan.sizes, name), dtype, streams)


def tile_of(call_address: Int, job_address: Int, short_tables: bool, transposed: bool) -> Tile:
    """Finds a job's tile. In job numbers, the last axis varies fastest and the sample slowest."""
    call, job = Record(records.Call, call_address), Record(records.Job, job_address)
    plan = Record(records.PlanRecord, call.plan).loaded()
    launch = Record(records.Launch, job.launch).loaded()
    number = job.number
    firsts: list[Int] = []
    for cut in reversed(launch.cuts):
        firsts.insert(0, cut.first + number % cut.tiles * cut.length)
        number = number // cut.tiles
    groups = (launch.planes + launch.group - 1) // launch.group
    sample, plane = number // groups, number % groups * launch.group
    axes = tuple(
        TileAxis(axis, call.tables, sample, first, code.minimum(first + cut.length, cut.stop))
        for axis, cut, first in zip(plan.axes, launch.cuts, firsts)
    )
    if short_tables:
        axes = tuple(axis.at_full_size(record, transposed) for axis, record in zip(axes, plan.axes))
    base, stop = sample * launch.planes, code.minimum(plane + launch.group, launch.planes)
    planes = base + plane, base + stop
    return Tile(call.loaded(), plan, launch, job.scratch, axes, *planes, plan.channels)
