"""Adaptive windows: a given number of them, evenly spread over an axis of any length."""

from dataclasses import dataclass

from keras_pooling.ops.core.arguments import argument_error
from keras_pooling.ops.core.arrays import Array, Arrays, Size
from keras_pooling.ops.core.windows import Axis, Table
from keras_pooling.ops.geometry import sliding
from keras_pooling.ops.geometry.sliding import Sliding
from keras_pooling.ops.geometry.tables import runtime_table


@dataclass(frozen=True)
class Adaptive:
    def table(self, xp: Arrays, input_size: Size, output_size: Size) -> Table:
        start = xp.quotients(output_size, input_size, 0, output_size)
        count = xp.quotients(output_size + 1, input_size, output_size - 1, output_size)[1:] - start
        return Table(start, count, count)


def axis(xp: Arrays, size: Size, output_size: int | None) -> Axis:
    """The axis of `output_size` windows. Given None, each cell is a window."""
    if output_size is None:
        return sliding.axes(xp, (Sliding(1, 1),), (size,))[0]
    if type(size) is int:
        quotient, rest = divmod(size, output_size)
        window_size = min(size, quotient + 2) if rest else quotient
        return Axis(Adaptive(), size, output_size, window_size)
    size = xp.require_size(
        size, lambda: argument_error("inputs", "must have a cell on each axis", 0)
    )
    return Axis(Adaptive(), size, output_size, None)


MOST_IN_INT32 = 2**15
"""The most windows whose table can be computed in int32, as `over_stretches` and JAX do."""


def over_stretches(xp: Arrays, kept: Array, output_size: int) -> Array:
    """Makes a runtime table of adaptive windows for each row of the mask `kept`.

    The windows cover the row's stretch: the steps from its first true one to its last. If a row has
    no true step, its stretch is only the last step.
    """
    if xp.context.for_onnx and xp.context.framework == "JAX":
        raise argument_error(
            "follow_mask", "cannot go to ONNX from JAX. Export from TensorFlow", True
        )
    _, n = xp.shape(kept)
    steps, i = xp.cast(xp.arange(n), "int32"), xp.cast(xp.arange(output_size + 1), "int32")
    flags, last = xp.cast(kept, "int32"), xp.asarray(n - 1, "int32")
    first = last - xp.max(flags * (last - steps), 1)
    size = (xp.maximum(xp.max(flags * steps, 1) - first, 0) + 1)[:, None]
    # `i * size` may not fit in int32, so the quotient and the remainder are kept apart.
    whole, rest = first[:, None] + i * (size // output_size), i * (size % output_size)
    start, stop = whole + rest // output_size, whole + (rest + (output_size - 1)) // output_size
    return runtime_table(xp, start[:, :-1], stop[:, 1:] - start[:, :-1])


def runtime_axis(xp: Arrays, size: Size, output_size: int) -> Axis:
    """The axis for the tables of `over_stretches`. A stretch may have any length up to `size`."""
    size = axis(xp, size, output_size).input_size
    window_size = min(size, size // output_size + 2) if type(size) is int else None
    return Axis(None, size, output_size, window_size, repeats=True)
