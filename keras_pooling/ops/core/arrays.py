"""The array functions that geometry and `portable` are written in. Each framework has a set."""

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


# An op returns the kind of array that it was given. A nested list is no such kind, so it gets the
# default. Before Python 3.13 only type checkers know of defaults.
if TYPE_CHECKING:
    import typing_extensions

    from keras_pooling.ops.core.windows import Windows

    ArrayT = typing_extensions.TypeVar("ArrayT", bound=Shaped, default=np.ndarray)
else:
    ArrayT = TypeVar("ArrayT", bound=Shaped)


class Arrays(Protocol):
    """An array namespace, which the code calls `xp`. Types go by their NumPy names."""

    module: Any
    """The framework's own module."""
    context: Context
    """The facts about the call. They alone decide between the forms that an op can take."""
    index: str
    """The widest integer type."""
    word: str
    """A type whose products are right in their low 31 bits."""
    dynamic_sizes: bool
    """Whether an array's values can decide the size of another."""

    @property
    def prefers_own_maxima(self) -> bool:
        """Whether `max` and `maximum` beat selects. Under XLA they do only on an accelerator."""
        return False

    def shape(self, x: Array) -> tuple[Size, ...]: ...

    def dtype(self, x: Array) -> str: ...

    def tracing(self) -> bool:
        """Whether this code is being traced, and so runs once for what will be many calls."""

    def random_seed(self) -> Array:
        """A seed and a draw number from the generator that this framework's own random ops use."""

    def key_words(self, x: Array) -> Array:
        """The integers in a random key of this framework; any other array as it is."""

    def records(self, x: Array) -> bool:
        """Whether a gradient with respect to `x` may be wanted."""

    def small_index_dtype(self) -> str:
        """The type for a large array of positions that int32 could hold."""

    def prefers_slices(self, static: bool = True) -> bool:
        """Whether to read regular windows as slices. `static` says whether the size is known."""

    def host(self, x: Array, wait: bool = False) -> np.ndarray | None:
        """The values of `x` if they are known. Those on a device are fetched only with `wait`."""

    def require(self, holds: Any, size: Size, error: Callable[[], Exception]) -> Size:
        """Returns `size`, having checked a condition as early as the framework can."""

    def require_size(self, size: Size, error: Callable[[], Exception]) -> Size:
        """Returns `size`, having checked that it is at least 1."""

    def check_exportable(self, x: Array, is_fixed: bool) -> None:
        """Refuses to work out positions at unknown sizes, if the exporter cannot."""
        return None

    def at_most(self, a: Size, b: Size) -> Any:
        """`a <= b`. For symbolic sizes torch decides now, and compiles again if that changes."""

    def positive(self, size: Size) -> Size:
        """`max(size, 0)`, as a size."""

    def smaller(self, a: Size, b: Size) -> Size:
        """`min(a, b)`, as a size."""
        return a - self.positive(a - b)

    def fixed(self, size: Size) -> Size:
        """Makes a size an int, or refuses it, if this trace cannot keep fractional windows open."""

    def dynamic_size(self, value: Any) -> Size | None:
        """Returns `value` if it is a dynamic size, and None if not."""

    def asarray(self, x: Any, dtype: str | None = None) -> Array:
        """Converts a NumPy array, a number or one of this namespace's arrays to this namespace."""

    def imported(self, x: Array, dtype: str | None = None) -> Array:
        """As `asarray`, for the caller's data, which is not worth keeping on a device."""
        return self.asarray(x, dtype)

    def cast(self, x: Array, dtype: str) -> Array: ...

    def ordered(self, x: Array) -> Array:
        """`x` in a type that can be compared and gathered, with its order intact."""

    def restored(self, x: Array, dtype: str) -> Array:
        """The inverse of `ordered`."""

    def arange(self, stop: Size) -> Array: ...

    def constant(self, x: Array) -> Array:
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

    def joined(self, pools: Sequence[Callable[[Array], Array]], x: Array) -> Array:
        """Several poolings of `x`, side by side along their second axis."""
        if len(pools) == 1:
            return pools[0](x)
        may_be_quantised = self.context.quantised or self.context.runtime == "Keras"
        if may_be_quantised and self.dtype(x) == "float32":
            # The quantiser would clip `x` to the range of one result. A product keeps them apart.
            scaled = [pool(x * (k / (k + 1))) * (1 + 1 / k) for k, pool in enumerate(pools, 1)]
            return self.concatenate(scaled, 1)
        return self.concatenate([pool(x) for pool in pools], 1)

    def is_finite(self, x: Array) -> Array:
        """For magnitudes. A quantiser cannot take the infinity that they are compared with."""
        return x >= 0 if self.context.runtime else x < np.inf

    def where(self, condition: Array, x: Any, y: Any) -> Array: ...

    def zeroed(self, x: Array, kept: Array) -> Array:
        """The floats `x` with 0 wherever they are not kept, even in the place of NaN."""
        return self.where(kept, x, 0.0)

    def equal(self, x: Any, y: Any) -> Any:
        """`x == y`, which in a `tf.compat.v1` graph would ask whether the two are one object."""
        return x == y

    def both(self, x: Array, y: Array) -> Array:
        """`x & y` for bools, in a form that Core ML converts."""

    def either(self, x: Array, y: Array) -> Array:
        """`x | y` for bools, in a form that Core ML converts."""

    def minimum(self, x: Array, y: Any) -> Array: ...

    def maximum(self, x: Array, y: Any) -> Array: ...

    def isnan(self, x: Array) -> Array: ...

    def at_least(self, x: Array, floor: float) -> Array:
        """`maximum`, which keeps NaN and gives `x` the whole gradient of a tie."""
        return self.where(x < floor, floor, x)

    def multiply_add(self, x: Array, factor: Array, term: Array) -> Array:
        return x * factor + term

    def divide(self, total: Array, count: Array) -> Array:
        return total / count

    def log(self, x: Array) -> Array: ...

    def mean(self, x: Array, axes: Sequence[int]) -> Array:
        """The mean of floats over adjacent axes. It sums in 32 bits or more, and never drifts."""

    def sum(self, x: Array, axis: int) -> Array: ...

    def max(self, x: Array, axis: int) -> Array: ...

    def min(self, x: Array, axis: int) -> Array: ...

    def matmul(self, a: Array, b: Array) -> Array:
        """The product at the full precision of its operands' type."""
        return self.module.matmul(a, b)

    def cumsum(self, x: Array) -> Array:
        """Cumulative sums along the last axis."""

    def sort(self, x: Array) -> Array:
        """Sorts along the last axis."""

    def kth_smallest(self, x: Array, k: Array) -> Array:
        """Along the last axis of 31-bit integers. `k` has shape `(1,)`, and counts from 0."""
        return self.take(self.sort(x), k, len(x.shape) - 1)

    def take(self, x: Array, cells: Array, axis: int) -> Array:
        """The slices of `x` at `cells`, which is `(count,)` or, per sample, `(batch, count)`."""

    def take_groups(self, x: Array, cells: Array, axis: int, groups: Sequence[Size]) -> Array:
        """As `take`, with `axis` then split into two of the sizes `groups`."""
        shape = self.shape(x)
        return self.reshape(self.take(x, cells, axis), (*shape[:axis], *groups, *shape[axis + 1 :]))

    def slice(self, x: Array, axis: int, first: Size, count: Size, every: int = 1) -> Array: ...

    def pad(self, x: Array, axis: int, before: Size, after: Size, value: Any) -> Array: ...

    def reflected(self, x: Array, first: int, margins: Sequence[int]) -> Array:
        """`x` with its spatial axes, from `first` on, mirrored about their end cells."""

    def rank_in(self, ordered: Array, values: Array) -> Array:
        """As NumPy's `searchsorted` with `side="right"`, for each row of `ordered`."""

    def gather(self, x: Array, cells: Array) -> Array:
        """`x[o, cells[o, i, c], c]`."""

    def scatter(self, x: Array, cells: Array, size: Size) -> Array:
        """The transpose of `gather`, for a middle axis of `size`."""

    def own_pooling(self, selects: bool, x: Array, windows: "Windows") -> Array | None:
        """The runtime's own maximum or average of undilated regular windows, if it has them."""
        return None

    def onnx_node(self, name: str, inputs: Any, shape: Sequence[Size], **attributes: Any) -> Array:
        """The result of one ONNX node, in the first input's type."""
        raise TypeError(f"No exporter from {self.context.framework} lets us name a node.")

    def quotients(self, count: Size, step: Size, offset: Size, divisor: Size) -> Array:
        """`(i * step + offset) // divisor` for each `i` below `count`, with no overflow."""
        return (self.arange(count) * step + offset) // divisor

    def weighted_rows(self, rows: Array, cells: Array, weights: Array) -> Array:
        """`y[b, i]` is the sum over `t` of `weights[b, i, t] * rows[b, cells[b, i, t]]`.

        The weights of one `y[b, i]` are all above 0, or all 0. It is then 0 even beside a NaN.
        """
        # A compiler fuses a sum of gathers into one pass, which it does not for one large gather.
        total = self.take(rows, cells[:, :, 0], 1) * weights[:, :, :1]
        for t in range(1, cells.shape[2]):
            total = total + self.take(rows, cells[:, :, t], 1) * weights[:, :, t : t + 1]
        return self.where(weights[:, :, :1] > 0, total, 0)

    def weighted_levels(self, levels: Sequence[Array], cells: Array, weights: Array) -> Array:
        """`weighted_rows` of the joined levels, which a framework may do without joining them.

        `cells` and `weights` are `(batch, boxes, bins, taps)`, and each box reads one level.
        """
        batch, count, bins, taps = self.shape(cells)
        cells, weights = (self.reshape(a, (batch, count * bins, taps)) for a in (cells, weights))
        rows = self.concatenate(levels, 1) if len(levels) > 1 else levels[0]
        return self.weighted_rows(rows, cells, weights)

    def sum_of(self, term: Callable[[Any], Array], count: Size) -> Array:
        """`term(0) + term(1) + ...`, with one term in memory at a time. `count` is at least 1."""
        total = term(0)
        for number in range(1, count):
            total = total + term(number)
        return total

    def counts_by(self, x: Array) -> bool:
        """Whether the values of `x` can set the length of a loop, with no wait for a device."""
        return self.host(x) is not None

    def linear_sum(
        self, term: Callable[..., Array], count: Array, x: Array, constants: Any
    ) -> Array:
        """`sum_of` for a `term(number, x, constants)` that is linear in `x`.

        `count` is one that `counts_by` allows. `constants` holds the other arrays that it reads.
        """
        return self.sum_of(lambda number: term(number, x, constants), int(count))

    def added_rows(self, rows: Array, targets: Array, size: Size) -> Array:
        """Adds `rows[b, i]` to row `targets[b, i]` of `size` rows of zeros."""
        return self.scatter(rows, self.broadcast(targets[:, :, None], self.shape(rows)), size)

    def plus_if(self, x: Array, flags: Array, term: Callable[[], Array]) -> Array:
        """`x + term()`, for a term that is 0 unless a flag is set, and may then be skipped.

        Only the CPU skips it, since a branch waits for a GPU.
        """
        known = self.host(flags)
        return x + term() if known is None or known.any() else x

    def fused(self, function: Callable[..., Array], options: Any, *arrays: Array) -> Array:
        """`function(self, options, *arrays)`, as one program if single ops are costly."""
        return function(self, options, *arrays)
