"""The namespace for torch."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from keras_pooling.ops import dtypes
from keras_pooling.ops.arrays.numpy import Array, Arrays, Size
from keras_pooling.ops.geometry import sliding
from keras_pooling.ops.geometry.windows import Windows

_SIGN = -(2**63)


def transformed() -> bool:
    """Whether a `torch.func` transform is running."""
    return torch._C._are_functorch_transforms_active()


def to_numpy(x: torch.Tensor) -> np.ndarray:
    x = x.detach().resolve_neg()
    if x.dtype == torch.bfloat16:
        return x.view(torch.int16).numpy().view(dtypes.numpy_dtype("bfloat16"))
    return x.numpy()


class TorchArrays(Arrays):
    def __init__(self, device: torch.device) -> None:
        super().__init__(torch)
        self.device = device

    def shape(self, x: Array) -> tuple[Size, ...]:
        if torch.jit.is_tracing():  # sizes are tensors here; all but the batch are taken as fixed
            return (x.shape[0], *map(int, x.shape[1:]))
        return tuple(x.shape)

    def dtype(self, x: Array) -> str:
        return str(x.dtype).removeprefix("torch.")

    def tracing(self) -> bool:
        return (
            torch.jit.is_tracing()
            or torch.compiler.is_compiling()
            or (
                torch._C._len_torch_dispatch_stack() > 0
                and any(
                    torch._C._get_dispatch_mode(key) is not None
                    for key in (
                        torch._C._TorchDispatchModeKey.FAKE,
                        torch._C._TorchDispatchModeKey.PROXY,
                    )
                )
            )
        )

    def host(self, x: Array, wait: bool = False) -> np.ndarray | None:
        if self.tracing() or transformed() or x.is_meta or not (wait or x.is_cpu):
            return None
        return to_numpy(x.cpu())

    def require(self, holds: Any, size: Size, error: Callable[[], Exception]) -> Size:
        # A trace cannot raise. Callers keep what they could not check within bounds.
        return size if isinstance(holds, torch.Tensor) else super().require(holds, size, error)

    def fixed(self, size: Size) -> Size:
        return int(size)

    def open_size(self, value: Any) -> Size | None:
        return value if isinstance(value, torch.SymInt) else None

    def asarray(self, x: Any, dtype: str | None = None) -> Array:
        if isinstance(x, torch.SymInt):
            x = torch.full((), x, dtype=torch.int64, device=self.device)
        elif not isinstance(x, torch.Tensor):
            x = torch.tensor(np.array(x), device="cpu")
        if x.device != self.device:
            x = x.to(self.device, non_blocking=self.device.type == "cuda")
        return x if dtype is None or dtype == self.dtype(x) else x.to(getattr(torch, dtype))

    def ordered(self, x: Array) -> Array:
        dtype = self.dtype(x)
        if dtype == "uint64":
            return x.view(torch.int64) ^ _SIGN
        wider = {"bool": "uint8", "uint16": "int32", "uint32": "int64"}
        return self.cast(x, wider.get(dtype, dtypes.widened(dtype)))

    def restored(self, x: Array, dtype: str) -> Array:
        return (x ^ _SIGN).view(torch.uint64) if dtype == "uint64" else self.cast(x, dtype)

    def arange(self, stop: Size) -> Array:
        return torch.arange(stop, dtype=torch.int64, device=self.device)

    def constant(self, x: Array) -> Array:
        return x.detach()

    def transpose(self, x: Array, order: Sequence[int]) -> Array:
        return x.permute(*order)

    def minimum(self, x: Array, y: Any) -> Array:
        return x.clamp(max=y)

    def maximum(self, x: Array, y: Any) -> Array:
        return x.clamp(min=y)

    def sum(self, x: Array, axis: int) -> Array:
        return x.sum(axis)

    def max(self, x: Array, axis: int) -> Array:
        return x.amax(axis)

    def min(self, x: Array, axis: int) -> Array:
        return x.amin(axis)

    def sort(self, x: Array) -> Array:
        return x.sort(-1).values

    def take(self, x: Array, cells: Array, axis: int) -> Array:
        cells = self.asarray(cells, "int64")
        if torch.jit.is_tracing():  # the trace then fails at other sizes instead of misreading them
            x = x.reshape(self.shape(x))
        if cells.ndim == 1:
            return x.index_select(axis, cells)
        shape, full = [1] * x.ndim, list(x.shape)
        shape[0], shape[axis] = cells.shape
        full[axis] = cells.shape[1]
        return x.gather(axis, cells.reshape(shape).expand(full))

    def gather(self, x: Array, cells: Array) -> Array:
        return x.gather(1, cells.long())

    def scatter(self, x: Array, cells: Array, size: Size) -> Array:
        if self.dtype(x) in ("uint16", "uint32", "uint64"):  # torch cannot add these
            return self.scatter(x.long(), cells, size).to(x.dtype)
        return x.new_zeros((x.shape[0], size, x.shape[2])).scatter_add(1, cells.long(), x)

    def stock_max(self, x: Array, windows: Windows) -> Array | None:
        # torch's op keeps the last NaN of a window, so it serves only where NaN is skipped.
        if not windows.skip_nans:
            return None
        if not torch.onnx.is_in_onnx_export():  # there, NaN is left to the runtime's `MaxPool`
            x = torch.where(x.isnan(), -np.inf, x)
        return self._stock("max", x, windows)

    def stock_average(self, x: Array, windows: Windows) -> Array | None:
        pads_count = windows.divisor is None and sliding.counts_padding(windows)
        if windows.divisor is not None or pads_count:
            return None
        return self._stock("avg", x, windows, count_include_pad=False)

    def _stock(self, kind: str, x: Array, windows: Windows, **options: bool) -> Array | None:
        stencils = sliding.stencils(windows)
        if stencils is None or x.ndim != windows.rank + 2 or 0 in self.shape(x)[1:]:
            return None
        overhangs = any(s.size > n for s, n in zip(stencils, windows.sizes))
        if overhangs and (kind, windows.rank) == ("avg", 3):  # refused even where padding covers it
            return None
        # torch pads both ends alike. Whole strides of extra padding give extra windows in front,
        # and `ceil_mode` one more behind; the surplus is cut off.
        for ceil_mode in (False, True):
            extra = [
                max(0, -((s.before - s.after + ceil_mode * (s.stride - 1)) // s.stride))
                for s in stencils
            ]
            pads = [s.before + count * s.stride for s, count in zip(stencils, extra)]
            if all(pad <= s.size // 2 for pad, s in zip(pads, stencils)):
                break
        else:
            return None
        pool = getattr(functional, f"{kind}_pool{windows.rank}d")
        y = pool(
            x.permute(0, x.ndim - 1, *range(1, x.ndim - 1)) if windows.first == 1 else x,
            [s.size for s in stencils],
            [s.stride for s in stencils],
            pads,
            ceil_mode=ceil_mode,
            **options,
        )
        for dim, (count, length) in enumerate(zip(extra, windows.lengths), 2):
            if self.shape(y)[dim] != length:
                y = y.narrow(dim, count, length)
        return y.permute(0, *range(2, y.ndim), 1) if windows.first == 1 else y
