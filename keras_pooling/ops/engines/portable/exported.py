"""Maxima and averages in a file for another runtime, which owes Python only finite input.

Regular windows are the runtime's own op. Others are gathered side by side, one axis at a time.
Nothing here holds NaN, an infinity or a branch, so a quantiser can take it all.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from keras_pooling.ops.core import dtypes
from keras_pooling.ops.core.arrays import Array, Arrays
from keras_pooling.ops.core.host import HOST
from keras_pooling.ops.core.primitives import Primitive
from keras_pooling.ops.core.windows import Axis, Table, Windows
from keras_pooling.ops.engines.portable import gathers
from keras_pooling.ops.geometry import grids, sliding, stock_windows
from keras_pooling.ops.geometry.sliding import Sliding
from keras_pooling.ops.geometry.tables import divided, tables_of

_MOST_COPIES = 16
"""Windows that hold each cell more often than this are left to forms that copy less."""


def run(
    xp: Arrays, primitive: Primitive, windows: Windows, x: Array, runtime_tables: Sequence[Array]
) -> Array | None:
    """The result, or None if this is no export for a runtime, or not one that is written here."""
    selects, given = primitive is Primitive.MAX, xp.dtype(x)
    is_pooling = primitive is Primitive.SUM or (selects and given in dtypes.FLOATS)
    if not (xp.context.runtime and is_pooling):
        return None
    if any(type(size) is int and size == 0 for size in xp.shape(x)):
        return None
    x = xp.cast(x, dtypes.summed(given))
    y = _pooled(xp, selects, -x if windows.smallest else x, windows, runtime_tables)
    return None if y is None else xp.cast(-y if windows.smallest else y, dtypes.averaged(given))


def _pooled(
    xp: Arrays, selects: bool, x: Array, windows: Windows, runtime_tables: Sequence[Array]
) -> Array | None:
    if stock_windows.is_global(windows) and windows.divisor is None:
        dims: Any = tuple(range(windows.first, windows.stop))
        y = xp.max(x, dims) if selects else xp.mean(x, dims)
        return y[(slice(None),) * windows.first + (None,) * windows.rank]
    windows, runtime_tables = grids.regularised(windows, runtime_tables)
    if (y := _by_op(xp, selects, x, windows)) is not None:
        return y
    if any(map(_overlaps_much, windows.axes)) or not (windows.static or xp.dynamic_sizes):
        return None
    tables = tables_of(xp, windows, runtime_tables)
    for a in reversed(range(windows.rank)):
        dim, axis, table = windows.first + a, windows.axes[a], tables[a]
        if not selects:
            cells, real = gathers.unfold(xp, x, dim, axis, table)
            x = xp.sum(cells * xp.cast(real, xp.dtype(x)), dim + 1)
        elif (y := _on_grid(xp, x, windows, a, table)) is not None:
            x = y
        else:
            x = xp.max(gathers.side_by_side(xp, x, dim, axis, table), dim + 1)
    return x if selects else divided(xp, windows, x, tables)


def _overlaps_much(axis: Axis) -> bool:
    if axis.static:
        return (axis.window_size or 1) * axis.output_size > _MOST_COPIES * axis.input_size
    return (
        isinstance(axis.rule, Sliding) and axis.rule.window_size > _MOST_COPIES * axis.rule.stride
    )


def _by_op(xp: Arrays, selects: bool, x: Array, windows: Windows) -> Array | None:
    """A maximum whose padding the op lacks gets copies of its end cells, which do no harm."""
    if len(x.shape) != windows.rank + 2 or not stock_windows.ordinary(windows):
        return None
    y = xp.own_pooling(selects, x, windows)
    rules = windows.rules
    if y is not None or not selects or any(rule.pads is None for rule in rules):
        return y
    axes = []
    for dim, (rule, axis) in enumerate(zip(rules, windows.axes), windows.first):
        x, size = (
            _with_ends_repeated(xp, x, dim, rule),
            axis.input_size + sum(rule.padding_at_any_size),
        )
        axes.append(axis._replace(rule=Sliding(rule.window_size, rule.stride), input_size=size))
    return xp.own_pooling(selects, x, windows._replace(axes=tuple(axes)))


def by_planes(xp: Arrays, pool: Callable[..., Array], x: Array, windows: Windows) -> Array:
    """Regular 3-D windows by `pool(x, sizes, strides)` in 2-D: the planes, and then the depth.

    LiteRT has no 3-D pooling.
    """
    rules = windows.rules
    sizes, strides = [r.window_size for r in rules], [r.stride for r in rules]
    shape, (_, height, width) = xp.shape(x), windows.output_sizes
    depth, *plane = shape[windows.first : windows.stop]
    batch, channels = math.prod(shape[: windows.first]), math.prod(shape[windows.stop :])
    y = pool(xp.reshape(x, (batch * depth, *plane, channels)), sizes[1:], strides[1:])
    y = xp.reshape(y, (batch, depth, height * width, channels))
    y = pool(y, [sizes[0], 1], [strides[0], 1])
    return xp.reshape(y, windows.shape(shape, windows.output_sizes))


def _with_ends_repeated(xp: Arrays, x: Array, dim: int, rule: Sliding) -> Array:
    """Fills a rule's padding with copies of the end cells."""
    before, after = rule.padding_at_any_size
    head, tail = (x[(slice(None),) * dim + (end,)] for end in (slice(1), slice(-1, None)))
    return xp.concatenate([head] * before + [x] + [tail] * after, dim) if before or after else x


def _on_grid(xp: Arrays, x: Array, windows: Windows, a: int, table: Table) -> Array | None:
    """Gathers the known windows of one axis into regular ones, and pools those."""
    if not (
        windows.axes[a].static and isinstance(table.start, np.ndarray) and table.start.ndim == 1
    ):
        return None
    dim, grid = windows.first + a, grids.for_maxima(windows.axes[a], table)
    if not np.array_equal(grid.cells, np.arange(windows.axes[a].input_size)):
        x = xp.take(x, grid.cells, dim)
    rules = [Sliding(1, 1)] * windows.rank
    rules[a] = Sliding(grid.window_size, grid.stride)
    sizes = xp.shape(x)[windows.first : windows.stop]
    axes = sliding.axes(HOST if windows.static else xp, tuple(rules), sizes)
    return _by_op(xp, True, x, Windows(windows.first, axes))
