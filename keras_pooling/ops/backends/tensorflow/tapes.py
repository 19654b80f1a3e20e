"""What the body of a custom gradient needs."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf


def shaped(dy: Any, shape: Any) -> tf.Tensor:
    """A gradient as a dense tensor that is known to have its result's shape, or a refusal."""
    dy = tf.convert_to_tensor(dy)
    dy.shape.assert_is_compatible_with(shape)
    return dy if dy.shape.is_subtype_of(tf.TensorShape(shape)) else tf.ensure_shape(dy, shape)


def pulled_back(
    function: Callable[..., tf.Tensor], inputs: Sequence[tf.Tensor], dy: tf.Tensor
) -> list[tf.Tensor]:
    """The gradients of `function(*inputs)`, for use inside a custom gradient."""
    with tf.GradientTape() as tape:
        tape.watch(inputs)
        y = function(*inputs)
    found = tape.gradient(y, inputs, dy)
    if found[0] is None:  # while forward mode calls a gradient, no new tape records
        symbolic = tf.function(lambda xs, dy: tf.gradients(function(*xs), xs, dy), autograph=False)
        found = symbolic(inputs, dy)
    return [tf.convert_to_tensor(gradient) for gradient in found]
