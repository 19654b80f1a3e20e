"""Keras masks: a masked cell counts for nothing."""

from typing import Any

import keras
import numpy as np

from keras_pooling.layers.base import SpatialPooling, saveable, step
from keras_pooling.ops.core.arrays import Array
from keras_pooling.ops.inputs import masks
from keras_pooling.ops.inputs.masks import Pool


def _rank(mask: Any) -> int:
    return np.ndim(mask) if isinstance(mask, list) else len(getattr(mask, "shape", ()))


def covers_cells(mask: Array | None) -> bool:
    """Whether a mask is one of cells. `TimeDistributed` passes one of whole samples."""
    return _rank(mask) > 1


def applies(layer: SpatialPooling, mask: Array | None) -> bool:
    """Whether the mask is one of a 1-D layer's steps."""
    return layer.rank == 1 and covers_cells(mask)


def of_cells(mask: Array | None) -> Array | None:
    """A Keras mask as the ops take it: bools, or None if it does not cover cells."""
    return keras.ops.cast(mask, "bool") if covers_cells(mask) else None


def cells(layer: SpatialPooling, inputs: Array, mask: Array) -> Array:
    """Gives the mask all of the input's axes."""
    return masks.cells(inputs, of_cells(mask), layer.data_format)


class _Masker(keras.Layer):
    """Puts a given mask on a tensor, which in Keras's public API only a layer can do."""

    def call(self, inputs: list[Array]) -> Array:
        return inputs[0]

    def compute_mask(self, inputs: list[Array], mask: Any) -> Array:
        return inputs[1]


_masker = _Masker(name="pooled_mask", autocast=False)


def with_mask(x: Array, mask: Array) -> Array:
    return _masker([x, mask])


@saveable
class DeferredMask(keras.Operation):
    """Stands for a pooled mask in a graph, since Keras before 3.16 needs an op behind every mask.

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


class WindowPooling(SpatialPooling):
    """A layer that gives one value per window. In 1-D it takes a mask and passes one on.

    A subclass sets `_keywords`, and `_selects` if it takes maxima. It defines `_output_sizes`,
    `_bound`, and an `__init__` that passes `data_format=None` on. Each of its ranks
    is a `@saveable` subclass that sets `rank`. `_replaces` is only for layers that Keras has.
    """

    follow_mask = False
    """Whether the windows depend on the mask."""

    def __init__(self, data_format: str | None, **kwargs: Any) -> None:
        super().__init__(data_format, **kwargs)
        self.supports_masking = self.rank == 1

    def _bound(self, training: Any) -> Pool:
        """Returns the op of this call, as a rule `bound(op, **self._arguments())`."""
        raise NotImplementedError

    def _masked(self, pool: Pool, x: Array, mask: Array) -> Any:
        return pool(x, mask=mask)

    def call(self, inputs: Array, training: Any = None, mask: Array | None = None) -> Any:
        pool = self._bound(training)
        with step(training):
            if not applies(self, mask):
                return pool(inputs)
            outputs = self._masked(pool, inputs, of_cells(mask))
            if training:
                # Regions may be drawn for this call alone, so `compute_mask` would come too late.
                # Keras keeps the mask that an output already has.
                with_mask(keras.tree.flatten(outputs)[0], self._pooled_mask(pool, inputs, mask))
        return outputs

    def _pooled_mask(self, pool: Pool, inputs: Array, mask: Array) -> Array:
        flags = keras.ops.cast(cells(self, inputs, mask), "float32")
        flags = -flags if self._smallest else flags
        found, *_ = keras.tree.flatten(
            self._masked(pool, flags, of_cells(mask)) if self.follow_mask else pool(flags)
        )
        return keras.ops.squeeze(found < 0 if self._smallest else found > 0, self._channel_axis)

    def compute_mask(self, inputs: Any, mask: Any = None) -> Any:
        if not applies(self, mask):
            return None
        if isinstance(inputs, keras.KerasTensor):  # real masks travel with the real tensors
            (length,) = self._output_sizes(tuple(inputs.shape)[self._spatial])
            pooled = DeferredMask(length)(inputs)
        else:
            pooled = self._pooled_mask(self._bound(training=False), inputs, mask)
        return (pooled, None) if self.return_indices else pooled
