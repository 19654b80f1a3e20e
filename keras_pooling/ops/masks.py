"""The steps that make a masked cell count for nothing. These ops are not public.

`kept` holds bools, and is shaped as the input with one channel.
"""

import math
from typing import Any

from keras_pooling.ops import entry
from keras_pooling.ops.core import dtypes
from keras_pooling.ops.core.arrays import Array
from keras_pooling.ops.geometry.tables import along


@entry.op
def filled(x: Array, kept: Array, value: float = 0) -> Array:
    """`x` with `value` in its masked cells."""
    # In ONNX, Keras's own `where` would turn an infinity that it does not select into NaN.
    _, xp, x = entry.read(x, "a layer")
    return xp.where(kept, x, bool(value) if xp.dtype(x) == "bool" else value)


@entry.op
def steps_left(kept: Array, dim: int) -> Array:
    """For each kept step, the number of steps from it to the end; 0 for a masked one.

    Its maximum over a window tells whether the window has a kept step, and which is the first.
    """
    _, xp, kept = entry.read(kept, "a layer")
    steps = xp.shape(kept)[dim]
    return xp.cast(kept, "int32") * along(xp, steps - xp.arange(steps), dim, 3, "int32")


@entry.op
def finish_maxima(x: Array, left: Array, dim: int, y: Array, indices: Array | None = None) -> Any:
    """Corrects the maxima `y` of `x`, which were taken with the lowest value in its masked steps.

    If a window's kept steps are all as low as that, a masked step may have won, though the first
    kept one is due the index and the gradient. `left` holds each window's maximum of `steps_left`.
    """
    _, xp, x = entry.read(x, "a layer")
    shape, lowest = xp.shape(x), dtypes.lowest(xp.dtype(x))
    first_kept = xp.asarray(shape[dim], "int32") - xp.maximum(left, 1)
    if indices is not None:
        indices = xp.where(xp.both(xp.equal(y, lowest), left > 0), first_kept, indices)
    if lowest == -math.inf:
        rows = xp.reshape(first_kept, (shape[0], xp.shape(left)[dim]))
        y = xp.where(y <= lowest, xp.take(x, rows, dim), y)
    y = filled(y, left > 0)
    return y if indices is None else (y, indices)
