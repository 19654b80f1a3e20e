"""Spatial pyramid pooling (K. He and others, arXiv 1406.4729)."""

import functools
import math
from collections.abc import Sequence
from typing import Any

from keras_pooling.ops import adaptive
from keras_pooling.ops.core import arguments
from keras_pooling.ops.core.arguments import Sizes, argument_error
from keras_pooling.ops.core.arrays import Array, ArrayT
from keras_pooling.ops.engines.portable import exported
from keras_pooling.ops.inputs import entry

Levels = tuple[tuple[int, ...], ...]


def read_levels(levels: Any, rank: int) -> Levels:
    entries = arguments.items(levels)
    if not entries:
        raise argument_error("levels", "must be a sequence with at least one size", levels)
    return tuple(arguments.sizes("levels", level, rank) for level in entries)


def read_mode(mode: Any) -> str:
    mode = arguments.option("mode", mode, ("max", "average", "avg", "mean"))
    return "max" if mode == "max" else "average"


@entry.op
def spatial_pyramid_pool(
    inputs: ArrayT | Sequence[Any],
    levels: Sequence[Sizes] = (1, 2, 4),
    mode: str = "max",
    data_format: str | None = "channels_last",
    *,
    mask: Any = None,
    follow_mask: bool = False,
    propagate_nans: bool = True,
) -> ArrayT:
    """Pools adaptively to several sizes, and joins them into one vector of a fixed length.

    Args:
        inputs: An array with a batch axis, 1 to 3 spatial axes and a channel axis.
        levels: For each level, its number of cells along all axes or along each.
        mode: `"max"` or `"average"`.
        data_format: `"channels_last"`, `"channels_first"`, or `None` for Keras's setting.
        mask: As in `max_pool`.
        follow_mask: In 1-D, spreads each sample's windows from its first unmasked step to its
            last, so that the result does not depend on the amount of padding.
        propagate_nans: With `False`, NaN is skipped.

    Returns:
        `(batch, cells * channels)`: level by level, cells row-major, channels last.

    Example:
        >>> from keras_pooling import ops
        >>> ops.spatial_pyramid_pool([[[1], [5], [3], [2]]], (1, 2)).tolist()
        [[5, 5, 3]]
    """
    source = entry.spatial(inputs, data_format, "SpatialPyramidPooling")
    xp, x, data_format = source.xp, source.x, arguments.data_format(data_format)
    levels, selects = read_levels(levels, source.rank), read_mode(mode) == "max"
    follows = adaptive.read_follow_mask(source.rank, follow_mask, [level[0] for level in levels])
    options = {"propagate_nans": arguments.flag("propagate_nans", propagate_nans)}

    def pool(x: Array, level: Sequence[Any]) -> Array:
        if follows and mask is not None:
            return adaptive.stretch_pool(x, level[0], selects, data_format, mask, **options)
        op: Any = adaptive.adaptive_max_pool if selects else adaptive.adaptive_average_pool
        return op(x, level, data_format, mask=mask, **options)

    def flattened(level: Sequence[int], x: Array) -> Array:
        y = pool(x, level)
        if source.first == 2:
            y = xp.transpose(y, (0, *range(2, len(y.shape)), 1))
        batch, *rest = xp.shape(y)
        return xp.reshape(y, (batch, math.prod(rest)))

    with arguments.renamed(output_size="levels"):
        if selects and mask is None and (width := _shared_width(levels, source.sizes[-1])):
            x = pool(x, (*[None] * (source.rank - 1), width))
        return exported.concatenated(
            xp, [functools.partial(flattened, level) for level in levels], x
        )


def _shared_width(levels: Levels, width: Any) -> int | None:
    """Returns a width to which the last spatial axis can be max-pooled once for all levels.

    The input is then read only once. The result is None if the levels' maxima cannot all be taken
    from one such width. Pooling other axes first too would change which cell wins a tie.
    """
    finest = max(level[-1] for level in levels)
    nested = len(levels) > 1 and all(finest % level[-1] == 0 for level in levels)
    return finest if nested and type(width) is int and width >= 2 * finest else None
