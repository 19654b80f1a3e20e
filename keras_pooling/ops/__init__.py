"""Pooling on NumPy and CuPy arrays and on TensorFlow, JAX and torch tensors.

Every op takes an input with a batch axis, 1 to 3 spatial axes and a channel axis, and returns the
same kind of array on the same device. A size is one int, or one int per spatial axis. With
`axes`, the windowed ops pool any axes of an array of any rank instead.

The ops need no Keras backend, and read Keras's config only for `data_format=None`. For a symbolic
`keras.Input`, use the layers, or call the ops in a layer of your own.
"""

from keras_pooling.ops.adaptive import adaptive_average_pool, adaptive_max_pool
from keras_pooling.ops.blur import blur_pool
from keras_pooling.ops.channel import channel_average_pool, channel_max_pool
from keras_pooling.ops.fractional import (
    fractional_average_pool,
    fractional_boundaries,
    fractional_max_pool,
)
from keras_pooling.ops.global_pooling import (
    generalized_mean_pool,
    global_average_pool,
    global_max_pool,
    global_min_pool,
)
from keras_pooling.ops.lp import lp_pool
from keras_pooling.ops.pyramid import spatial_pyramid_pool
from keras_pooling.ops.regular import average_pool, max_pool, min_pool, mode_pool
from keras_pooling.ops.roi import multiscale_roi_align, roi_align
from keras_pooling.ops.sequence import sequence_pool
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
    "generalized_mean_pool",
    "global_average_pool",
    "global_max_pool",
    "global_min_pool",
    "lp_pool",
    "max_pool",
    "max_unpool",
    "min_pool",
    "mode_pool",
    "multiscale_roi_align",
    "roi_align",
    "sequence_pool",
    "spatial_pyramid_pool",
]
