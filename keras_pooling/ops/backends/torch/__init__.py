"""torch. The kernels work on a tensor's own memory, under one `autograd.Function`."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from keras_pooling.ops.backends.torch import call_cache, derivatives, stock
from keras_pooling.ops.backends.torch.namespace import TorchArrays
from keras_pooling.ops.backends.torch.namespace import arrays as arrays
from keras_pooling.ops.core import caching
from keras_pooling.ops.core.arguments import refusal
from keras_pooling.ops.core.arrays import Array
from keras_pooling.ops.core.context import Mode
from keras_pooling.ops.core.primitives import Primitive
from keras_pooling.ops.core.protocols import Route
from keras_pooling.ops.core.windows import Windows
from keras_pooling.ops.engines import portable
from keras_pooling.ops.geometry import tables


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
    x = operands[0]
    if windows.draw and windows.draw.once and xp.context.mode is Mode.EAGER:
        return _on_next_draw(xp, route, primitive, windows, x, *runtime_tables)
    if route.engine == "portable":
        if xp.context.mode is Mode.EAGER:
            windows, runtime_tables = tables.drawn_ahead(xp, windows, runtime_tables)
            if pool := stock.on_own_op(xp, primitive, windows, x, runtime_tables):
                return [pool(x)] if runtime_tables else call_cache.recorded(lambda x: [pool(x)], x)
        if not _attaches_gradient(xp, primitive, windows, x, runtime_tables):
            return stock.run(xp, primitive, windows, operands, runtime_tables)
    call = derivatives.Call(xp, route.engine, primitive, windows)
    if primitive is Primitive.NORM:
        return [derivatives.norms(call, x)]
    if len(operands) > 1 or runtime_tables:
        return derivatives.apply(call, *operands, *runtime_tables)
    return call_cache.recorded(functools.partial(derivatives.apply, call), x)


def _on_next_draw(
    xp: TorchArrays,
    route: Route,
    primitive: Primitive,
    windows: Windows,
    x: torch.Tensor,
    seeds: np.ndarray,
) -> Sequence[Array]:
    """Runs a primitive on a draw that no other call has, so that its tables are not worth keeping.

    With stock ops, the first call of a kind draws on the device, as a step in a CUDA graph has to.
    That uploads the constants which the graph will need and could not upload itself.
    """
    assert windows.draw
    windows = windows._replace(draw=windows.draw._replace(once=False))
    if route.engine != "portable":
        call = derivatives.Call(xp, route.engine, primitive, windows)
        return call_cache.recorded_draw(functools.partial(derivatives.apply, call), x, seeds)
    on_host = stock.on_next_draws(xp, primitive, windows, x)
    calls = _calls_of_kind(primitive, windows, x.shape, x.dtype, xp.context)

    def pool(x: torch.Tensor, seeds: np.ndarray) -> Sequence[Array]:
        if on_host and next(calls):
            return [on_host(x, seeds)]
        on_device = seeds if xp.context.device == "cpu" else xp.imported(seeds)
        return run(xp, route, primitive, windows, [x], [on_device])

    return call_cache.recorded_draw(pool, x, seeds)


@caching.cached(lambda _: 0)
def _calls_of_kind(*kind: Any) -> Iterator[int]:
    return itertools.count()


def _attaches_gradient(
    xp: TorchArrays,
    primitive: Primitive,
    windows: Windows,
    x: torch.Tensor,
    runtime_tables: Sequence[Array],
) -> bool:
    """Whether stock ops get our gradient, because torch's own would scatter."""
    if not x.requires_grad or xp.context.obstacle or xp.context.mode is Mode.EXPORTABLE:
        return False
    plain = primitive.is_norm or portable.has_plain_gradient(xp, windows)
    return not (plain or stock.on_own_op(xp, primitive, windows, x, runtime_tables))
