"""The loops that read every source of every target: the fastest unless windows overlap much."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from llvmlite import ir

from keras_pooling.ops.core import dtypes
from keras_pooling.ops.engines.numba.codegen import code, vectors
from keras_pooling.ops.engines.numba.codegen.code import Int, Ints, Value, Variable, Word, builder
from keras_pooling.ops.engines.numba.kernels.jobs import Tile
from keras_pooling.ops.engines.numba.kernels.memory import View
from keras_pooling.ops.engines.numba.kernels.reductions import (
    REDUCTIONS,
    Accumulator,
    Reduction,
    Tap,
)

ROW_WORDS = 3
"""The words that describe one row in the scratch memory: its offset, index and weight."""
RATIO_BITS = 20
"""`Launch.prefetch_ratio` is a fixed-point number with this many fractional bits."""
_MOST_PREFETCHES = 32
"""The most cache lines that one vector of targets prefetches. For larger windows, the processor's
own prefetcher is enough."""


class Rows(NamedTuple):
    """The rows of sources that one row of targets reads, as listed in the scratch memory."""

    address: Int
    number: Int
    divisor: Value | None
    """The product of the first two axes' divisors."""

    def each(self) -> Iterator[tuple[Int, Int, Value]]:
        entries, weights = Ints(self.address), code.pointer(self.address, ir.DoubleType())
        for at in code.loop(0, self.number * ROW_WORDS, ROW_WORDS):
            weight = builder().load(builder().gep(weights, [code.raw(at + 2)]))
            yield entries[at], entries[at + 1], weight


def list_rows(reduction: Reduction, source: View, tile: Tile, i: Int, j: Int) -> Rows:
    b, (outer, middle, _) = builder(), tile.axes
    address = tile.scratch + tile.launch.rows.values
    entries, count = Ints(address), Variable(0)
    for s in code.loop(0, outer.count[i]):
        for t in code.loop(0, middle.count[j]):
            u, v = outer.start[i] + s * outer.dilation, middle.start[j] + t * middle.dilation
            at = count.get() * ROW_WORDS
            entries[at] = source.row(u, v)
            if reduction.backward:
                cell = i - outer.origin[u], j - middle.origin[v]
            else:
                cell = (
                    u - outer.start[i] * tile.plan.winners_are_offsets,
                    v - middle.start[j] * tile.plan.winners_are_offsets,
                )
            entries[at + 1] = cell[0] * outer.index_stride + cell[1] * middle.index_stride
            if reduction.weighs:
                weight = b.fmul(outer.scale(u), middle.scale(v))
                entries[at + 2] = Int(b.bitcast(weight, code.WORD))
            count.add(1)
    divisor = b.fmul(outer.scale(i), middle.scale(j)) if reduction.divides else None
    return Rows(address, count.get(), divisor)


class Column(NamedTuple):
    """One source of a target along the last axis."""

    offset: Int
    tap: Tap


class RowLoop(NamedTuple):
    """Reduces the targets of a row."""

    reduction: Reduction
    source: View
    target: View
    tile: Tile
    columns: int
    """The most sources that a target has on the last axis, or 0 if their loop is not unrolled."""
    prefetches: bool = False

    def column(self, k: Int, t: Word, is_real: Word = 1) -> Column:
        reduction, axis = self.reduction, self.tile.axes[2]
        dilation = 1 if reduction.form.stride else axis.dilation
        w = axis.start[k] + t * dilation
        if not reduction.backward:
            cell_index = w - axis.start[k] * self.tile.plan.winners_are_offsets
            return Column(w * self.tile.channels, Tap(cell_index, is_real=is_real))
        cell_index = k - axis.origin[w]
        weight = reduction.scales(axis.scale(w)) if reduction.weighs else None
        cells_to_end = self.tile.launch.window - cell_index
        return Column(w * self.tile.channels, Tap(cell_index, weight, is_real, cells_to_end))

    def _unrolled(self, k: Int) -> list[Column]:
        """Returns the sources of target `k` on the last axis, for an unrolled loop.

        A target with fewer than `columns` sources repeats its last one, which is cheaper than a
        branch.
        """
        # Vectors along a row cover only the interior, where no target has fewer sources.
        if self.reduction.form.stride:
            return [self.column(k, t) for t in range(self.columns)]
        count = self.tile.axes[2].count[k]
        last = code.maximum(count - 1, 0)
        return [
            self.column(k, code.minimum(last, t), count > t if t else 1)
            for t in range(self.columns)
        ]

    def _vectors(self) -> Iterator[Word]:
        """Yields the first channel of each vector. The last vector may overlap the one before."""
        form, channels = self.reduction.form, self.tile.channels
        if form.stride or (isinstance(channels, int) and channels == form.lanes):
            yield 0
        else:
            for channel in code.loop(0, channels, form.lanes):
                yield code.minimum(channel, channels - form.lanes)

    def _prefetch(self, index: Int) -> None:
        """Prefetches the input in address order.

        The processor's own prefetcher cannot predict the jumps between the rows of a window.
        """
        launch, values = self.tile.launch, self.source.values
        size = self.reduction.form.lanes * dtypes.itemsize(values.dtype)
        first = values.at((index * launch.prefetch_ratio >> RATIO_BITS) + launch.prefetch_lead)
        size_ahead = size * launch.prefetch_ratio >> RATIO_BITS
        stop = first + code.minimum(size_ahead, _MOST_PREFETCHES * vectors.CACHE_LINE)
        for address in code.loop(first, stop, vectors.CACHE_LINE):
            vectors.prefetch(address)

    def reduce(self, rows: Rows, out: Int, k: Int) -> None:
        """Computes target `k` of the row at `out`, or a vector of targets that starts there."""
        b, reduction, axis = builder(), self.reduction, self.tile.axes[2]
        count, unrolled = axis.count[k], self._unrolled(k)
        if reduction.backward:  # a cell may be in no window
            rows = rows._replace(number=code.select(count > 0, rows.number, 0))
        divisor = b.fmul(rows.divisor, axis.scale(k)) if reduction.divides else None
        first_index = Ints(rows.address)[1] + self.column(k, 0).tap.cell_index
        for channel in self._vectors():
            index = out + k * self.tile.channels + channel
            if self.prefetches:
                self._prefetch(index)
            target_input = reduction.target_input(
                self.tile.buffer("cells", self.target.values.dtype), index
            )
            total = Accumulator(reduction, reduction.empty(first_index))
            for offset, cell_index, weight in rows.each():
                for column in unrolled or (self.column(k, t) for t in code.loop(0, count)):
                    tap = column.tap._replace(
                        cell_index=cell_index + column.tap.cell_index, target_input=target_input
                    )
                    if reduction.weighs:
                        tap = tap._replace(weight=b.fmul(reduction.scales(weight), tap.weight))
                    total.append(reduction.read(self.source, offset + column.offset + channel, tap))
            reduction.write(self.target, index, total.get(), divisor=divisor)

    def run(self, rows: Rows, out: Int) -> None:
        axis = self.tile.axes[2]
        if not self.reduction.form.stride:
            for k in code.loop(axis.first, axis.stop):
                self.reduce(rows, out, k)
            return
        begin, end = self._interior(rows, out)
        single = self.reduction.form._replace(lanes=1, stride=0, channels=0)
        ends = self._replace(reduction=REDUCTIONS[single.op](single), columns=0, prefetches=False)
        for k in code.loop(axis.first, axis.stop - (end - begin)):
            ends.reduce(rows, out, code.select(k < begin, k, k + (end - begin)))

    def _interior(self, rows: Rows, out: Int) -> tuple[Int, Int]:
        """Runs vectors along the row as far as they fit. Returns the range of targets done."""
        form, axis, launch = self.reduction.form, self.tile.axes[2], self.tile.launch
        # Targets that are `unit` apart read the same pattern of sources, shifted.
        unit = form.stride if self.reduction.backward else 1
        touched = math.ceil(form.lanes / form.channels)
        hop = form.lanes // form.channels // unit * unit
        skipped = code.maximum(axis.first - launch.interior_start, 0)
        begin = launch.interior_start + (skipped + unit - 1) // unit * unit
        spare = code.minimum(axis.stop, launch.interior_stop) - touched - begin
        last = begin + spare // unit * unit
        begin, end = (code.select(spare >= 0, k, axis.stop) for k in (begin, last + hop))
        for k in code.loop(begin, end, hop):
            self.reduce(rows, out, code.minimum(k, last))
        return begin, end


def direct(row_loop: RowLoop) -> None:
    outer, middle, _ = row_loop.tile.axes
    for i in code.loop(outer.first, outer.stop):
        for j in code.loop(middle.first, middle.stop):
            rows = list_rows(row_loop.reduction, row_loop.source, row_loop.tile, i, j)
            row_loop.run(rows, row_loop.target.row(i, j))
