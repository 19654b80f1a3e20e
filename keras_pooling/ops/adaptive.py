"""Pooling to a given output size, with torch's windows."""

from typing import Any

from keras_pooling.ops import arguments, pooling
from keras_pooling.ops.arguments import Sizes
from keras_pooling.ops.arrays import Array
from keras_pooling.ops.geometry import adaptive
from keras_pooling.ops.geometry.windows import Axis


def _axes(source: pooling.Input, output_size: Sizes) -> tuple[Axis, ...]:
    lengths = arguments.sizes("output_size", output_size, source.rank)
    return tuple(adaptive.axis(source.xp, n, m) for n, m in zip(source.sizes, lengths))


@pooling.op
def adaptive_max_pool(
    inputs: Array,
    output_size: Sizes,
    data_format: str = "channels_last",
    *,
    return_indices: bool = False,
) -> Any:
    """The maxima of `output_size` windows that cover the input, whatever its size.

    Of `m` windows on `n` cells, window `i` is `[floor(i * n / m), ceil((i + 1) * n / m))`.

    Args:
        inputs: An array with a batch axis, 1 to 3 spatial axes and a channel axis.
        output_size: The spatial size of the result. It may exceed the input's.
        data_format: `"channels_last"` or `"channels_first"`.
        return_indices: Also returns each winner's flat row-major position in the spatial axes.

    Returns:
        The maxima, or `(maxima, indices)`.

    Example:
        >>> import numpy as np
        >>> from keras_pooling import ops
        >>> ops.adaptive_max_pool(np.arange(5).reshape(1, 5, 1), 3).ravel().tolist()
        [1, 3, 4]
    """
    source = pooling.spatial(inputs, data_format, "AdaptiveMaxPooling")
    return source.maximum(_axes(source, output_size), return_indices=return_indices)


@pooling.op
def adaptive_average_pool(
    inputs: Array, output_size: Sizes, data_format: str = "channels_last"
) -> Array:
    """The means of the windows of `adaptive_max_pool`, whose arguments it takes."""
    source = pooling.spatial(inputs, data_format, "AdaptiveAveragePooling")
    return source.average(_axes(source, output_size))
