"""torch. The kernels work on a tensor's own memory, under one `autograd.Function`."""

from collections.abc import Sequence
from typing import Any

import torch

from keras_pooling.ops.backends.torch import call_cache, derivatives, stock
from keras_pooling.ops.backends.torch.namespace import TorchArrays
from keras_pooling.ops.backends.torch.namespace import arrays as arrays
from keras_pooling.ops.core.arguments import refusal
from keras_pooling.ops.core.arrays import Array
from keras_pooling.ops.core.context import Mode
from keras_pooling.ops.core.primitives import Primitive
from keras_pooling.ops.core.protocols import Route
from keras_pooling.ops.core.windows import Windows
from keras_pooling.ops.engines import portable


def adopt(x: Any) -> torch.Tensor:
    if not isinstance(x, torch.Tensor) or x.layout != torch.strided or x.is_nested:
        raise refusal("inputs", "must be a dense tensor", x, TypeError)
    return x


def run(
    xp: TorchArrays,
    route: Route,
    primitive: Primitive,
    windows: Windows,
    operands: Sequence[Array],
    runtime_tables: Sequence[Array],
) -> Sequence[Array]:
    call, x = derivatives.Call(xp, route.engine, primitive, windows), operands[0]
    if route.engine == "portable" and not _attaches_gradient(call, x):
        return stock.run(xp, primitive, windows, operands, runtime_tables)
    if primitive is Primitive.NORM:
        return [derivatives.norms(call, x)]
    made = derivatives.apply(call, *operands, *runtime_tables)
    if len(operands) == 1 and not runtime_tables:
        call_cache.record(call, x, made)
    return made


def _attaches_gradient(call: derivatives.Call, x: torch.Tensor) -> bool:
    """Whether stock ops get our gradient, because torch's own would scatter."""
    context = call.xp.context
    allowed = not context.obstacle and context.mode is not Mode.EXPORTABLE
    plain = call.primitive.is_norm or portable.has_plain_gradient(call.xp, call.windows)
    return x.requires_grad and allowed and not plain
