"""Fractional pooling (B. Graham, "Fractional Max-Pooling", arXiv 1412.6071)."""

from collections.abc import Sequence
from typing import Any, Literal, overload

from keras_pooling.ops import backends
from keras_pooling.ops.core import arguments
from keras_pooling.ops.core.arguments import Sizes, argument_error
from keras_pooling.ops.core.arrays import Array, ArrayT
from keras_pooling.ops.core.host import HOST
from keras_pooling.ops.core.windows import Draw, NextDraw
from keras_pooling.ops.geometry import fractional
from keras_pooling.ops.geometry.tables import edges_of
from keras_pooling.ops.inputs import entry, masks, seeds


def _windows(
    source: entry.Input,
    target: Sequence[Any],
    pseudo_random: Any,
    overlapping: Any,
    seed: Any,
    training: Any,
    per_sample: Any,
) -> fractional.Regions:
    goal = fractional.target(source.rank, *target)
    pseudo_random = arguments.flag("pseudo_random", pseudo_random)
    overlapping = arguments.flag("overlapping", overlapping)
    draw = Draw(pseudo_random, overlapping, arguments.flag("per_sample", per_sample))
    fractional.check_compatible(goal, overlapping, draw.per_sample)
    leading = source.arrangement.leading if source.arrangement else source.shape[:1]
    if draw.per_sample and not leading:
        raise argument_error(
            "per_sample", "needs axis 0 for the samples, but `axes` has it", per_sample
        )
    if training := _is_training(training):
        unused = goal.boundaries is not None and seed is None
        seed = 0 if unused else seeds.next_draw(seed)
        pair, draw = seeds.pair(source.xp, seed), draw._replace(once=type(seed) is NextDraw)
    if goal.boundaries is not None:
        return fractional.given(source.xp, goal, source.sizes, overlapping)
    if not training:
        return fractional.even(source.xp, goal, source.sizes, overlapping)
    return fractional.drawn(source.xp, goal, source.sizes, pair, draw, leading)


def _is_training(training: Any) -> bool:
    """Keras passes None to a layer outside training."""
    return training is not None and arguments.flag("training", training)


@overload
def fractional_max_pool(
    inputs: ArrayT | Sequence[Any],
    pooling_ratio: float | Sequence[float] | None = None,
    *,
    output_size: Sizes | None = None,
    boundaries: Sequence[Any] | None = None,
    pool_size: Sizes | None = None,
    pseudo_random: bool = False,
    overlapping: bool = False,
    seed: Any = None,
    training: bool | None = True,
    data_format: str | None = "channels_last",
    return_indices: Literal[False] = False,
    per_sample: bool = False,
    rounding: str = "floor",
    propagate_nans: bool = True,
    axes: Sizes | None = None,
    mask: Any = None,
) -> ArrayT: ...
@overload
def fractional_max_pool(
    inputs: ArrayT | Sequence[Any],
    pooling_ratio: float | Sequence[float] | None = None,
    *,
    output_size: Sizes | None = None,
    boundaries: Sequence[Any] | None = None,
    pool_size: Sizes | None = None,
    pseudo_random: bool = False,
    overlapping: bool = False,
    seed: Any = None,
    training: bool | None = True,
    data_format: str | None = "channels_last",
    return_indices: Literal[True],
    per_sample: bool = False,
    rounding: str = "floor",
    propagate_nans: bool = True,
    axes: Sizes | None = None,
    mask: Any = None,
) -> tuple[ArrayT, Any]: ...
@overload
def fractional_max_pool(
    inputs: ArrayT | Sequence[Any],
    pooling_ratio: float | Sequence[float] | None = None,
    *,
    output_size: Sizes | None = None,
    boundaries: Sequence[Any] | None = None,
    pool_size: Sizes | None = None,
    pseudo_random: bool = False,
    overlapping: bool = False,
    seed: Any = None,
    training: bool | None = True,
    data_format: str | None = "channels_last",
    return_indices: bool,
    per_sample: bool = False,
    rounding: str = "floor",
    propagate_nans: bool = True,
    axes: Sizes | None = None,
    mask: Any = None,
) -> Any: ...
@entry.op
def fractional_max_pool(
    inputs: ArrayT | Sequence[Any],
    pooling_ratio: float | Sequence[float] | None = None,
    *,
    output_size: Sizes | None = None,
    boundaries: Sequence[Any] | None = None,
    pool_size: Sizes | None = None,
    pseudo_random: bool = False,
    overlapping: bool = False,
    seed: Any = None,
    training: bool | None = True,
    data_format: str | None = "channels_last",
    return_indices: bool = False,
    per_sample: bool = False,
    rounding: str = "floor",
    propagate_nans: bool = True,
    axes: Sizes | None = None,
    mask: Any = None,
) -> Any:
    """The maxima of randomly placed regions, which shrink the input by any factor.

    Give exactly one of `pooling_ratio`, `output_size` and `boundaries`.

    Args:
        inputs: An array with a batch axis, 1 to 3 spatial axes and a channel axis.
        pooling_ratio: The factor, at least 1, for all axes or for each. An axis of `n` cells gets
            `floor(float32(n) / float32(ratio))` regions.
        output_size: The number of regions, instead of a ratio.
        boundaries: The regions' edges, instead of a ratio: for each axis, ints that rise strictly
            from 0 to its length.
        pool_size: Gives every window this width, as torch's fractional pooling does. Windows may
            then overlap or leave gaps. It excludes `overlapping` and `boundaries`.
        pseudo_random: Spreads the wide regions evenly, instead of shuffling them.
        overlapping: Neighbouring regions share the cell on their edge.
        seed: An int in `[0, 2**31)`, a `(seed, draw)` pair or tensor, or a
            `keras.random.SeedGenerator`, which each call advances. An int means draw 0. `None`
            draws afresh, and is refused in a traced function.
        training: With `False` or `None`, the regions are evenly spaced and no seed is read.
        data_format: `"channels_last"`, `"channels_first"`, or `None` for Keras's setting.
        return_indices: Also returns each winner's flat row-major position in the spatial axes.
        per_sample: Each sample of the batch gets regions of its own.
        rounding: `"nearest"` rounds `n / ratio` as the paper does. A half rounds up.
        propagate_nans: With `False`, NaN is skipped instead of winning.
        axes: As in `max_pool`. With `per_sample`, it must not include axis 0.
        mask: As in `max_pool`.

    Returns:
        The maxima, or `(maxima, indices)`.

    Example:
        >>> import numpy as np
        >>> from keras_pooling import ops
        >>> ops.fractional_max_pool(np.zeros((8, 25, 25, 3)), 2**0.5, seed=0).shape
        (8, 17, 17, 3)
    """
    masked = masks.spatial(inputs, data_format, "FractionalMaxPooling", axes, mask)
    target = pooling_ratio, output_size, boundaries, rounding, pool_size
    regions = _windows(
        masked.source, target, pseudo_random, overlapping, seed, training, per_sample
    )
    options: Any = {"propagate_nans": propagate_nans, "return_indices": return_indices}
    return masked.maximum(*regions, **options)


@entry.op
def fractional_average_pool(
    inputs: ArrayT | Sequence[Any],
    pooling_ratio: float | Sequence[float] | None = None,
    *,
    output_size: Sizes | None = None,
    boundaries: Sequence[Any] | None = None,
    pool_size: Sizes | None = None,
    pseudo_random: bool = False,
    overlapping: bool = False,
    seed: Any = None,
    training: bool | None = True,
    data_format: str | None = "channels_last",
    per_sample: bool = False,
    rounding: str = "floor",
    propagate_nans: bool = True,
    axes: Sizes | None = None,
    mask: Any = None,
) -> ArrayT:
    """The means of the regions of `fractional_max_pool`, whose arguments it takes."""
    masked = masks.spatial(inputs, data_format, "FractionalAveragePooling", axes, mask)
    target = pooling_ratio, output_size, boundaries, rounding, pool_size
    regions = _windows(
        masked.source, target, pseudo_random, overlapping, seed, training, per_sample
    )
    return masked.average(*regions, propagate_nans=propagate_nans)


@entry.op
def fractional_boundaries(
    input_size: Sizes,
    output_size: Sizes,
    *,
    pseudo_random: bool = False,
    seed: Any = None,
    training: bool | None = True,
) -> tuple[Array, ...]:
    """The edges that the fractional ops use for a seed, or outside training.

    Args:
        input_size: The length of each spatial axis.
        output_size: The number of regions, for all axes or for each.
        pseudo_random: As in `fractional_max_pool`.
        seed: As in `fractional_max_pool`.
        training: With `False` or `None`, gives the even edges and reads no seed.

    Returns:
        For each axis, `output_size + 1` int32 edges from 0 to its length. They are tensors if the
        seed or a size is one, and NumPy arrays otherwise.

    Example:
        >>> from keras_pooling import ops
        >>> [edges.tolist() for edges in ops.fractional_boundaries((10,), (7,), seed=0)]
        [[0, 1, 2, 4, 6, 7, 9, 10]]
        >>> [edges.tolist() for edges in ops.fractional_boundaries(10, 7, training=False)]
        [[0, 1, 3, 4, 6, 7, 9, 10]]
    """
    rank = len(arguments.items(input_size) or (input_size,))
    if not 1 <= rank <= 3:
        raise argument_error("input_size", "must have 1 to 3 entries", input_size)
    training = _is_training(training)
    seed = seeds.next_draw(seed) if training else None
    given = [
        *arguments.per_axis("input_size", input_size, rank),
        *arguments.per_axis("output_size", output_size, rank),
    ]
    xp = HOST
    for value in (*given, *(seed if isinstance(seed, tuple | list) else [seed])):
        if hasattr(value, "dtype") and xp is HOST:
            backend, value = backends.adopt(value)
            xp = backend.arrays(value)
    if training and seed is None:
        xp = backends.tracing_namespace() or xp
    sizes = entry.dynamic_sizes(xp, "input_size", input_size, rank, arguments.AXIS_LIMIT - 1)
    wanted = entry.dynamic_sizes(xp, "output_size", output_size, rank, arguments.AXIS_LIMIT - 1)
    goal = fractional.Target(None, wanted, None)
    lengths = tuple(fractional.output_size(xp, goal, a, n) for a, n in enumerate(sizes))
    pseudo_random = arguments.flag("pseudo_random", pseudo_random)
    if training:
        edges = edges_of(xp, seeds.pair(xp, seed), sizes, lengths, pseudo_random)
    else:
        edges = tuple(fractional.even_edges(xp, n, m) for n, m in zip(sizes, lengths))
    return tuple(xp.asarray_uncached(row, "int32") for row in edges)
