"""The memory that a kernel reads and writes: a call's buffers, and a thread's scratch."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numba

from keras_pooling.ops.core import dtypes
from keras_pooling.ops.engines.numba.codegen import code, vectors
from keras_pooling.ops.engines.numba.codegen.code import Int, Value, Word
from keras_pooling.ops.engines.numba.kernels.records import Status


class Memory(NamedTuple):
    """Elements of one type. They are converted as they are loaded and stored."""

    address: Int
    size: Int
    """The size in bytes. It is checked only under `NUMBA_BOUNDSCHECK`."""
    dtype: str
    streams: bool = False

    def check(self, index: Word, count: Word) -> None:
        if numba.config.BOUNDSCHECK:
            room = self.size // dtypes.itemsize(self.dtype) - count
            with code.when((room < 0) | (code.below(Int(code.raw(index)), room + 1) == 0)):
                code.return_(Status.OVERRUN)

    def load(self, index: Word, order: Sequence[int], dtype: str) -> Value:
        self.check(index, max(order) + 1)
        x = vectors.load(self.address, index, self.dtype, order)
        return vectors.convert(x, self.dtype, dtype)

    def store(self, index: Word, x: Value, dtype: str, exact: bool = True) -> None:
        self.check(index, x.type.count)
        x = vectors.convert(x, dtype, self.dtype, exact)
        vectors.store(self.address, index, self.dtype, x, self.streams)

    def at(self, index: Word) -> Int:
        return self.address + index * dtypes.itemsize(self.dtype)


class View(NamedTuple):
    """Values, and their indices if they have any, on three strided axes."""

    values: Memory
    indices: Memory | None = None
    offset: Word = 0
    strides: tuple[Word, Word, Word] = (0, 0, 0)

    def row(self, i: Word, j: Word) -> Any:
        return self.offset + i * self.strides[0] + j * self.strides[1]

    def boxed(self, offset: Word, sizes: Sequence[Word], channels: Word) -> "View":
        """Views the memory as a contiguous array with these sizes on the three axes."""
        row = sizes[2] * channels
        return self._replace(offset=offset, strides=(sizes[1] * row, row, channels))

    def holding(self, first: Sequence[Word], stop: Sequence[Word], channels: Word) -> "View":
        """Views the memory as a contiguous array of just the elements from `first` to `stop`."""
        box = self.boxed(0, [b - a for a, b in zip(first, stop)], channels)
        return box._replace(offset=0 - box.row(first[0], first[1]) - first[2] * channels)


def scratch_view(scratch: Int, region: Any, values: str, indices: str | None) -> View:
    """A `Region` of a thread's scratch memory."""
    return View(
        Memory(scratch + region.values, region.indices - region.values, values),
        Memory(scratch + region.indices, region.end - region.indices, indices) if indices else None,
    )
