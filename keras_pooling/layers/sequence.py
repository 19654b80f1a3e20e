"""Layers that pool a sequence's steps to one vector."""

from collections.abc import Sequence
from typing import Any

import keras

from keras_pooling import ops
from keras_pooling.layers import masking
from keras_pooling.layers.base import saveable, step
from keras_pooling.ops import sequence
from keras_pooling.ops.core import arguments, dtypes
from keras_pooling.ops.core.arrays import Array
from keras_pooling.ops.inputs import masks


class StepPooling(masking.WholePooling):
    """A layer that pools a sequence to the shape `(batch, len(modes) * channels)`."""

    rank = 1
    _allowed_modes: tuple[str, ...] = sequence.MODES

    def __init__(self, mode: Any, data_format: str | None, **kwargs: Any) -> None:
        super().__init__(data_format, **kwargs)
        self._modes = sequence.read_modes(mode, self._allowed_modes)
        self.mode = self._modes[0] if isinstance(mode, str) else self._modes

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        # Loading an `.h5` file turns a string such as "mean" into the Keras function of that name.
        mode = config.get("mode", "mean")
        return super().from_config({**config, "mode": getattr(mode, "__name__", mode)})

    def compute_output_shape(self, input_shape: Sequence[int | None]) -> Any:
        channels = self._checked(input_shape)[self._channel_axis]
        return input_shape[0], channels and channels * len(self._modes)

    def _steps_and_mask(self, inputs: Any, mask: Any) -> tuple[Array, Array | None]:
        x, mask = self._padded(inputs, mask)
        return x, masking.spatial_mask(mask)


@saveable
class SequencePooling1D(StepPooling):
    """Mean, deviation, first step, last step and other poolings of a whole sequence."""

    _keywords = ("mode",)

    def __init__(
        self, mode: str | Sequence[str] = "mean", data_format: str | None = None, **kwargs: Any
    ) -> None:
        """Reduces the steps that a mask keeps to one vector, or to zeros if it keeps none.

        Args:
            mode: One of these, or several, which are joined along the channels in their order:
                `"mean"`, `"sum"`, `"max"`, `"min"`, `"std"`, `"first"`, `"last"`,
                `"sum_over_sqrt_length"` and `"position_weighted_mean"`, as in `ops.sequence_pool`.
            data_format: `"channels_last"`, `"channels_first"`, or `None` for Keras's setting.
            **kwargs: The keywords of `keras.layers.Layer`, such as `name` and `dtype`.

        Example:
            >>> import keras
            >>> from keras_pooling.layers import SequencePooling1D
            >>> SequencePooling1D(("mean", "std"))(keras.Input((None, 80))).shape
            (None, 160)
        """
        super().__init__(mode, data_format, **kwargs)
        self._keeps_input_dtype = set(self._modes) <= set(sequence.SELECTING)

    def call(self, inputs: Array, mask: Array | None = None, training: Any = None) -> Array:
        x, mask = self._steps_and_mask(inputs, mask)
        with step(training):
            return ops.sequence_pool(x, self._modes, self.data_format, mask=mask)


@saveable
class AttentionPooling1D(StepPooling):
    """A mean of a sequence's steps, with weights that the layer learns to give them."""

    _keywords = ("units", "mode", "return_scores")
    _allowed_modes = ("mean", "std")

    def __init__(
        self,
        units: int = 128,
        mode: str | Sequence[str] = "mean",
        data_format: str | None = None,
        return_scores: bool = False,
        **kwargs: Any,
    ) -> None:
        """Weighs each kept step by the softmax of `tanh(x @ kernel + bias) @ query`.

        With `mode=("mean", "std")` this is attentive statistics pooling (K. Okabe and others,
        arXiv 1803.10963). A sample with no kept step gives zeros.

        Args:
            units: The width of the hidden layer. The weights are `kernel` `(channels, units)`,
                `bias` `(units,)` and `query` `(units, 1)`, and are initialised as in `Dense`.
            mode: `"mean"`, `"std"`, or both, which are joined along the channels in their order.
            data_format: `"channels_last"`, `"channels_first"`, or `None` for Keras's setting.
            return_scores: Also returns the softmax, as `(batch, steps)` with 0 where masked.
            **kwargs: The keywords of `keras.layers.Layer`, such as `name` and `dtype`.

        Example:
            >>> import keras
            >>> from keras_pooling.layers import AttentionPooling1D
            >>> AttentionPooling1D(16, ("mean", "std"))(keras.Input((None, 80))).shape
            (None, 160)
        """
        super().__init__(mode, data_format, **kwargs)
        self.units = arguments.size("units", units)
        self.return_scores = arguments.flag("return_scores", return_scores)

    def build(self, input_shape: Sequence[int | None]) -> None:
        channels = self._fix_channels(input_shape)
        self.kernel = self.add_weight((channels, self.units), "glorot_uniform", name="kernel")
        self.bias = self.add_weight((self.units,), "zeros", name="bias")
        self.query = self.add_weight((self.units, 1), "glorot_uniform", name="query")

    def _dtype(self, inputs: Array) -> str:
        super()._dtype(inputs)  # Raises if the input's type is not supported.
        return self.compute_dtype

    def compute_output_shape(self, input_shape: Sequence[int | None]) -> Any:
        shape = super().compute_output_shape(input_shape)
        scores = input_shape[0], input_shape[self._spatial.start]
        return (shape, scores) if self.return_scores else shape

    def compute_output_spec(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        shapes, dtype = self.compute_output_shape(inputs.shape), self._dtype(inputs)
        if self.return_scores:
            return tuple(keras.KerasTensor(shape, dtype) for shape in shapes)
        return keras.KerasTensor(shapes, dtype)

    def _dense(self, x: Any, kernel: keras.Variable, *bias: keras.Variable) -> Any:
        if not keras.backend.is_keras_tensor(x):
            return sum(bias, keras.ops.matmul(x, kernel))
        # `x` is symbolic, so `to_keras` is making a twin. There a `Dense` holds the copied weights.
        dense = keras.layers.Dense(kernel.shape[1], use_bias=bool(bias), dtype=self.dtype_policy)
        y = dense(x)
        dense.set_weights([weight.numpy() for weight in (kernel, *bias)])
        return y

    def _channels_last(self, x: Any) -> Any:
        return x if self.data_format == "channels_last" else keras.ops.transpose(x, (0, 2, 1))

    def call(self, inputs: Array, mask: Array | None = None, training: Any = None) -> Any:
        x, mask = self._steps_and_mask(inputs, mask)
        x = self._channels_last(keras.ops.cast(x, self._dtype(x)))
        if mask is not None:  # NaN in a masked step must not reach the kernel's gradient
            x = masks.filled(x, masks.cells(x, mask, "channels_last"))
        hidden = keras.ops.tanh(self._dense(x, self.kernel, self.bias))
        logits = self._dense(hidden, self.query)[:, :, 0]
        logits = keras.ops.cast(logits, dtypes.widened(self.compute_dtype))
        if mask is None:
            scores = keras.ops.softmax(logits)
        else:
            # Masked steps are zeroed after `exp`, instead of being given a very low logit. Such a
            # logit would widen a quantiser's range so far that the other logits lose their
            # precision.
            steps = keras.ops.expand_dims(keras.ops.stop_gradient(logits), 2)
            logits = masks.filled(logits - ops.global_max_pool(steps, mask=mask), mask)
            powers = masks.filled(keras.ops.exp(logits), mask)
            total = keras.ops.sum(powers, 1, keepdims=True)
            scores = powers / masks.filled(total, total > 0, 1)
        y = ops.sequence_pool(x, self._modes, weights=scores)
        return (y, keras.ops.cast(scores, self.compute_dtype)) if self.return_scores else y
