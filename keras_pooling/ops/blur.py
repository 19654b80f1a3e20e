"""Blur, or anti-aliased, pooling (R. Zhang, arXiv 1904.11486)."""

import functools
from collections.abc import Sequence
from typing import Any

from keras_pooling.ops.core import dtypes
from keras_pooling.ops.core.arguments import Sizes
from keras_pooling.ops.core.arrays import Array, Arrays, ArrayT, Size
from keras_pooling.ops.geometry import blur
from keras_pooling.ops.inputs import entry, masks


@entry.op
def blur_pool(
    inputs: ArrayT | Sequence[Any],
    pool_size: Sizes = 3,
    strides: Sizes | None = 2,
    data_format: str | None = "channels_last",
    *,
    pad_mode: str = "reflect",
    axes: Sizes | None = None,
    mask: Any = None,
) -> ArrayT:
    """Applies a binomial low-pass filter and downsamples. In 2-D this is timm's `BlurPool2d`.

    Each axis is first padded by `(strides + pool_size - 2) // 2` cells at both ends.

    Args:
        inputs: An array with a batch axis, 1 to 3 spatial axes and a channel axis.
        pool_size: Terms in the filter: 3 gives the weights 1, 2, 1 over their sum.
        strides: Distance between windows. `None` means `pool_size`.
        data_format: `"channels_last"`, `"channels_first"`, or `None` for Keras's setting.
        pad_mode: `"reflect"` mirrors the axis about its end cells. `"replicate"` repeats them, and
            takes any size down to 1.
        axes: As in `max_pool`.
        mask: As in `max_pool`.

    Returns:
        The weighted means, in the type that `average_pool` gives.

    Example:
        >>> import numpy as np
        >>> from keras_pooling import ops
        >>> ops.blur_pool(np.array([0.0, 4.0, 0.0, 8.0]).reshape(1, 4, 1)).ravel().tolist()
        [2.0, 3.0]
    """
    source = entry.spatial(inputs, data_format, "BlurPooling", axes)
    rules = blur.rules(source.rank, pool_size, strides, pad_mode)
    masked = masks.Masked(source, masks.read(source, mask, with_axes=axes is not None))
    return masked.mean(functools.partial(_blurred, source, rules), propagate_nans=True)


def _blurred(source: entry.Input, rules: tuple[blur.Blur, ...], x: Array) -> Array:
    xp, dtype = source.xp, source._replace(x=x).mean_dtype
    sizes = [blur.checked(xp, rules, a, n) for a, n in enumerate(source.sizes)]
    x = xp.cast(x, dtypes.widened(dtype))
    if rules[0].replicates:
        for a, rule in enumerate(rules):
            before, after = rule.replicas(xp, sizes[a])
            x, sizes[a] = (
                _replicated(xp, x, source.first + a, before, after),
                before + sizes[a] + after,
            )
    elif any(copied := [rule.copied for rule in rules]):
        x = xp.reflected(x, source.first, copied)
        sizes = [n + 2 * cells for n, cells in zip(sizes, copied)]
    for stage in blur.stages(rules):
        pairs = blur.axes(xp, stage, sizes)
        x, sizes = source._replace(x=x).average(pairs), [axis.output_size for axis in pairs]
    return xp.cast(x, dtype)


def _replicated(xp: Arrays, x: Array, dim: int, before: Size, after: Size) -> Array:
    """Repeats the end cells by a broadcast, because the gradient of a gather would scatter."""
    shape = xp.shape(x)
    head, tail = (
        xp.broadcast(xp.slice(x, dim, cell, 1), (*shape[:dim], count, *shape[dim + 1 :]))
        for cell, count in ((0, before), (shape[dim] - 1, after))
    )
    return xp.concatenate([part for part in (head, x, tail) if part.shape[dim] != 0], dim)
