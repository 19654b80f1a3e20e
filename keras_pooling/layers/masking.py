"""Keras masks in the 1-D layers: a masked step counts for nothing."""

from collections.abc import Callable
from typing import Any, TypeAlias

import keras

from keras_pooling.layers.base import SpatialPooling, saveable, step
from keras_pooling.ops import backends
from keras_pooling.ops.core import dtypes
from keras_pooling.ops.core.arrays import Array

Pool: TypeAlias = Callable[..., Any]
"""An op with its windows bound."""


def applies(layer: SpatialPooling, mask: Array | None) -> bool:
    """Whether the mask is one of steps. `TimeDistributed` passes one with an entry a sample."""
    return mask is not None and layer.rank == 1 and len(mask.shape) > 1


def steps(layer: SpatialPooling, inputs: Array, mask: Array) -> Array:
    """The mask as booleans with a channel axis."""
    wanted = (inputs.shape[0], *tuple(inputs.shape)[layer._spatial])
    fits = len(mask.shape) == 2 and all(
        a == b for a, b in zip(mask.shape, wanted) if isinstance(a, int) and isinstance(b, int)
    )
    if not fits:
        raise ValueError(
            f"`mask` must have the shape (batch, steps), here {wanted}. "
            f"Received: mask.shape={tuple(mask.shape)}"
        )
    return keras.ops.expand_dims(keras.ops.cast(mask, "bool"), _channel_axis(layer))


def _channel_axis(layer: SpatialPooling) -> int:
    return 2 if layer.data_format == "channels_last" else 1


def filled(x: Array, kept: Array, value: float = 0) -> Array:
    # Keras's own `where` turns an infinity that it does not select into NaN, once in ONNX.
    backend, x = backends.adopt(x)
    xp = backend.arrays(x)
    return xp.where(kept, x, bool(value) if xp.dtype(x) == "bool" else value)


def masked_max(pool: Pool, x: Array, kept: Array, indexed: bool = False) -> Any:
    lowest = dtypes.lowest(keras.backend.standardize_dtype(x.dtype))
    if not indexed:
        reached = pool(keras.ops.cast(kept, "float32")) > 0
        return filled(pool(filled(x, kept, lowest)), reached)
    flags, first_kept = pool(keras.ops.cast(kept, "float32"))
    y, indices = pool(filled(x, kept, lowest))
    # Where the kept steps are all as low as the filling, a masked one may have come first.
    indices = keras.ops.where(keras.ops.equal(y, lowest), first_kept, indices)
    return filled(y, flags > 0), indices


def masked_mean(pool: Pool, x: Array, kept: Array, counts_padding: bool = False) -> Any:
    dtype = dtypes.averaged(keras.backend.standardize_dtype(x.dtype))
    weights = keras.ops.cast(kept, dtypes.widened(dtype))
    share = pool(weights)
    reached = share > 0
    if counts_padding:
        share = share + (1 - pool(keras.ops.ones_like(weights)))
    y = pool(filled(keras.ops.cast(x, dtypes.widened(dtype)), kept)) / filled(share, reached, 1)
    return keras.ops.cast(y, dtype)


class _Masker(keras.Layer):
    """Puts a given mask on a tensor, which in Keras's public API only a layer can do."""

    def call(self, inputs: list[Array]) -> Array:
        return inputs[0]

    def compute_mask(self, inputs: list[Array], mask: Any) -> Array:
        return inputs[1]


_masker = _Masker(name="pooled_mask", autocast=False)


@saveable
class DeferredMask(keras.Operation):
    """A pooled mask in a graph, where Keras before 3.16 wants every mask to have a parent.

    It gives `None`, so that the next layer takes the mask that travels with its real input.
    """

    def __init__(self, length: int | None, name: str | None = None) -> None:
        super().__init__(name=name)
        self.length = length

    def compute_output_spec(self, inputs: Any) -> Any:
        return keras.KerasTensor((inputs.shape[0], self.length), "bool")

    def call(self, inputs: Array) -> None:
        return None


class WindowPooling(SpatialPooling):
    """A layer that gives one value per window. In 1-D it takes a mask and passes one on."""

    def __init__(self, data_format: str | None, **kwargs: Any) -> None:
        super().__init__(data_format, **kwargs)
        self.supports_masking = self.rank == 1

    def _bound(self, training: Any) -> Pool:
        """The op of this call."""
        raise NotImplementedError

    def _masked(self, pool: Pool, x: Array, kept: Array) -> Any:
        if self._selects:
            return masked_max(pool, x, kept, self.return_indices)
        return masked_mean(pool, x, kept)

    def call(self, inputs: Array, training: Any = None, mask: Array | None = None) -> Any:
        pool = self._bound(training)
        with step(training):
            if not applies(self, mask):
                return pool(inputs)
            outputs = self._masked(pool, inputs, steps(self, inputs, mask))
            if training:
                # Regions may be drawn for this call alone, so `compute_mask` would come too late.
                # Keras keeps the mask that an output already has.
                _masker([keras.tree.flatten(outputs)[0], self._pooled_mask(pool, inputs, mask)])
        return outputs

    def _pooled_mask(self, pool: Pool, inputs: Array, mask: Array) -> Array:
        found = pool(keras.ops.cast(steps(self, inputs, mask), "float32"))
        return keras.ops.squeeze(keras.tree.flatten(found)[0] > 0, _channel_axis(self))

    def compute_mask(self, inputs: Any, mask: Any = None) -> Any:
        if not applies(self, mask):
            return None
        if isinstance(inputs, keras.KerasTensor):  # real masks travel with the real tensors
            (length,) = self._lengths(tuple(inputs.shape)[self._spatial])
            pooled = DeferredMask(length)(inputs)
        else:
            pooled = self._pooled_mask(self._bound(training=False), inputs, mask)
        return (pooled, None) if self.return_indices else pooled
