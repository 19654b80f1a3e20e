"""Pooling of all of a sample's cells, for the global layers. These ops are not public.

Each gives `(batch, channels)`. `kept` is None, or bools shaped as the input with one channel.
"""

import math

import numpy as np

from keras_pooling.ops import entry, masks
from keras_pooling.ops.core import dtypes
from keras_pooling.ops.core.arrays import Array, Size
from keras_pooling.ops.geometry import adaptive


def _dims(source: entry.Input) -> tuple[int, ...]:
    return tuple(range(source.first, source.first + source.rank))


def _share(source: entry.Input, kept: Array, dtype: str) -> Array:
    """How much of each sample is kept, as `(batch, 1)`."""
    return source.xp.mean(source.xp.cast(kept, dtype), _dims(source))


@entry.op
def masked_maximum(inputs: Array, kept: Array, data_format: str, propagate_nans: bool) -> Array:
    source = entry.spatial(inputs, data_format, "GlobalMaxPooling")
    xp, first, batch = source.xp, source.first, source.shape[0]
    channels = source.shape[-1 if first == 1 else 1]

    def as_steps(x: Array, cells: Size, channels: Size) -> Array:
        return xp.reshape(x, (batch, cells, channels) if first == 1 else (batch, channels, cells))

    x = xp.where(kept, source.x, dtypes.lowest(xp.dtype(source.x)))
    axes = tuple(adaptive.axis(xp, n, 1) for n in source.sizes)
    y = source._replace(x=x).maximum(axes, propagate_nans=propagate_nans)
    cells = math.prod(source.sizes)
    kept = xp.broadcast(
        kept, (batch, *source.sizes, 1) if first == 1 else (batch, 1, *source.sizes)
    )
    left = as_steps(xp.max(masks.steps_left(as_steps(kept, cells, 1), first), first), 1, 1)
    y = masks.finish_maxima(
        as_steps(source.x, cells, channels), left, first, as_steps(y, 1, channels)
    )
    return xp.reshape(y, (batch, channels))


@entry.op
def average(inputs: Array, kept: Array | None, data_format: str) -> Array:
    """This uses stock ops, which read as fast as a kernel and whose gradient a compiler fuses."""
    source = entry.spatial(inputs, data_format, "GlobalAveragePooling")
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
    unit = xp.minimum(unit, float(np.finfo(wide).max))  # an infinity must stay an infinity
    beside = (slice(None),) * source.first + (None,) * source.rank
    powers = xp.module.exp(xp.multiply_add(xp.log(x), p, -p * xp.log(unit)[beside]))
    if kept is None:
        return xp.cast(unit * xp.mean(powers, dims) ** (1 / p), dtype)
    share = _share(source, kept, wide)
    mean = xp.mean(powers * xp.cast(kept, wide), dims) / xp.where(share > 0, share, 1)
    return xp.cast(xp.where(share > 0, unit * xp.where(share > 0, mean, 1) ** (1 / p), 0), dtype)
