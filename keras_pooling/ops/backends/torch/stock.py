"""The `portable` engine on torch: torch's own pooling ops, with their own gradients."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from keras_pooling.ops.backends.torch import between_edges
from keras_pooling.ops.backends.torch.namespace import TorchArrays, pinned
from keras_pooling.ops.core import dtypes
from keras_pooling.ops.core.arrays import Array
from keras_pooling.ops.core.context import Mode
from keras_pooling.ops.core.primitives import Primitive
from keras_pooling.ops.core.windows import Windows
from keras_pooling.ops.engines import portable
from keras_pooling.ops.engines.portable import exported
from keras_pooling.ops.geometry import grids, stock_windows, torch_windows
from keras_pooling.ops.geometry.torch_windows import TorchOp

Pool = Callable[[torch.Tensor], torch.Tensor]


def run(
    xp: TorchArrays,
    primitive: Primitive,
    windows: Windows,
    operands: Sequence[Array],
    runtime_tables: Sequence[Array],
) -> Sequence[torch.Tensor]:
    x = operands[0]
    if (
        xp.jit_tracing
        and (y := exported.run(xp, primitive, windows, x, runtime_tables)) is not None
    ):
        return [y]
    if xp.pins and not stock_windows.fits_any_size(windows):
        x = pinned(x)
    if pool := on_own_op(xp, primitive, windows, x, runtime_tables):
        return [pool(x)]
    if primitive in (Primitive.MAX, Primitive.SUM):
        windows, runtime_tables = grids.regularised(windows, runtime_tables)
    return portable.run(xp, primitive, windows, (x, *operands[1:]), runtime_tables)


def on_own_op(
    xp: TorchArrays,
    primitive: Primitive,
    windows: Windows,
    x: torch.Tensor,
    runtime_tables: Sequence[Array],
) -> Pool | None:
    """The pooling of tensors like `x` through an op of torch's, or None if it has none."""
    dtype = xp.dtype(x)
    floating = primitive is Primitive.SUM or (primitive is Primitive.MAX and dtype in dtypes.FLOATS)
    if not floating or 0 in xp.shape(x)[1:]:
        return None
    if not torch_windows.is_reduction(xp.context, primitive, windows):
        windows, runtime_tables = grids.regularised(windows, runtime_tables)
    op, eager = torch_windows.find(xp.context, primitive, windows), xp.context.mode is Mode.EAGER
    if op and (x.ndim == windows.rank + 2 or (eager and x.numel())):
        pool = functools.partial(_pool, xp, op, windows)
        return _in_its_type(xp, windows, dtype, op.adds_atomically and x.requires_grad, pool)
    if not (eager and x.numel() and between_edges.serves(windows)):
        return None
    rows = between_edges.rows_of(xp, windows, runtime_tables, primitive is Primitive.SUM)
    return functools.partial(_between_edges(xp, primitive, windows, x), rows=rows)


def on_next_draws(
    xp: TorchArrays, primitive: Primitive, windows: Windows, x: torch.Tensor
) -> Callable[[torch.Tensor, np.ndarray], torch.Tensor] | None:
    """As `on_own_op`, for regions that the host draws anew from the seeds of each call."""
    floating = primitive is Primitive.SUM or (primitive is Primitive.MAX and x.is_floating_point())
    if not (floating and x.numel() and between_edges.serves(windows)):
        return None
    pool, averages = _between_edges(xp, primitive, windows, x), primitive is Primitive.SUM
    return lambda x, seeds: pool(
        x, rows=between_edges.rows_of_one_draw(xp, windows, seeds, averages)
    )


def _between_edges(
    xp: TorchArrays, primitive: Primitive, windows: Windows, x: torch.Tensor
) -> Callable[..., torch.Tensor]:
    selects, overlaps = primitive is Primitive.MAX, any(axis.shared for axis in windows.axes)
    pool = functools.partial(between_edges.maxima if selects else between_edges.averages, windows)
    return _in_its_type(
        xp, windows, xp.dtype(x), not selects or (overlaps and x.requires_grad), pool
    )


def _in_its_type(
    xp: TorchArrays, windows: Windows, dtype: str, adds: bool, pool: Callable[..., torch.Tensor]
) -> Callable[..., torch.Tensor]:
    """Casts and negates round `pool`. `adds` says whether it would round a sum of 16-bit floats."""
    result = dtypes.averaged(dtype)
    # CUDA's pooling kernels sum 16-bit floats in float32, except where they add atomically.
    rounds = xp.context.device not in ("cuda", "ROCm") or adds
    work = dtypes.widened(result) if rounds else result

    def pool_in_its_type(x: torch.Tensor, **more: Any) -> torch.Tensor:
        x = x if dtype == work else xp.cast(x, work)
        x = -x if windows.smallest else x
        if windows.skip_nans and not xp.context.runtime:
            x = torch.where(x.isnan(), -np.inf, x)
        y = -pool(x, **more) if windows.smallest else pool(x, **more)
        return y if xp.dtype(y) == result else xp.cast(y, result)

    return pool_in_its_type


def _pool(xp: TorchArrays, op: TorchOp, windows: Windows, x: torch.Tensor) -> torch.Tensor:
    first, stop = windows.first, windows.stop
    if op.name == torch_windows.GLOBAL_MAXIMUM:  # `amax` would share the gradient out among ties
        y = x.flatten(first, stop - 1).max(first).values
        return y[(slice(None),) * first + (None,) * windows.rank]
    if op.name == torch_windows.GLOBAL_MEAN:
        return x.mean(tuple(range(first, stop)), keepdim=True)
    if x.ndim != windows.rank + 2:
        shape = math.prod(x.shape[:first]), *x.shape[first:stop], math.prod(x.shape[stop:])
        y = _pool(xp, op, windows._replace(first=1), x.reshape(shape))
        return y.reshape(windows.shape(x.shape, windows.output_sizes))
    if first == 1:
        if op.name == "max_pool3d" and xp.context.device == "cpu" and not xp.tracing():
            x = x.contiguous()  # that kernel is faster by more than the copy costs
        x = x.permute(0, stop, *range(1, stop))
    y = getattr(functional, op.name)(x, **op.options)
    for dim, (count, length) in enumerate(zip(op.surplus, windows.output_sizes), 2):
        if xp.shape(y)[dim] != length:
            y = y.narrow(dim, count, length)
    return y.permute(0, *range(2, y.ndim), 1) if first == 1 else y
