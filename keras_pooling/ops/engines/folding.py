"""Reduces the windows of one axis by gathers from its table, in a graph of bounded size."""

from collections.abc import Callable
from typing import TypeAlias

from keras_pooling.ops.core.arrays import Array, Arrays, Size
from keras_pooling.ops.core.host import HOST
from keras_pooling.ops.core.windows import Axis, Table
from keras_pooling.ops.engines.slicing import UNROLLED, State
from keras_pooling.ops.geometry.covers import Covers
from keras_pooling.ops.geometry.sliding import Sliding
from keras_pooling.ops.geometry.tables import along, namespace

Merge: TypeAlias = Callable[[State, State, Array | None], State]
"""`merge(earlier, later, real)` joins two runs of cells; `later` counts only where `real`."""

_MOST_COPIES = 4
"""Windows that hold each cell more often than this are not laid out side by side."""


def unfolds(axis: Axis) -> bool:
    """Whether to lay wide windows out side by side, which is cheap unless they overlap much."""
    if axis.span is None:
        return True
    if axis.span <= UNROLLED:
        return False
    if axis.static:
        return axis.length * axis.span <= _MOST_COPIES * axis.size
    if isinstance(axis.rule, Sliding):
        return axis.rule.size <= _MOST_COPIES * axis.rule.stride
    return not isinstance(axis.rule, Covers)


def unfold(xp: Arrays, x: Array, dim: int, axis: Axis, table: Table) -> tuple[Array, Array]:
    """Splits `dim` into windows and their cells. Also returns which cells are real.

    A short window repeats its last cell.
    """
    ip = namespace(xp, table.start)
    span: Size = axis.span
    loose = type(span) is int and span > UNROLLED and not axis.static  # it may far exceed the axis
    if span is None and not xp.open_sizes:  # such windows are spread evenly over the axis
        span = axis.size // axis.length + 2
    elif span is None or (loose and xp.open_sizes):
        longest = ip.max(ip.reshape(table.count, (-1,)), 0)  # of nothing, for an empty batch
        span = ip.cast(ip.maximum(longest, 1), ip.index)
    elif loose and isinstance(axis.rule, Covers):
        span = xp.smaller(span, axis.size)
    start, count = (ip.cast(row, ip.index)[..., None] for row in (table.start, table.count))
    taps = ip.arange(span)
    *samples, length = ip.shape(table.start)
    cells = ip.reshape(
        start + ip.minimum(count - 1, taps) * axis.dilation, (*samples, length * span)
    )
    shape = xp.shape(x)
    taken = xp.take(x, cells, dim)
    after = len(shape) - dim - 1
    real = ip.reshape(
        taps < count, (*samples, *[1] * (dim - len(samples)), length, span, *[1] * after)
    )
    return xp.reshape(taken, (*shape[:dim], length, span, *shape[dim + 1 :])), xp.asarray(real)


def fold(xp: Arrays, state: State, dim: int, axis: Axis, table: Table, merge: Merge) -> State:
    """Merges each window's cells in order. Every window needs at least one.

    Up to `UNROLLED` cells, a short window repeats its last.
    """
    assert axis.span is not None
    ip, ndim = namespace(xp, table.start), len(state[0].shape)
    start, count = (ip.cast(row, ip.index) for row in (table.start, table.count))

    def take(runs: State, cells: Array) -> State:
        return tuple(xp.take(part, cells, dim) for part in runs)

    def join(total: State, runs: State, tap: Array, real: Array) -> State:
        if ip is HOST and not real.any():
            return total
        later = take(runs, start + ip.minimum(count - 1, tap) * axis.dilation)
        return merge(
            total, later, None if ip is HOST and real.all() else along(xp, real, dim, ndim)
        )

    total = take(state, start)
    if axis.span <= UNROLLED:
        for tap in range(1, axis.span):
            total = join(total, state, tap, count > tap)
        return total
    # Runs of 1, 2, 4... cells make up the rest of a window by the binary digits of its count. They
    # never overlap, so a sum subtracts nothing and an infinity stays in its own windows.
    sp = HOST if axis.static else xp
    runs, width = state, 1
    while True:
        total = join(total, runs, (count - 1) % width + 1, (count - 1) // width % 2 == 1)
        if 2 * width >= axis.span:
            return total
        ahead = sp.minimum(sp.arange(axis.size) + width * axis.dilation, axis.size - 1)
        runs, width = merge(runs, take(runs, ahead), None), 2 * width
