"""The backward pass, from windows to cells, where many windows may be the same single cell.

The windows that hold a cell are, in order: one that starts earlier, any number that hold only this
cell, and one that ends later. The values of equal windows are added up first, so each cell gathers
from at most three windows.
"""

from collections.abc import Iterator, Sequence

from keras_pooling.ops.core.arrays import Array, Arrays
from keras_pooling.ops.core.windows import Axis, Table
from keras_pooling.ops.geometry.tables import along, namespace
from keras_pooling.ops.geometry.transposed import transposed_table


def windows_over(
    xp: Arrays, y: Array, indices: Sequence[Array], dim: int, axis: Axis, table: Table
) -> Iterator[list[Array]]:
    """Yields up to three lists, each with the value and indices of one window for every cell.

    A cell that lies in fewer windows gets zeros.
    """
    parts = [xp.pad(part, dim, 0, 1, 0) for part in (_added_up(xp, y, dim, axis, table), *indices)]
    _, (first, count, _), held = transposed_table(xp, axis, table)
    ip = namespace(xp, first)
    count = count if held is None else ip.where(held, count, 0)
    last = first + count - 1
    for passed, window in enumerate([last, last - 1, first]):
        if passed < axis.output_size:
            window = ip.where(
                count > passed, window, ip.asarray(axis.output_size, ip.dtype(window))
            )
            yield [xp.take(part, window, dim) for part in parts]


def _added_up(xp: Arrays, y: Array, dim: int, axis: Axis, table: Table) -> Array:
    """Moves the sum of each run of equal windows into its last window, and zeroes the others."""
    rows = [along(xp, row, dim, len(y.shape)) for row in (table.start, table.count)]

    def at(x: Array, offset: int) -> Array:
        """Returns `x[i + offset]` for each window `i`, or 0 where that is out of range."""
        x = xp.pad(x, dim, max(-offset, 0), max(offset, 0), 0)
        return xp.slice(x, dim, max(offset, 0), axis.output_size)

    def repeats(offset: int) -> Array:
        return xp.both(*(xp.equal(row, at(row, offset)) for row in rows))

    reach = 1
    while reach < axis.output_size:
        y = y + xp.where(repeats(-reach), at(y, -reach), 0)
        reach *= 2
    return xp.where(repeats(1), 0, y)
