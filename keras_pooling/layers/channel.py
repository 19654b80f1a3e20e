"""Layers that pool across channels."""

from collections.abc import Sequence
from typing import Any, ClassVar, SupportsIndex

import keras

from keras_pooling import ops
from keras_pooling.layers.base import Pooling, Shape, bind_op, saveable, step
from keras_pooling.ops.core import arguments
from keras_pooling.ops.core.arrays import Array
from keras_pooling.ops.geometry import sliding


class ChannelPooling(Pooling):
    _keywords: ClassVar[tuple[str, ...]] = ("pool_size", "strides")

    def __init__(
        self,
        pool_size: SupportsIndex,
        strides: SupportsIndex | None = None,
        data_format: str | None = None,
        **kwargs: Any,
    ) -> None:
        """Pools groups of neighbouring channels, in an input with 0 to 3 spatial axes.

        Args:
            pool_size: Channels in a group.
            strides: Distance between groups. `None` means `pool_size`.
            data_format: `"channels_last"`, `"channels_first"`, or `None` for Keras's setting.
            **kwargs: The keywords of `keras.layers.Layer`, such as `name` and `dtype`.

        Example:
            >>> import keras
            >>> from keras_pooling.layers import ChannelAveragePooling
            >>> ChannelAveragePooling(3, strides=1)(keras.Input((5, 5, 12))).shape
            (None, 5, 5, 10)
        """
        super().__init__(data_format, **kwargs)
        self.pool_size = arguments.size("pool_size", pool_size)
        self.strides = self.pool_size if strides is None else arguments.size("strides", strides)
        self.input_spec = keras.layers.InputSpec(min_ndim=2, max_ndim=5)
        self.supports_masking = True

    @property
    def _axis(self) -> int:
        return -1 if self.data_format == "channels_last" else 1

    def compute_output_shape(self, input_shape: Sequence[int | None]) -> Shape:
        shape, axis = list(input_shape), self._axis
        rules = sliding.rules(1, self.pool_size, self.strides)
        shape[axis] = shape[axis] and sliding.static_axis(rules, 0, shape[axis]).output_size
        return tuple(shape)

    def call(self, inputs: Array, training: Any = None) -> Array:
        with step(training):
            return bind_op(self._op, **self._arguments())(inputs)


@saveable
class ChannelMaxPooling(ChannelPooling):
    """The maximum of each group of channels: maxout."""

    _op = staticmethod(ops.channel_max_pool)
    _keywords = (*ChannelPooling._keywords, "propagate_nans")
    _keeps_input_dtype = True

    def __init__(
        self,
        pool_size: SupportsIndex,
        strides: SupportsIndex | None = None,
        data_format: str | None = None,
        *,
        propagate_nans: bool = True,
        **kwargs: Any,
    ) -> None:
        """Takes the maxima of groups of channels, in an input with 0 to 3 spatial axes.

        Args:
            pool_size: Channels in a group.
            strides: Distance between groups. `None` means `pool_size`.
            data_format: `"channels_last"`, `"channels_first"`, or `None` for Keras's setting.
            propagate_nans: With `False`, NaN is skipped instead of winning.
            **kwargs: The keywords of `keras.layers.Layer`, such as `name` and `dtype`.

        Example:
            >>> import keras
            >>> from keras_pooling.layers import ChannelMaxPooling
            >>> ChannelMaxPooling(4)(keras.Input((12,))).shape
            (None, 3)
        """
        super().__init__(pool_size, strides, data_format, **kwargs)
        self.propagate_nans = arguments.flag("propagate_nans", propagate_nans)


@saveable
class ChannelAveragePooling(ChannelPooling):
    """The mean of each group of channels."""

    _op = staticmethod(ops.channel_average_pool)
