"""Two mock GPUs under the real CuPy and NVRTC. Import this before CuPy.

CuPy calls CUDA through the function tables of `cuda.bindings`, which are replaced here. Device
memory is the host's, and a launch runs the kernel's host build. Work waits in its stream's queue
until something synchronises that stream, so a missing wait reads stale memory, as on a real device.
"""

import collections
import contextlib
import ctypes
import types
from ctypes import c_int, c_size_t, c_uint, c_void_p

from cuda.bindings import cydriver, cyruntime

from keras_pooling.ops.engines.cuda import driver
from tests.engines import emulation

DEVICES = 2
_ILLEGAL_WHILE_CAPTURING, _NOT_SUPPORTED = 900, 801
_COMPUTE_CAPABILITY = {75: 8, 76: 0}
_HOST_TO_DEVICE, _DEVICE_MEMORY = 1, 2
_LIBC = ctypes.CDLL(None)
_LIBC.aligned_alloc.restype = c_void_p

state = types.SimpleNamespace(
    device=0,
    queues=collections.defaultdict(list),
    captures={},
    memory={},
    launches=[],
    counts=collections.Counter(),
    variant=None,
    at_once=False,
    faults=[],
)
"""`launches` has (variant, device, stream). `at_once` is for frameworks that cannot wait for us."""
_callbacks, _variants, _streams = [], {}, iter(range(0x1000, 2**31, 0x10))
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_callbacks))  # CuPy frees memory as Python shuts down


def _install(module, name, function, *parameters):
    def guarded(*arguments):
        try:
            return function(*arguments) or 0
        except BaseException as error:
            state.faults.append(f"{name}: {error!r}")
            return _NOT_SUPPORTED

    api = ctypes.pythonapi
    signature = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object)(("PyCapsule_GetName", api))
    capsule = ctypes.PYFUNCTYPE(ctypes.py_object, c_void_p, c_void_p, c_void_p)(
        ("PyCapsule_New", api)
    )
    callback, old = ctypes.CFUNCTYPE(c_int, *parameters)(guarded), module.__pyx_capi__[name]
    _callbacks.append((callback, old))
    module.__pyx_capi__[name] = capsule(ctypes.cast(callback, c_void_p), signature(old), None)


def _mock(*parameters):
    def decorate(function):
        name = function.__name__
        _install(cyruntime if name.startswith("cuda") else cydriver, name, function, *parameters)
        return function

    return decorate


for _module in (cyruntime, cydriver):
    for _name in list(_module.__pyx_capi__):
        if _name.startswith("cu") and "GetError" not in _name:
            _install(_module, _name, lambda name=_name: state.faults.append(name) or _NOT_SUPPORTED)
for _name in ("cudaGetLastError", "cudaFreeHost", "cudaStreamDestroy", "cudaEventDestroy"):
    _install(cyruntime, _name, lambda: 0)
_install(cydriver, "cuModuleUnload", lambda: 0)


def _put(address, value, kind=c_int):
    kind.from_address(address).value = value


def _key(stream):
    """The legacy default stream is 0 or 1, and each device has its own."""
    return (state.device, stream if (stream or 0) > 1 else 0)


def _enqueue(stream, work):
    state.captures.get(_key(stream), state.queues[_key(stream)]).append(work)
    if state.at_once:
        _drain(_key(stream))


def _drain(key):
    while state.queues[key]:
        state.queues[key].pop(0)()


def finish():
    for key in list(state.queues):
        _drain(key)


@contextlib.contextmanager
def capture(stream):
    """Gives a function that replays what was put on the stream inside."""
    key = _key(stream)
    state.captures[key] = graph = []
    try:
        yield lambda: [work() for work in graph]
    finally:
        del state.captures[key]


@_mock(c_void_p)
def cudaGetDeviceCount(count):
    _put(count, DEVICES)


@_mock(c_void_p)
def cudaGetDevice(device):
    _put(device, state.device)


@_mock(c_int)
def cudaSetDevice(device):
    assert 0 <= device < DEVICES
    state.device = device


@_mock(c_void_p)
def cudaDriverGetVersion(version):
    _put(version, 12090)


@_mock(c_void_p)
def cudaRuntimeGetVersion(version):
    _put(version, 12090)


@_mock(c_void_p, c_int, c_int)
def cudaDeviceGetAttribute(value, attribute, _):
    _put(value, _COMPUTE_CAPABILITY.get(attribute, 1))


@_mock(c_void_p)
def cuCtxGetCurrent(context):
    _put(context, 1 + state.device, c_void_p)


@_mock(c_void_p, c_void_p)
def cudaMemGetInfo(free, total):
    _put(free, 2**32, c_size_t)
    _put(total, 2**32, c_size_t)


@_mock(c_void_p, c_size_t)
def cudaMalloc(pointer, size):
    address = _LIBC.aligned_alloc(256, c_size_t(size + 256 - size % 256))
    ctypes.memset(address, 0x7B, size)
    state.memory[address] = size, state.device
    _put(pointer, address, c_void_p)


@_mock(c_void_p, c_size_t, c_uint)
def cudaHostAlloc(pointer, size, _):
    _put(pointer, _LIBC.aligned_alloc(256, c_size_t(size + 256 - size % 256)), c_void_p)


@_mock(c_void_p, c_void_p)
def cudaPointerGetAttributes(attributes, address):
    """Its kind of memory and its device. CuPy asks about the arrays that it uploads."""
    ctypes.memset(attributes, 0, 24)
    if address in state.memory:
        (c_int * 2).from_address(attributes)[:] = _DEVICE_MEMORY, state.memory[address][1]


@_mock(c_void_p)
def cudaFree(address):
    """It waits for the device. What is freed is spoiled, so a graph that reads it shows."""
    if address:
        finish()
        ctypes.memset(address, 0, state.memory.pop(address)[0])


@_mock(c_void_p, c_uint, c_int)
def cudaStreamCreateWithPriority(stream, *_):
    _put(stream, next(_streams), c_void_p)


@_mock(c_void_p)
def cudaStreamSynchronize(stream):
    state.counts["waits"] += 1
    if _key(stream) in state.captures:
        return _ILLEGAL_WHILE_CAPTURING
    return _drain(_key(stream))


@_mock(c_void_p, c_void_p)
def cudaStreamIsCapturing(stream, status):
    _put(status, _key(stream) in state.captures)


@_mock(c_void_p, c_uint)
def cudaEventCreateWithFlags(event, _):
    _put(event, next(_streams), c_void_p)


@_mock(c_void_p, c_void_p)
def cudaEventRecord(*_):
    pass


@_mock(c_void_p)
def cudaEventQuery(_):
    pass


@_mock(c_void_p, c_void_p, c_size_t, c_int, c_void_p)
def cudaMemcpyAsync(target, source, size, kind, stream):
    if kind == _HOST_TO_DEVICE:  # the source is staged at once
        state.counts["uploads"] += 1
        source = ctypes.string_at(source, size)
    _enqueue(stream, lambda: ctypes.memmove(target, source, size))


@_mock(c_void_p, c_int, c_size_t, c_void_p)
def cudaMemsetAsync(target, byte, size, stream):
    _enqueue(stream, lambda: ctypes.memset(target, byte, size))


@_mock(c_void_p, c_void_p)
def cuModuleLoadData(module, _):
    _put(module, next(_streams), c_void_p)


@_mock(c_void_p, c_void_p, c_void_p)
def cuModuleGetFunction(function, module, _):
    assert state.variant, "CuPy's own kernels cannot run here"
    _variants[module] = state.variant, state.device
    _put(function, module, c_void_p)


@_mock(c_void_p, *[c_uint] * 7, c_void_p, c_void_p, c_void_p)
def cuLaunchKernel(function, blocks, _y, _z, threads, _ty, _tz, _shared, stream, arguments, _extra):
    variant, device = _variants[function]
    assert device == state.device, "the kernel was loaded on another device"
    size = emulation.argument_bytes(variant)
    argument = ctypes.string_at(c_void_p.from_address(arguments).value, size)
    for word in memoryview(argument).cast("q"):
        assert state.memory.get(word, (0, device))[1] == device, "memory of another device"
    state.launches.append((variant, *_key(stream)))
    state.variant = None
    _enqueue(stream, lambda: emulation.launch(variant, argument, blocks, threads))


def _noting(kernel):
    """A binary does not say which of our variants it is."""

    def noted(variant):
        state.variant = variant
        return kernel(variant)

    return noted


driver._kernel = _noting(driver._kernel)
