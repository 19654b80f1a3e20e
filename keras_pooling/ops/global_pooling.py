"""Pooling of all of a sample's cells, for the global layers. These ops are not public.

Each gives `(batch, channels)`. `kept` is None, or bools shaped as the input with one channel.
"""

import numpy as np

from keras_pooling.ops import entry
from keras_pooling.ops.core import dtypes
from keras_pooling.ops.core.arrays import Array
from keras_pooling.ops.core.host import HOST
from keras_pooling.ops.core.windows import Axis
from keras_pooling.ops.geometry import adaptive


def _dims(source: entry.Input) -> tuple[int, ...]:
    return tuple(range(source.first, source.first + source.rank))


def _share(source: entry.Input, kept: Array, dtype: str) -> Array:
    """How much of each sample is kept, as `(batch, 1)`."""
    return source.xp.mean(source.xp.cast(kept, dtype), _dims(source))


def _stretches(source: entry.Input, kept: Array | None) -> tuple[tuple[Axis], list[Array]] | None:
    """A window for each sample that holds just its kept cells, if such are known."""
    rows = None if kept is None or source.rank > 1 else adaptive.unbroken(source.xp, kept)
    if rows is None:
        return None
    axis = adaptive.runtime_axis(source.xp, source.sizes[0], 1)
    return (axis,), [adaptive.over_stretches(HOST, rows, 1)]


def _flat(source: entry.Input, y: Array) -> Array:
    return source.xp.reshape(y, (source.shape[0], source.shape[-1 if source.first == 1 else 1]))


@entry.op
def masked_maximum(inputs: Array, kept: Array, data_format: str, propagate_nans: bool) -> Array:
    source = entry.spatial(inputs, data_format, "GlobalMaxPooling")
    if windows := _stretches(source, kept):
        return _flat(source, source.maximum(*windows, propagate_nans=propagate_nans))
    xp = source.xp
    x = xp.where(kept, source.x, dtypes.lowest(xp.dtype(source.x)))
    axes = tuple(adaptive.axis(xp, n, 1) for n in source.sizes)
    y = _flat(source, source._replace(x=x).maximum(axes, propagate_nans=propagate_nans))
    return xp.where(_share(source, kept, "float32") > 0, y, False if xp.dtype(x) == "bool" else 0)


@entry.op
def average(inputs: Array, kept: Array | None, data_format: str) -> Array:
    """In stock ops, which read as fast as a kernel, unless windows can spare a masked copy."""
    source = entry.spatial(inputs, data_format, "GlobalAveragePooling")
    if windows := _stretches(source, kept):
        return _flat(source, source.average(*windows))
    xp, dtype = source.xp, dtypes.averaged(source.xp.dtype(source.x))
    x = xp.cast(source.x, dtypes.widened(dtype))
    if kept is not None:
        x = xp.where(kept, x, 0)
    y = xp.mean(x, _dims(source))
    if kept is not None:
        share = _share(source, kept, xp.dtype(y))
        y = y / xp.where(share > 0, share, 1)
    return xp.cast(y, dtype)


@entry.op
def generalized_mean(
    inputs: Array, kept: Array | None, data_format: str, p: Array, epsilon: float
) -> Array:
    """Powers are taken in units of the largest cell, so none overflows and not all vanish."""
    source = entry.spatial(inputs, data_format, "GeneralizedMeanPooling")
    xp, dims, dtype = source.xp, _dims(source), dtypes.averaged(source.xp.dtype(source.x))
    wide = dtypes.widened(dtype)
    x, p = xp.cast(source.x, wide), xp.asarray(p, wide)
    x = xp.at_least(x if kept is None else xp.where(kept, x, epsilon), epsilon)
    unit = xp.constant(x)
    for dim in reversed(dims):
        unit = xp.max(unit, dim)
    unit = xp.minimum(unit, float(np.finfo(wide).max))  # an infinity stays one
    beside = (slice(None),) * source.first + (None,) * source.rank
    powers = xp.module.exp(xp.multiply_add(xp.log(x), p, -p * xp.log(unit)[beside]))
    if kept is None:
        return xp.cast(unit * xp.mean(powers, dims) ** (1 / p), dtype)
    share = _share(source, kept, wide)
    mean = xp.mean(powers * xp.cast(kept, wide), dims) / xp.where(share > 0, share, 1)
    return xp.cast(xp.where(share > 0, unit * xp.where(share > 0, mean, 1) ** (1 / p), 0), dtype)
