"""The forms of stock ops on JAX."""

import functools
from collections.abc import Sequence

import jax

from keras_pooling.ops.backends.jax import reductions
from keras_pooling.ops.core import dtypes
from keras_pooling.ops.core.arrays import Array, Arrays
from keras_pooling.ops.core.context import Context, Mode
from keras_pooling.ops.core.primitives import Primitive
from keras_pooling.ops.core.protocols import Route
from keras_pooling.ops.core.windows import Windows
from keras_pooling.ops.core.work import Call, Form, Pool, Work
from keras_pooling.ops.engines import portable
from keras_pooling.ops.engines.portable import by_axis, global_maxima, onnx_nodes
from keras_pooling.ops.geometry.stock_windows import explicit
from keras_pooling.ops.geometry.tables import divided, tables_of
from keras_pooling.ops.routing import forms
from keras_pooling.ops.routing.forms import bind_unary


def _for_accelerator(context: Context, work: Work) -> bool:
    """Whether the call has floats and is known to be compiled for an accelerator.

    Only on an accelerator are XLA's max reductions faster than a chain of selects. An export does
    not count, because it may run on any device.
    """
    is_known = context.mode is Mode.COMPILED and not context.provisional
    return is_known and context.device != "cpu" and work.dtype in dtypes.FLOATS


def _is_fused(context: Context, work: Work) -> bool:
    return work.is_maximum and context.convolution_channels > 0


def _needs_no_nans(context: Context, work: Work) -> bool:
    """Whether the maximum need not propagate NaN, because its input comes from a fused ReLU.

    When XLA fuses a convolution, a ReLU and a pooling, the ReLU has already dropped any NaN.
    """
    return _is_fused(context, work) and context.follows_relu


def _is_reduction(context: Context, work: Work) -> bool:
    kinds = Primitive.MAX, Primitive.ARGMAX, Primitive.SCATTER_ADD
    is_whole = work.is_global and not work.windows.indexed
    return _for_accelerator(context, work) and is_whole and work.primitive in kinds


def _reduction(call: Call) -> Pool:
    xp, (_, primitive, windows, *_), _ = call
    if primitive is Primitive.SCATTER_ADD:
        return lambda y, found: [global_maxima.scatter_add(xp, y, found, windows)]

    def pool(x: Array) -> Sequence[Array]:
        y = portable.with_nans(xp, lambda x: global_maxima.maxima(xp, x, windows), x)
        found = xp.cast(global_maxima.winners(xp, x, y, windows), windows.winner_dtype)
        return [y, found] if primitive is Primitive.ARGMAX else [y]

    return pool


def _maxima_with_nans(call: Call, x: Array) -> Array:
    return portable.with_nans(call.xp, lambda x: reductions.maxima(x, call.work.windows), x)


def _gathered_maxima(call: Call, x: Array) -> Array:
    xp, windows = call.xp, call.work.windows
    tables = tables_of(xp, windows, call.runtime_tables)
    return portable.with_nans(xp, lambda x: by_axis.maxima(xp, x, windows, tables), x)


def _average(call: Call, x: Array) -> Array:
    xp, windows, dtype = call.xp, call.work.windows, dtypes.averaged(call.work.dtype)
    total = reductions.sums(xp.cast(x, dtypes.widened(dtype)), windows)
    return xp.cast(divided(xp, windows, total, tables_of(xp, windows, ())), dtype)


def _transposes_wide_windows(context: Context, work: Work) -> bool:
    windows = work.windows
    is_sliced = portable.has_plain_gradient(context, windows)
    is_wide = is_sliced and not portable.transposes_by_slices(context, windows)
    return work.primitive is Primitive.SUM_TRANSPOSE and is_wide


def _transposed_average(call: Call, y: Array) -> Array:
    xp, windows, wide = call.xp, call.work.windows, call.xp.ordered(y)
    cells = jax.ShapeDtypeStruct(windows.shape(y.shape, windows.input_sizes), wide.dtype)
    spread = jax.linear_transpose(
        lambda x: run(xp, Primitive.SUM, windows, [x], call.runtime_tables)[0], cells
    )
    return spread(wide)[0].astype(y.dtype)


def _norm_derivative(call: Call) -> Pool:
    def norms(x: Array) -> Array:
        return portable.run(call.xp, Primitive.NORM, call.work.windows, [x], ())[0]

    if call.work.primitive is Primitive.NORM_TANGENT:
        return lambda tangent, _, x: [jax.jvp(norms, (x,), (tangent,))[1]]
    return lambda dy, _, x: list(jax.vjp(norms, x)[1](dy))


ONNX = forms.for_runtimes(onnx_nodes.POOLING, lambda context: context.runtime)
FORMS = [
    *ONNX,
    Form(
        "fused reduce_window",
        _needs_no_nans,
        bind_unary(lambda call, x: reductions.maxima(x, call.work.windows)),
        ("cpu",),
        skips_nans=True,
    ),
    Form(
        "fused maximum and sum",
        _is_fused,
        bind_unary(lambda call, x: reductions.fusible_maxima(x, call.work.windows)),
        ("cpu",),
    ),
    Form("reduction", _is_reduction, _reduction),
    Form(
        "reduce_window with winners",
        lambda c, w: (
            _for_accelerator(c, w) and w.primitive is Primitive.ARGMAX and bool(explicit(w.windows))
        ),
        lambda call: functools.partial(reductions.with_winners, call.xp, call.work.windows),
        ("cuda", "ROCm"),  # on a TPU, `reduce_window` takes only one array at a time
    ),
    Form(
        "reduce_window with NaN",
        lambda c, w: _for_accelerator(c, w) and w.is_maximum and bool(explicit(w.windows)),
        bind_unary(_maxima_with_nans),
    ),
    Form(
        "gathers",
        lambda c, w: _for_accelerator(c, w) and w.is_maximum and by_axis.has_maxima(w.windows),
        bind_unary(_gathered_maxima),
    ),
    Form(
        "summed windows",
        lambda c, w: w.is_average and bool(explicit(w.windows)),
        bind_unary(_average),
    ),
    Form("transposed average", _transposes_wide_windows, bind_unary(_transposed_average)),
    Form(
        "derivative of a norm",
        lambda c, w: w.primitive in (Primitive.NORM_GRADIENT, Primitive.NORM_TANGENT),
        _norm_derivative,
    ),
    forms.GENERAL,
]
run = functools.partial(forms.run, FORMS)


def in_onnx(
    xp: Arrays,
    primitive: Primitive,
    windows: Windows,
    operands: Sequence[Array],
    runtime_tables: Sequence[Array],
) -> Sequence[Array]:
    """As `run`, but raises if `operands[0]` has unknown sizes that jax2onnx cannot export."""
    route = Route("portable", "an export holds stock ops alone")
    form, pool = forms.plan(FORMS, xp, primitive, windows, operands[0], runtime_tables, route)
    onnx_nodes.check_sizes(xp, operands[0], windows.static or form in ONNX)
    return pool(*operands)
