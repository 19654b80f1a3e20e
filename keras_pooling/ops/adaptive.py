"""Pooling to a given output size, with torch's windows."""

from collections.abc import Sequence
from typing import Any, Literal, cast, overload

from keras_pooling.ops.core import arguments
from keras_pooling.ops.core.arguments import OptionalSizes, Sizes, argument_error
from keras_pooling.ops.core.arrays import Array, ArrayT
from keras_pooling.ops.core.windows import Axis
from keras_pooling.ops.geometry import adaptive
from keras_pooling.ops.inputs import entry, masks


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
    axes: Sizes | None = None,
    mask: Any = None,
) -> ArrayT: ...
@overload
def adaptive_max_pool(
    inputs: ArrayT | Sequence[Any],
    output_size: OptionalSizes,
    data_format: str | None = "channels_last",
    *,
    return_indices: Literal[True],
    propagate_nans: bool = True,
    axes: Sizes | None = None,
    mask: Any = None,
) -> tuple[ArrayT, Any]: ...
@overload
def adaptive_max_pool(
    inputs: ArrayT | Sequence[Any],
    output_size: OptionalSizes,
    data_format: str | None = "channels_last",
    *,
    return_indices: bool,
    propagate_nans: bool = True,
    axes: Sizes | None = None,
    mask: Any = None,
) -> Any: ...
@entry.op
def adaptive_max_pool(
    inputs: ArrayT | Sequence[Any],
    output_size: OptionalSizes,
    data_format: str | None = "channels_last",
    *,
    return_indices: bool = False,
    propagate_nans: bool = True,
    axes: Sizes | None = None,
    mask: Any = None,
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
        axes: As in `max_pool`.
        mask: As in `max_pool`.

    Returns:
        The maxima, or `(maxima, indices)`.

    Example:
        >>> import numpy as np
        >>> from keras_pooling import ops
        >>> ops.adaptive_max_pool(np.arange(5).reshape(1, 5, 1), 3).ravel().tolist()
        [1, 3, 4]
    """
    masked = masks.spatial(inputs, data_format, "AdaptiveMaxPooling", axes, mask)
    options: Any = {"propagate_nans": propagate_nans, "return_indices": return_indices}
    return masked.maximum(_axes(masked.source, output_size), **options)


@entry.op
def adaptive_average_pool(
    inputs: ArrayT | Sequence[Any],
    output_size: OptionalSizes,
    data_format: str | None = "channels_last",
    *,
    propagate_nans: bool = True,
    axes: Sizes | None = None,
    mask: Any = None,
) -> ArrayT:
    """The means of the windows of `adaptive_max_pool`, whose arguments it takes."""
    masked = masks.spatial(inputs, data_format, "AdaptiveAveragePooling", axes, mask)
    return masked.average(_axes(masked.source, output_size), propagate_nans=propagate_nans)


def read_follow_mask(rank: int, follow_mask: Any, output_sizes: Sequence[int | None]) -> bool:
    """Reads `follow_mask`, for a pooling to these sizes."""
    if not arguments.flag("follow_mask", follow_mask):
        return False
    if rank > 1:
        raise argument_error("follow_mask", "is for 1-D pooling alone", follow_mask)
    most = adaptive.MOST_IN_INT32
    if not all(length and length <= most for length in output_sizes):
        rule = f"needs a fixed number of windows up to {most}, not {tuple(output_sizes)}"
        raise argument_error("follow_mask", rule, follow_mask)
    return True


@entry.op
def stretch_pool(
    inputs: Array, output_size: int, selects: bool, data_format: str, mask: Array, **options: Any
) -> Any:
    """Pools each sample adaptively, from its first unmasked step to its last. Not public.

    With `selects` it takes maxima, and accepts the options of `adaptive_max_pool`. Otherwise it
    takes means.
    """
    masked = masks.spatial(inputs, data_format, "AdaptivePooling", None, mask)
    source, kept = masked.source, cast(Array, masked.kept)
    masks.read(source, mask)  # refuses a mask that differs between the channels
    rows = kept[:, :, 0] if source.first == 1 else kept[:, 0]
    axes = (adaptive.runtime_axis(source.xp, source.sizes[0], output_size),)
    tables = (adaptive.over_stretches(source.xp, rows, output_size),)
    return (masked.maximum if selects else masked.average)(axes, tables, **options)
