"""Reduces the windows of one axis by gathers from its table, in a graph of bounded size."""

from collections.abc import Callable
from typing import TypeAlias

from keras_pooling.ops.core.arrays import Array, Arrays, Size
from keras_pooling.ops.core.host import HOST
from keras_pooling.ops.core.windows import Axis, Table
from keras_pooling.ops.engines.portable.slices import UNROLLED, State
from keras_pooling.ops.geometry.sliding import Sliding
from keras_pooling.ops.geometry.tables import along, namespace
from keras_pooling.ops.geometry.transposed import TransposedSliding

Merge: TypeAlias = Callable[[State, State, Array | None], State]
"""`merge(earlier, later, real)` joins two runs of cells; `later` counts only where `real`."""

_MOST_COPIES = 4
"""Windows that hold each cell more often than this are not laid out side by side."""


def unfolds(axis: Axis, narrow: int = UNROLLED) -> bool:
    """Whether to lay wide windows out side by side, which is cheap unless they overlap much."""
    if axis.window_size is None:
        return True
    if axis.window_size <= narrow:
        return False
    if axis.static:
        return axis.output_size * axis.window_size <= _MOST_COPIES * axis.input_size
    if isinstance(axis.rule, Sliding):
        return axis.rule.window_size <= _MOST_COPIES * axis.rule.stride
    return not isinstance(axis.rule, TransposedSliding)


def unfold(xp: Arrays, x: Array, dim: int, axis: Axis, table: Table) -> tuple[Array, Array]:
    """Returns `side_by_side`, and which of its cells are real."""
    cells, ip = side_by_side(xp, x, dim, axis, table), namespace(xp, table.start)
    (*samples, length), window_size = ip.shape(table.start), xp.shape(cells)[dim + 1]
    real = ip.arange(window_size) < ip.cast(table.count, ip.index)[..., None]
    before, after = [1] * (dim - len(samples)), [1] * (len(x.shape) - dim - 1)
    return cells, xp.asarray(ip.reshape(real, (*samples, *before, length, window_size, *after)))


def side_by_side(xp: Arrays, x: Array, dim: int, axis: Axis, table: Table) -> Array:
    """Splits `dim` into windows and their cells. A short window repeats its last cell."""
    ip = namespace(xp, table.start)
    window_size: Size = axis.window_size
    # At a dynamic size, a large bound may far exceed the axis.
    is_loose = type(window_size) is int and window_size > UNROLLED and not axis.static
    if (
        window_size is None and not xp.context.dynamic_sizes
    ):  # such windows are spread evenly over the axis
        window_size = axis.input_size // axis.output_size + 2
    elif window_size is None or (is_loose and xp.context.dynamic_sizes):
        longest = ip.max(ip.reshape(table.count, (-1,)), 0)  # an empty batch has no count
        window_size = ip.cast(ip.maximum(longest, 1), ip.index)
    elif is_loose and isinstance(axis.rule, TransposedSliding):
        window_size = window_size - xp.positive(window_size - axis.input_size)
    start, count = (ip.cast(row, ip.index)[..., None] for row in (table.start, table.count))
    taps = ip.arange(window_size)
    *samples, length = ip.shape(table.start)
    cells = ip.reshape(
        start + ip.minimum(count - 1, taps) * axis.dilation, (*samples, length * window_size)
    )
    return xp.take_groups(x, cells, dim, (length, window_size))


def reduce(xp: Arrays, state: State, dim: int, axis: Axis, table: Table, merge: Merge) -> State:
    """Merges each window's cells in order. Every window needs at least one.

    Up to `UNROLLED` cells, a short window repeats its last.
    """
    assert axis.window_size is not None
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
    if axis.window_size <= UNROLLED:
        for tap in range(1, axis.window_size):
            total = join(total, state, tap, count > tap)
        return total
    # Runs of 1, 2, 4... cells make up the rest of a window by the binary digits of its count. They
    # never overlap, so a sum subtracts nothing and an infinity stays in its own windows.
    sp = HOST if axis.static else xp
    runs, width = state, 1
    while True:
        total = join(total, runs, (count - 1) % width + 1, (count - 1) // width % 2 == 1)
        if 2 * width >= axis.window_size:
            return total
        ahead = sp.minimum(sp.arange(axis.input_size) + width * axis.dilation, axis.input_size - 1)
        runs, width = merge(runs, take(runs, ahead), None), 2 * width
