"""Each of our poolings in stock Keras layers and ops, for finite inputs of a known size.

Windows that are not regular are gathered onto a grid where they are, one axis at a time.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from keras_pooling.ops.core.arrays import Array
from keras_pooling.ops.core.host import HOST
from keras_pooling.ops.core.windows import Table, Windows
from keras_pooling.ops.geometry import blur, grids, stock_windows
from keras_pooling.ops.geometry.tables import along, tables_of, transposed_on_host


class Box(NamedTuple):
    """Known windows, and their tables."""

    windows: Windows
    tables: Sequence[Table]

    @classmethod
    def of(cls, windows: Windows, runtime_tables: Sequence[Array] = ()) -> "Box":
        windows, runtime_tables = grids.regularised(windows, runtime_tables)
        return cls(windows, tables_of(HOST, windows, runtime_tables))

    def last_first(self) -> list[tuple[int, Any, Table]]:
        """Each axis of the input, with its windows and their table."""
        dims = range(self.windows.first, self.windows.stop)
        return list(zip(dims, self.windows.axes, self.tables))[::-1]

    def layer(self, kind: str, dtype: Any, *options: Any, name: str | None = None) -> keras.Layer:
        """Keras's "Max" or "Average" layer for this rank and layout."""
        layout = "channels_last" if self.windows.first == 1 else "channels_first"
        stock = getattr(keras.layers, f"{kind}Pooling{self.windows.rank}D")
        return stock(*options, data_format=layout, dtype=dtype, name=name)

    def as_one_layer(self, kind: str, dtype: Any, name: str | None = None) -> keras.Layer | None:
        padding = stock_windows.named_padding(self.windows)
        if padding is None or self.windows.divisor or stock_windows.counts_padding(self.windows):
            return None
        rules: list[Any] = [axis.rule for axis in self.windows.axes]
        sizes, strides = [rule.window_size for rule in rules], [rule.stride for rule in rules]
        return self.layer(kind, dtype, sizes, strides, padding, name=name)


def pooled(x: Any, box: Box, kind: str, dtype: Any) -> Any:
    """The "Max" or "Average" of each window."""
    if layer := box.as_one_layer(kind, dtype):
        return layer(x)
    for dim, axis, table in box.last_first():
        real = scale = np.ones(1)
        if kind == "Max":
            grid = grids.for_maxima(axis, table)
        else:
            cells, real = grids.side_by_side(axis, table)
            grid, divisor = grids.Grid(cells.ravel(), *[cells.shape[1]] * 2), table.divisor
            if box.windows.divisor:
                divisor = np.array(box.windows.divisor if dim == box.windows.first else 1)
            scale = grid.window_size / divisor
        if not np.array_equal(grid.cells, np.arange(axis.input_size)):
            x = ops.take(x, grid.cells, axis=dim)
        sizes, strides = [1] * box.windows.rank, [1] * box.windows.rank
        sizes[dim - box.windows.first], strides[dim - box.windows.first] = (
            grid.window_size,
            grid.stride,
        )
        # In int8 a pooling op's input may get its output's range, which scaled cells would exceed.
        x = _times(box.layer(kind, dtype, sizes, strides)(_times(x, real, dim)), scale, dim)
    return x


def _times(x: Any, factors: np.ndarray, dim: int) -> Any:
    if np.all(factors == 1):
        return x
    dtype = "float64" if x.dtype == "float64" else "float32"
    return x * along(HOST, factors.ravel(), dim, x.ndim, dtype)


def _beside(cells: np.ndarray, dim: int, ndim: int) -> np.ndarray:
    """A row for each window, shaped to go with an array whose `dim` was taken by such rows."""
    return cells.reshape(*cells.shape, *[1] * (ndim - dim - 1))


def across_channels(x: Any, box: Box, kind: str) -> Any:
    ((dim, axis, table),) = box.last_first()
    groups = ops.take(x, grids.side_by_side(axis, table)[0], axis=dim)
    return (ops.max if kind == "Max" else ops.mean)(groups, axis=dim + 1)


def with_indices(x: Any, box: Box) -> tuple[Any, Any]:
    """The maxima, and the least position of a cell that equals each."""
    indices, ndim = None, x.ndim
    index_strides = box.windows._replace(indexed=True).index_strides
    for dim, axis, table in box.last_first():
        cells, _ = grids.side_by_side(axis, table)
        positions = _beside(cells * index_strides[dim - box.windows.first], dim, ndim)
        if indices is not None:
            positions = ops.take(indices, cells, axis=dim) + positions
        values = ops.take(x, cells, axis=dim)
        x = ops.max(values, axis=dim + 1)
        wins = ops.equal(values, ops.expand_dims(x, dim + 1))
        past_the_end = np.array(math.prod(box.windows.input_sizes), np.int32)
        indices = ops.cast(ops.min(ops.where(wins, positions, past_the_end), dim + 1), "int32")
    return x, indices


def norms(x: Any, box: Box, p: float) -> Any:
    """The norm of a box is that of its rows' norms. Each is scaled, so that no power overflows."""
    x, ndim = ops.abs(x), x.ndim
    for dim, axis, table in box.last_first():
        cells, real = grids.side_by_side(axis, table)
        values = ops.take(x, cells, axis=dim)
        x = ops.max(values, axis=dim + 1)
        if p < math.inf:
            unit = ops.expand_dims(ops.where(x > 0, x, 1), dim + 1)
            powers = ops.power(values / unit, p)
            if not real.all():
                powers = powers * _beside(real, dim, ndim).astype("float32")
            x = x * ops.power(ops.sum(powers, axis=dim + 1), 1 / p)
    return x


def blurred(x: Any, first: int, rules: tuple[blur.Blur, ...]) -> Any:
    for dim, rule in enumerate(rules, first):
        if rule.copied:
            x = ops.take(
                x, np.pad(np.arange(x.shape[dim], dtype=np.int32), rule.copied, "reflect"), dim
            )
    for stage in blur.stages(rules):
        axes = blur.axes(HOST, stage, x.shape[first : first + len(rules)])
        x = pooled(x, Box.of(Windows(first, axes)), "Average", x.dtype)
    return x


def generalized_mean(x: Any, dims: tuple[int, ...], p: float, epsilon: float) -> Any:
    """With the pooled axes kept. It is scaled, so that no power overflows."""
    x = ops.maximum(x, epsilon)
    unit = ops.max(x, dims, keepdims=True)
    return unit * ops.power(ops.mean(ops.power(x / unit, p), dims, keepdims=True), 1 / p)


def flattened(x: Any, first: int) -> Any:
    """As (batch, cells, channels)."""
    if first == 2:
        x = ops.transpose(x, (0, *range(2, x.ndim), 1))
    return ops.reshape(x, (-1, math.prod(x.shape[1:-1]), x.shape[-1]))


def unpooled(values: Any, indices: Any, sizes: Sequence[int], first: int, box: Box | None) -> Any:
    """Each cell looks among the windows of `box` over it. With no box, the batch size is known."""
    batch, cells = values.shape[0], math.prod(sizes)
    values, indices = flattened(values, first), ops.cast(flattened(indices, first), "int32")
    channels = values.shape[-1]
    if box:
        windows, own = _windows_over(box)
        won = ops.equal(ops.take(indices, windows, axis=1), own[..., None])
        x = ops.sum(ops.take(values, windows, axis=1) * ops.cast(won, values.dtype), axis=2)
    else:
        starts = np.arange(batch)[:, None, None] * cells * channels + np.arange(channels)
        inside = ops.logical_and(indices >= 0, indices < cells)
        flat = ops.where(inside, indices, 0) * channels + starts.astype(np.int32)
        kept = ops.reshape(values * ops.cast(inside, values.dtype), (-1,))
        x = ops.segment_sum(kept, ops.reshape(flat, (-1,)), batch * cells * channels)
    x = ops.reshape(x, (batch or -1, *sizes, channels))
    return ops.transpose(x, (0, x.ndim - 1, *range(1, x.ndim - 1))) if first == 2 else x


def _windows_over(box: Box) -> tuple[np.ndarray, np.ndarray]:
    """For each cell, a row of flat window numbers; and its own position, or -1 for a repeat."""
    windows, real = np.zeros((1, 1), np.int32), np.ones((1, 1), bool)
    for axis, table in zip(box.windows.axes, box.tables):
        transposed_axis, cover = transposed_on_host(axis, table)
        rows, held = grids.side_by_side(transposed_axis, cover)
        shape = len(windows) * len(rows), -1
        windows = (windows[:, None, :, None] * axis.output_size + rows.clip(0)[:, None]).reshape(
            shape
        )
        real = (real[:, None, :, None] & held[:, None]).reshape(shape)
    return windows, np.where(real, np.arange(len(real), dtype=np.int32)[:, None], -1)
