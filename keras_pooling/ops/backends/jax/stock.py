"""The `portable` engine on JAX, with `reduce_window` for regular sums."""

import math
from collections.abc import Callable, Sequence

import jax

from keras_pooling.ops.backends.jax import maxima
from keras_pooling.ops.core import dtypes
from keras_pooling.ops.core.arrays import Array, Arrays
from keras_pooling.ops.core.primitives import Primitive
from keras_pooling.ops.core.windows import Windows
from keras_pooling.ops.engines import portable
from keras_pooling.ops.geometry import grids, stock_windows
from keras_pooling.ops.geometry.tables import divided, tables_of


def run(
    xp: Arrays,
    primitive: Primitive,
    windows: Windows,
    operands: Sequence[Array],
    runtime_tables: Sequence[Array],
) -> Sequence[Array]:
    sliced = primitive is Primitive.SUM_TRANSPOSE and portable.has_plain_gradient(xp, windows)
    if sliced and not portable.transposes_by_slices(xp, windows):
        return [_sum_transpose(xp, operands[0], windows, runtime_tables)]
    if primitive in (Primitive.NORM_GRADIENT, Primitive.NORM_TANGENT):
        linear, _, x = operands

        def norms(x: Array) -> Array:
            return run(xp, Primitive.NORM, windows, [x], ())[0]

        if primitive is Primitive.NORM_TANGENT:
            return [jax.jvp(norms, (x,), (linear,))[1]]
        return list(jax.vjp(norms, x)[1](linear))
    if portable.finds_minima(primitive, windows):
        return portable.minima(run, xp, primitive, windows, operands, runtime_tables)
    x = operands[0]
    selects = primitive in (Primitive.MAX, Primitive.ARGMAX) and xp.dtype(x) in dtypes.FLOATS
    if (
        selects
        and xp.prefers_own_maxima
        and (made := maxima.run(xp, primitive, windows, x, runtime_tables))
    ):
        return made
    if primitive in (Primitive.MAX, Primitive.SUM):
        windows, runtime_tables = grids.regularised(windows, runtime_tables)
    if primitive is Primitive.SUM and stock_windows.explicit(windows):
        return [_average(xp, x, windows)]
    return portable.run(xp, primitive, windows, operands, runtime_tables)


def reduced(x: Array, windows: Windows, merge: Callable[..., Array]) -> Array:
    """`reduce_window` with `lax.add` or `lax.max`, for windows that it takes."""
    return maxima.reduce_windows(x, 0.0 if merge is jax.lax.add else -math.inf, merge, windows)


def _average(xp: Arrays, x: Array, windows: Windows) -> Array:
    dtype = dtypes.averaged(x.dtype.name)
    total = reduced(xp.cast(x, dtypes.widened(dtype)), windows, jax.lax.add)
    return xp.cast(divided(xp, windows, total, tables_of(xp, windows, ())), dtype)


def _sum_transpose(
    xp: Arrays, y: Array, windows: Windows, runtime_tables: Sequence[Array]
) -> Array:
    wide = xp.ordered(y)
    cells = jax.ShapeDtypeStruct(windows.shape(y.shape, windows.input_sizes), wide.dtype)
    spread = jax.linear_transpose(
        lambda x: run(xp, Primitive.SUM, windows, [x], runtime_tables)[0], cells
    )
    return spread(wide)[0].astype(y.dtype)
