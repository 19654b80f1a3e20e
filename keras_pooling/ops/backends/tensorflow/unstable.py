"""Every part of TensorFlow that we need and that TensorFlow does not promise to keep.

Once one is gone, only `under_xla` and `exporting_onnx` are still asked, and give the safe answer.
"""

import traceback

import tensorflow as tf

from keras_pooling.ops.backends import probing


def under_xla() -> bool:
    """Whether XLA may compile what is being traced. What suits XLA runs everywhere."""
    if obstacle():
        return not tf.executing_eagerly()
    return tf.__internal__.get_enclosing_xla_context() is not None


def exporting_onnx() -> bool:
    """Whether Keras's ONNX exporter is tracing. It leaves no mark but its frame on the stack."""
    return any(frame.f_code.co_name == "export_onnx" for frame, _ in traceback.walk_stack(None))


def recording() -> bool:
    """Whether a tape or a forward accumulator is active."""
    from tensorflow.python.eager import record

    return record.could_possibly_record()


def forbid_saving(reason: str) -> None:
    """Makes `tf.saved_model.save` refuse the graph that is being traced."""
    tf.compat.v1.get_default_graph().mark_as_unsaveable(reason)


def _probe() -> object:
    return (
        tf.__internal__.get_enclosing_xla_context(),
        recording(),
        tf.__internal__.FuncGraph.mark_as_unsaveable,
        tf.experimental.dlpack.from_dlpack,
        tf.experimental.dlpack.to_dlpack,
        tf.test.experimental.sync_devices,
    )


def from_dlpack(capsule: object) -> tf.Tensor:
    return tf.experimental.dlpack.from_dlpack(capsule)


def to_dlpack(x: tf.Tensor) -> object:
    return tf.experimental.dlpack.to_dlpack(x)


def wait_for_devices() -> None:
    tf.test.experimental.sync_devices()


_VERSION = f"TensorFlow {tf.__version__}"


def obstacle() -> str | None:
    """Why the kernels cannot be reached, if they cannot."""
    return probing.obstacle(_VERSION, _probe)
