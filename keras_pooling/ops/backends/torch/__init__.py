"""torch. The kernels work on a tensor's own memory, under one `autograd.Function`."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from keras_pooling.ops import engines
from keras_pooling.ops.backends.torch import call_cache, derivatives, native, stock, unstable
from keras_pooling.ops.backends.torch.namespace import arrays as arrays
from keras_pooling.ops.backends.torch.namespace import name_of
from keras_pooling.ops.core.arguments import refusal
from keras_pooling.ops.core.arrays import Array
from keras_pooling.ops.core.primitives import Primitive
from keras_pooling.ops.core.protocols import Site
from keras_pooling.ops.core.windows import Windows
from keras_pooling.ops.engines import portable
from keras_pooling.ops.geometry import stock_windows

_WIDEST_FUSED = 2


def adopt(x: Any) -> torch.Tensor:
    if not isinstance(x, torch.Tensor) or x.layout != torch.strided or x.is_nested:
        raise refusal("inputs", "must be a dense tensor", x, TypeError)
    return x


@functools.cache
def _place(device: torch.device) -> Site:
    kind = "ROCm" if device.type == "cuda" and torch.version.hip else device.type
    return Site(kind, f"a torch tensor on {device}", gpu=device.index)


def _site(x: torch.Tensor, traced: bool) -> Site:
    place, barred = _place(x.device), unstable.obstacle()
    if traced:
        if not (native.compiling(x) and place.device == "cpu"):
            barred = "torch is tracing, exporting or compiling for another device"
    elif x.is_meta or type(x).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        barred = "it has no memory of its own"
    return place._replace(barred=barred) if barred else place


def site(x: torch.Tensor) -> Site:
    return _site(x, arrays(x).tracing())


def run(
    primitive: Primitive,
    windows: Windows,
    operands: Sequence[Array],
    runtime_tables: Sequence[Array],
) -> Sequence[torch.Tensor]:
    x = operands[0]
    traced = arrays(x).tracing()
    # Keras infers shapes on meta tensors, whichever engine is to do the work.
    name = "portable" if x.is_meta else engines.requested()
    engine, _ = engines.choose(_site(x, traced), name_of(x.dtype), name)
    if traced and name == "auto" and _fuses(primitive, windows, x):
        engine = "portable"
    call = derivatives.Call(engine, primitive, windows, traced)
    if primitive is Primitive.NORM and engine == "numba":
        return [derivatives.norms(call, x)]
    if primitive.is_norm or (engine == "portable" and not _needs_our_gradient(call, x)):
        return stock.run(primitive, windows, operands, runtime_tables)
    args = (*operands, *runtime_tables)
    made = derivatives.apply(call, *args)
    if (steps := call_cache.watched.get()) is not None and len(args) == 1 and engine != "portable":
        steps.append(call_cache.Step(call, x, made))
    return made


def _fuses(primitive: Primitive, windows: Windows, x: torch.Tensor) -> bool:
    """Whether a compiler makes one pass of torch's own op, which a call to a kernel cannot beat."""
    forward = primitive is Primitive.MAX and not x.requires_grad
    plain = (
        stock_windows.are_disjoint(windows, _WIDEST_FUSED)
        and stock_windows.named_padding(windows) == "valid"
    )
    return plain and x.is_floating_point() and (forward or primitive is Primitive.SUM)


def _needs_our_gradient(call: derivatives.Call, x: torch.Tensor) -> bool:
    """Whether torch's own gradient of the stock ops would scatter, where ours may be used."""
    if not x.requires_grad or unstable.obstacle() or (call.traced and not native.compiling(x)):
        return False
    return not portable.has_plain_gradient(arrays(x), call.windows)
