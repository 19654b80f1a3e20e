"""Lp norms of windows in stock ops, scaled so that no power overflows or underflows."""

from collections.abc import Callable

from keras_pooling.ops.core.arrays import Array, Arrays
from keras_pooling.ops.core.windows import Axis, Table, Windows
from keras_pooling.ops.engines.portable import exported, gathers, onnx_nodes, slices
from keras_pooling.ops.engines.portable.slices import State
from keras_pooling.ops.geometry.tables import tables_of

_HEADROOM = 60
"""Powers stay below `2**_HEADROOM`, which leaves float32 room for their derivatives."""
_LARGEST_RATIO = 100
"""`_factor` also limits a ratio to `2**_LARGEST_RATIO`, because for a small `p` its other limit,
`2**(_HEADROOM / p)`, would overflow float32."""


def _usable(xp: Arrays, scale: Array) -> Array:
    return xp.both(scale > 0, exported.is_finite(xp, scale))


def _unfolded(xp: Arrays, x: Array, dim: int, axis: Axis, table: Table) -> Array:
    """Returns each window's cells along a new axis. A short window is padded with zeros."""
    if sliced := slices.as_slices(xp, axis):
        return slices.unfold(xp, x, dim, sliced)
    cells, real = gathers.unfold(xp, x, dim, axis, table)
    all_full = axis.static and (table.count == axis.window_size).all()
    return cells if all_full else xp.where(real, cells, 0)


def norms(
    xp: Arrays, x: Array, windows: Windows, p: float, maxima: Callable[[Array, Windows], Array]
) -> Array:
    """Takes the `p`-norms, one axis at a time.

    Each cell is divided by its window's largest magnitude, the *unit*, before it is raised to `p`.
    """
    onnx_nodes.check_sizes(xp, x, windows.static)
    scale, unit, total = abs(xp.stop_gradient(x)), x, None
    for a, table in reversed(list(enumerate(tables_of(xp, windows, ())))):
        axis, dim, old_scale = windows.axes[a], windows.first + a, scale
        scale = maxima(scale, Windows(dim, (axis,)))
        old_unit, unit = unit, _unit(xp, scale)
        if not gathers.unfolds(axis) and (axis.window_size or 0) > slices.UNROLLED:
            finite = exported.is_finite(xp, old_scale)
            if total is None:
                total = _powers(xp, xp.where(finite, x, 0) / _unit(xp, old_scale), p)
            runs = xp.where(finite, old_scale, 0), xp.where(finite, total, 0)
            total = _merged(xp, runs, dim, axis, table, p)
            continue
        beside = (slice(None),) * (dim + 1) + (None,)
        # The cells of a window that holds an infinity or NaN are replaced with 0. Otherwise the
        # backward pass would multiply them by their zero gradient, which gives NaN.
        old = xp.where(
            exported.is_finite(xp, scale)[beside], _unfolded(xp, old_unit, dim, axis, table), 0
        )
        if total is None:
            powers = _powers(xp, old / unit[beside], p)
        else:
            powers = _factor(xp, old / unit[beside], p) * _unfolded(xp, total, dim, axis, table)
        total = xp.sum(powers, dim + 1)
    usable = _usable(xp, scale)
    return xp.where(usable, unit * xp.where(usable, total, 1) ** (1 / p), scale)


def _unit(xp: Arrays, scale: Array) -> Array:
    return xp.where(_usable(xp, scale), scale, 1)


def _powers(xp: Arrays, ratio: Array, p: float) -> Array:
    if p == 2:
        return ratio * ratio
    zero = xp.equal(ratio, 0)
    return xp.where(zero, 0, abs(xp.where(zero, 1, ratio)) ** p)


def _factor(xp: Arrays, ratio: Array, p: float) -> Array:
    """Returns `ratio**p`, the factor that converts a sum of powers from an old unit to a new one.

    The ratio is capped so that its power cannot overflow. That changes no result: only a run of
    zeros, whose unit is 1, has a ratio above 1.
    """
    return xp.minimum(ratio, 2.0 ** min(_HEADROOM / p, _LARGEST_RATIO)) ** p


def _merged(xp: Arrays, runs: State, dim: int, axis: Axis, table: Table, p: float) -> Array:
    """Sums the powers in windows that overlap too much to be laid out side by side.

    `runs` holds each cell's scale and its sum of powers so far.
    """

    def merge(earlier: State, later: State, real: Array | None = None) -> State:
        later = later if real is None else tuple(xp.where(real, part, 0) for part in later)
        scale = xp.maximum(earlier[0], later[0])
        unit = _unit(xp, scale)
        a, b = (total * _factor(xp, _unit(xp, own) / unit, p) for own, total in (earlier, later))
        return scale, a + b

    if sliced := slices.as_slices(xp, axis):
        return slices.reduce(xp, runs, dim, sliced, (0, 0), lambda a, b, _: merge(a, b))[1]
    return gathers.reduce(xp, runs, dim, axis, table, merge)[1]
