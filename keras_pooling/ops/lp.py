"""Lp pooling."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_pooling.ops import backends
from keras_pooling.ops.core import arguments, dtypes
from keras_pooling.ops.core.arguments import Padding, Sizes
from keras_pooling.ops.core.arrays import Array, ArrayT
from keras_pooling.ops.core.primitives import Primitive
from keras_pooling.ops.core.windows import Windows
from keras_pooling.ops.engines.portable import exported
from keras_pooling.ops.engines.portable.norms import norms
from keras_pooling.ops.geometry import sliding
from keras_pooling.ops.inputs import entry, masks

_LARGEST_EXPONENT = 2**60
"""Above this exponent, the norm of any possible window rounds to its largest magnitude."""


def _exponent(p: Any) -> float:
    """Reads `p` as a number. It raises for a tensor whose gradient is being recorded."""
    if hasattr(p, "dtype") and getattr(p, "trainable", True):
        backend, tensor = backends.adopt(p)
        if backend.arrays(tensor).needs_gradient(tensor):
            rule = "gets no gradient, so it must be a number while one is being recorded"
            raise arguments.argument_error("p", rule, p, TypeError)
    return arguments.exponent(p)


@entry.op
def lp_pool(
    inputs: ArrayT | Sequence[Any],
    pool_size: Sizes,
    strides: Sizes | None = None,
    padding: Padding = "valid",
    data_format: str | None = "channels_last",
    *,
    p: float = 2,
    dilation_rate: Sizes = 1,
    ceil_mode: bool = False,
    axes: Sizes | None = None,
    mask: Any = None,
) -> ArrayT:
    """The norm `sum(abs(x) ** p) ** (1 / p)` of each window, with no intermediate overflow.

    Args:
        inputs: An array with a batch axis, 1 to 3 spatial axes and a channel axis.
        pool_size: Cells in a window.
        strides: Distance between windows. `None` means `pool_size`.
        padding: As in `max_pool`.
        data_format: `"channels_last"`, `"channels_first"`, or `None` for Keras's setting.
        p: Any number above 0, or infinity for the largest magnitude.
        dilation_rate: Distance between the cells of a window.
        ceil_mode: As in `max_pool`.
        axes: As in `max_pool`.
        mask: As in `max_pool`.

    Returns:
        The norms, in the input's type if that is a float and otherwise in float32. The gradient
        of a window of zeros is 0.

    Example:
        >>> import numpy as np
        >>> from keras_pooling import ops
        >>> ops.lp_pool(np.array([3.0, -4.0]).reshape(1, 2, 1), 2).item()
        5.0
    """
    source = entry.spatial(inputs, data_format, "LpPooling", axes)
    xp, p = source.xp, _exponent(p)
    rules = sliding.rules(source.rank, pool_size, strides, padding, dilation_rate, ceil_mode)
    dtype = dtypes.averaged(xp.dtype(source.x))
    x = xp.cast(source.x, dtypes.widened(dtype))
    if (kept := masks.read(source, mask, with_axes=axes is not None)) is not None:
        x = exported.zeroed(xp, x, kept)
    windows = Windows(source.first, source.sliding_axes(rules, padding))

    def run(primitive: Primitive, x: Array, windows: Windows) -> Array:
        return source._replace(x=x).reduced(primitive, windows, ())

    with np.errstate(all="ignore"):
        if p == 2 and xp.dtype(x) == "float32":
            y = run(Primitive.NORM, x, windows)
        elif p != 1 and p <= _LARGEST_EXPONENT:
            y = norms(xp, x, windows, p, functools.partial(run, Primitive.MAX))
        else:
            # `where` replaces `abs`, whose gradient is 1 at 0 on JAX, and on TensorFlow is NaN at a
            # NaN cell even if no window holds it. A graph that may be converted keeps `abs`,
            # because a quantiser would clip the input of `where` to the range of its result.
            x = (
                abs(x)
                if xp.context.may_be_converted
                else xp.where(x < 0, -x, xp.where(xp.equal(x, 0), 0, x))
            )
            magnitudes = source._replace(x=x)
            y = (
                magnitudes.average(windows.axes, divisor=1)
                if p == 1
                else magnitudes.maximum(windows.axes)
            )
        return source.with_callers_axes(xp.cast(y, dtype))
