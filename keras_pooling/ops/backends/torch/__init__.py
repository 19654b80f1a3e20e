"""The torch backend. Kernels run on a tensor's own memory, inside one `autograd.Function`."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from keras_pooling.ops.backends.torch import call_cache, derivatives
from keras_pooling.ops.backends.torch.forms import BETWEEN_EDGES, FORMS, ONNX
from keras_pooling.ops.backends.torch.namespace import TorchArrays, with_fixed_sizes
from keras_pooling.ops.backends.torch.namespace import arrays as arrays
from keras_pooling.ops.backends.torch.sampling import TorchSampling
from keras_pooling.ops.core import caching
from keras_pooling.ops.core.arguments import argument_error
from keras_pooling.ops.core.arrays import Array
from keras_pooling.ops.core.context import Export, Mode
from keras_pooling.ops.core.primitives import Primitive
from keras_pooling.ops.core.protocols import Route
from keras_pooling.ops.core.windows import Windows
from keras_pooling.ops.core.work import Work
from keras_pooling.ops.engines import portable
from keras_pooling.ops.geometry import stock_windows, tables
from keras_pooling.ops.routing import forms as shared


def adopt(x: Any) -> torch.Tensor:
    if not isinstance(x, torch.Tensor) or x.layout != torch.strided or x.is_nested:
        raise argument_error("inputs", "must be a dense tensor", x, TypeError)
    return x


def sampling_arrays(xp: TorchArrays) -> TorchSampling:
    """Returns the namespace for ROI align.

    In a TorchScript trace it keeps all sizes dynamic, because the number of boxes varies.
    """
    needs_dynamic_sizes = xp.fixes_sizes and not xp.context.export
    facts = (
        xp.context._replace(export=Export(open_sizes=True)) if needs_dynamic_sizes else xp.context
    )
    return TorchSampling(xp.device, facts)


def run(
    xp: TorchArrays,
    route: Route,
    primitive: Primitive,
    windows: Windows,
    operands: Sequence[Array],
    runtime_tables: Sequence[Array],
) -> Sequence[Array]:
    x, is_eager = operands[0], xp.context.mode is Mode.EAGER
    if is_eager and windows.draw and windows.draw.once:
        return _on_next_draw(xp, route, primitive, windows, x, *runtime_tables)
    if route.engine == "portable":
        if is_eager:
            windows, runtime_tables = tables.drawn_ahead(xp, windows, runtime_tables)
        form, pool = shared.plan(FORMS, xp, primitive, windows, x, runtime_tables, route)
        if xp.fixes_sizes and form not in ONNX and not stock_windows.fits_any_size(windows):
            x = with_fixed_sizes(x)
        if form is not shared.GENERAL and is_eager and not runtime_tables:
            return call_cache.recorded(pool, x)
        if form is not shared.GENERAL or not _attaches_gradient(xp, primitive, windows, x):
            return pool(x, *operands[1:])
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
    """Runs a primitive on a random draw that is used only once, so its tables are not cached.

    With stock ops, later calls may draw on the host, but the first call of each kind draws on the
    device, as a step captured in a CUDA graph must. That first call uploads the constants that such
    a graph will need, which it could not upload during capture.
    """
    assert windows.draw
    as_usual = windows._replace(draw=windows.draw._replace(once=False))
    if route.engine != "portable":
        call = derivatives.Call(xp, route.engine, primitive, as_usual)
        return call_cache.recorded_draw(functools.partial(derivatives.apply, call), x, seeds)
    on_host = None
    if BETWEEN_EDGES.serves(xp.context, Work(xp.dtype(x), primitive, windows, x.shape)):
        on_host = shared.plan([BETWEEN_EDGES], xp, primitive, windows, x, [seeds], route).pool
    calls = _calls_of_kind(primitive, windows, x.shape, x.dtype, xp.context)

    def pool(x: torch.Tensor, seeds: np.ndarray) -> Sequence[Array]:
        if on_host and next(calls):
            return on_host(x, seeds)
        on_device = seeds if xp.context.device == "cpu" else xp.asarray_uncached(seeds)
        return run(xp, route, primitive, as_usual, [x], [on_device])

    return call_cache.recorded_draw(pool, x, seeds)


@caching.cached(lambda _: 0)
def _calls_of_kind(*kind: Any) -> Iterator[int]:
    """Returns the counter of the calls with these arguments. It yields 0 for the first call."""
    return itertools.count()


def _attaches_gradient(
    xp: TorchArrays, primitive: Primitive, windows: Windows, x: torch.Tensor
) -> bool:
    """Whether the general form gets our gradient, because torch's own would scatter."""
    if not x.requires_grad or xp.context.obstacle or xp.context.mode is Mode.EXPORTABLE:
        return False
    return not (primitive.is_norm or portable.has_plain_gradient(xp.context, windows))
