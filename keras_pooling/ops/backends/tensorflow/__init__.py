"""TensorFlow. Kernels serve eager tensors, training and Keras's loops; stock ops the rest."""

import contextlib
import contextvars
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from keras_pooling.ops import engines
from keras_pooling.ops.backends.probing import in_keras_loop
from keras_pooling.ops.backends.tensorflow import buffers, derivatives, stock, unstable
from keras_pooling.ops.backends.tensorflow.namespace import TENSORFLOW, device_type
from keras_pooling.ops.core import primitives
from keras_pooling.ops.core.arguments import refusal
from keras_pooling.ops.core.arrays import Array, Arrays
from keras_pooling.ops.core.primitives import Primitive
from keras_pooling.ops.core.protocols import Site
from keras_pooling.ops.core.windows import Windows

_training = contextvars.ContextVar("training", default=False)


@contextlib.contextmanager
def training_step() -> Iterator[None]:
    """Marks what is traced inside as part of a training step, which no one exports by accident."""
    token = _training.set(True)
    try:
        yield
    finally:
        _training.reset(token)


def adopt(x: Any) -> tf.Tensor:
    if isinstance(x, tf.RaggedTensor | tf.SparseTensor):
        raise refusal("inputs", "must be a dense tensor", x, TypeError)
    x = tf.convert_to_tensor(x)
    if x.shape.rank is None:
        raise refusal("inputs", "must have a known number of axes: use `tf.ensure_shape`", x)
    return x


def arrays(x: tf.Tensor) -> Arrays:
    return TENSORFLOW


def site(x: tf.Tensor) -> Site:
    unwise: str | None = None
    if tf.executing_eagerly():
        device = device_type(x).lower()
        if device == "gpu":
            device = "cuda" if tf.test.is_built_with_cuda() else "this kind of GPU"
        what = f"an eager TensorFlow tensor on {device}"
        if device != "cuda" or unstable.obstacle():
            return Site(device, what, unstable.obstacle())
        unwise = (
            "TensorFlow keeps nearly all of a GPU's memory, and the kernels' results are CuPy's"
        )
        return Site(device, what, buffers.renumbered(), unwise, buffers.gpu_of(x))
    if not (_training.get() or in_keras_loop()):
        unwise = "a graph outside training and Keras's own loops may be exported"
    elif tf.distribute.has_strategy():
        unwise = "it runs under a distribution strategy"
    elif tf.config.get_visible_devices("GPU") or tf.config.get_visible_devices("TPU"):
        unwise = "the graph may run on an accelerator"
    barred = unstable.obstacle() or (
        "XLA compiles stock ops only" if unstable.under_xla() else None
    )
    return Site("cpu", "a tensor in a TensorFlow graph", barred, unwise)


def run(
    primitive: Primitive,
    windows: Windows,
    operands: Sequence[Array],
    runtime_tables: Sequence[Array],
) -> Sequence[tf.Tensor]:
    x = operands[0]
    engine, _ = engines.choose(site(x), x.dtype.name, engines.requested())
    made: Sequence[tf.Tensor]
    if primitive is Primitive.NORM and engine == "numba":
        made = [derivatives.norms(windows, x)]
    elif engine != "portable" and not primitive.is_norm:
        made = derivatives.apply(engine, primitive, windows, x, (*operands[1:], *runtime_tables))
    else:
        made = stock.run(primitive, windows, operands, runtime_tables)
    shape, _ = primitives.results(primitive, windows, x.shape, x.dtype.name)
    return [TENSORFLOW.with_shape(result, shape) for result in made]
