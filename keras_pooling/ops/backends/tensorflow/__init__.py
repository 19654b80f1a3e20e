"""The TensorFlow backend. Eager calls run the kernels directly, and graphs use a custom op."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from keras_pooling.ops.backends.tensorflow import context, derivatives
from keras_pooling.ops.backends.tensorflow.forms import FORMS
from keras_pooling.ops.backends.tensorflow.namespace import TensorFlowArrays, with_shape
from keras_pooling.ops.backends.tensorflow.sampling import TensorFlowSampling
from keras_pooling.ops.core import primitives
from keras_pooling.ops.core.arguments import argument_error
from keras_pooling.ops.core.arrays import Array, Arrays
from keras_pooling.ops.core.context import Mode
from keras_pooling.ops.core.primitives import Primitive
from keras_pooling.ops.core.protocols import Route
from keras_pooling.ops.core.windows import Windows
from keras_pooling.ops.geometry.tables import drawn_ahead
from keras_pooling.ops.routing.forms import plan


def adopt(x: Any) -> tf.Tensor:
    if isinstance(x, tf.RaggedTensor | tf.SparseTensor):
        raise argument_error("inputs", "must be a dense tensor", x, TypeError)
    x = x if isinstance(x, tf.Tensor) else tf.convert_to_tensor(x)
    if x.shape.rank is None:
        raise argument_error("inputs", "must have a known number of axes: use `tf.ensure_shape`", x)
    return x


def arrays(x: tf.Tensor) -> Arrays:
    return TensorFlowArrays(tf, context.of_call(x))


def sampling_arrays(xp: Arrays) -> TensorFlowSampling:
    return TensorFlowSampling(tf, xp.context)


def padded(rows: tf.RaggedTensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Pads a ragged batch, and returns it with the mask of its real elements."""
    # Every axis keeps at least one cell, so that a batch of empty rows can be pooled too.
    shape = tf.maximum(rows.bounding_shape(), [0, *[1] * (rows.shape.rank - 1)])
    real = tf.ones_like(rows, tf.bool)
    dense, mask = (with_shape(x.to_tensor(shape=shape), rows.shape) for x in (rows, real))
    return dense, mask


def run(
    xp: TensorFlowArrays,
    route: Route,
    primitive: Primitive,
    windows: Windows,
    operands: Sequence[Array],
    runtime_tables: Sequence[Array],
) -> Sequence[Array]:
    x, others = operands[0], (*operands[1:], *runtime_tables)
    if route.engine == "portable":
        drawn, tables = drawn_ahead(xp, windows, runtime_tables)
        made = plan(FORMS, xp, primitive, drawn, x, tables, route).pool(*operands)
    elif primitive is Primitive.NORM:
        made = [derivatives.norms(windows, x)]
    else:
        made = derivatives.apply(route.engine, primitive, windows, x, others)
    if xp.context.mode is Mode.EAGER:
        return made
    shape, _ = primitives.results(primitive, windows, x.shape, x.dtype.name)
    return [with_shape(result, shape) for result in made]
