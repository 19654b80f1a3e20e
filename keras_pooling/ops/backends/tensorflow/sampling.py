"""ROI align on TensorFlow.

Only XLA fuses the gathers of the default `weighted_rows`. Outside XLA, this module uses
`by_gathers` or `by_matrix` instead.
"""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from keras_pooling.ops.backends.tensorflow import tapes
from keras_pooling.ops.backends.tensorflow.namespace import TensorFlowArrays, with_shape
from keras_pooling.ops.core.arrays import Array, Arrays, Size
from keras_pooling.ops.core.sampling import SamplingArrays

_TAPS_AT_ONCE = 16
"""The number of taps in one gather, which takes this many times the memory of the result."""


class TensorFlowSampling(TensorFlowArrays, SamplingArrays):
    def matmul(self, a: Array, b: Array) -> Array:
        if self.context.sees_accelerator and not self.context.may_be_converted:
            # A GPU would round a float32 product to TF32.
            return tf.cast(tf.matmul(tf.cast(a, tf.float64), tf.cast(b, tf.float64)), a.dtype)
        return tf.matmul(a, b)

    def weighted_rows(self, rows: Array, cells: Array, weights: Array) -> Array:
        if self.under_xla:
            return super().weighted_rows(rows, cells, weights)
        if (
            self.context.may_be_converted
            or self.context.sees_accelerator
            or 0 in (*rows.shape, *cells.shape)
        ):
            return by_gathers(self, rows, cells, weights)
        return by_matrix(self, rows, cells, weights)

    def weighted_levels(self, levels: Sequence[Array], cells: Array, weights: Array) -> Array:
        is_empty = 0 in (*cells.shape, *levels[0].shape)
        if (
            len(levels) == 1
            or is_empty
            or self.under_xla
            or self.context.may_be_converted
            or self.context.sees_accelerator
        ):
            return super().weighted_levels(levels, cells, weights)
        return on_levels(self, levels, cells, weights)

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
            # Without this dependency, a graph would start computing all terms at once.
            with tf.control_dependencies([total]):
                total = total + term(number)
        return total

    def can_loop_on_values(self, x: Array) -> bool:
        # Exports are excluded because the converters do not support `searchsorted`.
        return not (self.context.sees_accelerator or self.context.export)

    def linear_sum(
        self, term: Callable[..., Array], count: Array, x: Array, constants: Any
    ) -> Array:
        if tf.executing_eagerly():
            return super().linear_sum(term, count, x, constants)

        # TensorFlow's own gradient of a `while_loop` needs a bound on the number of iterations
        # under XLA, and does not support forward mode.
        @tapes.custom_gradient
        def total(x: Array) -> tuple[Array, Callable[[Array], Array]]:
            def transposed(number: Any, dy: Array, kept: Any) -> Array:
                zeros = tf.zeros_like(kept[0])
                return tapes.vjp(lambda x: term(number, x, kept[1]), [zeros], dy)[0]

            def gradient(dy: Array) -> Array:
                given = count, (x, constants)
                steps, kept = tf.nest.pack_sequence_as(
                    given, tapes.in_current_graph(tf.nest.flatten(given))
                )
                return self.linear_sum(transposed, steps, tapes.dense_with_shape(dy, y.shape), kept)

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


def by_gathers(xp: SamplingArrays, rows: Array, cells: Array, weights: Array) -> Array:
    """Computes `weighted_rows` with gathers, using only ops that ONNX and LiteRT also have."""
    (batch, count, taps), (_, size, channels) = xp.shape(cells), xp.shape(rows)
    rows, cells = xp.reshape(rows, (batch * size, channels)), _flat(xp, cells, size)

    def term(number: int) -> Array:
        part = slice(number * _TAPS_AT_ONCE, (number + 1) * _TAPS_AT_ONCE)
        taken = tf.gather(rows, cells[:, :, part])
        if xp.context.sees_accelerator:  # a GPU would round `matmul` to TF32
            return tf.reduce_sum(tf.expand_dims(weights[:, :, part], 3) * taken, 2)
        return tf.matmul(tf.expand_dims(weights[:, :, part], 2), taken)

    y = xp.reshape(xp.sum_of(term, -(-taps // _TAPS_AT_ONCE)), (batch, count, channels))
    return y if xp.context.runtime else xp.where(weights[:, :, :1] > 0, y, 0)


def by_matrix(xp: Arrays, rows: Array, cells: Array, weights: Array) -> Array:
    """Computes `weighted_rows` with a sparse matrix, which on a CPU is several times as fast."""
    (batch, count, taps), (_, size, channels) = xp.shape(cells), xp.shape(rows)
    sources, weights = (
        xp.reshape(a, (batch * count, taps)) for a in (_flat(xp, cells, size), weights)
    )
    targets = tf.where(weights[:, 0] > 0)
    sources, weights = (tf.gather(a, targets[:, 0]) for a in (sources, weights))
    pairs = tf.stack([tf.broadcast_to(targets, tf.shape(sources)), tf.cast(sources, tf.int64)], 2)
    shape = tf.stack([xp.asarray(batch * n, "int64") for n in (count, size)])
    matrix = tf.reshape(pairs, (-1, 2)), tf.reshape(weights, [-1]), shape
    y = _product(xp.reshape(rows, (batch * size, channels)), *matrix, transposed=False)
    return xp.reshape(y, (batch, count, channels))


def on_levels(xp: Arrays, levels: Sequence[Array], cells: Array, weights: Array) -> Array:
    """Computes `weighted_levels` by running `by_matrix` on each level, for the boxes that read it.

    That is faster than concatenating the levels first.
    """
    (batch, count, bins, taps), channels = xp.shape(cells), xp.shape(levels[0])[2]
    first, places, results = 0, [], []
    for x in levels:
        size = xp.shape(x)[1]
        corners = tf.cast(cells[:, :, 0, 0], tf.int64) - xp.asarray(first, "int64")
        own = tf.where((corners >= 0) & (corners < xp.asarray(size, "int64")))
        shift = own[:, 0, None, None] * xp.asarray(size, "int64") - xp.asarray(first, "int64")
        taken = tf.cast(tf.gather_nd(cells, own), tf.int64) + shift, tf.gather_nd(weights, own)
        rows = xp.reshape(x, (1, batch * size, channels))
        y = by_matrix(xp, rows, *(tf.reshape(each, (1, -1, taps)) for each in taken))
        results.append(xp.reshape(y, (xp.shape(own)[0], bins, channels)))
        places.append(tf.cast(own[:, 0] * xp.asarray(count, "int64") + own[:, 1], tf.int32))
        first = first + size
    return xp.reshape(tf.dynamic_stitch(places, results), (batch, count * bins, channels))


def _flat(xp: Arrays, cells: Array, size: Array) -> Array:
    return tf.cast(cells, xp.index) + tf.reshape(xp.arange(xp.shape(cells)[0]) * size, (-1, 1, 1))


def _product(rows: Array, *matrix: Array, transposed: bool) -> Array:
    """Multiplies `rows` by a sparse matrix, given as its indices, values and shape.

    The custom gradient is for `rows` only. TensorFlow's own would also compute the gradient of the
    matrix, which costs far more.
    """

    @tapes.custom_gradient
    def product(rows: Array, *matrix: Array) -> tuple[Array, Callable[[Array], list[Array]]]:
        def gradient(dy: Array) -> list[Array]:
            dx = _product(
                tf.convert_to_tensor(dy), *tapes.in_current_graph(matrix), transposed=not transposed
            )
            return [tf.ensure_shape(dx, rows.shape), *[None] * len(matrix)]

        return _multiplied(transposed, *map(tf.stop_gradient, (rows, *matrix))), gradient

    return product(rows, *matrix)


def _multiplied(
    transposed: bool, rows: Array, indices: Array, values: Array, shape: Array
) -> Array:
    """Multiplies `rows` by the sparse matrix in CSR format.

    The caller must stop gradients at the inputs, since TensorFlow cannot make one for a CSR matrix.
    """
    # A result with no row would crash the process, so one row is added here and dropped below.
    shape = shape + ([0, 1] if transposed else [1, 0])
    matrix = tf.raw_ops.SparseTensorToCSRSparseMatrix(
        indices=indices, values=values, dense_shape=shape
    )
    if transposed:
        matrix = tf.raw_ops.SparseMatrixTranspose(input=matrix, type=rows.dtype)
    return tf.raw_ops.SparseMatrixMatMul(a=matrix, b=rows)[:-1]
