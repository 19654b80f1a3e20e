"""Keras masks: a masked cell counts for nothing."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import keras

from keras_pooling.layers import stock
from keras_pooling.layers.base import SpatialPooling, saveable, step
from keras_pooling.ops import adaptive, masks
from keras_pooling.ops.core import arguments, dtypes
from keras_pooling.ops.core.arrays import Array
from keras_pooling.ops.geometry.adaptive import MOST_FOLLOWING

Pool: TypeAlias = Callable[..., Any]
"""An op with its windows bound."""


def covers_cells(mask: Array | None) -> bool:
    """Whether a mask is one of cells. `TimeDistributed` passes one of whole samples."""
    return mask is not None and len(mask.shape) > 1


def applies(layer: SpatialPooling, mask: Array | None) -> bool:
    """Whether the mask is one of a 1-D layer's steps."""
    return layer.rank == 1 and covers_cells(mask)


def cells(layer: SpatialPooling, inputs: Array, mask: Array) -> Array:
    """Gives the mask all of the input's axes, as bools. A mask of frames covers each frame."""
    wanted = (inputs.shape[0], *tuple(inputs.shape)[layer._spatial])
    missing = len(wanted) - len(mask.shape)
    if missing < 0 or any(
        a != b for a, b in zip(mask.shape, wanted) if isinstance(a, int) and isinstance(b, int)
    ):
        raise ValueError(
            f"`mask` must have the input's batch and spatial axes, here {wanted}. "
            f"Received: mask.shape={tuple(mask.shape)}"
        )
    kept = keras.ops.cast(mask, "bool")[(..., *[None] * missing)]
    return kept[..., None] if layer.data_format == "channels_last" else kept[:, None]


def _channel_axis(layer: SpatialPooling) -> int:
    return 2 if layer.data_format == "channels_last" else 1


def masked_max(layer: SpatialPooling, pool: Pool, x: Array, kept: Array) -> Any:
    dim, lowest = layer._spatial.start, dtypes.lowest(keras.backend.standardize_dtype(x.dtype))
    left, *_ = keras.tree.flatten(pool(masks.steps_left(kept, dim)))
    maxima = keras.tree.flatten(pool(masks.filled(x, kept, lowest)))
    return masks.finish_maxima(x, left, dim, *maxima)


def masked_mean(pool: Pool, x: Array, kept: Array, counts_padding: bool = False) -> Any:
    dtype = dtypes.averaged(keras.backend.standardize_dtype(x.dtype))
    weights = keras.ops.cast(kept, dtypes.widened(dtype))
    share = pool(weights)
    reached = share > 0
    if counts_padding:
        share = share + (1 - pool(keras.ops.ones_like(weights)))
    x = masks.filled(keras.ops.cast(x, dtypes.widened(dtype)), kept)
    return keras.ops.cast(pool(x) / masks.filled(share, reached, 1), dtype)


def follows(layer: SpatialPooling, follow_mask: Any, output_sizes: Sequence[int | None]) -> bool:
    """Reads `follow_mask`, for a layer that pools to these sizes."""
    if not arguments.flag("follow_mask", follow_mask):
        return False
    if layer.rank > 1:
        raise arguments.refusal("follow_mask", "is for 1-D layers alone", follow_mask)
    if not all(length and length <= MOST_FOLLOWING for length in output_sizes):
        rule = f"needs a fixed number of windows up to {MOST_FOLLOWING}, not {tuple(output_sizes)}"
        raise arguments.refusal("follow_mask", rule, follow_mask)
    return True


class OverStretches:
    """Adaptive pooling of each sample's steps from its first kept one to its last."""

    def __init__(self, layer: SpatialPooling, kept: Array, length: int, **options: bool) -> None:
        self.layer, self.options = layer, options
        self.windows = adaptive.stretch_windows(
            keras.ops.squeeze(kept, _channel_axis(layer)), length
        )

    def __call__(self, x: Array) -> Any:
        selects, data_format = self.layer._selects, self.layer.data_format
        return adaptive.stretch_pool(x, self.windows, selects, data_format, **self.options)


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


class WindowPooling(SpatialPooling):
    """A layer that gives one value per window. In 1-D it takes a mask and passes one on.

    A subclass sets `_keywords`, and `_selects` if it takes maxima. It defines `_output_sizes`,
    `_bound` and `_known_windows`, and an `__init__` that passes `data_format=None` on. Each of its
    ranks is a `@saveable` subclass that sets `rank`. `_replaces` is only for layers that Keras has.
    """

    def __init__(self, data_format: str | None, **kwargs: Any) -> None:
        super().__init__(data_format, **kwargs)
        self.supports_masking = self.rank == 1

    def _bound(self, training: Any) -> Pool:
        """Returns the op of this call, as a rule `bound(op, **self._arguments())`."""
        raise NotImplementedError

    def _for_mask(self, pool: Pool, kept: Array) -> Pool:
        """Returns the op that serves this mask, for a layer whose windows depend on it."""
        return pool

    def _masked(self, pool: Pool, x: Array, kept: Array) -> Any:
        if self._selects:
            return masked_max(self, pool, x, kept)
        return masked_mean(pool, x, kept)

    def call(self, inputs: Array, training: Any = None, mask: Array | None = None) -> Any:
        pool = self._bound(training)
        with step(training):
            if not applies(self, mask):
                return pool(inputs)
            kept = cells(self, inputs, mask)
            pool = self._for_mask(pool, kept)
            outputs = self._masked(pool, inputs, kept)
            if training:
                # Regions may be drawn for this call alone, so `compute_mask` would come too late.
                # Keras keeps the mask that an output already has.
                with_mask(keras.tree.flatten(outputs)[0], self._pooled_mask(pool, kept))
        return outputs

    def _stock_ops(self, call: stock.Call) -> Any:
        if self.return_indices:
            return stock.with_indices(call.inputs[0], self._known_windows(call))
        return super()._stock_ops(call)

    def _keras_layer(self, call: stock.Call, dtype: Any) -> keras.Layer | None:
        if not call.inputs or None in call.inputs[0].shape[self._spatial]:
            return None
        return self._known_windows(call).as_one_layer(self._kind, dtype)

    def _pooled_mask(self, pool: Pool, kept: Array) -> Array:
        found = pool(keras.ops.cast(kept, "float32"))
        return keras.ops.squeeze(keras.tree.flatten(found)[0] > 0, _channel_axis(self))

    def compute_mask(self, inputs: Any, mask: Any = None) -> Any:
        if not applies(self, mask):
            return None
        if isinstance(inputs, keras.KerasTensor):  # real masks travel with the real tensors
            (length,) = self._output_sizes(tuple(inputs.shape)[self._spatial])
            pooled = DeferredMask(length)(inputs)
        else:
            kept = cells(self, inputs, mask)
            pooled = self._pooled_mask(self._for_mask(self._bound(training=False), kept), kept)
        return (pooled, None) if self.return_indices else pooled
