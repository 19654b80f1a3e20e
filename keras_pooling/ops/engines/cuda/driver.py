"""All that touches a GPU: memory, streams and launches, through CuPy."""

import contextlib
import ctypes
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from keras_pooling.ops.core import dtypes
from keras_pooling.ops.engines.cuda.variants import THREADS, Variant


class Buffer(NamedTuple):
    """Contiguous device memory, which lasts as long as `owner`."""

    pointer: int
    shape: tuple[int, ...]
    dtype: str
    owner: Any
    queue: "Queue"
    """The stream on which work on it is ordered."""


@functools.cache
def _cupy() -> Any:
    import cupy

    return cupy


@functools.cache
def missing() -> str | None:
    """Why no kernel can be launched, if none can."""
    try:
        if _cupy().cuda.runtime.is_hip:
            return "this CuPy is built for ROCm"
        _cupy().cuda.runtime.getDeviceCount()
    except ImportError as error:
        return f"CuPy, of the extra `cuda` or `cuda13`, cannot be imported ({error})"
    except RuntimeError as error:
        return f"CuPy finds no GPU ({error})"
    return None


@functools.cache
def _kernel(variant: Variant) -> Any:
    """CuPy compiles it once for each device, and keeps the binary on disk."""
    return _cupy().RawKernel(variant.code(), "entry", ("--std=c++17",))


@functools.cache
def _struct(words: int) -> np.dtype:
    return np.dtype([("words", np.int64, (words,))])


class Queue:
    """A framework's stream on one device, and its way to allocate there."""

    def __init__(
        self,
        device: int,
        stream: int,
        allocate: Callable[[Sequence[int], str], Buffer] | None = None,
    ) -> None:
        self.device, self.stream, self._allocate = device, stream, allocate

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.stream

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """Makes the device and stream current, as the methods below need them to be."""
        cuda = _cupy().cuda
        with cuda.Device(self.device), cuda.Stream.from_external(self):
            yield

    def describe(self, array: Any) -> Buffer:
        """Wraps a contiguous CuPy array."""
        return Buffer(array.data.ptr, array.shape, array.dtype.name, array, self)

    def allocate(self, shape: Sequence[int], dtype: str) -> Buffer:
        if self._allocate is not None:
            return self._allocate(shape, dtype)
        array = _cupy().empty(shape, "uint16" if dtype == "bfloat16" else dtype)
        return self.describe(array)._replace(dtype=dtype)

    def capturing(self) -> bool:
        """Whether work is being recorded in a CUDA graph instead of run."""
        return bool(self.stream and _cupy().cuda.get_current_stream().is_capturing())

    def upload(self, array: np.ndarray) -> Buffer:
        """Uploads a table, which every stream of the device may read as soon as this returns.

        The memory does not come from CuPy's pool, which could reuse it while other streams still
        read it. Freeing memory that is outside the pool waits for those streams.
        """
        if self.capturing():
            raise RuntimeError(
                "keras_pooling cannot upload its tables while a CUDA graph is being captured. "
                "Run the same call once before the capture, on any stream."
            )
        cuda, array = _cupy().cuda, np.ascontiguousarray(array)
        memory = cuda.Memory(array.nbytes)
        cuda.MemoryPointer(memory, 0).copy_from_host_async(array.ctypes.data, array.nbytes)
        self.wait()
        return Buffer(memory.ptr, array.shape, array.dtype.name, memory, self)

    def fill(self, buffer: Buffer, byte: int) -> None:
        size = math.prod(buffer.shape) * dtypes.itemsize(buffer.dtype)
        _cupy().cuda.runtime.memsetAsync(buffer.pointer, byte, size, self.stream)

    def launch(self, variant: Variant, threads: int, words: Sequence[int]) -> None:
        argument = np.array(words, np.int64).view(_struct(len(words)))  # passed by value
        _kernel(variant)((-(-threads // THREADS),), (THREADS,), (argument,))

    def wait(self) -> None:
        with _cupy().cuda.Device(self.device):
            _cupy().cuda.runtime.streamSynchronize(self.stream)


def fetch(buffer: Buffer) -> np.ndarray:
    """The values of a buffer that CuPy has allocated."""
    with buffer.queue.current():
        return buffer.owner.get()


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device_ndim_dtype", ctypes.c_int32 * 4),
        ("shape_strides", ctypes.c_void_p * 2),
        ("byte_offset", ctypes.c_uint64),
    )


_open_capsule = ctypes.PYFUNCTYPE(ctypes.POINTER(_DLTensor), ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def capsule_pointer(capsule: Any) -> int:
    """The address in a DLPack capsule. Unlike `__cuda_array_interface__`, it covers bfloat16."""
    tensor = _open_capsule(capsule, b"dltensor").contents
    return int(tensor.data + tensor.byte_offset)
