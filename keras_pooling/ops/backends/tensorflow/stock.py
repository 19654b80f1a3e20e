"""The portable engine on TensorFlow, with its pooling ops' faults mended."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from keras_pooling.ops.backends.tensorflow import context
from keras_pooling.ops.backends.tensorflow.namespace import TensorFlowArrays
from keras_pooling.ops.core import dtypes
from keras_pooling.ops.core.arrays import Array
from keras_pooling.ops.core.primitives import Primitive
from keras_pooling.ops.core.windows import Windows
from keras_pooling.ops.engines import portable
from keras_pooling.ops.engines.portable.slices import UNROLLED
from keras_pooling.ops.geometry import grids, stock_windows
from keras_pooling.ops.geometry.tables import tables_of

_NEVER_OVERHANGS = 4
"""The widest window for which `_may_overhang` is always false."""
_MOST_COPIES = 16
"""Maxima are not taken on a grid that would copy each cell more often than this."""


def run(
    xp: TensorFlowArrays,
    primitive: Primitive,
    windows: Windows,
    operands: Sequence[Array],
    runtime_tables: Sequence[Array],
) -> Sequence[tf.Tensor]:
    if portable.finds_minima(primitive, windows):
        return portable.minima(run, xp, primitive, windows, operands, runtime_tables)
    x, reduces = operands[0], primitive in (Primitive.MAX, Primitive.ARGMAX, Primitive.SUM)
    if primitive in (Primitive.MAX, Primitive.SUM):
        windows, runtime_tables = grids.regularised(windows, runtime_tables)
    if not (reduces and x.dtype.is_floating) or _has_right_gradient(xp, primitive, x, windows):
        return _forward(xp, primitive, windows, operands, runtime_tables)
    traced = [t for t in runtime_tables if tf.is_tensor(t)]

    @tf.custom_gradient
    def pool(x: tf.Tensor, *tensors: tf.Tensor) -> Any:
        given = iter(tensors)
        own = [next(given) if tf.is_tensor(t) else t for t in runtime_tables]

        def gradient(dy: tf.Tensor, *_: Any) -> list[tf.Tensor | None]:
            dx = _gradient(for_gradients(), primitive, windows, tf.stop_gradient(x), dy, own)
            return [dx, *[None] * len(tensors)]

        return _forward(xp, primitive, windows, [x], own), gradient

    return pool(x, *traced)


def for_gradients() -> TensorFlowArrays:
    """The namespace inside a custom gradient, where no tape shows that one is being taken."""
    return TensorFlowArrays(tf, context.of_call(None)._replace(wants_gradient=True))


def _forward(
    xp: TensorFlowArrays,
    primitive: Primitive,
    windows: Windows,
    operands: Sequence[Array],
    runtime_tables: Sequence[Array],
) -> list[tf.Tensor]:
    x = operands[0]
    if primitive is Primitive.MAX and x.dtype.is_floating and not xp.under_xla:
        return [tf.cast(_maxima(xp, xp.ordered(x), windows, runtime_tables), x.dtype)]
    if primitive is Primitive.SUM:
        return [_average(xp, x, windows, runtime_tables)]
    return list(portable.run(xp, primitive, windows, operands, runtime_tables))


def _has_right_gradient(
    xp: TensorFlowArrays, primitive: Primitive, x: tf.Tensor, windows: Windows
) -> bool:
    """Whether TensorFlow's own gradient of `_forward` is ours, with no needless scatter."""
    if primitive is Primitive.MAX and not xp.under_xla:  # it is wrong for ties
        return False
    if primitive is Primitive.SUM and (
        _may_overhang(windows) or (xp.under_xla and stock_windows.are_disjoint(windows, UNROLLED))
    ):
        return False
    return _is_plain_average(xp, primitive, x, windows) or portable.has_plain_gradient(xp, windows)


def _gradient(
    xp: TensorFlowArrays,
    primitive: Primitive,
    windows: Windows,
    x: tf.Tensor,
    dy: tf.Tensor,
    runtime_tables: Sequence[Array],
) -> tf.Tensor:
    """Finds dynamic sizes and winners anew, because a saved gradient keeps only the inputs."""
    pooled = slice(windows.first, windows.stop)
    dy = shaped(dy, windows.shape(x.shape, windows.without_dynamic_sizes().output_sizes))
    if not windows.static:
        pairs = zip(xp.shape(x)[pooled], xp.shape(dy)[pooled])
        windows = windows.with_sizes([size for pair in pairs for size in pair])
    plain = portable.has_plain_gradient(xp, windows)
    if plain and not (primitive is Primitive.SUM and portable.transposes_by_slices(xp, windows)):
        return pulled_back(
            lambda x: portable.run(xp, primitive, windows, [x], runtime_tables)[0], [x], dy
        )[0]
    winners: Sequence[Array] = ()
    if primitive is not Primitive.SUM:
        _, *winners = portable.run(xp, Primitive.ARGMAX, windows, [x], runtime_tables)
    return _linear(xp, primitive.transpose, windows, dy, winners, runtime_tables)


def _linear(
    xp: TensorFlowArrays,
    primitive: Primitive,
    windows: Windows,
    x: tf.Tensor,
    winners: Sequence[Array],
    runtime_tables: Sequence[Array],
) -> tf.Tensor:
    """Runs a derivative with its transpose as its gradient. TensorFlow's own would scatter."""

    @tf.custom_gradient
    def apply(x: tf.Tensor) -> Any:
        (y,) = portable.run(xp, primitive, windows, [x, *winners], runtime_tables)

        def gradient(dy: tf.Tensor) -> tf.Tensor:
            return _linear(
                xp, primitive.transpose, windows, shaped(dy, y.shape), winners, runtime_tables
            )

        return y, gradient

    return apply(x)


def shaped(dy: Any, shape: Any) -> tf.Tensor:
    """A gradient as a dense tensor that is known to have its result's shape, or a refusal."""
    dy = tf.convert_to_tensor(dy)
    dy.shape.assert_is_compatible_with(shape)
    return dy if dy.shape.is_subtype_of(tf.TensorShape(shape)) else tf.ensure_shape(dy, shape)


def pulled_back(
    function: Callable[..., tf.Tensor], inputs: Sequence[tf.Tensor], dy: tf.Tensor
) -> list[tf.Tensor]:
    """The gradients of `function(*inputs)`, for use inside a custom gradient."""
    with tf.GradientTape() as tape:
        tape.watch(inputs)
        y = function(*inputs)
    found = tape.gradient(y, inputs, dy)
    if found[0] is None:  # while forward mode calls a gradient, no new tape records
        symbolic = tf.function(lambda xs, dy: tf.gradients(function(*xs), xs, dy), autograph=False)
        found = symbolic(inputs, dy)
    return [tf.convert_to_tensor(gradient) for gradient in found]


def _has_op(x: Array, windows: Windows) -> bool:
    fits = (
        dtypes.widened(x.dtype.name) == "float32"
        and x.shape.rank == windows.rank + 2
        and 0 not in x.shape
    )
    padding = stock_windows.named_padding(windows)
    if padding == "same":  # ONNX Runtime comes to negative padding where windows leave gaps
        axes: Any = windows.axes
        fits = fits and all(a.static or a.rule.stride <= a.rule.window_size for a in axes)
    return fits and padding is not None


def _pool(xp: TensorFlowArrays, pool: Callable[..., Array], x: Array, windows: Windows) -> Array:
    rank, padding = windows.rank, str(stock_windows.named_padding(windows)).upper()
    rules: list[Any] = [axis.rule for axis in windows.axes]
    if windows.first == 2:  # the CPU kernels are channels-last only
        x = tf.transpose(x, [0, *range(2, rank + 2), 1])
    sizes, strides = [r.window_size for r in rules], [r.stride for r in rules]
    if rank < 3 or xp.under_xla or xp.context.for_onnx:
        y = pool(x, sizes, strides, padding)
    else:  # LiteRT has no 3-D pooling, so planes are pooled first and then the depth
        batch, depth, *plane, channels = xp.shape(x)
        _, *pooled = windows.output_sizes
        y = xp.reshape(x, (batch * depth, *plane, channels))
        y = pool(y, sizes[1:], strides[1:], padding)
        y = xp.reshape(y, (batch, depth, pooled[0] * pooled[1], channels))
        y = pool(y, [sizes[0], 1], [strides[0], 1], padding)
        y = xp.reshape(y, (batch, *windows.output_sizes, channels))
    return tf.transpose(y, [0, rank + 1, *range(1, rank + 1)]) if windows.first == 2 else y


def _is_plain_average(
    xp: TensorFlowArrays, primitive: Primitive, x: tf.Tensor, windows: Windows
) -> bool:
    plain = windows.divisor is None and not stock_windows.counts_padding(windows)
    # On disjoint windows, XLA fuses slices into a faster average than its own.
    fuses = xp.under_xla and stock_windows.are_disjoint(windows, UNROLLED)
    return primitive is Primitive.SUM and plain and not fuses and _has_op(x, windows)


def _average(
    xp: TensorFlowArrays, x: tf.Tensor, windows: Windows, runtime_tables: Sequence[Array]
) -> tf.Tensor:
    dtype = dtypes.averaged(x.dtype.name)
    x = tf.cast(x, dtypes.widened(dtype))
    if _is_plain_average(xp, Primitive.SUM, x, windows):
        return tf.cast(_pool(xp, tf.nn.avg_pool, x, windows), dtype)
    return tf.cast(portable.averages(xp, x, windows, tables_of(xp, windows, runtime_tables)), dtype)


def _maxima(
    xp: TensorFlowArrays, x: tf.Tensor, windows: Windows, runtime_tables: Sequence[Array]
) -> tf.Tensor:
    """Uses TensorFlow's own maxima wherever they are right, since they are faster than selects."""
    has_op = _has_op(x, windows)
    known = windows.static and not any(map(tf.is_tensor, runtime_tables))

    def exact(x: tf.Tensor) -> tf.Tensor:
        return portable.maxima(xp, x, windows, tables_of(xp, windows, runtime_tables), False)[0]

    def quick(x: tf.Tensor) -> tf.Tensor:
        if has_op:
            return _pool(xp, tf.nn.max_pool, x, windows)
        return portable.finite_maxima(xp, x, windows, tables_of(xp, windows, runtime_tables))

    if not (has_op or known) or 0 in x.shape:
        return exact(x)
    if windows.skip_nans:
        return quick(x) if has_op else _skipping_maxima(xp, x, windows, runtime_tables)
    return tf.cond(  # the op drops NaN and loses -inf; one sum tells whether there is any
        tf.abs(tf.reduce_sum(x)) < np.inf,
        # tf2onnx forgets the shape of what a branch captures.
        lambda: quick(tf.ensure_shape(x, x.shape)),
        lambda: exact(tf.ensure_shape(x, x.shape)),
    )


def _skipping_maxima(
    xp: TensorFlowArrays, x: tf.Tensor, windows: Windows, runtime_tables: Sequence[Array]
) -> tf.Tensor:
    """Takes maxima by a gather and a pooling op for each axis. Both can be quantised."""
    tables = grids.known_tables(windows, runtime_tables)
    modest = all(
        (a.window_size or a.input_size) * a.output_size <= _MOST_COPIES * a.input_size
        for a in windows.axes
    )
    if not (tables and modest and x.dtype == tf.float32):
        return portable.maxima(xp, x, windows, tables_of(xp, windows, runtime_tables), False)[0]
    for dim, (axis, table) in enumerate(zip(windows.axes, tables), windows.first):
        grid = grids.for_maxima(axis, table)
        if not np.array_equal(grid.cells, np.arange(axis.input_size)):
            x = xp.take(x, grid.cells, dim)
        x = _pool_axis(xp, x, dim, grid)
    return x


def _pool_axis(xp: TensorFlowArrays, x: tf.Tensor, dim: int, grid: grids.Grid) -> tf.Tensor:
    if x.shape.rank == 4 and dim in (1, 2):  # the op's own layout
        size, stride = ((n, 1) if dim == 1 else (1, n) for n in (grid.window_size, grid.stride))
        return tf.nn.max_pool2d(x, size, stride, "VALID")
    shape = xp.shape(x)
    rows = xp.reshape(x, (math.prod(shape[:dim]), 1, shape[dim], math.prod(shape[dim + 1 :])))
    y = _pool_axis(xp, rows, 2, grid)
    return xp.reshape(y, (*shape[:dim], y.shape[2], *shape[dim + 1 :]))


def _may_overhang(windows: Windows) -> bool:
    """Whether a "same" window may be longer than an axis and still leave out its last cell.

    Without oneDNN, the gradient of TensorFlow's average counts that cell in.
    """
    axes: Any = windows.axes
    return stock_windows.named_padding(windows) == "same" and any(
        axis.rule.window_size > max(axis.input_size if axis.static else 0, _NEVER_OVERHANGS)
        for axis in axes
    )
