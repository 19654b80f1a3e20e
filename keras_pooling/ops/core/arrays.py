"""The array functions that `geometry` and the `portable` engine call.

Each framework has its own implementation of them.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias, TypeVar

import numpy as np

from keras_pooling.ops.core.context import Context

Array: TypeAlias = Any
"""An array or tensor of any framework."""
Size: TypeAlias = Any
"""An int or, for a dynamic size, the framework's symbol or tensor."""


class Shaped(Protocol):
    @property
    def shape(self) -> Any: ...


# An op returns the same array type that it was given. A nested list is not an array, so for a list
# the type is the default, `np.ndarray`. Before Python 3.13, only type checkers support a `TypeVar`
# default.
if TYPE_CHECKING:
    import typing_extensions

    ArrayT = typing_extensions.TypeVar("ArrayT", bound=Shaped, default=np.ndarray)
else:
    ArrayT = TypeVar("ArrayT", bound=Shaped)


class Arrays(Protocol):
    """An array namespace, which the code calls `xp`. Dtypes are given by their NumPy names."""

    module: Any
    """The framework's own module."""
    context: Context
    """Describes the call. No other state affects which `Form` an op uses."""
    index: str
    """The widest integer type."""
    hash_dtype: str
    """The integer type for hashing. Its products are correct in their low 31 bits."""

    def shape(self, x: Array) -> tuple[Size, ...]: ...

    def dtype(self, x: Array) -> str: ...

    def tracing(self) -> bool:
        """Whether this code is being traced. It then runs once, and the trace serves many calls."""

    def random_seed(self) -> Array:
        """A seed and a draw number from the generator that this framework's own random ops use."""

    def key_words(self, x: Array) -> Array:
        """The integers in a random key of this framework; any other array as it is."""

    def needs_gradient(self, x: Array) -> bool:
        """Whether a gradient with respect to `x` may be wanted."""

    def small_index_dtype(self) -> str:
        """The type for a large array of positions that int32 could hold."""

    def host(self, x: Array, wait: bool = False) -> np.ndarray | None:
        """The values of `x` if they are known. Those on a device are fetched only with `wait`."""

    def require(self, holds: Any, size: Size, error: Callable[[], Exception]) -> Size:
        """Checks the condition `holds` as early as the framework can, and returns `size`."""

    def require_size(self, size: Size, error: Callable[[], Exception]) -> Size:
        """Returns `size`, having checked that it is at least 1."""

    def at_most(self, a: Size, b: Size) -> Any:
        """`a <= b`. For symbolic sizes torch decides now, and compiles again if that changes."""

    def non_negative(self, size: Size) -> Size:
        """`max(size, 0)`, as a size."""

    def fixed(self, size: Size) -> Size:
        """Returns a size for fractional windows, as an int if this trace cannot keep it dynamic.

        Under `torch.export`, a symbolic size raises an error instead.
        """

    def dynamic_size(self, value: Any) -> Size | None:
        """Returns `value` if it is a dynamic size, and None if not."""

    def asarray(self, x: Any, dtype: str | None = None) -> Array:
        """Converts a NumPy array, a number or one of this namespace's arrays to this namespace."""

    def asarray_uncached(self, x: Array, dtype: str | None = None) -> Array:
        """As `asarray`, but for the caller's data: the copy on the device is not cached."""
        return self.asarray(x, dtype)

    def cast(self, x: Array, dtype: str) -> Array: ...

    def ordered(self, x: Array) -> Array:
        """`x` in a type that can be compared and gathered, with its order intact."""

    def from_ordered(self, x: Array, dtype: str) -> Array:
        """The inverse of `ordered`."""

    def arange(self, stop: Size) -> Array: ...

    def stop_gradient(self, x: Array) -> Array:
        """`x` with no gradient."""

    def opaque(self, x: Array) -> Array:
        """Returns the integers `x` in a form that a compiler will not fold into one formula."""
        return x

    def reshape(self, x: Array, shape: Sequence[Size]) -> Array: ...

    def expand_dims(self, x: Array, axis: int) -> Array:
        return self.module.expand_dims(x, axis)

    def transpose(self, x: Array, order: Sequence[int]) -> Array: ...

    def broadcast(self, x: Array, shape: Sequence[Size]) -> Array: ...

    def stack(self, parts: Sequence[Array], axis: int) -> Array: ...

    def concatenate(self, parts: Sequence[Array], axis: int) -> Array:
        return self.module.concat(parts, axis=axis)

    def where(self, condition: Array, x: Any, y: Any) -> Array: ...

    def equal(self, x: Any, y: Any) -> Any:
        """Elementwise `x == y`. In a `tf.compat.v1` graph, `==` itself compares identity."""
        return x == y

    def both(self, x: Array, y: Array) -> Array:
        """`x & y` for bools, in a form that Core ML converts."""

    def either(self, x: Array, y: Array) -> Array:
        """`x | y` for bools, in a form that Core ML converts."""

    def minimum(self, x: Array, y: Any) -> Array: ...

    def maximum(self, x: Array, y: Any) -> Array: ...

    def isnan(self, x: Array) -> Array: ...

    def at_least(self, x: Array, floor: float) -> Array:
        """`maximum(x, floor)` that keeps NaN, and gives `x` the whole gradient at a tie."""
        return self.where(x < floor, floor, x)

    def multiply_add(self, x: Array, factor: Array, term: Array) -> Array:
        return x * factor + term

    def divide(self, total: Array, count: Array) -> Array:
        return total / count

    def log(self, x: Array) -> Array: ...

    def mean(self, x: Array, axes: Sequence[int]) -> Array:
        """The mean of floats over adjacent axes.

        It sums in 32 bits or more, and in a way that keeps rounding errors from building up.
        """

    def sum(self, x: Array, axis: int) -> Array: ...

    def max(self, x: Array, axis: int) -> Array: ...

    def min(self, x: Array, axis: int) -> Array: ...

    def cumsum(self, x: Array) -> Array:
        """Cumulative sums along the last axis."""

    def sort(self, x: Array) -> Array:
        """Sorts along the last axis."""

    def kth_smallest(self, x: Array, k: Array) -> Array:
        """Selects the `k`-th smallest along the last axis of `x`, which holds 31-bit integers.

        `k` has shape `(1,)`, and counts from 0.
        """
        return self.take(self.sort(x), k, len(x.shape) - 1)

    def take(self, x: Array, cells: Array, axis: int) -> Array:
        """The slices of `x` at `cells`, which is `(count,)` or, per sample, `(batch, count)`."""

    def take_groups(self, x: Array, cells: Array, axis: int, groups: Sequence[Size]) -> Array:
        """As `take`, and then splits `axis` into two axes, whose sizes are `groups`."""
        shape = self.shape(x)
        return self.reshape(self.take(x, cells, axis), (*shape[:axis], *groups, *shape[axis + 1 :]))

    def slice(self, x: Array, axis: int, first: Size, count: Size, every: int = 1) -> Array: ...

    def pad(self, x: Array, axis: int, before: Size, after: Size, value: Any) -> Array: ...

    def reflected(self, x: Array, first: int, margins: Sequence[int]) -> Array:
        """Pads the spatial axes, from `first` on, by `margins`, as NumPy's "reflect" mode does."""

    def searchsorted(self, ordered: Array, values: Array) -> Array:
        """As NumPy's `searchsorted` with `side="right"`, for each row of `ordered`."""

    def gather(self, x: Array, cells: Array) -> Array:
        """`x[o, cells[o, i, c], c]`."""

    def scatter(self, x: Array, cells: Array, size: Size) -> Array:
        """The transpose of `gather`, for a middle axis of `size`."""

    def onnx_node(self, name: str, inputs: Any, shape: Sequence[Size], **attributes: Any) -> Array:
        """Adds one ONNX node to the export. Its result has the dtype of the first input."""
        raise TypeError(f"No exporter from {self.context.framework} lets us name a node.")

    def quotients(self, count: Size, step: Size, offset: Size, divisor: Size) -> Array:
        """`(i * step + offset) // divisor` for each `i` below `count`, with no overflow."""
        return (self.arange(count) * step + offset) // divisor
