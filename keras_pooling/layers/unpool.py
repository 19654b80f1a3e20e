"""Max unpooling layers."""

from collections.abc import Sequence
from typing import Any

import keras

from keras_pooling import ops
from keras_pooling.layers import masking
from keras_pooling.layers.base import Shape, SpatialPooling, saveable, step
from keras_pooling.ops.core import arguments, dtypes
from keras_pooling.ops.core.arguments import Sizes, argument_error
from keras_pooling.ops.core.arrays import Array
from keras_pooling.ops.inputs import masks


class MaxUnpooling(SpatialPooling):
    _keywords = ("output_size",)
    _keeps_input_dtype = True

    def __init__(
        self, data_format: str | None = None, *, output_size: Sizes | None = None, **kwargs: Any
    ) -> None:
        """Puts pooled values back where they came from. Call it on `[values, indices, like]`.

        `indices` come from any max pooling layer with `return_indices=True`. `like` is the tensor
        that was pooled; it gives the output its spatial size and, in 1-D, its mask.

        Args:
            data_format: `"channels_last"`, `"channels_first"`, or `None` for Keras's setting.
            output_size: The spatial size of the tensor that was pooled. The layer is then called
                on `[values, indices]`, and passes no mask on.
            **kwargs: The keywords of `keras.layers.Layer`, such as `name` and `dtype`.

        Example:
            >>> import keras
            >>> from keras_pooling.layers import MaxPooling2D, MaxUnpooling2D
            >>> x = keras.Input((7, None, 3))
            >>> values, indices = MaxPooling2D(2, return_indices=True)(x)
            >>> MaxUnpooling2D()([values, indices, x]).shape
            (None, 7, None, 3)
        """
        super().__init__(data_format, **kwargs)
        if output_size is not None:
            output_size = arguments.sizes("output_size", output_size, self.rank)
        self.output_size: Any = output_size
        self.input_spec = None
        self.supports_masking = self.rank == 1

    def compute_output_shape(self, input_shape: Sequence[Any]) -> Shape:
        shapes, names = input_shape, ["values", "indices", "like"][: 2 if self.output_size else 3]
        if len(shapes) != len(names) or any(
            not hasattr(s, "__len__") or len(s) != self.rank + 2 for s in shapes
        ):
            rule = f"must be that of [{', '.join(names)}], each with {self.rank + 2} axes, "
            rule += f"when `output_size` is {self.output_size}"
            raise argument_error("input_shape", rule, input_shape)
        values, indices, *like = map(tuple, shapes)
        if any(a != b for a, b in zip(values, indices) if type(a) is int and type(b) is int):
            raise argument_error(
                "input_shape", "must be the same for values and indices", input_shape
            )
        return self._resized(values, self.output_size or like[0][self._spatial])

    def _shape(self, inputs: Any) -> Shape:
        listed = isinstance(inputs, list | tuple)
        return self.compute_output_shape([x.shape for x in inputs] if listed else inputs.shape)

    def compute_output_spec(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        shape = self._shape(inputs)
        if inputs[1].dtype not in dtypes.INTEGERS:
            raise TypeError(
                f"`indices` must hold integers. Received: indices.dtype={inputs[1].dtype}"
            )
        return keras.KerasTensor(shape, self._dtype(inputs[0]))

    def compute_mask(self, inputs: Any, mask: Any = None) -> Any:
        return mask[2] if mask is not None and self.rank == 1 and not self.output_size else None

    def call(self, inputs: Sequence[Array], training: Any = None, mask: Any = None) -> Array:
        self._shape(inputs)
        values, indices, *like = inputs
        if mask is not None and self.rank == 1 and masking.has_spatial_axes(mask[0]):
            values = masks.filled(values, masking.cells(self, values, mask[0]))
        with step(training):
            size = self.output_size or tuple(keras.ops.shape(like[0]))[self._spatial]
            return ops.max_unpool(values, indices, size, self.data_format)


@saveable
class MaxUnpooling1D(MaxUnpooling):
    """Max unpooling in 1-D."""

    rank = 1


@saveable
class MaxUnpooling2D(MaxUnpooling):
    """Max unpooling in 2-D."""

    rank = 2


@saveable
class MaxUnpooling3D(MaxUnpooling):
    """Max unpooling in 3-D."""

    rank = 3
