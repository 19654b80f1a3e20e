"""The general form of the primitives, in stock ops that run and export wherever a framework does.

Axes are reduced one at a time, the last first, which keeps the first maximum in row-major order.
"""

from collections.abc import Callable, Sequence

import numpy as np

from keras_pooling.ops.core import dtypes
from keras_pooling.ops.core.arrays import Array, Arrays
from keras_pooling.ops.core.context import Context
from keras_pooling.ops.core.host import HOST
from keras_pooling.ops.core.primitives import Primitive
from keras_pooling.ops.core.windows import Table, Windows
from keras_pooling.ops.engines.kernel_layout import sum_type
from keras_pooling.ops.engines.portable import repeats, slices
from keras_pooling.ops.engines.portable.gathers import reduce, side_by_side, unfold, unfolds
from keras_pooling.ops.engines.portable.norms import norms
from keras_pooling.ops.engines.portable.slices import UNROLLED, State
from keras_pooling.ops.engines.portable.winners import corners, gather, recode, scatter_add
from keras_pooling.ops.geometry.tables import along, divided, tables_of
from keras_pooling.ops.geometry.transposed import transposed_table
from keras_pooling.ops.geometry.unpooling import is_unpooling


def run(
    xp: Arrays,
    primitive: Primitive,
    windows: Windows,
    operands: Sequence[Array],
    runtime_tables: Sequence[Array],
) -> tuple[Array, ...]:
    x, dtype = operands[0], xp.dtype(operands[0])
    if windows.smallest and primitive in (Primitive.MAX, Primitive.ARGMAX):
        x, windows = _order_reversed(xp, xp.ordered(x)), windows._replace(smallest=False)
        y, *winners = run(xp, primitive, windows, [x], runtime_tables)
        return xp.from_ordered(_order_reversed(xp, y), dtype), *winners
    if primitive is Primitive.NORM:
        return (norms(xp, x, windows, 2, lambda x, axis: run(xp, Primitive.MAX, axis, [x], ())[0]),)
    tables = tables_of(xp, windows, runtime_tables)
    if primitive is Primitive.SUM:
        result = windows.sum_dtype(dtype)
        # On the host this is the `numpy` engine, which sums integers exactly, as `numba` does.
        sums_exactly = xp is HOST and dtype not in dtypes.FLOATS
        x = xp.cast(
            x,
            sum_type(dtype, result, windows.most_cells) if sums_exactly else dtypes.widened(result),
        )
        return (xp.cast(averages(xp, x, windows, tables), result),)
    if primitive is Primitive.MAX or primitive is Primitive.ARGMAX:
        y, *winners = maxima(xp, xp.ordered(x), windows, tables, primitive is Primitive.ARGMAX)
        return (xp.from_ordered(y, dtype), *winners)
    x = xp.cast(x, dtypes.widened(dtype))
    if primitive is Primitive.SUM_TRANSPOSE:
        return (xp.cast(sum_transpose(xp, x, windows, tables), dtype),)
    route = gather if primitive is Primitive.GATHER else scatter_add
    return (xp.cast(route(xp, x, windows, tables, operands[1]), dtype),)


def _order_reversed(xp: Arrays, x: Array) -> Array:
    """Maps `x` to values in the opposite order, so that a maximum finds the minimum.

    Integers are subtracted from the sum of their type's limits, because `-x` can overflow and ONNX
    lacks the bitwise `~x`.
    """
    dtype = xp.dtype(x)
    if dtype in dtypes.INTEGERS:
        ends = dtypes.identity(dtype) + dtypes.identity(dtype, smallest=True)
        return xp.module.subtract(xp.asarray(ends, dtype), x)
    return ~x if dtype == "bool" else -x


def maxima(xp: Arrays, x: Array, windows: Windows, tables: list[Table], winners: bool) -> State:
    """Returns the maxima, followed by their winners if `winners` is set."""
    ndim, floating = len(x.shape), xp.dtype(x) in dtypes.FLOATS
    floating = floating and not xp.context.runtime
    skips = floating and windows.skip_nans
    fill = np.nan if skips else dtypes.identity(xp.dtype(x))
    # On an unfolded axis, `_first_maximum` finds the winners but not their exact values. The values
    # are then gathered from `x` at the end.
    sliced_axes = [slices.as_slices(xp, axis) for axis in windows.axes]
    gathered = any(unfolds(axis) and not sliced for axis, sliced in zip(windows.axes, sliced_axes))
    indices = "int64" if windows.winner_dtype == "int64" else xp.small_index_dtype()
    flat = windows._replace(indexed=True)
    index_strides = (flat if gathered else windows).index_strides

    def merge(
        earlier: State, later: State, real: Array | None = None, all_padding: Array | None = None
    ) -> State:
        wins = later[0] > earlier[0]
        if floating:
            nan, number = (earlier[0], later[0]) if skips else (later[0], earlier[0])
            wins = xp.either(wins, xp.both(xp.isnan(nan), ~xp.isnan(number)))
        wins = wins if real is None else xp.both(wins, real)
        wins = wins if all_padding is None else xp.either(wins, all_padding)
        return tuple(xp.where(wins, new, old) for old, new in zip(earlier, later))

    def join(earlier: State, later: State, all_padding: Array | None) -> State:
        return merge(earlier, later, all_padding=all_padding)

    state: State = (xp.stop_gradient(x) if gathered else x,)
    for a in reversed(range(windows.rank)):
        axis, table, dim = windows.axes[a], tables[a], windows.first + a
        if winners or gathered:
            cells = (HOST if axis.static else xp).arange(axis.input_size)
            cell_index = along(xp, cells, dim, ndim, indices) * xp.asarray(
                index_strides[a], indices
            )
            # With the operands swapped, a twin's graph has a `BiasAdd`, on which LiteRT fails.
            if state[1:]:
                cell_index = xp.module.add(cell_index, state[1])
            state = (state[0], xp.broadcast(cell_index, xp.shape(state[0])))
        if sliced := sliced_axes[a]:
            state = slices.reduce(xp, state, dim, sliced, (fill, 0), join)
        elif unfolds(axis) or (
            xp.context.runtime and state[1:] and (axis.window_size or 0) <= UNROLLED
        ):
            # Exports unfold even narrow windows to find winners. In a chain of `where` ops, each
            # would be quantised separately, and the different roundings would break ties.
            unfolded = [side_by_side(xp, part, dim, axis, table) for part in state]
            state = _first_maximum(xp, unfolded, dim + 1, floating, skips)
        else:
            state = reduce(xp, state, dim, axis, table, merge)
    if gathered:
        state = (gather(xp, x, flat, tables, state[1]), state[1])
    if not winners:
        return state[:1]
    found = state[1]
    if windows.winners_are_offsets:
        if gathered:
            found = recode(xp, found, flat, windows)
        found = found - corners(xp, windows, tables, windows.index_strides, ndim, indices)
    return state[0], xp.cast(found, windows.winner_dtype)


def with_nans(xp: Arrays, own_maxima: Callable[[Array], Array], x: Array) -> Array:
    """Returns `own_maxima(x)`, with NaN for each window that holds a NaN.

    XLA's maxima may drop NaN, so the mask `isnan(x)` is pooled too. XLA fuses the two poolings into
    one pass.
    """
    return xp.where(own_maxima(xp.cast(xp.isnan(x), xp.dtype(x))) > 0, np.nan, own_maxima(x))


def _first_maximum(
    xp: Arrays, state: Sequence[Array], dim: int, floating: bool, skips: bool
) -> State:
    values, indices = state
    keep = (slice(None),) * dim + (None,)
    # Runtimes disagree on the maximum of NaN, so NaN is replaced with `-inf` before `max`.
    nans = xp.isnan(values) if floating else None
    best = xp.max(values if nans is None else xp.where(nans, -np.inf, values), dim)
    hits = xp.equal(values, best[keep])
    if nans is not None:
        flags = xp.cast(~nans if skips else nans, xp.small_index_dtype())
        is_nan = xp.max(flags, dim) < 1 if skips else xp.max(flags, dim) > 0
        best = xp.where(is_nan, np.nan, best)
        hits = xp.either(xp.both(nans, is_nan[keep]), xp.both(hits, ~is_nan[keep]))
    past_the_end = int(np.iinfo(xp.dtype(indices)).max)
    if xp.context.runtime and xp.dtype(indices) == "int32":
        # OpenVINO, which also reads ONNX files, works in float32. There the largest int32 rounds up
        # and overflows, so this is the largest int32 that float32 holds exactly.
        past_the_end = 2**31 - 2**7
    # ONNX Runtime's `Where` is several times as slow as a product and a maximum.
    if xp.context.for_onnx:
        missed = xp.cast(~hits, xp.dtype(indices)) * past_the_end
        return best, xp.min(xp.maximum(indices, missed), dim)
    return best, xp.min(xp.where(hits, indices, past_the_end), dim)


def averages(xp: Arrays, x: Array, windows: Windows, tables: list[Table]) -> Array:
    return divided(xp, windows, _total(xp, x, windows, tables), tables)


def _total(xp: Arrays, x: Array, windows: Windows, tables: list[Table]) -> Array:
    def merge(earlier: State, later: State, real: Array | None) -> State:
        return (earlier[0] + (later[0] if real is None else xp.where(real, later[0], 0)),)

    for a in reversed(range(windows.rank)):
        axis, table, dim = windows.axes[a], tables[a], windows.first + a
        if sliced := slices.as_slices(xp, axis):
            (x,) = slices.reduce(xp, (x,), dim, sliced, (0,), lambda a, b, _: (a[0] + b[0],))
        elif unfolds(axis, narrow=0 if xp.context.may_be_converted else UNROLLED):
            cells, real = unfold(xp, x, dim, axis, table)
            if xp.context.may_be_converted:
                # A quantiser would give `x` the range of the `where` below, and so clip it. A
                # multiplication between them lets each have its own range.
                cells = cells * xp.cast(real, xp.dtype(x))
            x = xp.sum(xp.where(real, cells, 0), dim + 1)
        else:
            (x,) = reduce(xp, (x,), dim, axis, table, merge)
    return x


def sum_transpose(xp: Arrays, y: Array, windows: Windows, tables: list[Table]) -> Array:
    """Adds each window's value to its cells, as a sum over the transposed tables."""
    x = divided(xp, windows, y, tables)
    if transposes_by_slices(xp.context, windows):
        for dim, axis in enumerate(windows.axes, windows.first):
            x = slices.sum_transpose(xp, x, dim, slices.as_slices(xp, axis))
        return x
    if windows.axes[0].repeats:
        over = repeats.windows_over(xp, x, (), windows.first, windows.axes[0], tables[0])
        terms = [values for (values,) in over]
        return sum(terms[1:], terms[0])
    axes, covers, held = zip(*(transposed_table(xp, *pair) for pair in zip(windows.axes, tables)))
    x = _total(xp, x, Windows(windows.first, axes), list(covers))
    for dim, kept in enumerate(held, windows.first):
        if kept is not None:
            x = xp.where(along(xp, kept, dim, len(x.shape)), x, 0)
    return x


def transposes_by_slices(context: Context, windows: Windows) -> bool:
    return windows.static and all(
        slices.takes_slices(context, axis) and slices.of_known_size(axis).overlap <= UNROLLED
        for axis in windows.axes
    )


def has_plain_gradient(context: Context, windows: Windows) -> bool:
    """Whether the framework can differentiate `run` by itself, with no custom gradient.

    The custom gradient avoids a scatter. That gains nothing for slices, whose gradient has no
    scatter, or for unpooling, which needs a scatter anyway.
    """
    return is_unpooling(windows) or all(slices.takes_slices(context, axis) for axis in windows.axes)
