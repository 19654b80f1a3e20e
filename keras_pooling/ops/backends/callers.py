"""Reads the call stack, for the facts that leave no other mark in a trace.

An exporter counts only for a trace that it has made for itself. A function of the user's keeps its
trace and may be called again from Python, so it gets Python's form, even inside an export. A wrong
answer may therefore cost speed, or make an export less lean, but never changes a result in Python.
"""

import enum
import sys
import traceback
from typing import Any, Literal

_STEPS = ("train_step", "test_step", "predict_step")
_LOOPS = ("fit", "evaluate", "predict", "train_on_batch", "test_on_batch", "predict_on_batch")
_LITERT = ("tensorflow.lite.", "litert_torch")
_TRACERS = ("tensorflow.python.eager.polymorphic_function", "jax._src.pjit")
"""The modules that trace a function, and keep the trace."""
_MACHINERY = ("tensorflow.python.", "jax.", "contextlib")
_EXPORTING = ("tensorflow.", "tf2onnx.", "jax2onnx.", "keras.src.export.", "keras.src.backend.")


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
"""By package and function. `tf2onnx.convert.from_function` traces a function of the user's."""
RUNTIMES: dict[Caller, Literal["ONNX", "LiteRT"]] = {
    Caller.ONNX_EXPORTER: "ONNX",
    Caller.LITERT_CONVERTER: "LiteRT",
}


def caller() -> Caller:
    """Who is tracing.

    A `tf.function` of the user's inside a step hides the loop, since an export may reuse its trace.
    """
    traces, in_tracer = 0, False
    in_step = in_own_function = is_users = saves = False
    for frame, _ in traceback.walk_stack(sys._getframe()):
        module, function = frame.f_globals.get("__name__") or "", frame.f_code.co_name
        package = module.partition(".")[0]
        if (package, function) == ("jax", "converted_fun_tf"):  # it gets Python's own stock ops
            return Caller.JAX2TF
        exporter = Caller.LITERT_CONVERTER if module.startswith(_LITERT) else None
        if exporter := _EXPORTERS.get((package, function), exporter):
            return Caller.OTHER if is_users else exporter
        saves = saves or (not is_users and (package, function) == ("keras", "export_saved_model"))
        if in_step and not in_own_function and package == "keras" and function in _LOOPS:
            return Caller.KERAS_LOOP
        in_step = in_step or function in _STEPS
        in_own_function = in_own_function or (not in_step and module.startswith(_TRACERS))
        # An exporter's own trace is the only one, and only the exporter's code lies round it.
        traces += module.startswith(_TRACERS) and not in_tracer
        in_tracer = module.startswith(_MACHINERY if in_tracer else _TRACERS)
        is_foreign = traces and not module.startswith(_MACHINERY + _EXPORTING)
        is_users = is_users or traces > 1 or bool(is_foreign)
    return Caller.SAVED_MODEL if saves else Caller.OTHER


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
