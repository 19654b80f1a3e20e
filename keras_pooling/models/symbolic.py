"""Lets the ops run on `KerasTensor`s, so that running a layer's own `call` builds its twin.

The ops use the same forms as in an export to another runtime. Here those forms are made of Keras's
own layers and ops.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_pooling.ops.core import dtypes
from keras_pooling.ops.core.arrays import Array, Arrays, Size
from keras_pooling.ops.core.context import Context, Export, Mode
from keras_pooling.ops.core.host import HOST
from keras_pooling.ops.core.primitives import Primitive
from keras_pooling.ops.core.protocols import Route
from keras_pooling.ops.core.sampling import NumPySampling
from keras_pooling.ops.core.windows import Table, Windows
from keras_pooling.ops.core.work import Work
from keras_pooling.ops.engines.portable import exported, winners
from keras_pooling.ops.geometry import stock_windows
from keras_pooling.ops.geometry.tables import tables_of
from keras_pooling.ops.routing import forms

is_symbolic = keras.backend.is_keras_tensor


class NoTwin(Exception):
    """Raised if Keras's own layers and ops cannot express a call. `args` is `(reason, remedy)`."""


def needs_sizes(reason: str = "it depends on a size that is unknown") -> NoTwin:
    return NoTwin(reason, "Give the model an `Input` with fixed sizes")


def keras_miscounts(padding: Any, window_sizes: Sequence[int]) -> bool:
    """Whether Keras's average pooling gives wrong results for these windows.

    On torch, before Keras 3.16, "same" padding repeats the end cells and counts them in the mean.
    """
    is_old = tuple(map(int, keras.__version__.split(".")[:2])) < (3, 16)
    on_torch = keras.backend.backend() == "torch"
    return is_old and on_torch and padding == "same" and max(window_sizes) > 2


class _OpenSize:
    """The unknown size of axis `axis` of `x`. Arithmetic gives an `_OpenSize` with no `x`."""

    def __init__(self, x: Any = None, axis: int | None = None) -> None:
        self.x, self.axis = x, axis

    def _derived(self, other: Any) -> "_OpenSize":
        return _OpenSize()

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __floordiv__ = _derived

    def counted(self) -> Array:
        """Returns the size as a tensor, by summing ones: Keras has no symbolic shape op."""
        if self.x is None:
            raise needs_sizes()
        line = tuple(slice(None if a == self.axis else 1) for a in range(self.x.ndim))
        return keras.ops.sum(keras.ops.ones_like(self.x[line], "int32"))


class _Module:
    """`keras.ops` for symbolic arguments, and NumPy for constants, which stay out of the graph.

    Constants are therefore NumPy arrays. The ops must not put one to the left of a `KerasTensor` in
    an operator, because NumPy would try to convert the tensor to an array.
    """

    def __getattr__(self, name: str) -> Callable[..., Array]:
        def call(*args: Any, **kwargs: Any) -> Array:
            module = keras.ops if any(map(is_symbolic, keras.tree.flatten(args))) else np
            return getattr(module, name)(*args, **kwargs)

        return call


class SymbolicArrays(NumPySampling):
    index = "int32"

    def shape(self, x: Array) -> tuple[Size, ...]:
        return tuple(_OpenSize(x, a) if size is None else size for a, size in enumerate(x.shape))

    def dtype(self, x: Array) -> str:
        return keras.backend.standardize_dtype(x.dtype)

    def host(self, x: Array, wait: bool = False) -> None:
        return None

    def require_size(self, size: Size, error: Callable[[], Exception]) -> Size:
        return super().require_size(size, error) if type(size) is int else size

    def at_most(self, a: Size, b: Size) -> bool:
        return self.fixed(a) <= self.fixed(b)

    def non_negative(self, size: Size) -> Size:
        return max(self.fixed(size), 0)

    def fixed(self, size: Size) -> int:
        if size is None or isinstance(size, _OpenSize):
            raise needs_sizes()
        return size

    def dynamic_size(self, value: Any) -> None:
        self.fixed(value)

    def asarray(self, x: Any, dtype: str | None = None) -> Array:
        x = x.counted() if isinstance(x, _OpenSize) else x
        if not is_symbolic(x):
            x = HOST.asarray(x, dtype)
            return x.astype(self.index) if x.dtype == np.int64 and not dtype else x  # for JAX
        return x if dtype in (None, x.dtype) else keras.ops.cast(x, dtype)

    def arange(self, stop: Size) -> Array:
        return np.arange(self.fixed(stop), dtype=self.index)

    def reshape(self, x: Array, shape: Sequence[Size]) -> Array:
        known = tuple(size if type(size) is int else -1 for size in shape)
        if known.count(-1) <= 1:
            return self.module.reshape(x, known)
        if getattr(shape[0], "axis", None) != 0 or known[1:].count(-1) > 1:
            raise needs_sizes()
        return keras.layers.Reshape(known[1:], dtype=dtypes.averaged(x.dtype))(x)

    def broadcast(self, x: Array, shape: Sequence[Size]) -> Array:
        """Broadcasts only the known sizes of a symbolic tensor. Later ops broadcast the rest."""
        for axis, (own, wanted) in enumerate(zip(x.shape, shape)):
            if is_symbolic(x) and type(wanted) is int and own != wanted:
                x = keras.ops.concatenate([x] * max(wanted, 1), axis)
                x = x if wanted else self.slice(x, axis, 0, 0)
        return x

    def concatenate(self, parts: Sequence[Array], axis: int) -> Array:
        return self.module.concatenate(parts, axis)

    def where(self, condition: Array, x: Any, y: Any) -> Array:
        dtype = self.dtype(x if hasattr(x, "dtype") else y)
        return self.module.where(condition, self.asarray(x, dtype), self.asarray(y, dtype))

    def equal(self, x: Any, y: Any) -> Any:
        are_sizes = not (hasattr(x, "dtype") or hasattr(y, "dtype"))
        if are_sizes:
            return type(x) is not int or type(y) is not int or x == y
        return self.module.equal(x, y)

    def isnan(self, x: Array) -> Array:
        return self.module.not_equal(x, x)  # LiteRT has no `IsNan`

    def divide(self, total: Array, count: Array) -> Array:
        # OpenVINO miscomputes a sum divided by a constant, in every sample but the first.
        return total / count if is_symbolic(count) else total * (1 / count)

    def mean(self, x: Array, axes: Sequence[int]) -> Array:
        return self.cast(keras.ops.mean(self.ordered(x), axes), x.dtype)

    def sum(self, x: Array, axis: int) -> Array:
        return self.module.sum(x, axis)

    def take(self, x: Array, cells: Array, axis: int) -> Array:
        if is_symbolic(cells):
            # Only ROI align has symbolic indices. `take_along_axis` would repeat them for each
            # channel, so this takes rows of the flattened batch.
            samples = keras.ops.cumsum(keras.ops.ones_like(cells[:, :1]), 0) - 1
            rows = self.reshape(x, (-1, self.fixed(x.shape[2])))
            return keras.ops.take(rows, cells + samples * x.shape[1], 0)
        cells, shape = self.asarray(cells), self.shape(x)
        if not (is_symbolic(x) and keras.backend.backend() == "torch") or None in x.shape[1:]:
            return self.module.take(x, cells, axis)
        # On torch, `keras.ops.take` exports to ONNX only when it takes the rows of a matrix.
        rows = self.reshape(keras.ops.moveaxis(x, axis, 0), (shape[axis], -1))
        y = keras.ops.take(rows, cells.ravel(), 0)
        y = self.reshape(y, (cells.size, *shape[:axis], *shape[axis + 1 :]))
        y = keras.ops.moveaxis(y, 0, axis)
        return self.reshape(y, (*shape[:axis], *cells.shape, *shape[axis + 1 :]))

    def take_groups(self, x: Array, cells: Array, axis: int, groups: Sequence[Size]) -> Array:
        # The indices are reshaped, because reshaping the result would need its other sizes.
        return self.take(x, cells.reshape(groups), axis)

    def pad(self, x: Array, axis: int, before: Size, after: Size, value: Any) -> Array:
        return super().pad(x, axis, before, after, value) if before or after else x

    def reflected(self, x: Array, first: int, margins: Sequence[int]) -> Array:
        for axis, margin in enumerate(margins, first):
            x = self.take(x, np.pad(self.arange(x.shape[axis]), margin, "reflect"), axis)
        return x

    def scatter(self, x: Array, cells: Array, size: Size) -> Array:
        outer, _, inner = x.shape
        if outer is None:
            reason = "its indices do not come straight from the pooling that it undoes"
            raise NoTwin(reason, "Give the model an `Input` with a fixed `batch_size`")
        starts = self.arange(outer)[:, None, None] * (size * inner) + self.arange(inner)
        flat = self.reshape(self.cast(cells, self.index) * inner + starts, (-1,))
        total = keras.ops.segment_sum(self.reshape(x, (-1,)), flat, outer * size * inner)
        return self.reshape(total, (outer, size, inner))


def _keras_supports(work: Work) -> bool:
    windows, padding = work.windows, stock_windows.named_padding(work.windows)
    if padding is None or windows.divisor or stock_windows.counts_padding(windows):
        return False
    return work.is_maximum or not keras_miscounts(padding, [r.window_size for r in windows.rules])


def _by_keras(xp: Arrays, work: Work, x: Array) -> Array:
    windows, name = work.windows, "Max" if work.is_maximum else "Average"

    def pool(x: Array, sizes: Any, strides: Any, layout: str = "channels_last") -> Array:
        kind = getattr(keras.layers, f"{name}Pooling{len(sizes)}D")
        return kind(sizes, strides, stock_windows.named_padding(windows), layout, dtype=x.dtype)(x)

    if windows.rank == 3 and windows.static and x.shape[-1]:
        return exported.by_planes(xp, pool, x, windows)
    rules, layout = windows.rules, "channels_last" if windows.first == 1 else "channels_first"
    return pool(x, [r.window_size for r in rules], [r.stride for r in rules], layout)


FORMS = [*forms.for_runtimes(exported.RuntimeOp(_keras_supports, _by_keras), bool), forms.GENERAL]
_ARRAYS = SymbolicArrays(
    _Module(), Context("Keras", mode=Mode.EXPORTABLE, export=Export("Keras"), holds_values=False)
)


class IndexedWindows(NamedTuple):
    """The windows that a pooling's indices point into."""

    windows: Windows
    tables: Sequence[Table]

    def fit(self, unpooling: Windows) -> bool:
        return (self.windows.first, self.windows.all_sizes) == (
            unpooling.first,
            unpooling.all_sizes,
        )


class Tracer:
    """The `Backend` for one symbolic call of a layer.

    Keras's ops cannot scatter when the batch size is unknown. So unpooling gathers instead: each
    cell checks which of the windows that contain it have their index pointing to it. `given` holds
    those windows, if the indices come straight from a pooling layer.
    """

    def __init__(self, given: IndexedWindows | None) -> None:
        self.given = given
        self.returned: IndexedWindows | None = None
        """The windows of the indices that the call returns, if it returns any."""

    def adopt(self, x: Any) -> Array:
        return x

    def arrays(self, x: Array) -> SymbolicArrays:
        return _ARRAYS

    sampling_arrays = arrays

    def run(
        self,
        xp: SymbolicArrays,
        route: Route,
        primitive: Primitive,
        windows: Windows,
        operands: Sequence[Array],
        runtime_tables: Sequence[Array],
    ) -> Sequence[Array]:
        x = operands[0]
        if primitive is Primitive.SCATTER_ADD and self.given and self.given.fit(windows):
            y = winners.scatter_add(xp, xp.ordered(x), *self.given, operands[1])
            return [xp.cast(y, x.dtype)]
        if primitive is Primitive.ARGMAX:
            self.returned = IndexedWindows(windows, tables_of(xp, windows, runtime_tables))
        if primitive is Primitive.MAX and x.dtype not in dtypes.FLOATS:
            if dtypes.itemsize(x.dtype) < 4:
                # Keras pools only floats. float32 holds every value of these types exactly.
                (y,) = self.run(
                    xp, route, primitive, windows, [xp.cast(x, "float32")], runtime_tables
                )
                return [xp.cast(y, x.dtype)]
            if stock_windows.is_global(windows):
                reduce = keras.ops.min if windows.smallest else keras.ops.max
                return [reduce(x, tuple(range(windows.first, windows.stop)), keepdims=True)]
        return forms.run(FORMS, xp, primitive, windows, operands, runtime_tables, route)
