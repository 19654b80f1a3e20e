"""The portable engine on TensorFlow, with its pooling ops' faults mended."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from keras_pooling.ops import dtypes
from keras_pooling.ops.arrays import Array
from keras_pooling.ops.arrays.tensorflow import TENSORFLOW, under_xla
from keras_pooling.ops.engines import portable
from keras_pooling.ops.geometry import sliding
from keras_pooling.ops.geometry.windows import Windows
from keras_pooling.ops.primitives import Primitive


def run(
    primitive: Primitive, windows: Windows, operands: Sequence[Array], listings: Sequence[Array]
) -> Sequence[tf.Tensor]:
    x = operands[0]
    if primitive is Primitive.MAX and x.dtype.is_floating:
        return [tf.cast(_maxima(TENSORFLOW.ordered(x), windows, listings), x.dtype)]
    if primitive is Primitive.SUM and x.dtype.is_floating and _may_overhang(windows):
        return [_overhanging_average(x, windows)]
    return portable.run(TENSORFLOW, primitive, windows, operands, listings)


def _maxima(x: tf.Tensor, windows: Windows, listings: Sequence[Array]) -> tf.Tensor:
    """TensorFlow's own maxima wherever they are right, for they are much faster than selects."""
    xp, stock = TENSORFLOW, TENSORFLOW.has_stock_op(x, windows)
    static = all(axis.static for axis in windows.axes) and not any(map(tf.is_tensor, listings))

    def exact(x: tf.Tensor, windows: Windows, winners: bool) -> tf.Tensor:
        return portable.maxima(xp, x, windows, windows.tables(xp, listings), winners)[-1]

    def quick(x: tf.Tensor) -> tf.Tensor:
        if stock:
            return xp.stock_pool(tf.nn.max_pool, x, windows)
        return portable.finite_maxima(xp, x, windows, windows.tables(xp, listings))

    if under_xla() or not (stock or static) or 0 in x.shape:
        return exact(x, windows, False)

    @tf.custom_gradient
    def pool(x: tf.Tensor) -> Any:
        if stock and windows.skip_nans:
            y = quick(x)
        else:  # the op drops NaN and raises -inf; one sum finds out whether there is any
            y = tf.cond(
                tf.abs(tf.reduce_sum(x)) < np.inf,
                # tf2onnx forgets the shape of what a branch captures.
                lambda: quick(tf.ensure_shape(x, x.shape)),
                lambda: exact(tf.ensure_shape(x, x.shape), windows, False),
            )

        def gradient(dy: tf.Tensor) -> tf.Tensor:  # the op's own is wrong for ties in 3-D
            flat = _reread(x, windows)._replace(indexed=True)
            winners = exact(tf.stop_gradient(x), flat, True)
            return portable.place(xp, tf.convert_to_tensor(dy), flat, winners)

        return y, gradient

    return pool(x)


def _may_overhang(windows: Windows) -> bool:
    """Whether a "same" window may be longer than an axis and still leave out its last cell.

    Without oneDNN, the gradient of TensorFlow's average counts that cell in. It takes a window of
    at least 5.
    """
    axes: Any = windows.axes
    return sliding.named_padding(windows) == "same" and any(
        axis.rule.size > (max(axis.size, 4) if axis.static else 4) for axis in axes
    )


def _overhanging_average(x: tf.Tensor, windows: Windows) -> tf.Tensor:
    """The stock op, which exports as one, with the gradient of plain sums."""
    xp = TENSORFLOW

    @tf.custom_gradient
    def pool(x: tf.Tensor) -> Any:
        def gradient(dy: tf.Tensor) -> tf.Tensor:
            own = _reread(x, windows)
            wide = xp.cast(tf.stop_gradient(x), dtypes.widened(x.dtype.name))
            with tf.GradientTape() as tape:
                tape.watch(wide)
                y = tf.cast(portable.averages(xp, wide, own, own.tables(xp, ())), x.dtype)
            return tf.cast(tf.convert_to_tensor(tape.gradient(y, wide, dy)), x.dtype)

        return portable.run(xp, Primitive.SUM, windows, (x,), ())[0], gradient

    return pool(x)


def _reread(x: tf.Tensor, windows: Windows) -> Windows:
    """Reads open sizes anew, because a saved gradient can capture only the input."""
    if all(axis.static for axis in windows.axes):
        return windows
    rules: Any = tuple(axis.rule for axis in windows.axes)
    sizes = TENSORFLOW.shape(x)[windows.first : windows.stop]
    return windows._replace(axes=sliding.axes(TENSORFLOW, rules, sizes))
