"""A box of windows: one table of starts and counts for each pooled axis."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from keras_pooling.ops.arrays import HOST, Array, Arrays, Size


class Table(NamedTuple):
    """The windows of one axis. Each field is `(windows,)` or, per sample, `(samples, windows)`.

    Window `i` holds the `count[i]` cells `start[i] + t * step`, all inside the input. Among windows
    whose starts are equal modulo `step`, neither the first cell nor the last ever moves back.
    """

    start: Array
    count: Array
    divisor: Array


class Rule(Protocol):
    """A hashable recipe for a table."""

    def table(self, xp: Arrays, size: Size, length: Size) -> Table: ...

    def __hash__(self) -> int: ...


class Axis(NamedTuple):
    rule: Rule | None
    """None where the table is data: a *listing*, the starts stacked on the counts."""
    size: Size
    """Cells in the input."""
    length: Size
    """Windows."""
    span: int | None
    """No window holds more cells than this. None if that depends on an unknown size."""
    step: int = 1
    period: int = 1
    """Windows this far apart have starts that are equal modulo `step`."""

    @property
    def static(self) -> bool:
        return type(self.size) is int and type(self.length) is int

    @property
    def extent(self) -> int | None:
        """The most cells from a window's first to its last."""
        return None if self.span is None else (self.span - 1) * self.step + 1


class Windows(NamedTuple):
    """All that a primitive needs besides arrays. Hashable where the sizes are known."""

    first: int
    """The first pooled axis of the input. The others follow it."""
    axes: tuple[Axis, ...]
    skip_nans: bool = False
    divisor: int | None = None
    """What sums are divided by, if not by the tables' divisors."""
    indexed: bool = False
    """Whether the caller wants winners as flat positions."""

    @property
    def rank(self) -> int:
        return len(self.axes)

    @property
    def stop(self) -> int:
        return self.first + len(self.axes)

    @property
    def sizes(self) -> tuple[Size, ...]:
        return tuple(axis.size for axis in self.axes)

    @property
    def lengths(self) -> tuple[Size, ...]:
        return tuple(axis.length for axis in self.axes)

    @property
    def local(self) -> bool:
        """Whether a winner is one byte, its offset in its window, or else its flat position."""
        return not self.indexed and math.prod(axis.extent or 257 for axis in self.axes) <= 256

    @property
    def winner_dtype(self) -> str:
        if self.local:
            return "uint8"
        cells = math.prod(size for size in self.sizes if type(size) is int)
        return "int32" if cells <= 2**31 else "int64"

    @property
    def radices(self) -> tuple[Size, ...]:
        """A winner is the sum over the axes of its coordinate times this."""
        bases = [axis.extent for axis in self.axes] if self.local else self.sizes
        return tuple(math.prod(bases[a + 1 :]) for a in range(self.rank))

    def shape(self, like: Sequence[Size], pooled: Sequence[Size]) -> tuple[Size, ...]:
        return (*like[: self.first], *pooled, *like[self.stop :])

    def tables(self, xp: Arrays, listings: Sequence[Array]) -> list[Table]:
        """Each axis's table: in NumPy where it is known, and in `xp` otherwise."""
        if listings:
            return [Table(t[..., 0, :], t[..., 1, :], t[..., 1, :]) for t in listings]
        return [
            host_table(axis) if axis.static else axis.rule.table(xp, axis.size, axis.length)
            for axis in self.axes
            if axis.rule is not None
        ]

    def divide(self, xp: Arrays, x: Array, tables: Sequence[Table]) -> Array:
        """`x`, which has a value per window, over each window's divisor."""
        dtype, ndim = xp.dtype(x), len(x.shape)
        if self.divisor is not None:
            return x if self.divisor == 1 else x / xp.asarray(self.divisor, dtype)
        divisors = [
            along(xp, table.divisor, dim, ndim, dtype)
            for dim, table in enumerate(tables, self.first)
        ]
        return x / math.prod(divisors[1:], start=divisors[0])


def along(xp: Arrays, row: Array, dim: int, ndim: int, dtype: str | None = None) -> Array:
    """A table's row, shaped to broadcast along `dim` of an array with `ndim` axes."""
    ip = namespace(xp, row)
    *samples, length = ip.shape(row)
    shape = [*samples, *[1] * (dim - len(samples)), length, *[1] * (ndim - dim - 1)]
    return xp.asarray(ip.reshape(row, shape), dtype)


def namespace(xp: Arrays, row: Array) -> Arrays:
    """Where to do arithmetic on a table: what is known stays on the host, out of the graph."""
    return HOST if isinstance(row, np.ndarray) else xp


def listing(xp: Arrays, start: Array, count: Array) -> Array:
    return xp.cast(xp.stack([start, count], -2), "int32")


@functools.lru_cache(maxsize=128)
def host_table(axis: Axis) -> Table:
    assert axis.rule is not None
    return Table(*(row.astype(np.int32) for row in axis.rule.table(HOST, axis.size, axis.length)))


def transposed(axis: Axis, table: Table) -> tuple[Axis, Table]:
    """For each cell, the windows that hold it: a table again, though a count may be 0."""
    if table.start.ndim == 2:
        samples = [transposed(axis, Table(*rows))[1] for rows in zip(*table)]
        start, count = (np.stack([sample[row] for sample in samples]) for row in (0, 1))
    else:
        # Ordered by residue and then position, the first cells are sorted, and so are the last.
        def key(cell: np.ndarray) -> np.ndarray:
            return cell if axis.step == 1 else cell % axis.step * np.int64(axis.size) + cell

        first, cells = key(table.start), key(np.arange(axis.size))
        order = np.argsort(first, kind="stable")
        last = first + (table.count - 1) * axis.step
        low = np.searchsorted(last[order], cells, "left")
        count = (np.searchsorted(first[order], cells, "right") - low).astype(np.int32)
        start = order[np.minimum(low, axis.length - 1)].astype(np.int32)
    flipped = Axis(None, axis.length, axis.size, int(count.max()), axis.period, axis.step)
    return flipped, Table(start, count, count)
