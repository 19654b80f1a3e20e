"""Pooling of all of a sample's cells, or of those that a mask keeps."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_pooling.ops.core import arguments, dtypes
from keras_pooling.ops.core.arrays import Array, ArrayT
from keras_pooling.ops.core.context import Mode
from keras_pooling.ops.core.windows import Axis
from keras_pooling.ops.engines.portable import exported
from keras_pooling.ops.geometry import adaptive
from keras_pooling.ops.inputs import entry, masks


@entry.op
def global_max_pool(
    inputs: ArrayT | Sequence[Any],
    data_format: str | None = "channels_last",
    *,
    mask: Any = None,
    keepdims: bool = False,
    propagate_nans: bool = True,
) -> ArrayT:
    """Each channel's maximum over the cells that a mask keeps, or 0 if it keeps none.

    Args:
        inputs: An array with a batch axis, 1 to 3 spatial axes and a channel axis.
        data_format: `"channels_last"`, `"channels_first"`, or `None` for Keras's setting.
        mask: Bools, or zeros and ones, with the input's batch and spatial axes. If it lacks the
            last spatial axes, it is broadcast along them, and so masks whole frames of a video. It
            may also have all of the input's axes, and broadcast to it.
        keepdims: Keeps the spatial axes, with one cell each.
        propagate_nans: With `False`, NaN is skipped instead of winning.

    Returns:
        The maxima as `(batch, channels)`, in the input's type.

    Example:
        >>> from keras_pooling import ops
        >>> ops.global_max_pool([[[-2], [-1], [0]]], mask=[[1, 1, 0]]).tolist()
        [[-1]]
    """
    masked = masks.spatial(inputs, data_format, "GlobalMaxPooling", None, mask)
    return extremum(masked, keepdims, propagate_nans=propagate_nans)


@entry.op
def global_min_pool(
    inputs: ArrayT | Sequence[Any],
    data_format: str | None = "channels_last",
    *,
    mask: Any = None,
    keepdims: bool = False,
    propagate_nans: bool = True,
) -> ArrayT:
    """Each channel's minimum over the cells that a mask keeps. See `global_max_pool`."""
    masked = masks.spatial(inputs, data_format, "GlobalMinPooling", None, mask)
    return extremum(masked, keepdims, propagate_nans=propagate_nans, smallest=True)


def extremum(masked: masks.Masked, keepdims: Any = False, **options: Any) -> Array:
    source, keepdims = masked.source, arguments.flag("keepdims", keepdims)
    y = masked.maximum(_global_axes(source), **options)
    return y if keepdims else source.xp.reshape(y, (source.shape[0], source.channels))


@entry.op
def global_average_pool(
    inputs: ArrayT | Sequence[Any],
    data_format: str | None = "channels_last",
    *,
    mask: Any = None,
    keepdims: bool = False,
    propagate_nans: bool = True,
) -> ArrayT:
    """Each channel's mean over the cells that a mask keeps. See `global_max_pool`.

    The result has the type that `average_pool` gives.
    """
    masked = masks.spatial(inputs, data_format, "GlobalAveragePooling", None, mask)
    source, xp, keepdims = masked.source, masked.source.xp, arguments.flag("keepdims", keepdims)

    if xp.dtype(source.x) not in dtypes.FLOATS and xp.context.mode is not Mode.EXPORTABLE:
        y = masked.average(_global_axes(source), propagate_nans=propagate_nans)
        return y if keepdims else xp.reshape(y, (source.shape[0], source.channels))

    # Stock ops read floats as fast as a kernel would, and a compiler fuses their gradient.
    def mean(x: Array) -> Array:
        return _shaped(
            source, xp.mean(xp.cast(x, dtypes.averaged(xp.dtype(x))), _dims(source)), keepdims
        )

    return masked.mean(mean, propagate_nans)


@entry.op
def generalized_mean_pool(
    inputs: ArrayT | Sequence[Any],
    p: Any = 3.0,
    data_format: str | None = "channels_last",
    *,
    epsilon: float = 1e-6,
    mask: Any = None,
    keepdims: bool = False,
) -> ArrayT:
    """`mean(max(x, epsilon) ** p) ** (1 / p)` of each channel (GeM), with no intermediate overflow.

    Args:
        inputs: An array with a batch axis, 1 to 3 spatial axes and a channel axis.
        p: The exponent, above 0: one value, or one for each channel. A tensor gets its gradient,
            and its values are not checked.
        data_format: `"channels_last"`, `"channels_first"`, or `None` for Keras's setting.
        epsilon: Smaller inputs are raised to this value. It must be above 0.
        mask: As in `global_max_pool`.
        keepdims: Keeps the spatial axes, with one cell each.

    Returns:
        The means as `(batch, channels)`, in the input's type if that is a float and otherwise in
        float32.

    Example:
        >>> from keras_pooling import ops
        >>> ops.generalized_mean_pool([[[1.0, 1.0], [7.0, 7.0]]], p=[1, 2]).round(6).tolist()
        [[4.0, 5.0]]
    """
    masked = masks.spatial(inputs, data_format, "GeneralizedMeanPooling", None, mask)
    source, kept, keepdims = masked.source, masked.kept, arguments.flag("keepdims", keepdims)
    xp, dims, dtype = source.xp, _dims(source), dtypes.averaged(source.xp.dtype(source.x))
    wide, epsilon = dtypes.widened(dtype), arguments.positive("epsilon", epsilon)
    x, p = xp.cast(source.x, wide), _exponent(source, p, wide)
    x = xp.at_least(x if kept is None else xp.where(kept, x, epsilon), epsilon)
    # Cells are divided by the largest one before the power is taken. So no power overflows, and the
    # largest is 1 and cannot underflow.
    unit = xp.stop_gradient(x)
    for dim in reversed(dims):
        unit = xp.max(unit, dim)
    # The divisor must be finite, so that an infinite cell gives infinity and not NaN.
    unit = xp.minimum(unit, float(np.finfo(wide).max))
    factor = _shaped(source, p[None], True) if len(p.shape) else p
    if xp.context.export and (xp.context.framework, xp.context.runtime) != ("torch", "LiteRT"):
        # An export may be quantised, which makes a logarithm inaccurate and rounds `epsilon` to 0.
        # So it takes the power directly. LiteRT exports from torch do not, because they do not
        # support a power of a tensor with five axes.
        powers = (x / _shaped(source, xp.where(unit > 0, unit, 1), True)) ** factor
    else:
        offset = _shaped(source, xp.log(unit) * -p, True)
        powers = xp.module.exp(xp.multiply_add(xp.log(x), factor, offset))
    if kept is None:
        return _shaped(source, xp.cast(unit * xp.mean(powers, dims) ** (1 / p), dtype), keepdims)
    share = xp.mean(xp.cast(kept, wide), dims)
    mean = xp.mean(powers * xp.cast(kept, wide), dims) / xp.where(share > 0, share, 1)
    y = xp.cast(
        exported.zeroed(xp, unit * xp.where(share > 0, mean, 1) ** (1 / p), share > 0), dtype
    )
    return masked.for_caller(_shaped(source, y, keepdims), _shaped(source, share > 0, keepdims))


def _exponent(source: entry.Input, p: Any, dtype: str) -> Array:
    if isinstance(p, np.ndarray | np.generic) or not hasattr(p, "dtype"):
        entries = arguments.items(p)
        numbers = [arguments.positive("p", value) for value in entries or (p,)]
        p = np.array(numbers if entries else numbers[0])
    p = source.array_argument("p", p, dtype)
    shape = source.xp.shape(p)
    if len(shape) > 1 or all(entry.sizes_differ(shape, (n,)) for n in (1, source.channels)):
        raise ValueError(
            f"`p` must be one value, or one for each of {source.channels} channels, which "
            f"`data_format` places. Received: p.shape={tuple(p.shape)}"
        )
    return p


def _global_axes(source: entry.Input) -> tuple[Axis, ...]:
    """One window on each axis."""
    return tuple(adaptive.axis(source.xp, n, 1) for n in source.sizes)


def _dims(source: entry.Input) -> tuple[int, ...]:
    return tuple(range(source.first, source.first + source.rank))


def _shaped(source: entry.Input, y: Array, keepdims: bool) -> Array:
    """With `keepdims`, gives `(batch, channels)` its spatial axes back."""
    return y[(slice(None),) * source.first + (None,) * source.rank] if keepdims else y
