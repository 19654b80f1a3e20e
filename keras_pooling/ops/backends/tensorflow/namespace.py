"""The namespace for TensorFlow, in ops that XLA, ONNX and LiteRT all have."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from keras_pooling.ops.backends.tensorflow import sparse, tapes
from keras_pooling.ops.backends.tensorflow.context import device_of
from keras_pooling.ops.core import dtypes
from keras_pooling.ops.core.arrays import Array, Size
from keras_pooling.ops.core.context import Mode
from keras_pooling.ops.core.host import NumPyLike
from keras_pooling.ops.engines.kernel_layout import LONGEST_FLOAT32_SUM

_LONGEST_SUM = 256
"""TensorFlow adds along an inner axis one term at a time, so a longer sum drifts."""
_MOST_ROUNDS = 3
"""This many rounds of such sums leave few terms of even the longest axis."""
_MOST_SELECT_AXES = 5
"""The most axes that LiteRT's select op takes."""


def _dimensions(shape: Sequence[Size]) -> list[Size]:
    return [size if isinstance(size, int) else tf.cast(size, tf.int32) for size in shape]


def _known(shape: Sequence[Size]) -> list[int | None]:
    return [size if isinstance(size, int) and size >= 0 else None for size in shape]


def with_shape(x: Array, shape: Sequence[Size]) -> Array:
    """Tells the graph those sizes of `x` that are known."""
    x.set_shape(_known(shape))
    return x


class TensorFlowArrays(NumPyLike):
    dynamic_sizes = True

    def shape(self, x: Array) -> tuple[Size, ...]:
        return tuple(
            tf.cast(tf.shape(x)[axis], tf.int64) if size is None else size
            for axis, size in enumerate(x.shape)
        )

    @property
    def under_xla(self) -> bool:
        return self.context.compiler == "XLA"

    @property
    def prefers_own_maxima(self) -> bool:
        return self.context.sees_accelerator or not self.under_xla

    @property
    def _may_be_converted(self) -> bool:
        """Whether the graph may reach the converter of LiteRT or ONNX."""
        context = self.context
        return context.mode is Mode.EXPORTABLE and not (self.under_xla or context.wants_gradient)

    def dtype(self, x: Array) -> str:
        return x.dtype.name

    def random_seed(self) -> Array:
        return tf.random.uniform((2,), 0, 2**31 - 1, "int32")

    def records(self, x: Array) -> bool:
        return x.dtype.is_floating and self.context.wants_gradient

    def small_index_dtype(self) -> str:
        # Outside XLA, TensorFlow's GPU kernels keep int32 in host memory. Exports need it, though.
        on_gpu = self.context.sees_accelerator and not self.under_xla
        return "int64" if on_gpu and not self._may_be_converted else "int32"

    def prefers_slices(self, static: bool = True) -> bool:
        return not self._may_be_converted  # LiteRT would turn a padding of -inf into a number

    def host(self, x: Array, wait: bool = False) -> np.ndarray | None:
        if tf.is_symbolic_tensor(x) or not (wait or device_of(x).device_type == "CPU"):
            return None
        return np.asarray(memoryview(x)) if x.dtype.is_integer and x.shape.rank else x.numpy()

    def require(self, holds: Any, size: Size, error: Callable[[], Exception]) -> Size:
        if not tf.is_symbolic_tensor(holds):
            return super().require(holds, size, error)
        if self.under_xla:  # XLA drops assertions, but refuses to compile a negative size
            return tf.where(holds, self.asarray(size, "int64"), -1)
        with tf.control_dependencies([tf.raw_ops.Assert(condition=holds, data=[str(error())])]):
            return tf.identity(self.asarray(size, "int64"))

    def dynamic_size(self, value: Any) -> Size | None:
        scalar = tf.is_symbolic_tensor(value) and value.dtype.is_integer and value.shape.rank == 0
        return tf.cast(value, tf.int64) if scalar else None

    def asarray(self, x: Any, dtype: str | None = None) -> Array:
        if not tf.is_tensor(x):
            return tf.constant(np.asarray(x, dtype and dtypes.numpy_dtype(dtype)))
        return x if dtype is None else tf.cast(x, dtype)

    def ordered(self, x: Array) -> Array:
        return tf.cast(x, tf.uint8) if x.dtype == tf.bool else super().ordered(x)

    def arange(self, stop: Size) -> Array:
        return with_shape(tf.cast(tf.range(*_dimensions([stop])), tf.int64), [stop])

    def constant(self, x: Array) -> Array:
        return tf.stop_gradient(x)

    def reshape(self, x: Array, shape: Sequence[Size]) -> Array:
        return with_shape(tf.reshape(x, _dimensions(shape)), shape)

    def broadcast(self, x: Array, shape: Sequence[Size]) -> Array:
        return with_shape(tf.broadcast_to(x, _dimensions(shape)), shape)

    def where(self, condition: Array, x: Any, y: Any) -> Array:
        dtype = (x if tf.is_tensor(x) else y).dtype.name
        if not self._may_be_converted:
            return tf.where(condition, self.asarray(x, dtype), self.asarray(y, dtype))
        # tf2onnx selects by multiplying with 0 and 1, which turns infinities into NaN, unless it
        # sees a NaN in a constant operand or a test for NaN as the condition.
        floating, known = dtype in dtypes.FLOATS, tf.get_static_value(condition)
        if floating and known is not None and not tf.is_tensor(y):
            y = np.where(known, np.nan, y)
        parts = [condition, self.asarray(x, dtype), self.asarray(y, dtype)]
        if max(part.shape.rank for part in parts) > _MOST_SELECT_AXES:
            return self._flat_where(parts)
        if floating and known is None:
            parts[0] = self.isnan(tf.where(condition, np.nan, 0.0))
        return tf.where(*parts)

    def _flat_where(self, parts: list[Array]) -> Array:
        """`where` for operands that are scalars or all of one rank."""
        shapes = [self.shape(part) for part in parts if part.shape.rank]
        shape = [next((n for n in sizes if _known([n]) != [1]), 1) for sizes in zip(*shapes)]
        flat = [tf.reshape(self.broadcast(p, shape), [-1]) if p.shape.rank else p for p in parts]
        return self.reshape(self.where(*flat), shape)

    def equal(self, x: Any, y: Any) -> Any:
        return tf.equal(x, y) if tf.is_tensor(x) or tf.is_tensor(y) else x == y

    def isnan(self, x: Array) -> Array:
        return tf.not_equal(x, x)  # LiteRT has no `IsNan`

    def log(self, x: Array) -> Array:
        return tf.math.log(x)

    def mean(self, x: Array, axes: Sequence[int]) -> Array:
        if x.dtype.name in dtypes.HALVES:
            return self._mean_of_halves(x, axes)
        shape = self.shape(x)
        if self._is_open(x, axes):
            cells = math.prod(shape[axis] for axis in axes)
            x = self.reshape(x, (*shape[: axes[0]], cells, *shape[axes[-1] + 1 :]))
            return self.sum(x, axes[0]) / tf.cast(cells, x.dtype)
        if math.prod(x.shape[axis] or 1 for axis in axes) <= LONGEST_FLOAT32_SUM:
            return tf.reduce_mean(x, axes)
        for done, axis in enumerate(axes):
            n = x.shape[axis - done] or 0
            x = (
                self.sum(x, axis - done) / n
                if n > LONGEST_FLOAT32_SUM
                else self.mean(x, [axis - done])
            )
        return x

    def _mean_of_halves(self, x: Array, axes: Sequence[int]) -> Array:
        """TensorFlow's own gradient would spread the mean's in float32, and only then narrow it."""

        @tapes.custom_gradient
        def mean(x: Array) -> tuple[Array, Callable[[Array], Array]]:
            def gradient(dy: Array) -> Array:
                shape = self.shape(x)
                cells = self.asarray(math.prod(shape[axis] for axis in axes), "float32")
                share = tf.cast(tf.cast(tf.convert_to_tensor(dy), tf.float32) / cells, x.dtype)
                kept = [1 if axis in axes else size for axis, size in enumerate(shape)]
                return self.broadcast(self.reshape(share, kept), shape)

            return tf.cast(self.mean(tf.cast(x, tf.float32), axes), x.dtype), gradient

        return mean(x)

    def _is_open(self, x: Array, axes: Sequence[int]) -> bool:
        """Whether a sum may turn out to be long. ONNX's own ops are left to its runtime."""
        return not self.context.for_onnx and any(x.shape[axis] is None for axis in axes)

    def sum(self, x: Array, axis: int) -> Array:
        length, shape = x.shape[axis] or 0, self.shape(x)
        if length <= _LONGEST_SUM and not self._is_open(x, [axis]):
            return tf.reduce_sum(x, axis)
        x = self.reshape(x, (math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])))
        for _ in range(_MOST_ROUNDS):
            if x.shape[1] is None or x.shape[1] > _LONGEST_SUM:
                x = self._sums_of_blocks(x)
        return self.reshape(tf.reduce_sum(x, 1), (*shape[:axis], *shape[axis + 1 :]))

    def _sums_of_blocks(self, x: Array) -> Array:
        """Shortens the middle of three axes. One that is short already is not copied."""
        outer, length, inner = _dimensions(self.shape(x))  # LiteRT divides int32 alone
        blocks = (length - 1) // _LONGEST_SUM + 1
        width = _LONGEST_SUM if type(length) is int else tf.minimum(length, _LONGEST_SUM)
        x = tf.pad(x, [[0, 0], [0, blocks * width - length], [0, 0]])
        return tf.reduce_sum(self.reshape(x, (outer, blocks, width, inner)), 2)

    def matmul(self, a: Array, b: Array) -> Array:
        if self.context.sees_accelerator and not self._may_be_converted:  # float32 would be TF32
            return tf.cast(tf.matmul(tf.cast(a, tf.float64), tf.cast(b, tf.float64)), a.dtype)
        return tf.matmul(a, b)

    def max(self, x: Array, axis: int) -> Array:
        return tf.reduce_max(x, axis)

    def min(self, x: Array, axis: int) -> Array:
        if x.dtype == tf.int64 and self.small_index_dtype() == "int64":  # which has no GPU kernel
            return -tf.reduce_max(-x, axis)
        return tf.reduce_min(x, axis)

    def kth_smallest(self, x: Array, k: Array) -> Array:
        if not self._may_be_converted:
            return super().kth_smallest(x, k)
        # tf2onnx sorts integers as float32, so the high and the low bits are found in turn.
        high = super().kth_smallest(x // 2**16, k) * 2**16
        return high + super().kth_smallest(tf.minimum(tf.maximum(x - high, 0), 2**16), k)

    def take(self, x: Array, cells: Array, axis: int) -> Array:
        cells = self.asarray(cells, self.small_index_dtype())
        return tf.gather(x, cells, axis=axis, batch_dims=cells.shape.rank - 1)

    def slice(self, x: Array, axis: int, first: Size, count: Size, every: int = 1) -> Array:
        first, stop = _dimensions([first, first + (count - 1) * every + 1])
        shape = [count if a == axis else size for a, size in enumerate(x.shape)]
        return with_shape(x[(slice(None),) * axis + (slice(first, stop, every),)], shape)

    def pad(self, x: Array, axis: int, before: Size, after: Size, value: Any) -> Array:
        amounts = [
            _dimensions((before, after)) if a == axis else [0, 0] for a in range(len(x.shape))
        ]
        shape = [None if a == axis else size for a, size in enumerate(x.shape)]
        padded = tf.pad(x, amounts, constant_values=self.asarray(value, x.dtype.name))
        return with_shape(padded, shape)

    def reflected(self, x: Array, first: int, margins: Sequence[int]) -> Array:
        for axis, margin in enumerate(margins, first):  # `tf.pad` refuses an empty batch
            if margin:
                ends = slice(1, margin + 1), slice(-margin - 1, -1)
                head, tail = (tf.reverse(x[(slice(None),) * axis + (end,)], [axis]) for end in ends)
                x = tf.concat([head, x, tail], axis)
        return x

    def rank_in(self, ordered: Array, values: Array) -> Array:
        *rows, _ = self.shape(ordered)
        shape = (*rows, *self.shape(values))
        ranks = tf.searchsorted(ordered, self.broadcast(values, shape), "right", ordered.dtype)
        return with_shape(ranks, shape)

    def _flat(self, cells: Array, size: Size) -> Array:
        outer, _, inner = self.shape(cells)
        rows = tf.reshape(self.arange(outer), [-1, 1, 1]) * size + tf.cast(cells, tf.int64)
        return rows * inner + self.arange(inner)

    def gather(self, x: Array, cells: Array) -> Array:
        return tf.gather(tf.reshape(x, [-1]), self._flat(cells, self.shape(x)[1]))

    def scatter(self, x: Array, cells: Array, size: Size) -> Array:
        outer, _, inner = self.shape(x)
        flat = tf.reshape(self._flat(cells, size), [-1])
        total = tf.math.unsorted_segment_sum(tf.reshape(x, [-1]), flat, outer * size * inner)
        return self.reshape(total, (outer, size, inner))

    def weighted_rows(self, rows: Array, cells: Array, weights: Array) -> Array:
        if self.under_xla:
            return super().weighted_rows(rows, cells, weights)
        if (
            self._may_be_converted
            or self.context.sees_accelerator
            or 0 in (*rows.shape, *cells.shape)
        ):
            return sparse.by_gathers(self, rows, cells, weights)
        return sparse.by_matrix(self, rows, cells, weights)

    def sum_of(self, term: Callable[[Any], Array], count: Size) -> Array:
        total = term(0)
        if type(count) is not int:
            return tf.while_loop(
                lambda number, _: number < count,
                lambda number, total: (number + 1, with_shape(total + term(number), total.shape)),
                (tf.constant(1, tf.int64), total),
                parallel_iterations=1,
                maximum_iterations=tf.cast(count, tf.int32),
            )[1]
        for number in range(1, count):
            with tf.control_dependencies([total]):  # or a graph would start all terms at once
                total = total + term(number)
        return total

    def counts_by(self, x: Array) -> bool:
        # The gradient of a loop under XLA needs a bound, and the converters lack `searchsorted`.
        return not (self.context.sees_accelerator or self.under_xla or self._may_be_converted)

    def linear_sum(self, term: Callable[[Any, Array], Array], count: Array, x: Array) -> Array:
        count = tf.cast(count, tf.int64) if self.tracing() else int(count)
        return self.sum_of(lambda number: term(number, x), count)

    def added_rows(self, rows: Array, targets: Array, size: Size) -> Array:
        batch, _, channels = self.shape(rows)
        flat = tf.cast(targets, tf.int64) + self.arange(batch)[:, None] * size
        return self.reshape(
            tf.math.unsorted_segment_sum(rows, flat, batch * size), (batch, size, channels)
        )

    def plus_if(self, x: Array, flags: Array, term: Callable[[], Array]) -> Array:
        if self.context.sees_accelerator:
            return x + tf.stop_gradient(term())
        skipped = tf.cond(tf.reduce_any(flags), term, lambda: tf.zeros_like(x))
        return x + with_shape(tf.stop_gradient(skipped), x.shape)
