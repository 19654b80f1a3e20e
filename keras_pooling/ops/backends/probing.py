"""Asks what no public API tells: whether a private one is still there, and who is tracing."""

import functools
import sys
import traceback
import warnings
from collections.abc import Callable

_STEPS = ("train_step", "test_step", "predict_step")
_LOOPS = ("fit", "evaluate", "predict", "train_on_batch", "test_on_batch", "predict_on_batch")


@functools.cache
def obstacle(framework: str, probe: Callable[[], object]) -> str | None:
    """Why the kernels cannot be reached, if `probe`, which tries each private API, fails.

    It warns once, and the ops then run on `portable`.
    """
    try:
        probe()
    except (ImportError, AttributeError, TypeError, OSError) as error:
        reason = f"{framework} has moved what the kernels are called through ({error})"
        warnings.warn(f"keras_pooling falls back to stock ops: {reason}.", stacklevel=1)
        return reason
    return None


def exporting_onnx() -> bool:
    """Whether Keras's exporter or jax2onnx is tracing. They leave no mark but their frames."""
    frames = traceback.walk_stack(None)
    return any(frame.f_code.co_name in ("export_onnx", "to_onnx") for frame, _ in frames)


def in_keras_loop() -> bool:
    """Whether this trace is a step of Keras's `fit`, `evaluate` or `predict`, which none exports.

    A `tf.function` of the user's in between does not count: an export could reuse its trace.
    """
    in_step = False
    for frame, _ in traceback.walk_stack(sys._getframe()):
        module, name = frame.f_globals.get("__name__", ""), frame.f_code.co_name
        if in_step and name in _LOOPS and module.startswith("keras."):
            return True
        if not in_step and module.startswith("tensorflow.python.eager.polymorphic_function"):
            return False
        in_step = in_step or name in _STEPS
    return False
