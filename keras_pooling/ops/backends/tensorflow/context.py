"""The facts about a call on TensorFlow."""

import contextlib
import contextvars
import functools
from collections.abc import Iterator

import tensorflow as tf

from keras_pooling.ops.backends.callers import RUNTIMES, Caller, caller, quantises
from keras_pooling.ops.backends.tensorflow import unstable
from keras_pooling.ops.core import probing
from keras_pooling.ops.core.context import Context, Export, Mode

_training = contextvars.ContextVar("training", default=False)
_parsed = functools.cache(tf.DeviceSpec.from_string)


@contextlib.contextmanager
def training_step() -> Iterator[None]:
    """Marks what is traced inside as part of a training step, which is unlikely to be exported."""
    token = _training.set(True)
    try:
        yield
    finally:
        _training.reset(token)


def device_of(x: tf.Tensor) -> tf.DeviceSpec:
    """The device that holds an eager tensor's memory."""
    return _parsed(x.backing_device)


def of_call(x: tf.Tensor | None) -> Context:
    """Returns the context of a call on `x`.

    If a private TensorFlow API is missing, this assumes that a gradient is wanted and that a graph
    is compiled by XLA. The forms chosen for that case are correct in every other case too.
    """
    obstacle, visible = unstable.obstacle(), tf.config.get_visible_devices
    context = Context(
        "TensorFlow",
        sees_accelerator=bool(visible("GPU") or visible("TPU")),
        wants_gradient=bool(obstacle) or unstable.has_active_tape(),
        obstacle=obstacle,
    )
    if not tf.executing_eagerly():
        return _in_graph(context)
    if not isinstance(x, tf.Tensor) or (device := device_of(x)).device_type == "CPU":
        return context
    if device.device_type != "GPU" or not tf.test.is_built_with_cuda():
        return context._replace(device=device.device_type)
    obstacle = obstacle or _renumbered_gpus()
    return context._replace(device="cuda", gpus=(device.device_index,), obstacle=obstacle)


def _in_graph(context: Context) -> Context:
    who, distributed = caller(), tf.distribute.has_strategy()
    # A distribution strategy traces each replica on its own thread, so `caller` cannot find Keras's
    # loop on the call stack.
    in_replica = distributed and not tf.distribute.in_cross_replica_context()
    export = Export(RUNTIMES.get(who), quantised=who is Caller.LITERT_CONVERTER and quantises())
    return context._replace(
        mode=Mode.COMPILED if who is Caller.KERAS_LOOP or in_replica else Mode.EXPORTABLE,
        compiler="XLA" if context.obstacle or unstable.under_xla() else None,
        distributed=distributed,
        export=None if who in (Caller.KERAS_LOOP, Caller.OTHER) else export,
        training=_training.get(),
        probe_program=_op_obstacle,
    )


def _renumbered_gpus() -> str | None:
    """Returns an obstacle if TensorFlow numbers its GPUs unlike CUDA, since DLPack would crash."""
    visible, physical = tf.config.get_visible_devices("GPU"), tf.config.list_physical_devices("GPU")
    split = any(len(tf.config.get_logical_device_configuration(gpu) or ()) > 1 for gpu in visible)
    if split or visible != physical[: len(visible)]:
        return "TensorFlow numbers its GPUs unlike CUDA; pick them with CUDA_VISIBLE_DEVICES"
    return None


def _register_op() -> None:
    from keras_pooling.ops.backends.tensorflow import native

    native.register()


def _op_obstacle() -> str | None:
    return probing.obstacle("TensorFlow's C API for plug-ins", _register_op)
