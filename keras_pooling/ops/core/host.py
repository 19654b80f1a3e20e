"""The namespace for NumPy and CuPy. The frameworks' namespaces override what differs."""

import random
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from keras_pooling.ops.core import dtypes
from keras_pooling.ops.core.arrays import Array, Arrays, Size
from keras_pooling.ops.core.context import Context, Mode


class NumPyLike(Arrays):
    """`Arrays` over a module with NumPy's interface."""

    index = "int64"
    hash_dtype = "int64"

    def __init__(self, module: Any, context: Context) -> None:
        self.module, self.context = module, context

    def shape(self, x: Array) -> tuple[Size, ...]:
        return tuple(x.shape)

    def dtype(self, x: Array) -> str:
        return dtypes.name_of(x.dtype)

    def tracing(self) -> bool:
        return self.context.mode is not Mode.EAGER

    def random_seed(self) -> Array:
        return np.array([random.getrandbits(31), 0])

    def key_words(self, x: Array) -> Array:
        return x

    def needs_gradient(self, x: Array) -> bool:
        return False

    def small_index_dtype(self) -> str:
        return "int32"

    def host(self, x: Array, wait: bool = False) -> np.ndarray | None:
        if self.module is np:
            return x
        return x.get() if wait else None

    def require(self, holds: Any, size: Size, error: Callable[[], Exception]) -> Size:
        if not holds:
            raise error()
        return size

    def require_size(self, size: Size, error: Callable[[], Exception]) -> Size:
        return self.require(size >= 1, size, error)

    def at_most(self, a: Size, b: Size) -> Any:
        return a <= b

    def non_negative(self, size: Size) -> Size:
        return max(size, 0) if type(size) is int else self.maximum(self.asarray(size), 0)

    def fixed(self, size: Size) -> Size:
        return size

    def dynamic_size(self, value: Any) -> Size | None:
        return None

    def asarray(self, x: Any, dtype: str | None = None) -> Array:
        return self.module.asarray(x, dtype and dtypes.numpy_dtype(dtype))

    def cast(self, x: Array, dtype: str) -> Array:
        return self.asarray(x, dtype)

    def ordered(self, x: Array) -> Array:
        return self.cast(x, dtypes.widened(self.dtype(x)))

    def from_ordered(self, x: Array, dtype: str) -> Array:
        return self.cast(x, dtype)

    def arange(self, stop: Size) -> Array:
        return self.module.arange(stop, dtype=self.index)

    def stop_gradient(self, x: Array) -> Array:
        return x

    def reshape(self, x: Array, shape: Sequence[Size]) -> Array:
        return self.module.reshape(x, tuple(shape))

    def transpose(self, x: Array, order: Sequence[int]) -> Array:
        return self.module.transpose(x, tuple(order))

    def broadcast(self, x: Array, shape: Sequence[Size]) -> Array:
        return self.module.broadcast_to(x, tuple(shape))

    def stack(self, parts: Sequence[Array], axis: int) -> Array:
        return self.module.stack(parts, axis)

    def where(self, condition: Array, x: Any, y: Any) -> Array:
        return self.module.where(condition, x, y)

    def both(self, x: Array, y: Array) -> Array:
        return self.module.logical_and(x, y)

    def either(self, x: Array, y: Array) -> Array:
        return self.module.logical_or(x, y)

    def minimum(self, x: Array, y: Any) -> Array:
        return self.module.minimum(x, y)

    def maximum(self, x: Array, y: Any) -> Array:
        return self.module.maximum(x, y)

    def isnan(self, x: Array) -> Array:
        return self.module.isnan(x)

    def log(self, x: Array) -> Array:
        return self.module.log(x)

    def mean(self, x: Array, axes: Sequence[int]) -> Array:
        # NumPy adds pairwise only along the last axis. float64 limits the error along the others.
        return self.cast(x.mean(tuple(axes), dtype="float64"), self.dtype(x))

    def sum(self, x: Array, axis: int) -> Array:
        # As in `mean`, float64 limits the rounding error along axes other than the last.
        if self.dtype(x) == "float32":
            return self.cast(x.sum(axis, dtype="float64"), "float32")
        return x.sum(axis)

    def max(self, x: Array, axis: int) -> Array:
        return self.module.max(x, axis)

    def min(self, x: Array, axis: int) -> Array:
        return self.module.min(x, axis)

    def cumsum(self, x: Array) -> Array:
        # `axis` is a keyword because jax2onnx leaves behind a patched `cumsum` that requires it.
        return self.module.cumsum(x, axis=-1)

    def sort(self, x: Array) -> Array:
        return self.module.sort(x, -1)

    def take(self, x: Array, cells: Array, axis: int) -> Array:
        cells = self.asarray(cells)
        if cells.ndim == 1:
            return self.module.take(x, cells, axis)
        shape = [1] * x.ndim
        shape[0], shape[axis] = cells.shape
        return self.module.take_along_axis(x, cells.reshape(shape), axis)

    def slice(self, x: Array, axis: int, first: Size, count: Size, every: int = 1) -> Array:
        return x[(slice(None),) * axis + (slice(first, first + (count - 1) * every + 1, every),)]

    def pad(self, x: Array, axis: int, before: Size, after: Size, value: Any) -> Array:
        amounts = [(before, after) if a == axis else (0, 0) for a in range(x.ndim)]
        return self.module.pad(x, amounts, constant_values=value)

    def reflected(self, x: Array, first: int, margins: Sequence[int]) -> Array:
        amounts = [0] * first + [*margins] + [0] * (2 - first)
        return self.module.pad(x, [(cells, cells) for cells in amounts], mode="reflect")

    def searchsorted(self, ordered: Array, values: Array) -> Array:
        if ordered.ndim == 2:
            rows = [self.searchsorted(row, values) for row in ordered]
            return self.stack(rows, 0) if rows else self.module.zeros((0, len(values)), "int64")
        return self.module.searchsorted(ordered, values, "right")

    def gather(self, x: Array, cells: Array) -> Array:
        return self.module.take_along_axis(x, cells, 1)

    def scatter(self, x: Array, cells: Array, size: Size) -> Array:
        outer, _, inner = x.shape
        total = self.module.zeros((outer, size, inner), x.dtype)
        self.module.add.at(total, (self.arange(outer)[:, None, None], cells, self.arange(inner)), x)
        return total


HOST: Arrays = NumPyLike(np, Context("NumPy"))
