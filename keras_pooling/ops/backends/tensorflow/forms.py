"""The forms of stock ops on TensorFlow, each with its gradient."""

import functools
from collections.abc import Callable

import tensorflow as tf

from keras_pooling.ops.backends.tensorflow import maxima, pooling_ops, stock_gradients
from keras_pooling.ops.backends.tensorflow.stock_gradients import Gradient, with_gradient
from keras_pooling.ops.backends.tensorflow.tapes import vjp
from keras_pooling.ops.core import dtypes
from keras_pooling.ops.core.context import Context
from keras_pooling.ops.core.primitives import Primitive
from keras_pooling.ops.core.work import Call, Form, Pool, Work
from keras_pooling.ops.engines import portable
from keras_pooling.ops.engines.portable import by_axis, exported, global_maxima
from keras_pooling.ops.engines.portable.slices import UNROLLED
from keras_pooling.ops.geometry.stock_windows import are_disjoint
from keras_pooling.ops.geometry.tables import tables_of
from keras_pooling.ops.routing import forms
from keras_pooling.ops.routing.forms import bind_unary


def _maximum(
    name: str,
    condition: Callable[[Context, Work], bool],
    values: Callable[[Call, tf.Tensor], tf.Tensor],
    gradient: Gradient,
    devices: tuple[str, ...] | None = None,
    skips_nans: bool = False,
) -> Form:
    """Builds a form that computes maxima with TensorFlow's own max ops.

    Under XLA the form applies only on an accelerator, since elsewhere selects are faster.
    """

    def serves(context: Context, work: Work) -> bool:
        is_faster = context.sees_accelerator or not context.compiler
        has_floats = work.is_maximum and not (work.is_empty or context.runtime)
        return is_faster and has_floats and condition(context, work)

    def widened(call: Call, x: tf.Tensor) -> tf.Tensor:
        """Widens 16-bit floats, except on an accelerator in a graph that will not be converted.

        TensorFlow's CPU kernels would sum them in 16 bits, and the converters do not support them.
        """
        context = call.xp.context
        return (
            x if context.sees_accelerator and not context.may_be_converted else call.xp.ordered(x)
        )

    def forward(call: Call, x: tf.Tensor) -> tf.Tensor:
        pool = functools.partial(values, call)
        if call.xp.context.compiler and not call.work.windows.skip_nans:  # XLA's maxima drop NaN
            pool = functools.partial(portable.with_nans, call.xp, pool)
        return tf.cast(pool(widened(call, x)), x.dtype)

    def backward(call: Call, x: tf.Tensor, dy: tf.Tensor) -> tf.Tensor:
        return tf.cast(gradient(call, widened(call, x), widened(call, dy)), x.dtype)

    any_order = functools.partial(stock_gradients.of_maxima, backward)
    bind = functools.partial(with_gradient, bind_unary(forward), any_order)
    return Form(name, serves, bind, devices, skips_nans)


def _reduced(call: Call, x: tf.Tensor) -> tf.Tensor:
    return global_maxima.maxima(call.xp, x, call.work.windows)


def _reduced_gradient(call: Call, x: tf.Tensor, dy: tf.Tensor) -> tf.Tensor:
    found = global_maxima.winners(call.xp, x, _reduced(call, x), call.work.windows)
    return global_maxima.scatter_add(call.xp, dy, found, call.work.windows)


def _by_op_or_selects(call: Call, x: tf.Tensor) -> tf.Tensor:
    def by_selects() -> tf.Tensor:  # tf2onnx forgets the shape of what a branch captures
        return forms.general(call)(tf.ensure_shape(x, x.shape))[0]

    return maxima.if_finite(x, maxima.by_op(call, x), by_selects)


def _op_gradient(call: Call, x: tf.Tensor, dy: tf.Tensor) -> tf.Tensor:
    """Returns the gradient of `MaxPool`.

    This runs the forward op again, but Grappler merges that op with the one in the forward pass.
    """
    on_cpu = not call.xp.context.sees_accelerator
    (dx,) = vjp(functools.partial(maxima.by_op, call), [x], dy)
    # If no cell of a window is above the lowest float, oneDNN sends its gradient to the padding.
    return maxima.if_finite(x, dx, lambda: stock_gradients.general(call, x, dy)) if on_cpu else dx


def _can_gather(context: Context, work: Work) -> bool:
    fuses_slices = context.compiler and portable.has_plain_gradient(context, work.windows)
    return by_axis.has_maxima(work.windows) and not fuses_slices


def _gathered(call: Call, x: tf.Tensor) -> tf.Tensor:
    xp, windows = call.xp, call.work.windows
    return by_axis.maxima(xp, x, windows, tables_of(xp, windows, call.runtime_tables))


def _gathered_gradient(call: Call, x: tf.Tensor, dy: tf.Tensor) -> tf.Tensor:
    xp, windows, dx = call.xp, call.work.windows, None
    if not xp.context.compiler:
        tables = tables_of(xp, windows, call.runtime_tables)
        dx = by_axis.gradient(xp, x, xp.ordered(dy), windows, tables)
    return stock_gradients.general(call, x, dy) if dx is None else dx


def _fuses_average(context: Context, work: Work) -> bool:
    """Whether to average by slices. On disjoint windows, XLA runs those faster than `AvgPool`."""
    return work.is_average and bool(context.compiler) and are_disjoint(work.windows, UNROLLED)


def _has_average_op(context: Context, work: Work) -> bool:
    is_right = pooling_ops.supports(work) and not pooling_ops.may_overhang(work.windows)
    return work.is_average and is_right and not _fuses_average(context, work)


def _average(call: Call) -> Pool:
    xp, work, _ = call

    def forward(call: Call, x: tf.Tensor) -> tf.Tensor:
        y = pooling_ops.plain(xp, work, tf.cast(x, dtypes.summed(work.dtype)))
        return tf.cast(y, dtypes.averaged(work.dtype))

    def in_16_bits(call: Call, x: tf.Tensor, dy: tf.Tensor) -> tf.Tensor:
        return vjp(functools.partial(pooling_ops.plain, call.xp, call.work), [x], dy)[0]

    # With disjoint windows, each cell gets its gradient from one window and nothing is summed. So
    # on a GPU the gradient can stay in 16 bits.
    gradient_has_no_sums = xp.context.sees_accelerator and are_disjoint(work.windows, UNROLLED)
    if gradient_has_no_sums and work.dtype in dtypes.HALVES:
        return with_gradient(bind_unary(forward), in_16_bits, call)
    return bind_unary(forward)(call)


def _general(call: Call) -> Pool:
    context, work = call.xp.context, call.work
    reduces = work.primitive in (Primitive.MAX, Primitive.ARGMAX, Primitive.SUM)
    is_plain = portable.has_plain_gradient(context, work.windows) and not _fuses_average(
        context, work
    )
    if is_plain or not (reduces and work.dtype in dtypes.FLOATS):
        return forms.general(call)
    return with_gradient(forms.general, stock_gradients.general, call)


_RUNTIME_OP = exported.RuntimeOp(pooling_ops.supports, pooling_ops.plain)
FORMS = [
    *forms.for_runtimes(_RUNTIME_OP, lambda context: context.runtime),
    _maximum("reduction", lambda c, w: w.is_global, _reduced, _reduced_gradient),
    # This uses our general gradient, because XLA's own reads and writes twice as much memory.
    _maximum(
        "MaxPool under XLA",
        lambda c, w: bool(c.compiler) and maxima.has_op(c, w),
        maxima.by_op,
        stock_gradients.general,
    ),
    _maximum(
        "MaxPool with a branch",
        maxima.has_op,
        _by_op_or_selects,
        _op_gradient,
        ("cpu",),
        skips_nans=True,
    ),
    _maximum(
        "MaxPool with a correction",
        maxima.has_op,
        functools.partial(maxima.by_op, corrected=True),
        _op_gradient,
    ),
    _maximum("gathers", _can_gather, _gathered, _gathered_gradient),
    Form("AvgPool", _has_average_op, _average),
    forms.GENERAL._replace(bind=_general),
]
