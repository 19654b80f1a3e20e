"""The namespace for NumPy and CuPy, which also defines the interface for the others."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from keras_pooling.ops import dtypes

if TYPE_CHECKING:
    from keras_pooling.ops.geometry.windows import Windows

Array: TypeAlias = Any
Size: TypeAlias = Any
"""An int or, where a trace leaves it open, the framework's stand-in for one."""


class Arrays:
    """Array functions over a module with NumPy's interface."""

    index = "int64"
    """The widest integer type."""
    word = "int64"
    """A type whose products are right in their low 31 bits."""
    open_sizes = False
    """Whether an array's values can decide the size of another."""

    def __init__(self, module: Any) -> None:
        self.module = module

    def shape(self, x: Array) -> tuple[Size, ...]:
        return tuple(x.shape)

    def dtype(self, x: Array) -> str:
        return dtypes.name_of(x.dtype)

    def tracing(self) -> bool:
        """Whether Python runs once here for what will be many calls."""
        return False

    def host(self, x: Array, wait: bool = False) -> np.ndarray | None:
        """The values of `x` if they are known. Those on a device are fetched only with `wait`."""
        if self.module is np:
            return x
        return x.get() if wait else None

    def require(self, holds: Any, size: Size, error: Callable[[], Exception]) -> Size:
        """Returns `size`, having checked a condition as early as the framework can."""
        if not holds:
            raise error()
        return size

    def require_size(self, size: Size, error: Callable[[], Exception]) -> Size:
        """Returns `size`, having checked that it is at least 1."""
        return self.require(size >= 1, size, error)

    def fixed(self, size: Size) -> Size:
        """`size` as an int, or as a tensor: something that float arithmetic can take."""
        return size

    def open_size(self, value: Any) -> Size | None:
        """`value` as a size, if it is the framework's stand-in for one."""
        return None

    def asarray(self, x: Any, dtype: str | None = None) -> Array:
        """A NumPy array, a number or one of this namespace's arrays, as one of the last."""
        return self.module.asarray(x, dtype and dtypes.numpy_dtype(dtype))

    def cast(self, x: Array, dtype: str) -> Array:
        return self.asarray(x, dtype)

    def ordered(self, x: Array) -> Array:
        """`x` in a type that can be compared and gathered, with its order intact."""
        return self.cast(x, dtypes.widened(self.dtype(x)))

    def restored(self, x: Array, dtype: str) -> Array:
        """The inverse of `ordered`."""
        return self.cast(x, dtype)

    def arange(self, stop: Size) -> Array:
        return self.module.arange(stop, dtype=self.index)

    def constant(self, x: Array) -> Array:
        """`x` with no gradient."""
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

    def minimum(self, x: Array, y: Any) -> Array:
        return self.module.minimum(x, y)

    def maximum(self, x: Array, y: Any) -> Array:
        return self.module.maximum(x, y)

    def isnan(self, x: Array) -> Array:
        return self.module.isnan(x)

    def sum(self, x: Array, axis: int) -> Array:
        if self.dtype(x) == "float32":  # NumPy adds pairwise only along the last axis
            return self.cast(x.sum(axis, dtype="float64"), "float32")
        return x.sum(axis)

    def max(self, x: Array, axis: int) -> Array:
        return self.module.max(x, axis)

    def min(self, x: Array, axis: int) -> Array:
        return self.module.min(x, axis)

    def cumsum(self, x: Array) -> Array:
        return self.module.cumsum(x, -1)

    def sort(self, x: Array) -> Array:
        return self.module.sort(x, -1)

    def take(self, x: Array, cells: Array, axis: int) -> Array:
        """The slices of `x` at `cells`, which is `(count,)` or, per sample, `(batch, count)`."""
        cells = self.asarray(cells)
        if cells.ndim == 1:
            return self.module.take(x, cells, axis)
        shape = [1] * x.ndim
        shape[0], shape[axis] = cells.shape
        return self.module.take_along_axis(x, cells.reshape(shape), axis)

    def gather(self, x: Array, cells: Array) -> Array:
        """`x[o, cells[o, i, c], c]`."""
        return self.module.take_along_axis(x, cells, 1)

    def scatter(self, x: Array, cells: Array, size: Size) -> Array:
        """The transpose of `gather`, for a middle axis of `size`."""
        outer, _, inner = x.shape
        total = self.module.zeros((outer, size, inner), x.dtype)
        self.module.add.at(total, (self.arange(outer)[:, None, None], cells, self.arange(inner)), x)
        return total

    def stock_max(self, x: Array, windows: "Windows") -> Array | None:
        """The result through the framework's own pooling op, if that can give it."""
        return None

    def stock_average(self, x: Array, windows: "Windows") -> Array | None:
        return None


HOST = Arrays(np)
