"""Pooling to a given output size, with torch's windows."""

import math
from collections.abc import Sequence
from typing import Any, Literal, overload

from keras_pooling.ops import entry
from keras_pooling.ops.core import arguments
from keras_pooling.ops.core.arguments import OptionalSizes
from keras_pooling.ops.core.arrays import Array, ArrayT
from keras_pooling.ops.core.windows import Axis
from keras_pooling.ops.geometry import adaptive


def _axes(source: entry.Input, output_size: OptionalSizes) -> tuple[Axis, ...]:
    output_sizes = arguments.optional_sizes("output_size", output_size, source.rank)
    source.check_fits(
        "output_size", output_size, [m or n for n, m in zip(source.sizes, output_sizes)]
    )
    return tuple(adaptive.axis(source.xp, n, m) for n, m in zip(source.sizes, output_sizes))


@overload
def adaptive_max_pool(
    inputs: ArrayT | Sequence[Any],
    output_size: OptionalSizes,
    data_format: str | None = "channels_last",
    *,
    return_indices: Literal[False] = False,
    propagate_nans: bool = True,
) -> ArrayT: ...
@overload
def adaptive_max_pool(
    inputs: ArrayT | Sequence[Any],
    output_size: OptionalSizes,
    data_format: str | None = "channels_last",
    *,
    return_indices: Literal[True],
    propagate_nans: bool = True,
) -> tuple[ArrayT, ArrayT]: ...
@overload
def adaptive_max_pool(
    inputs: ArrayT | Sequence[Any],
    output_size: OptionalSizes,
    data_format: str | None = "channels_last",
    *,
    return_indices: bool,
    propagate_nans: bool = True,
) -> Any: ...
@entry.op
def adaptive_max_pool(
    inputs: ArrayT | Sequence[Any],
    output_size: OptionalSizes,
    data_format: str | None = "channels_last",
    *,
    return_indices: bool = False,
    propagate_nans: bool = True,
) -> Any:
    """The maxima of `output_size` windows that cover the input, whatever its size.

    Of `m` windows on `n` cells, window `i` is `[floor(i * n / m), ceil((i + 1) * n / m))`.

    Args:
        inputs: An array with a batch axis, 1 to 3 spatial axes and a channel axis.
        output_size: The spatial size of the result. It may exceed the input's, and `None` in a
            sequence keeps that axis's length.
        data_format: `"channels_last"`, `"channels_first"`, or `None` for Keras's setting.
        return_indices: Also returns each winner's flat row-major position in the spatial axes.
        propagate_nans: With `False`, NaN is skipped instead of winning.

    Returns:
        The maxima, or `(maxima, indices)`.

    Example:
        >>> import numpy as np
        >>> from keras_pooling import ops
        >>> ops.adaptive_max_pool(np.arange(5).reshape(1, 5, 1), 3).ravel().tolist()
        [1, 3, 4]
    """
    source = entry.spatial(inputs, data_format, "AdaptiveMaxPooling")
    return source.maximum(
        _axes(source, output_size), propagate_nans=propagate_nans, return_indices=return_indices
    )


@entry.op
def adaptive_average_pool(
    inputs: ArrayT | Sequence[Any],
    output_size: OptionalSizes,
    data_format: str | None = "channels_last",
) -> ArrayT:
    """The means of the windows of `adaptive_max_pool`, whose arguments it takes."""
    source = entry.spatial(inputs, data_format, "AdaptiveAveragePooling")
    return source.average(_axes(source, output_size))


@entry.op
def stretch_windows(kept: Array, output_size: int) -> Array:
    """For `stretch_pool`: adaptive windows over each row's stretch of kept steps. Not public."""
    _, xp, kept = entry.read(kept, "a layer", "mask")
    return adaptive.over_stretches(xp, kept, output_size)


@entry.op
def stretch_pool(
    inputs: Array, windows: Array, selects: bool, data_format: str, **options: Any
) -> Any:
    """The maxima, with the options of `adaptive_max_pool`, or else the means. Not public."""
    source = entry.spatial(inputs, data_format, "AdaptivePooling")
    axes = (adaptive.runtime_axis(source.xp, source.sizes[0], source.xp.shape(windows)[-1]),)
    return (
        source.maximum(axes, (windows,), **options) if selects else source.average(axes, (windows,))
    )


@entry.op
def joined_levels(levels: Sequence[Array], data_format: str) -> Array:
    """Flattens a pyramid's levels, channels last, and joins them. Not public."""
    rows = []
    for level in levels:  # `keras.ops` would narrow 64-bit types on torch
        _, xp, y = entry.read(level, "a layer")
        if data_format == "channels_first":
            y = xp.transpose(y, (0, *range(2, len(y.shape)), 1))
        batch, *rest = xp.shape(y)
        rows.append(xp.reshape(y, (batch, math.prod(rest))))
    return xp.module.concat(rows, axis=1)
