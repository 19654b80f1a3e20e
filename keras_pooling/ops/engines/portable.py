"""The primitives in a framework's own stock ops, which differentiate and export by themselves.

Axes are reduced one at a time, the last first, which keeps the first maximum in row-major order.
"""

import math
from collections.abc import Sequence

import numpy as np

from keras_pooling.ops.core import dtypes
from keras_pooling.ops.core.arrays import Array, Arrays, Size
from keras_pooling.ops.core.host import HOST
from keras_pooling.ops.core.primitives import Primitive
from keras_pooling.ops.core.windows import Axis, Table, Windows
from keras_pooling.ops.engines.folding import UNROLLED, State, fold, unfold, unfolds
from keras_pooling.ops.geometry.tables import along, divided, tables_of, transposed


def run(
    xp: Arrays,
    primitive: Primitive,
    windows: Windows,
    operands: Sequence[Array],
    listings: Sequence[Array],
) -> tuple[Array, ...]:
    x, dtype = operands[0], xp.dtype(operands[0])
    tables = tables_of(xp, windows, listings)
    if primitive is Primitive.SUM:
        dtype = dtypes.averaged(dtype)
        x = xp.cast(x, dtypes.widened(dtype))
        return (xp.cast(averages(xp, x, windows, tables), dtype),)
    if primitive is Primitive.MAX or primitive is Primitive.ARGMAX:
        y, *winners = maxima(xp, xp.ordered(x), windows, tables, primitive is Primitive.ARGMAX)
        return (xp.restored(y, dtype), *winners)
    x = xp.cast(x, dtypes.widened(dtype))
    if primitive is Primitive.SPREAD:
        return (xp.cast(_spread(xp, x, windows, tables), dtype),)
    route = _pick if primitive is Primitive.PICK else place
    return (xp.cast(route(xp, x, windows, _positions(xp, operands[1], windows, tables)), dtype),)


def maxima(xp: Arrays, x: Array, windows: Windows, tables: list[Table], winners: bool) -> State:
    """The maxima and, on request, the winners."""
    ndim, floating = len(x.shape), xp.dtype(x) in dtypes.FLOATS
    if floating and windows.skip_nans:
        x, floating = xp.where(xp.isnan(x), -np.inf, x), False
    # An unfolded axis finds its winners but not their exact values, which are then picked from x.
    picked = any(map(unfolds, windows.axes))
    labels = "int64" if windows.winner_dtype == "int64" else "int32"
    flat = windows._replace(indexed=True)
    radices = (flat if picked else windows).radices

    def merge(earlier: State, later: State, real: Array | None) -> State:
        wins = later[0] > earlier[0]
        if floating:
            wins = wins | (xp.isnan(later[0]) & ~xp.isnan(earlier[0]))
        wins = wins if real is None else wins & real
        return tuple(xp.where(wins, new, old) for old, new in zip(earlier, later))

    state: State = (xp.constant(x) if picked else x,)
    for a in reversed(range(windows.rank)):
        axis, table, dim = windows.axes[a], tables[a], windows.first + a
        if winners or picked:
            cells = (HOST if axis.static else xp).arange(axis.size)
            label = along(xp, cells, dim, ndim, labels) * xp.asarray(radices[a], labels)
            label = state[1] + label if state[1:] else label
            state = (state[0], xp.broadcast(label, xp.shape(state[0])))
        if unfolds(axis):
            state = _first_maximum(
                xp, [unfold(xp, s, dim, axis, table)[0] for s in state], dim + 1, floating
            )
        else:
            state = fold(xp, state, dim, axis, table, merge)
    if picked:
        state = (_pick(xp, x, windows, state[1]), state[1])
    if not winners:
        return state[:1]
    found = state[1]
    if windows.local:
        if picked:
            found = _recode(xp, found, flat, windows)
        found = found - _corners(xp, windows, tables, windows.radices, ndim, labels)
    return state[0], xp.cast(found, windows.winner_dtype)


def finite_maxima(xp: Arrays, x: Array, windows: Windows, tables: list[Table]) -> Array:
    """The maxima in far fewer ops, for input without NaN. The gradient is not the contract's."""
    for dim, (axis, table) in enumerate(zip(windows.axes, tables), windows.first):

        def merge(earlier: State, later: State, real: Array | None, axis: Axis = axis) -> State:
            larger = xp.maximum(earlier[0], later[0])
            repeats = real is None or (axis.span or 0) <= UNROLLED  # a repeated cell does no harm
            return (larger if repeats else xp.where(real, larger, earlier[0]),)

        if unfolds(axis):
            x = xp.max(unfold(xp, x, dim, axis, table)[0], dim + 1)
        else:
            (x,) = fold(xp, (x,), dim, axis, table, merge)
    return x


def _first_maximum(xp: Arrays, state: Sequence[Array], dim: int, floating: bool) -> State:
    values, labels = state
    keep = (slice(None),) * dim + (None,)
    # Runtimes disagree on the maximum of NaN, so none reaches a reduction.
    nans = xp.isnan(values) if floating else None
    best = xp.max(values if nans is None else xp.where(nans, -np.inf, values), dim)
    hits = values == best[keep]
    if nans is not None:
        spoiled = xp.max(xp.cast(nans, "int32"), dim) > 0
        best, hits = xp.where(spoiled, np.nan, best), nans | (hits & ~spoiled[keep])
    return best, xp.min(xp.where(hits, labels, int(np.iinfo(xp.dtype(labels)).max)), dim)


def averages(xp: Arrays, x: Array, windows: Windows, tables: list[Table]) -> Array:
    return divided(xp, windows, _total(xp, x, windows, tables), tables)


def _total(xp: Arrays, x: Array, windows: Windows, tables: list[Table]) -> Array:
    def merge(earlier: State, later: State, real: Array | None) -> State:
        return (earlier[0] + (later[0] if real is None else xp.where(real, later[0], 0)),)

    for a in reversed(range(windows.rank)):
        axis, table, dim = windows.axes[a], tables[a], windows.first + a
        if unfolds(axis):
            cells, real = unfold(xp, x, dim, axis, table)
            x = xp.sum(xp.where(real, cells, 0), dim + 1)
        else:
            (x,) = fold(xp, (x,), dim, axis, table, merge)
    return x


def _spread(xp: Arrays, y: Array, windows: Windows, tables: list[Table]) -> Array:
    """A sum over the transposed tables, which have to be on the host."""
    axes, flipped = zip(*map(transposed, windows.axes, tables))
    filled = [table._replace(count=np.maximum(table.count, 1)) for table in flipped]
    x = _total(xp, divided(xp, windows, y, tables), windows._replace(axes=axes), filled)
    for dim, table in enumerate(flipped, windows.first):
        if not table.count.all():
            x = xp.where(along(xp, table.count > 0, dim, len(x.shape)), x, 0)
    return x


def _corners(
    xp: Arrays,
    windows: Windows,
    tables: list[Table],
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


def _recode(xp: Arrays, labels: Array, old: Windows, new: Windows) -> Array:
    """Rewrites coordinates that are packed with one set of radices in another."""
    dtype, terms = xp.dtype(labels), []
    for before, after in zip(old.radices, new.radices):
        radix = xp.asarray(before, dtype)
        terms.append(labels // radix * xp.asarray(after, dtype))
        labels = labels % radix
    return sum(terms[1:], terms[0])


def _positions(xp: Arrays, winners: Array, windows: Windows, tables: list[Table]) -> Array:
    """Winners as flat positions."""
    if not windows.local:
        return winners
    flat = windows._replace(indexed=True)
    corners = _corners(xp, windows, tables, flat.radices, len(winners.shape), flat.winner_dtype)
    return corners + _recode(xp, xp.cast(winners, flat.winner_dtype), windows, flat)


def _lines(xp: Arrays, windows: Windows, x: Array) -> Array:
    """`x` as (before, pooled, after)."""
    shape = xp.shape(x)
    parts = shape[: windows.first], shape[windows.first : windows.stop], shape[windows.stop :]
    return xp.reshape(x, [math.prod(part) for part in parts])


def _inside(xp: Arrays, windows: Windows, positions: Array) -> tuple[Array, Array]:
    """Which positions are in range, and all of them with the others moved there."""
    positions = _lines(xp, windows, positions)
    last = xp.asarray(math.prod(windows.sizes) - 1, xp.dtype(positions))
    inside = (positions >= 0) & (positions <= last)
    return inside, xp.where(inside, positions, 0)


def _pick(xp: Arrays, x: Array, windows: Windows, positions: Array) -> Array:
    inside, cells = _inside(xp, windows, positions)
    y = xp.gather(_lines(xp, windows, x), cells)
    y = xp.where(inside, y, xp.asarray(0, xp.dtype(y)))
    return xp.reshape(y, windows.shape(xp.shape(x), windows.lengths))


def place(xp: Arrays, y: Array, windows: Windows, positions: Array) -> Array:
    """Adds each value to the cell at its flat position, if there is one."""
    inside, cells = _inside(xp, windows, positions)
    values = xp.where(inside, _lines(xp, windows, y), 0)
    x = xp.scatter(values, cells, math.prod(windows.sizes))
    return xp.reshape(x, windows.shape(xp.shape(y), windows.sizes))
