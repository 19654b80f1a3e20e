"""Lp pooling."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from keras_pooling.ops import entry
from keras_pooling.ops.core import arguments, dtypes
from keras_pooling.ops.core.arguments import Padding, Sizes
from keras_pooling.ops.core.arrays import Array, ArrayT
from keras_pooling.ops.core.windows import Axis, Windows
from keras_pooling.ops.engines.folding import unfold
from keras_pooling.ops.geometry import sliding
from keras_pooling.ops.geometry.tables import tables_of

_TAME = 2.0**48
"""Within this factor of 1, a square root has three derivatives that fit in float32."""


@entry.op
def lp_pool(
    inputs: ArrayT | Sequence[Any],
    pool_size: Sizes,
    strides: Sizes | None = None,
    padding: Padding = "valid",
    data_format: str = "channels_last",
    *,
    p: float = 2,
    dilation_rate: Sizes = 1,
    ceil_mode: bool = False,
) -> ArrayT:
    """The norm `sum(abs(x) ** p) ** (1 / p)` of each window, with no overflow on the way.

    Args:
        inputs: An array with a batch axis, 1 to 3 spatial axes and a channel axis.
        pool_size: Cells in a window.
        strides: Distance between windows. `None` means `pool_size`.
        padding: As in `max_pool`.
        data_format: `"channels_last"` or `"channels_first"`.
        p: Any number above 0, or infinity for the largest magnitude.
        dilation_rate: Distance between the cells of a window.
        ceil_mode: As in `max_pool`.

    Returns:
        The norms, in the input's type if that is a float and otherwise in float32. The gradient
        of a window of zeros is 0.

    Example:
        >>> import numpy as np
        >>> from keras_pooling import ops
        >>> ops.lp_pool(np.array([3.0, -4.0]).reshape(1, 2, 1), 2).item()
        5.0
    """
    source = entry.spatial(inputs, data_format, "LpPooling")
    xp, p = source.xp, arguments.exponent(p)
    rules = sliding.rules(source.rank, pool_size, strides, padding, dilation_rate, ceil_mode)
    axes = sliding.axes(xp, rules, source.sizes)
    dtype = dtypes.averaged(xp.dtype(source.x))
    x = xp.cast(source.x, dtypes.widened(dtype))
    with np.errstate(all="ignore"):
        if p == 2 and (y := _unscaled(source._replace(x=x), axes)) is not None:
            return xp.cast(y, dtype)
        if p != 1 and p <= 2**60:  # past that, no window has enough cells to differ from a maximum
            magnitudes = source._replace(x=abs(xp.constant(x)))
            return xp.cast(_norm(magnitudes, x, Windows(source.first, axes), p), dtype)
        # The slope of `abs` is 1 at 0 on JAX, and NaN at NaN on TensorFlow outside windows too.
        magnitudes = source._replace(x=xp.where(x < 0, -x, xp.where(x == 0, 0, x)))
        y = magnitudes.average(axes, divisor=1) if p == 1 else magnitudes.maximum(axes)
        return xp.cast(y, dtype)


def _unscaled(source: entry.Input, axes: tuple[Axis, ...]) -> Array | None:
    """The 2-norm in a few passes, if the values are on the host and none is extreme."""
    xp, x = source.xp, source.x
    if xp.tracing() or xp.host(x) is None or 0 in source.shape:
        return None
    host: Callable[[Array], Array] = xp.host
    squares = x * x
    if not np.max(host(squares)) < _TAME:  # false for NaN too
        return None
    total = source._replace(x=squares).average(axes, divisor=1)
    faint = np.less(host(total), 1 / _TAME)
    if not faint.any():
        return total**0.5
    largest = source._replace(x=abs(xp.constant(x))).maximum(axes)
    if np.any(np.logical_and(faint, host(largest))):  # not just windows of zeros
        return None
    zero = xp.cast(largest == 0, xp.dtype(total))
    return (total + zero) ** 0.5 * (1 - zero)


def _usable(scale: Array) -> Array:
    return (scale > 0) & (scale < math.inf)


def _norm(magnitudes: entry.Input, x: Array, windows: Windows, p: float) -> Array:
    """Axis by axis, keeps each window's largest magnitude and its sum of powers in that unit."""
    xp, total = magnitudes.xp, None
    scale, unit = magnitudes.x, x
    for a, table in reversed(list(enumerate(tables_of(xp, windows, ())))):
        axis, dim = windows.axes[a], windows.first + a
        scale = magnitudes._replace(x=scale, first=dim).maximum((axis,))
        old, real = unfold(xp, unit, dim, axis, table)
        unit = xp.where(_usable(scale), scale, 1)
        beside = (slice(None),) * (dim + 1) + (None,)
        # A run that is not finite is left out, or its zero gradient would turn to NaN.
        ratio = xp.where((scale < math.inf)[beside], old, 0) / unit[beside]
        if total is not None:
            # Only a run of zeros, whose unit is 1, can have a ratio above 1.
            powers = (
                xp.minimum(ratio, 2.0 ** min(60 / p, 100)) ** p
                * unfold(xp, total, dim, axis, table)[0]
            )
        elif p == 2:
            powers = ratio * ratio
        else:
            powers = xp.where(ratio == 0, 0, abs(xp.where(ratio == 0, 1, ratio)) ** p)
        full = axis.static and (table.count == axis.span).all()
        total = xp.sum(powers if full else xp.where(real, powers, 0), dim + 1)
    usable = _usable(scale)
    return xp.where(usable, unit * xp.where(usable, total, 1) ** (1 / p), scale)
