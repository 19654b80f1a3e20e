"""The commonest value of each regular window, found by comparing its cells in pairs."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from keras_pooling.ops.core import dtypes
from keras_pooling.ops.core.arrays import Array, Arrays, Size
from keras_pooling.ops.core.context import Mode
from keras_pooling.ops.core.windows import Axis
from keras_pooling.ops.engines.portable.slices import Slices

MOST_CELLS = 125
"""The most cells in a window. The limit exists because the time grows with their square."""
_SLAB, _SLAB_IN_NUMPY = 2**25, 2**18
"""An eager call lays out about this many cells side by side at a time. On NumPy the number is small
enough for them to stay in the CPU cache."""


def modes(
    xp: Arrays, x: Array, kept: Array | None, first: int, axes: Sequence[Axis]
) -> tuple[Array, Array | None]:
    """Returns the mode of each window's kept cells, and a mask of the windows that have any.

    A window with no kept cell gives 0. The mask is None if `kept` is None.
    """
    dtype, is_masked, x = xp.dtype(x), kept is not None, xp.ordered(x)
    x, kept, placed = _padded(xp, x, kept, first, axes)
    slabs = [_of_slab(xp, x, kept, first, placed, *rows) for rows in _rows(xp, x, first, placed)]
    y, counts = (xp.concatenate(parts, first) if parts[1:] else parts[0] for parts in zip(*slabs))
    y = xp.from_ordered(y, dtype)
    return (xp.where(counts > 0, y, xp.asarray(0, dtype)), counts > 0) if is_masked else (y, None)


def _padded(
    xp: Arrays, x: Array, kept: Array | None, first: int, axes: Sequence[Any]
) -> tuple[Array, Array | None, list[Slices]]:
    """Pads `x`, and marks the padding as not kept. `kept` is returned as integers, 0 or 1."""
    kept, placed = None if kept is None else xp.cast(kept, _count_type(xp)), []
    for dim, axis in enumerate(axes, first):
        rule, n, m = axis.rule, axis.input_size, axis.output_size
        placed.append(Slices(n, m, rule.window_size, rule.stride, 1, 0))
        before, after = rule.padding_at_any_size if rule.pads else rule.padding(xp, n, m)
        if axis.static:
            after = max(placed[-1].reach - before - n, 0)
        if all(type(cells) is int and cells == 0 for cells in (before, after)):
            continue
        if kept is None:
            shape = [n if 0 <= a - first < len(axes) else 1 for a, n in enumerate(xp.shape(x))]
            kept = xp.broadcast(xp.asarray(1, _count_type(xp)), shape)
        x, kept = (xp.pad(part, dim, before, after, 0) for part in (x, kept))
    return x, kept, placed


def _count_type(xp: Arrays) -> str:
    # Export runtimes cannot add uint8 tensors, so a trace counts in int32.
    return "uint8" if xp.context.mode is Mode.EAGER else "int32"


def _rows(xp: Arrays, x: Array, first: int, axes: Sequence[Slices]) -> list[tuple[int, Size]]:
    """Cuts the windows of the first pooled axis into slabs, each a start and a length."""
    count, shape = axes[0].output_size, xp.shape(x)
    if xp.tracing() or not all(type(size) is int for size in shape):
        return [(0, count)]
    others = (*shape[:first], *(axis.output_size for axis in axes[1:]), *shape[first + len(axes) :])
    cells = math.prod(others) * math.prod(axis.window_size for axis in axes)
    step = max((_SLAB_IN_NUMPY if xp.context.framework == "NumPy" else _SLAB) // max(cells, 1), 1)
    return [(start, min(step, count - start)) for start in range(0, count, step)]


def _of_slab(
    xp: Arrays, x: Array, kept: Array | None, first: int, axes: list[Slices], start: int, rows: Size
) -> tuple[Array, Array]:
    """The modes of a slab, and how often each occurs."""
    taps = list(itertools.product(*(range(axis.window_size) for axis in axes)))
    lengths = [rows, *(axis.output_size for axis in axes[1:])]

    def side_by_side(whole: Array) -> Array:
        parts = []
        for tap, *others in taps:
            part, offsets = whole, (tap + start * axes[0].stride, *others)
            for dim, (axis, offset, length) in enumerate(zip(axes, offsets, lengths), first):
                part = xp.slice(part, dim, offset, length, axis.stride)
            parts.append(part)
        return xp.stack(parts, 0)

    cells, weights = side_by_side(x), None if kept is None else side_by_side(kept)
    counts: Any = 0
    for t in range(len(taps)):
        equals = xp.cast(xp.equal(cells, cells[t]), _count_type(xp))
        counts = counts + (equals if weights is None else equals * weights[t])
    # A cell that is not kept may equal a kept one, and so get the same count. Choosing it does no
    # harm, since it has the same value.
    most = xp.max(counts, 0)
    largest = xp.asarray(dtypes.identity(xp.dtype(x), smallest=True), xp.dtype(x))
    return xp.min(xp.where(xp.equal(counts, most), cells, largest), 0), most
