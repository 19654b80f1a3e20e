"""Lp norms of windows in stock ops, scaled so that no power overflows or vanishes."""

import math
from collections.abc import Callable

from keras_pooling.ops.core.arrays import Array, Arrays
from keras_pooling.ops.core.windows import Axis, Table, Windows
from keras_pooling.ops.engines.portable import slices
from keras_pooling.ops.engines.portable.gathers import unfold
from keras_pooling.ops.geometry.tables import tables_of

_HEADROOM = 60
"""Powers stay below `2**_HEADROOM`, which leaves float32 room for their derivatives."""
_LARGEST_RATIO = 100
"""The largest ratio, as a power of two, for an exponent whose headroom would overflow float32."""


def _usable(xp: Arrays, scale: Array) -> Array:
    return xp.both(scale > 0, scale < math.inf)


def _unfolded(xp: Arrays, x: Array, dim: int, axis: Axis, table: Table) -> Array:
    """Each window's cells, filled up with zeros."""
    if sliced := slices.as_slices(xp, axis):
        return slices.unfold(xp, x, dim, sliced)
    cells, real = unfold(xp, x, dim, axis, table)
    all_full = axis.static and (table.count == axis.window_size).all()
    return cells if all_full else xp.where(real, cells, 0)


def norms(
    xp: Arrays, x: Array, windows: Windows, p: float, maxima: Callable[[Array, Windows], Array]
) -> Array:
    """Takes norms axis by axis. Powers are summed in units of each window's largest magnitude."""
    scale, unit, total = abs(xp.constant(x)), x, None
    for a, table in reversed(list(enumerate(tables_of(xp, windows, ())))):
        axis, dim = windows.axes[a], windows.first + a
        scale = maxima(scale, Windows(dim, (axis,)))
        old = _unfolded(xp, unit, dim, axis, table)
        unit = xp.where(_usable(xp, scale), scale, 1)
        beside = (slice(None),) * (dim + 1) + (None,)
        # A run that is not finite is left out, or its zero gradient would turn to NaN.
        ratio = xp.where((scale < math.inf)[beside], old, 0) / unit[beside]
        if total is not None:
            # Only a run of zeros, whose unit is 1, can have a ratio above 1.
            ratio = xp.minimum(ratio, 2.0 ** min(_HEADROOM / p, _LARGEST_RATIO))
            powers = ratio**p * _unfolded(xp, total, dim, axis, table)
        elif p == 2:
            powers = ratio * ratio
        else:
            zero = xp.equal(ratio, 0)
            powers = xp.where(zero, 0, abs(xp.where(zero, 1, ratio)) ** p)
        total = xp.sum(powers, dim + 1)
    usable = _usable(xp, scale)
    return xp.where(usable, unit * xp.where(usable, total, 1) ** (1 / p), scale)
