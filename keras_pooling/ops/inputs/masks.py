"""Leaves masked cells, and on request NaN, out of the pooling. None of this is public.

`kept` is the mask as bools, true for the cells that are pooled. It has the input's axes, with one
channel or with all of them.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias, cast

import numpy as np

from keras_pooling.ops import backends
from keras_pooling.ops.core import arguments, dtypes
from keras_pooling.ops.core.arguments import AXIS_LIMIT, argument_error
from keras_pooling.ops.core.arrays import Array, Arrays
from keras_pooling.ops.core.context import Mode
from keras_pooling.ops.core.windows import Axis, Draw, Windows
from keras_pooling.ops.engines.portable import exported
from keras_pooling.ops.geometry.stock_windows import is_global
from keras_pooling.ops.geometry.tables import along
from keras_pooling.ops.inputs import entry, integers

Pool: TypeAlias = Callable[..., Any]
"""A pooling function whose windows are already chosen."""


class Masked(NamedTuple):
    """A checked input, and its mask if it has one."""

    source: entry.Input
    kept: Array | None
    is_masked_array: bool = False
    """Whether the caller gave a `numpy.ma.MaskedArray`, and so gets one back."""

    def maximum(
        self,
        axes: tuple[Axis, ...],
        tables: Sequence[Array] = (),
        draw: Draw | None = None,
        **options: Any,
    ) -> Any:
        """As `Input.maximum`, with the axes of the caller's array."""
        source, kept = self.source, self.kept
        if kept is None:
            return source.with_callers_axes(source.maximum(axes, tables, draw, **options))

        def pool(x: Array, **options: Any) -> Any:
            if not options and is_global(Windows(source.first, axes)):
                cells = source.xp.max(_as_rows(source, x), source.first)
                return cells[(slice(None),) * source.first + (None,) * source.rank]
            return source._replace(x=x).maximum(axes, tables, draw, **options)

        extrema = (
            _extrema_of_numbers
            if self._skips_nans(options.pop("propagate_nans", True))
            else _extrema
        )
        (y, *indices), reached = extrema(source, kept, pool, options)
        return self.for_caller((y, *indices) if indices else y, reached)

    def _skips_nans(self, propagate_nans: Any) -> bool:
        """Whether NaN has to be skipped. Integers and quantised graphs hold no NaN."""
        xp, skips = self.source.xp, not arguments.flag("propagate_nans", propagate_nans)
        return skips and xp.dtype(self.source.x) in dtypes.FLOATS and not xp.context.quantised

    def average(
        self,
        axes: tuple[Axis, ...],
        tables: Sequence[Array] = (),
        draw: Draw | None = None,
        *,
        divisor: int | None = None,
        counts_padding: bool = False,
        propagate_nans: Any = True,
        dtype: str | None = None,
    ) -> Array:
        """As `Input.average`, with the axes of the caller's array. `dtype` is the result's type."""
        source = self.source
        if dtype is not None:
            integers.check_result_type(source, dtype, is_sum=divisor is not None)
        if source.xp.dtype(source.x) not in dtypes.FLOATS:
            self._skips_nans(propagate_nans)  # only to validate the argument
            windows = Windows(source.first, axes, divisor=divisor, draw=draw)
            means = integers.Means(source, windows, tables, dtype)
            if means.are_exact:
                return self.for_caller(*means.of(self.kept, counts_padding))

        def pool(x: Array) -> Array:
            return source._replace(x=x).average(axes, tables, draw, divisor=divisor)

        return self.mean(pool, propagate_nans, divisor is None, counts_padding, dtype)

    def mean(
        self,
        pool: Pool,
        propagate_nans: Any,
        divides: bool = True,
        counts_padding: bool = False,
        dtype: str | None = None,
    ) -> Array:
        """Runs `pool`, which may be any weighted mean, on the unmasked cells only.

        `divides` is False if `pool` is a sum, whose result is not rescaled for the masked cells.
        """
        xp, x, kept = self.source.xp, self.source.x, cast(Array, self.kept)
        own, skips = self.source.mean_dtype, self._skips_nans(propagate_nans)
        dtype, wide = dtype or own, "float64" if "float64" in (dtype, own) else "float32"
        if kept is None and not skips:
            y = pool(x) if dtype == own else xp.cast(pool(xp.cast(x, wide)), dtype)
            return self.source.with_callers_axes(y)

        def share_of(flags: Array) -> Array:
            # Bools pool to float32, so an eager call can skip the cast and save a copy.
            is_exact = wide == "float32" and xp.context.mode is Mode.EAGER
            return pool(flags if is_exact else xp.cast(flags, wide))

        counted = xp.equal(x, x) if skips else kept
        counted = xp.both(counted, kept) if skips and kept is not None else counted
        x = xp.cast(x, wide)
        # In an export, `zeroed` may multiply by the mask, and NaN times 0 is still NaN.
        if skips and xp.context.may_be_converted:
            x = xp.where(xp.isnan(x), 0.0, x)
        y, share = pool(exported.zeroed(xp, x, counted)), share_of(counted)
        is_number = reached = share > 0
        if counts_padding and divides:
            share = share + (1 - share_of(xp.either(counted, ~counted)))
        y = y / xp.where(is_number, share, 1) if divides else y
        if skips and kept is not None:
            reached = share_of(kept) > 0
            is_number = xp.either(is_number, ~reached)
        y = exported.or_nan(xp, y, is_number) if skips else y
        return self.for_caller(xp.cast(y, dtype), reached)

    def for_caller(self, results: Any, reached: Array) -> Any:
        """Gives the results the axes of the caller's array.

        If that was a `MaskedArray`, the values become one too, masked where `reached` is false.
        `reached` flags the windows that have an unmasked cell.
        """
        if not self.is_masked_array:
            return self.source.with_callers_axes(results)
        y, *indices = results if isinstance(results, tuple) else (results,)
        y = self.source.with_callers_axes(np.ma.array(y, mask=~np.broadcast_to(reached, y.shape)))
        return (y, self.source.with_callers_axes(indices[0])) if indices else y


def spatial(inputs: Any, data_format: Any, layer: str | None, axes: Any, mask: Any) -> Masked:
    """As `entry.spatial`, for an op that takes a mask and NumPy's masked arrays."""
    inputs = backends.read_keeping_mask(inputs)
    if not isinstance(inputs, np.ma.MaskedArray):
        source = entry.spatial(inputs, data_format, layer, axes)
        return Masked(source, read(source, mask, with_axes=axes is not None))
    source, kept, _ = spatial(np.asarray(inputs), data_format, layer, axes, mask)
    own: Any = read(source, ~np.ma.getmaskarray(inputs), with_axes=True)
    return Masked(source, own if kept is None else own & kept, is_masked_array=True)


def read(source: entry.Input, mask: Any, with_axes: bool | None = None) -> Array | None:
    """Converts a `mask` argument to `kept`.

    A mask that lacks the last spatial axes, such as one flag for each video frame, is broadcast
    along them. `with_axes` says whether the call has `axes`. Unless it is None, a mask that has all
    of the input's axes and broadcasts to it is accepted too.
    """
    if mask is None:
        return None
    xp, mask = source.xp, source.array_argument("mask", _as_bools(mask))
    whole = (source.arrangement or source).shape
    added = missing_axes(xp.shape(mask), whole, source.first, with_axes)
    mask = functools.reduce(xp.expand_dims, added, mask)
    if source.arrangement:
        return source.arrangement.batched(xp, xp.broadcast(mask, whole))
    shape, dim = list(whole), -1 if source.first == 1 else 1
    shape[dim] = xp.shape(mask)[dim]
    return mask if source.rank == 1 and added else xp.broadcast(mask, shape)


def _as_bools(mask: Any) -> Array:
    """Casts a mask to bool before it moves to the input's device.

    That device may lack the mask's dtype. For example, Apple's GPUs have no float64.
    """
    with arguments.renamed(inputs="mask"):
        _, xp, mask = entry.read(mask, "a layer")
    if xp.dtype(mask) == "bool":
        return mask
    known = xp.host(mask)
    if known is not None and ((known != 0) & (known != 1)).any():
        raise argument_error("mask", "must hold bools, or zeros and ones", known)
    return xp.cast(mask, "bool")


def missing_axes(
    given: Sequence[Any], whole: Sequence[Any], first: int, with_axes: bool | None
) -> tuple[int, ...]:
    """Checks a mask's shape against the input's, and returns the axes that it lacks."""
    shown = tuple(n if type(n) is int else None for n in whole)
    wanted = (shown[0], *shown[first : first + len(shown) - 2])
    if len(given) == len(whole) and with_axes is not None:
        if not any(type(m) is type(n) is int and m not in (1, n) for m, n in zip(given, whole)):
            return ()
    elif not with_axes and 2 <= len(given) <= len(wanted) and not entry.sizes_differ(given, wanted):
        return (len(given) if first == 1 else 1, *range(len(given) + 1, len(whole)))
    rules = [f"have the input's batch and spatial axes, here {wanted}"] * (not with_axes)
    rules += [f"have all of the input's axes and broadcast to {shown}"] * (with_axes is not None)
    shape = tuple(n if type(n) is int else None for n in given)
    raise ValueError(f"`mask` must {', or '.join(rules)}. Received: mask.shape={shape}")


@entry.op
def cells(inputs: Array, mask: Array, data_format: str) -> Array:
    """Calls `read` as an op, for the layers."""
    return read(entry.spatial(inputs, data_format, "Pooling"), mask, with_axes=False)


@entry.op
def within_length(
    windows: Array,
    kept: Array,
    first_needs: Sequence[int],
    strides: Sequence[int],
    data_format: str,
    always_has_one: bool = False,
) -> Array:
    """Clears the flags of the windows that exist only because a sample is padded at its end.

    `windows` holds a bool for each window. A flag stays true if the sample would still have that
    window when cut off after its last unmasked cell. On each axis, window `i` needs a length of
    `first_needs + i * strides`. With `always_has_one`, any length is enough for window 0.
    """
    source = entry.spatial(kept, data_format, "Pooling")
    xp, ndim, dtype = source.xp, len(source.shape), source.xp.small_index_dtype()
    for dim, (needs, stride) in enumerate(zip(first_needs, strides), source.first):
        lengths = xp.cast(kept, dtype) * along(
            xp, xp.arange(source.shape[dim]) + 1, dim, ndim, dtype
        )
        for axis in reversed(range(1, ndim)):
            lengths = xp.max(lengths, axis)
        lengths = xp.maximum(lengths, needs) if always_has_one else lengths
        needed = along(xp, xp.arange(xp.shape(windows)[dim]) * stride + needs, dim, ndim, dtype)
        windows = xp.both(windows, lengths[(slice(None),) + (None,) * (ndim - 1)] >= needed)
    return windows


@entry.op
def filled(x: Array, kept: Array, value: float = 0) -> Array:
    """`x` with `value` in its masked cells."""
    # In ONNX, Keras's own `where` would turn an infinity that it does not select into NaN.
    _, xp, x = entry.read(x, "a layer")
    dtype = xp.dtype(x)
    return xp.where(kept, x, value if dtype in dtypes.FLOATS else xp.asarray(value, dtype))


def cells_left(source: entry.Input, kept: Array) -> Array:
    """For each kept cell, the number of cells from it to the sample's end; 0 for a masked one.

    Its maximum over a window tells whether the window has a kept cell, and which is the first.
    """
    xp, count = source.xp, math.prod(source.sizes)
    dtype = "int64" if type(count) is int and count >= AXIS_LIMIT else xp.small_index_dtype()
    left = xp.cast(count - xp.arange(count), dtype)
    shape = (1, *source.sizes, 1) if source.first == 1 else (1, 1, *source.sizes)
    return xp.cast(kept, dtype) * xp.reshape(left, shape)


def _as_rows(source: entry.Input, x: Array) -> Array:
    """Joins the spatial axes into one."""
    shape, stop = source.xp.shape(x), source.first + source.rank
    return source.xp.reshape(
        x, (*shape[: source.first], math.prod(shape[source.first : stop]), *shape[stop:])
    )


def _fill_value(source: entry.Input, kept: Array, smallest: bool) -> Any:
    """Returns a fill value for masked cells that beats no unmasked cell.

    For floats that is an infinity. An export computes a finite value from the data instead, because
    a quantiser cannot handle an infinity.
    """
    xp, dtype = source.xp, source.xp.dtype(source.x)
    if dtype not in dtypes.FLOATS:
        return xp.asarray(dtypes.identity(dtype, smallest), dtype)
    if xp.context.mode is not Mode.EXPORTABLE:
        return dtypes.identity(dtype, smallest)
    x = xp.stop_gradient(source.x)
    if not xp.context.runtime:
        x = xp.where(xp.isnan(x), 0.0, x)
    magnitudes = exported.zeroed(xp, abs(x), kept)
    largest = xp.max(_as_rows(source, magnitudes), source.first)
    largest = largest[(slice(None),) * source.first + (None,) * source.rank]
    return largest * ((-1) ** (not smallest) * exported.JUST_ABOVE_ONE)


def _first_kept(source: entry.Input, kept: Array, pool: Pool) -> tuple[Array, Array]:
    """The position of each window's first kept cell, and whether it has one."""
    xp, left = source.xp, pool(cells_left(source, kept))
    return xp.asarray(math.prod(source.sizes), xp.dtype(left)) - xp.maximum(left, 1), left > 0


def _extrema(
    source: entry.Input, kept: Array, pool: Pool, options: Any
) -> tuple[list[Array], Array]:
    """Takes maxima or minima with `_fill_value` in the masked cells.

    Returns the results, and which windows have an unmasked cell.

    If no unmasked cell of a window beats the fill value, a masked cell may have won. The index and
    the gradient then go to the first unmasked cell instead. The gradient of a NaN result goes there
    too, because a framework's own op may give it to any cell.
    """
    xp, x, smallest = source.xp, source.x, options.get("smallest", False)
    fill, floating = _fill_value(source, kept, smallest), xp.dtype(x) in dtypes.FLOATS
    found = pool(xp.where(kept, x, fill), **{"smallest": smallest, **options})
    y, *indices = found if isinstance(found, tuple) else (found,)
    if floating and xp.context.runtime and not indices:
        reached = pool(xp.cast(kept, xp.dtype(x))) > 0
        return [exported.zeroed(xp, y, reached)], reached
    first, reached = _first_kept(source, kept, pool)
    if indices:
        tied = xp.both(xp.equal(y, xp.asarray(fill, xp.dtype(y))), reached)
        indices = [xp.where(tied, xp.cast(first, xp.dtype(indices[0])), indices[0])]
    if floating:
        taken = xp.reshape(_values_at(source, _as_rows(source, first)), xp.shape(y))
        if not xp.context.runtime:
            taken = taken + xp.stop_gradient(xp.where(xp.isnan(y), y, 0.0))
        y = xp.where(y < fill if smallest else y > fill, y, taken)
    return [filled(y, reached), *indices], reached


def _extrema_of_numbers(
    source: entry.Input, kept: Array, pool: Pool, options: Any
) -> tuple[list[Array], Array]:
    """As `_extrema`, with NaN masked too. A window whose kept cells are all NaN gives NaN."""
    xp, is_nan = source.xp, source.xp.isnan(source.x)
    numbers = source._replace(x=xp.where(is_nan, 0.0, source.x))
    (y, *indices), has_number = _extrema(numbers, xp.both(kept, ~is_nan), pool, options)
    if xp.context.runtime and not indices:
        first, reached = None, pool(xp.cast(kept, xp.dtype(y))) > 0
    else:
        first, reached = _first_kept(source, kept, pool)
    is_plain = xp.either(has_number, ~reached)
    indices = [xp.where(is_plain, found, xp.cast(first, xp.dtype(found))) for found in indices]
    return [exported.or_nan(xp, y, is_plain), *indices], reached


def _values_at(source: entry.Input, positions: Array) -> Array:
    """The input's values at flat positions, which the channels may share."""
    xp, rows, dim = source.xp, _as_rows(source, source.x), source.first
    if positions.shape[3 - dim] == 1:
        return xp.take(rows, positions[:, :, 0] if dim == 1 else positions[:, 0], dim)
    if dim == 1:
        return xp.gather(rows, positions)
    return _swapped(xp, xp.gather(_swapped(xp, rows), _swapped(xp, positions)))


def _swapped(xp: Arrays, rows: Array) -> Array:
    return xp.transpose(rows, (0, 2, 1))
