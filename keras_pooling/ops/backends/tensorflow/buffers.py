"""Hands the memory of TensorFlow's tensors to an engine, eagerly or from inside a graph."""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from keras_pooling.ops import engines
from keras_pooling.ops.backends.tensorflow import unstable
from keras_pooling.ops.backends.tensorflow.context import device_of
from keras_pooling.ops.backends.tensorflow.namespace import with_shape
from keras_pooling.ops.core import dtypes, primitives
from keras_pooling.ops.core.arrays import Array
from keras_pooling.ops.core.primitives import Primitive
from keras_pooling.ops.core.windows import Windows

_ALIGNMENT = 64

_UNSAVEABLE = (
    "This graph calls keras_pooling's kernels, which a saved model cannot hold. "
    "Export the model with training=False, or trace it under keras_pooling.use_engine('portable')."
)


def run(
    engine: str, primitive: Primitive, windows: Windows, x: tf.Tensor, others: Sequence[Array]
) -> Sequence[tf.Tensor]:
    if tf.executing_eagerly():
        return _eager(engine, primitive, windows, (x, *others))
    unstable.forbid_saving(_UNSAVEABLE)

    shape, types = primitives.results(primitive, windows, x.shape, x.dtype.name)
    args = [tf.stop_gradient(a) for a in (x, *others)]
    sizes = tf.convert_to_tensor([] if windows.static else windows.all_sizes, tf.int64)
    if engine == "numba":
        from keras_pooling.ops.backends.tensorflow import native

        # The op may not be registered yet: the first traced call can be the gradient of an eager
        # call.
        native.register()
        made = native.call(primitive, windows, args, sizes, types)
    else:

        def callback(sizes: tf.Tensor, *args: tf.Tensor) -> Sequence[tf.Tensor]:
            known = windows if windows.static else windows.with_sizes(sizes.numpy().tolist())
            return _eager(engine, primitive, known, args)

        made = tf.py_function(callback, [sizes, *args], [tf.as_dtype(dtype) for dtype in types])
    return [with_shape(result, shape) for result in made]


def _eager(
    engine: str, primitive: Primitive, windows: Windows, args: Sequence[Array]
) -> Sequence[tf.Tensor]:
    count = primitive.operands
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
    if not x.size or x.ctypes.data % _ALIGNMENT or not x.flags.c_contiguous:
        return tf.constant(x)
    if x.dtype.kind not in "fiub":
        return tf.bitcast(_from_numpy(x.view(np.uint16)), tf.bfloat16)
    return unstable.from_dlpack(x.__dlpack__())


def _on_gpu(
    primitive: Primitive,
    windows: Windows,
    operands: Sequence[Array],
    runtime_tables: Sequence[Array],
) -> Sequence[tf.Tensor]:
    """Runs a primitive on the GPU that holds the first operand."""
    from keras_pooling.ops.engines import cuda

    device, queue = operands[0].backing_device, cuda.Queue(device_of(operands[0]).device_index, 0)
    is_bool = operands[0].dtype == tf.bool  # DLPack does not support bool

    def describe(x: Array) -> cuda.Buffer:
        x = tf.cast(x, tf.uint8) if x.dtype == tf.bool else x
        # TensorFlow keeps int32 in host memory, so int32 is moved to the GPU as float32.
        with tf.device(device):
            moved = tf.identity(tf.bitcast(x, tf.float32) if x.dtype == tf.int32 else x)
        owner = unstable.to_dlpack(moved)
        return cuda.Buffer(cuda.capsule_pointer(owner), tuple(x.shape), x.dtype.name, owner, queue)

    buffers = [describe(x) for x in operands]
    tables = [t.numpy() if tf.is_tensor(t) else t for t in runtime_tables]
    # TensorFlow does not expose its CUDA stream. So this waits for TensorFlow's work before our
    # kernel starts, and for our kernel before TensorFlow reads the results.
    unstable.wait_for_devices()
    made = cuda.run(primitive, windows, buffers, tables)
    queue.wait()
    y, *winners = (
        tf.bitcast(unstable.from_dlpack(b.owner.__dlpack__()), tf.as_dtype(b.dtype)) for b in made
    )
    return [tf.cast(y, tf.bool) if is_bool and primitive is not Primitive.SUM else y, *winners]
