"""The loop for small windows that overlap on the first axis. It reduces each slab only once.

A slab is all the sources at one index of the first axis. Reduced slabs are kept in a ring buffer,
which holds as many slabs as one window spans.
"""

from keras_pooling.ops.engines.numba.codegen import code
from keras_pooling.ops.engines.numba.codegen.code import Int, Value, Variable, Word, builder
from keras_pooling.ops.engines.numba.kernels.direct import RowLoop, list_rows
from keras_pooling.ops.engines.numba.kernels.memory import View, scratch_view
from keras_pooling.ops.engines.numba.kernels.reductions import Accumulator, Partial, Reduction, Tap


def buffered(row_loop: RowLoop) -> None:
    """Computes maxima or sums. The first axis must be undilated, so windows only move forward."""
    tile, form = row_loop.tile, row_loop.reduction.form
    outer, middle, inner = tile.axes
    ring = scratch_view(tile.scratch, tile.launch.partials, form.values, form.indices)
    ring = ring.holding((0, middle.first, inner.first), (1, middle.stop, inner.stop), tile.channels)
    reduced, one_slab = Variable(0), tile._replace(axes=(outer.as_identity(), middle, inner))
    into_ring = row_loop._replace(target=ring)
    if form.divides_once:
        into_ring = into_ring._replace(reduction=Reduction(form))
    for i in code.loop(outer.first, outer.stop):
        first, count = outer.start[i], outer.count[i]
        for u in code.loop(code.maximum(reduced.get(), first), first + count):
            for j in code.loop(middle.first, middle.stop):
                rows = list_rows(into_ring.reduction, row_loop.source, one_slab, u, j)
                into_ring.run(rows, ring.row(u % tile.launch.dilated_size, j))
        reduced.set(first + count)
        for j in code.loop(middle.first, middle.stop):
            divisor = outer.scale(i) if row_loop.reduction.divides else None
            if not form.divides_once:
                _merge_slabs(row_loop, ring, i, j, (inner.first, inner.stop), divisor)
            else:
                for k in code.loop(inner.first, inner.stop):
                    whole = builder().fmul(builder().fmul(divisor, middle.scale(j)), inner.scale(k))
                    _merge_slabs(row_loop, ring, i, j, (k, k + 1), whole)


def _merge_slabs(
    row_loop: RowLoop, ring: View, i: Int, j: Int, columns: tuple[Word, Word], divisor: Value | None
) -> None:
    reduction, tile, lanes = row_loop.reduction, row_loop.tile, row_loop.reduction.form.lanes
    outer = tile.axes[0]
    first, count, slots = outer.start[i], outer.count[i], tile.launch.dilated_size
    cell_index = first * outer.index_stride * (1 - tile.plan.winners_are_offsets)
    begin, end, row = columns[0] * tile.channels, columns[1] * tile.channels, ring.row(0, j)
    first_slot, out = first % slots, row_loop.target.row(i, j)
    for start in code.loop(begin, end, lanes):
        e = code.minimum(start, end - lanes)

        def slab(t: Int | int, e: Int = e) -> Partial:
            slot = first_slot + t
            slot = code.select(slot < slots, slot, slot - slots)
            return reduction.read(
                ring, row + slot * ring.strides[0] + e, Tap(cell_index + t * outer.index_stride)
            )

        total = Accumulator(reduction, slab(0))
        for t in code.loop(1, count):
            total.append(slab(t))
        reduction.write(row_loop.target, out + e, total.get(), divisor=divisor)
