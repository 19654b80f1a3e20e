"""Regular windows as strided slices of a padded axis.

Compilers fuse slices, and the gradient of a slice is a padding. The gradient of a gather is a
scatter, which is slow and, on a GPU, not deterministic.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from keras_pooling.ops.core.arrays import Array, Arrays, Size
from keras_pooling.ops.core.context import Context
from keras_pooling.ops.core.host import HOST
from keras_pooling.ops.core.windows import Axis
from keras_pooling.ops.geometry.sliding import Sliding
from keras_pooling.ops.geometry.tables import along

State: TypeAlias = tuple[Array, ...]
Join: TypeAlias = Callable[[State, State, Array | None], State]
"""`join(earlier, later, all_padding)` merges two runs of cells. The mask marks where `earlier`
holds only padding."""

UNROLLED = 8
"""Windows up to this many cells are read cell by cell."""
_MOST_GROWTH, _SMALL_PADDING = 4, 256
"""Slices are used only if padding makes an axis at most 4 times as long, plus 256 cells."""


class Slices(NamedTuple):
    """Regular windows on an axis that starts with `before` cells of padding.

    Window `i` holds the cells `i * stride + tap * dilation` of the padded axis.
    """

    input_size: Size
    output_size: Size
    window_size: int
    stride: int
    dilation: int
    before: Size

    @property
    def dilated_size(self) -> int:
        return (self.window_size - 1) * self.dilation + 1

    @property
    def reach(self) -> Size:
        """The number of cells from the start of the first window to the end of the last."""
        return (self.output_size - 1) * self.stride + self.dilated_size

    @property
    def overlap(self) -> int:
        """How many windows may reach over one cell."""
        return math.ceil(self.dilated_size / self.stride)


def prefers_slices(context: Context, static: bool = True) -> bool:
    """Whether to read regular windows as slices. `static` says whether the size is known."""
    if context.framework == "torch":
        # In `torch.jit`, `take` fixes the trace to the input's sizes. `torch.export` allows no new
        # guard on a dynamic size.
        return context.compiler != "torch.jit" and (static or context.compiler != "torch.export")
    # LiteRT would turn a padding of -inf into a number.
    return not context.may_be_converted if context.framework in ("TensorFlow", "Keras") else static


def as_slices(xp: Arrays, axis: Axis) -> Slices | None:
    """The axis as slices, if it is regular and needs little padding."""
    rule, n, m = axis.rule, axis.input_size, axis.output_size
    if not (isinstance(rule, Sliding) and takes_slices(xp.context, axis)):
        return None
    if not axis.static:
        return Slices(n, m, rule.window_size, rule.stride, rule.dilation, rule.padding(xp, n, m)[0])
    return of_known_size(axis)


def takes_slices(context: Context, axis: Axis) -> bool:
    rule, n = axis.rule, axis.input_size
    if not (isinstance(rule, Sliding) and prefers_slices(context, axis.static)):
        return False
    if not axis.static:
        return max(rule.dilated_size, rule.stride) <= _SMALL_PADDING
    return of_known_size(axis).reach <= _MOST_GROWTH * n + _SMALL_PADDING


def of_known_size(axis: Any) -> Slices:
    rule, n, m = axis.rule, axis.input_size, axis.output_size
    # A tap is a position within a window. Taps that are padding in every window are left out.
    before, _ = rule.padding(HOST, n, m)
    first = max(before - (m - 1) * rule.stride, 0) // rule.dilation
    taps = min(rule.window_size, (before + n - 1) // rule.dilation + 1) - first
    sliced = Slices(n, m, taps, rule.stride, rule.dilation, before - first * rule.dilation)
    return sliced._replace(stride=sliced.dilated_size) if m == 1 else sliced


def _padded_to(
    xp: Arrays, x: Array, dim: int, before: Size, size: Size, total: Size, fill: Any
) -> Array:
    """Puts `before` cells of padding in front of `size` cells, and pads or cuts to `total`."""
    after = xp.non_negative(total - before - size)
    if not all(type(amount) is int and amount == 0 for amount in (before, after)):
        x = xp.pad(x, dim, before, after, fill)
    return xp.slice(x, dim, 0, total)


def reduce(
    xp: Arrays, state: State, dim: int, axis: Slices, fills: Sequence[Any], join: Join
) -> State:
    """Joins each window's cells in order. `fills` are the values that change no result."""
    stride, dilation, ndim = axis.stride, axis.dilation, len(state[0].shape)
    runs = tuple(
        _padded_to(xp, x, dim, axis.before, axis.input_size, axis.reach, fill)
        for x, fill in zip(state, fills)
    )

    def strided(runs: State, first: int, count: Size, every: int) -> State:
        return tuple(xp.slice(x, dim, first, count, every) for x in runs)

    def all_padding(count: Size, spacing: int, last: int) -> Array | None:
        """Marks the runs that end before the input starts. The first run ends at `last`."""
        if type(axis.before) is int and axis.before <= last:
            return None
        return along(xp, xp.arange(count) * spacing + last < axis.before, dim, ndim)

    if axis.window_size <= UNROLLED:
        total = strided(runs, 0, axis.output_size, stride)
        # A slice may be a view of the input, so it is padded by zero cells to force a copy.
        if axis.window_size == 1:
            return tuple(xp.pad(x, dim, 0, 0, fill) for x, fill in zip(total, fills))
        for tap in range(1, axis.window_size):
            later = strided(runs, tap * dilation, axis.output_size, stride)
            total = join(total, later, all_padding(axis.output_size, stride, (tap - 1) * dilation))
        return total
    # A window is split into runs of 1, 2, 4... cells, one for each set bit of its size, with the
    # longest run first. `runs` has the results for the runs of `width` cells that start at
    # multiples of `spacing`.
    total, width, spacing = (), 1, 1
    while True:
        if axis.window_size & width:
            first = axis.window_size // (2 * width) * (2 * width) * dilation
            run = strided(runs, first // spacing, axis.output_size, stride // spacing)
            last = first + (width - 1) * dilation
            total = join(run, total, all_padding(axis.output_size, stride, last)) if total else run
        if 2 * width > axis.window_size:
            return total
        wider = math.gcd(stride, 2 * width * dilation)
        count = (axis.reach - (2 * width - 1) * dilation - 1) // wider + 1
        halves = (
            strided(runs, at // spacing, count, wider // spacing) for at in (0, width * dilation)
        )
        runs = join(next(halves), next(halves), all_padding(count, wider, (width - 1) * dilation))
        width, spacing = 2 * width, wider


def unfold(xp: Arrays, x: Array, dim: int, axis: Slices) -> Array:
    """Splits `dim` into windows and their cells. Padding is 0."""
    shape, width = xp.shape(x), 1
    blocks = axis.output_size + 2 ** (axis.overlap - 1).bit_length() - 1

    def shaped(x: Array) -> Array:
        return xp.reshape(x, (*shape[:dim], blocks, width * axis.stride, *shape[dim + 1 :]))

    x = shaped(_padded_to(xp, x, dim, axis.before, axis.input_size, blocks * axis.stride, 0))
    while width < axis.overlap:  # each block is joined to the block `width` further on
        blocks = blocks - width
        halves = [xp.slice(x, dim, at, blocks) for at in (0, width)]
        width *= 2
        x = shaped(xp.stack(halves, dim + 1))
    return xp.slice(x, dim + 1, 0, axis.window_size, axis.dilation)


def windows_over(xp: Arrays, y: Array, dim: int, axis: Slices) -> Iterator[Array]:
    """Yields `axis.overlap` arrays, each with the value of one window for every cell.

    They are the windows that may hold the cell, in order. A window that does not exist gives 0.
    """
    shape, stride = xp.shape(y), axis.stride
    blocks = (axis.before + axis.input_size + (stride - 1)) // stride
    y = _padded_to(xp, y, dim, axis.overlap - 1, axis.output_size, blocks + axis.overlap - 1, 0)
    for first in range(axis.overlap):
        x = xp.reshape(
            xp.slice(y, dim, first, blocks), (*shape[:dim], blocks, 1, *shape[dim + 1 :])
        )
        x = xp.broadcast(x, (*shape[:dim], blocks, stride, *shape[dim + 1 :]))
        x = xp.reshape(x, (*shape[:dim], blocks * stride, *shape[dim + 1 :]))
        yield xp.slice(x, dim, axis.before, axis.input_size)


def sum_transpose(xp: Arrays, y: Array, dim: int, axis: Any) -> Array:
    """For each cell, the sum of the windows that hold it. The sizes have to be known."""
    phases, terms = (np.arange(axis.input_size) + axis.before) % axis.stride, []
    for back, x in zip(reversed(range(axis.overlap)), windows_over(xp, y, dim, axis)):
        offsets = phases + back * axis.stride
        held = (offsets < axis.dilated_size) & (offsets % axis.dilation == 0)
        terms.append(x if held.all() else xp.where(along(xp, held, dim, len(y.shape)), x, 0))
    return sum(terms[1:], terms[0])
