"""What all the layers share: config, shapes, and the way to the ops."""

import contextlib
import functools
import inspect
from collections.abc import Sequence
from typing import Any, ClassVar, TypeAlias

import keras

from keras_pooling.ops.core import arguments, dtypes
from keras_pooling.ops.core.arrays import Array

Shape: TypeAlias = tuple[int | None, ...]

saveable = keras.saving.register_keras_serializable("keras_pooling")

_training_step: Any = contextlib.nullcontext
if keras.backend.backend() == "tensorflow":
    from keras_pooling.ops.backends import tensorflow

    _training_step = tensorflow.training_step

bound: Any = functools.partial
"""Binds an op to a layer's arguments, unless those hold an array or draw anew."""
if keras.backend.backend() == "torch":
    from keras_pooling.ops.backends.torch import call_cache

    bound = call_cache.bound


def step(training: Any) -> contextlib.AbstractContextManager[None]:
    """The scope of a layer's ops. A TensorFlow graph may call the kernels in training alone."""
    return _training_step() if training else contextlib.nullcontext()


class Pooling(keras.layers.Layer):
    """A layer whose config is its data format and the attributes named in `_keywords`."""

    _keywords: ClassVar[tuple[str, ...]] = ()
    _selects = False
    """Whether outputs are values of the input, which then keep its type."""
    return_indices = False

    def __init_subclass__(cls, **kwargs: Any) -> None:
        """Adds the constructor's docstring to the one line that each of our layers has."""
        # A family is documented on `__init__` because its ranks inherit that. Where a layer is
        # called, Pyright would hide a class's docstring behind that of Keras's `__new__`.
        super().__init_subclass__(**kwargs)
        if cls.__module__.startswith("keras_pooling.") and cls.__doc__ and cls.__init__.__doc__:
            cls.__doc__ += "\n\n" + inspect.cleandoc(cls.__init__.__doc__)

    def __init__(self, data_format: str | None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.data_format = arguments.data_format(data_format)
        if type(self).build is keras.Layer.build:  # as Keras's pooling, it has nothing to build
            self.built = True

    def _arguments(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in (*self._keywords, "data_format")}

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), **self._arguments()}

    def _dtype(self, inputs: Array) -> str:
        dtype = keras.backend.standardize_dtype(inputs.dtype)
        if dtype not in dtypes.SUPPORTED:
            raise TypeError(
                "`inputs` must hold floats of 16 to 64 bits, integers or bools. "
                f"Received: inputs.dtype={dtype}"
            )
        if dtype in dtypes.FLOATS and self.autocast:
            return self.compute_dtype
        return dtype if self._selects else dtypes.averaged(dtype)

    def compute_output_spec(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        shape = self.compute_output_shape(inputs.shape)
        if not self.return_indices:
            return keras.KerasTensor(shape, self._dtype(inputs))
        values = keras.KerasTensor(shape[0], self._dtype(inputs))
        return values, keras.KerasTensor(shape[1], "int32")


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

    def _resized(self, shape: Sequence[int | None], sizes: Sequence[int | None]) -> Shape:
        return (*shape[: self._spatial.start], *sizes, *shape[self._spatial.stop :])

    def _output_sizes(self, sizes: Shape) -> Sequence[int | None]:
        """The output's spatial sizes."""
        raise NotImplementedError

    def _checked(self, input_shape: Sequence[int | None]) -> Shape:
        input_shape = tuple(input_shape)
        if len(input_shape) != self.rank + 2 or 0 in input_shape[self._spatial]:
            rule = f"must have {self.rank + 2} axes, with at least one cell on each spatial axis"
            raise arguments.refusal("input_shape", rule, input_shape)
        return input_shape

    def compute_output_shape(self, input_shape: Sequence[int | None]) -> Any:
        shape = self._checked(input_shape)
        shape = self._resized(shape, self._output_sizes(shape[self._spatial]))
        return (shape, shape) if self.return_indices else shape
