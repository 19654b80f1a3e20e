"""Our custom TensorFlow op. Its CPU kernel is generated code that uses the C API for plug-ins.

Its inputs are a primitive's operands, its runtime tables, and any dynamic sizes.
"""

import ctypes
import functools
from collections.abc import Sequence

import tensorflow as tf
from llvmlite import binding

from keras_pooling.ops.backends.tensorflow import unstable
from keras_pooling.ops.core import caching
from keras_pooling.ops.core.primitives import Primitive
from keras_pooling.ops.core.windows import Windows
from keras_pooling.ops.engines.numba.codegen import code, compiler
from keras_pooling.ops.engines.numba.codegen.code import Int, Ints, Record
from keras_pooling.ops.engines.numba.runtime import plan_directory

_OP = "KerasPooling"
_DEFINITION = (
    ("AddInput", "arguments: Tin"),
    ("AddOutput", "results: Tout"),
    ("AddAttr", "Tin: list(type)"),
    ("AddAttr", "Tout: list(type)"),
    ("AddAttr", "plan: int"),
)
_INVALID_ARGUMENT = 3
_INT_MODULUS = 2**32
"""A C `int` is returned in the low 32 bits of a 64-bit word, and `% _INT_MODULUS` extracts it."""
_NODE = "XLA_cannot_compile_this_kernel.Trace_the_function_under_keras_pooling.use_engine_portable"
"""The node's name states the remedy, because XLA shows only that name when it rejects the op."""


def create(construction: Int) -> Int:
    """Generates the kernel's constructor. The kernel's only state is the op's `plan` attribute."""
    status, name, attribute = code.call("TF_NewStatus"), code.stack_words(1), code.stack_words(1)
    Ints(attribute)[0] = int.from_bytes(b"plan", "little")
    code.call("TF_OpKernelConstruction_GetAttrInt64", construction, attribute, name, status)
    code.call("TF_DeleteStatus", status)
    return Ints(name)[0]


def compute(name: Int, context: Int) -> None:
    status = code.call("TF_NewStatus")
    request = plan_directory.Request(name)
    slot = code.stack_words(1)

    def is_fine() -> Int:
        return code.call("TF_GetCode", status) % _INT_MODULUS == 0

    def fail(message: Int) -> None:
        code.call("TF_SetStatus", status, _INVALID_ARGUMENT, message)

    # The kernel context keeps each tensor's memory alive, so the handle can be deleted at once.
    count = code.call("TF_NumInputs", context) % _INT_MODULUS
    for number in code.loop(0, count):
        code.call("TF_GetInput", context, number, slot, status)
        tensor = Ints(slot)[0]
        data = code.call("TF_TensorData", tensor)
        with code.either(number < count - 1) as (array, sizes):
            with array:
                rank = code.call("TF_NumDims", tensor) % _INT_MODULUS
                request.add_shape(rank, lambda axis, x=tensor: code.call("TF_Dim", x, axis))  # type: ignore[misc]
                request.inputs[number] = data
            with sizes:
                for word in code.loop(0, code.call("TF_Dim", tensor, 0)):
                    request.add(Ints(data)[word])
        code.call("TF_DeleteTensor", tensor)
    with request.entry(fail) as entry:
        for number in code.loop(0, entry.results):
            with code.when(is_fine()):
                tensor = _allocate(context, number, entry, status)
                with code.when(is_fine()):
                    request.outputs[number] = code.call("TF_TensorData", tensor)
                    code.call("TF_DeleteTensor", tensor)
        with code.when(is_fine()):
            request.run(entry, fail)
    with code.when(is_fine() == 0):
        code.call("TF_OpKernelContext_Failure", context, status)
    code.call("TF_DeleteStatus", status)


def _allocate(context: Int, number: Int, entry: Record, status: Int) -> Int:
    dtype = code.call("TF_ExpectedOutputDataType", context, number) % _INT_MODULUS
    shape, size = entry.address_of("shape"), entry.result_bytes[number]
    return code.call("TF_AllocateOutput", context, number, dtype, shape, entry.rank, size, status)


def register() -> None:
    """Compiles the op's kernel, and registers both with TensorFlow unless it has them already."""
    with caching.compile_lock:
        _register()


@functools.cache
def _register() -> None:
    api = unstable.c_api()

    def call(name: str, *arguments: int | str) -> int:
        values = [a.encode() if isinstance(a, str) else ctypes.c_void_p(a) for a in arguments]
        return ctypes.CFUNCTYPE(ctypes.c_int64)(api[name])(*values)

    def check(status: int) -> None:
        if call("TF_GetCode", status) % _INT_MODULUS:
            message = ctypes.string_at(call("TF_Message", status)).decode()
            raise RuntimeError(f"TensorFlow refuses keras_pooling's op: {message}")

    for name, address in api.items():
        binding.add_symbol(name, address)
    functions = compiler.address(create), compiler.address(compute)
    status, definition = call("TF_NewStatus"), call("TF_NewOpDefinitionBuilder", _OP)
    for part, text in _DEFINITION:
        call(f"TF_OpDefinitionBuilder{part}", definition, text)
    unknown_shapes = api["TF_ShapeInferenceContextSetUnknownShape"]
    call("TF_OpDefinitionBuilderSetShapeInferenceFunction", definition, unknown_shapes)
    call("TF_RegisterOpDefinition", definition, status)
    check(status)
    kernel = call("TF_NewKernelBuilder", _OP, "CPU", *functions, 0)
    call("TF_RegisterKernelBuilder", _OP, kernel, status)
    check(status)
    call("TF_DeleteStatus", status)


def call(
    primitive: Primitive,
    windows: Windows,
    args: Sequence[tf.Tensor],
    sizes: tf.Tensor,
    results: Sequence[str],
) -> Sequence[tf.Tensor]:
    """Adds the op to the graph. `args` are the operands and the runtime tables."""
    operands, runtime_tables = primitive.split(args)
    types = [x.dtype.name for x in operands]
    name = plan_directory.name_of(primitive, windows, types, results, len(runtime_tables))
    return unstable.add_op(_OP, arguments=[*args, sizes], Tout=list(results), plan=name, name=_NODE)
