"""The portable primitives that read winners: gather and scatter-add."""

import math
from collections.abc import Iterable, Sequence

from keras_pooling.ops.core.arrays import Array, Arrays, Size
from keras_pooling.ops.core.host import HOST
from keras_pooling.ops.core.windows import Axis, Table, Windows
from keras_pooling.ops.engines.portable import repeats, slices
from keras_pooling.ops.engines.portable.gathers import unfold
from keras_pooling.ops.geometry.tables import along
from keras_pooling.ops.geometry.transposed import transposed_table
from keras_pooling.ops.geometry.unpooling import is_unpooling

_MOST_SLICES = 32
"""If a cell lies in more windows of an axis than this, those windows are read with one gather
instead of one slice each, which keeps the program short."""


def corners(
    xp: Arrays,
    windows: Windows,
    tables: Sequence[Table],
    index_strides: Sequence[Size],
    ndim: int,
    dtype: str,
) -> Array:
    """The index of each window's first cell."""
    terms = [
        along(xp, table.start, dim, ndim, dtype) * xp.asarray(index_stride, dtype)
        for dim, (table, index_stride) in enumerate(zip(tables, index_strides), windows.first)
    ]
    return sum(terms[1:], terms[0])


def recode(xp: Arrays, indices: Array, old: Windows, new: Windows) -> Array:
    """Converts indices from the strides of `old` to those of `new`."""
    dtype, terms = xp.dtype(indices), []
    for before, after in zip(old.index_strides, new.index_strides):
        index_stride = xp.asarray(before, dtype)
        terms.append(indices // index_stride * xp.asarray(after, dtype))
        indices = indices % index_stride
    return sum(terms[1:], terms[0])


def _position_type(xp: Arrays, windows: Windows, winners: Array) -> str:
    wide = "int64" in (xp.dtype(winners), windows._replace(indexed=True).winner_dtype)
    return "int64" if wide else xp.small_index_dtype()


def _positions(xp: Arrays, winners: Array, windows: Windows, tables: Sequence[Table]) -> Array:
    """Winners as flat positions."""
    flat, dtype = windows._replace(indexed=True), _position_type(xp, windows, winners)
    winners = xp.cast(winners, dtype)
    if not windows.winners_are_offsets:
        return winners
    first = corners(xp, windows, tables, flat.index_strides, len(winners.shape), dtype)
    return first + recode(xp, winners, windows, flat)


def _flattened(xp: Arrays, windows: Windows, x: Array) -> Array:
    """`x` as (planes, pooled axes, channels)."""
    shape = xp.shape(x)
    parts = shape[: windows.first], shape[windows.first : windows.stop], shape[windows.stop :]
    return xp.reshape(x, [math.prod(part) for part in parts])


def _inside(xp: Arrays, windows: Windows, positions: Array) -> tuple[Array, Array]:
    """Returns which positions are in range, and the positions with the others set to 0."""
    positions = _flattened(xp, windows, positions)
    last = xp.asarray(math.prod(windows.input_sizes) - 1, xp.dtype(positions))
    inside = xp.both(positions >= 0, positions <= last)
    return inside, xp.where(inside, positions, 0)


def gather(
    xp: Arrays, x: Array, windows: Windows, tables: Sequence[Table], winners: Array
) -> Array:
    inside, cells = _inside(xp, windows, _positions(xp, winners, windows, tables))
    y = xp.gather(_flattened(xp, windows, x), cells)
    y = xp.where(inside, y, xp.asarray(0, xp.dtype(y)))
    return xp.reshape(y, windows.shape(xp.shape(x), windows.output_sizes))


def scatter_add(
    xp: Arrays, y: Array, windows: Windows, tables: Sequence[Table], winners: Array
) -> Array:
    """Adds each value to the cell that won, if there is one.

    A scatter on a GPU adds in no fixed order, so its result is not deterministic. On a framework's
    tensors each cell therefore gathers from the windows that hold it, except in unpooling, where
    those windows are not known.
    """
    if xp is not HOST and not is_unpooling(windows):
        return _scatter_add_by_gathers(xp, y, windows, tables, winners)
    inside, cells = _inside(xp, windows, _positions(xp, winners, windows, tables))
    values = xp.where(inside, _flattened(xp, windows, y), 0)
    x = xp.scatter(values, cells, math.prod(windows.input_sizes))
    return xp.reshape(x, windows.shape(xp.shape(y), windows.input_sizes))


def _scatter_add_by_gathers(
    xp: Arrays, y: Array, windows: Windows, tables: Sequence[Table], winners: Array
) -> Array:
    """Computes `scatter_add` with gathers, one axis at a time, from the first to the last.

    Take two windows that differ only on the current axis. If their winners have the same coordinate
    on that axis, then they are the same cell. So the two values can be added, and the winner's
    remaining coordinates passed on to the next axis.
    """
    ndim, dtype = len(y.shape), _position_type(xp, windows, winners)
    rest = xp.cast(winners, dtype)
    for a, (axis, table) in enumerate(zip(windows.axes, tables)):
        dim, index_stride = windows.first + a, xp.asarray(windows.index_strides[a], dtype)
        won, rest = rest // index_stride, rest % index_stride
        if windows.winners_are_offsets:
            won = won + along(xp, table.start, dim, ndim, dtype)
        cells = along(xp, (HOST if axis.static else xp).arange(axis.input_size), dim, ndim, dtype)
        y, rest = _sum_over_axis(xp, (y, won, rest), cells, dim, axis, table)
    return y


def _sum_over_axis(
    xp: Arrays, parts: Sequence[Array], cells: Array, dim: int, axis: Axis, table: Table
) -> tuple[Array, Array]:
    """For each cell, sums the values of the windows that it won on this axis.

    `parts` has the values, the winners' coordinates on this axis, and the winners' indices on the
    later axes. Returns the sums, and for each the index on the later axes.
    """
    if axis.repeats:
        return _sum_window_by_window(
            xp, repeats.windows_over(xp, parts[0], parts[1:], dim, axis, table), cells
        )
    sliced = slices.as_slices(xp, axis)
    if sliced and sliced.overlap <= _MOST_SLICES:
        return _sum_window_by_window(
            xp, zip(*(slices.windows_over(xp, x, dim, sliced) for x in parts)), cells
        )
    transposed_axis, transposed, _ = transposed_table(xp, axis, table)
    (y, real), (won, _), (rest, _) = (
        unfold(xp, part, dim, transposed_axis, transposed) for part in parts
    )
    hit = xp.both(real, xp.equal(won, cells[(slice(None),) * (dim + 1) + (None,)]))
    return xp.sum(xp.where(hit, y, 0), dim + 1), xp.max(xp.where(hit, rest, 0), dim + 1)


def _sum_window_by_window(
    xp: Arrays, over: Iterable[Sequence[Array]], cells: Array
) -> tuple[Array, Array]:
    """Does what `_sum_over_axis` does, given one window over each cell at a time."""
    hits = [[xp.where(xp.equal(won, cells), x, 0) for x in (y, rest)] for y, won, rest in over]
    total, rest = hits[0]
    for value, cell_index in hits[1:]:
        total, rest = total + value, xp.maximum(rest, cell_index)
    return total, rest
