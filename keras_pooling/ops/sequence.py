"""Pooling of a sequence's steps to one vector, as sentence and speaker models do."""

import functools
from collections.abc import Sequence
from operator import floordiv, mod
from typing import Any

from keras_pooling.ops import global_pooling
from keras_pooling.ops.core import arguments, dtypes
from keras_pooling.ops.core.arguments import argument_error
from keras_pooling.ops.core.arrays import Array, Arrays, ArrayT
from keras_pooling.ops.engines.portable import exported
from keras_pooling.ops.geometry.tables import along
from keras_pooling.ops.inputs import entry, masks

SELECTING = ("max", "min", "first", "last")
WEIGHTED = ("mean", "sum", "std")
MODES = (*WEIGHTED, *SELECTING, "sum_over_sqrt_length", "position_weighted_mean")
_VARIANCE_TOLERANCE = 2**-34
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
            They get gradients, and are not checked. If they sum to 0, the mean and the standard
            deviation are 0.

    Returns:
        `(batch, modes * channels)`. Integers give the type that `average_pool` gives them, unless
        every mode is one of `"max"`, `"min"`, `"first"` and `"last"`.

    Example:
        >>> from keras_pooling import ops
        >>> tokens = [[[1.0], [3.0], [9.0]]]
        >>> ops.sequence_pool(tokens, ("mean", "std", "last"), mask=[[1, 1, 0]]).tolist()
        [[2.0, 1.0, 3.0]]
    """
    source, modes = entry.spatial(inputs, data_format, "SequencePooling", rank=1), read_modes(mode)
    if weights is not None and not set(modes) <= set(WEIGHTED):
        raise argument_error("mode", f"must be among {WEIGHTED} if there are `weights`", mode)
    xp, dtype = source.xp, source.xp.dtype(source.x)
    dtype = dtype if set(modes) <= set(SELECTING) else source.mean_dtype
    kept, weights = masks.read(source, mask), _read_weights(source, weights)
    steps = _Steps(source, kept, weights)

    def pooled(name: str, x: Array) -> Array:
        own = steps if x is source.x else _Steps(source._replace(x=x), kept, weights)
        return xp.cast(getattr(own, name), dtype)

    return exported.concatenated(xp, [functools.partial(pooled, name) for name in modes], source.x)


def _read_weights(source: entry.Input, weights: Any) -> Array | None:
    """Checks the weights, and gives them a channel axis of length 1."""
    if weights is None:
        return None
    weights = source.array_argument("weights", weights, dtypes.widened(source.mean_dtype))
    shape = source.xp.shape(weights)
    if len(shape) != 2 or entry.sizes_differ(shape, (source.shape[0], *source.sizes)):
        raise ValueError(
            f"`weights` must be (batch, steps) of an input of shape {tuple(source.x.shape)}. "
            f"Received: weights.shape={tuple(weights.shape)}"
        )
    return source.xp.expand_dims(weights, 3 - source.first)


def _difference(xp: Arrays, a: Array, b: Array, dtype: str) -> Array:
    """Returns `a - b` as the float `dtype`, for integers that `dtype` cannot hold exactly.

    The subtraction is done in integers, on `a // 2` and `b // 2` so that it cannot overflow. The
    remainders are subtracted separately.
    """
    a, b = xp.ordered(a), xp.ordered(b)
    signed = xp.dtype(a).removeprefix("u")
    halves, rests = (
        xp.cast(part(a, 2), signed) - xp.cast(part(b, 2), signed) for part in (floordiv, mod)
    )
    return 2 * xp.cast(halves, dtype) + xp.cast(rests, dtype)


class _Steps:
    """The kept steps of a batch. Each mode is an attribute, so several modes share their sums."""

    def __init__(self, source: entry.Input, kept: Array | None, weights: Array | None) -> None:
        self.source, self.xp, self.dim, self.kept = source, source.xp, source.first, kept
        self.dtype, self.index = dtypes.widened(source.mean_dtype), self.xp.small_index_dtype()
        self.given_weights = None if weights is None else self._zero_filled(weights)

    def _zero_filled(self, x: Array) -> Array:
        return x if self.kept is None else self.xp.where(self.kept, x, 0)

    def _total(self, x: Array) -> Array:
        return self.xp.sum(x, self.dim)

    def _divide_or_zero(self, x: Array, divisor: Array) -> Array:
        """`x / divisor`, or 0 where the divisor is 0."""
        xp, empty = self.xp, self.xp.equal(divisor, 0)
        return x * xp.where(empty, 0.0, 1 / xp.where(empty, 1.0, divisor))

    @functools.cached_property
    def _values(self) -> Array:
        return self._zero_filled(self.xp.cast(self.source.x, self.dtype))

    @functools.cached_property
    def _weights(self) -> Array | None:
        """The steps' weights, or None if all are 1.

        They are scaled so that the largest is 1, which keeps products with them from overflowing.
        """
        if self.given_weights is not None:
            return self.given_weights / self._unit(self.given_weights)
        return None if self.kept is None else self.xp.cast(self.kept, self.dtype)

    def _unit(self, x: Array) -> Array:
        """The largest magnitude among the steps, or 1 if it is 0 or not finite. No gradient."""
        xp = self.xp
        largest = xp.expand_dims(xp.max(abs(xp.stop_gradient(x)), self.dim), self.dim)
        return xp.where(xp.both(largest > 0, exported.is_finite(xp, largest)), largest, 1.0)

    def _weighted_mean(self, x: Array) -> Array:
        """The weighted mean over the steps. `x` must already be 0 in the masked steps."""
        return self._mean_of(self._total(x if self.given_weights is None else x * self._weights))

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
        return (self.xp.divide if self._weights is None else self._divide_or_zero)(
            total, self._length
        )

    @functools.cached_property
    def sum(self) -> Array:
        weights = self.given_weights
        return self._total(self._values if weights is None else self._values * weights)

    @functools.cached_property
    def mean(self) -> Array:
        if self.given_weights is None:
            return self._mean_of(self.sum)
        return self._weighted_mean(self._values)

    @property
    def std(self) -> Array:
        """The standard deviation.

        The shifted steps are divided by their largest magnitude, so that no square overflows or
        underflows.
        """
        xp, shifted = self.xp, self._zero_filled(self._shifted())
        weights = self.given_weights
        unit = self._unit(shifted if weights is None else xp.where(weights > 0, shifted, 0))
        shifted = shifted / unit
        mean = self._weighted_mean(shifted)
        deviations = shifted - xp.expand_dims(mean, self.dim)
        weighted = deviations if self._weights is None else deviations * self._weights
        variance = self._mean_of(self._total(weighted * deviations))
        # At a variance of 0, the gradient of `sqrt` would be infinite.
        flat = variance <= _VARIANCE_TOLERANCE * mean * mean
        std = xp.where(flat, 0.0, xp.module.sqrt(xp.where(flat, 1.0, variance)))
        return std * unit[(slice(None),) * self.dim + (0,)]

    def _shifted(self) -> Array:
        """Subtracts a value near the mean from the steps, so a large mean costs no precision."""
        xp, x = self.xp, self.source.x
        if xp.dtype(x) in dtypes.INTEGERS and dtypes.itemsize(xp.dtype(x)) >= 4:
            return _difference(xp, x, xp.expand_dims(self.first, self.dim), self.dtype)
        # An export subtracts the mean and not the first step, because LiteRT's quantiser would clip
        # the input to the range of that step.
        takes_first = self.given_weights is None and not xp.context.runtime
        origin = xp.cast(self.first, self.dtype) if takes_first else self.mean
        return xp.cast(x, self.dtype) - xp.expand_dims(xp.stop_gradient(origin), self.dim)

    @property
    def sum_over_sqrt_length(self) -> Array:
        return self.xp.divide(self.sum, self.xp.module.sqrt(self.xp.maximum(self._length, 1.0)))

    @property
    def position_weighted_mean(self) -> Array:
        xp, ranks = self.xp, self._positions
        if self.kept is not None:
            rows = xp.cumsum(
                xp.cast(self.kept[:, :, 0] if self.dim == 1 else self.kept[:, 0], self.index)
            )
            ranks = xp.expand_dims(rows, 3 - self.dim)
        total = self._total(self._values * xp.cast(ranks, self.dtype))
        return self._mean_of(total) * (2 / (self._length + 1))

    @property
    def max(self) -> Array:
        return global_pooling.extremum(masks.Masked(self.source, self.kept))

    @property
    def min(self) -> Array:
        return global_pooling.extremum(masks.Masked(self.source, self.kept), smallest=True)

    @property
    def first(self) -> Array:
        if self.kept is None:
            return self._step(0)
        left = self.xp.max(masks.cells_left(self.source, self.kept), self.dim)
        steps = self.xp.asarray(self.source.sizes[0], self.index)
        return self._step_per_sample(steps - self.xp.maximum(left, 1), left > 0)

    @property
    def last(self) -> Array:
        if self.kept is None:
            return self._step(-1)
        position = self.xp.max(self.xp.cast(self.kept, self.index) * self._positions, self.dim)
        return self._step_per_sample(self.xp.maximum(position, 1) - 1, position > 0)

    def _step(self, index: int) -> Array:
        # Padding by nothing makes a copy. Slicing alone would return a view of the input.
        y = self.source.x[(slice(None),) * self.dim + (index,)]
        return self.xp.pad(y, 1, 0, 0, 0)

    def _step_per_sample(self, indices: Array, exists: Array) -> Array:
        """One step of each sample. Both arguments are `(batch, 1)`."""
        y = self.xp.take(self.source.x, indices, self.dim)
        return masks.filled(y[(slice(None),) * self.dim + (0,)], exists)
