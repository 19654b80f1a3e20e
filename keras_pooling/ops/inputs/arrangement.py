"""Implements the `axes` keyword: rearranges an array so that those are its spatial axes."""

import math
from typing import Any, NamedTuple

from keras_pooling.ops.core import arguments
from keras_pooling.ops.core.arrays import Array, Arrays, Size


def read_axes(axes: Any, ndim: int) -> tuple[int, ...]:
    """Validates `axes`, and returns them as non-negative numbers."""
    entries = arguments.items(axes)
    given = [
        arguments.as_int(a, -ndim, ndim - 1) for a in ((axes,) if entries is None else entries)
    ]
    read = [axis % ndim for axis in given if axis is not None]
    if not 1 <= len(given) == len(read) <= 3 or read != sorted(set(read)):
        rule = f"must be 1 to 3 of the input's {ndim} axes, in rising order"
        raise arguments.argument_error("axes", rule, axes)
    return tuple(read)


class Arrangement(NamedTuple):
    """The axes in front of the pooled ones become the batch, and all the others the channels.

    If the pooled axes are adjacent, that is a reshape, which copies nothing.
    """

    shape: tuple[Size, ...]
    pooled: tuple[int, ...]

    @property
    def leading(self) -> tuple[Size, ...]:
        return self.shape[: self.pooled[0]]

    @property
    def _channel_axes(self) -> list[int]:
        return [axis for axis in range(self.pooled[0], len(self.shape)) if axis not in self.pooled]

    @property
    def _order(self) -> list[int]:
        return [*range(self.pooled[0]), *self.pooled, *self._channel_axes]

    def batched(self, xp: Arrays, x: Array) -> Array:
        if self._order != sorted(self._order):
            x = xp.transpose(x, self._order)
        sizes = [self.shape[axis] for axis in self.pooled]
        channels = math.prod(self.shape[axis] for axis in self._channel_axes)
        return xp.reshape(x, (math.prod(self.leading), *sizes, channels))

    def unbatched(self, xp: Arrays, y: Array) -> Array:
        """The inverse of `batched`, for a result whose pooled axes may have other sizes."""
        order, channels = self._order, [self.shape[axis] for axis in self._channel_axes]
        y = xp.reshape(y, (*self.leading, *xp.shape(y)[1:-1], *channels))
        return y if order == sorted(order) else xp.transpose(y, [*map(order.index, sorted(order))])
