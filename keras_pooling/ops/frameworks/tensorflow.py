"""TensorFlow: kernels for eager tensors and training steps, stock ops for every other graph."""

import contextlib
import contextvars
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import record

from keras_pooling.ops import dtypes, engines, primitives
from keras_pooling.ops.arguments import refusal
from keras_pooling.ops.arrays import Array
from keras_pooling.ops.arrays.tensorflow import TENSORFLOW, TensorFlowArrays, device_type, under_xla
from keras_pooling.ops.frameworks import tensorflow_stock
from keras_pooling.ops.geometry.windows import Windows
from keras_pooling.ops.primitives import Primitive

_training = contextvars.ContextVar("training", default=False)

_UNSAVEABLE = (
    "This graph calls keras_pooling's kernels through Python, which a saved model cannot do. "
    "Export the model with training=False, or trace it under keras_pooling.use_engine('portable')."
)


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


def arrays(x: tf.Tensor) -> TensorFlowArrays:
    return TENSORFLOW


def site(x: tf.Tensor) -> engines.Site:
    if tf.executing_eagerly():
        device = device_type(x).lower()
        if device == "gpu":
            device = "cuda" if tf.test.is_built_with_cuda() else "this kind of GPU"
        return engines.Site(device, f"an eager TensorFlow tensor on {device}")
    unwise = None
    if not _training.get():
        unwise = "a graph outside a layer's training step may be exported"
    elif tf.distribute.has_strategy():
        unwise = "it runs under a distribution strategy"
    elif tf.config.get_visible_devices("GPU") or tf.config.get_visible_devices("TPU"):
        unwise = "the graph may run on an accelerator"
    barred = "XLA compiles stock ops only" if under_xla() else None
    return engines.Site("cpu", "a tensor in a TensorFlow graph", barred, unwise)


def run(
    primitive: Primitive, windows: Windows, operands: Sequence[Array], listings: Sequence[Array]
) -> Sequence[tf.Tensor]:
    x = operands[0]
    engine, _ = engines.choose(site(x), x.dtype.name, engines.requested())
    if engine != "portable":
        made = _differentiable(engine, primitive, windows, x, (*operands[1:], *listings))
    else:
        made = tensorflow_stock.run(primitive, windows, operands, listings)
    shape, _ = primitives.results(primitive, windows, x.shape, x.dtype.name)
    return [TENSORFLOW.with_shape(result, shape) for result in made]


def _differentiable(
    engine: str, primitive: Primitive, windows: Windows, x: tf.Tensor, others: Sequence[Array]
) -> Sequence[tf.Tensor]:
    """A primitive on the kernels. `others` are the winners, if it reads any, and the listings."""
    if not x.dtype.is_floating or (tf.executing_eagerly() and not record.could_possibly_record()):
        return _kernel(engine, primitive, windows, x, others)
    winners: list[tf.Tensor] = []

    @tf.custom_gradient
    def apply(x: tf.Tensor) -> Any:
        keeping = Primitive.ARGMAX if primitive is Primitive.MAX else primitive
        y, *found = _kernel(engine, keeping, windows, x, others)
        winners.extend(found)

        def gradient(dy: tf.Tensor) -> tf.Tensor:
            dy = tf.convert_to_tensor(dy)
            y.shape.assert_is_compatible_with(dy.shape)
            return _differentiable(engine, primitive.transpose, windows, dy, (*found, *others))[0]

        return y, gradient

    y = apply(x)
    return [y, *winners] if primitive is Primitive.ARGMAX else [y]


def _kernel(
    engine: str, primitive: Primitive, windows: Windows, x: tf.Tensor, others: Sequence[Array]
) -> Sequence[tf.Tensor]:
    if tf.executing_eagerly():
        return _eager(engine, primitive, windows, (x, *others))
    tf.compat.v1.get_default_graph().mark_as_unsaveable(_UNSAVEABLE)

    def callback(sizes: tf.Tensor, *args: tf.Tensor) -> Sequence[tf.Tensor]:
        known = zip(windows.axes, sizes.numpy().tolist())
        axes = tuple(axis._replace(size=n, length=m) for axis, (n, m) in known)
        return _eager(engine, primitive, windows._replace(axes=axes), args)

    sizes = tf.cast(tf.convert_to_tensor([axis[1:3] for axis in windows.axes], tf.int64), tf.int64)
    shape, types = primitives.results(primitive, windows, x.shape, x.dtype.name)
    args = [tf.stop_gradient(TENSORFLOW.asarray(a)) for a in (sizes, x, *others)]
    made = tf.py_function(callback, args, [tf.as_dtype(dtype) for dtype in types])
    return [TENSORFLOW.with_shape(result, shape) for result in made]


def _eager(
    engine: str, primitive: Primitive, windows: Windows, args: Sequence[Array]
) -> Sequence[tf.Tensor]:
    count = 1 + primitive.reads_winners
    if engine == "cuda":
        return _on_gpu(primitive, windows, args[:count], args[count:])
    host = [_to_numpy(a) if tf.is_tensor(a) else a for a in args]
    made = engines.load(engine).run(primitive, windows, host[:count], host[count:])
    return [_from_numpy(result) for result in made]


def _to_numpy(x: tf.Tensor) -> np.ndarray:
    if x.dtype == tf.bfloat16:  # the buffer protocol has no such type
        return _to_numpy(tf.bitcast(x, tf.uint16)).view(dtypes.numpy_dtype("bfloat16"))
    return np.asarray(memoryview(x))


def _from_numpy(x: np.ndarray) -> tf.Tensor:
    # TensorFlow aborts on borrowed memory that is not aligned like its own.
    if x.nbytes < 2**16 or x.ctypes.data % 64 or not x.flags.c_contiguous:
        return tf.constant(x)
    if x.dtype.kind not in "fiub":
        return tf.bitcast(_from_numpy(x.view(np.uint16)), tf.bfloat16)
    return tf.experimental.dlpack.from_dlpack(x.__dlpack__())


def _on_gpu(
    primitive: Primitive, windows: Windows, operands: Sequence[Array], listings: Sequence[Array]
) -> Sequence[tf.Tensor]:
    from keras_pooling.ops.engines import cuda

    device = operands[0].backing_device

    def describe(x: Array) -> cuda.Buffer:
        with tf.device(device):  # TensorFlow keeps int32 on the host; other types stay put
            moved = tf.identity(tf.bitcast(x, tf.float32) if x.dtype == tf.int32 else x)
        capsule = tf.experimental.dlpack.to_dlpack(moved)
        return cuda.Buffer(cuda.capsule_pointer(capsule), tuple(x.shape), x.dtype.name, capsule)

    buffers = [describe(x) for x in operands]
    tables = [t.numpy() if tf.is_tensor(t) else t for t in listings]
    # TensorFlow does not disclose its stream, so both sides wait for the device.
    tf.test.experimental.sync_devices()
    queue = cuda.Queue(cuda.device_of(buffers[0]), 0)
    made = cuda.run(queue, primitive, windows, buffers, tables)
    queue.wait()
    return [
        tf.bitcast(tf.experimental.dlpack.from_dlpack(b.owner.__dlpack__()), tf.as_dtype(b.dtype))
        for b in made
    ]
