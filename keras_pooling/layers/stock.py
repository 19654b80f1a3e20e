"""The pieces from which a layer builds its twin: the same pooling in stock Keras layers and ops.

A twin is for finite inputs of a known size. Windows that are not regular are gathered onto a grid
where they are, one axis at a time.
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
from keras_pooling.ops.geometry import adaptive, grids, stock_windows
from keras_pooling.ops.geometry.tables import along, tables_of

NEEDS_AN_INPUT = "Give the model an `Input` with fixed sizes"


class KnownWindows(NamedTuple):
    """Windows whose sizes and regions are all known, with their tables."""

    windows: Windows
    tables: Sequence[Table]

    @classmethod
    def of(cls, windows: Windows, runtime_tables: Sequence[Array] = ()) -> "KnownWindows":
        """Makes the tables of windows whose sizes are known."""
        windows, runtime_tables = grids.regularised(windows, runtime_tables)
        return cls(windows, tables_of(HOST, windows, runtime_tables))

    @classmethod
    def adaptive(cls, first: int, input_sizes: Any, output_sizes: Any) -> "KnownWindows":
        axes = (adaptive.axis(HOST, n, m) for n, m in zip(input_sizes, output_sizes))
        return cls.of(Windows(first, tuple(axes)))

    def last_first(self) -> list[tuple[int, Any, Table]]:
        """Each pooled axis of the input, from the last on, with its windows and their table."""
        dims = range(self.windows.first, self.windows.stop)
        return list(zip(dims, self.windows.axes, self.tables))[::-1]

    def layer(self, kind: str, dtype: Any, *options: Any) -> keras.Layer:
        """Keras's "Max" or "Average" layer for this rank and layout."""
        layout = "channels_last" if self.windows.first == 1 else "channels_first"
        stock = getattr(keras.layers, f"{kind}Pooling{self.windows.rank}D")
        return stock(*options, data_format=layout, dtype=dtype)

    def as_one_layer(self, kind: str, dtype: Any) -> keras.Layer | None:
        """The Keras layer that has exactly these windows, if there is one."""
        padding = stock_windows.named_padding(self.windows)
        if padding is None or self.windows.divisor or stock_windows.counts_padding(self.windows):
            return None
        rules: list[Any] = [axis.rule for axis in self.windows.axes]
        sizes, strides = [rule.window_size for rule in rules], [rule.stride for rule in rules]
        return self.layer(kind, dtype, sizes, strides, padding)


class Call(NamedTuple):
    """One call of a layer in a model's graph. Its twin may depend on all of this."""

    inputs: Sequence[keras.KerasTensor]
    """Empty if the model has no `Input`."""
    seed: tuple[int, int] | None = None
    """The seed and the draw of fractional regions, or None for even ones."""
    mask_rank: int = 0
    """The number of axes of the mask that the layer is given, or 0 if it is given none."""
    origin: KnownWindows | None = None
    """The windows whose indices are among the inputs, if they come straight from a pooling."""


class NoTwin(Exception):
    """Says that a call has no equal in stock Keras. Its arguments are the reason and the remedy."""


def pooled(x: Any, known: KnownWindows, kind: str) -> Any:
    """The "Max" or "Average" of each window."""
    dtype = x.dtype
    if layer := known.as_one_layer(kind, dtype):
        return layer(x)
    for dim, axis, table in known.last_first():
        real = scale = np.ones(1)
        if kind == "Max":
            grid = grids.for_maxima(axis, table)
        else:
            cells, real = grids.side_by_side(axis, table)
            grid, divisor = grids.Grid(cells.ravel(), *[cells.shape[1]] * 2), table.divisor
            if known.windows.divisor:
                divisor = np.array(known.windows.divisor if dim == known.windows.first else 1)
            scale = grid.window_size / divisor
        if not np.array_equal(grid.cells, np.arange(axis.input_size)):
            x = ops.take(x, grid.cells, axis=dim)
        sizes, strides = [1] * known.windows.rank, [1] * known.windows.rank
        sizes[dim - known.windows.first] = grid.window_size
        strides[dim - known.windows.first] = grid.stride
        # In int8 a pooling op's input may get its output's range, which scaled cells would exceed.
        x = scaled(known.layer(kind, dtype, sizes, strides)(scaled(x, real, dim)), scale, dim)
    return x


def scaled(x: Any, factors: np.ndarray, dim: int) -> Any:
    """`x` times a factor for each cell along `dim`."""
    if np.all(factors == 1):
        return x
    dtype = "float64" if x.dtype == "float64" else "float32"
    return x * along(HOST, factors.ravel(), dim, x.ndim, dtype)


def masked_mean(x: Any, data_format: str, keepdims: bool, dtype: str) -> Any:
    """The mean of the kept steps. Of Keras's pooling layers, only this one applies a mask."""
    # The layer casts, because `keras.ops.cast` would lose the mask.
    y = keras.layers.GlobalAveragePooling1D(data_format, keepdims, dtype=dtype)(x)
    return ops.where(ops.equal(y, y), y, 0)  # a wholly masked sample gives NaN there


def beside(cells: np.ndarray, dim: int, ndim: int) -> np.ndarray:
    """Shapes a (windows, cells) table to broadcast with an array whose `dim` was split so."""
    return cells.reshape(*cells.shape, *[1] * (ndim - dim - 1))


def with_indices(x: Any, known: KnownWindows) -> tuple[Any, Any]:
    """The maxima, and the least position of a cell that equals each."""
    indices, ndim = None, x.ndim
    index_strides = known.windows._replace(indexed=True).index_strides
    for dim, axis, table in known.last_first():
        cells, _ = grids.side_by_side(axis, table)
        positions = beside(cells * index_strides[dim - known.windows.first], dim, ndim)
        if indices is not None:
            positions = ops.take(indices, cells, axis=dim) + positions
        values = ops.take(x, cells, axis=dim)
        x = ops.max(values, axis=dim + 1)
        wins = ops.equal(values, ops.expand_dims(x, dim + 1))
        past_the_end = np.array(math.prod(known.windows.input_sizes), np.int32)
        indices = ops.cast(ops.min(ops.where(wins, positions, past_the_end), dim + 1), "int32")
    return x, indices


def flattened(x: Any, first: int) -> Any:
    """Reshapes `x` to (batch, cells, channels)."""
    if first == 2:
        x = ops.transpose(x, (0, *range(2, x.ndim), 1))
    return ops.reshape(x, (-1, math.prod(x.shape[1:-1]), x.shape[-1]))
