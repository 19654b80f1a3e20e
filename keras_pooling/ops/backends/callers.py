"""Reads the call stack to find out who is tracing, since the trace itself does not show that.

An exporter is reported only if it started the trace itself. A user's `tf.function` or `jax.jit`
caches its trace and may be called again from Python. It therefore gets the form that Python would
run, even inside an export. As a result, a wrong answer may cost speed or add ops to an export, but
never changes a result in Python.
"""

import enum
import sys
import traceback
from typing import Any, Literal

_STEPS = ("train_step", "test_step", "predict_step")
_LOOPS = ("fit", "evaluate", "predict", "train_on_batch", "test_on_batch", "predict_on_batch")
_LITERT = ("tensorflow.lite.", "litert_torch")
_TRACERS = ("tensorflow.python.eager.polymorphic_function", "jax._src.pjit")
"""The modules that trace a function and cache the trace."""
_FRAMEWORK_INTERNALS = ("tensorflow.python.", "jax.", "contextlib")
_EXPORTER_MODULES = (
    "tensorflow.",
    "tf2onnx.",
    "jax2onnx.",
    "keras.src.export.",
    "keras.src.backend.",
)


class Caller(enum.Enum):
    KERAS_LOOP = "a step of Keras's `fit`, `evaluate` or `predict`, which nothing exports"
    ONNX_EXPORTER = "an exporter to ONNX"
    LITERT_CONVERTER = "a converter to LiteRT"
    SAVED_MODEL = "Keras's exporter of a SavedModel"
    JAX2TF = "JAX's converter to TensorFlow, through which Keras writes a SavedModel"
    OTHER = "anything else"


_EXPORTERS = {
    ("keras", "export_onnx"): Caller.ONNX_EXPORTER,
    ("jax2onnx", "to_onnx"): Caller.ONNX_EXPORTER,
    ("tf2onnx", "from_keras"): Caller.ONNX_EXPORTER,
    ("keras", "export_litert"): Caller.LITERT_CONVERTER,
}
"""The exporters, keyed by package and function name.

`tf2onnx.convert.from_function` is left out, because it traces a user's own `tf.function`.
"""
RUNTIMES: dict[Caller, Literal["ONNX", "LiteRT"]] = {
    Caller.ONNX_EXPORTER: "ONNX",
    Caller.LITERT_CONVERTER: "LiteRT",
}


def caller() -> Caller:
    """Returns the Keras loop or the exporter that is tracing the current call.

    Inside a user's own `tf.function`, the result is not `KERAS_LOOP` even if a step of that loop
    calls the function, because an export may later reuse the function's trace.
    """
    traces, in_tracer = 0, False
    in_step = in_user_function = is_user_trace = in_saved_model_export = False
    for frame, _ in traceback.walk_stack(sys._getframe()):
        module, function = frame.f_globals.get("__name__") or "", frame.f_code.co_name
        package = module.partition(".")[0]
        # jax2tf gets the same stock ops as a call from Python.
        if (package, function) == ("jax", "converted_fun_tf"):
            return Caller.JAX2TF
        exporter = Caller.LITERT_CONVERTER if module.startswith(_LITERT) else None
        if exporter := _EXPORTERS.get((package, function), exporter):
            return Caller.OTHER if is_user_trace else exporter
        in_saved_model_export = in_saved_model_export or (
            not is_user_trace and (package, function) == ("keras", "export_saved_model")
        )
        if in_step and not in_user_function and package == "keras" and function in _LOOPS:
            return Caller.KERAS_LOOP
        in_step = in_step or function in _STEPS
        in_user_function = in_user_function or (not in_step and module.startswith(_TRACERS))
        # The trace is the exporter's own only if there is exactly one trace on the stack, and every
        # frame between it and the exporter belongs to the framework or the exporter.
        traces += module.startswith(_TRACERS) and not in_tracer
        in_tracer = module.startswith(_FRAMEWORK_INTERNALS if in_tracer else _TRACERS)
        has_outside_caller = traces and not module.startswith(
            _FRAMEWORK_INTERNALS + _EXPORTER_MODULES
        )
        is_user_trace = is_user_trace or traces > 1 or bool(has_outside_caller)
    return Caller.SAVED_MODEL if in_saved_model_export else Caller.OTHER


def torch_onnx_argument(name: str) -> Any:
    """An argument of the `torch.onnx.export` that is tracing, or None."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if (frame.f_globals.get("__name__"), frame.f_code.co_name) == ("torch.onnx", "export"):
            return frame.f_locals.get(name)
    return None


def quantises() -> bool:
    """Whether LiteRT's converter has been given data to calibrate integers on."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name == "export_litert":
            return frame.f_locals.get("kwargs", {}).get("representative_dataset") is not None
        is_converter = (frame.f_globals.get("__name__") or "").startswith(_LITERT)
        if is_converter and getattr(frame.f_locals.get("self"), "representative_dataset", None):
            return True
    return False
