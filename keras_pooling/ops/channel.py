"""Pooling across channels."""

from collections.abc import Sequence
from typing import Any, SupportsIndex

from keras_pooling.ops.core import arguments
from keras_pooling.ops.core.arrays import Array, ArrayT
from keras_pooling.ops.geometry import sliding
from keras_pooling.ops.inputs import entry, masks


def _pool(
    source: entry.Input,
    pool_size: SupportsIndex,
    strides: SupportsIndex | None,
    average: bool,
    propagate_nans: bool = True,
) -> Array:
    xp, x = source.xp, source.x
    rules = sliding.rules(1, pool_size, strides)
    if type(source.sizes[0]) is int and source.sizes[0] == 0:
        return xp.cast(x, source.mean_dtype) if average else x
    axes = sliding.axes(xp, rules, source.sizes)
    if average:
        return masks.Masked(source, None).average(axes)
    return source.maximum(axes, propagate_nans=propagate_nans)


@entry.op
def channel_max_pool(
    inputs: ArrayT | Sequence[Any],
    pool_size: SupportsIndex,
    strides: SupportsIndex | None = None,
    data_format: str | None = "channels_last",
    *,
    propagate_nans: bool = True,
) -> ArrayT:
    """The maximum of each group of neighbouring channels: maxout.

    Args:
        inputs: An array with a batch axis, 0 to 3 spatial axes and a channel axis.
        pool_size: Channels in a group.
        strides: Distance between groups. `None` means `pool_size`.
        data_format: `"channels_last"`, `"channels_first"`, or `None` for Keras's setting.
        propagate_nans: With `False`, NaN is skipped instead of winning.

    Returns:
        The maxima, with one channel for each whole group.

    Example:
        >>> from keras_pooling import ops
        >>> ops.channel_max_pool([[1, 5, 3, 2]], 2).tolist()
        [[5, 3]]
    """
    source = entry.channels(inputs, data_format, "ChannelMaxPooling")
    return _pool(
        source,
        pool_size,
        strides,
        average=False,
        propagate_nans=arguments.flag("propagate_nans", propagate_nans),
    )


@entry.op
def channel_average_pool(
    inputs: ArrayT | Sequence[Any],
    pool_size: SupportsIndex,
    strides: SupportsIndex | None = None,
    data_format: str | None = "channels_last",
) -> ArrayT:
    """The mean of each group of neighbouring channels. Arguments are as in `channel_max_pool`."""
    source = entry.channels(inputs, data_format, "ChannelAveragePooling")
    return _pool(source, pool_size, strides, average=True)
