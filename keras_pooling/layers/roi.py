"""ROI align layers."""

import math
import types
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from keras_pooling import ops
from keras_pooling.layers import masking, stock
from keras_pooling.layers.base import Shape, SpatialPooling, saveable
from keras_pooling.ops import masks
from keras_pooling.ops.core import dtypes
from keras_pooling.ops.core.arguments import Sizes, refusal
from keras_pooling.ops.core.arrays import Array
from keras_pooling.ops.geometry import roi


def _constant(value: Any, dtype: str) -> Any:
    return np.asarray(value, dtype) if np.ndim(value) else np.array(value, dtype).item()


def _cast(x: Any, dtype: str) -> Any:
    return x.astype(dtype) if isinstance(x, np.ndarray) else keras.ops.cast(x, dtype)


_KERAS: Any = types.SimpleNamespace(
    module=keras.ops,
    dtype=lambda x: x.dtype,
    asarray=_constant,
    arange=np.arange,
    small_index_dtype=lambda: "int32",
    cast=_cast,
    **{
        name: getattr(keras.ops, name)
        for name in ("concatenate", "expand_dims", "maximum", "min", "minimum", "where")
    },
)
"""As much of an array namespace as `roi.extents` and `roi.matrix` use, for a twin."""


class ROIAlign(SpatialPooling):
    _keywords = roi.Bins._fields
    autocast: bool

    def __init__(
        self,
        output_size: Sizes,
        data_format: str | None = None,
        *,
        spatial_scale: float | Sequence[float] = 1.0,
        sampling_ratio: int | None = 2,
        aligned: bool = True,
        **kwargs: Any,
    ) -> None:
        """Pools each box to a fixed size, as `ops.roi_align` does. Call it on `[inputs, boxes]`.

        `boxes` is `(batch, count, 2 * rank)`: the starts along the spatial axes, and then the ends.
        In 2-D that is `y1, x1, y2, x2`. Pad them with NaN, which gives zeros. A masked box gives
        zeros too, and the mask is passed on. Mixed precision leaves the boxes as they are, so give
        any layer before this one that they pass through, such as `Masking`, `dtype="float32"`.

        Args:
            output_size: The number of bins, along all axes or along each.
            data_format: `"channels_last"`, `"channels_first"`, or `None` for Keras's setting.
            spatial_scale: Turns the boxes' units into cells, such as `1 / 16` for a stride of 16.
                It is one number, or one for each axis.
            sampling_ratio: The points in a bin along each axis. `None`, 0 and -1 follow its size.
            aligned: With `False`, boxes lie half a cell further on, and are at least a cell wide.
            **kwargs: The keywords of `keras.layers.Layer`, such as `name` and `dtype`.

        Example:
            >>> import keras
            >>> from keras_pooling.layers import ROIAlign2D
            >>> features, boxes = keras.Input((50, 68, 256)), keras.Input((None, 4))
            >>> ROIAlign2D(7, spatial_scale=1 / 16)([features, boxes]).shape
            (None, None, 7, 7, 256)
        """
        super().__init__(data_format, **kwargs)
        bins = roi.bins(self.rank, output_size, spatial_scale, sampling_ratio, aligned)
        self.output_size, self.spatial_scale, self.sampling_ratio, self.aligned = bins
        # Keras would round the boxes to 16 bits too, so `call` casts the first input itself.
        self._casts_inputs, self.autocast = self.autocast, False
        self.input_spec = None
        self.supports_masking = True

    def _dtype(self, inputs: Array) -> str:
        dtype, given = super()._dtype(inputs), keras.backend.standardize_dtype(inputs.dtype)
        return self.compute_dtype if self._casts_inputs and given in dtypes.FLOATS else dtype

    def compute_output_shape(self, input_shape: Sequence[Any]) -> Shape:
        ranks = [len(shape) if hasattr(shape, "__len__") else None for shape in input_shape]
        if ranks != [self.rank + 2, 3] or input_shape[1][2] not in (None, 2 * self.rank):
            rule = f"must be that of [inputs, boxes], with {self.rank + 2} axes and with "
            raise refusal("input_shape", f"{rule}(batch, count, {2 * self.rank})", input_shape)
        batch, *rest = self._resized(self._checked(input_shape[0]), self.output_size)
        return batch, input_shape[1][1], *rest

    def _shape(self, inputs: Any) -> Shape:
        listed = isinstance(inputs, list | tuple)
        if listed and not all(hasattr(x, "shape") for x in inputs):
            rule = "must be two tensors. Pad each sample's boxes to one count with NaN"
            raise refusal("inputs", rule, inputs, TypeError)
        return self.compute_output_shape([x.shape for x in inputs] if listed else inputs.shape)

    def compute_output_spec(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        return keras.KerasTensor(self._shape(inputs), self._dtype(inputs[0]))

    def compute_mask(self, inputs: Any, mask: Any = None) -> Any:
        return masking.of_cells(mask[1]) if mask is not None else None

    def call(self, inputs: Sequence[Array], mask: Any = None) -> Array:
        self._shape(inputs)
        x, boxes = keras.ops.cast(inputs[0], self._dtype(inputs[0])), inputs[1]
        of_cells, of_boxes = map(masking.of_cells, mask or (None, None))
        if of_cells is not None:
            x = masks.filled(x, masking.cells(self, x, of_cells))
        if of_boxes is not None:
            boxes = keras.ops.cast(boxes, dtypes.widened(self._dtype(x)))
            boxes = masks.filled(boxes, of_boxes[..., None], math.nan)
        return ops.roi_align(x, boxes, **self._arguments())

    def _needed_sizes(self, shape: Shape) -> Shape:
        return shape[self._spatial]

    def _stock_ops(self, call: stock.Call) -> Any:
        """One product with a matrix for each axis. It takes more memory than the layer does."""
        x, boxes = call.inputs
        cells, sizes = "xyz"[: self.rank], x.shape[self._spatial]
        bins = roi.Bins(self.output_size, self.spatial_scale, self.sampling_ratio, self.aligned)
        extents = roi.extents(_KERAS, bins, [keras.ops.cast(boxes, x.dtype)], sizes)
        held = f"b{cells}c" if self.data_format == "channels_last" else f"bc{cells}"
        for cell, place, extent, n, m in zip(cells, "uvw", extents, sizes, self.output_size):
            matrix = roi.matrix(_KERAS, extent, n, m, self.sampling_ratio)
            made = "bk" + held.lstrip("bk").replace(cell, place)
            x, held = keras.ops.einsum(f"bk{place}{cell},{held}->{made}", matrix, x), made
        return x


@saveable
class ROIAlign1D(ROIAlign):
    """ROI align in 1-D."""

    rank = 1


@saveable
class ROIAlign2D(ROIAlign):
    """ROI align in 2-D."""

    rank = 2


@saveable
class ROIAlign3D(ROIAlign):
    """ROI align in 3-D."""

    rank = 3
