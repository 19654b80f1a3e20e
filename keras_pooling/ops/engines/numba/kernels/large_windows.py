"""The loop for large windows on many channels, as in a global pooling.

The direct loop walks the whole window once for each vector of channels, and so jumps through memory
faster than the processor can prefetch. This one takes a short run of cells through all channels,
and keeps the partial results in scratch memory until the next run. Each channel still merges its
cells in the same order, so both loops give the same bits.
"""

from collections.abc import Iterator

from keras_pooling.ops.engines.numba.codegen import code
from keras_pooling.ops.engines.numba.codegen.code import Int, Ints, Word, builder
from keras_pooling.ops.engines.numba.kernels.direct import RowLoop, Rows, list_rows
from keras_pooling.ops.engines.numba.kernels.memory import scratch_view
from keras_pooling.ops.engines.numba.kernels.reductions import Accumulator

RUN = 8
"""The cells in a run."""
BLOCK = 2048
"""The most channels that are reduced together. Their partial results have to fit the L1 cache."""


def large_windows(row_loop: RowLoop) -> None:
    """Computes a forward pass."""
    tile = row_loop.tile
    outer, middle, inner = tile.axes
    for i in code.loop(outer.first, outer.stop):
        for j in code.loop(middle.first, middle.stop):
            rows = list_rows(row_loop.reduction, row_loop.source, tile, i, j)
            for k in code.loop(inner.first, inner.stop):
                for block in code.loop(0, tile.channels, BLOCK):
                    _reduce_block(row_loop, rows, row_loop.target.row(i, j), k, block)


def _reduce_block(row_loop: RowLoop, rows: Rows, out: Int, k: Int, block: Int) -> None:
    """Computes the channels from `block` on, of target `k` in the row at `out`."""
    reduction, tile, form = row_loop.reduction, row_loop.tile, row_loop.reduction.form
    partials = scratch_view(tile.scratch, tile.launch.partials, form.values, form.indices)
    count = tile.axes[2].count[k]

    def vectors() -> Iterator[tuple[Int, Word]]:
        """Yields each vector's place in `partials`, and its first channel."""
        for place in code.loop(0, code.minimum(tile.channels - block, BLOCK), form.lanes):
            yield place, code.minimum(block + place, tile.channels - form.lanes)

    first_index = Ints(rows.address)[1] + row_loop.column(k, 0).tap.cell_index
    for place, _ in vectors():
        reduction.write(partials, place, reduction.empty(first_index), final=False)

    for offset, cell_index, _ in rows.each():
        for first in code.loop(0, count, RUN):
            for place, channel in vectors():
                total = Accumulator(reduction, reduction.reread(partials, place))
                for t in code.loop(first, code.minimum(count, first + RUN)):
                    column = row_loop.column(k, t)
                    tap = column.tap._replace(cell_index=cell_index + column.tap.cell_index)
                    index = offset + column.offset + channel
                    total.append(reduction.read(row_loop.source, index, tap))
                reduction.write(partials, place, total.get(), final=False)

    divisor = builder().fmul(rows.divisor, tile.axes[2].scale(k)) if reduction.divides else None
    for place, channel in vectors():
        index = out + k * tile.channels + channel
        reduction.write(row_loop.target, index, reduction.reread(partials, place), divisor=divisor)
