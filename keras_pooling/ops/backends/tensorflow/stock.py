"""The portable engine on TensorFlow, with its pooling ops' faults mended."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from keras_pooling.ops.backends import stencils
from keras_pooling.ops.backends.tensorflow.namespace import TENSORFLOW as xp
from keras_pooling.ops.backends.tensorflow.unstable import exporting_onnx, under_xla
from keras_pooling.ops.core import dtypes
from keras_pooling.ops.core.arrays import Array
from keras_pooling.ops.core.primitives import Primitive
from keras_pooling.ops.core.windows import Windows
from keras_pooling.ops.engines import portable
from keras_pooling.ops.geometry import sliding
from keras_pooling.ops.geometry.tables import tables_of


def run(
    primitive: Primitive, windows: Windows, operands: Sequence[Array], listings: Sequence[Array]
) -> Sequence[tf.Tensor]:
    x = operands[0]
    if primitive is Primitive.MAX and x.dtype.is_floating:
        return [tf.cast(_maxima(xp.ordered(x), windows, listings), x.dtype)]
    if primitive is Primitive.SUM and x.dtype.is_floating and _may_overhang(windows):
        return [_overhanging_average(x, windows)]
    if primitive is Primitive.SUM:
        return [_average(x, windows, listings)]
    return portable.run(xp, primitive, windows, operands, listings)


def _has_op(x: Array, windows: Windows) -> bool:
    fits = x.dtype == tf.float32 and x.shape.rank == windows.rank + 2 and 0 not in x.shape
    padding = stencils.named_padding(windows)
    if padding == "same":  # ONNX Runtime comes to negative padding where windows leave gaps
        axes: Any = windows.axes
        fits = fits and all(a.static or a.rule.stride <= a.rule.size for a in axes)
    return fits and padding is not None


def _pool(pool: Callable[..., Array], x: Array, windows: Windows) -> Array:
    rank, padding = windows.rank, str(stencils.named_padding(windows)).upper()
    rules: list[Any] = [axis.rule for axis in windows.axes]
    if windows.first == 2:  # the CPU kernels are channels-last only
        x = tf.transpose(x, [0, *range(2, rank + 2), 1])
    sizes, strides = [r.size for r in rules], [r.stride for r in rules]
    if rank < 3 or under_xla() or exporting_onnx():
        y = pool(x, sizes, strides, padding)
    else:  # LiteRT has no 3-D pooling, so planes are pooled first and then the depth
        batch, depth, *plane, channels = xp.shape(x)
        _, *pooled = windows.lengths
        y = xp.reshape(x, (batch * depth, *plane, channels))
        y = pool(y, sizes[1:], strides[1:], padding)
        y = xp.reshape(y, (batch, depth, pooled[0] * pooled[1], channels))
        y = pool(y, [sizes[0], 1], [strides[0], 1], padding)
        y = xp.reshape(y, (batch, *windows.lengths, channels))
    return tf.transpose(y, [0, rank + 1, *range(1, rank + 1)]) if windows.first == 2 else y


def _average(x: tf.Tensor, windows: Windows, listings: Sequence[Array]) -> tf.Tensor:
    dtype = dtypes.averaged(x.dtype.name)
    x = tf.cast(x, dtypes.widened(dtype))
    plain = windows.divisor is None and not stencils.counts_padding(windows)
    if plain and _has_op(x, windows):
        return tf.cast(_pool(tf.nn.avg_pool, x, windows), dtype)
    return tf.cast(portable.averages(xp, x, windows, tables_of(xp, windows, listings)), dtype)


def _maxima(x: tf.Tensor, windows: Windows, listings: Sequence[Array]) -> tf.Tensor:
    """TensorFlow's own maxima wherever they are right, for they are much faster than selects."""
    stock = _has_op(x, windows)
    static = all(axis.static for axis in windows.axes) and not any(map(tf.is_tensor, listings))

    def exact(x: tf.Tensor, windows: Windows, winners: bool) -> tf.Tensor:
        return portable.maxima(xp, x, windows, tables_of(xp, windows, listings), winners)[-1]

    def quick(x: tf.Tensor) -> tf.Tensor:
        if stock:
            return _pool(tf.nn.max_pool, x, windows)
        return portable.finite_maxima(xp, x, windows, tables_of(xp, windows, listings))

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
    return stencils.named_padding(windows) == "same" and any(
        axis.rule.size > (max(axis.size, 4) if axis.static else 4) for axis in axes
    )


def _overhanging_average(x: tf.Tensor, windows: Windows) -> tf.Tensor:
    """The stock op, which exports as one, with the gradient of plain sums."""

    @tf.custom_gradient
    def pool(x: tf.Tensor) -> Any:
        def gradient(dy: tf.Tensor) -> tf.Tensor:
            own = _reread(x, windows)
            wide = xp.cast(tf.stop_gradient(x), dtypes.widened(x.dtype.name))
            with tf.GradientTape() as tape:
                tape.watch(wide)
                y = tf.cast(portable.averages(xp, wide, own, tables_of(xp, own, ())), x.dtype)
            return tf.cast(tf.convert_to_tensor(tape.gradient(y, wide, dy)), x.dtype)

        return _average(x, windows, ()), gradient

    return pool(x)


def _reread(x: tf.Tensor, windows: Windows) -> Windows:
    """Reads open sizes anew, because a saved gradient can capture only the input."""
    if all(axis.static for axis in windows.axes):
        return windows
    rules: Any = tuple(axis.rule for axis in windows.axes)
    sizes = xp.shape(x)[windows.first : windows.stop]
    return windows._replace(axes=sliding.axes(xp, rules, sizes))
