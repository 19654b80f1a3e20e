"""Maxima of any table, and their gradient, in few ops, for a framework that does not fuse ops.

The framework's `maximum` and `max` decide the result of a window with NaN. If that result is NaN,
the gradient goes to the first cell. Each axis has its own winners, so no array of positions is as
large as the input.
"""

import itertools
from collections.abc import Sequence

from keras_pooling.ops.core.arrays import Array, Arrays
from keras_pooling.ops.core.host import HOST
from keras_pooling.ops.core.windows import Axis, Table, Windows
from keras_pooling.ops.engines.portable import gathers
from keras_pooling.ops.engines.portable.slices import UNROLLED
from keras_pooling.ops.geometry.tables import along, namespace
from keras_pooling.ops.geometry.transposed import transposed_table


def _unfolds(axis: Axis) -> bool:
    """Whether to gather all the cells of the windows in one op, side by side.

    One gather for each cell of a window uses less memory, but above three cells the extra kernel
    launches cost more than that saves.
    """
    return gathers.unfolds(axis, narrow=3)


def has_maxima(windows: Windows) -> bool:
    """Whether `maxima` supports these windows.

    It does not support wide windows that overlap much. Those go to forms whose cost does not grow
    with the window size.
    """
    return all(_unfolds(a) or (a.window_size or 0) <= UNROLLED for a in windows.axes)


def maxima(xp: Arrays, x: Array, windows: Windows, tables: Sequence[Table]) -> Array:
    for a in reversed(range(windows.rank)):
        x = _reduced(xp, x, windows.first + a, windows.axes[a], tables[a])[-1]
    return x


def _reduced(xp: Arrays, x: Array, dim: int, axis: Axis, table: Table) -> list[Array]:
    """Reduces one axis. Returns the intermediate results for `_winning_taps`, then the maxima.

    For wide windows, the one intermediate result is their cells, side by side. For narrow windows,
    the intermediate results are the maxima of the first cell, of the first two, and so on.
    """
    if _unfolds(axis):
        cells = gathers.side_by_side(xp, x, dim, axis, table)
        return [cells, xp.max(cells, dim + 1)]
    ip = namespace(xp, table.start)
    start, last = ip.cast(table.start, ip.index), ip.cast(table.count, ip.index) - 1
    taps = [start + ip.minimum(last, tap) * axis.dilation for tap in range(axis.window_size or 0)]
    return list(itertools.accumulate((xp.take(x, cells, dim) for cells in taps), xp.maximum))


def gradient(
    xp: Arrays, x: Array, dy: Array, windows: Windows, tables: Sequence[Table]
) -> Array | None:
    """The gradient of `maxima`, or None if a cell may lie in too many windows."""
    if not has_maxima(windows) or any(axis.repeats for axis in windows.axes):
        return None
    covers = [transposed_table(xp, axis, table) for axis, table in zip(windows.axes, tables)]
    if not all(type(a.window_size) is int and a.window_size <= UNROLLED for a, _, _ in covers):
        return None
    steps = {}
    for a in reversed(range(windows.rank)):
        steps[a] = _reduced(xp, x, windows.first + a, windows.axes[a], tables[a])
        x = steps[a][-1]
    for a, (axis, table) in enumerate(zip(windows.axes, tables)):
        dim = windows.first + a
        taps = xp.expand_dims(dy, dim + 1)
        if axis.window_size != 1:
            taps = xp.where(_winning_taps(xp, steps[a], dim, axis), taps, 0)
        dy = _added_to_cells(xp, taps, dim, axis, table, *covers[a])
    return dy


def _winning_taps(xp: Arrays, steps: Sequence[Array], dim: int, axis: Axis) -> Array:
    """Marks the first maximum of each window, along a new axis after `dim`."""
    *earlier, y = steps
    if _unfolds(axis):
        (cells,) = earlier
        found = xp.module.argmax(xp.equal(cells, xp.expand_dims(y, dim + 1)), dim + 1)
        taps = xp.arange(xp.shape(cells)[dim + 1])
    else:
        losses = [xp.cast(so_far < y, "uint8") for so_far in earlier]
        found, taps = sum(losses[1:], losses[0]), HOST.arange(len(steps))
    taps = along(xp, taps, dim + 1, len(y.shape) + 1, xp.dtype(found))
    return xp.equal(xp.expand_dims(found, dim + 1), taps)


def _added_to_cells(
    xp: Arrays,
    taps: Array,
    dim: int,
    axis: Axis,
    table: Table,
    over_axis: Axis,
    over: Table,
    held: Array | None,
) -> Array:
    """Sums, for each cell, the gradients that it gets from the windows that hold it.

    `taps` has a gradient for each position in each window. `over_axis`, `over` and `held` are the
    results of `transposed_table`.
    """
    ip, shape = namespace(xp, table.start), xp.shape(taps)
    width, ndim = shape[dim + 1], len(shape) - 1
    taps = xp.reshape(taps, (*shape[:dim], shape[dim] * width, *shape[dim + 2 :]))
    start, first, count = (ip.cast(row, ip.index) for row in (table.start, over.start, over.count))
    cells, terms = ip.arange(axis.input_size), []
    for number in range(over_axis.window_size or 0):
        window = first + ip.minimum(count - 1, number) * over_axis.dilation
        tap = (cells - ip.take(start, window, len(start.shape) - 1)) // axis.dilation
        if held is not None:
            tap = ip.where(held, tap, 0)
        term = xp.take(taps, window * width + tap, dim)
        real = count > number if number else held
        terms.append(term if real is None else xp.where(along(xp, real, dim, ndim), term, 0))
    return sum(terms[1:], terms[0])
