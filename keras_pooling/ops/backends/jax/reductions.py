"""Pooling with XLA's own reduction ops."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from keras_pooling.ops.core.arrays import Array, Arrays
from keras_pooling.ops.core.windows import Windows
from keras_pooling.ops.engines.portable import winners
from keras_pooling.ops.geometry import stock_windows
from keras_pooling.ops.geometry.tables import along, tables_of


def _reduce_window(x: Any, start: Any, merge: Callable[..., Any], windows: Windows) -> Any:
    """Applies `lax.reduce_window` to an array or a tuple of arrays. It must support `windows`."""
    others = [stock_windows.StockAxis(1, 1, 0, 0)] * jax.tree.leaves(x)[0].ndim
    sizes, strides, before, after = zip(
        *windows.shape(others, stock_windows.explicit(windows) or ())
    )
    return jax.lax.reduce_window(x, start, merge, sizes, strides, tuple(zip(before, after)))


def maxima(x: Array, windows: Windows) -> Array:
    """Returns the maximum of each window. XLA may ignore a NaN instead of propagating it."""
    return _reduce_window(x, -math.inf, jax.lax.max, windows)


def sums(x: Array, windows: Windows) -> Array:
    return _reduce_window(x, 0.0, jax.lax.add, windows)


def fusible_maxima(x: Array, windows: Windows) -> Array:
    """2-D maxima that propagate NaN, in ops that XLA's CPU backend fuses with a convolution.

    A `where` would prevent that fusion. So NaN is restored by subtracting
    `0 / (1 + sum of squares)`, which is NaN for a window that holds one and otherwise 0.
    """
    axes = stock_windows.explicit(windows) or []
    (batch, *sizes, channels), counts = x.shape, windows.output_sizes
    tiles = zip(axes, sizes, counts)
    if not all(a == (a.stride, a.stride, 0, 0) and a.stride * m == n for a, n, m in tiles):
        return maxima(x, windows) - 0.0 / (1 + sums(x * x, windows))
    # The windows tile the input, so they can be reduced after a reshape. Two `reduce_window`s need
    # more scratch memory, which glibc returns to the system after every call. The resulting page
    # faults cost far more than the extra sum.
    x = x.reshape(batch, counts[0], axes[0].stride, counts[1], axes[1].stride, channels)
    return x.max((2, 4)) - 0.0 / (1 + (x * x).sum((2, 4)))


def with_winners(xp: Arrays, windows: Windows, x: Array) -> Sequence[Array]:
    """Returns the maxima and their winners from one `reduce_window` of values and positions.

    A tie goes to the lower position, so the order in which XLA reduces does not matter.
    """
    dtype = "int64" if windows.winner_dtype == "int64" else "int32"
    terms = [
        along(xp, xp.arange(x.shape[dim]), dim, x.ndim, dtype) * stride
        for dim, stride in enumerate(windows.index_strides, windows.first)
    ]

    def better(a: Any, b: Any) -> Any:
        ties = (a[0] == b[0]) | (xp.isnan(a[0]) & xp.isnan(b[0]))
        wins = xp.where(ties, a[1] < b[1], (a[0] > b[0]) | xp.isnan(a[0]))
        return xp.where(wins, a[0], b[0]), xp.where(wins, a[1], b[1])

    padding = np.array(-np.inf, x.dtype), np.array(np.iinfo(dtype).max, dtype)
    y, found = _reduce_window((x, xp.broadcast(sum(terms), x.shape)), padding, better, windows)
    if windows.winners_are_offsets:
        tables = tables_of(xp, windows, ())
        found = found - winners.corners(xp, windows, tables, windows.index_strides, x.ndim, dtype)
    return [y, xp.cast(found, windows.winner_dtype)]
