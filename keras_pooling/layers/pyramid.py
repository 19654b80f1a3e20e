"""Spatial pyramid pooling."""

import math
from collections.abc import Sequence
from typing import Any

import keras

from keras_pooling import ops
from keras_pooling.layers import masking, stock
from keras_pooling.layers.base import Shape, SpatialPooling, bound, is_ragged, saveable, step
from keras_pooling.ops import adaptive
from keras_pooling.ops.core import arguments
from keras_pooling.ops.core.arguments import Sizes, refusal
from keras_pooling.ops.core.arrays import Array


class SpatialPyramidPooling(SpatialPooling):
    _keywords = ("levels", "mode", "propagate_nans", "follow_mask")

    def __init__(
        self,
        levels: Sequence[Sizes] = (1, 2, 4),
        mode: str = "max",
        data_format: str | None = None,
        *,
        propagate_nans: bool = True,
        follow_mask: bool = False,
        **kwargs: Any,
    ) -> None:
        """Pools adaptively to several sizes, and joins them into one vector of a fixed length.

        The output is `(batch, cells * channels)`: level by level, cells row-major, channels last.

        Args:
            levels: For each level, its number of cells along all axes or along each.
            mode: `"max"` or `"average"`.
            data_format: `"channels_last"`, `"channels_first"`, or `None` for Keras's setting.
            propagate_nans: With `False`, maxima skip NaN.
            follow_mask: In 1-D, lays the windows over each sample's own stretch, from its first
                kept step to its last, so that the amount of padding changes nothing.
            **kwargs: The keywords of `keras.layers.Layer`, such as `name` and `dtype`.

        Example:
            >>> import keras
            >>> from keras_pooling.layers import SpatialPyramidPooling2D
            >>> SpatialPyramidPooling2D((1, 2, 4))(keras.Input((None, None, 10))).shape
            (None, 210)
        """
        super().__init__(data_format, **kwargs)
        entries = arguments.items(levels)
        if not entries:
            raise refusal("levels", "must be a sequence with at least one size", levels)
        self.levels = tuple(arguments.sizes("levels", level, self.rank) for level in entries)
        mode = arguments.option("mode", mode, ("max", "average", "avg", "mean"))
        self.mode = "max" if mode == "max" else "average"
        self.propagate_nans = arguments.flag("propagate_nans", propagate_nans)
        self.follow_mask = masking.follows(self, follow_mask, [level[0] for level in self.levels])
        self.supports_masking = self.rank == 1

    @property
    def _selects(self) -> bool:  # type: ignore[override]
        return self.mode == "max"

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "SpatialPyramidPooling":
        # Loading an `.h5` file turns a string that names one of Keras's functions into it.
        mode = config.get("mode", "max")
        return super().from_config({**config, "mode": getattr(mode, "__name__", mode)})

    def compute_output_shape(self, input_shape: Sequence[int | None]) -> Shape:
        channels = self._checked(input_shape)[-1 if self.data_format == "channels_last" else 1]
        return input_shape[0], channels and channels * sum(map(math.prod, self.levels))

    def compute_mask(self, inputs: Array, mask: Array | None = None) -> None:
        return None

    def _pool(self, output_size: Sequence[int | None]) -> masking.Pool:
        windows = {"output_size": output_size, "data_format": self.data_format}
        if self._selects:
            return bound(ops.adaptive_max_pool, **windows, propagate_nans=self.propagate_nans)
        return bound(ops.adaptive_average_pool, **windows)

    def _narrowed(self, x: Array) -> Array:
        """Pools the rows to the finest level first, if every level can be pooled from that.

        The input is then read only once. Pooling more than the rows first would change who wins a
        tie.
        """
        finest, width = max(level[-1] for level in self.levels), x.shape[self._spatial.stop - 1]
        nested = len(self.levels) > 1 and all(finest % level[-1] == 0 for level in self.levels)
        if not (nested and self._selects and isinstance(width, int) and width >= 2 * finest):
            return x
        return self._pool((*[None] * (self.rank - 1), finest))(x)

    def _masked_level(self, x: Array, level: tuple[int, ...], kept: Array, follows: bool) -> Array:
        pool = self._pool(level)
        if follows:
            pool = masking.OverStretches(self, kept, *level, propagate_nans=self.propagate_nans)
        if self._selects:
            return masking.masked_max(self, pool, x, kept)
        return masking.masked_mean(pool, x, kept)

    def call(self, inputs: Array, training: Any = None, mask: Array | None = None) -> Array:
        follows = self.follow_mask or is_ragged(inputs)  # a ragged row has no padding to pool over
        x, mask = self._padded(inputs, mask) if self.rank == 1 else (inputs, mask)
        with step(training), arguments.renamed(output_size="levels"):
            if masking.applies(self, mask):
                kept = masking.cells(self, x, mask)
                levels = [self._masked_level(x, level, kept, follows) for level in self.levels]
            else:
                x = self._narrowed(x)
                levels = [self._pool(level)(x) for level in self.levels]
        return adaptive.joined_levels(levels, self.data_format)

    def _needed_sizes(self, shape: Shape) -> Shape:
        return shape[1:]

    def _stock_ops(self, call: stock.Call) -> Any:
        x, first, rows = call.inputs[0], self._spatial.start, []
        for level in self.levels:
            known = stock.KnownWindows.adaptive(first, x.shape[self._spatial], level)
            y = stock.flattened(stock.pooled(x, known, self._kind), first)
            rows.append(keras.ops.reshape(y, (-1, math.prod(y.shape[1:]))))
        return keras.ops.concatenate(rows, 1) if len(rows) > 1 else rows[0]


@saveable
class SpatialPyramidPooling1D(SpatialPyramidPooling):
    """Spatial pyramid pooling in 1-D."""

    rank = 1


@saveable
class SpatialPyramidPooling2D(SpatialPyramidPooling):
    """Spatial pyramid pooling in 2-D."""

    rank = 2


@saveable
class SpatialPyramidPooling3D(SpatialPyramidPooling):
    """Spatial pyramid pooling in 3-D."""

    rank = 3
