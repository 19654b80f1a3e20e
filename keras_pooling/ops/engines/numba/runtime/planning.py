"""A plan: the compiled functions, jobs and tables for one primitive on one shape."""

import ctypes
import math
from collections.abc import Sequence

import numpy as np

from keras_pooling.ops.core import caching, dtypes, primitives
from keras_pooling.ops.core.primitives import Primitive
from keras_pooling.ops.core.windows import BYTE_VALUES, Windows
from keras_pooling.ops.engines import kernel_layout
from keras_pooling.ops.engines.numba.codegen import compiler
from keras_pooling.ops.engines.numba.kernels import (
    index_kernel,
    records,
    runtime_tables,
    window_kernel,
)
from keras_pooling.ops.engines.numba.runtime import execution, loop_choice, tiles
from keras_pooling.ops.engines.numba.runtime.tiles import AxisMap
from keras_pooling.ops.geometry.tables import host_table

Shape = tuple[int, ...]


class _Tables:
    """A plan's tables in one buffer: first the known ones, then room for the runtime tables."""

    def __init__(self) -> None:
        self.known, self.size = bytearray(), 0

    def reserve(self, count: int, dtype: str) -> int:
        """Reserves room for a table, aligned to 8 bytes, and returns its offset."""
        offset = self.size
        self.size += math.ceil(count * dtypes.itemsize(dtype) / 8) * 8
        return offset

    def add(self, table: np.ndarray, dtype: str) -> int:
        offset = self.reserve(table.size, dtype)
        self.known += table.astype(dtype).tobytes().ljust(self.size - offset, b"\0")
        return offset


class Plan:
    """Owns the memory that its `record` points to. With an empty result, it has no jobs."""

    def __init__(
        self,
        primitive: Primitive,
        windows: Windows,
        shapes: Sequence[Shape],
        types: Sequence[str],
    ) -> None:
        """`shapes` has the operands and then the runtime tables; `types` has the operands."""
        operands, runtime_tables = primitive.split(shapes)
        samples = primitives.check(primitive, windows, operands, runtime_tables)
        self.shape, self.types = primitives.results(primitive, windows, operands[0], types[0])
        self.record = records.PlanRecord()
        self.address = ctypes.addressof(self.record)
        self.elements, self.nbytes = math.prod(self.shape), 0
        if not self.elements:
            return
        indices = (*types[1:], *self.types[1:], None)[0]
        problem = loop_choice.Problem(
            primitive,
            windows,
            kernel_layout.layout(windows, operands[0], samples),
            "uint8" if types[0] == "bool" else types[0],
            indices,
        )
        choice = loop_choice.choose(problem)
        self._set_work(problem, choice)
        self._set_tables(problem, choice, samples)
        source, target = math.prod(operands[0]), self.elements
        self.record.sizes = records.Sizes(
            source=source * dtypes.itemsize(types[0]),
            target=target * dtypes.itemsize(self.types[0]),
            indices=(source if primitive.backward else target)
            * dtypes.itemsize(indices or "uint8"),
            cells=target * dtypes.itemsize(types[0]),
        )

    def _set_work(self, problem: loop_choice.Problem, choice: loop_choice.Choice) -> None:
        record, variant, windows = self.record, choice.variant, problem.windows
        record.execute = compiler.address(execution.execute)
        record.work = compiler.address(execution.work)
        if isinstance(variant, index_kernel.Variant):
            record.kernel = index_kernel.kernel(variant)
        else:
            record.kernel = window_kernel.kernel(variant)
        self._launches = records.array(records.Launch, len(choice.launches))(*choice.launches)
        record.launches = ctypes.addressof(self._launches)
        record.jobs = sum(launch.jobs for launch in choice.launches)
        record.scratch_bytes = max(launch.stack.end for launch in choice.launches)
        record.samples, record.channels = problem.layout.samples, problem.layout.channels
        record.winners_are_offsets, record.pool = windows.winners_are_offsets, execution.POOL
        plane = max(math.prod(windows.input_sizes), math.prod(windows.output_sizes))
        worth = problem.planes * plane * problem.layout.channels // loop_choice.JOB
        record.threads = max(min(record.jobs, worth), 1)

    def _set_tables(
        self, problem: loop_choice.Problem, choice: loop_choice.Choice, samples: Sequence[int]
    ) -> None:
        record, windows, tables = self.record, problem.windows, _Tables()
        follows_winners = isinstance(choice.variant, index_kernel.Variant)
        transposes = problem.primitive.backward and not follows_winners
        scales = problem.primitive in (Primitive.SUM, Primitive.SUM_TRANSPOSE)
        if follows_winners and windows.winners_are_offsets:
            record.offsets = tables.add(_winner_offsets(problem), "int64")
        for slot, axis in enumerate(choice.axes):
            entry = record.axes[slot]
            entry.sources = axis.sources
            entry.targets = axis.targets
            entry.index_stride = axis.index_stride
            entry.dilation, entry.period = axis.dilation, axis.period
            if axis.table is not None:
                # One divisor for the whole window is applied on the last axis alone.
                divisor = windows.divisor and (windows.divisor if slot == 2 else 1)
                _add_known(entry, tables, axis, transposes, scales, divisor)
        record.known_bytes = tables.size
        if samples:
            rows = [*samples] * windows.rank if windows.draw else samples
            for slot, count, pooled in zip(tiles.SLOTS[windows.rank], rows, windows.axes):
                _reserve_derived(record.axes[slot], tables, count, transposes, scales)
                record.axes[slot].width = pooled.window_size if pooled.one_width else 0
            one_width = windows.axes[0].one_width
            recipe = runtime_tables.Recipe(
                windows.rank, windows.draw, transposes, scales, one_width
            )
            record.derive = compiler.address(runtime_tables.derive, recipe)
        self._tables = np.frombuffer(tables.known, np.uint8)
        record.tables, record.table_bytes = self._tables.ctypes.data, tables.size
        self.nbytes = self._tables.nbytes


def _add_known(
    entry: records.AxisRecord,
    tables: _Tables,
    axis: AxisMap,
    transposes: bool,
    scales: bool,
    divisor: int | None,
) -> None:
    assert axis.table is not None
    forward = axis.table
    if shortened := axis.shortened:
        forward = host_table(shortened.short)
        entry.removed, entry.stride = shortened.removed, shortened.stride
        entry.alike_window, entry.alike_cell = shortened.window, shortened.cell
    entry.start = tables.add(axis.table.start, "int32")
    entry.count = tables.add(axis.table.count, "int32")
    entry.origin = tables.add(forward.start, "int32") if transposes else entry.start
    if scales:
        divisors = np.full(forward.divisor.shape, divisor) if divisor else forward.divisor
        entry.scale = tables.add(1 / divisors if transposes else divisors, "float64")


def _reserve_derived(
    entry: records.AxisRecord, tables: _Tables, rows: int, transposes: bool, scales: bool
) -> None:
    windows = entry.sources if transposes else entry.targets
    entry.start = entry.origin = tables.reserve(rows * windows, "int32")
    entry.count = entry.widths = tables.reserve(rows * windows, "int32")
    if transposes:
        entry.start = tables.reserve(rows * entry.targets, "int32")
        entry.count = tables.reserve(rows * entry.targets, "int32")
    if scales:
        entry.scale = tables.reserve(rows * windows, "float64")
    if rows > 1:
        entry.target_pitch, entry.window_pitch = entry.targets, windows


def _winner_offsets(problem: loop_choice.Problem) -> np.ndarray:
    """For each one-byte winner, how many elements it lies after its window's first cell."""
    windows = problem.windows
    offsets, rest = np.zeros(BYTE_VALUES, np.int64), np.arange(BYTE_VALUES)
    for index_stride, pitch in zip(
        windows.index_strides, windows._replace(indexed=True).index_strides
    ):
        coordinate, rest = np.divmod(rest, index_stride)
        offsets += coordinate * (pitch * problem.layout.channels)
    return offsets


@caching.cached(lambda made: made.nbytes)
def plan(
    primitive: Primitive, windows: Windows, shapes: Sequence[Shape], types: Sequence[str]
) -> Plan:
    return Plan(primitive, windows, shapes, types)
