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
"""`merge(earlier, later, real)` joins the results of two runs of cells. It ignores `later` where
the mask `real` is false."""

_MOST_COPIES = 4
"""Windows are not laid out side by side if that copies the average cell more often than this."""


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
    """Returns `side_by_side`, and a mask that is false where a short window repeats a cell."""
    cells, ip = side_by_side(xp, x, dim, axis, table), namespace(xp, table.start)
    (*samples, length), window_size = ip.shape(table.start), xp.shape(cells)[dim + 1]
    real = ip.arange(window_size) < ip.cast(table.count, ip.index)[..., None]
    before, after = [1] * (dim - len(samples)), [1] * (len(x.shape) - dim - 1)
    return cells, xp.asarray(ip.reshape(real, (*samples, *before, length, window_size, *after)))


def side_by_side(xp: Arrays, x: Array, dim: int, axis: Axis, table: Table) -> Array:
    """Splits `dim` into windows and their cells. A short window repeats its last cell."""
    ip = namespace(xp, table.start)
    window_size: Size = axis.window_size
    # At a dynamic size, `window_size` is only an upper bound, and may far exceed the axis's size.
    is_loose = type(window_size) is int and window_size > UNROLLED and not axis.static
    if window_size is None and not xp.context.dynamic_sizes:
        # Windows with no known bound are spread evenly over the axis, which bounds their size.
        window_size = axis.input_size // axis.output_size + 2
    elif window_size is None or (is_loose and xp.context.dynamic_sizes):
        longest = ip.max(ip.reshape(table.count, (-1,)), 0)  # an empty batch has no count
        window_size = ip.cast(ip.maximum(longest, 1), ip.index)
    elif is_loose and isinstance(axis.rule, TransposedSliding):
        window_size = window_size - xp.non_negative(window_size - axis.input_size)
    start, count = (ip.cast(row, ip.index)[..., None] for row in (table.start, table.count))
    taps = ip.arange(window_size)
    *samples, length = ip.shape(table.start)
    cells = ip.reshape(
        start + ip.minimum(count - 1, taps) * axis.dilation, (*samples, length * window_size)
    )
    return xp.take_groups(x, cells, dim, (length, window_size))


def reduce(xp: Arrays, state: State, dim: int, axis: Axis, table: Table, merge: Merge) -> State:
    """Merges each window's cells in order. Every window needs at least one.

    Windows of up to `UNROLLED` cells are read cell by cell, and a short one repeats its last cell.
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
    # The cells after a window's first are split into runs of 1, 2, 4... cells, one for each set bit
    # of `count - 1`. The runs never overlap, so a sum needs no subtraction, and an infinity affects
    # only the windows that hold it.
    sp = HOST if axis.static else xp
    runs, width = state, 1
    while True:
        total = join(total, runs, (count - 1) % width + 1, (count - 1) // width % 2 == 1)
        if 2 * width >= axis.window_size:
            return total
        ahead = sp.minimum(sp.arange(axis.input_size) + width * axis.dilation, axis.input_size - 1)
        runs, width = merge(runs, take(runs, ahead), None), 2 * width
