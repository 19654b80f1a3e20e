"""Blur pooling layers."""

from collections.abc import Sequence
from typing import Any

from keras_pooling import ops
from keras_pooling.layers.base import Shape, bind_op, saveable
from keras_pooling.layers.windowed import WindowPooling
from keras_pooling.ops.core.arguments import Sizes
from keras_pooling.ops.core.arrays import Array
from keras_pooling.ops.core.host import HOST
from keras_pooling.ops.geometry import blur
from keras_pooling.ops.inputs import masks
from keras_pooling.ops.inputs.masks import Pool


class BlurPooling(WindowPooling):
    _keywords = ("pool_size", "strides", "pad_mode")

    def __init__(
        self,
        pool_size: Sizes = 3,
        strides: Sizes | None = 2,
        data_format: str | None = None,
        *,
        pad_mode: str = "reflect",
        mask_rule: str | None = "unpadded",
        **kwargs: Any,
    ) -> None:
        """Applies a binomial low-pass filter and downsamples, so that small shifts matter little.

        In 2-D this is timm's `BlurPool2d`. For anti-aliased max pooling, put it after a max pooling
        with `strides=1`.

        Args:
            pool_size: The filter's length, along all axes or along each. 3 gives weights 1, 2, 1.
            strides: Distance between windows. `None` means `pool_size`.
            data_format: `"channels_last"`, `"channels_first"`, or `None` for Keras's setting.
            pad_mode: `"reflect"` mirrors each axis about its end cells. `"replicate"` repeats them,
                and works on axes of any length, even 1.
            mask_rule: Which windows the output's mask keeps. `"any"` keeps every window with an
                unmasked cell. `"unpadded"` keeps only those that the sample would also have without
                its padding. Both skip masked cells. `None` ignores the mask, as Keras's layers do.
            **kwargs: The keywords of `keras.layers.Layer`, such as `name` and `dtype`.

        Example:
            >>> import keras
            >>> from keras_pooling.layers import BlurPooling2D
            >>> BlurPooling2D()(keras.Input((32, 15, 8))).shape
            (None, 16, 8, 8)
        """
        super().__init__(data_format, mask_rule=mask_rule, **kwargs)
        self.pool_size, self.strides, replicates = zip(
            *blur.rules(self.rank, pool_size, strides, pad_mode)
        )
        self.pad_mode = "replicate" if replicates[0] else "reflect"

    def _rules(self) -> tuple[blur.Blur, ...]:
        return blur.rules(self.rank, self.pool_size, self.strides, self.pad_mode)

    def _output_sizes(self, sizes: Shape) -> Sequence[int | None]:
        rules = self._rules()
        return [
            n and rules[a].output_size(blur.checked(HOST, rules, a, n)) for a, n in enumerate(sizes)
        ]

    def _bound(self, training: Any) -> Pool:
        return bind_op(ops.blur_pool, **self._arguments())

    def _without_padding(self, windows: Array, kept: Array) -> Array:
        min_lengths = [rule.window_size - 2 * rule.margin for rule in self._rules()]
        return masks.within_length(windows, kept, min_lengths, self.strides, self.data_format, True)


@saveable
class BlurPooling1D(BlurPooling):
    """Blur pooling in 1-D."""

    rank = 1


@saveable
class BlurPooling2D(BlurPooling):
    """Blur pooling in 2-D."""

    rank = 2


@saveable
class BlurPooling3D(BlurPooling):
    """Blur pooling in 3-D."""

    rank = 3
