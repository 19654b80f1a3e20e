"""Makes, shapes and transposes the tables of windows."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_pooling.ops.core import caching
from keras_pooling.ops.core.arrays import Array, Arrays, Size
from keras_pooling.ops.core.host import HOST
from keras_pooling.ops.core.windows import Axis, Table, Windows
from keras_pooling.ops.geometry import sampler


def tables_of(xp: Arrays, windows: Windows, runtime_tables: Sequence[Array]) -> list[Table]:
    """Each axis's table: in NumPy where it is known, and in `xp` otherwise."""
    if windows.draw:
        return _drawn(xp, windows, runtime_tables[0])
    if runtime_tables:
        return [Table(t[..., 0, :], t[..., 1, :], t[..., 1, :]) for t in runtime_tables]
    return [
        host_table(axis) if axis.static else axis.rule.table(xp, axis.input_size, axis.output_size)
        for axis in windows.axes
        if axis.rule is not None
    ]


def drawn_ahead(
    xp: Arrays, windows: Windows, runtime_tables: Sequence[Array]
) -> tuple[Windows, Sequence[Array]]:
    """Replaces a seed by the tables drawn from it, so that stock ops' gradients need not redraw."""
    if not windows.draw:
        return windows, runtime_tables
    tables = tables_of(xp, windows, runtime_tables)
    drawn = [namespace(xp, start).stack([start, count], -2) for start, count, _ in tables]
    return windows._replace(draw=None), drawn


def edges_of(
    xp: Arrays, seeds: Array, sizes: tuple[Size, ...], output_sizes: tuple[Size, ...], pseudo: bool
) -> tuple[Array, ...]:
    """Each axis's drawn edges: NumPy arrays if nothing that they depend on is traced."""
    known = isinstance(seeds, np.ndarray) and all(type(n) is int for n in (*sizes, *output_sizes))
    parts, ip = range(seeds.shape[-1]), namespace(xp, seeds)
    seeds = ip.cast(seeds, ip.small_index_dtype())
    seed = tuple(seeds[i] if len(seeds.shape) == 1 else seeds[:, i : i + 1] for i in parts)
    return sampler.draw(HOST if known else xp, seed, sizes, output_sizes, pseudo)


def between(xp: Arrays, edges: Array, size: Size, shared: int) -> Table:
    """The table of the windows between edges. Each also holds `shared` cells of the next."""
    ip = namespace(xp, edges)
    edges = ip.asarray(edges, ip.small_index_dtype())
    start, last = edges[..., :-1], ip.asarray(size - 1, ip.small_index_dtype())
    count = ip.minimum(edges[..., 1:] + (shared - 1), last) - start + 1
    return Table(start, count, count)


def room_and_steps(xp: Arrays, size: Size, output_size: Size, width: Any) -> tuple[Size, Size]:
    """Returns `(room, steps)` for windows of one width.

    The windows start at the edges that cut `room` cells into `steps` regions.
    """
    return size - width, xp.non_negative(output_size - 2) + 1


def starting_at(xp: Arrays, edges: Array, output_size: Size, width: Any) -> Table:
    """The table of windows of one width. A single window starts at the second of its two edges."""
    ip = namespace(xp, edges)
    edges = ip.asarray(edges, ip.small_index_dtype())
    start = ip.slice(edges, len(edges.shape) - 1, xp.non_negative(2 - output_size), output_size)
    # Every count is `width`. LiteRT's converter would lose the size of a plain `start * 0 + width`.
    count = ip.minimum(start + width, width)
    return Table(start, count, count)


def _drawn(xp: Arrays, windows: Windows, seeds: Array) -> list[Table]:
    assert windows.draw
    cuts = [
        room_and_steps(xp, n, m, axis.window_size) if axis.one_width else (n, m)
        for axis, n, m in zip(windows.axes, windows.input_sizes, windows.output_sizes)
    ]
    sizes, regions = zip(*cuts)
    edges = edges_of(xp, seeds, sizes, regions, windows.draw.pseudo_random)
    return [
        starting_at(xp, row, axis.output_size, axis.window_size)
        if axis.one_width
        else between(xp, row, axis.input_size, windows.draw.overlapping)
        for row, axis in zip(edges, windows.axes)
    ]


def divided(xp: Arrays, windows: Windows, x: Array, tables: Sequence[Table]) -> Array:
    """Divides `x`, which has a value per window, by each window's divisor."""
    return x if windows.divisor == 1 else xp.divide(x, divisors(xp, windows, x, tables))


def divisors(xp: Arrays, windows: Windows, like: Array, tables: Sequence[Table]) -> Array:
    """Each window's divisor, in the type of `like` and shaped to broadcast to it."""
    dtype, ndim = xp.dtype(like), len(like.shape)
    if windows.divisor is not None:
        return xp.asarray(windows.divisor, dtype)
    factors = [
        along(xp, table.divisor, dim, ndim, dtype)
        for dim, table in enumerate(tables, windows.first)
    ]
    return math.prod(factors[1:], start=factors[0])


def along(xp: Arrays, row: Array, dim: int, ndim: int, dtype: str | None = None) -> Array:
    """A table's row, shaped to broadcast along `dim` of an array with `ndim` axes."""
    ip = namespace(xp, row)
    *samples, output_size = ip.shape(row)
    shape = [*samples, *[1] * (dim - len(samples)), output_size, *[1] * (ndim - dim - 1)]
    return xp.asarray(ip.reshape(row, shape), dtype)


def namespace(xp: Arrays, row: Array) -> Arrays:
    """Returns NumPy's namespace for a NumPy table, to keep it out of the graph, and else `xp`."""
    return HOST if isinstance(row, np.ndarray) else xp


def runtime_table(xp: Arrays, start: Array, count: Array) -> Array:
    return xp.cast(xp.stack([start, count], -2), "int32")


@caching.cached(lambda table: sum(row.nbytes for row in table))
def host_table(axis: Axis) -> Table:
    assert axis.rule is not None
    return Table(
        *(row.astype(np.int32) for row in axis.rule.table(HOST, axis.input_size, axis.output_size))
    )


def transposed_on_host(axis: Axis, table: Table) -> tuple[Axis, Table]:
    """Returns a table of the windows that hold each cell. In this table a count may be 0.

    The table has to be on the host, and shared by the samples.
    """

    # The key orders cells by position modulo the dilation, and then by position. Sorting the
    # windows by the key of their first cell also sorts their last cells, as `searchsorted` needs.
    def key(cell: np.ndarray) -> np.ndarray:
        if axis.dilation == 1:
            return cell
        return cell % axis.dilation * np.int64(axis.input_size) + cell

    first, cells = key(table.start), key(np.arange(axis.input_size))
    order = np.argsort(first, kind="stable")
    last = first + (table.count - 1) * axis.dilation
    low = np.searchsorted(last[order], cells, "left")
    count = (np.searchsorted(first[order], cells, "right") - low).astype(np.int32)
    start = order[np.minimum(low, axis.output_size - 1)].astype(np.int32)
    transposed_axis = Axis(
        None, axis.output_size, axis.input_size, int(count.max()), axis.period, axis.dilation
    )
    return transposed_axis, Table(start, count, count)
