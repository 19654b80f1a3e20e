"""Attaches gradients to the primitives. Each is a primitive too, so they go to every order."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from keras_pooling.ops.backends.tensorflow import buffers, unstable
from keras_pooling.ops.core.arrays import Array
from keras_pooling.ops.core.primitives import Primitive
from keras_pooling.ops.core.windows import Windows


def apply(
    engine: str, primitive: Primitive, windows: Windows, x: tf.Tensor, others: Sequence[Array]
) -> Sequence[tf.Tensor]:
    """A primitive on the kernels. `others` are the winners, if it reads any, and the listings."""
    if not x.dtype.is_floating or (tf.executing_eagerly() and not unstable.recording()):
        return buffers.run(engine, primitive, windows, x, others)
    winners: list[tf.Tensor] = []

    @tf.custom_gradient
    def pool(x: tf.Tensor) -> Any:
        y, *found = buffers.run(engine, primitive.differentiated, windows, x, others)
        winners.extend(found)

        def gradient(dy: tf.Tensor) -> tf.Tensor:
            dy = tf.convert_to_tensor(dy)
            y.shape.assert_is_compatible_with(dy.shape)
            return apply(engine, primitive.transpose, windows, dy, (*found, *others))[0]

        return y, gradient

    y = pool(x)
    return [y, *winners] if primitive is Primitive.ARGMAX else [y]
