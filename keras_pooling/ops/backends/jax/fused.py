"""Pooling in the few ops that XLA's CPU backend fuses with a convolution.

A maximum loses NaN in there, and a `where` would split the pass. So NaN is brought back by
subtracting `0 / (1 + sum of squares)`, which is NaN for a window that holds one and otherwise 0.
"""

from collections.abc import Sequence

import jax
import numpy as np

from keras_pooling.ops.backends.jax import stock
from keras_pooling.ops.core.arrays import Array, Arrays
from keras_pooling.ops.core.primitives import Primitive
from keras_pooling.ops.core.windows import Windows
from keras_pooling.ops.geometry import stock_windows


def run(
    xp: Arrays, primitive: Primitive, windows: Windows, x: Array, before_relu: Array | None = None
) -> Sequence[Array]:
    """If a ReLU gives `x`, `before_relu` is its input, which still has its NaN."""
    source = x if before_relu is None else before_relu
    if primitive is Primitive.SUM:
        (y,) = stock.run(xp, primitive, windows, [x], ())
        if before_relu is None:
            return [y]
        return [y - 0.0 / (1 + stock.reduced(source * source, windows, jax.lax.add))]
    if windows.skip_nans:
        return [stock.reduced(xp.where(xp.isnan(source), -np.inf, x), windows, jax.lax.max)]
    y, squares = _maxima_and_squares(source, windows)
    y = y if before_relu is None else xp.maximum(y, 0)  # the ReLU costs less after the pooling
    return [y - 0.0 / (1 + squares)]


def _maxima_and_squares(x: Array, windows: Windows) -> tuple[Array, Array]:
    """Windows that tile the input are reduced through one reshape.

    With two `reduce_window`s the pass needs more scratch memory, which glibc then gives back to the
    system after every call. The page faults cost far more than the second sum.
    """
    axes = stock_windows.explicit(windows) or []
    (batch, *sizes, channels), counts = x.shape, windows.output_sizes
    tiles = zip(axes, sizes, counts)
    if not all(a == (a.stride, a.stride, 0, 0) and a.stride * m == n for a, n, m in tiles):
        return stock.reduced(x, windows, jax.lax.max), stock.reduced(x * x, windows, jax.lax.add)
    x = x.reshape(batch, counts[0], axes[0].stride, counts[1], axes[1].stride, channels)
    return x.max((2, 4)), (x * x).sum((2, 4))
