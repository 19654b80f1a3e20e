"""Attaches gradients to the primitives. Each gradient is a primitive too, so all orders work."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from keras_pooling.ops.backends.tensorflow import buffers, stock_gradients, tapes, unstable
from keras_pooling.ops.core.arrays import Array
from keras_pooling.ops.core.primitives import Primitive
from keras_pooling.ops.core.windows import Windows
from keras_pooling.ops.engines import portable


def apply(
    engine: str, primitive: Primitive, windows: Windows, x: tf.Tensor, others: Sequence[Array]
) -> Sequence[tf.Tensor]:
    """Runs a primitive on the kernels. `others` are any winners, and then the runtime tables."""
    if not x.dtype.is_floating or (tf.executing_eagerly() and not unstable.has_active_tape()):
        return buffers.run(engine, primitive, windows, x, others)
    # Without a tape a gradient is unlikely, so the forward pass keeps no winners. If a gradient is
    # taken after all, it runs `ARGMAX` to find them.
    forward = primitive.differentiated if unstable.has_active_tape() else primitive
    winners: list[tf.Tensor] = []

    @tapes.custom_gradient
    def pool(x: tf.Tensor) -> Any:
        y, *found = buffers.run(engine, forward, windows, x, others)
        winners.extend(found)

        def gradient(dy: tf.Tensor) -> tf.Tensor:
            dy = tapes.dense_with_shape(dy, y.shape)
            if engine == "cuda":  # a gradient may arrive on the CPU
                with tf.device(y.backing_device):
                    dy = tf.identity(dy)
            kept = found
            if forward is Primitive.MAX:
                _, *kept = buffers.run(engine, Primitive.ARGMAX, windows, x, others)
            return apply(
                engine, primitive.transpose, windows, dy, tapes.in_current_graph([*kept, *others])
            )[0]

        return y, gradient

    y = pool(x)
    return [y, *winners] if primitive is Primitive.ARGMAX else [y]


def norms(windows: Windows, x: tf.Tensor) -> tf.Tensor:
    """Computes the 2-norms, and their gradient, on the `numba` kernels.

    Higher derivatives come from differentiating the norm's formula in stock ops.
    """

    def formula(x: tf.Tensor) -> tf.Tensor:
        return portable.run(stock_gradients.arrays(), Primitive.NORM, windows, [x], ())[0]

    def gradient_by_formula(x: tf.Tensor, dy: tf.Tensor) -> tf.Tensor:
        return tapes.vjp(formula, [x], dy)[0]

    @tapes.custom_gradient
    def pool(x: tf.Tensor) -> Any:
        (y,) = buffers.run("numba", Primitive.NORM, windows, x, ())

        def gradient(dy: tf.Tensor) -> tf.Tensor:
            cells, norms = tapes.in_current_graph([outer, y])

            @tapes.custom_gradient
            def kernel_gradient(x: tf.Tensor, dy: tf.Tensor) -> Any:
                (dx,) = buffers.run("numba", Primitive.NORM_GRADIENT, windows, dy, (norms, x))
                return dx, lambda direction: tapes.vjp(gradient_by_formula, [x, dy], direction)

            return kernel_gradient(cells, tapes.dense_with_shape(dy, y.shape))

        return y, gradient

    # `gradient` reads `outer`, since an enclosing tape watches it and a branch can capture it.
    (outer,) = tapes.in_current_graph([x])
    return pool(outer)
