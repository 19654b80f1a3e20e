"""The steps that make a masked cell count for nothing. None of them is public.

`kept` holds bools, and is shaped as the input with one channel. The layers call these functions
under `torch.compile`, so those that are not ops themselves use only ops and operators.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

from keras_pooling.ops import entry
from keras_pooling.ops.core import dtypes
from keras_pooling.ops.core.arguments import refusal
from keras_pooling.ops.core.arrays import Array
from keras_pooling.ops.geometry.tables import along

Pool: TypeAlias = Callable[..., Any]
"""An op with its windows bound."""


def read(source: entry.Input, mask: Any) -> Array | None:
    """Reads a `mask` argument as `kept`. A mask of frames covers each whole frame."""
    if mask is None:
        return None
    xp, mask = source.xp, source.companion("mask", mask)
    given, wanted = xp.shape(mask), (source.shape[0], *source.sizes)
    if not 2 <= len(given) <= len(wanted) or entry.sizes_differ(given, wanted):
        shown = tuple(size if type(size) is int else None for size in wanted)
        raise ValueError(
            f"`mask` must have the input's batch and spatial axes, here {shown}. "
            f"Received: mask.shape={tuple(mask.shape)}"
        )
    if xp.dtype(mask) != "bool":
        known = xp.host(mask)
        if known is not None and ((known != 0) & (known != 1)).any():
            raise refusal("mask", "must hold bools, or zeros and ones", known)
        mask = xp.cast(mask, "bool")
    mask = mask[(..., *[None] * (len(wanted) - len(given)))]
    return mask[..., None] if source.first == 1 else mask[:, None]


@entry.op
def cells(inputs: Array, mask: Array, data_format: str) -> Array:
    """`read`, for a layer."""
    return read(entry.spatial(inputs, data_format, "Pooling"), mask)


@entry.op
def filled(x: Array, kept: Array, value: float = 0) -> Array:
    """`x` with `value` in its masked cells."""
    # In ONNX, Keras's own `where` would turn an infinity that it does not select into NaN.
    _, xp, x = entry.read(x, "a layer")
    dtype = xp.dtype(x)
    return xp.where(kept, x, value if dtype in dtypes.FLOATS else xp.asarray(value, dtype))


def extrema(pool: Pool, x: Array, kept: Array, dim: int, smallest: bool = False) -> Any:
    """Runs a 1-D max pooling, or with `smallest` a min pooling, on the kept steps."""
    left = steps_left(kept, dim)
    left = -_listed(pool(-left))[0] if smallest else _listed(pool(left))[0]
    found = _listed(pool(filled_with_losers(x, kept, smallest)))
    return finish_extrema(x, left, dim, smallest, *found)


def _listed(results: Any) -> tuple[Array, ...]:
    return results if isinstance(results, tuple) else (results,)


@entry.op
def filled_with_losers(x: Array, kept: Array, smallest: bool) -> Array:
    _, xp, x = entry.read(x, "a layer")
    return filled(x, kept, dtypes.loser(xp.dtype(x), smallest))


@entry.op
def steps_left(kept: Array, dim: int) -> Array:
    """For each kept step, the number of steps from it to the end; 0 for a masked one.

    Its maximum over a window tells whether the window has a kept step, and which is the first.
    """
    _, xp, kept = entry.read(kept, "a layer")
    steps, dtype = xp.shape(kept)[dim], xp.small_index_dtype()
    return xp.cast(kept, dtype) * along(xp, steps - xp.arange(steps), dim, 3, dtype)


@entry.op
def finish_extrema(
    x: Array, left: Array, dim: int, smallest: bool, y: Array, indices: Array | None = None
) -> Any:
    """Corrects the extrema `y` of `x`, which were taken with a losing value in its masked steps.

    If a window's kept steps all have that value too, a masked step may have won, though the first
    kept one is due the index and the gradient. It also gets the gradient of a NaN, which a
    framework's own op may give to any cell. `left` holds each window's maximum of `steps_left`.
    """
    _, xp, x = entry.read(x, "a layer")
    shape, loser = xp.shape(x), dtypes.loser(xp.dtype(x), smallest)
    first_kept = xp.asarray(shape[dim], xp.dtype(left)) - xp.maximum(left, 1)
    if indices is not None:
        tied = xp.equal(y, xp.asarray(loser, xp.dtype(y)))
        indices = xp.where(xp.both(tied, left > 0), xp.cast(first_kept, xp.dtype(indices)), indices)
    if xp.dtype(x) in dtypes.FLOATS:
        rows = xp.reshape(first_kept, (shape[0], xp.shape(left)[dim]))
        decided = y < loser if smallest else y > loser
        y = xp.where(decided, y, xp.take(x, rows, dim) + xp.constant(y))
    y = filled(y, left > 0)
    return y if indices is None else (y, indices)


def means(pool: Pool, x: Array, kept: Array, counts_padding: bool = False) -> Array:
    """Runs an average pooling on the kept steps."""
    weights = _for_sums(kept, x)
    share = pool(weights)
    reached = share > 0
    if counts_padding:
        share = share + (1 - pool(weights * 0 + 1))
    return _as_mean(pool(filled(_for_sums(x, x), kept)) / filled(share, reached, 1), x)


@entry.op
def _for_sums(x: Array, like: Array) -> Array:
    """`x` in the type in which `like` is summed."""
    _, xp, x = entry.read(x, "a layer")
    return xp.cast(x, dtypes.summed(xp.dtype(like)))


@entry.op
def _as_mean(y: Array, like: Array) -> Array:
    """`y` in the type of a mean of `like`."""
    _, xp, y = entry.read(y, "a layer")
    return xp.cast(y, dtypes.averaged(xp.dtype(like)))
