"""Maxima of floats in TensorFlow's own ops, and their gradients.

`MaxPool` drops NaN, and gives the lowest float for `-inf`. On the CPU, one sum tells whether the
input has either, and a branch then takes selects instead. On a GPU a branch would wait for the
device, so the op's result is corrected by arithmetic. XLA's maxima drop only NaN.
"""

from collections.abc import Callable, Sequence

import ml_dtypes
import numpy as np
import tensorflow as tf

from keras_pooling.ops.backends.tensorflow import pooling_ops, tapes
from keras_pooling.ops.backends.tensorflow.namespace import TensorFlowArrays
from keras_pooling.ops.core.arrays import Array
from keras_pooling.ops.core.windows import Windows
from keras_pooling.ops.engines import portable
from keras_pooling.ops.engines.portable import by_axis, whole
from keras_pooling.ops.geometry import stock_windows
from keras_pooling.ops.geometry.tables import tables_of


def is_reduction(xp: TensorFlowArrays, windows: Windows) -> bool:
    """Whether `reduce_max` serves. To skip NaN it would need a select, which no quantiser takes."""
    return xp.prefers_own_maxima and stock_windows.is_global(windows) and not windows.skip_nans


def values(
    xp: TensorFlowArrays, x: tf.Tensor, windows: Windows, runtime_tables: Sequence[Array]
) -> tf.Tensor:
    def by_selects(x: tf.Tensor) -> tf.Tensor:
        return portable.maxima(xp, x, windows, tables_of(xp, windows, runtime_tables), False)[0]

    def by_reduction(own_maxima: Callable[[tf.Tensor], tf.Tensor]) -> tf.Tensor:
        if xp.under_xla and not windows.skip_nans:
            return portable.with_nans(xp, own_maxima, x)
        return own_maxima(_comparable(xp, x, windows))

    if 0 in x.shape or xp.context.runtime:
        return by_selects(x)
    if is_reduction(xp, windows):
        return by_reduction(lambda x: whole.maxima(xp, x, windows))
    if _has_op(xp, x, windows):
        if xp.under_xla:
            return by_reduction(lambda x: _by_op(xp, x, windows))
        if windows.skip_nans:
            return _by_op(xp, x, windows)
        if xp.context.sees_accelerator:
            return _by_op(xp, x, windows, corrected=True)
        y = _by_op(xp, x, windows)
        # tf2onnx forgets the shape of what a branch captures.
        return tf.cond(_is_finite(x), lambda: y, lambda: by_selects(tf.ensure_shape(x, x.shape)))
    fuses_slices = xp.under_xla and portable.has_plain_gradient(xp, windows)
    if fuses_slices or not by_axis.has_maxima(windows):
        return by_selects(x)
    tables = tables_of(xp, windows, runtime_tables)
    return by_reduction(lambda x: by_axis.maxima(xp, x, windows, tables))


def gradient(
    xp: TensorFlowArrays,
    x: tf.Tensor,
    dy: tf.Tensor,
    windows: Windows,
    runtime_tables: Sequence[Array],
    by_selects: Callable[[], tf.Tensor],
) -> tf.Tensor:
    """The gradient of `values`. It repeats some of those ops, which Grappler merges."""
    if 0 in x.shape:
        return by_selects()
    if is_reduction(xp, windows):
        found = whole.winners(xp, x, whole.maxima(xp, x, windows), windows)
        return whole.scatter_add(xp, dy, found, windows)
    if xp.under_xla:  # its own gradient moves twice the bytes
        return by_selects()
    if not _has_op(xp, x, windows):
        x, tables = _comparable(xp, x, windows), tables_of(xp, windows, runtime_tables)
        dx = by_axis.gradient(xp, x, xp.ordered(dy), windows, tables)
        return by_selects() if dx is None else tf.cast(dx, dy.dtype)
    on_accelerator = xp.context.sees_accelerator
    x = _comparable(xp, x, windows) if on_accelerator else x
    (dx,) = tapes.pulled_back(lambda x: _by_op(xp, x, windows), [x], dy)
    # oneDNN gives the gradient of a window with nothing above the lowest float to its padding.
    return dx if on_accelerator else tf.cond(_is_finite(x), lambda: dx, by_selects)


def _comparable(xp: TensorFlowArrays, x: tf.Tensor, windows: Windows) -> tf.Tensor:
    return xp.where(xp.isnan(x), -np.inf, x) if windows.skip_nans else x


def _is_finite(x: tf.Tensor) -> tf.Tensor:
    """Whether all cells are finite, and none is likely to be the lowest float."""
    return tf.abs(tf.reduce_sum(x)) < float(ml_dtypes.finfo(x.dtype.as_numpy_dtype).max) / 2


def _has_op(xp: TensorFlowArrays, x: tf.Tensor, windows: Windows) -> bool:
    """Whether `MaxPool` serves. A cell of explicit padding can be a copy of its neighbour."""
    if pooling_ops.take(x, windows):
        return True
    axes = stock_windows.explicit(windows)
    if not (axes and xp.prefers_slices()) or any(max(a.before, a.after) > 1 for a in axes):
        return False
    return pooling_ops.take(x, stock_windows.without_padding(windows))


def _by_op(
    xp: TensorFlowArrays, x: tf.Tensor, windows: Windows, corrected: bool = False
) -> tf.Tensor:
    if not pooling_ops.take(x, windows):
        amounts = [(axis.before, axis.after) for axis in stock_windows.explicit(windows) or ()]
        x = tf.pad(x, windows.shape([(0, 0)] * x.shape.rank, amounts), "SYMMETRIC")
        windows = stock_windows.without_padding(windows)

    def pooling(x: tf.Tensor, windows: Windows) -> tf.Tensor:
        y = pooling_ops.pool(xp, tf.nn.max_pool, x, windows)
        return y * _correction(xp, x, windows) if corrected else y

    return pooling_ops.channels_last(pooling, x, windows)


def _correction(xp: TensorFlowArrays, x: tf.Tensor, windows: Windows) -> tf.Tensor:
    """NaN for a window with a NaN, 2 for one of infinities alone, and otherwise 1.

    Twice the lowest float is `-inf`.
    """
    largest = float(ml_dtypes.finfo(x.dtype.as_numpy_dtype).max)
    marks = tf.abs(largest / x)  # at least 1 for a finite cell, and 0 for an infinity
    return 2 - tf.sign(pooling_ops.pool(xp, tf.nn.avg_pool, marks, windows))
