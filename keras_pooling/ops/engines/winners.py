"""The portable primitives that read winners: pick and place."""

import math
from collections.abc import Iterable, Sequence

from keras_pooling.ops.core.arrays import Array, Arrays, Size
from keras_pooling.ops.core.host import HOST
from keras_pooling.ops.core.windows import Axis, Table, Windows
from keras_pooling.ops.engines import piles, slicing
from keras_pooling.ops.engines.folding import unfold
from keras_pooling.ops.geometry.anywhere import is_anywhere
from keras_pooling.ops.geometry.covers import covering
from keras_pooling.ops.geometry.tables import along

_MOST_SLICES = 32
"""A cell that lies in more windows of an axis gathers them, which keeps the program short."""


def corners(
    xp: Arrays,
    windows: Windows,
    tables: Sequence[Table],
    radices: Sequence[Size],
    ndim: int,
    dtype: str,
) -> Array:
    """The label of each window's first cell."""
    terms = [
        along(xp, table.start, dim, ndim, dtype) * xp.asarray(radix, dtype)
        for dim, (table, radix) in enumerate(zip(tables, radices), windows.first)
    ]
    return sum(terms[1:], terms[0])


def recode(xp: Arrays, labels: Array, old: Windows, new: Windows) -> Array:
    """Rewrites coordinates that are packed with one set of radices in another."""
    dtype, terms = xp.dtype(labels), []
    for before, after in zip(old.radices, new.radices):
        radix = xp.asarray(before, dtype)
        terms.append(labels // radix * xp.asarray(after, dtype))
        labels = labels % radix
    return sum(terms[1:], terms[0])


def _position_type(xp: Arrays, windows: Windows, winners: Array) -> str:
    wide = "int64" in (xp.dtype(winners), windows._replace(indexed=True).winner_dtype)
    return "int64" if wide else xp.narrow_index()


def _positions(xp: Arrays, winners: Array, windows: Windows, tables: Sequence[Table]) -> Array:
    """Winners as flat positions."""
    flat, dtype = windows._replace(indexed=True), _position_type(xp, windows, winners)
    winners = xp.cast(winners, dtype)
    if not windows.local:
        return winners
    first = corners(xp, windows, tables, flat.radices, len(winners.shape), dtype)
    return first + recode(xp, winners, windows, flat)


def _flattened(xp: Arrays, windows: Windows, x: Array) -> Array:
    """`x` as (planes, pooled axes, channels)."""
    shape = xp.shape(x)
    parts = shape[: windows.first], shape[windows.first : windows.stop], shape[windows.stop :]
    return xp.reshape(x, [math.prod(part) for part in parts])


def _inside(xp: Arrays, windows: Windows, positions: Array) -> tuple[Array, Array]:
    """Which positions are in range, and all of them with the others moved there."""
    positions = _flattened(xp, windows, positions)
    last = xp.asarray(math.prod(windows.sizes) - 1, xp.dtype(positions))
    inside = xp.both(positions >= 0, positions <= last)
    return inside, xp.where(inside, positions, 0)


def pick(xp: Arrays, x: Array, windows: Windows, tables: Sequence[Table], winners: Array) -> Array:
    inside, cells = _inside(xp, windows, _positions(xp, winners, windows, tables))
    y = xp.gather(_flattened(xp, windows, x), cells)
    y = xp.where(inside, y, xp.asarray(0, xp.dtype(y)))
    return xp.reshape(y, windows.shape(xp.shape(x), windows.lengths))


def place(xp: Arrays, y: Array, windows: Windows, tables: Sequence[Table], winners: Array) -> Array:
    """Adds each value to the cell that won, if there is one.

    A scatter on a GPU adds in any order, so cells gather instead wherever their windows are known.
    """
    if xp is not HOST and not is_anywhere(windows):
        return _gathered(xp, y, windows, tables, winners)
    inside, cells = _inside(xp, windows, _positions(xp, winners, windows, tables))
    values = xp.where(inside, _flattened(xp, windows, y), 0)
    x = xp.scatter(values, cells, math.prod(windows.sizes))
    return xp.reshape(x, windows.shape(xp.shape(y), windows.sizes))


def _gathered(
    xp: Arrays, y: Array, windows: Windows, tables: Sequence[Table], winners: Array
) -> Array:
    """One axis at a time, the first first.

    Windows that differ on this axis alone and whose winners lie in one row have the same winner.
    So their values can be added, and their winner carried on to the next axis.
    """
    ndim, dtype = len(y.shape), _position_type(xp, windows, winners)
    rest = xp.cast(winners, dtype)
    for a, (axis, table) in enumerate(zip(windows.axes, tables)):
        dim, radix = windows.first + a, xp.asarray(windows.radices[a], dtype)
        won, rest = rest // radix, rest % radix
        if windows.local:
            won = won + along(xp, table.start, dim, ndim, dtype)
        cells = along(xp, (HOST if axis.static else xp).arange(axis.size), dim, ndim, dtype)
        y, rest = _collect(xp, (y, won, rest), cells, dim, axis, table)
    return y


def _collect(
    xp: Arrays, parts: Sequence[Array], cells: Array, dim: int, axis: Axis, table: Table
) -> tuple[Array, Array]:
    """For each cell, the sum of the values of the windows that it won, and their common rest."""
    if axis.piles:
        return _in_turn(xp, piles.windows_over(xp, parts[0], parts[1:], dim, axis, table), cells)
    slide = slicing.slide_of(xp, axis)
    if slide and slide.overlap <= _MOST_SLICES:
        return _in_turn(xp, zip(*(slicing.windows_over(xp, x, dim, slide) for x in parts)), cells)
    flipped, cover, _ = covering(xp, axis, table)
    (y, real), (won, _), (rest, _) = (unfold(xp, part, dim, flipped, cover) for part in parts)
    hit = xp.both(real, xp.equal(won, cells[(slice(None),) * (dim + 1) + (None,)]))
    return xp.sum(xp.where(hit, y, 0), dim + 1), xp.max(xp.where(hit, rest, 0), dim + 1)


def _in_turn(xp: Arrays, over: Iterable[Sequence[Array]], cells: Array) -> tuple[Array, Array]:
    """`_collect`, given the parts of one window over each cell at a time."""
    hits = [[xp.where(xp.equal(won, cells), x, 0) for x in (y, rest)] for y, won, rest in over]
    total, rest = hits[0]
    for value, label in hits[1:]:
        total, rest = total + value, xp.maximum(rest, label)
    return total, rest
