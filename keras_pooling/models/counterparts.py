"""What a twin needs of each of our layers: its windows, or the stock layer that it equals."""

import functools
import math
from typing import Any

import keras
import numpy as np

from keras_pooling.layers import (
    adaptive,
    channel,
    fractional,
    global_pooling,
    pyramid,
    regular,
    unpool,
)
from keras_pooling.models import twins
from keras_pooling.models.twins import Box
from keras_pooling.ops.core.host import HOST
from keras_pooling.ops.core.windows import Draw, Windows
from keras_pooling.ops.geometry import adaptive as adaptive_windows
from keras_pooling.ops.geometry import fractional as fractional_windows
from keras_pooling.ops.geometry import sliding


def needed_sizes(layer: Any, tensors: list[Any]) -> list[int | None]:
    if isinstance(layer, channel.ChannelPooling):
        return [tensors[0].shape[layer._axis]]
    if isinstance(layer, global_pooling.GlobalPooling):
        return []
    flattens = isinstance(layer, unpool.MaxUnpooling | pyramid.SpatialPyramidPooling)
    return [n for x in tensors for n in x.shape[slice(1, None) if flattens else layer._spatial]]


def stock_layer(layer: Any, x: Any, name: str, draw: int) -> keras.Layer | None:
    """Keras's layer of the same kind, if it computes the same."""
    kind, policy = "Max" if layer._selects else "Average", layer.dtype_policy
    options = {"data_format": layer.data_format, "dtype": policy, "name": name}
    if layer.return_indices:
        return None
    if isinstance(layer, global_pooling.GlobalMaxPooling | global_pooling.GlobalAveragePooling):
        stock = getattr(keras.layers, f"Global{kind}Pooling{layer.rank}D")
        return stock(keepdims=layer.keepdims, **options)
    if isinstance(layer, regular.MaxPooling | regular.AveragePooling):
        plain = (
            layer.padding in ("valid", "same")
            and set(layer.dilation_rate) == {1}
            and not (layer.ceil_mode and layer.padding == "valid")
            and not (getattr(layer, "count_include_pad", False) and layer.padding == "same")
            and getattr(layer, "divisor_override", None) is None
        )
        stock = getattr(keras.layers, f"{kind}Pooling{layer.rank}D")
        if plain:
            return stock(layer.pool_size, layer.strides, layer.padding, **options)
    elif not isinstance(layer, adaptive.AdaptivePooling | fractional.FractionalPooling):
        return None
    if x is None or None in (sizes := x.shape[layer._spatial]):
        return None
    stock = getattr(keras.layers, f"Adaptive{kind}Pooling{layer.rank}D", None)
    if isinstance(layer, adaptive.AdaptivePooling) and stock:
        lengths: Any = tuple(layer._output_sizes(sizes))
        if all(map(_keras_places_right, sizes, lengths)):
            return stock(lengths if layer.rank > 1 else lengths[0], **options)
    return box_of(layer, x.shape, draw).as_one_layer(kind, policy, name)


def _keras_places_right(n: int, m: int) -> bool:
    """Whether Keras's adaptive windows are ours. It divides in float32, and XLA by a reciprocal."""
    products = np.arange(m + 1) * n
    rounded = products.astype(np.float32)
    # For one output it also pools a window longer than the axis, which a TensorFlow graph refuses.
    return 1 < m < n and all(
        np.array_equal(np.floor(edges), products // m)
        and np.array_equal(np.ceil(edges), -(-products // m))
        for edges in (rounded / np.float32(m), rounded * (1 / np.float32(m)))
    )


def box_of(layer: Any, shape: tuple[int, ...], draw: int) -> Box:
    """The windows of a layer at inference."""
    if isinstance(layer, channel.ChannelPooling):
        rules = sliding.rules(1, layer.pool_size, layer.strides)
        dim = layer._axis % len(shape)
        return Box.of(Windows(dim, sliding.axes(HOST, rules, (shape[dim],))))
    first, sizes = layer._spatial.start, shape[layer._spatial]
    if isinstance(layer, adaptive.AdaptivePooling):
        return _adaptive_box(first, sizes, layer._output_sizes(sizes))
    if isinstance(layer, regular.RegularPooling):
        counts = getattr(layer, "count_include_pad", False)
        rules = tuple(rule._replace(count_include_pad=counts) for rule in layer._rules())
        divisor = getattr(layer, "divisor_override", None)
        return Box.of(Windows(first, sliding.axes(HOST, rules, sizes), divisor=divisor))
    if layer.boundaries:
        regions = fractional_windows.given(HOST, layer._target(), sizes, layer.overlapping)
    else:
        how = Draw(layer.pseudo_random, layer.overlapping, per_sample=False)
        seeds = np.array([layer.seed, 0 if layer.deterministic else draw], np.int32)
        regions = fractional_windows.drawn(HOST, layer._target(), sizes, seeds, how, None)
    return Box.of(Windows(first, regions.axes, draw=regions.draw), regions.runtime_tables)


def _adaptive_box(first: int, sizes: Any, lengths: Any) -> Box:
    axes = map(functools.partial(adaptive_windows.axis, HOST), sizes, lengths)
    return Box.of(Windows(first, tuple(axes)))


def globally(layer: Any, x: Any) -> Any:
    dims = tuple(range(x.ndim))[layer._spatial]
    if isinstance(layer, global_pooling.GeneralizedMeanPooling):
        y = twins.generalized_mean(x, dims, float(layer.p.numpy()), layer.epsilon)
        return y if layer.keepdims else keras.ops.squeeze(y, dims)
    return keras.ops.mean(x, dims, layer.keepdims)


def as_pyramid(layer: Any, x: Any, kind: str) -> Any:
    first, levels = layer._spatial.start, []
    for level in layer.levels:
        y = twins.pooled(x, _adaptive_box(first, x.shape[layer._spatial], level), kind, x.dtype)
        y = twins.flattened(y, first)
        levels.append(keras.ops.reshape(y, (-1, math.prod(y.shape[1:]))))
    return keras.ops.concatenate(levels, axis=1) if len(levels) > 1 else levels[0]
