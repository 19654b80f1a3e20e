"""Poolings that Keras has no layer for, as a user would write them in `keras.ops`."""

import math

import keras
import numpy as np
from keras import ops


class Formula(keras.Layer):
    """`function(x, mask)` as a layer, which uses the mask up."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def compute_mask(self, x, mask=None):
        return None

    def call(self, x, mask=None):
        return self.function(x, mask)


def global_max(x, mask):
    axes = tuple(range(1, x.ndim - 1))
    if mask is None:
        return ops.max(x, axes)
    y = ops.max(ops.where(mask[..., None], x, -np.inf), axes)
    return ops.where(ops.any(mask, axes)[:, None], y, 0)


def global_average(x, mask):
    axes = tuple(range(1, x.ndim - 1))
    if mask is None:
        return ops.mean(x, axes)
    count = ops.sum(ops.cast(mask, x.dtype), axes)[:, None]
    return ops.sum(ops.where(mask[..., None], x, 0), axes) / ops.maximum(count, 1)


def sequence(x, mask, mode):
    kept = ops.cast(mask, x.dtype)[..., None]
    count = ops.maximum(ops.sum(kept, 1), 1)
    if mode in ("max", "min"):
        return global_max(x, mask) if mode == "max" else -global_max(-x, mask)
    if mode in ("first", "last"):
        order = ops.arange(1, x.shape[1] + 1) if mode == "last" else 1
        step = ops.argmax(ops.cast(mask, "int32") * order, 1)
        return ops.take_along_axis(x, step[:, None, None], 1)[:, 0]
    x = ops.where(mask[..., None], x, 0)
    if mode == "position_weighted_mean":
        return ops.sum(x * ops.cumsum(kept, 1), 1) / (count * (count + 1) / 2)
    if mode == "std":
        deviations = (x - (ops.sum(x, 1) / count)[:, None]) * kept
        return ops.sqrt(ops.sum(deviations * deviations, 1) / count)
    return ops.sum(x, 1) / {"sum": 1, "mean": count, "sum_over_sqrt_length": ops.sqrt(count)}[mode]


def windowed_average(x, mask, size):
    kept = ops.average_pool(ops.cast(mask, x.dtype)[..., None], size, size)
    return ops.average_pool(ops.where(mask[..., None], x, 0), size, size) / ops.maximum(kept, 1e-6)


def _in_windows(mask, windows):
    """For each sample and window, which steps it holds."""
    n = mask.shape[1]
    steps, i = ops.arange(n), ops.arange(windows)[:, None]
    first = ops.min(ops.where(mask, steps, n), 1)[:, None, None]
    size = ops.max(ops.where(mask, steps, 0), 1)[:, None, None] - first + 1
    start, stop = first + i * size // windows, first + ((i + 1) * size + windows - 1) // windows
    return ops.logical_and(ops.logical_and(steps >= start, steps < stop), mask[:, None])


def following_average(x, mask, windows):
    held = ops.cast(_in_windows(mask, windows), x.dtype)
    total = ops.matmul(held, ops.where(mask[..., None], x, 0))
    return total / ops.maximum(ops.sum(held, 2, keepdims=True), 1)


def following_max(x, mask, windows):
    return ops.max(ops.where(_in_windows(mask, windows)[..., None], x[:, None], -np.inf), 2)


def blur(x, mask, size):
    """A reflection and one depthwise convolution, at a stride of 2."""
    row = np.array([math.comb(size - 1, k) for k in range(size)], "float32") / 2 ** (size - 1)
    kernel = np.tile(np.outer(row, row)[..., None, None], (1, 1, x.shape[-1], 1))
    margin = (size // 2, size // 2)
    # On torch, `ops.pad` reflects the last axes alone.
    if keras.backend.backend() == "torch":
        x = ops.pad(ops.transpose(x, (0, 3, 1, 2)), [(0, 0), (0, 0), margin, margin], "reflect")
        return ops.depthwise_conv(ops.transpose(x, (0, 2, 3, 1)), kernel, 2)
    return ops.depthwise_conv(ops.pad(x, [(0, 0), margin, margin, (0, 0)], "reflect"), kernel, 2)


def unpool(values, indices, size):
    batch, channels = values.shape[0], values.shape[-1]
    cells = size * size
    flat = (ops.arange(batch)[:, None, None, None] * cells + indices) * channels + ops.arange(
        channels
    )
    y = ops.segment_sum(
        ops.reshape(values, (-1,)), ops.reshape(flat, (-1,)), batch * cells * channels
    )
    return ops.reshape(y, (batch, size, size, channels))


class GeneralizedMean(keras.Layer):
    def build(self, shape):
        self.p = self.add_weight((), keras.initializers.Constant(3.0))

    def call(self, x):
        return ops.power(ops.mean(ops.power(ops.maximum(x, 1e-6), self.p), (1, 2)), 1 / self.p)
