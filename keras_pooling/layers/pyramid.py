"""Spatial pyramid pooling."""

import math
from collections.abc import Sequence
from typing import Any

from keras_pooling import ops
from keras_pooling.layers import masking
from keras_pooling.layers.base import Shape, is_ragged, saveable, step
from keras_pooling.ops import adaptive, pyramid
from keras_pooling.ops.core import arguments
from keras_pooling.ops.core.arguments import Sizes
from keras_pooling.ops.core.arrays import Array


class SpatialPyramidPooling(masking.PoolingWithMaskRule):
    _keywords = ("levels", "mode", "propagate_nans", "follow_mask")

    def __init__(
        self,
        levels: Sequence[Sizes] = (1, 2, 4),
        mode: str = "max",
        data_format: str | None = None,
        *,
        propagate_nans: bool = True,
        follow_mask: bool = False,
        mask_rule: str | None = "unpadded",
        **kwargs: Any,
    ) -> None:
        """Pools adaptively to several sizes, and joins the results into one fixed-length vector.

        The output is `(batch, cells * channels)`. It holds one level after another. Within a level
        the cells are in row-major order, and the channels vary fastest.

        Args:
            levels: For each level, its number of cells along all axes or along each.
            mode: `"max"` or `"average"`.
            data_format: `"channels_last"`, `"channels_first"`, or `None` for Keras's setting.
            propagate_nans: With `False`, NaN is skipped.
            follow_mask: In 1-D, the windows span only the steps from a sample's first unmasked
                step to its last, so that the result does not depend on the amount of padding.
            mask_rule: With `"unpadded"` or `"any"`, masked cells are skipped. `None` ignores the
                mask, as Keras's layers do.
            **kwargs: The keywords of `keras.layers.Layer`, such as `name` and `dtype`.

        Example:
            >>> import keras
            >>> from keras_pooling.layers import SpatialPyramidPooling2D
            >>> SpatialPyramidPooling2D((1, 2, 4))(keras.Input((None, None, 10))).shape
            (None, 210)
        """
        super().__init__(data_format, mask_rule=mask_rule, **kwargs)
        self.levels, self.mode = pyramid.read_levels(levels, self.rank), pyramid.read_mode(mode)
        self.propagate_nans = arguments.flag("propagate_nans", propagate_nans)
        self.follow_mask = adaptive.read_follow_mask(
            self.rank, follow_mask, [n for n, *_ in self.levels]
        )

    @property
    def _keeps_input_dtype(self) -> bool:  # type: ignore[override]
        return self.mode == "max"

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "SpatialPyramidPooling":
        # Loading an `.h5` file turns a string such as "max" into the Keras function of that name.
        mode = config.get("mode", "max")
        return super().from_config({**config, "mode": getattr(mode, "__name__", mode)})

    def compute_output_shape(self, input_shape: Sequence[int | None]) -> Shape:
        channels = self._checked(input_shape)[self._channel_axis]
        return input_shape[0], channels and channels * sum(map(math.prod, self.levels))

    def compute_mask(self, inputs: Array, mask: Array | None = None) -> None:
        return None

    def call(self, inputs: Array, training: Any = None, mask: Array | None = None) -> Array:
        options, mask = self._arguments(), mask if self.mask_rule else None
        if self.rank == 1:
            # `_padded` pads ragged rows, and the windows must not span that padding.
            options["follow_mask"] |= is_ragged(inputs)
            inputs, mask = self._padded(inputs, mask)
        with step(training):
            return ops.spatial_pyramid_pool(inputs, mask=masking.spatial_mask(mask), **options)


@saveable
class SpatialPyramidPooling1D(SpatialPyramidPooling):
    """Spatial pyramid pooling in 1-D."""

    rank = 1


@saveable
class SpatialPyramidPooling2D(SpatialPyramidPooling):
    """Spatial pyramid pooling in 2-D."""

    rank = 2


@saveable
class SpatialPyramidPooling3D(SpatialPyramidPooling):
    """Spatial pyramid pooling in 3-D."""

    rank = 3
