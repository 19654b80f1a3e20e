"""Maxima and averages for ONNX, LiteRT and twins. They assume that there is no NaN.

Regular windows use the runtime's own pooling op. Other windows are gathered side by side, one axis
at a time. The graphs contain no NaN, infinity or branch, so a quantiser can convert all of them.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from keras_pooling.ops.core.arrays import Array, Arrays
from keras_pooling.ops.core.context import Context
from keras_pooling.ops.core.host import HOST
from keras_pooling.ops.core.windows import Axis, Table, Windows
from keras_pooling.ops.core.work import Call, Work
from keras_pooling.ops.engines.portable import gathers
from keras_pooling.ops.geometry import grids, sliding, stock_windows
from keras_pooling.ops.geometry.sliding import Sliding
from keras_pooling.ops.geometry.tables import divided, tables_of

JUST_ABOVE_ONE = 1 + 2**-6
"""A number close to 1 that is still above 1 when it is rounded to bfloat16."""
_MOST_COPIES = 16
"""Gathering copies a cell once for each window that holds it. Above this many copies on average, a
form that copies less is used."""


class RuntimeOp(NamedTuple):
    """A runtime's own maximum or average of undilated regular windows."""

    supports: Callable[[Work], bool]
    pool: Callable[[Arrays, Work, Array], Array]


def is_reduction(op: RuntimeOp, context: Context, work: Work) -> bool:
    return work.is_global and work.windows.divisor is None


def reduction(op: RuntimeOp, call: Call, x: Array) -> Array:
    return reduced(call.xp.max if call.work.is_maximum else call.xp.mean, x, call.work.windows)


def reduced(reduce: Callable[..., Array], x: Array, windows: Windows) -> Array:
    """Reduces the pooled axes to one cell each."""
    y = reduce(x, tuple(range(windows.first, windows.stop)))
    return y[(slice(None),) * windows.first + (None,) * windows.rank]


def has_op(op: RuntimeOp, context: Context, work: Work) -> bool:
    if not (work.has_usual_axes and stock_windows.small_regular_rules(work.windows)):
        return False
    can_repeat_ends = work.is_maximum and all(rule.pads for rule in work.windows.rules)
    return op.supports(work) or (can_repeat_ends and op.supports(_after_padding(work)))


def by_op(op: RuntimeOp, call: Call, x: Array) -> Array:
    """Pools `x` with the runtime's op.

    If the op does not support the padding of a max pooling, `x` is first padded with copies of its
    first and last cells. Those copies change no maximum.
    """
    xp, work, _ = call
    if op.supports(work):
        return op.pool(xp, work, x)
    for dim, rule in enumerate(work.windows.rules, work.windows.first):
        before, after = rule.padding_at_any_size
        head, tail = (x[(slice(None),) * dim + (end,)] for end in (slice(1), slice(-1, None)))
        x = xp.concatenate([head] * before + [x] + [tail] * after, dim) if before or after else x
    return op.pool(xp, _after_padding(work), x)


def _after_padding(work: Work) -> Work:
    axes = []
    for rule, axis in zip(work.windows.rules, work.windows.axes):
        size = axis.input_size + sum(rule.padding_at_any_size) if axis.static else axis.input_size
        axes.append(axis._replace(rule=Sliding(rule.window_size, rule.stride), input_size=size))
    return work._replace(windows=work.windows._replace(axes=tuple(axes)))


def can_gather(op: RuntimeOp, context: Context, work: Work) -> bool:
    windows = work.windows
    return (windows.static or context.dynamic_sizes) and not any(map(_overlaps_much, windows.axes))


def _overlaps_much(axis: Axis) -> bool:
    if axis.static:
        return (axis.window_size or 1) * axis.output_size > _MOST_COPIES * axis.input_size
    return (
        isinstance(axis.rule, Sliding) and axis.rule.window_size > _MOST_COPIES * axis.rule.stride
    )


def by_gathers(op: RuntimeOp, call: Call, x: Array) -> Array:
    xp, work, runtime_tables = call
    windows, tables = work.windows, tables_of(xp, work.windows, runtime_tables)
    for a in reversed(range(windows.rank)):
        dim, axis, table = windows.first + a, windows.axes[a], tables[a]
        if work.is_average:
            cells, real = gathers.unfold(xp, x, dim, axis, table)
            x = xp.sum(cells * xp.cast(real, xp.dtype(x)), dim + 1)
        elif (y := _on_grid(op, xp, work, x, a, table)) is not None:
            x = y
        else:
            x = xp.max(gathers.side_by_side(xp, x, dim, axis, table), dim + 1)
    return divided(xp, windows, x, tables) if work.is_average else x


def _on_grid(op: RuntimeOp, xp: Arrays, work: Work, x: Array, a: int, table: Table) -> Array | None:
    """Takes the maxima along axis `a` with the runtime's op, or returns None if it cannot.

    The cells are first gathered in an order that makes the windows regular. That needs a table that
    is known at trace time and shared by all samples.
    """
    windows, axis = work.windows, work.windows.axes[a]
    if not (axis.static and isinstance(table.start, np.ndarray) and table.start.ndim == 1):
        return None
    grid = grids.for_maxima(axis, table)
    if not np.array_equal(grid.cells, np.arange(axis.input_size)):
        x = xp.take(x, grid.cells, windows.first + a)
    rules = [Sliding(1, 1)] * windows.rank
    rules[a] = Sliding(grid.window_size, grid.stride)
    sizes = xp.shape(x)[windows.first : windows.stop]
    axes = sliding.axes(HOST if windows.static else xp, tuple(rules), sizes)
    work = work._replace(windows=Windows(windows.first, axes))
    return op.pool(xp, work, x) if has_op(op, xp.context, work) else None


def by_planes(xp: Arrays, pool: Callable[..., Array], x: Array, windows: Windows) -> Array:
    """Pools regular 3-D windows with the 2-D `pool(x, sizes, strides)`: planes first, then depth.

    LiteRT has no 3-D pooling.
    """
    rules = windows.rules
    sizes, strides = [r.window_size for r in rules], [r.stride for r in rules]
    shape, (_, height, width) = xp.shape(x), windows.output_sizes
    depth, *plane = shape[windows.first : windows.stop]
    batch, channels = math.prod(shape[: windows.first]), math.prod(shape[windows.stop :])
    y = pool(xp.reshape(x, (batch * depth, *plane, channels)), sizes[1:], strides[1:])
    y = xp.reshape(y, (batch, depth, height * width, channels))
    y = pool(y, [sizes[0], 1], [strides[0], 1])
    return xp.reshape(y, windows.shape(shape, windows.output_sizes))


def zeroed(xp: Arrays, x: Array, kept: Array) -> Array:
    """Returns the floats `x`, with 0 where `kept` is false.

    A TensorFlow export multiplies by the mask, which suits its converters better than `where`.
    """
    if xp.context.runtime and xp.context.framework == "TensorFlow":
        return x * xp.cast(kept, xp.dtype(x))
    return xp.where(kept, x, 0.0)


def or_nan(xp: Arrays, x: Array, kept: Array) -> Array:
    """Returns the floats `x`, with NaN where `kept` is false.

    A quantiser does not support a NaN constant, so a graph that may be converted computes `0 / 0`.
    """
    if not xp.context.may_be_converted:
        return xp.where(kept, x, np.nan)
    flags = xp.cast(kept, xp.dtype(x))
    return x * flags / flags


def is_finite(xp: Arrays, magnitudes: Array) -> Array:
    """Marks the finite values among the non-negative `magnitudes`.

    A quantiser does not support an infinite constant, so a graph that may be converted does not
    compare with one. An export to another runtime assumes that no value is infinite.
    """
    if xp.context.runtime:
        return magnitudes >= 0
    return magnitudes - magnitudes >= 0 if xp.context.may_be_converted else magnitudes < np.inf


def concatenated(xp: Arrays, pools: Sequence[Callable[[Array], Array]], x: Array) -> Array:
    """Applies each of `pools` to `x`, and concatenates the results along axis 1."""
    if len(pools) == 1:
        return pools[0](x)
    may_be_quantised = xp.context.quantised or xp.context.runtime == "Keras"
    if may_be_quantised and xp.dtype(x) == "float32":
        # The quantiser would give `x` the range of one result, and so clip it. Scaling `x` before
        # each pooling, and scaling back after it, lets each have its own range.
        scaled = [pool(x * (k / (k + 1))) * (1 + 1 / k) for k, pool in enumerate(pools, 1)]
        return xp.concatenate(scaled, 1)
    return xp.concatenate([pool(x) for pool in pools], 1)
