"""Rewrites known windows as regular ones, the only kind that an export's pooling op accepts."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from keras_pooling.ops.core.arrays import Array
from keras_pooling.ops.core.host import HOST
from keras_pooling.ops.core.windows import Axis, Table, Windows
from keras_pooling.ops.geometry import sliding
from keras_pooling.ops.geometry.sliding import Sliding
from keras_pooling.ops.geometry.tables import host_table, tables_of
from keras_pooling.ops.geometry.unpooling import is_unpooling


def regularised(
    windows: Windows, runtime_tables: Sequence[Array]
) -> tuple[Windows, Sequence[Array]]:
    """Gives the windows regular rules, if they happen to be regular on every axis."""
    if all(isinstance(axis.rule, Sliding) for axis in windows.axes) or is_unpooling(windows):
        return windows, runtime_tables
    are_shared = all(
        isinstance(t, np.ndarray) and t.ndim == windows.runtime_table_rank for t in runtime_tables
    )
    if not (are_shared and windows.static) or (windows.draw and windows.draw.once):
        return windows, runtime_tables
    axes = [*map(_regular, windows.axes, tables_of(HOST, windows, runtime_tables))]
    if None in axes:
        return windows, runtime_tables
    return windows._replace(axes=tuple(filter(None, axes)), draw=None), ()


def _regular(axis: Axis, table: Table) -> Axis | None:
    size = int(table.count[0])
    stride = int(table.start[1]) if axis.output_size > 1 else size
    # With overlapping fractional regions, the last region is one cell short.
    overhang = size - int(table.count[-1])
    if stride < 1 or overhang < 0:
        return None
    found = sliding.static_axis((Sliding(size, stride, pads=(0, overhang)),), 0, axis.input_size)
    return found if np.array_equal(host_table(found), table) else None


class Grid(NamedTuple):
    """Regular, unpadded windows that give an axis's real windows after a gather at `cells`."""

    cells: np.ndarray
    window_size: int
    stride: int


def for_maxima(axis: Axis, table: Table) -> Grid:
    """Builds the grid for a maximum. It pads by repeating a cell, which cannot change a maximum."""
    taps = np.arange(table.count.max(), dtype=np.int32)
    cells = table.start[:, None] + np.minimum(taps, table.count[:, None] - 1) * axis.dilation
    rule, window_size = axis.rule, cells.shape[1]
    if isinstance(rule, Sliding) and rule.dilation == 1:
        before, _ = rule.padding(HOST, axis.input_size, axis.output_size)
        reach = (axis.output_size - 1) * rule.stride + rule.window_size
        if reach <= cells.size:
            padded = np.clip(np.arange(reach, dtype=np.int32) - before, 0, axis.input_size - 1)
            return Grid(padded, rule.window_size, rule.stride)
    return Grid(cells.ravel(), window_size, window_size)
