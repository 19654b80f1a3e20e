"""The namespace for TensorFlow, in ops that XLA, ONNX and LiteRT all have."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from keras_pooling.ops.backends.tensorflow import pooling_ops, sparse, tapes
from keras_pooling.ops.backends.tensorflow.context import device_of
from keras_pooling.ops.core import dtypes
from keras_pooling.ops.core.arrays import Array, Size
from keras_pooling.ops.core.context import Mode
from keras_pooling.ops.core.host import NumPyLike
from keras_pooling.ops.core.windows import Windows
from keras_pooling.ops.engines.kernel_layout import LONGEST_FLOAT32_SUM
from keras_pooling.ops.geometry import stock_windows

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


def _added_in_onnx(values: Array, cells: Array, size: Size) -> Array:
    """A segment sum. That sorts in tf2onnx's opset, so a scatter serves unless cells repeat."""
    rows, shape = cells[:, None], tf.cast([size], cells.dtype)
    numbers = tf.range(tf.size(cells))
    are_distinct = tf.reduce_all(tf.gather(tf.scatter_nd(rows, numbers, shape), cells) == numbers)
    return tf.cond(
        are_distinct,
        lambda: tf.scatter_nd(rows, values, shape),
        lambda: tf.math.unsorted_segment_sum(values, cells, size),
    )


class TensorFlowArrays(NumPyLike):
    dynamic_sizes = True

    def shape(self, x: Array) -> tuple[Size, ...]:
        return tuple(
            tf.cast(tf.shape(x)[axis], self.index) if size is None else size
            for axis, size in enumerate(x.shape)
        )

    @property
    def index(self) -> str:  # type: ignore[override]
        """LiteRT divides int32 alone."""
        return "int32" if self.context.exported and not self.context.for_onnx else "int64"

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
            return tf.where(holds, self.asarray(size, self.index), -1)
        if self.context.runtime:  # its converter drops assertions too
            return size
        with tf.control_dependencies([tf.raw_ops.Assert(condition=holds, data=[str(error())])]):
            return tf.identity(self.asarray(size, self.index))

    def dynamic_size(self, value: Any) -> Size | None:
        scalar = tf.is_symbolic_tensor(value) and value.dtype.is_integer and value.shape.rank == 0
        return tf.cast(value, self.index) if scalar else None

    def asarray(self, x: Any, dtype: str | None = None) -> Array:
        if not tf.is_tensor(x):
            return tf.constant(np.asarray(x, dtype and dtypes.numpy_dtype(dtype)))
        return x if dtype is None else tf.cast(x, dtype)

    def ordered(self, x: Array) -> Array:
        return tf.cast(x, tf.uint8) if x.dtype == tf.bool else super().ordered(x)

    def arange(self, stop: Size) -> Array:
        return with_shape(tf.cast(tf.range(*_dimensions([stop])), self.index), [stop])

    def constant(self, x: Array) -> Array:
        return tf.stop_gradient(x)

    def reshape(self, x: Array, shape: Sequence[Size]) -> Array:
        return with_shape(tf.reshape(x, _dimensions(shape)), shape)

    def broadcast(self, x: Array, shape: Sequence[Size]) -> Array:
        return with_shape(tf.broadcast_to(x, _dimensions(shape)), shape)

    def where(self, condition: Array, x: Any, y: Any) -> Array:
        dtype = (x if tf.is_tensor(x) else y).dtype.name
        parts = [condition, self.asarray(x, dtype), self.asarray(y, dtype)]
        if self._may_be_converted and max(part.shape.rank for part in parts) > _MOST_SELECT_AXES:
            return self._flat_where(parts)
        return tf.where(*parts)

    def zeroed(self, x: Array, kept: Array) -> Array:
        return x * tf.cast(kept, x.dtype) if self.context.runtime else super().zeroed(x, kept)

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
        """Whether a sum may turn out to be long. A runtime's own ops are left to it."""
        return not self.context.runtime and any(x.shape[axis] is None for axis in axes)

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
        rows = tf.reshape(self.arange(outer), [-1, 1, 1]) * size + tf.cast(cells, self.index)
        return rows * inner + self.arange(inner)

    def gather(self, x: Array, cells: Array) -> Array:
        return tf.gather(tf.reshape(x, [-1]), self._flat(cells, self.shape(x)[1]))

    def scatter(self, x: Array, cells: Array, size: Size) -> Array:
        outer, _, inner = self.shape(x)
        flat = tf.reshape(self._flat(cells, size), [-1])
        add = _added_in_onnx if self.context.for_onnx else tf.math.unsorted_segment_sum
        total = add(tf.reshape(x, [-1]), flat, outer * size * inner)
        return self.reshape(total, (outer, size, inner))

    def own_pooling(self, selects: bool, x: Array, windows: Windows) -> Array | None:
        is_plain = windows.divisor is None and not stock_windows.counts_padding(windows)
        if not (is_plain and pooling_ops.take(x, windows)):
            return None
        return pooling_ops.pool(self, tf.nn.max_pool if selects else tf.nn.avg_pool, x, windows)

    def quotients(self, count: Size, step: Size, offset: Size, divisor: Size) -> Array:
        if self.index == "int64":
            return super().quotients(count, step, offset, divisor)
        # LiteRT has remainders in int64. A quotient gains an extra 1 where the remainder falls.
        step, offset, divisor = (self.asarray(each, "int32") for each in (step, offset, divisor))
        i, rest = self.arange(count), step % divisor
        products = tf.cast(i, tf.int64) * tf.cast(rest, tf.int64) + tf.cast(offset, tf.int64)
        remainders = tf.cast(products % tf.cast(divisor, tf.int64), tf.int32)
        falls = tf.cast(remainders < rest, tf.int32) * tf.minimum(i, 1)
        return i * (step // divisor) + offset // divisor + tf.cumsum(falls)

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

    def weighted_levels(self, levels: Sequence[Array], cells: Array, weights: Array) -> Array:
        is_empty = 0 in (*cells.shape, *levels[0].shape)
        if (
            len(levels) == 1
            or is_empty
            or self.under_xla
            or self._may_be_converted
            or self.context.sees_accelerator
        ):
            return super().weighted_levels(levels, cells, weights)
        return sparse.on_levels(self, levels, cells, weights)

    def sum_of(self, term: Callable[[Any], Array], count: Size) -> Array:
        total = term(0)
        if type(count) is not int:
            return tf.while_loop(
                lambda number, _: number < count,
                lambda number, total: (number + 1, with_shape(total + term(number), total.shape)),
                (tf.constant(1, self.index), total),
                parallel_iterations=1,
                maximum_iterations=tf.cast(count, tf.int32),
            )[1]
        for number in range(1, count):
            with tf.control_dependencies([total]):  # or a graph would start all terms at once
                total = total + term(number)
        return total

    def counts_by(self, x: Array) -> bool:
        # The converters lack `searchsorted`.
        return not (self.context.sees_accelerator or self.context.exported)

    def linear_sum(
        self, term: Callable[..., Array], count: Array, x: Array, constants: Any
    ) -> Array:
        if tf.executing_eagerly():
            return super().linear_sum(term, count, x, constants)

        # TensorFlow's own gradient of a loop needs a bound under XLA, and lacks forward mode.
        @tapes.custom_gradient
        def total(x: Array) -> tuple[Array, Callable[[Array], Array]]:
            def transposed(number: Any, dy: Array, kept: Any) -> Array:
                zeros = tf.zeros_like(kept[0])
                return tapes.pulled_back(lambda x: term(number, x, kept[1]), [zeros], dy)[0]

            def gradient(dy: Array) -> Array:
                given = count, (x, constants)
                steps, kept = tf.nest.pack_sequence_as(given, tapes.local(tf.nest.flatten(given)))
                return self.linear_sum(transposed, steps, tapes.shaped(dy, y.shape), kept)

            fixed, steps = tf.stop_gradient(x), self.cast(count, self.index)
            y = self.sum_of(lambda number: term(number, fixed, constants), steps)
            return y, gradient

        return total(x)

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
