"""The namespace for TensorFlow, in ops that XLA, ONNX and LiteRT all have."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from keras_pooling.ops.backends.tensorflow import tapes
from keras_pooling.ops.backends.tensorflow.context import device_of
from keras_pooling.ops.core import dtypes
from keras_pooling.ops.core.arrays import Array, Size
from keras_pooling.ops.core.host import NumPyLike
from keras_pooling.ops.engines.kernel_layout import LONGEST_FLOAT32_SUM

_LONGEST_SUM = 256
"""The most terms that `sum` adds in one reduction.

TensorFlow adds along an inner axis one term at a time, so a longer sum builds up rounding error.
"""
_MOST_ROUNDS = 3
"""How often `sum` reduces blocks of `_LONGEST_SUM` terms. Even the longest axis is then short."""
_SHORTEST_FOR_CUB = 1024
_MOST_SELECT_AXES = 5
"""The most axes that LiteRT's select op takes."""


def _dimensions(shape: Sequence[Size]) -> list[Size]:
    return [size if isinstance(size, int) else tf.cast(size, tf.int32) for size in shape]


def _known(shape: Sequence[Size]) -> list[int | None]:
    return [size if isinstance(size, int) and size >= 0 else None for size in shape]


def with_shape(x: Array, shape: Sequence[Size]) -> Array:
    """Sets the static shape of `x` to those sizes in `shape` that are known, and returns `x`."""
    x.set_shape(_known(shape))
    return x


def _segment_sum_for_onnx(values: Array, cells: Array, size: Size) -> Array:
    """As `tf.math.unsorted_segment_sum`, for an ONNX export.

    In tf2onnx's opset that op needs a sort, so `scatter_nd` is used instead if no cell repeats.
    """
    rows, shape = cells[:, None], tf.cast([size], cells.dtype)
    numbers = tf.range(tf.size(cells))
    are_distinct = tf.reduce_all(tf.gather(tf.scatter_nd(rows, numbers, shape), cells) == numbers)
    return tf.cond(
        are_distinct,
        lambda: tf.scatter_nd(rows, values, shape),
        lambda: tf.math.unsorted_segment_sum(values, cells, size),
    )


class TensorFlowArrays(NumPyLike):
    def shape(self, x: Array) -> tuple[Size, ...]:
        return tuple(
            tf.cast(tf.shape(x)[axis], self.index) if size is None else size
            for axis, size in enumerate(x.shape)
        )

    @property
    def index(self) -> str:  # type: ignore[override]
        """The index type. It is int32 in exports other than ONNX: LiteRT cannot divide int64."""
        return "int32" if self.context.export and not self.context.for_onnx else "int64"

    @property
    def under_xla(self) -> bool:
        return self.context.compiler == "XLA"

    def dtype(self, x: Array) -> str:
        return x.dtype.name

    def random_seed(self) -> Array:
        return tf.random.uniform((2,), 0, 2**31 - 1, "int32")

    def needs_gradient(self, x: Array) -> bool:
        return x.dtype.is_floating and self.context.wants_gradient

    def small_index_dtype(self) -> str:
        # Outside XLA, TensorFlow's GPU kernels keep int32 in host memory, so a GPU gets int64. A
        # graph that may be converted needs int32 even there.
        on_gpu = self.context.sees_accelerator and not self.under_xla
        return "int64" if on_gpu and not self.context.may_be_converted else "int32"

    def host(self, x: Array, wait: bool = False) -> np.ndarray | None:
        if tf.is_symbolic_tensor(x) or not (wait or device_of(x).device_type == "CPU"):
            return None
        return np.asarray(memoryview(x)) if x.dtype.is_integer and x.shape.rank else x.numpy()

    def require(self, holds: Any, size: Size, error: Callable[[], Exception]) -> Size:
        if not tf.is_symbolic_tensor(holds):
            return super().require(holds, size, error)
        if self.under_xla:  # XLA drops assertions, but refuses to compile a negative size
            return tf.where(holds, self.asarray(size, self.index), -1)
        if self.context.runtime:  # the ONNX and LiteRT converters drop assertions too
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

    def stop_gradient(self, x: Array) -> Array:
        return tf.stop_gradient(x)

    def reshape(self, x: Array, shape: Sequence[Size]) -> Array:
        return with_shape(tf.reshape(x, _dimensions(shape)), shape)

    def broadcast(self, x: Array, shape: Sequence[Size]) -> Array:
        return with_shape(tf.broadcast_to(x, _dimensions(shape)), shape)

    def where(self, condition: Array, x: Any, y: Any) -> Array:
        dtype = (x if tf.is_tensor(x) else y).dtype.name
        parts = [condition, self.asarray(x, dtype), self.asarray(y, dtype)]
        if (
            self.context.may_be_converted
            and max(part.shape.rank for part in parts) > _MOST_SELECT_AXES
        ):
            return self._flat_where(parts)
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
        if self._may_be_long(x, axes):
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
        """Returns the mean of 16-bit floats, with a gradient that is cast before it is broadcast.

        TensorFlow's own gradient would broadcast to the input's shape in float32, and only then
        cast.
        """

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

    def _may_be_long(self, x: Array, axes: Sequence[int]) -> bool:
        """Whether one of `axes` has an unknown size, so that a sum along it may be long.

        This is False in an ONNX or LiteRT export, which leaves the sum to the runtime's own op.
        """
        return not self.context.runtime and any(x.shape[axis] is None for axis in axes)

    def sum(self, x: Array, axis: int) -> Array:
        length, shape = x.shape[axis] or 0, self.shape(x)
        if length <= _LONGEST_SUM and not self._may_be_long(x, [axis]):
            return tf.reduce_sum(x, axis)
        x = self.reshape(x, (math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])))
        for _ in range(_MOST_ROUNDS):
            if x.shape[1] is None or x.shape[1] > _LONGEST_SUM:
                x = self._sums_of_blocks(x)
        return self.reshape(tf.reduce_sum(x, 1), (*shape[:axis], *shape[axis + 1 :]))

    def _sums_of_blocks(self, x: Array) -> Array:
        """Sums the middle of three axes in blocks. It copies nothing if that axis is short."""
        outer, length, inner = _dimensions(self.shape(x))  # LiteRT cannot divide int64
        blocks = (length - 1) // _LONGEST_SUM + 1
        width = _LONGEST_SUM if type(length) is int else tf.minimum(length, _LONGEST_SUM)
        x = tf.pad(x, [[0, 0], [0, blocks * width - length], [0, 0]])
        return tf.reduce_sum(self.reshape(x, (outer, blocks, width, inner)), 2)

    def max(self, x: Array, axis: int) -> Array:
        y = tf.reduce_max(x, axis)
        if not (x.dtype.is_floating and self._reduces_with_cub(x, axis)):
            return y
        # CUB starts from the lowest finite float, and so returns that if all cells are `-inf`. See
        # `IdentityValue` in TensorFlow's `core/kernels/reduction_gpu_kernels.cu.h`.
        return self.where(tf.reduce_any(tf.not_equal(x, -np.inf), axis), y, -np.inf)

    def _reduces_with_cub(self, x: Array, axis: Any) -> bool:
        """Whether TensorFlow may use CUB, as it does on a GPU to reduce a long innermost axis."""
        if not self.context.sees_accelerator or self.under_xla or self.context.runtime:
            return False
        is_innermost = all(size in (1, None) for size in x.shape[axis + 1 :])
        return is_innermost and (x.shape[axis] or _SHORTEST_FOR_CUB) >= _SHORTEST_FOR_CUB

    def min(self, x: Array, axis: int) -> Array:
        # `reduce_min` has no GPU kernel for int64.
        if x.dtype == tf.int64 and self.small_index_dtype() == "int64":
            return -tf.reduce_max(-x, axis)
        return tf.reduce_min(x, axis)

    def kth_smallest(self, x: Array, k: Array) -> Array:
        if not self.context.may_be_converted:
            return super().kth_smallest(x, k)
        # tf2onnx sorts integers as float32, which cannot hold 31 bits. So this finds the high bits
        # of the result first, and then the low 16 bits.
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
        fill = self.asarray(value, x.dtype.name)
        if x.dtype == tf.int64 and self.small_index_dtype() == "int64":
            # Neither `Pad` nor `PadV2` has a GPU kernel for int64.
            sizes = self.shape(x)
            head, tail = (
                self.broadcast(fill, (*sizes[:axis], cells, *sizes[axis + 1 :]))
                for cells in (before, after)
            )
            padded = tf.concat([head, x, tail], axis)
        else:
            padded = tf.pad(x, amounts, constant_values=fill)
        return with_shape(padded, shape)

    def reflected(self, x: Array, first: int, margins: Sequence[int]) -> Array:
        for axis, margin in enumerate(margins, first):  # `tf.pad` refuses an empty batch
            if margin:
                ends = slice(1, margin + 1), slice(-margin - 1, -1)
                head, tail = (tf.reverse(x[(slice(None),) * axis + (end,)], [axis]) for end in ends)
                x = tf.concat([head, x, tail], axis)
        return x

    def searchsorted(self, ordered: Array, values: Array) -> Array:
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
        add = _segment_sum_for_onnx if self.context.for_onnx else tf.math.unsorted_segment_sum
        total = add(tf.reshape(x, [-1]), flat, outer * size * inner)
        return self.reshape(total, (outer, size, inner))

    def quotients(self, count: Size, step: Size, offset: Size, divisor: Size) -> Array:
        if self.index == "int64":
            return super().quotients(count, step, offset, divisor)
        # LiteRT cannot divide int64, but can take its remainder. From one `i` to the next, the
        # quotient grows by `step // divisor`, and by 1 more if the remainder wraps around.
        step, offset, divisor = (self.asarray(each, "int32") for each in (step, offset, divisor))
        i, rest = self.arange(count), step % divisor
        products = tf.cast(i, tf.int64) * tf.cast(rest, tf.int64) + tf.cast(offset, tf.int64)
        remainders = tf.cast(products % tf.cast(divisor, tf.int64), tf.int32)
        wraps = tf.cast(remainders < rest, tf.int32) * tf.minimum(i, 1)
        return i * (step // divisor) + offset // divisor + tf.cumsum(wraps)
