"""torch. The kernels work on a tensor's own memory, under one `autograd.Function`."""

from collections.abc import Sequence
from typing import Any

import torch

from keras_pooling.ops import engines
from keras_pooling.ops.backends.torch import derivatives, stock, unstable
from keras_pooling.ops.backends.torch.namespace import arrays as arrays
from keras_pooling.ops.core.arguments import refusal
from keras_pooling.ops.core.arrays import Array
from keras_pooling.ops.core.primitives import Primitive
from keras_pooling.ops.core.protocols import Site
from keras_pooling.ops.core.windows import Windows


def adopt(x: Any) -> torch.Tensor:
    if not isinstance(x, torch.Tensor) or x.layout != torch.strided or x.is_nested:
        raise refusal("inputs", "must be a dense tensor", x, TypeError)
    return x


def site(x: torch.Tensor) -> Site:
    device = "ROCm" if x.is_cuda and torch.version.hip else x.device.type
    barred = unstable.obstacle()
    if arrays(x).tracing():
        barred = "torch is tracing, compiling or exporting"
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
    if engine == "portable":
        return stock.run(primitive, windows, operands, listings)
    return derivatives.apply(derivatives.Call(engine, primitive, windows), *operands, *listings)
