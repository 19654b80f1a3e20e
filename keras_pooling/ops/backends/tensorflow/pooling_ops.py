"""TensorFlow's own pooling ops: which windows they take, and how they are called."""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from keras_pooling.ops.core import dtypes
from keras_pooling.ops.core.arrays import Array, Arrays
from keras_pooling.ops.core.windows import Windows
from keras_pooling.ops.core.work import Work
from keras_pooling.ops.engines.portable import exported
from keras_pooling.ops.geometry import stock_windows

_NEVER_OVERHANGS = 4
"""The widest window for which `may_overhang` is always false."""


def supports(work: Work) -> bool:
    """Whether TensorFlow's pooling ops support these windows, and this input once it is widened."""
    windows = work.windows
    fits = dtypes.summed(work.dtype) == "float32" and work.has_usual_axes and not work.is_empty
    fits = fits and windows.divisor is None and not stock_windows.counts_padding(windows)
    padding = stock_windows.named_padding(windows)
    # If windows leave gaps, ONNX Runtime computes a negative amount of "same" padding.
    if padding == "same":
        fits = fits and (windows.static or all(r.stride <= r.window_size for r in windows.rules))
    return fits and padding is not None


def channels_last(pooling: Callable[[Array, Windows], Array], x: Array, windows: Windows) -> Array:
    """Runs `pooling` with channels last, the only layout that TensorFlow's CPU kernels support."""
    if windows.first == 1:
        return pooling(x, windows)
    rank = windows.rank
    y = pooling(tf.transpose(x, [0, *range(2, rank + 2), 1]), windows._replace(first=1))
    return tf.transpose(y, [0, rank + 1, *range(1, rank + 1)])


def pool(xp: Arrays, op: Callable[..., Array], x: Array, windows: Windows) -> Array:
    """`op` is `tf.nn.max_pool` or `tf.nn.avg_pool`."""
    if windows.first == 2:
        return channels_last(lambda x, windows: pool(xp, op, x, windows), x, windows)
    padding = str(stock_windows.named_padding(windows)).upper()
    rules = windows.rules
    sizes, strides = [r.window_size for r in rules], [r.stride for r in rules]
    if windows.rank < 3 or xp.context.compiler == "XLA" or xp.context.for_onnx:
        return op(x, sizes, strides, padding)
    # Pooling 3-D input with 2-D ops works in LiteRT. It also avoids TensorFlow's 3-D gradient on
    # the CPU, which is wrong for ties.
    return exported.by_planes(xp, functools.partial(op, padding=padding), x, windows)


def plain(xp: Arrays, work: Work, x: Array) -> Array:
    return pool(xp, tf.nn.max_pool if work.is_maximum else tf.nn.avg_pool, x, work.windows)


def may_overhang(windows: Windows) -> bool:
    """Whether a "same" window may be longer than an axis and still leave out its last cell.

    Without oneDNN, the gradient of `AvgPool` wrongly treats that cell as part of the window.
    """
    axes: Any = windows.axes
    return stock_windows.named_padding(windows) == "same" and any(
        axis.rule.window_size > max(axis.input_size if axis.static else 0, _NEVER_OVERHANGS)
        for axis in axes
    )
