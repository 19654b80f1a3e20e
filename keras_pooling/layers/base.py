"""What all the layers share: their config, shapes and types."""

import contextlib
import functools
import inspect
from collections.abc import Sequence
from typing import Any, ClassVar, Literal, TypeAlias

import keras

from keras_pooling.ops.core import arguments, dtypes
from keras_pooling.ops.core.arrays import Array

Shape: TypeAlias = tuple[int | None, ...]

saveable = keras.saving.register_keras_serializable("keras_pooling")

_training_step: Any = contextlib.nullcontext
if keras.backend.backend() == "tensorflow":
    from keras_pooling.ops.backends.tensorflow import context

    _training_step = context.training_step

bind_op: Any = functools.partial
"""Binds an op to a layer's arguments. Do not use it for arrays, or for arguments that change."""
if keras.backend.backend() == "torch":
    from keras_pooling.ops.backends.torch import call_cache

    bind_op = call_cache.bind_op


def step(training: Any) -> contextlib.AbstractContextManager[None]:
    """Tells a TensorFlow graph whether the ops inside are part of a training step."""
    return _training_step() if training else contextlib.nullcontext()


def is_ragged(x: Any) -> bool:
    return type(x).__name__ == "RaggedTensor"


class Pooling(keras.layers.Layer):
    """A layer whose config is its data format and the attributes named in `_keywords`."""

    _keywords: ClassVar[tuple[str, ...]] = ()
    _newer_keywords: ClassVar[tuple[str, ...]] = ()
    """Keywords added in later versions. The constructor of a user's subclass may not take them."""
    _keeps_input_dtype = False
    """Whether each output is one of the input's values. The output then keeps the input's type."""
    _smallest = False
    """Whether it selects minima."""
    _replaces: ClassVar[Literal["windowed", "global", None]] = None
    """Set if `from_keras` replaces Keras's class of the same name with this class."""
    _op: ClassVar[Any] = None
    return_indices = False

    def __init_subclass__(cls, **kwargs: Any) -> None:
        """Appends the constructor's docstring to the one-line docstring of each of our layers."""
        # The full documentation is on `__init__`, because the 1-D, 2-D and 3-D classes inherit that
        # method. Also, where a layer class is called, Pyright would show the docstring of Keras's
        # `__new__` instead of the class's docstring.
        super().__init_subclass__(**kwargs)
        if cls.__module__.startswith("keras_pooling.") and cls.__doc__ and cls.__init__.__doc__:
            cls.__doc__ += "\n\n" + inspect.cleandoc(cls.__init__.__doc__)

    def __init__(self, data_format: str | None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.data_format = arguments.data_format(data_format)
        if type(self).build is keras.Layer.build:
            # As in Keras's pooling layers, there is nothing to build.
            self.built = True

    def _arguments(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in (*self._keywords, "data_format")}

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), **self._arguments()}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        """Makes the layer. Any `_newer_keywords` that `__init__` lacks are set as attributes."""
        withheld = {*cls._newer_keywords} - inspect.signature(cls.__init__).parameters.keys()
        layer = super().from_config({k: v for k, v in config.items() if k not in withheld})
        for name in withheld & config.keys():
            value = config[name]
            setattr(layer, name, tuple(value) if isinstance(value, list) else value)
        return layer

    def _dtype(self, inputs: Array) -> str:
        dtype = keras.backend.standardize_dtype(inputs.dtype)
        if dtype not in dtypes.SUPPORTED:
            raise TypeError(
                "`inputs` must hold floats of 16 to 64 bits, integers or bools. "
                f"Received: inputs.dtype={dtype}"
            )
        if dtype in dtypes.FLOATS and self.autocast:
            return self.compute_dtype
        return dtype if self._keeps_input_dtype else dtypes.averaged(dtype)

    def compute_output_spec(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        shape = self.compute_output_shape(inputs.shape)
        if not self.return_indices:
            return keras.KerasTensor(shape, self._dtype(inputs))
        values = keras.KerasTensor(shape[0], self._dtype(inputs))
        return values, keras.KerasTensor(shape[1], "int32")

    @property
    def _equals_keras(self) -> bool:
        """Whether Keras's class of the same name gives the same result, and so can be the twin."""
        return self._replaces == "global"


class SpatialPooling(Pooling):
    """A layer over `rank` spatial axes."""

    rank: ClassVar[int]

    def __init__(self, data_format: str | None, **kwargs: Any) -> None:
        super().__init__(data_format, **kwargs)
        self.input_spec = keras.layers.InputSpec(ndim=self.rank + 2)

    @property
    def _spatial(self) -> slice:
        first = 1 if self.data_format == "channels_last" else 2
        return slice(first, first + self.rank)

    @property
    def _channel_axis(self) -> int:
        return self.rank + 1 if self.data_format == "channels_last" else 1

    def _fix_channels(self, input_shape: Sequence[int | None]) -> int:
        """Returns the number of channels, and makes the layer reject any other from now on."""
        channels = self._checked(input_shape)[self._channel_axis]
        if not channels:
            rule = "must have a known number of channels, above 0"
            raise arguments.argument_error("input_shape", rule, input_shape)
        axes = {self._channel_axis: channels}
        self.input_spec = keras.layers.InputSpec(ndim=self.rank + 2, axes=axes)
        return channels

    def _resized(self, shape: Sequence[int | None], sizes: Sequence[int | None]) -> Shape:
        return (*shape[: self._spatial.start], *sizes, *shape[self._spatial.stop :])

    def _output_sizes(self, sizes: Shape) -> Sequence[int | None]:
        """The output's spatial sizes."""
        raise NotImplementedError

    def _checked(self, input_shape: Sequence[int | None]) -> Shape:
        input_shape = tuple(input_shape)
        if len(input_shape) != self.rank + 2 or 0 in input_shape[self._spatial]:
            rule = f"must have {self.rank + 2} axes, with at least one cell on each spatial axis"
            raise arguments.argument_error("input_shape", rule, input_shape)
        return input_shape

    def compute_output_shape(self, input_shape: Sequence[int | None]) -> Any:
        shape = self._checked(input_shape)
        shape = self._resized(shape, self._output_sizes(shape[self._spatial]))
        return (shape, shape) if self.return_indices else shape

    def _padded(self, inputs: Any, mask: Any) -> tuple[Array, Array | None]:
        """Pads TensorFlow's ragged rows and masks the padding. Other inputs pass unchanged."""
        if not is_ragged(inputs):
            return inputs, mask
        from keras_pooling.ops.backends.tensorflow import padded

        x, real = padded(inputs)
        real = keras.ops.any(real, self._channel_axis)
        if is_ragged(mask):
            mask = mask.to_tensor(shape=keras.ops.shape(real))
        return x, real if mask is None else keras.ops.logical_and(real, mask)
