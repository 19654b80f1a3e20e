"""torch. The kernels work on a tensor's own memory, under one `autograd.Function`."""

from collections.abc import Sequence
from typing import Any

import torch

from keras_pooling.ops import engines
from keras_pooling.ops.backends.torch import compiled, derivatives, stock, unstable
from keras_pooling.ops.backends.torch.namespace import arrays as arrays
from keras_pooling.ops.core.arguments import refusal
from keras_pooling.ops.core.arrays import Array
from keras_pooling.ops.core.primitives import Primitive
from keras_pooling.ops.core.protocols import Site
from keras_pooling.ops.core.windows import Windows
from keras_pooling.ops.engines import portable


def adopt(x: Any) -> torch.Tensor:
    if not isinstance(x, torch.Tensor) or x.layout != torch.strided or x.is_nested:
        raise refusal("inputs", "must be a dense tensor", x, TypeError)
    return x


def site(x: torch.Tensor) -> Site:
    device = "ROCm" if x.is_cuda and torch.version.hip else x.device.type
    barred = unstable.obstacle()
    if arrays(x).tracing():
        if not (compiled.compiling(x) and device == "cpu"):
            barred = "torch is tracing, exporting or compiling for another device"
    elif x.is_meta or type(x).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        barred = "it has no memory of its own"
    return Site(device, f"a torch tensor on {x.device}", barred)


def run(
    primitive: Primitive, windows: Windows, operands: Sequence[Array], listings: Sequence[Array]
) -> Sequence[torch.Tensor]:
    x = operands[0]
    # Keras infers shapes on meta tensors, whichever engine is to do the work.
    name = "portable" if x.is_meta else engines.requested()
    engine, _ = engines.choose(site(x), arrays(x).dtype(x), name)
    call = derivatives.Call(engine, primitive, windows, arrays(x).tracing())
    if primitive is Primitive.NORM and engine == "numba":
        return [derivatives.norms(call, x)]
    if primitive.is_norm or (engine == "portable" and not _needs_our_gradient(call, x)):
        return stock.run(primitive, windows, operands, listings)
    return derivatives.apply(call, *operands, *listings)


def _needs_our_gradient(call: derivatives.Call, x: torch.Tensor) -> bool:
    """Whether torch's own gradient of the stock ops would scatter, where ours may be used."""
    if not x.requires_grad or unstable.obstacle() or (call.traced and not compiled.compiling(x)):
        return False
    return call.windows.static and not portable.has_plain_gradient(arrays(x), call.windows)
