"""Keras masks: how layers read them, attach them, and stand for them in a model's graph."""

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


def covers_cells(mask: Array | None) -> bool:
    """Whether a mask is one of cells. `TimeDistributed` passes one of whole samples."""
    return rank_of(mask) > 1


def of_cells(mask: Array | None) -> Array | None:
    """A Keras mask as the ops take it: bools, or None if it does not cover cells."""
    return keras.ops.cast(mask, "bool") if covers_cells(mask) else None


def cells(layer: SpatialPooling, inputs: Array, mask: Array) -> Array:
    """Gives the mask all of the input's axes."""
    return masks.cells(inputs, of_cells(mask), layer.data_format)


# Keras's public API lets only a layer attach a mask, read one, or learn whether it is training.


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
    """The mask that a real tensor carries."""
    return _mask_reader(x)


def is_training(x: Array) -> bool:
    """Whether the enclosing call of a model has `training=True`. `x` is any real tensor."""
    return _training_reader(x) is not None


@saveable
class CarriedMask(keras.Operation):
    """Stands for a pooled mask in a graph. It returns the mask that the real output carries.

    So the mask belongs to that very call, even if the call draws its regions. It also stays right
    when a converter gives the layer other windows.
    """

    def __init__(self, axes: Sequence[int], is_required: bool, name: str | None = None) -> None:
        """`axes` are those of the output that the mask has."""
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
    """What the files of versions up to 0.4.0 hold in the place of a `CarriedMask`.

    It returns `None`, so that the next layer takes the mask that travels with its real input.
    """

    def __init__(self, length: int | None, name: str | None = None) -> None:
        super().__init__(name=name)
        self.length = length

    def compute_output_spec(self, inputs: Any) -> Any:
        return keras.KerasTensor((inputs.shape[0], self.length), "bool")

    def call(self, inputs: Array) -> None:
        return None


class WholePooling(SpatialPooling):
    """A layer that pools all of a sample's cells, and so uses its mask up."""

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
            # Loading an `.h5` file turns a string that names one of Keras's functions into it.
            rule = "any" if rule is keras.ops.any else rule
            rule = arguments.option("mask_rule", rule, ("unpadded", "any"))
        self._mask_rule, self.supports_masking = rule, rule is not None

    def _reads(self, mask: Array | None) -> bool:
        return mask is not None and self.mask_rule is not None and covers_cells(mask)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "mask_rule": self.mask_rule}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        """A config without the key is Keras's own, or one of a version up to 0.4.0."""
        layer = super().from_config(config)
        if "mask_rule" not in config and "mask_rule" in layer.get_config():
            layer.mask_rule = "any" if layer.rank == 1 else None
        return layer
