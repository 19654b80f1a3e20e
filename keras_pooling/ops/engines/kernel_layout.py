"""How the planners of the CPU and the GPU kernels see a tensor.

To a kernel, a tensor is (planes, pooled axes, channels). The kernel computes *targets* from
*sources*. Forward, the targets are windows and the sources cells; backward, they swap.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from keras_pooling.ops.core import dtypes
from keras_pooling.ops.core.primitives import Primitive
from keras_pooling.ops.core.windows import Windows

LONGEST_FLOAT32_SUM = 1024
"""A sum of more terms than this is taken in float64, since float32 would lose accuracy."""


class Layout(NamedTuple):
    samples: int
    """How many samples have windows of their own: the batch size, or 1."""
    planes: int
    """The product of the axes before the pooled ones, divided by `samples`."""
    channels: int
    """The product of the axes after the pooled ones."""


def layout(windows: Windows, shape: Sequence[int], samples: Sequence[int]) -> Layout:
    """`samples` has the number of rows of each runtime table."""
    most = max(samples, default=1)
    planes = math.prod(shape[: windows.first])
    return Layout(most, planes // most, math.prod(shape[windows.stop :]))


def operation(primitive: Primitive, windows: Windows, dtype: str) -> str:
    """Names the operation that merges a target's sources. "nanmax" and "nanmin" skip NaN."""
    if primitive.derivative is primitive:
        return primitive.name.lower()
    extremum = "min" if windows.smallest else "max"
    return f"nan{extremum}" if windows.skip_nans and dtype in dtypes.FLOATS else extremum


def sum_type(source: str, target: str, terms: int, longest_run: int | None = None) -> str:
    """Returns the type in which to add `terms` values.

    `longest_run` is the most values that are added into one running total. It defaults to `terms`.
    """
    if target == "int64":
        return target
    is_rounded = (
        source not in dtypes.FLOATS and dtypes.sum_bits(source, terms) > dtypes.PRECISION["float32"]
    )
    drifts = (longest_run or terms) > LONGEST_FLOAT32_SUM
    return "float64" if "float64" in (source, target) or is_rounded or drifts else "float32"
