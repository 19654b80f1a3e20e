"""Max, min, average and mode pooling over regular windows."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, SupportsIndex, overload

from keras_pooling.ops.core import arguments, dtypes
from keras_pooling.ops.core.arguments import Padding, Sizes, argument_error
from keras_pooling.ops.core.arrays import Array, ArrayT
from keras_pooling.ops.core.windows import Axis
from keras_pooling.ops.engines.portable import modes
from keras_pooling.ops.geometry import sliding
from keras_pooling.ops.inputs import dask_arrays, entry, masks


def _pool(
    layer: str | None,
    reduce: Callable[..., Any],
    inputs: Any,
    data_format: Any,
    axes: Any,
    mask: Any,
    *windows: Any,
) -> Any:
    """Pools an array or a Dask array with `reduce`. `windows` are arguments of `sliding.rules`."""
    if dask_arrays.is_dask(inputs):
        return dask_arrays.pool(reduce, inputs, data_format, axes, mask, windows)
    masked = masks.spatial(inputs, data_format, layer, axes, mask)
    rules = sliding.rules(masked.source.rank, *windows)
    return reduce(masked, masked.source.sliding_axes(rules, padding=windows[2]))


@overload
def max_pool(
    inputs: ArrayT | Sequence[Any],
    pool_size: Sizes,
    strides: Sizes | None = None,
    padding: Padding = "valid",
    data_format: str | None = "channels_last",
    *,
    dilation_rate: Sizes = 1,
    ceil_mode: bool = False,
    propagate_nans: bool = True,
    return_indices: Literal[False] = False,
    axes: Sizes | None = None,
    mask: Any = None,
) -> ArrayT: ...
@overload
def max_pool(
    inputs: ArrayT | Sequence[Any],
    pool_size: Sizes,
    strides: Sizes | None = None,
    padding: Padding = "valid",
    data_format: str | None = "channels_last",
    *,
    dilation_rate: Sizes = 1,
    ceil_mode: bool = False,
    propagate_nans: bool = True,
    return_indices: Literal[True],
    axes: Sizes | None = None,
    mask: Any = None,
) -> tuple[ArrayT, Any]: ...
@overload
def max_pool(
    inputs: ArrayT | Sequence[Any],
    pool_size: Sizes,
    strides: Sizes | None = None,
    padding: Padding = "valid",
    data_format: str | None = "channels_last",
    *,
    dilation_rate: Sizes = 1,
    ceil_mode: bool = False,
    propagate_nans: bool = True,
    return_indices: bool,
    axes: Sizes | None = None,
    mask: Any = None,
) -> Any: ...
@entry.op
def max_pool(
    inputs: ArrayT | Sequence[Any],
    pool_size: Sizes,
    strides: Sizes | None = None,
    padding: Padding = "valid",
    data_format: str | None = "channels_last",
    *,
    dilation_rate: Sizes = 1,
    ceil_mode: bool = False,
    propagate_nans: bool = True,
    return_indices: bool = False,
    axes: Sizes | None = None,
    mask: Any = None,
) -> Any:
    """The maximum of each window. The first maximum wins and alone gets the gradient.

    Args:
        inputs: An array with a batch axis, 1 to 3 spatial axes and a channel axis. A NumPy masked
            array gives a masked array, and a Dask array gives a Dask array.
        pool_size: Cells in a window.
        strides: Distance between windows. `None` means `pool_size`.
        padding: `"valid"`, `"same"`, `"causal"` (1-D), or amounts: one int, one int per axis, or a
            `(before, after)` pair per axis. In 1-D a bare pair is `(before, after)`. Padding only
            positions the windows; it is never pooled as a value.
        data_format: `"channels_last"`, `"channels_first"`, or `None` for Keras's setting.
        dilation_rate: Distance between the cells of a window.
        ceil_mode: Keeps a last, partial window, provided that it starts before the input ends.
        propagate_nans: With `False`, NaN is skipped instead of winning.
        return_indices: Also returns each winner's flat row-major position in the spatial axes.
        axes: One to three axes to pool, in rising order, of an array of any rank. Negative ones
            count from the end. The array needs no batch or channel axis, and `data_format` does not
            apply.
        mask: Bools, or zeros and ones, that keep the cells where they are true. It has the batch
            and spatial axes, or all of the input's axes and broadcasts to it; with `axes`, only
            the second shape is allowed. A window with no kept cell gives 0.

    Returns:
        The maxima in the input's type, or `(maxima, indices)`.

    Example:
        >>> import numpy as np
        >>> from keras_pooling import ops
        >>> ops.max_pool(np.zeros((8, 28, 28, 3)), 2).shape
        (8, 14, 14, 3)
        >>> ops.max_pool([1, 5, 3, 2, 4], 2, ceil_mode=True, axes=0).tolist()
        [5, 3, 4]
    """
    options: Any = {"propagate_nans": propagate_nans, "return_indices": return_indices}
    reduce = functools.partial(masks.Masked.maximum, **options)
    windows = pool_size, strides, padding, dilation_rate, ceil_mode
    return _pool("MaxPooling", reduce, inputs, data_format, axes, mask, *windows)


@overload
def min_pool(
    inputs: ArrayT | Sequence[Any],
    pool_size: Sizes,
    strides: Sizes | None = None,
    padding: Padding = "valid",
    data_format: str | None = "channels_last",
    *,
    dilation_rate: Sizes = 1,
    ceil_mode: bool = False,
    propagate_nans: bool = True,
    return_indices: Literal[False] = False,
    axes: Sizes | None = None,
    mask: Any = None,
) -> ArrayT: ...
@overload
def min_pool(
    inputs: ArrayT | Sequence[Any],
    pool_size: Sizes,
    strides: Sizes | None = None,
    padding: Padding = "valid",
    data_format: str | None = "channels_last",
    *,
    dilation_rate: Sizes = 1,
    ceil_mode: bool = False,
    propagate_nans: bool = True,
    return_indices: Literal[True],
    axes: Sizes | None = None,
    mask: Any = None,
) -> tuple[ArrayT, Any]: ...
@overload
def min_pool(
    inputs: ArrayT | Sequence[Any],
    pool_size: Sizes,
    strides: Sizes | None = None,
    padding: Padding = "valid",
    data_format: str | None = "channels_last",
    *,
    dilation_rate: Sizes = 1,
    ceil_mode: bool = False,
    propagate_nans: bool = True,
    return_indices: bool,
    axes: Sizes | None = None,
    mask: Any = None,
) -> Any: ...
@entry.op
def min_pool(
    inputs: ArrayT | Sequence[Any],
    pool_size: Sizes,
    strides: Sizes | None = None,
    padding: Padding = "valid",
    data_format: str | None = "channels_last",
    *,
    dilation_rate: Sizes = 1,
    ceil_mode: bool = False,
    propagate_nans: bool = True,
    return_indices: bool = False,
    axes: Sizes | None = None,
    mask: Any = None,
) -> Any:
    """The minimum of each window, with the arguments of `max_pool`.

    The first minimum wins, NaN beats every number, and padding never wins. Unlike
    `-max_pool(-x)`, it is exact for every integer type and for bools.

    Example:
        >>> import numpy as np
        >>> from keras_pooling import ops
        >>> ops.min_pool(np.array([0, 5, 255, 2], "uint8"), 2, axes=0).tolist()
        [0, 2]
    """
    options: Any = {"propagate_nans": propagate_nans, "return_indices": return_indices}
    reduce = functools.partial(masks.Masked.maximum, **options, smallest=True)
    windows = pool_size, strides, padding, dilation_rate, ceil_mode
    return _pool("MinPooling", reduce, inputs, data_format, axes, mask, *windows)


@entry.op
def average_pool(
    inputs: ArrayT | Sequence[Any],
    pool_size: Sizes,
    strides: Sizes | None = None,
    padding: Padding = "valid",
    data_format: str | None = "channels_last",
    *,
    dilation_rate: Sizes = 1,
    ceil_mode: bool = False,
    count_include_pad: bool = False,
    divisor_override: SupportsIndex | None = None,
    propagate_nans: bool = True,
    axes: Sizes | None = None,
    mask: Any = None,
    dtype: Any = None,
) -> ArrayT:
    """The mean of each window, without its padding. Windows are placed as in `max_pool`.

    Args:
        inputs: An array with a batch axis, 1 to 3 spatial axes and a channel axis.
        pool_size: Cells in a window.
        strides: Distance between windows. `None` means `pool_size`.
        padding: As in `max_pool`.
        data_format: `"channels_last"`, `"channels_first"`, or `None` for Keras's setting.
        dilation_rate: Distance between the cells of a window.
        ceil_mode: As in `max_pool`.
        count_include_pad: Counts padding in the divisor, though not what `ceil_mode` adds.
        divisor_override: Divides every sum by this instead; 1 gives sum pooling.
        propagate_nans: With `False`, NaN is skipped, as in `numpy.nanmean`.
        axes: As in `max_pool`.
        mask: As in `max_pool`. A masked cell is not counted in the divisor.
        dtype: The type of the result. An integer type rounds to the nearest, and a tie to the even
            number. It needs an input of integers, whose range it must hold; with
            `divisor_override` it must have 64 bits.

    Returns:
        The means. Without a `dtype`, floats keep their type. Integers of 32 or 64 bits in a NumPy,
        CuPy or Dask array give float64, and all other integers and bools give float32.

    Example:
        >>> import numpy as np
        >>> from keras_pooling import ops
        >>> x = np.array([1.0, 2.0]).reshape(1, 2, 1)
        >>> ops.average_pool(x, 2, 1, "same").ravel().tolist()
        [1.5, 2.0]
        >>> ops.average_pool(np.uint16([65535, 65535, 1, 2]), 2, axes=0, dtype="uint16").tolist()
        [65535, 2]
    """
    if divisor_override is not None:
        divisor_override = arguments.size("divisor_override", divisor_override)
    reduce = functools.partial(
        masks.Masked.average,
        divisor=divisor_override,
        counts_padding=arguments.flag("count_include_pad", count_include_pad),
        propagate_nans=propagate_nans,
        dtype=None if dtype is None else arguments.dtype(dtype),
    )
    windows = pool_size, strides, padding, dilation_rate, ceil_mode, count_include_pad
    return _pool("AveragePooling", reduce, inputs, data_format, axes, mask, *windows)


@entry.op
def mode_pool(
    inputs: ArrayT | Sequence[Any],
    pool_size: Sizes,
    strides: Sizes | None = None,
    padding: Padding = "valid",
    data_format: str | None = "channels_last",
    *,
    ceil_mode: bool = False,
    axes: Sizes | None = None,
    mask: Any = None,
) -> ArrayT:
    """The most frequent value of each window, or the smallest in a tie. It downsamples label maps.

    Args:
        inputs: An array of integers or bools, as in `max_pool`.
        pool_size: Cells in a window along each axis. A window holds at most 125 cells.
        strides: Distance between windows. `None` means `pool_size`.
        padding: As in `max_pool`. Padding is not counted.
        data_format: `"channels_last"`, `"channels_first"`, or `None` for Keras's setting.
        ceil_mode: As in `max_pool`.
        axes: As in `max_pool`.
        mask: As in `max_pool`.

    Returns:
        The modes, in the input's type. They have no gradient.

    Example:
        >>> from keras_pooling import ops
        >>> ops.mode_pool([7, 2, 7, 9, 4, 5], 3, axes=0).tolist()
        [7, 4]
    """

    def reduce(masked: masks.Masked, pooled: tuple[Axis, ...]) -> Array:
        source = masked.source
        if (dtype := source.xp.dtype(source.x)) in dtypes.FLOATS:
            raise TypeError(f"`inputs` must hold integers or bools. Received: inputs.dtype={dtype}")
        if math.prod(arguments.sizes("pool_size", pool_size, source.rank)) > modes.MOST_CELLS:
            raise argument_error(
                "pool_size", f"must hold at most {modes.MOST_CELLS} cells", pool_size
            )
        found = modes.modes(source.xp, source.x, masked.kept, source.first, pooled)
        return masked.for_caller(*found)

    windows = pool_size, strides, padding, 1, ceil_mode
    return _pool(None, reduce, inputs, data_format, axes, mask, *windows)
