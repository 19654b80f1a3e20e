"""`tf.nn`'s pooling functions, on any kind of array and without needing TensorFlow.

Signatures and results are TensorFlow's. Ties, NaN and gradients follow `keras_pooling.ops`, and
`name` is ignored.
"""

import math
from collections.abc import Sequence
from typing import Any, Generic, NamedTuple

import numpy as np

from keras_pooling.compat import draws, tf_arguments, tf_edges
from keras_pooling.compat.tf_arguments import VECTORISED, Layout
from keras_pooling.compat.tf_reductions import Stage, reduce
from keras_pooling.ops import backends
from keras_pooling.ops.core import arguments
from keras_pooling.ops.core.arguments import Padding, Sizes, argument_error, renamed
from keras_pooling.ops.core.arrays import Array, ArrayT
from keras_pooling.ops.core.windows import Draw
from keras_pooling.ops.geometry import fractional, sliding
from keras_pooling.ops.geometry.tables import along, edges_of
from keras_pooling.ops.inputs import entry

__all__ = [
    "avg_pool",
    "avg_pool1d",
    "avg_pool2d",
    "avg_pool3d",
    "fractional_avg_pool",
    "fractional_max_pool",
    "max_pool",
    "max_pool1d",
    "max_pool2d",
    "max_pool3d",
    "max_pool_with_argmax",
    "pool",
]


class MaxPoolWithArgmax(NamedTuple, Generic[ArrayT]):
    output: ArrayT
    argmax: ArrayT


class FractionalPool(NamedTuple, Generic[ArrayT]):
    output: ArrayT
    row_pooling_sequence: ArrayT
    col_pooling_sequence: ArrayT


def _source(x: Any, data_format: Any, rank: int | None, layer: str) -> tuple[entry.Input, Layout]:
    """Returns the checked input and its layout.

    For `NCHW_VECT_C`, the outer channel axis is merged into the batch axis.
    """
    if type(x).__name__ != "KerasTensor":
        _, xp, x = entry.read(x, layer)
        shape = xp.shape(x)
        layout = tf_arguments.layout(data_format, rank, len(shape))
        vectorised = layout.name == VECTORISED
        if len(shape) != layout.rank + 2 + vectorised:
            raise ValueError(
                f"`inputs` must have {layout.rank + 2 + vectorised} axes for {layout.name!r}. "
                f"Received: inputs.shape={tuple(x.shape)}"
            )
        if vectorised:
            x = xp.reshape(x, (shape[0] * shape[1], *shape[2:]))
        elif layout.channels_first:
            return entry.spatial(x, "channels_first", layer), layout
    return entry.spatial(x, "channels_last", layer), layout


def _pool(
    average: bool,
    rank: int | None,
    x: Any,
    ksize: Any,
    strides: Any,
    padding: Any,
    data_format: Any,
    dilations: Any = None,
    ksize_name: str = "ksize",
) -> Array:
    backend = backends.of(x)
    if getattr(getattr(x, "dtype", None), "name", None) == "qint8":
        tf = backend.arrays(None).module
        rest = ksize, strides, padding, data_format, dilations, ksize_name
        return tf.bitcast(_pool(average, rank, tf.bitcast(x, tf.int8), *rest), tf.qint8)
    with renamed(inputs="input", pool_size=ksize_name, dilation_rate="dilations"):
        source, layout = _source(
            x, data_format, rank, "AveragePooling" if average else "MaxPooling"
        )
        xp, pads = source.xp, tf_arguments.padding(padding, layout)
        size, depth = tf_arguments.window(ksize_name, ksize, layout)
        stride, depth_stride = tf_arguments.window("strides", strides, layout)
        rate, depth_rate = tf_arguments.window("dilations", dilations, layout)
        rules = sliding.rules(layout.rank, size, stride, pads, rate)
        stages = [Stage(source.first, source.sliding_axes(rules, pads))]
        dim = 1 if layout.channels_first else layout.rank + 1
        channels = source.shape[dim]
        if (depth, depth_stride) != (1, 1) and not (type(channels) is int and channels == 0):
            channel_rules = sliding.rules(
                1, depth, depth_stride, pads if pads == "same" else 0, depth_rate
            )
            if {*size, *stride} == {1}:
                stages.clear()
            stages.append(Stage(dim, sliding.axes(xp, channel_rules, (channels,))))
    y = reduce(source, stages, average)
    if layout.name == VECTORISED:
        return xp.reshape(y, (*xp.shape(backends.adopt(x)[1])[:2], *xp.shape(y)[1:]))
    return y


@entry.op
def pool(
    input: ArrayT | Sequence[Any],
    window_shape: Sizes,
    pooling_type: str,
    strides: Sizes | None = None,
    padding: Padding = "VALID",
    data_format: str | None = None,
    dilations: Sizes | None = None,
    name: str | None = None,
) -> ArrayT:
    """`tf.nn.pool`, with `pooling_type` `"MAX"` or `"AVG"`. Strides default to 1.

    Unlike TensorFlow's function, it accepts `dilations` together with any strides and padding.
    """
    average = tf_arguments.choice("pooling_type", pooling_type, ("MAX", "AVG")) == "AVG"
    windows = window_shape, strides, padding, data_format, dilations
    return _pool(average, None, input, *windows, "window_shape")


@entry.op
def max_pool(
    input: ArrayT | Sequence[Any],
    ksize: Sizes,
    strides: Sizes | None,
    padding: Padding,
    data_format: str | None = None,
    name: str | None = None,
) -> ArrayT:
    """`tf.nn.max_pool`, over 1 to 3 spatial axes, the channel axis, or both.

    Args:
        input: An array with a batch axis, 1 to 3 spatial axes and a channel axis.
        ksize: The window: one int, one for each spatial axis, or one for every axis.
        strides: In the same formats as `ksize`. `None` means 1.
        padding: `"VALID"`, `"SAME"`, or a `[before, after]` pair for every axis.
        data_format: `"NWC"`, `"NHWC"` or `"NDHWC"` for channels last; `"NCW"`, `"NCHW"` or
            `"NCDHW"` for channels first; or `"NCHW_VECT_C"`. `None` means channels last.
        name: Ignored.

    Example:
        >>> import numpy as np
        >>> from keras_pooling.compat import tf_nn
        >>> tf_nn.max_pool(np.zeros((1, 5, 5, 6)), [1, 2, 2, 3], [1, 2, 2, 3], "SAME").shape
        (1, 3, 3, 2)
    """
    return _pool(False, None, input, ksize, strides, padding, data_format)


@entry.op
def max_pool1d(
    input: ArrayT | Sequence[Any],
    ksize: Sizes,
    strides: Sizes | None,
    padding: Padding,
    data_format: str | None = "NWC",
    name: str | None = None,
) -> ArrayT:
    """`tf.nn.max_pool1d`."""
    return _pool(False, 1, input, ksize, strides, padding, data_format)


@entry.op
def max_pool2d(
    input: ArrayT | Sequence[Any],
    ksize: Sizes,
    strides: Sizes | None,
    padding: Padding,
    data_format: str | None = "NHWC",
    name: str | None = None,
) -> ArrayT:
    """`tf.nn.max_pool2d`."""
    return _pool(False, 2, input, ksize, strides, padding, data_format)


@entry.op
def max_pool3d(
    input: ArrayT | Sequence[Any],
    ksize: Sizes,
    strides: Sizes | None,
    padding: Padding,
    data_format: str | None = "NDHWC",
    name: str | None = None,
) -> ArrayT:
    """`tf.nn.max_pool3d`."""
    return _pool(False, 3, input, ksize, strides, padding, data_format)


@entry.op
def avg_pool(
    input: ArrayT | Sequence[Any],
    ksize: Sizes,
    strides: Sizes | None,
    padding: Padding,
    data_format: str | None = None,
    name: str | None = None,
) -> ArrayT:
    """`tf.nn.avg_pool`, with the arguments of `max_pool`.

    Integer input keeps its type, and its means are truncated towards zero.
    """
    return _pool(True, None, input, ksize, strides, padding, data_format)


@entry.op
def avg_pool1d(
    input: ArrayT | Sequence[Any],
    ksize: Sizes,
    strides: Sizes | None,
    padding: Padding,
    data_format: str | None = "NWC",
    name: str | None = None,
) -> ArrayT:
    """`tf.nn.avg_pool1d`."""
    return _pool(True, 1, input, ksize, strides, padding, data_format)


@entry.op
def avg_pool2d(
    input: ArrayT | Sequence[Any],
    ksize: Sizes,
    strides: Sizes | None,
    padding: Padding,
    data_format: str | None = "NHWC",
    name: str | None = None,
) -> ArrayT:
    """`tf.nn.avg_pool2d`."""
    return _pool(True, 2, input, ksize, strides, padding, data_format)


@entry.op
def avg_pool3d(
    input: ArrayT | Sequence[Any],
    ksize: Sizes,
    strides: Sizes | None,
    padding: Padding,
    data_format: str | None = "NDHWC",
    name: str | None = None,
) -> ArrayT:
    """`tf.nn.avg_pool3d`."""
    return _pool(True, 3, input, ksize, strides, padding, data_format)


@entry.op
def max_pool_with_argmax(
    input: ArrayT | Sequence[Any],
    ksize: Sizes,
    strides: Sizes | None,
    padding: Padding,
    data_format: str = "NHWC",
    output_dtype: Any = "int64",
    include_batch_in_index: bool = False,
    name: str | None = None,
) -> MaxPoolWithArgmax[ArrayT]:
    """`tf.nn.max_pool_with_argmax`: returns the maxima and the flat index of each.

    The index of the cell `[b, y, x, c]` is `(y * width + x) * channels + c`. With
    `include_batch_in_index`, `b * height + y` takes the place of `y`.
    """
    tf_arguments.choice("data_format", data_format, ("NHWC",))
    dtype = tf_arguments.index_type(output_dtype)
    batched = arguments.flag("include_batch_in_index", include_batch_in_index)
    with renamed(inputs="input", pool_size="ksize"):
        source, layout = _source(input, data_format, 2, "MaxPooling")
        xp, windows = source.xp, []
        for argument_name, value in (("ksize", ksize), ("strides", strides)):
            spatial, channel = tf_arguments.window(argument_name, value, layout)
            if channel != 1:
                raise argument_error(argument_name, "must be 1 on the channel axis", value)
            windows.append(spatial)
        rules = sliding.rules(2, windows[0], windows[1], tf_arguments.padding(padding, layout))
        axes = sliding.axes(xp, rules, source.sizes)
    cell_count = math.prod(size for size in source.shape[not batched :] if type(size) is int)
    if cell_count > 2**31 and xp.dtype(xp.asarray(0, dtype)) == "int32":
        rule = f"must be int64, with `jax_enable_x64` on JAX, to index {cell_count} cells"
        raise argument_error("output_dtype", rule, output_dtype)
    y, cells = source.maximum(axes, return_indices=True)
    batch, height, width, channels = source.shape
    cells = xp.cast(cells, dtype)
    if batched:
        cells = cells + along(xp, xp.arange(batch) * (height * width), 0, 4, dtype)
    channel = along(xp, xp.arange(channels), 3, 4, dtype)
    return MaxPoolWithArgmax(y, cells * xp.asarray(channels, dtype) + channel)


def _size_as_int(size: Any) -> int:
    """Converts a size to a Python int, because `tf_edges.draw` runs in NumPy.

    torch then compiles once for each size. JAX cannot do that, so a symbolic size raises.
    """
    if (number := arguments.as_int(size, 1, arguments.AXIS_LIMIT)) is None:
        raise argument_error("value", "needs fixed spatial sizes for this pooling on JAX", size)
    return number


def _fractional(
    average: bool,
    value: Any,
    pooling_ratio: Any,
    pseudo_random: Any,
    overlapping: Any,
    pair: tuple[int, int] | None,
) -> FractionalPool[Any]:
    with renamed(inputs="value"):
        source, _ = _source(value, None, 2, f"Fractional{'Average' if average else 'Max'}Pooling")
        xp, sizes = source.xp, tuple(map(source.xp.fixed, source.sizes))
    ratios = tf_arguments.ratios(pooling_ratio)
    pseudo_random = arguments.flag("pseudo_random", pseudo_random)
    overlapping = arguments.flag("overlapping", overlapping)
    target = fractional.Target(ratios, None, None)
    lengths = tuple(fractional.output_size(xp, target, a, n) for a, n in enumerate(sizes))
    edges: Any
    if pair is None:
        # With no seed, only the distribution of the edges has to match TensorFlow's. The ops'
        # sampler has that distribution, and it also runs in graphs.
        seeds = draws.seed(xp)
        edges = edges_of(xp, seeds, sizes, lengths, pseudo_random)
        draw = Draw(pseudo_random, overlapping, per_sample=False)
        regions = fractional.drawn(xp, target, sizes, seeds, draw, source.shape[:1])
    else:
        if not xp.context.dynamic_sizes or all(type(n) is int for n in sizes):
            sizes, lengths = (tuple(map(_size_as_int, group)) for group in (sizes, lengths))
            edges = tuple(map(np.array, tf_edges.draw(*pair, sizes, lengths, pseudo_random)))
        else:  # Only a TensorFlow graph gets here, so TensorFlow's own op can draw the edges.
            _, *edges = xp.module.raw_ops.FractionalMaxPool(
                value=xp.broadcast(xp.asarray(0, "float32"), (1, *sizes, 1)),
                pooling_ratio=[1, *ratios, 1],
                pseudo_random=pseudo_random,
                deterministic=True,
                seed=pair[0],
                seed2=pair[1],
            )
        target = fractional.Target(None, None, tuple(edges))
        regions = fractional.given(xp, target, sizes, overlapping)
    y = reduce(source, [Stage(1, *regions)], average)
    return FractionalPool(y, *(xp.asarray(row, "int64") for row in edges))


@entry.op
def fractional_max_pool(
    value: ArrayT | Sequence[Any],
    pooling_ratio: Any,
    pseudo_random: bool = False,
    overlapping: bool = False,
    seed: int = 0,
    name: str | None = None,
    *,
    deterministic: bool | None = None,
    seed2: int = 0,
) -> FractionalPool[ArrayT]:
    """`tf.nn.fractional_max_pool`, which draws the same edges as TensorFlow for the same seed.

    Args:
        value: An array shaped `(batch, height, width, channels)`.
        pooling_ratio: `[1, rows, columns, 1]`, `[rows, columns]`, or one number for both.
        pseudo_random: Spreads the wide regions evenly, instead of shuffling them.
        overlapping: Neighbouring regions share the cell on their edge.
        seed: As in `tf.nn` with no global seed set. 0 draws new edges at each call, and raises an
            error under `jax.jit`.
        name: Ignored.
        deterministic: If this or `seed2` is given, `seed` and `seed2` have the meaning that they
            have in `tf.raw_ops.FractionalMaxPool`. If it is `True` and both seeds are 0, seeds are
            picked once for each traced call.
        seed2: The second seed of `tf.raw_ops.FractionalMaxPool`.

    Returns:
        The maxima, the rows' edges and the columns' edges.

    Example:
        >>> import numpy as np
        >>> from keras_pooling.compat import tf_nn
        >>> y, rows, columns = tf_nn.fractional_max_pool(np.zeros((1, 6, 6, 1)), 1.4, seed=1)
        >>> rows.tolist()
        [0, 1, 3, 5, 6]
    """
    pair = tf_arguments.seed_pair(seed, seed2, deterministic)
    return _fractional(False, value, pooling_ratio, pseudo_random, overlapping, pair)


@entry.op
def fractional_avg_pool(
    value: ArrayT | Sequence[Any],
    pooling_ratio: Any,
    pseudo_random: bool = False,
    overlapping: bool = False,
    seed: int = 0,
    name: str | None = None,
    *,
    deterministic: bool | None = None,
    seed2: int = 0,
) -> FractionalPool[ArrayT]:
    """`tf.nn.fractional_avg_pool`, with the arguments of `fractional_max_pool`."""
    pair = tf_arguments.seed_pair(seed, seed2, deterministic)
    return _fractional(True, value, pooling_ratio, pseudo_random, overlapping, pair)
