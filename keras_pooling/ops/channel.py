"""Pooling across channels."""

from keras_pooling.ops import dtypes, pooling
from keras_pooling.ops.arrays import Array
from keras_pooling.ops.geometry import sliding


def _pool(source: pooling.Input, pool_size: int, strides: int | None, average: bool) -> Array:
    xp, x = source.xp, source.x
    rules = sliding.rules(1, pool_size, strides)
    if type(source.sizes[0]) is int and source.sizes[0] == 0:
        return xp.cast(x, dtypes.averaged(xp.dtype(x))) if average else x
    axes = sliding.axes(xp, rules, source.sizes)
    return source.average(axes) if average else source.maximum(axes)


@pooling.op
def channel_max_pool(
    inputs: Array, pool_size: int, strides: int | None = None, data_format: str = "channels_last"
) -> Array:
    """The maximum of each group of neighbouring channels: maxout.

    Args:
        inputs: An array with a batch axis, 0 to 3 spatial axes and a channel axis.
        pool_size: Channels in a group.
        strides: Distance between groups. `None` means `pool_size`.
        data_format: `"channels_last"` or `"channels_first"`.

    Returns:
        The maxima, with one channel for each whole group.

    Example:
        >>> from keras_pooling import ops
        >>> ops.channel_max_pool([[1, 5, 3, 2]], 2).tolist()
        [[5, 3]]
    """
    source = pooling.channels(inputs, data_format, "ChannelMaxPooling")
    return _pool(source, pool_size, strides, average=False)


@pooling.op
def channel_average_pool(
    inputs: Array, pool_size: int, strides: int | None = None, data_format: str = "channels_last"
) -> Array:
    """The mean of each group of neighbouring channels. Arguments are as in `channel_max_pool`."""
    source = pooling.channels(inputs, data_format, "ChannelAveragePooling")
    return _pool(source, pool_size, strides, average=True)
