"""Generates the native handler through which XLA's foreign function API calls the CPU kernels.

Each structure below declares only the first members of a struct in jaxlib's `xla/ffi/api/c_api.h`.
"""

import ctypes
import functools
from collections.abc import Callable, Sequence
from ctypes import c_int32

import jax
import numpy as np

from keras_pooling.ops.backends.jax import unstable
from keras_pooling.ops.core.arrays import Array
from keras_pooling.ops.core.primitives import Primitive
from keras_pooling.ops.core.windows import Windows
from keras_pooling.ops.engines.numba.codegen import code, compiler
from keras_pooling.ops.engines.numba.codegen.code import Int, Ints, Record, Variable
from keras_pooling.ops.engines.numba.kernels.records import Structure
from keras_pooling.ops.engines.numba.runtime import plan_directory, planning

_TARGET = "keras_pooling"
_METADATA = 1
"""The type of the extension through which XLA asks for the handler's version."""
_INVALID_ARGUMENT = 3


class _Header(Structure):
    struct_size: int
    extension: int


class _Version(_Header):
    major: c_int32
    minor: c_int32


class _Metadata(Structure):
    struct_size: int
    version: _Version


class _Extension(Structure):
    struct_size: int
    type: c_int32
    next: int
    metadata: int


class _Api(_Header):
    version: _Version
    internal: int
    create_error: int


class _Error(_Header):
    message: int
    code: c_int32


class _Buffer(_Header):
    dtype: c_int32
    data: int
    rank: int
    shape: int


class _Buffers(_Header):
    count: int
    types: int
    items: int


class _Frame(_Header):
    api: int
    context: int
    stage: c_int32
    arguments: _Buffers
    results: _Buffers


def handle(version: tuple[int, int], address: Int) -> Int:
    """Generates the code of the handler, which returns a pointer to an XLA error, or 0."""
    frame, error = Record(_Frame, address), Variable(0)
    extension = Record(_Extension, frame.extension)
    with code.when(extension.address), code.when(extension.type == _METADATA):
        ours = Record(_Metadata, extension.metadata).version
        ours.struct_size = ctypes.sizeof(_Version)
        ours.major, ours.minor = version
        code.return_(0)

    def fail(message: Int) -> None:
        details = Record.on_stack(_Error)
        details.struct_size = ctypes.sizeof(_Error)
        details.message, details.code = message, _INVALID_ARGUMENT
        error.set(code.call(Record(_Api, frame.api).create_error, details.address))

    arguments = Ints(frame.arguments.items)
    request = plan_directory.Request(Ints(Record(_Buffer, arguments[0]).data)[0])
    for number in code.loop(0, frame.arguments.count - 1):
        buffer = Record(_Buffer, arguments[number + 1])
        request.add_shape(buffer.rank, Ints(buffer.shape).__getitem__)
        request.inputs[number] = buffer.data
    for number in code.loop(0, frame.results.count):
        request.outputs[number] = Record(_Buffer, Ints(frame.results.items)[number]).data
    with request.entry(fail) as entry:
        request.run(entry, fail)
    return error.get()


def register() -> None:
    """Compiles the handler and registers it with XLA. `Context.probe_program` calls this once."""
    handler = ctypes.CFUNCTYPE(None)(compiler.address(handle, unstable.ffi_version()))
    jax.ffi.register_ffi_target(_TARGET, jax.ffi.pycapsule(handler), platform="cpu")


def call(
    program: unstable.Program, kind: Primitive, windows: Windows
) -> Callable[..., Sequence[Array]]:
    operands, runtime_tables = kind.split(program.operands)
    types, results = ([x.dtype.name for x in group] for group in (operands, program.results))
    name = plan_directory.name_of(kind, windows, types, results, len(runtime_tables))
    # Planning here compiles the kernel before the first run, and raises any error in the caller.
    planning.plan(kind, windows, tuple(x.shape for x in program.operands), tuple(types))
    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in program.results]
    # The plan's name is passed as the first argument and not as an attribute. With an attribute,
    # XLA in JAX 0.6.1 to 0.7.0 aborts if the input comes from a 1x1 convolution of one channel.
    words = np.array([name], np.int64).view(np.int32)
    return functools.partial(jax.ffi.ffi_call(_TARGET, shapes), words)
