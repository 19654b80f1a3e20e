"""The loop for large windows on many channels, which reads them in the order of the memory.

`direct` would cross the whole window once for each vector of channels, at a stride that the
processor does not follow. Here a few cells at a time are merged into a row of partial results.
"""

from collections.abc import Iterator

from keras_pooling.ops.engines.numba.codegen import code
from keras_pooling.ops.engines.numba.codegen.code import Int, Ints, builder
from keras_pooling.ops.engines.numba.kernels.direct import RowLoop, Rows, list_rows
from keras_pooling.ops.engines.numba.kernels.memory import scratch_view
from keras_pooling.ops.engines.numba.kernels.reductions import Accumulator

_CELLS = 4
"""Merged between a load and a store of a partial result."""


def swept(row_loop: RowLoop) -> None:
    """For maxima and sums, with vectors across channels."""
    outer, middle, inner = row_loop.tile.axes
    for i in code.loop(outer.first, outer.stop):
        for j in code.loop(middle.first, middle.stop):
            rows = list_rows(row_loop.reduction, row_loop.source, row_loop.tile, i, j)
            for k in code.loop(inner.first, inner.stop):
                _sweep(row_loop, rows, row_loop.target.row(i, j), k)


def _sweep(row_loop: RowLoop, rows: Rows, out: Int, k: Int) -> None:
    reduction, tile, form = row_loop.reduction, row_loop.tile, row_loop.reduction.form
    partial = scratch_view(tile.scratch, tile.launch.partials, form.values, form.indices)
    axis, first_index = tile.axes[2], Ints(rows.address)[1] + row_loop.column(k, 0).tap.cell_index

    def vectors() -> Iterator[tuple[Int, Int]]:
        """Each one's place among the partial results, and its first channel."""
        for slot in code.loop(0, tile.channels, form.lanes):
            yield slot, code.minimum(slot, tile.channels - form.lanes)

    for slot, _ in vectors():
        reduction.write(partial, slot, reduction.empty(first_index), final=False)
    for offset, cell_index, _ in rows.each():
        for first in code.loop(0, axis.count[k], _CELLS):
            stop = code.minimum(first + _CELLS, axis.count[k])
            for slot, channel in vectors():
                total = Accumulator(reduction, reduction.reread(partial, slot))
                for t in code.loop(first, stop):
                    column = row_loop.column(k, t)
                    tap = column.tap._replace(cell_index=cell_index + column.tap.cell_index)
                    index = offset + column.offset + channel
                    total.append(reduction.read(row_loop.source, index, tap))
                reduction.write(partial, slot, total.get(), final=False)
    divisor = builder().fmul(rows.divisor, axis.scale(k)) if reduction.divides else None
    for slot, channel in vectors():
        index = out + k * tile.channels + channel
        reduction.write(row_loop.target, index, reduction.reread(partial, slot), divisor=divisor)
