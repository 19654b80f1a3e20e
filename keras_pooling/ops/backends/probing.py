"""Asks what no public API tells: whether a private one is still there, and who is tracing."""

import functools
import traceback
import warnings
from collections.abc import Callable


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
