"""The loop for wide windows that overlap much. It takes one axis at a time."""

from typing import NamedTuple

from keras_pooling.ops.engines.numba.codegen import code
from keras_pooling.ops.engines.numba.codegen.code import Int, Value, Variable, Word, builder
from keras_pooling.ops.engines.numba.kernels.jobs import Tile, TileAxis
from keras_pooling.ops.engines.numba.kernels.memory import View, scratch_view
from keras_pooling.ops.engines.numba.kernels.reductions import Accumulator, Partial, Reduction, Tap

_FEWEST_STACKED_CELLS = 6
"""A window with fewer cells is read cell by cell."""


class StridedVectors(NamedTuple):
    """Vectors that lie `pitch` apart: number `i` is at `offset + i * pitch`."""

    view: View
    offset: Word
    pitch: Word


def _slide(
    reduction: Reduction,
    source: StridedVectors,
    target: StridedVectors,
    axis: TileAxis,
    tile: Tile,
    final: bool,
    earlier_divisor: Value | None = None,
) -> None:
    """Reduces the windows of one axis, in about three merges per cell for any window size.

    A window is split at `pivot`. A stack holds the result for each suffix of the cells before
    `pivot`, and `ahead` holds the result for the cells from `pivot` on. One merge of the two gives
    the window's result. Nothing is subtracted, so an infinity, NaN or rounding error affects only
    the windows that hold its cell.
    """
    form, dilation = reduction.form, axis.dilation
    stack = scratch_view(tile.scratch, tile.launch.stack, form.values, form.indices)

    def cell(w: Int) -> Partial:
        weight = reduction.scales(axis.scale(w)) if reduction.weighs else None
        return reduction.read(
            source.view, source.offset + w * source.pitch, Tap(w * axis.index_stride, weight)
        )

    def restack(result: Accumulator, first: Int, count: Int) -> None:
        for t in code.loop(0, count):
            w = first + (count - 1 - t) * dilation
            result.set(reduction.merge(cell(w), result.get()))
            reduction.write(stack, (w - first) * form.lanes, result.get(), final=False)

    for begin in code.loop(axis.first, code.minimum(axis.first + axis.period, axis.stop)):
        base, pivot, end = Variable(0), Variable(0), Variable(0)
        ahead = Accumulator(reduction, reduction.empty())
        for i in code.loop(begin, axis.stop, axis.period):
            first, count = axis.start[i], axis.count[i]
            stop = first + count * dilation
            result = Accumulator(reduction, reduction.empty(first * axis.index_stride))
            with code.either(count < _FEWEST_STACKED_CELLS) as (short, long):
                with short:
                    with code.when(count > 0):
                        result.set(cell(first))
                    for w in code.loop(first + dilation, stop, dilation):
                        result.append(cell(w))
                with long:
                    with code.when(first >= pivot.get()):
                        restack(result, first, count)
                        base.set(first)
                        pivot.set(stop)
                        end.set(stop)
                        ahead.set(reduction.empty())
                    for w in code.loop(end.get(), stop, dilation):
                        ahead.append(cell(w))
                    end.set(code.maximum(end.get(), stop))
                    result.set(reduction.reread(stack, (first - base.get()) * form.lanes))
                    result.append(ahead.get())
            corner = first * axis.index_stride * tile.plan.winners_are_offsets
            waits = form.divides_once and not final
            divisor = axis.scale(i) if reduction.divides and not waits else None
            if earlier_divisor is not None:
                divisor = builder().fmul(divisor, earlier_divisor)
            index = target.offset + i * target.pitch
            reduction.write(target.view, index, result.get(), corner, divisor, final)


def separable(reduction: Reduction, source: View, target: View, tile: Tile, rank: int) -> None:
    """The last axis goes first, which keeps the first maximum in row-major order."""
    form, later, channels = reduction.form, reduction.later_stage(), tile.channels
    outer, middle, inner = tile.axes
    lanes, (low, high), (low_row, high_row) = form.lanes, outer.reach(), middle.reach()
    # `partials` first holds the rows of the current slab, reduced along the last axis. After them
    # it holds, for each slab of sources, that slab reduced along the last two axes.
    partials = scratch_view(tile.scratch, tile.launch.partials, form.values, form.indices)
    row = (inner.stop - inner.first) * lanes
    slab, slabs_start = (middle.stop - middle.first) * row, (high_row - low_row) * row

    def reduce_slab(u: Int, channel: Int) -> None:
        home = slabs_start + (u - low) * slab
        for v in code.loop(low_row, high_row):
            cells = StridedVectors(source, source.row(u, v) + channel, channels)
            out = (v - low_row) * row if rank == 3 else home
            reduced = StridedVectors(partials, out - inner.first * lanes, lanes)
            if rank == 1:
                reduced = StridedVectors(target, target.offset + channel, channels)
            _slide(reduction, cells, reduced, inner, tile, final=rank == 1)
        if rank == 3:
            for column in code.loop(0, row, lanes):
                cells = StridedVectors(partials, column - low_row * row, row)
                reduced = StridedVectors(partials, home + column - middle.first * row, row)
                _slide(later, cells, reduced, middle, tile, final=False)

    for start in code.loop(0, channels, lanes):
        channel = code.minimum(start, channels - lanes)
        for u in code.loop(low, high):
            reduce_slab(u, channel)
        if rank == 1:
            continue
        for j in code.loop(middle.first, middle.stop):
            for k in code.loop(inner.first, inner.stop):
                column = (j - middle.first) * row + (k - inner.first) * lanes
                cells = StridedVectors(partials, slabs_start + column - low * slab, slab)
                out = target.row(0, j) + k * channels + channel
                results = StridedVectors(target, out, target.strides[0])
                divisor = (
                    builder().fmul(middle.scale(j), inner.scale(k)) if form.divides_once else None
                )
                _slide(later, cells, results, outer, tile, True, divisor)
