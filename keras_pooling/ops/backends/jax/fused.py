"""Pooling in the few ops that XLA's CPU backend fuses with a convolution.

A maximum loses NaN in there, and a `where` would split the pass. So NaN is brought back by
subtracting `0 / (1 + sum of squares)`, which is NaN for a window that holds one and otherwise 0.
"""

import functools
from collections.abc import Sequence

import jax
import numpy as np

from keras_pooling.ops.backends.jax import stock
from keras_pooling.ops.core.arrays import Array, Arrays
from keras_pooling.ops.core.primitives import Primitive
from keras_pooling.ops.core.windows import Windows


def run(
    xp: Arrays,
    primitive: Primitive,
    windows: Windows,
    ends_in_relu: bool,
    x: Array,
    *before_relus: Array,
) -> Sequence[Array]:
    """`before_relus` holds the values that `x` is made from, before a ReLU could lose their NaN."""
    if primitive is Primitive.MAX and windows.skip_nans:
        if ends_in_relu and len(before_relus) == 1 and _relu_clears_nans(x.shape, windows):
            return [_maxima_of_relu(before_relus[0], windows)]
        for witness in before_relus or (x,):
            x = xp.where(xp.either(xp.isnan(witness), xp.isnan(x)), -np.inf, x)
        return [stock.reduced(x, windows, jax.lax.max)]
    witnesses = before_relus
    if primitive is Primitive.SUM:
        (y,) = stock.run(xp, primitive, windows, [x], ())
    elif ends_in_relu:  # the ReLU costs less after the pooling
        y = xp.maximum(stock.reduced(before_relus[0], windows, jax.lax.max), 0)
    else:
        y, witnesses = stock.reduced(x, windows, jax.lax.max), (x, *before_relus)
    for witness in witnesses:
        y = y - 0.0 / (1 + stock.reduced(witness * witness, windows, jax.lax.add))
    return [y]


def _maxima_of_relu(x: Array, windows: Windows) -> Array:
    return stock.reduced(jax.numpy.maximum(x, 0), windows, jax.lax.max)


@functools.lru_cache(maxsize=256)
def _relu_clears_nans(shape: tuple[int, ...], windows: Windows) -> bool:
    """Whether a fused ReLU turns NaN into 0 at this shape. XLA promises nothing, so it is tried."""
    x = np.resize(np.array([1, np.nan, 2, np.nan, np.nan, 3, -1], np.float32), shape)
    with jax.default_device(jax.local_devices(backend="cpu")[0]), jax.debug_nans(False):
        program = jax.jit(_maxima_of_relu, static_argnums=1).lower(x, windows).compile()
        return np.array_equal(program(x), program(np.nan_to_num(x)))
