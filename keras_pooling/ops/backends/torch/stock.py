"""The `portable` engine on torch, with torch's own pooling ops where they are right."""

from collections.abc import Sequence

import numpy as np
import torch
from torch.nn import functional

from keras_pooling.ops.backends.torch.namespace import TorchArrays, pinned
from keras_pooling.ops.core import dtypes
from keras_pooling.ops.core.arrays import Array, Arrays
from keras_pooling.ops.core.context import Mode
from keras_pooling.ops.core.primitives import Primitive
from keras_pooling.ops.core.windows import Windows
from keras_pooling.ops.engines import portable
from keras_pooling.ops.geometry import grids, stock_windows


def run(
    xp: TorchArrays,
    primitive: Primitive,
    windows: Windows,
    operands: Sequence[Array],
    runtime_tables: Sequence[Array],
) -> Sequence[torch.Tensor]:
    if portable.finds_minima(primitive, windows):
        return portable.minima(run, xp, primitive, windows, operands, runtime_tables)
    x, y = operands[0], None
    dtype = xp.dtype(x)
    if xp.jit_tracing and not stock_windows.fits_any_size(windows):
        x = pinned(x)
        operands = (x, *operands[1:])
    if primitive in (Primitive.MAX, Primitive.SUM):
        windows, runtime_tables = grids.regularised(windows, runtime_tables)
    if primitive is Primitive.SUM:
        dtype = dtypes.averaged(dtype)
        y = _average(xp, xp.cast(x, dtypes.widened(dtype)), windows)
    elif primitive is Primitive.MAX and dtype in dtypes.FLOATS:
        y = _maximum(xp, xp.ordered(x), windows)
    if y is None:
        return portable.run(xp, primitive, windows, operands, runtime_tables)
    return [xp.cast(y, dtype)]


def _maximum(xp: Arrays, x: Array, windows: Windows) -> Array | None:
    if not windows.skip_nans:
        # torch's op sends the gradient to the last NaN of a window, and an export of it loses NaN.
        serves = xp.context.mode is Mode.COMPILED and not x.requires_grad
        return _pool(xp, "max", x, windows) if serves else None
    if not xp.context.for_onnx:  # there, NaN is left to the runtime's `MaxPool`
        x = torch.where(x.isnan(), -np.inf, x)
    return _pool(xp, "max", x, windows)


def _average(xp: Arrays, x: Array, windows: Windows) -> Array | None:
    if windows.divisor is not None or stock_windows.counts_padding(windows):
        return None
    return _pool(xp, "avg", x, windows, count_include_pad=False)


def _pool(xp: Arrays, kind: str, x: Array, windows: Windows, **options: bool) -> Array | None:
    axes = stock_windows.explicit(windows)
    if axes is None or x.ndim != windows.rank + 2 or 0 in xp.shape(x)[1:]:
        return None
    if windows.rank == 3 and xp.context.device == "mps":  # older versions have no such op there
        return None
    overhangs = any(s.window_size > n for s, n in zip(axes, windows.input_sizes))
    if overhangs and (kind, windows.rank) == ("avg", 3):  # refused even where padding covers it
        return None
    # torch pads both ends alike. Whole strides of extra padding give extra windows in front,
    # and `ceil_mode` one more behind; the surplus is cut off.
    for ceil_mode in (False, True):
        extra = [
            max(0, -((s.before - s.after + ceil_mode * (s.stride - 1)) // s.stride)) for s in axes
        ]
        pads = [s.before + count * s.stride for s, count in zip(axes, extra)]
        if all(pad <= s.window_size // 2 for pad, s in zip(pads, axes)):
            break
    else:
        return None
    pool = getattr(functional, f"{kind}_pool{windows.rank}d")
    y = pool(
        x.permute(0, x.ndim - 1, *range(1, x.ndim - 1)) if windows.first == 1 else x,
        [s.window_size for s in axes],
        [s.stride for s in axes],
        pads,
        ceil_mode=ceil_mode,
        **options,
    )
    for dim, (count, length) in enumerate(zip(extra, windows.output_sizes), 2):
        if xp.shape(y)[dim] != length:
            y = y.narrow(dim, count, length)
    return y.permute(0, *range(2, y.ndim), 1) if windows.first == 1 else y
