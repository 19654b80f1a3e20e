"""ROI align layers."""

from collections.abc import Sequence
from typing import Any

import keras

from keras_pooling import ops
from keras_pooling.layers import masking
from keras_pooling.layers.base import Shape, SpatialPooling, saveable
from keras_pooling.ops.core import dtypes
from keras_pooling.ops.core.arguments import Sizes, argument_error
from keras_pooling.ops.core.arrays import Array
from keras_pooling.ops.geometry import roi
from keras_pooling.ops.inputs import entry, masks


class BoxPooling(SpatialPooling):
    """A layer that is called on a list of one or more feature maps followed by the boxes."""

    autocast: bool
    output_size: tuple[int, ...]
    _maps = 1
    _input_names = "[inputs, boxes]"

    def __init__(self, data_format: str | None, **kwargs: Any) -> None:
        super().__init__(data_format, **kwargs)
        # Keras's autocast would round the boxes to 16 bits along with the feature maps. So autocast
        # is turned off, and `call` casts only the feature maps.
        self._casts_inputs, self.autocast = self.autocast, False
        self.input_spec = None
        self.supports_masking = True

    def _dtype(self, inputs: Array) -> str:
        dtype, given = super()._dtype(inputs), keras.backend.standardize_dtype(inputs.dtype)
        return self.compute_dtype if self._casts_inputs and given in dtypes.FLOATS else dtype

    def compute_output_shape(self, input_shape: Sequence[Any]) -> Shape:
        ranks = [len(shape) if hasattr(shape, "__len__") else None for shape in input_shape]
        wanted = [*[self.rank + 2] * self._maps, 3]
        if ranks != wanted or input_shape[-1][2] not in (None, 2 * self.rank):
            rule = f"must be that of {self._input_names}, with {self.rank + 2} axes and with "
            raise argument_error(
                "input_shape", f"{rule}(batch, count, {2 * self.rank})", input_shape
            )
        shapes = [self._resized(self._checked(each), self.output_size) for each in input_shape[:-1]]
        if any(entry.sizes_differ(shapes[0], shape) for shape in shapes):
            raise argument_error(
                "input_shape", "must give the levels one batch and channels", input_shape
            )
        return shapes[0][0], input_shape[-1][1], *shapes[0][1:]

    def _shape(self, inputs: Any) -> Shape:
        listed = isinstance(inputs, list | tuple)
        if listed and not all(hasattr(x, "shape") for x in inputs):
            rule = f"must be the tensors {self._input_names}. "
            rule += "Pad each sample's boxes to one count with NaN"
            raise argument_error("inputs", rule, inputs, TypeError)
        return self.compute_output_shape([x.shape for x in inputs] if listed else inputs.shape)

    def compute_output_spec(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        return keras.KerasTensor(self._shape(inputs), self._dtype(inputs[0]))

    def compute_mask(self, inputs: Any, mask: Any = None) -> Any:
        return masking.spatial_mask(mask[-1]) if mask is not None else None

    def _pool(self, maps: list[Array], boxes: Array) -> Array:
        raise NotImplementedError

    def call(self, inputs: Sequence[Array], mask: Any = None) -> Array:
        self._shape(inputs)
        *map_masks, box_mask = map(masking.spatial_mask, mask or [None] * len(inputs))
        maps, boxes = [], inputs[-1]
        for x, kept in zip(inputs, map_masks):
            x = keras.ops.cast(x, self._dtype(x))
            maps.append(x if kept is None else masks.filled(x, masking.cells(self, x, kept)))
        y = self._pool(maps, boxes)
        if box_mask is None:
            return y
        return masks.filled(y, keras.ops.expand_dims(box_mask, tuple(range(2, self.rank + 3))))


class ROIAlign(BoxPooling):
    _keywords = roi.Bins._fields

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
        In 2-D that is `y1, x1, y2, x2`. Pad each sample's boxes to the same count with NaN. A NaN
        box gives zeros. A masked box gives zeros too, and the mask is passed on.

        Under mixed precision this layer does not cast the boxes, but an earlier layer would. So set
        `dtype="float32"` on any layer that the boxes pass through, such as `Masking`.

        Args:
            output_size: The number of bins, along all axes or along each.
            data_format: `"channels_last"`, `"channels_first"`, or `None` for Keras's setting.
            spatial_scale: Turns the boxes' units into cells, such as `1 / 16` for a stride of 16.
                It is one number, or one for each axis.
            sampling_ratio: The number of points sampled in a bin along each axis. `None`, 0 and -1
                mean the bin's width in cells, rounded up.
            aligned: With `True`, cell `i` spans `i` to `i + 1`. With `False` its centre is at `i`,
                which shifts the boxes by half a cell, and a box is at least one cell wide.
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

    def _pool(self, maps: list[Array], boxes: Array) -> Array:
        return ops.roi_align(maps[0], boxes, **self._arguments())


class MultiScaleROIAlign(BoxPooling):
    _keywords = ("output_size", *roi.Pyramid._fields, "sampling_ratio", "aligned")

    def __init__(
        self,
        output_size: Sizes,
        data_format: str | None = None,
        *,
        strides: Sequence[float],
        canonical_size: float = 224,
        canonical_stride: float = 16,
        sampling_ratio: int | None = 2,
        aligned: bool = True,
        **kwargs: Any,
    ) -> None:
        """Pools each box from the pyramid level for its size. Call it on `[*levels, boxes]`.

        `ops.multiscale_roi_align` explains how the level is chosen. Boxes, masks and mixed
        precision work as in `ROIAlign2D`. The boxes are measured in cells of a level with stride 1.

        Args:
            output_size: The number of bins, along all axes or along each.
            data_format: `"channels_last"`, `"channels_first"`, or `None` for Keras's setting.
            strides: The stride of each level, in increasing order.
            canonical_size: A box of this size is pooled from the level with `canonical_stride`.
            canonical_stride: The stride of that level.
            sampling_ratio: The number of points sampled in a bin along each axis. `None`, 0 and -1
                mean the bin's width in cells, rounded up.
            aligned: With `True`, cell `i` spans `i` to `i + 1`. With `False` its centre is at `i`,
                which shifts the boxes by half a cell, and a box is at least one cell wide.
            **kwargs: The keywords of `keras.layers.Layer`, such as `name` and `dtype`.

        Example:
            >>> import keras
            >>> from keras_pooling.layers import MultiScaleROIAlign2D
            >>> levels = [keras.Input((n, n, 256)) for n in (128, 64, 32, 16)]
            >>> boxes = keras.Input((None, 4))
            >>> MultiScaleROIAlign2D(7, strides=(4, 8, 16, 32))([*levels, boxes]).shape
            (None, None, 7, 7, 256)
        """
        super().__init__(data_format, **kwargs)
        bins = roi.bins(self.rank, output_size, 1, sampling_ratio, aligned)
        self.output_size, _, self.sampling_ratio, self.aligned = bins
        pyramid = roi.pyramid(strides, canonical_size, canonical_stride)
        self.strides, self.canonical_size, self.canonical_stride = pyramid
        self._maps, self._input_names = len(self.strides), f"[{len(self.strides)} levels, boxes]"

    def _pool(self, maps: list[Array], boxes: Array) -> Array:
        return ops.multiscale_roi_align(maps, boxes, **self._arguments())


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


@saveable
class MultiScaleROIAlign1D(MultiScaleROIAlign):
    """ROI align on a feature pyramid, in 1-D."""

    rank = 1


@saveable
class MultiScaleROIAlign2D(MultiScaleROIAlign):
    """ROI align on a feature pyramid, in 2-D."""

    rank = 2


@saveable
class MultiScaleROIAlign3D(MultiScaleROIAlign):
    """ROI align on a feature pyramid, in 3-D."""

    rank = 3
