"""Computes maxima of floats with TensorFlow's `MaxPool`, and corrects them for NaN and `-inf`.

`MaxPool` ignores NaN, and returns the lowest finite float for a window of `-inf`. On the CPU, the
sum of the input shows whether it contains either value. If so, a `tf.cond` computes the maxima with
selects instead. On a GPU, `tf.cond` would wait for the device, so the op's result is corrected by
arithmetic. Under XLA, `-inf` is handled correctly and only NaN is ignored.
"""

from collections.abc import Callable

import ml_dtypes
import tensorflow as tf

from keras_pooling.ops.backends.tensorflow import pooling_ops
from keras_pooling.ops.core.context import Context
from keras_pooling.ops.core.windows import Windows
from keras_pooling.ops.core.work import Call, Work
from keras_pooling.ops.geometry import stock_windows


def has_op(context: Context, work: Work) -> bool:
    """Whether `MaxPool` can compute these maxima.

    Explicit padding of at most one cell on each side is allowed: `by_op` fills that cell with a
    copy of its neighbour, which does not change the maximum.
    """
    if pooling_ops.supports(work):
        return True
    axes = stock_windows.explicit(work.windows)
    if not axes or context.may_be_converted or any(max(a.before, a.after) > 1 for a in axes):
        return False
    return pooling_ops.supports(work._replace(windows=stock_windows.without_padding(work.windows)))


def by_op(call: Call, x: tf.Tensor, corrected: bool = False) -> tf.Tensor:
    xp, windows = call.xp, call.work.windows
    if not pooling_ops.supports(call.work):
        amounts = [(axis.before, axis.after) for axis in stock_windows.explicit(windows) or ()]
        x = tf.pad(x, windows.shape([(0, 0)] * x.shape.rank, amounts), "SYMMETRIC")
        windows = stock_windows.without_padding(windows)

    def pooling(x: tf.Tensor, windows: Windows) -> tf.Tensor:
        y = pooling_ops.pool(xp, tf.nn.max_pool, x, windows)
        if not corrected:
            return y
        # A mark is at least 1 for a finite cell, and 0 for an infinity. So the factor is NaN for a
        # window with a NaN, 2 for one of infinities alone, and otherwise 1. Doubling the lowest
        # float restores `-inf`.
        marks = tf.abs(_largest(x) / x)
        return y * (2 - tf.sign(pooling_ops.pool(xp, tf.nn.avg_pool, marks, windows)))

    return pooling_ops.channels_last(pooling, x, windows)


def if_finite(x: tf.Tensor, result: tf.Tensor, otherwise: Callable[[], tf.Tensor]) -> tf.Tensor:
    """Returns `result`, or `otherwise()` if `x` may hold NaN, an infinity or the lowest float."""
    return tf.cond(tf.abs(tf.reduce_sum(x)) < _largest(x) / 2, lambda: result, otherwise)


def _largest(x: tf.Tensor) -> float:
    return float(ml_dtypes.finfo(x.dtype.as_numpy_dtype).max)
