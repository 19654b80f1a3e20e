"""The namespace for torch."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from keras_pooling.ops.backends.torch import constants, context, onnx_ops
from keras_pooling.ops.core import arguments, dtypes
from keras_pooling.ops.core.arrays import Array, Size
from keras_pooling.ops.core.context import Context
from keras_pooling.ops.core.host import NumPyLike

TESTED_DEVICES = ("cpu", "cuda", "ROCm", "meta")
"""On any other device, such as Apple's GPUs, torch's ops are called only with basic options."""
_SIGN = -(2**63)
_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}
"""torch has few ops for uint16, uint32 and uint64, so these are viewed as signed types."""


@functools.cache
def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def to_numpy(x: torch.Tensor) -> np.ndarray:
    x = x.detach().resolve_neg()
    if x.dtype == torch.bfloat16:
        return x.view(torch.int16).numpy().view(dtypes.numpy_dtype("bfloat16"))
    return x.numpy()


class TorchArrays(NumPyLike):
    def __init__(self, device: torch.device, context: Context) -> None:
        super().__init__(torch, context)
        self.device = device

    @property
    def jit_tracing(self) -> bool:
        return self.context.compiler == "torch.jit"

    @property
    def fixes_sizes(self) -> bool:
        """Whether a TorchScript trace takes all sizes but the batch's as fixed."""
        return self.jit_tracing and not self.context.dynamic_sizes

    def shape(self, x: Array) -> tuple[Size, ...]:
        if self.fixes_sizes:  # in a TorchScript trace, sizes are tensors
            return (*x.shape[:1], *map(int, x.shape[1:]))
        return tuple(x.shape)

    def dtype(self, x: Array) -> str:
        return name_of(x.dtype)

    def random_seed(self) -> Array:
        return torch.randint(2**31, (2,), device=self.device)

    def needs_gradient(self, x: Array) -> bool:
        return x.requires_grad and torch.is_grad_enabled()

    def host(self, x: Array, wait: bool = False) -> np.ndarray | None:
        on_host = self.context.device == "cpu"
        if self.tracing() or self.context.transformed or x.is_meta or not (wait or on_host):
            return None
        return to_numpy(x.cpu())

    def require(self, holds: Any, size: Size, error: Callable[[], Exception]) -> Size:
        # A trace cannot raise, so a traced condition is not checked. Callers must keep unchecked
        # values within bounds themselves.
        return size if isinstance(holds, torch.Tensor) else super().require(holds, size, error)

    def require_size(self, size: Size, error: Callable[[], Exception]) -> Size:
        if isinstance(size, torch.Tensor):  # Keras traces a dynamic size as 1
            return size.clamp(min=1)
        return super().require_size(size, error)

    def non_negative(self, size: Size) -> Size:
        return size.clamp(min=0) if isinstance(size, torch.Tensor) else torch.sym_max(size, 0)

    def fixed(self, size: Size) -> Size:
        is_symbolic = isinstance(size, torch.SymInt)
        if is_symbolic and self.context.compiler == "torch.export":
            raise arguments.needs_fixed_sizes(size)
        return size if is_symbolic or self.context.dynamic_sizes else int(size)

    def dynamic_size(self, value: Any) -> Size | None:
        is_traced = self.context.dynamic_sizes and isinstance(value, torch.Tensor)
        return value if is_traced or isinstance(value, torch.SymInt) else None

    def asarray(self, x: Any, dtype: str | None = None) -> Array:
        keeps = self.context.device != "cpu" and not (self.tracing() or self.context.transformed)
        if keeps and not isinstance(x, torch.Tensor):
            return constants.on_device(np.asarray(x), dtype, self.device)
        return self.asarray_uncached(x, dtype)

    def asarray_uncached(self, x: Any, dtype: str | None = None) -> Array:
        if isinstance(x, torch.SymInt):
            x = torch.full((), x, dtype=torch.int64, device=self.device)
        elif not isinstance(x, torch.Tensor):
            # The cast is made on the host, since litert-torch confuses constants of two widths.
            on_host = dtype if dtype in ("int32", "int64", "uint64", "float32") else None
            x = torch.tensor(np.array(x, on_host), device="cpu")
        if dtype not in (None, self.dtype(x)):  # before the move, since a device may lack float64
            x = x.to(getattr(torch, dtype))
        if x.device != self.device:
            x = x.to(self.device, non_blocking=self.device.type == "cuda")
        return x

    def ordered(self, x: Array) -> Array:
        dtype = self.dtype(x)
        if dtype == "uint64":
            return x.view(torch.int64) ^ _SIGN
        wider = {"bool": "uint8", "uint16": "int32", "uint32": "int64"}
        return self.cast(x, wider.get(dtype, dtypes.widened(dtype)))

    def from_ordered(self, x: Array, dtype: str) -> Array:
        return (x ^ _SIGN).view(torch.uint64) if dtype == "uint64" else self.cast(x, dtype)

    def arange(self, stop: Size) -> Array:
        return torch.arange(stop, dtype=torch.int64, device=self.device)

    def stop_gradient(self, x: Array) -> Array:
        return x.detach()

    def opaque(self, x: Array) -> Array:
        # Inductor folds all arithmetic on an `arange` into one index formula, but stops at a
        # `where`.
        return torch.where(x < 0, x, x) if self.context.compiler == "torch.compile" else x

    def reshape(self, x: Array, shape: Sequence[Size]) -> Array:
        return torch.reshape(with_fixed_sizes(x) if self.fixes_sizes else x, tuple(shape))

    def expand_dims(self, x: Array, axis: int) -> Array:
        return x.unsqueeze(axis)

    def transpose(self, x: Array, order: Sequence[int]) -> Array:
        return x.permute(*order)

    def broadcast(self, x: Array, shape: Sequence[Size]) -> Array:
        return x.expand(*shape)  # Core ML has no `broadcast_to`

    def where(self, condition: Array, x: Any, y: Any) -> Array:
        dtype = getattr(x, "dtype", None)
        if self.context.compiler == "torch.export":  # Core ML takes no Python number here
            like = x if isinstance(x, torch.Tensor) else y
            x, y = (a if isinstance(a, torch.Tensor) else like.new_full((), a) for a in (x, y))
        if dtype not in _SIGNED:
            return torch.where(condition, x, y)
        x, y = (self.asarray(part, name_of(dtype)).view(_SIGNED[dtype]) for part in (x, y))
        return torch.where(condition, x, y).view(dtype)

    def minimum(self, x: Array, y: Any) -> Array:
        return x.clamp(max=y)

    def maximum(self, x: Array, y: Any) -> Array:
        # Inductor fails on a division if its index formula contains `Max(position, 0)`.
        return (self.opaque(x) if type(y) is int else x).clamp(min=y)

    def at_least(self, x: Array, floor: float) -> Array:
        # A runtime's `Clip` may drop NaN.
        return super().at_least(x, floor) if self.tracing() else x.clamp(min=floor)

    def multiply_add(self, x: Array, factor: Array, term: Array) -> Array:
        return x * factor + term if self.tracing() else torch.addcmul(term, x, factor)

    def mean(self, x: Array, axes: Sequence[int]) -> Array:
        if self.context.device == "cuda" and not self.tracing():  # its kernel sums in float32
            return x.mean(tuple(axes))
        return self.cast(self.ordered(x).mean(tuple(axes)), self.dtype(x))

    def sum(self, x: Array, axis: int) -> Array:
        return x.sum(axis)

    def max(self, x: Array, axis: int) -> Array:
        return x.amax(axis)

    def min(self, x: Array, axis: int) -> Array:
        return x.amin(axis)

    def sort(self, x: Array) -> Array:
        return x.sort(-1).values

    def take(self, x: Array, cells: Array, axis: int) -> Array:
        # LiteRT gathers only with int32 indices. torch accepts those in `index_select`, which is
        # used when all samples share the same cells.
        narrow = cells.ndim == 1 and not self.context.transformed
        cells = self.asarray(cells, "int32" if narrow else "int64")
        if self.fixes_sizes:
            x = with_fixed_sizes(x)
        # The example input of the trace may be too small for these indices.
        elif self.context.dynamic_sizes:
            cells = cells.clamp(min=0).clamp(max=x.shape[axis] - 1)
        if x.dtype in _SIGNED:
            return self.take(x.view(_SIGNED[x.dtype]), cells, axis).view(x.dtype)
        if cells.ndim == 1:
            return x.index_select(axis, cells)
        shape, full = [1] * x.ndim, list(x.shape)
        shape[0], shape[axis] = cells.shape
        full[axis] = cells.shape[1]
        return x.gather(axis, cells.reshape(shape).expand(full))

    def slice(self, x: Array, axis: int, first: Size, count: Size, every: int = 1) -> Array:
        if self.context.dynamic_sizes:
            return self.take(x, self.arange(count) * every + first, axis)
        # Python indexing of a whole axis calls `alias`, which does not support `is_grads_batched`.
        return torch.ops.aten.slice(x, axis, first, first + (count - 1) * every + 1, every)

    def pad(self, x: Array, axis: int, before: Size, after: Size, value: Any) -> Array:
        shape = self.shape(x)
        if 0 in shape[axis + 1 :]:  # older versions refuse an empty axis
            return x.reshape(*shape[:axis], before + shape[axis] + after, *shape[axis + 1 :])
        if self.context.device not in TESTED_DEVICES:
            # On Apple's GPUs, padding five axes corrupts the data, up to torch 2.13 at least:
            # https://github.com/pytorch/pytorch/issues/194922
            ends = [
                x.new_full((*shape[:axis], n, *shape[axis + 1 :]), value) for n in (before, after)
            ]
            return torch.cat([ends[0], x, ends[1]], axis)
        return torch.constant_pad_nd(x, (0, 0) * (x.ndim - 1 - axis) + (before, after), value)

    def reflected(self, x: Array, first: int, margins: Sequence[int]) -> Array:
        # The margin may not fit in the example input of the trace, so this gathers.
        if self.context.dynamic_sizes:
            for axis, margin in enumerate(margins, first):
                last = x.shape[axis] - 1
                cells = last - (last - (self.arange(last + 1 + 2 * margin) - margin).abs()).abs()
                x = self.take(x, cells, axis)
            return x
        # The gradient of torch's `pad` is a scatter. On a CPU that is deterministic and twice as
        # fast as the concatenation below, so only other devices concatenate.
        if self.context.device != "cpu" and (
            self.needs_gradient(x) or self.context.device not in TESTED_DEVICES
        ):
            for axis, margin in enumerate(margins, first):
                head, tail = (x.narrow(axis, at, margin).flip(axis) for at in (1, -margin - 1))
                x = torch.cat([head, x, tail], axis)
            return x
        channels = x.ndim - 1 if first == 1 else 1
        amounts = [cells for margin in reversed(margins) for cells in (margin, margin)]
        x = x.movedim(channels, 1)
        # torch's "reflect" mode raises an error if there are no channels.
        mode = "reflect" if self.shape(x)[1] else "constant"
        return torch.nn.functional.pad(x, amounts, mode).movedim(1, channels)

    def searchsorted(self, ordered: Array, values: Array) -> Array:
        values = values.expand(*ordered.shape[:-1], -1).contiguous()
        return torch.searchsorted(ordered.contiguous(), values, right=True)

    def gather(self, x: Array, cells: Array) -> Array:
        return x.gather(1, cells.long())

    def scatter(self, x: Array, cells: Array, size: Size) -> Array:
        if x.dtype in _SIGNED:
            return self.scatter(x.long(), cells, size).to(x.dtype)
        return x.new_zeros((x.shape[0], size, x.shape[2])).scatter_add(1, cells.long(), x)

    def onnx_node(self, name: str, inputs: Any, shape: Sequence[Size], **attributes: Any) -> Array:
        return onnx_ops.Node.apply(name, (*attributes.items(),), [*map(int, shape)], *inputs)


def arrays(x: torch.Tensor | None) -> TorchArrays:
    return TorchArrays(torch.device("cpu") if x is None else x.device, context.of_call(x))


def with_fixed_sizes(x: torch.Tensor) -> torch.Tensor:
    """Makes a `torch.jit.trace` of `x` fail at other sizes, instead of misreading them."""
    # Each axis gets its own reshape. A single one would accept 4 x 12 in place of 8 x 6.
    for axis in range(1, x.ndim):
        x = x.reshape(*x.shape[:axis], int(x.shape[axis]), *x.shape[axis + 1 :])
    return x
