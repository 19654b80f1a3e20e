"""Attaches a custom gradient to a function, and provides the functions that such gradients use."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from keras_pooling.ops.backends.tensorflow import unstable


def custom_gradient(function: Callable[..., Any]) -> Callable[..., Any]:
    """As `tf.custom_gradient`, but forward mode also uses the custom gradient in a graph.

    With `tf.custom_gradient` in a graph, forward mode differentiates the ops inside `function`.
    """

    def in_a_v1_graph(*args: tf.Tensor) -> Any:
        """Wraps `function` so that its gradient accepts `variables` and returns None for each.

        In a `tf.compat.v1` graph, TensorFlow also requests a gradient for every variable that a
        tensor captured by `function` depends on.
        """
        y, gradient = function(*args)

        def with_variables(*dy: tf.Tensor, variables: Sequence[tf.Variable] = ()) -> Any:
            return (gradient(*dy), [None] * len(variables)) if variables else gradient(*dy)

        return y, with_variables

    def call(*args: tf.Tensor) -> Any:
        if not tf.compat.v1.executing_eagerly_outside_functions():
            return tf.custom_gradient(in_a_v1_graph)(*args)
        if tf.executing_eagerly() or unstable.obstacle() or not unstable.has_active_tape():
            return tf.custom_gradient(function)(*args)
        gradients = []

        def saving_gradient(*args: tf.Tensor) -> Any:
            y, gradient = function(*args)
            gradients.append(gradient)
            return y, gradient

        with unstable.hidden_from_tapes():
            y = tf.custom_gradient(saving_gradient)(*args)
        unstable.record(args, tf.nest.flatten(y), lambda *dy: tf.nest.flatten(gradients[0](*dy)))
        return y

    return call


def in_current_graph(arrays: Sequence[Any]) -> list[Any]:
    """Copies tensors, with `tf.identity`, into the graph in which a gradient is being built.

    The gradient of that gradient cannot read tensors from a graph further out.
    """
    in_graph = not tf.executing_eagerly()
    return [tf.identity(x) if in_graph and tf.is_tensor(x) else x for x in arrays]


def dense_with_shape(dy: Any, shape: Any) -> tf.Tensor:
    """Converts `dy` to a dense tensor of static shape `shape`, and raises if its shape differs."""
    dy = tf.convert_to_tensor(dy)
    dy.shape.assert_is_compatible_with(shape)
    return dy if dy.shape.is_subtype_of(tf.TensorShape(shape)) else tf.ensure_shape(dy, shape)


def vjp(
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
