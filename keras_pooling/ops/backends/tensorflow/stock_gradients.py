"""Attaches gradients to TensorFlow's stock ops, where its own would scatter or be wrong."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import tensorflow as tf

from keras_pooling.ops.backends.tensorflow import context
from keras_pooling.ops.backends.tensorflow.namespace import TensorFlowArrays
from keras_pooling.ops.backends.tensorflow.tapes import (
    custom_gradient,
    dense_with_shape,
    in_current_graph,
    vjp,
)
from keras_pooling.ops.core.arrays import Array
from keras_pooling.ops.core.primitives import Primitive
from keras_pooling.ops.core.work import Call, Pool
from keras_pooling.ops.engines import portable

Gradient: TypeAlias = Callable[[Call, tf.Tensor, tf.Tensor], tf.Tensor]
"""`gradient(call, x, dy)`. It recomputes the winners, since a saved gradient keeps only inputs."""


def arrays() -> TensorFlowArrays:
    """Returns the namespace for use inside a custom gradient.

    It sets `wants_gradient`, because no active tape shows there that a gradient is being taken.
    """
    return TensorFlowArrays(tf, context.of_call(None)._replace(wants_gradient=True))


def with_gradient(bind: Callable[[Call], Pool], gradient: Gradient, call: Call) -> Pool:
    """Returns `bind(call)` with `gradient` attached as its custom gradient."""
    traced = [t for t in call.runtime_tables if tf.is_tensor(t)]

    @custom_gradient
    def pool(x: tf.Tensor, *tensors: tf.Tensor) -> Any:
        given = iter(tensors)
        own = [next(given) if tf.is_tensor(t) else t for t in call.runtime_tables]

        def backward(dy: tf.Tensor, *_: Any) -> list[tf.Tensor | None]:
            xp, windows, (cells, *tables) = arrays(), call.work.windows, in_current_graph([x, *own])
            dy = dense_with_shape(
                dy, windows.shape(x.shape, windows.without_dynamic_sizes().output_sizes)
            )
            # The forward pass's dynamic sizes may belong to another graph, so read them again.
            if not windows.static:
                sizes = (xp.shape(each)[windows.first : windows.stop] for each in (cells, dy))
                windows = windows.with_sizes([size for pair in zip(*sizes) for size in pair])
            dx = gradient(Call(xp, call.work._replace(windows=windows), tables), cells, dy)
            return [dx, *[None] * len(tensors)]

        return list(bind(call._replace(runtime_tables=own))(x)), backward

    return lambda x: pool(x, *traced)


def of_maxima(first_order: Gradient, call: Call, x: tf.Tensor, dy: tf.Tensor) -> tf.Tensor:
    """Runs `first_order`, a gradient of maxima, and makes it differentiable in turn.

    Its own gradient gathers from the winning cell of each window.
    """

    @custom_gradient
    def to_winners(dy: tf.Tensor) -> Any:
        def from_winners(dx: tf.Tensor) -> tf.Tensor:
            return _linear(call, Primitive.GATHER, dense_with_shape(dx, x.shape), _winners(call, x))

        return first_order(call, x, dy), from_winners

    return to_winners(dy)


def general(call: Call, x: tf.Tensor, dy: tf.Tensor) -> tf.Tensor:
    """The gradient of the general form."""
    xp, work, tables = call
    by_slices = work.is_average and portable.transposes_by_slices(xp.context, work.windows)
    if portable.has_plain_gradient(xp.context, work.windows) and not by_slices:

        def pool(x: tf.Tensor) -> tf.Tensor:
            return portable.run(xp, work.primitive, work.windows, [x], tables)[0]

        return vjp(pool, [tf.stop_gradient(x)], dy)[0]
    return _linear(call, work.primitive.transpose, dy, () if work.is_average else _winners(call, x))


def _winners(call: Call, x: tf.Tensor) -> Sequence[Array]:
    xp, work, tables = call
    return portable.run(xp, Primitive.ARGMAX, work.windows, [tf.stop_gradient(x)], tables)[1:]


def _linear(call: Call, primitive: Primitive, x: tf.Tensor, winners: Sequence[Array]) -> tf.Tensor:
    """Runs a linear primitive, with the transposed primitive as its custom gradient.

    TensorFlow's own gradient would use a scatter.
    """
    xp, work, tables = call

    @custom_gradient
    def apply(x: tf.Tensor) -> Any:
        (y,) = portable.run(xp, primitive, work.windows, [x, *winners], tables)

        def gradient(dy: tf.Tensor) -> tf.Tensor:
            here = call._replace(runtime_tables=in_current_graph(tables))
            return _linear(
                here, primitive.transpose, dense_with_shape(dy, y.shape), in_current_graph(winners)
            )

        return y, gradient

    return apply(x)
