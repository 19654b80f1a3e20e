"""The forms of stock ops on torch. torch's own pooling ops bring their own gradients."""

import functools
import math
from collections.abc import Callable
from typing import Any, cast

import torch
from torch.nn import functional

from keras_pooling.ops.backends.torch import between_edges
from keras_pooling.ops.backends.torch.namespace import TESTED_DEVICES
from keras_pooling.ops.core import dtypes
from keras_pooling.ops.core.arrays import Arrays
from keras_pooling.ops.core.context import Context, Mode
from keras_pooling.ops.core.windows import Windows
from keras_pooling.ops.core.work import Call, Form, Pool, Work
from keras_pooling.ops.engines.portable import onnx_nodes
from keras_pooling.ops.geometry import torch_windows
from keras_pooling.ops.geometry.torch_windows import TorchOp
from keras_pooling.ops.routing import forms


def _with_casts(call: Call, adds: bool, pool: Callable[..., torch.Tensor]) -> Pool:
    """Wraps `pool` so that it runs in a wide enough type, and casts its result back.

    `adds` is True if `pool` would accumulate 16-bit floats in 16 bits on a GPU.
    """
    xp, result = call.xp, dtypes.averaged(call.work.dtype)
    # CUDA's pooling kernels sum 16-bit floats in float32, except where they add atomically.
    rounds = xp.context.device not in ("cuda", "ROCm") or adds
    work = dtypes.widened(result) if rounds else result
    if call.work.dtype == work:
        return lambda *operands: [pool(*operands)]
    return lambda x, *others: [xp.cast(pool(xp.cast(x, work), *others), result)]


def _reduction(call: Call) -> Pool:
    first, stop = call.work.windows.first, call.work.windows.stop

    def pool(x: torch.Tensor) -> torch.Tensor:
        if call.work.is_average:
            return x.mean(tuple(range(first, stop)), keepdim=True)
        # `amax` would split the gradient between tied cells.
        y = x.flatten(first, stop - 1).max(first).values
        return y[(slice(None),) * first + (None,) * (stop - first)]

    return _with_casts(call, False, pool)


def _has_op(context: Context, work: Work) -> bool:
    can_reshape = context.mode is Mode.EAGER and not work.is_empty
    fits = 0 not in work.shape[1:] and (work.has_usual_axes or can_reshape)
    return fits and torch_windows.find(context, work) is not None


def _has_plain_op(context: Context, work: Work) -> bool:
    """Whether the op needs nothing but a size, a stride and its own padding, in 1-D or 2-D.

    On Apple's GPUs, adaptive ops are wrong or raise unless the sizes divide, and older versions
    have no 3-D ops: https://github.com/pytorch/pytorch/issues/96056 and /190064.
    """
    op = torch_windows.find(context, work)
    if not (op and _has_op(context, work)) or op.name.startswith("adaptive"):
        return False
    has_extra_options = any(map(op.options.get, ("ceil_mode", "dilation", "divisor_override")))
    return work.windows.rank < 3 and not (has_extra_options or any(op.surplus))


def _by_op(call: Call, always_copies: bool = False) -> Pool:
    context, windows = call.xp.context, call.work.windows
    op = cast(TorchOp, torch_windows.find(context, call.work))
    may_differentiate = context.wants_gradient or context.transformed
    # On the CPU, `max_pool3d` gains more from contiguous input than the copy costs.
    if context.device == "cpu":
        copies = op.name == "max_pool3d" and context.mode is Mode.EAGER
    else:
        copies = always_copies or (op.needs_channels_first and may_differentiate)
    pool = functools.partial(_pool, call.xp, op, windows, copies)
    return _with_casts(call, op.adds_atomically and context.wants_gradient, pool)


def _pool(xp: Arrays, op: TorchOp, windows: Windows, copies: bool, x: torch.Tensor) -> torch.Tensor:
    first, stop = windows.first, windows.stop
    if x.ndim != windows.rank + 2:
        shape = math.prod(x.shape[:first]), *x.shape[first:stop], math.prod(x.shape[stop:])
        y = _pool(xp, op, windows._replace(first=1), copies, x.reshape(shape))
        return y.reshape(windows.shape(x.shape, windows.output_sizes))
    if copies and xp.context.device == "cpu":
        x = x.contiguous()
    x = x.permute(0, stop, *range(1, stop)) if first == 1 else x
    if copies and xp.context.device != "cpu":
        # The two views reset the strides of axes of length 1, so that torch cannot mistake the
        # tensor for a channels-last one.
        x = x.contiguous().view(-1).view(x.shape)
    y = getattr(functional, op.name)(x, **op.options)
    for dim, (count, length) in enumerate(zip(op.surplus, windows.output_sizes), 2):
        if xp.shape(y)[dim] != length:
            y = y.narrow(dim, count, length)
    return y.permute(0, *range(2, y.ndim), 1) if first == 1 else y


def _is_between_edges(context: Context, work: Work) -> bool:
    is_pooling = (work.is_maximum or work.is_average) and not work.is_empty
    # An average's gradient adds many terms, in no fixed order, to the zeros appended to each axis.
    if work.is_average and context.deterministic and context.wants_gradient:
        return False
    return is_pooling and context.mode is Mode.EAGER and between_edges.serves(work.windows)


def _between_edges(call: Call) -> Pool:
    """With `Draw.once`, the returned function takes `(x, seeds)` and not just `x`."""
    xp: Any = call.xp
    windows, averages = call.work.windows, call.work.is_average
    pool = between_edges.averages if averages else between_edges.maxima
    overlap = any(axis.transposed().window_size != 1 for axis in windows.axes)
    adds = averages or (xp.context.wants_gradient and overlap)
    if windows.draw and windows.draw.once:
        draw = functools.partial(between_edges.rows_of_one_draw, xp, windows, averages)
        return _with_casts(call, adds, lambda x, seeds: pool(windows, x, draw(seeds)))
    rows = between_edges.rows_of(xp, windows, averages, call.runtime_tables)
    return _with_casts(call, adds, lambda x: pool(windows, x, rows))


ONNX = forms.for_runtimes(onnx_nodes.POOLING, lambda c: c.runtime and c.compiler == "torch.jit")
BETWEEN_EDGES = Form("between edges", _is_between_edges, _between_edges, TESTED_DEVICES)
FORMS = [
    *ONNX,
    Form("reduction", lambda c, w: torch_windows.is_reduction(c, w) and not w.is_empty, _reduction),
    Form("pooling op", _has_op, _by_op, TESTED_DEVICES),
    # On Apple's GPUs, the gradient aborts or is wrong on channels-last memory, up to torch 2.13 at
    # least: https://github.com/pytorch/pytorch/issues/175190
    Form("plain pooling op", _has_plain_op, functools.partial(_by_op, always_copies=True)),
    BETWEEN_EDGES,
    forms.GENERAL,
]
