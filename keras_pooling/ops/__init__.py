"""Pooling on NumPy and CuPy arrays and on TensorFlow, JAX and torch tensors.

Every op takes an input with a batch axis, 1 to 3 spatial axes and a channel axis, and returns the
same kind of array on the same device. A size is one int, or one int per spatial axis.
"""

from keras_pooling.ops.adaptive import adaptive_average_pool, adaptive_max_pool
from keras_pooling.ops.blur import blur_pool
from keras_pooling.ops.channel import channel_average_pool, channel_max_pool
from keras_pooling.ops.fractional import (
    fractional_average_pool,
    fractional_boundaries,
    fractional_max_pool,
)
from keras_pooling.ops.lp import lp_pool
from keras_pooling.ops.regular import average_pool, max_pool
from keras_pooling.ops.unpool import max_unpool

__all__ = [
    "adaptive_average_pool",
    "adaptive_max_pool",
    "average_pool",
    "blur_pool",
    "channel_average_pool",
    "channel_max_pool",
    "fractional_average_pool",
    "fractional_boundaries",
    "fractional_max_pool",
    "lp_pool",
    "max_pool",
    "max_unpool",
]
