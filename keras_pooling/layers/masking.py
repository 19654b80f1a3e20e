"""Reads and attaches Keras masks, and represents pooled masks in a model's graph."""

from collections.abc import Sequence
from typing import Any, ClassVar

import keras
import numpy as np

from keras_pooling.layers.base import SpatialPooling, saveable
from keras_pooling.ops.core import arguments
from keras_pooling.ops.core.arrays import Array
from keras_pooling.ops.inputs import masks


def rank_of(mask: Any) -> int:
    return np.ndim(mask) if isinstance(mask, list) else len(getattr(mask, "shape", ()))


def has_spatial_axes(mask: Array | None) -> bool:
    """Whether a mask has spatial axes. `TimeDistributed` passes one with only the batch axis."""
    return rank_of(mask) > 1


def spatial_mask(mask: Array | None) -> Array | None:
    """Casts a Keras mask to bool for the ops. Returns None if the mask has no spatial axes."""
    return keras.ops.cast(mask, "bool") if has_spatial_axes(mask) else None


def cells(layer: SpatialPooling, inputs: Array, mask: Array) -> Array:
    """Expands the mask to as many axes as the input has."""
    return masks.cells(inputs, spatial_mask(mask), layer.data_format)


# In Keras's public API, only a layer can attach a mask, read a mask, or read the `training` flag of
# the enclosing call. Each of the three layers below does one of those things.


class _Masker(keras.Layer):
    def call(self, inputs: list[Array]) -> Array:
        return inputs[0]

    def compute_mask(self, inputs: list[Array], mask: Any) -> Array:
        return inputs[1]


class _MaskReader(keras.Layer):
    def call(self, inputs: Array, mask: Array | None = None) -> Array | None:
        return mask

    def compute_mask(self, inputs: Array, mask: Any) -> None:
        return None


class _TrainingReader(_MaskReader):
    def call(self, inputs: Array, training: Any = None) -> Array | None:
        return inputs if training else None


_masker = _Masker(name="pooled_mask", autocast=False)
_mask_reader = _MaskReader(name="carried_mask", autocast=False)
_training_reader = _TrainingReader(name="is_training", autocast=False)


def with_mask(x: Array, mask: Array) -> Array:
    return _masker([x, mask])


def mask_of(x: Array) -> Array | None:
    """Returns the mask that is attached to a backend tensor (not a `KerasTensor`)."""
    return _mask_reader(x)


def is_training(x: Array) -> bool:
    """Whether the enclosing call of a model has `training=True`. `x` is any backend tensor."""
    return _training_reader(x) is not None


@saveable
class CarriedMask(keras.Operation):
    """The op that represents a pooled mask in a model's graph.

    When the model runs, it returns the mask that is attached to the pooling layer's output. So the
    mask always comes from the same call as the output, even if that call draws random regions. The
    mask also stays correct when a converter replaces the layer with one that has other windows.
    """

    def __init__(self, axes: Sequence[int], is_required: bool, name: str | None = None) -> None:
        """`axes` lists the axes of the layer's output that the mask has too."""
        super().__init__(name=name)
        self.axes, self.is_required = axes, is_required

    def compute_output_spec(self, outputs: Any) -> Any:
        return keras.KerasTensor([outputs.shape[axis] for axis in self.axes], "bool")

    def call(self, outputs: Array) -> Array | None:
        mask = mask_of(outputs)
        if mask is None and self.is_required:
            raise ValueError(
                "This model hands a pooled mask to a later layer, but the layer that pools passes "
                "no mask on. Use a layer of `keras_pooling.layers` there, with a `mask_rule`."
            )
        return mask


@saveable
class DeferredMask(keras.Operation):
    """The op that models saved by versions up to 0.4.0 have instead of `CarriedMask`.

    It returns `None`, so that the next layer uses the mask that is attached to its input tensor.
    """

    def __init__(self, length: int | None, name: str | None = None) -> None:
        super().__init__(name=name)
        self.length = length

    def compute_output_spec(self, inputs: Any) -> Any:
        return keras.KerasTensor((inputs.shape[0], self.length), "bool")

    def call(self, inputs: Array) -> None:
        return None


class WholePooling(SpatialPooling):
    """A layer that pools all of a sample's cells, and so passes no mask on."""

    def compute_mask(self, inputs: Array, mask: Array | None = None) -> None:
        return None


class PoolingWithMaskRule(SpatialPooling):
    """A layer whose `mask_rule` says whether it reads a mask, and which mask it passes on."""

    _newer_keywords: ClassVar[tuple[str, ...]] = ("mask_rule",)

    def __init__(
        self, data_format: str | None, *, mask_rule: str | None = "unpadded", **kwargs: Any
    ) -> None:
        super().__init__(data_format, **kwargs)
        self.mask_rule = mask_rule

    @property
    def mask_rule(self) -> str | None:
        return self._mask_rule

    @mask_rule.setter
    def mask_rule(self, rule: str | None) -> None:
        if rule is not None:
            # Loading an `.h5` file turns the string "any" into the function `keras.ops.any`.
            rule = "any" if rule is keras.ops.any else rule
            rule = arguments.option("mask_rule", rule, ("unpadded", "any"))
        self._mask_rule, self.supports_masking = rule, rule is not None

    def _reads(self, mask: Array | None) -> bool:
        return mask is not None and self.mask_rule is not None and has_spatial_axes(mask)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "mask_rule": self.mask_rule}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        """Also reads configs without `mask_rule`: those of Keras and of versions up to 0.4.0."""
        layer = super().from_config(config)
        if "mask_rule" not in config and "mask_rule" in layer.get_config():
            layer.mask_rule = "any" if layer.rank == 1 else None
        return layer
