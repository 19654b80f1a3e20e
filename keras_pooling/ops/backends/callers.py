"""Reads the call stack, for the facts that leave no other mark in a trace.

A wrong answer may cost speed, or make an export refuse. It never changes a result.
"""

import enum
import sys
import traceback
from typing import Any, Literal

_STEPS = ("train_step", "test_step", "predict_step")
_LOOPS = ("fit", "evaluate", "predict", "train_on_batch", "test_on_batch", "predict_on_batch")
_LITERT = ("tensorflow.lite.", "litert_torch")
_TF_FUNCTION = "tensorflow.python.eager.polymorphic_function"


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
    ("tf2onnx", "from_function"): Caller.ONNX_EXPORTER,
    ("tf2onnx", "from_keras"): Caller.ONNX_EXPORTER,
    ("keras", "export_litert"): Caller.LITERT_CONVERTER,
    ("jax", "converted_fun_tf"): Caller.JAX2TF,
}
"""By package and function."""
RUNTIMES: dict[Caller, Literal["ONNX", "LiteRT"]] = {
    Caller.ONNX_EXPORTER: "ONNX",
    Caller.LITERT_CONVERTER: "LiteRT",
}


def caller() -> Caller:
    """Who is tracing.

    A `tf.function` of the user's inside a step hides the loop, since an export may reuse its trace.
    """
    in_step = in_own_function = saves = False
    for frame, _ in traceback.walk_stack(sys._getframe()):
        module, function = frame.f_globals.get("__name__") or "", frame.f_code.co_name
        package = module.partition(".")[0]
        if exporter := _EXPORTERS.get((package, function)):
            return exporter
        if module.startswith(_LITERT):
            return Caller.LITERT_CONVERTER
        saves = saves or (package, function) == ("keras", "export_saved_model")
        if in_step and not in_own_function and package == "keras" and function in _LOOPS:
            return Caller.KERAS_LOOP
        in_step = in_step or function in _STEPS
        in_own_function = in_own_function or (not in_step and module.startswith(_TF_FUNCTION))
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
