"""Layers that pool to a given size."""

from collections.abc import Sequence
from typing import Any, ClassVar

from keras_pooling import ops
from keras_pooling.layers.base import Shape, bind_op, saveable
from keras_pooling.layers.windowed import WindowPooling
from keras_pooling.ops import adaptive
from keras_pooling.ops.core import arguments
from keras_pooling.ops.core.arguments import OptionalSizes
from keras_pooling.ops.core.arrays import Array
from keras_pooling.ops.inputs.masks import Pool


class AdaptivePooling(WindowPooling):
    """Pools an input of any size to `output_size`, with torch's windows."""

    _replaces = "windowed"
    _keywords: ClassVar[tuple[str, ...]] = ("output_size",)

    def __init__(
        self, output_size: OptionalSizes, data_format: str | None, follow_mask: bool, **kwargs: Any
    ) -> None:
        super().__init__(data_format, **kwargs)
        self.output_size = arguments.optional_sizes("output_size", output_size, self.rank)
        self.follow_mask = adaptive.read_follow_mask(self.rank, follow_mask, self.output_size)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "follow_mask": self.follow_mask}

    def _output_sizes(self, sizes: Shape) -> Sequence[int | None]:
        return [m or n for n, m in zip(sizes, self.output_size)]

    def _bound(self, training: Any) -> Pool:
        return bind_op(self._op, **self._arguments())

    def _masked(self, pool: Pool, x: Array, mask: Array) -> Any:
        if not self.follow_mask:
            return pool(x, mask=mask)
        options = self._arguments()
        (size,) = options.pop("output_size")
        return adaptive.stretch_pool(x, size, self._keeps_input_dtype, mask=mask, **options)


class AdaptiveMaxPooling(AdaptivePooling):
    _op = staticmethod(ops.adaptive_max_pool)
    _keywords = ("output_size", "return_indices", "propagate_nans")
    _keeps_input_dtype = True

    def __init__(
        self,
        output_size: OptionalSizes,
        data_format: str | None = None,
        *,
        return_indices: bool = False,
        propagate_nans: bool = True,
        follow_mask: bool = False,
        mask_rule: str | None = "unpadded",
        **kwargs: Any,
    ) -> None:
        """Takes the maxima of torch's windows, which pool an input of any size to `output_size`.

        Args:
            output_size: The spatial size of the result. It may exceed the input's, and `None` in a
                sequence keeps that axis's length.
            data_format: `"channels_last"`, `"channels_first"`, or `None` for Keras's setting.
            return_indices: Returns `(maxima, indices)`, for a `MaxUnpooling` layer.
            propagate_nans: With `False`, NaN is skipped instead of being returned.
            follow_mask: In 1-D, the windows span only the steps from a sample's first unmasked
                step to its last, so that the result does not depend on the amount of padding.
            mask_rule: Which windows the output's mask keeps. `"any"` keeps every window with an
                unmasked cell. `"unpadded"` keeps only those that the sample would also have without
                its padding. Both skip masked cells. `None` ignores the mask, as Keras's layers do.
            **kwargs: The keywords of `keras.layers.Layer`, such as `name` and `dtype`.

        Example:
            >>> import keras
            >>> from keras_pooling.layers import AdaptiveMaxPooling2D
            >>> AdaptiveMaxPooling2D((3, 5))(keras.Input((None, None, 8))).shape
            (None, 3, 5, 8)
        """
        super().__init__(output_size, data_format, follow_mask, mask_rule=mask_rule, **kwargs)
        self.return_indices = arguments.flag("return_indices", return_indices)
        self.propagate_nans = arguments.flag("propagate_nans", propagate_nans)


class AdaptiveAveragePooling(AdaptivePooling):
    _op = staticmethod(ops.adaptive_average_pool)
    _keywords = ("output_size", "propagate_nans")

    def __init__(
        self,
        output_size: OptionalSizes,
        data_format: str | None = None,
        *,
        follow_mask: bool = False,
        propagate_nans: bool = True,
        mask_rule: str | None = "unpadded",
        **kwargs: Any,
    ) -> None:
        """Takes the means of torch's windows, which pool an input of any size to `output_size`.

        Args:
            output_size: The spatial size of the result. It may exceed the input's, and `None` in a
                sequence keeps that axis's length.
            data_format: `"channels_last"`, `"channels_first"`, or `None` for Keras's setting.
            follow_mask: In 1-D, the windows span only the steps from a sample's first unmasked
                step to its last, so that the result does not depend on the amount of padding.
            propagate_nans: With `False`, NaN is skipped, as in `numpy.nanmean`.
            mask_rule: Which windows the output's mask keeps. `"any"` keeps every window with an
                unmasked cell. `"unpadded"` keeps only those that the sample would also have without
                its padding. Both skip masked cells. `None` ignores the mask, as Keras's layers do.
            **kwargs: The keywords of `keras.layers.Layer`, such as `name` and `dtype`.

        Example:
            >>> import keras
            >>> from keras_pooling.layers import AdaptiveAveragePooling2D
            >>> AdaptiveAveragePooling2D(7)(keras.Input((None, None, 8))).shape
            (None, 7, 7, 8)
        """
        super().__init__(output_size, data_format, follow_mask, mask_rule=mask_rule, **kwargs)
        self.propagate_nans = arguments.flag("propagate_nans", propagate_nans)


@saveable
class AdaptiveMaxPooling1D(AdaptiveMaxPooling):
    """Adaptive max pooling in 1-D."""

    rank = 1


@saveable
class AdaptiveMaxPooling2D(AdaptiveMaxPooling):
    """Adaptive max pooling in 2-D."""

    rank = 2


@saveable
class AdaptiveMaxPooling3D(AdaptiveMaxPooling):
    """Adaptive max pooling in 3-D."""

    rank = 3


@saveable
class AdaptiveAveragePooling1D(AdaptiveAveragePooling):
    """Adaptive average pooling in 1-D."""

    rank = 1


@saveable
class AdaptiveAveragePooling2D(AdaptiveAveragePooling):
    """Adaptive average pooling in 2-D."""

    rank = 2


@saveable
class AdaptiveAveragePooling3D(AdaptiveAveragePooling):
    """Adaptive average pooling in 3-D."""

    rank = 3
