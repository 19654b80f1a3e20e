"""Global layers, which pool all of a sample's cells and take a mask in 1-D, 2-D and 3-D."""

from collections.abc import Sequence
from typing import Any, ClassVar

import keras

from keras_pooling import ops
from keras_pooling.layers import masking
from keras_pooling.layers.base import Shape, saveable, step
from keras_pooling.ops.core import arguments, dtypes
from keras_pooling.ops.core.arrays import Array

_TORCH_KEY = "exponent"
"""The name of GeM's `p` among the parameters of a torch module."""


class GlobalPooling(masking.WholePooling):
    _keywords: ClassVar[tuple[str, ...]] = ("keepdims",)

    def __init__(self, data_format: str | None, keepdims: bool, **kwargs: Any) -> None:
        super().__init__(data_format, **kwargs)
        self.keepdims = arguments.flag("keepdims", keepdims)

    def _output_sizes(self, sizes: Shape) -> Sequence[int | None]:
        return [1] * self.rank if self.keepdims else []

    def _pool(self, x: Array, mask: Array | None) -> Array:
        return self._op(x, mask=mask, **self._arguments())

    def call(self, inputs: Array, mask: Array | None = None, training: Any = None) -> Array:
        inputs, mask = self._padded(inputs, mask)
        with step(training):
            return self._pool(inputs, masking.spatial_mask(mask))


class GlobalExtremumPooling(GlobalPooling):
    _keywords = ("keepdims", "propagate_nans")
    _keeps_input_dtype = True

    def __init__(
        self,
        data_format: str | None = None,
        keepdims: bool = False,
        *,
        propagate_nans: bool = True,
        **kwargs: Any,
    ) -> None:
        """Takes each channel's extremum, its maximum or its minimum, over the cells of a sample.

        Only the cells that a mask keeps count, and the result is 0 if it keeps none.

        Args:
            data_format: `"channels_last"`, `"channels_first"`, or `None` for Keras's setting.
            keepdims: Keeps the spatial axes, with one cell each.
            propagate_nans: With `False`, NaN is skipped instead of being returned.
            **kwargs: The keywords of `keras.layers.Layer`, such as `name` and `dtype`.

        Example:
            >>> import keras
            >>> from keras_pooling.layers import GlobalMaxPooling1D, GlobalMinPooling1D
            >>> GlobalMinPooling1D()(keras.Input((None, 8))).shape
            (None, 8)
            >>> tokens = keras.Input((None,), dtype="int32")
            >>> GlobalMaxPooling1D()(keras.layers.Embedding(9, 4, mask_zero=True)(tokens)).shape
            (None, 4)
        """
        super().__init__(data_format, keepdims, **kwargs)
        self.propagate_nans = arguments.flag("propagate_nans", propagate_nans)


class GlobalMaxPooling(GlobalExtremumPooling):
    _op = staticmethod(ops.global_max_pool)
    _replaces = "global"


class GlobalMinPooling(GlobalExtremumPooling):
    _op = staticmethod(ops.global_min_pool)


class GlobalAveragePooling(GlobalPooling):
    _op = staticmethod(ops.global_average_pool)
    _keywords = ("keepdims", "propagate_nans")
    _replaces = "global"

    def __init__(
        self,
        data_format: str | None = None,
        keepdims: bool = False,
        *,
        propagate_nans: bool = True,
        **kwargs: Any,
    ) -> None:
        """Takes each channel's mean over the cells that a mask keeps, or 0 if it keeps none.

        Args:
            data_format: `"channels_last"`, `"channels_first"`, or `None` for Keras's setting.
            keepdims: Keeps the spatial axes, with one cell each.
            propagate_nans: With `False`, NaN is skipped, as in `numpy.nanmean`.
            **kwargs: The keywords of `keras.layers.Layer`, such as `name` and `dtype`.

        Example:
            >>> import keras
            >>> from keras_pooling.layers import GlobalAveragePooling2D
            >>> image, mask = keras.Input((None, None, 8)), keras.Input((None, None), dtype="bool")
            >>> GlobalAveragePooling2D()(image, mask=mask).shape
            (None, 8)
        """
        super().__init__(data_format, keepdims, **kwargs)
        self.propagate_nans = arguments.flag("propagate_nans", propagate_nans)


class GeneralizedMeanPooling(GlobalPooling):
    _keywords = ("epsilon", "keepdims")

    def __init__(
        self,
        p: float = 3.0,
        epsilon: float = 1e-6,
        data_format: str | None = None,
        keepdims: bool = False,
        *,
        per_channel: bool = False,
        **kwargs: Any,
    ) -> None:
        """Takes `mean(max(x, epsilon) ** p) ** (1 / p)` of each channel, and learns `p`.

        The mean is over the cells that a mask keeps, and the result is 0 if it keeps none. `p` and
        the arithmetic have at least 32 bits, and no power overflows.

        Args:
            p: The exponent's initial value, above 0. At 1 the result is the mean, and it nears the
                maximum as `p` grows. `layer.p` is the weight; `trainable=False` freezes it.
            epsilon: Values below this are raised to it. It must be above 0.
            data_format: `"channels_last"`, `"channels_first"`, or `None` for Keras's setting.
            keepdims: Keeps the spatial axes, with one cell each.
            per_channel: Learns an exponent for each channel. `layer.p` then exists only once the
                layer is built.
            **kwargs: The keywords of `keras.layers.Layer`, such as `name` and `dtype`.

        Example:
            >>> import keras
            >>> from keras_pooling.layers import GeneralizedMeanPooling2D
            >>> GeneralizedMeanPooling2D()(keras.Input((7, 7, 512))).shape
            (None, 512)
        """
        super().__init__(data_format, keepdims, **kwargs)
        self._first_p = arguments.positive("p", p)
        self.epsilon = arguments.positive("epsilon", epsilon)
        self.per_channel = arguments.flag("per_channel", per_channel)
        if not self.per_channel:
            self._add_exponent(())
            self.built = True

    def build(self, input_shape: Sequence[int | None]) -> None:
        if self.per_channel and not self.built:
            self._add_exponent((self._fix_channels(input_shape),))

    def _add_exponent(self, shape: tuple[int, ...]) -> None:
        self.p = self.add_weight(
            name="p",
            shape=shape,
            initializer=keras.initializers.Constant(self._first_p),
            dtype=dtypes.widened(dtypes.averaged(self.variable_dtype)),
            autocast=False,
        )
        # Keras registers a layer's weights as torch parameters only when it builds the layer, or
        # when a Keras model holds the layer. So `p` is registered here.
        if type(self.p.value).__name__ == "Parameter":
            self.register_parameter(_TORCH_KEY, self.p.value)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        """Also loads the state dicts of version 0.2.0, which lack `_TORCH_KEY`."""
        if _TORCH_KEY in self._parameters:
            state_dict.setdefault(prefix + _TORCH_KEY, self.p.value)
        super()._load_from_state_dict(state_dict, prefix, *args)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "p": self._first_p, "per_channel": self.per_channel}

    def _pool(self, x: Array, mask: Array | None) -> Array:
        p = keras.ops.convert_to_tensor(self.p)
        if keras.backend.is_keras_tensor(x):
            # The twin that `to_keras` makes holds `p` as a constant.
            p = keras.ops.stop_gradient(p)
        return ops.generalized_mean_pool(x, p, mask=mask, **self._arguments())


@saveable
class GlobalMaxPooling1D(GlobalMaxPooling):
    """Global max pooling in 1-D."""

    rank = 1


@saveable
class GlobalMaxPooling2D(GlobalMaxPooling):
    """Global max pooling in 2-D."""

    rank = 2


@saveable
class GlobalMaxPooling3D(GlobalMaxPooling):
    """Global max pooling in 3-D."""

    rank = 3


@saveable
class GlobalMinPooling1D(GlobalMinPooling):
    """Global min pooling in 1-D."""

    rank = 1


@saveable
class GlobalMinPooling2D(GlobalMinPooling):
    """Global min pooling in 2-D."""

    rank = 2


@saveable
class GlobalMinPooling3D(GlobalMinPooling):
    """Global min pooling in 3-D."""

    rank = 3


@saveable
class GlobalAveragePooling1D(GlobalAveragePooling):
    """Global average pooling in 1-D."""

    rank = 1


@saveable
class GlobalAveragePooling2D(GlobalAveragePooling):
    """Global average pooling in 2-D."""

    rank = 2


@saveable
class GlobalAveragePooling3D(GlobalAveragePooling):
    """Global average pooling in 3-D."""

    rank = 3


@saveable
class GeneralizedMeanPooling1D(GeneralizedMeanPooling):
    """Generalised-mean (GeM) pooling in 1-D."""

    rank = 1


@saveable
class GeneralizedMeanPooling2D(GeneralizedMeanPooling):
    """Generalised-mean (GeM) pooling in 2-D."""

    rank = 2


@saveable
class GeneralizedMeanPooling3D(GeneralizedMeanPooling):
    """Generalised-mean (GeM) pooling in 3-D."""

    rank = 3
