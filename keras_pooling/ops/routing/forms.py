"""Runs a primitive in the first of a backend's forms that supports it.

The forms that the backends share are defined here too.

No form has to handle minima, other rules whose windows happen to be regular, skipping NaN, or
integers that are summed in a wider type. `plan` first reduces each of those to the plain case.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from keras_pooling.ops import routing
from keras_pooling.ops.core import dtypes
from keras_pooling.ops.core.arrays import Array, Arrays
from keras_pooling.ops.core.context import Context
from keras_pooling.ops.core.primitives import Primitive
from keras_pooling.ops.core.windows import Windows
from keras_pooling.ops.core.work import Call, Form, Pool, Work
from keras_pooling.ops.engines import portable
from keras_pooling.ops.engines.portable import exported
from keras_pooling.ops.geometry import grids, stock_windows


def bind_unary(function: Callable[[Call, Array], Array]) -> Callable[[Call], Pool]:
    """Makes a form's `bind` from a function of the call and one operand, with one result."""
    return lambda call: lambda x: [function(call, x)]


def general(call: Call) -> Pool:
    xp, work, runtime_tables = call
    return lambda *operands: portable.run(
        xp, work.primitive, work.windows, operands, runtime_tables
    )


GENERAL = Form("general", lambda context, work: True, general, skips_nans=True)


def for_runtimes(op: exported.RuntimeOp, applies: Callable[[Context], object]) -> list[Form]:
    """Returns the forms for an export to ONNX or LiteRT, or for a twin in Keras's own ops.

    `op` is the pooling op of that runtime.
    """

    def form(name: str, condition: Callable[..., bool], function: Callable[..., Array]) -> Form:
        def serves(context: Context, work: Work) -> bool:
            is_pooling = (work.is_maximum or work.is_average) and not work.is_empty
            return bool(applies(context)) and is_pooling and condition(op, context, work)

        def pool(call: Call, x: Array) -> Array:
            xp, dtype = call.xp, call.work.dtype
            y = function(op, call, xp.cast(x, dtypes.summed(dtype)))
            return xp.cast(y, dtypes.averaged(dtype))

        return Form(name, serves, bind_unary(pool))

    return [
        form("export: reduction", exported.is_reduction, exported.reduction),
        form("export: pooling op", exported.has_op, exported.by_op),
        form("export: gathers", exported.can_gather, exported.by_gathers),
    ]


class Plan(NamedTuple):
    form: Form
    pool: Pool
    """Can be reused for other operands of the same shapes and dtypes as the call's."""


def plan(
    forms: Sequence[Form],
    xp: Arrays,
    primitive: Primitive,
    windows: Windows,
    x: Array,
    runtime_tables: Sequence[Array],
    route: routing.Route = routing.OF_A_DERIVATIVE,
) -> Plan:
    """Chooses and logs the form. `x` is the first operand."""
    dtype, is_global = xp.dtype(x), stock_windows.is_global(windows)
    selects = primitive in (Primitive.MAX, Primitive.ARGMAX) and dtype in dtypes.FLOATS
    widens = primitive is Primitive.SUM and windows.result is not None
    dtype = windows.sum_dtype(dtype) if widens else dtype
    negates = selects and windows.smallest
    windows = windows._replace(smallest=False) if negates else windows
    if primitive in (Primitive.MAX, Primitive.SUM):
        windows, runtime_tables = grids.regularised(windows, runtime_tables)
    work = Work(dtype, primitive, windows, tuple(x.shape), is_global)
    form = routing.choose_form(forms, xp.context, work, route)
    pool = form.bind(Call(xp, work, runtime_tables))
    skips = selects and windows.skip_nans and not (xp.context.quantised or work.is_empty)
    if skips and (xp.context.may_be_converted or not form.skips_nans):
        pool = functools.partial(_skipping_nans, xp, windows, pool)
    if widens:
        pool = functools.partial(_widened, xp, dtype, pool)
    return Plan(form, functools.partial(_negated, pool) if negates else pool)


def _skipping_nans(
    xp: Arrays, windows: Windows, pool: Pool, x: Array, *others: Array
) -> list[Array]:
    """Takes maxima that skip NaN, however `pool` itself treats NaN.

    NaN is replaced by a value that beats no number. A second pooling finds the windows that hold a
    number, and the first such cell of each.
    """
    is_nan, fill = xp.isnan(x), cast(Any, -np.inf)
    # A quantiser cannot handle `-inf`, so the fill value lies just below the data instead.
    if xp.context.may_be_converted:
        lowest = exported.reduced(xp.min, xp.stop_gradient(xp.where(is_nan, 0.0, x)), windows)
        fill = xp.minimum(lowest, -float(np.finfo(np.float16).tiny)) * exported.JUST_ABOVE_ONE
    y, *winners = pool(xp.where(is_nan, fill, x), *others)
    has_number, *firsts = pool(1 - xp.cast(is_nan, xp.dtype(x)), *others)
    winners = [xp.where(y > fill, found, first) for found, first in zip(winners, firsts)]
    return [exported.or_nan(xp, y, has_number > 0), *winners]


def _widened(xp: Arrays, dtype: str, pool: Pool, x: Array, *others: Array) -> Sequence[Array]:
    return pool(xp.cast(x, dtype), *others)


def _negated(pool: Pool, x: Array, *others: Array) -> Sequence[Array]:
    y, *winners = pool(-x, *others)
    return [-y, *winners]


def run(
    forms: Sequence[Form],
    xp: Arrays,
    primitive: Primitive,
    windows: Windows,
    operands: Sequence[Array],
    runtime_tables: Sequence[Array],
    route: routing.Route = routing.OF_A_DERIVATIVE,
) -> Sequence[Array]:
    return plan(forms, xp, primitive, windows, operands[0], runtime_tables, route).pool(*operands)
