"""Pooling of a sequence's steps to one vector, as sentence and speaker models do."""

import functools
from collections.abc import Sequence
from typing import Any

from keras_pooling.ops import entry, global_pooling, masks
from keras_pooling.ops.core import arguments, dtypes
from keras_pooling.ops.core.arguments import refusal
from keras_pooling.ops.core.arrays import Array, ArrayT
from keras_pooling.ops.geometry.tables import along

SELECTING = ("max", "min", "first", "last")
WEIGHTED = ("mean", "sum", "std")
MODES = (*WEIGHTED, *SELECTING, "sum_over_sqrt_length", "position_weighted_mean")
_ROUNDING = 2**-34
"""A variance below this share of the squared mean is rounding error."""


def read_modes(mode: Any, allowed: Sequence[str] = MODES) -> tuple[str, ...]:
    names = arguments.items(mode) or [mode]
    read = [arguments.option("mode", name, (*allowed, "average")) for name in names]
    return tuple("mean" if name == "average" else name for name in read)


@entry.op
def sequence_pool(
    inputs: ArrayT | Sequence[Any],
    mode: str | Sequence[str] = "mean",
    data_format: str | None = "channels_last",
    *,
    mask: Any = None,
    weights: Any = None,
) -> ArrayT:
    """Reduces the steps that a mask keeps to one vector, or to zeros if it keeps none.

    Args:
        inputs: An array with a batch axis, an axis of steps and a channel axis.
        mode: One of these, or several, which are joined along the channels in their order:
            `"mean"`, `"sum"`, `"max"`, `"min"`, `"std"` (which divides by the number of steps),
            `"first"`, `"last"`, `"sum_over_sqrt_length"`, and `"position_weighted_mean"` (in which
            the `i`-th kept step weighs `i`, from 1).
        data_format: `"channels_last"`, `"channels_first"`, or `None` for Keras's setting.
        mask: `(batch, steps)` of bools, or zeros and ones. It may have gaps.
        weights: `(batch, steps)` of numbers from 0 up, for `"mean"`, `"sum"` and `"std"` alone.
            They get gradients, and are not checked. If they sum to 0, so do the mean and deviation.

    Returns:
        `(batch, modes * channels)`. Integers give float32, unless every mode selects a value.

    Example:
        >>> from keras_pooling import ops
        >>> tokens = [[[1.0], [3.0], [9.0]]]
        >>> ops.sequence_pool(tokens, ("mean", "std", "last"), mask=[[1, 1, 0]]).tolist()
        [[2.0, 1.0, 3.0]]
    """
    source, modes = entry.spatial(inputs, data_format, "SequencePooling", rank=1), read_modes(mode)
    if weights is not None and not set(modes) <= set(WEIGHTED):
        raise refusal("mode", f"must be among {WEIGHTED} if there are `weights`", mode)
    xp, dtype = source.xp, source.xp.dtype(source.x)
    dtype = dtype if set(modes) <= set(SELECTING) else dtypes.averaged(dtype)
    steps = _Steps(source, masks.read(source, mask), _read_weights(source, weights))
    parts = [xp.cast(getattr(steps, name), dtype) for name in modes]
    return xp.concatenate(parts, 1) if len(parts) > 1 else parts[0]


def _read_weights(source: entry.Input, weights: Any) -> Array | None:
    """Shapes the weights as the input with one channel."""
    if weights is None:
        return None
    weights = source.companion("weights", weights, dtypes.summed(source.xp.dtype(source.x)))
    shape = source.xp.shape(weights)
    if len(shape) != 2 or entry.sizes_differ(shape, (source.shape[0], *source.sizes)):
        raise ValueError(
            f"`weights` must be (batch, steps) of an input of shape {tuple(source.x.shape)}. "
            f"Received: weights.shape={tuple(weights.shape)}"
        )
    return weights[..., None] if source.first == 1 else weights[:, None]


class _Steps:
    """The kept steps of a batch. Each mode is an attribute, so several modes share their sums."""

    def __init__(self, source: entry.Input, kept: Array | None, weights: Array | None) -> None:
        self.source, self.xp, self.dim, self.kept = source, source.xp, source.first, kept
        self.dtype, self.index = dtypes.summed(self.xp.dtype(source.x)), self.xp.small_index_dtype()
        self.given_weights = None if weights is None else self._zero_filled(weights)

    def _zero_filled(self, x: Array) -> Array:
        return x if self.kept is None else self.xp.where(self.kept, x, 0)

    def _total(self, x: Array) -> Array:
        return self.xp.sum(x, self.dim)

    def _over(self, x: Array, divisor: Array) -> Array:
        """`x / divisor`, or 0 where the divisor is 0."""
        xp, empty = self.xp, self.xp.equal(divisor, 0)
        return x * xp.where(empty, 0.0, 1 / xp.where(empty, 1.0, divisor))

    @functools.cached_property
    def _values(self) -> Array:
        return self._zero_filled(self.xp.cast(self.source.x, self.dtype))

    @functools.cached_property
    def _weights(self) -> Array | None:
        """None if every step weighs 1."""
        if self.given_weights is None and self.kept is not None:
            return self.xp.cast(self.kept, self.dtype)
        return self.given_weights

    @functools.cached_property
    def _length(self) -> Array:
        """The sum of each sample's weights."""
        if self._weights is None:
            return self.xp.asarray(self.source.sizes[0], self.dtype)
        return self._total(self._weights)

    @functools.cached_property
    def _positions(self) -> Array:
        """1, 2, 3 and so on along the steps."""
        return along(self.xp, self.xp.arange(self.source.sizes[0]) + 1, self.dim, 3, self.index)

    def _mean_of(self, total: Array) -> Array:
        return total / self._length if self._weights is None else self._over(total, self._length)

    @functools.cached_property
    def sum(self) -> Array:
        weights = self.given_weights
        return self._total(self._values if weights is None else self._values * weights)

    @functools.cached_property
    def mean(self) -> Array:
        return self._mean_of(self.sum)

    @property
    def std(self) -> Array:
        """Steps are measured from one near their mean, so that a large mean rounds nothing off."""
        xp, weights, kept_axis = self.xp, self.given_weights, (slice(None),) * self.dim + (None,)
        origin = xp.constant(xp.cast(self.first, self.dtype) if weights is None else self.mean)
        shifted = self._zero_filled(xp.cast(self.source.x, self.dtype) - origin[kept_axis])
        mean = self._mean_of(self._total(shifted if weights is None else shifted * weights))
        deviations = shifted - mean[kept_axis]
        weighted = deviations if self._weights is None else deviations * self._weights
        variance = self._mean_of(self._total(weighted * deviations))
        flat = variance <= _ROUNDING * mean * mean  # there the root's slope would be infinite
        return xp.where(flat, 0.0, xp.module.sqrt(xp.where(flat, 1.0, variance)))

    @property
    def sum_over_sqrt_length(self) -> Array:
        return self.sum / self.xp.module.sqrt(self.xp.maximum(self._length, 1.0))

    @property
    def position_weighted_mean(self) -> Array:
        xp, ranks = self.xp, self._positions
        if self.kept is not None:
            rows = xp.cumsum(
                xp.cast(self.kept[..., 0] if self.dim == 1 else self.kept[:, 0], self.index)
            )
            ranks = rows[..., None] if self.dim == 1 else rows[:, None]
        total = self._total(self._values * xp.cast(ranks, self.dtype))
        return self._mean_of(total) * (2 / (self._length + 1))

    @property
    def max(self) -> Array:
        return global_pooling.extremum(self.source, self.kept)

    @property
    def min(self) -> Array:
        return global_pooling.extremum(self.source, self.kept, smallest=True)

    @property
    def first(self) -> Array:
        if self.kept is None:
            return self._step(0)
        left = self.xp.max(masks.steps_left(self.kept, self.dim), self.dim)
        steps = self.xp.asarray(self.source.sizes[0], self.index)
        return self._own_step(steps - self.xp.maximum(left, 1), left > 0)

    @property
    def last(self) -> Array:
        if self.kept is None:
            return self._step(-1)
        position = self.xp.max(self.xp.cast(self.kept, self.index) * self._positions, self.dim)
        return self._own_step(self.xp.maximum(position, 1) - 1, position > 0)

    def _step(self, index: int) -> Array:
        # Slicing alone would return a view of the input.
        y = self.source.x[(slice(None),) * self.dim + (index,)]
        return self.xp.pad(y, 1, 0, 0, 0)

    def _own_step(self, indices: Array, exists: Array) -> Array:
        """One step of each sample. Both arguments are `(batch, 1)`."""
        y = self.xp.take(self.source.x, indices, self.dim)
        return masks.filled(y[(slice(None),) * self.dim + (0,)], exists)
