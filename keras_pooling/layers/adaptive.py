"""Layers that pool to a given size."""

import functools
from collections.abc import Sequence
from typing import Any, ClassVar

from keras_pooling import ops
from keras_pooling.layers.base import Shape, saveable
from keras_pooling.layers.masking import Pool, WindowPooling
from keras_pooling.ops.core import arguments
from keras_pooling.ops.core.arguments import Sizes


class AdaptivePooling(WindowPooling):
    """Pools an input of any size to `output_size`, with torch's windows.

    Args:
        output_size: The spatial size of the result. It may exceed the input's.
        data_format: `"channels_last"`, `"channels_first"`, or `None` for Keras's setting.
    """

    _op: ClassVar[Any]
    _keywords: ClassVar[tuple[str, ...]] = ("output_size",)

    def __init__(self, output_size: Sizes, data_format: str | None = None, **kwargs: Any) -> None:
        super().__init__(data_format, **kwargs)
        self.output_size = arguments.sizes("output_size", output_size, self.rank)

    def _lengths(self, sizes: Shape) -> Sequence[int | None]:
        return self.output_size

    def _bound(self, training: Any) -> Pool:
        return functools.partial(self._op, **self._arguments())


class AdaptiveMaxPooling(AdaptivePooling):
    """The maxima of the windows.

    Args:
        return_indices: Returns `(maxima, indices)`, for a `MaxUnpooling` layer.
    """

    _op = staticmethod(ops.adaptive_max_pool)
    _keywords = ("output_size", "return_indices")
    _selects = True

    def __init__(
        self,
        output_size: Sizes,
        data_format: str | None = None,
        *,
        return_indices: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(output_size, data_format, **kwargs)
        self.return_indices = arguments.flag("return_indices", return_indices)


class AdaptiveAveragePooling(AdaptivePooling):
    """The means of the windows."""

    _op = staticmethod(ops.adaptive_average_pool)


@saveable
class AdaptiveMaxPooling1D(AdaptiveMaxPooling):
    """Adaptive max pooling in 1-D."""

    rank = 1


@saveable
class AdaptiveMaxPooling2D(AdaptiveMaxPooling):
    """Adaptive max pooling in 2-D."""

    rank = 2


@saveable
class AdaptiveMaxPooling3D(AdaptiveMaxPooling):
    """Adaptive max pooling in 3-D."""

    rank = 3


@saveable
class AdaptiveAveragePooling1D(AdaptiveAveragePooling):
    """Adaptive average pooling in 1-D."""

    rank = 1


@saveable
class AdaptiveAveragePooling2D(AdaptiveAveragePooling):
    """Adaptive average pooling in 2-D."""

    rank = 2


@saveable
class AdaptiveAveragePooling3D(AdaptiveAveragePooling):
    """Adaptive average pooling in 3-D."""

    rank = 3
