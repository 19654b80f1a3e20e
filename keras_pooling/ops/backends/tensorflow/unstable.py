"""Every part of TensorFlow that we need and that TensorFlow does not promise to keep."""

import contextlib
import ctypes
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tensorflow as tf

from keras_pooling.ops.core import probing

_C_FUNCTIONS = """
    AllocateOutput DeleteStatus DeleteTensor Dim ExpectedOutputDataType GetCode GetInput Message
    NewKernelBuilder NewOpDefinitionBuilder NewStatus NumDims NumInputs OpDefinitionBuilderAddAttr
    OpDefinitionBuilderAddInput OpDefinitionBuilderAddOutput
    OpDefinitionBuilderSetShapeInferenceFunction OpKernelConstruction_GetAttrInt64
    OpKernelContext_Failure RegisterKernelBuilder RegisterOpDefinition SetStatus
    ShapeInferenceContextSetUnknownShape TensorData
"""


def under_xla() -> bool:
    """Whether XLA will compile what is being traced."""
    return tf.__internal__.get_enclosing_xla_context() is not None


def has_active_tape() -> bool:
    """Whether a tape or a forward accumulator is active."""
    from tensorflow.python.eager import record

    return record.could_possibly_record()


def hidden_from_tapes() -> contextlib.AbstractContextManager[None]:
    """Hides ops from every tape and forward accumulator."""
    from tensorflow.python.eager import record

    return record.stop_recording()


def record(inputs: Sequence[tf.Tensor], outputs: Sequence[tf.Tensor], gradient: Any) -> None:
    """Records a function on the active gradient tapes and forward accumulators as one op."""
    from tensorflow.python.eager import record

    record.record_operation("KerasPoolingGradient", list(outputs), list(inputs), gradient)


def forbid_saving(reason: str) -> None:
    """Makes `tf.saved_model.save` refuse the graph that is being traced."""
    tf.compat.v1.get_default_graph().mark_as_unsaveable(reason)


def add_op(op_type: str, **arguments: object) -> list[tf.Tensor]:
    """Adds an op that has no Python wrapper to the graph, and returns its outputs."""
    from tensorflow.python.framework import op_def_library

    return list(op_def_library.apply_op(op_type, **arguments))


def c_api() -> dict[str, int]:
    """The addresses of the C functions."""
    from tensorflow.python import _pywrap_tensorflow_internal

    # Windows finds a function only in the library that defines it. Other systems also search the
    # libraries that the given one links to.
    path = Path(_pywrap_tensorflow_internal.__file__)
    if sys.platform == "win32":
        path = path.with_name("_pywrap_tensorflow_common.dll")
    library = ctypes.CDLL(str(path))
    functions = {f"TF_{name}": getattr(library, f"TF_{name}") for name in _C_FUNCTIONS.split()}
    return {name: ctypes.cast(f, ctypes.c_void_p).value or 0 for name, f in functions.items()}


def _probe() -> object:
    from tensorflow.python.eager import record
    from tensorflow.python.framework import op_def_library

    return (
        record.record_operation,
        record.stop_recording,
        op_def_library.apply_op,
        under_xla(),
        has_active_tape(),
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


_WHAT = f"the private API of TensorFlow {tf.__version__}"


def obstacle() -> str | None:
    """Why the kernels cannot be reached, if they cannot."""
    return probing.obstacle(_WHAT, _probe)
