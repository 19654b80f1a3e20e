"""Maxima of floats in XLA's own reductions, for an accelerator."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from keras_pooling.ops.core.arrays import Array, Arrays
from keras_pooling.ops.core.primitives import Primitive
from keras_pooling.ops.core.windows import Windows
from keras_pooling.ops.engines import portable
from keras_pooling.ops.engines.portable import by_axis, whole, winners
from keras_pooling.ops.geometry import grids, stock_windows
from keras_pooling.ops.geometry.tables import along, tables_of


def run(
    xp: Arrays, primitive: Primitive, windows: Windows, x: Array, runtime_tables: Sequence[Array]
) -> Sequence[Array] | None:
    """The results of `MAX` or `ARGMAX`, or None if selects have to find them."""
    x = xp.where(xp.isnan(x), -np.inf, x) if windows.skip_nans else x
    if stock_windows.is_global(windows) and not windows.indexed:
        y = portable.with_nans(xp, lambda x: whole.maxima(xp, x, windows), x)
        found = xp.cast(whole.winners(xp, x, y, windows), windows.winner_dtype)
        return [y, found] if primitive is Primitive.ARGMAX else [y]
    if primitive is Primitive.ARGMAX:
        on_gpu = xp.context.device in ("cuda", "ROCm")  # a TPU reduces one array at a time
        return _with_winners(xp, x, windows) if on_gpu and stock_windows.explicit(windows) else None
    windows, runtime_tables = grids.regularised(windows, runtime_tables)
    if stock_windows.explicit(windows):
        pool = functools.partial(
            reduce_windows, start=-math.inf, merge=jax.lax.max, windows=windows
        )
    elif by_axis.has_maxima(windows):
        tables = tables_of(xp, windows, runtime_tables)
        pool = functools.partial(by_axis.maxima, xp, windows=windows, tables=tables)
    else:
        return None
    return [portable.with_nans(xp, pool, x)]


def _with_winners(xp: Arrays, x: Array, windows: Windows) -> Sequence[Array]:
    """Reduces the values together with their positions, in whatever order XLA likes."""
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
    y, found = reduce_windows((x, xp.broadcast(sum(terms), x.shape)), padding, better, windows)
    if windows.local:
        tables = tables_of(xp, windows, ())
        found = found - winners.corners(xp, windows, tables, windows.index_strides, x.ndim, dtype)
    return [y, xp.cast(found, windows.winner_dtype)]


def reduce_windows(x: Any, start: Any, merge: Any, windows: Windows) -> Any:
    """`reduce_window` of an array or a tuple of them, for windows that it takes."""
    others = [stock_windows.StockAxis(1, 1, 0, 0)] * jax.tree.leaves(x)[0].ndim
    sizes, strides, before, after = zip(
        *windows.shape(others, stock_windows.explicit(windows) or ())
    )
    return jax.lax.reduce_window(x, start, merge, sizes, strides, tuple(zip(before, after)))
