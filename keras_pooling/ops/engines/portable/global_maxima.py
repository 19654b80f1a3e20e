"""Global maxima by the framework's own reduction."""

import math

from keras_pooling.ops.core.arrays import Array, Arrays
from keras_pooling.ops.core.windows import Windows


def _flattened(xp: Arrays, x: Array, windows: Windows) -> Array:
    shape = xp.shape(x)
    return xp.reshape(x, windows.shape(shape, [math.prod(shape[windows.first : windows.stop])]))


def _as_windows(xp: Arrays, y: Array, windows: Windows, like: Array) -> Array:
    return xp.reshape(y, windows.shape(xp.shape(like), windows.output_sizes))


def maxima(xp: Arrays, x: Array, windows: Windows) -> Array:
    cells = _flattened(xp, x, windows)
    return _as_windows(xp, xp.max(cells, windows.first), windows, x)


def winners(xp: Arrays, x: Array, y: Array, windows: Windows) -> Array:
    """Finds the first cell that equals each maximum `y`. If `y` is NaN, the winner is cell 0."""
    hits = _flattened(xp, xp.equal(x, y), windows)
    return _as_windows(xp, xp.module.argmax(hits, windows.first), windows, x)


def scatter_add(xp: Arrays, y: Array, found: Array, windows: Windows) -> Array:
    shape, cells = xp.shape(y), math.prod(windows.input_sizes)
    positions = xp.reshape(xp.arange(cells), (cells, *[1] * (len(shape) - windows.stop)))
    y, found = (_flattened(xp, part, windows) for part in (y, xp.cast(found, xp.index)))
    x = xp.where(xp.equal(positions, found), y, 0)
    return xp.reshape(x, windows.shape(shape, windows.input_sizes))
