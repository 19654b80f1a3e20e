"""The `portable` engine on TensorFlow: its own pooling ops, and gradients that never scatter."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from keras_pooling.ops.backends.tensorflow import context, maxima, pooling_ops
from keras_pooling.ops.backends.tensorflow.namespace import TensorFlowArrays
from keras_pooling.ops.backends.tensorflow.tapes import custom_gradient, local, pulled_back, shaped
from keras_pooling.ops.core import dtypes
from keras_pooling.ops.core.arrays import Array
from keras_pooling.ops.core.primitives import Primitive
from keras_pooling.ops.core.windows import Windows
from keras_pooling.ops.engines import portable
from keras_pooling.ops.engines.portable import exported
from keras_pooling.ops.engines.portable.slices import UNROLLED
from keras_pooling.ops.geometry import grids, stock_windows
from keras_pooling.ops.geometry.tables import drawn_ahead, tables_of


def run(
    xp: TensorFlowArrays,
    primitive: Primitive,
    windows: Windows,
    operands: Sequence[Array],
    runtime_tables: Sequence[Array],
) -> Sequence[tf.Tensor]:
    if (y := exported.run(xp, primitive, windows, operands[0], runtime_tables)) is not None:
        return [y]
    if portable.finds_minima(primitive, windows):
        return portable.minima(run, xp, primitive, windows, operands, runtime_tables)
    x, reduces = operands[0], primitive in (Primitive.MAX, Primitive.ARGMAX, Primitive.SUM)
    windows, runtime_tables = drawn_ahead(xp, windows, runtime_tables)
    own_maxima = _takes_own_maxima(xp, primitive, x)
    is_reduction = own_maxima and maxima.is_reduction(xp, windows)
    if primitive in (Primitive.MAX, Primitive.SUM) and not is_reduction:
        windows, runtime_tables = grids.regularised(windows, runtime_tables)
    if not (reduces and x.dtype.is_floating) or _has_right_gradient(xp, primitive, x, windows):
        return _forward(xp, primitive, windows, operands, runtime_tables)
    traced = [t for t in runtime_tables if tf.is_tensor(t)]

    @custom_gradient
    def pool(x: tf.Tensor, *tensors: tf.Tensor) -> Any:
        given = iter(tensors)
        own = [next(given) if tf.is_tensor(t) else t for t in runtime_tables]

        def gradient(dy: tf.Tensor, *_: Any) -> list[tf.Tensor | None]:
            dx = _gradient(for_gradients(), primitive, windows, x, dy, own)
            return [dx, *[None] * len(tensors)]

        return _forward(xp, primitive, windows, [x], own), gradient

    return pool(x, *traced)


def for_gradients() -> TensorFlowArrays:
    """The namespace inside a custom gradient, where no tape shows that one is being taken."""
    return TensorFlowArrays(tf, context.of_call(None)._replace(wants_gradient=True))


def _takes_own_maxima(xp: TensorFlowArrays, primitive: Primitive, x: tf.Tensor) -> bool:
    return primitive is Primitive.MAX and x.dtype.is_floating and xp.prefers_own_maxima


def _for_maxima(xp: TensorFlowArrays, x: tf.Tensor) -> tf.Tensor:
    """The CPU's kernels would sum 16-bit floats in 16 bits, and the converters lack them."""
    return x if xp.context.sees_accelerator and xp.prefers_slices() else xp.ordered(x)


def _forward(
    xp: TensorFlowArrays,
    primitive: Primitive,
    windows: Windows,
    operands: Sequence[Array],
    runtime_tables: Sequence[Array],
) -> list[tf.Tensor]:
    x = operands[0]
    if _takes_own_maxima(xp, primitive, x):
        return [tf.cast(maxima.values(xp, _for_maxima(xp, x), windows, runtime_tables), x.dtype)]
    if primitive is Primitive.SUM:
        return [_average(xp, x, windows, runtime_tables)]
    return list(portable.run(xp, primitive, windows, operands, runtime_tables))


def _has_right_gradient(
    xp: TensorFlowArrays, primitive: Primitive, x: tf.Tensor, windows: Windows
) -> bool:
    """Whether TensorFlow's own gradient of `_forward` is ours, with no needless scatter."""
    if _takes_own_maxima(xp, primitive, x) or _spreads_halves(xp, primitive, x, windows):
        return False
    if primitive is Primitive.SUM and (
        pooling_ops.may_overhang(windows)
        or (xp.under_xla and stock_windows.are_disjoint(windows, UNROLLED))
    ):
        return False
    return _is_plain_average(xp, primitive, x, windows) or portable.has_plain_gradient(xp, windows)


def _spreads_halves(
    xp: TensorFlowArrays, primitive: Primitive, x: tf.Tensor, windows: Windows
) -> bool:
    """Whether the gradient of an average adds nothing up, and so can stay in 16 bits on a GPU."""
    if not (xp.context.sees_accelerator and x.dtype.name in dtypes.HALVES):
        return False
    disjoint = stock_windows.are_disjoint(windows, UNROLLED)
    plain = _is_plain_average(xp, primitive, x, windows) and not pooling_ops.may_overhang(windows)
    return disjoint and plain


def _gradient(
    xp: TensorFlowArrays,
    primitive: Primitive,
    windows: Windows,
    x: tf.Tensor,
    dy: tf.Tensor,
    runtime_tables: Sequence[Array],
) -> tf.Tensor:
    """Finds dynamic sizes and winners anew, because a saved gradient keeps only the inputs."""
    x, *runtime_tables = local([x, *runtime_tables])
    pooled = slice(windows.first, windows.stop)
    dy = shaped(dy, windows.shape(x.shape, windows.without_dynamic_sizes().output_sizes))
    if not windows.static:
        pairs = zip(xp.shape(x)[pooled], xp.shape(dy)[pooled])
        windows = windows.with_sizes([size for pair in pairs for size in pair])
    if _spreads_halves(xp, primitive, x, windows):
        return pulled_back(lambda x: pooling_ops.pool(xp, tf.nn.avg_pool, x, windows), [x], dy)[0]
    if not _takes_own_maxima(xp, primitive, x):
        return _gradient_by_selects(xp, primitive, windows, x, dy, runtime_tables)

    @custom_gradient
    def to_winners(dy: tf.Tensor) -> Any:
        cells, values = _for_maxima(xp, x), _for_maxima(xp, dy)

        def by_selects() -> tf.Tensor:
            return _gradient_by_selects(xp, primitive, windows, cells, values, runtime_tables)

        def from_winners(dx: tf.Tensor) -> tf.Tensor:
            winners = _winners(xp, windows, x, runtime_tables)
            dx = shaped(dx, x.shape)
            return _linear(xp, Primitive.GATHER, windows, dx, winners, runtime_tables)

        dx = maxima.gradient(xp, cells, values, windows, runtime_tables, by_selects)
        return tf.cast(dx, x.dtype), from_winners

    return to_winners(dy)


def _gradient_by_selects(
    xp: TensorFlowArrays,
    primitive: Primitive,
    windows: Windows,
    x: tf.Tensor,
    dy: tf.Tensor,
    runtime_tables: Sequence[Array],
) -> tf.Tensor:
    plain = portable.has_plain_gradient(xp, windows)
    if plain and not (primitive is Primitive.SUM and portable.transposes_by_slices(xp, windows)):

        def pool(x: tf.Tensor) -> tf.Tensor:
            return portable.run(xp, primitive, windows, [x], runtime_tables)[0]

        return pulled_back(pool, [tf.stop_gradient(x)], dy)[0]
    winners = () if primitive is Primitive.SUM else _winners(xp, windows, x, runtime_tables)
    return _linear(xp, primitive.transpose, windows, dy, winners, runtime_tables)


def _winners(
    xp: TensorFlowArrays, windows: Windows, x: tf.Tensor, runtime_tables: Sequence[Array]
) -> Sequence[Array]:
    return portable.run(xp, Primitive.ARGMAX, windows, [tf.stop_gradient(x)], runtime_tables)[1:]


def _linear(
    xp: TensorFlowArrays,
    primitive: Primitive,
    windows: Windows,
    x: tf.Tensor,
    winners: Sequence[Array],
    runtime_tables: Sequence[Array],
) -> tf.Tensor:
    """Runs a derivative with its transpose as its gradient. TensorFlow's own would scatter."""

    @custom_gradient
    def apply(x: tf.Tensor) -> Any:
        (y,) = portable.run(xp, primitive, windows, [x, *winners], runtime_tables)

        def gradient(dy: tf.Tensor) -> tf.Tensor:
            dy, kept = shaped(dy, y.shape), (local(winners), local(runtime_tables))
            return _linear(xp, primitive.transpose, windows, dy, *kept)

        return y, gradient

    return apply(x)


def _is_plain_average(
    xp: TensorFlowArrays, primitive: Primitive, x: tf.Tensor, windows: Windows
) -> bool:
    plain = windows.divisor is None and not stock_windows.counts_padding(windows)
    # On disjoint windows, XLA fuses slices into a faster average than its own.
    fuses = xp.under_xla and stock_windows.are_disjoint(windows, UNROLLED)
    return primitive is Primitive.SUM and plain and not fuses and pooling_ops.take(x, windows)


def _average(
    xp: TensorFlowArrays, x: tf.Tensor, windows: Windows, runtime_tables: Sequence[Array]
) -> tf.Tensor:
    dtype = dtypes.averaged(x.dtype.name)
    x = tf.cast(x, dtypes.widened(dtype))
    if _is_plain_average(xp, Primitive.SUM, x, windows):
        return tf.cast(pooling_ops.pool(xp, tf.nn.avg_pool, x, windows), dtype)
    return tf.cast(portable.averages(xp, x, windows, tables_of(xp, windows, runtime_tables)), dtype)
