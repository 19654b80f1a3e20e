"""Regular windows as strided slices of a padded axis.

Compilers fuse slices, and a slice's gradient is a padding. A gather's is a scatter, which is slow
and, on a GPU, not repeatable.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from keras_pooling.ops.core.arrays import Array, Arrays, Size
from keras_pooling.ops.core.host import HOST
from keras_pooling.ops.core.windows import Axis
from keras_pooling.ops.geometry.sliding import Sliding
from keras_pooling.ops.geometry.tables import along

State: TypeAlias = tuple[Array, ...]
Join: TypeAlias = Callable[[State, State, Array | None], State]
"""`join(earlier, later, void)` merges two runs of cells. Where `void`, `earlier` is all padding."""

UNROLLED = 8
"""Windows up to this many cells are read cell by cell."""
_MOST_GROWTH, _ALWAYS_MODEST = 4, 256
"""Padding may make an axis so many times as long, and add so many cells to any."""


class Slide(NamedTuple):
    """Window `i` is the cells `i * stride + tap * dilation` of an axis with `before` in front."""

    size: Size
    length: Size
    taps: int
    stride: int
    dilation: int
    before: Size

    @property
    def extent(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    @property
    def reach(self) -> Size:
        """The cells from the first window's first to the last window's last."""
        return (self.length - 1) * self.stride + self.extent

    @property
    def overlap(self) -> int:
        """How many windows may reach over one cell."""
        return math.ceil(self.extent / self.stride)


def slide_of(xp: Arrays, axis: Axis) -> Slide | None:
    """The axis as slices, if it is regular and needs little padding."""
    rule, n, m = axis.rule, axis.size, axis.length
    if not isinstance(rule, Sliding) or not xp.slices(axis.static):
        return None
    if not axis.static:
        if max(rule.extent, rule.stride) > _ALWAYS_MODEST:
            return None
        return Slide(n, m, rule.size, rule.stride, rule.dilation, rule.padding(xp, n, m)[0])
    # Taps that no window has inside the input are left out.
    before, _ = rule.padding(HOST, n, m)
    first = max(before - (m - 1) * rule.stride, 0) // rule.dilation
    taps = min(rule.size, (before + n - 1) // rule.dilation + 1) - first
    slide = Slide(n, m, taps, rule.stride, rule.dilation, before - first * rule.dilation)
    if m == 1:
        slide = slide._replace(stride=slide.extent)
    return slide if slide.reach <= _MOST_GROWTH * n + _ALWAYS_MODEST else None


def _fitted(
    xp: Arrays, x: Array, dim: int, before: Size, size: Size, total: Size, fill: Any
) -> Array:
    """`x`, whose axis has `size` cells, after `before` cells of padding and `total` long."""
    after = xp.positive(total - before - size)
    if not all(type(amount) is int and amount == 0 for amount in (before, after)):
        x = xp.pad(x, dim, before, after, fill)
    return xp.slice(x, dim, 0, total)


def fold(
    xp: Arrays, state: State, dim: int, slide: Slide, fills: Sequence[Any], join: Join
) -> State:
    """Joins each window's cells in order. `fills` are the values that change no result."""
    stride, dilation, ndim = slide.stride, slide.dilation, len(state[0].shape)
    runs = tuple(
        _fitted(xp, x, dim, slide.before, slide.size, slide.reach, fill)
        for x, fill in zip(state, fills)
    )

    def picked(runs: State, first: int, count: Size, every: int) -> State:
        return tuple(xp.slice(x, dim, first, count, every) for x in runs)

    def void(count: Size, spacing: int, last: int) -> Array | None:
        """Which of these runs end in front of the input, if the first ends at `last`."""
        if type(slide.before) is int and slide.before <= last:
            return None
        return along(xp, xp.arange(count) * spacing + last < slide.before, dim, ndim)

    if slide.taps <= UNROLLED:
        total = picked(runs, 0, slide.length, stride)
        if slide.taps == 1:  # a slice may be a view of the input, and padding makes a copy
            return tuple(xp.pad(x, dim, 0, 0, fill) for x, fill in zip(total, fills))
        for tap in range(1, slide.taps):
            later = picked(runs, tap * dilation, slide.length, stride)
            total = join(total, later, void(slide.length, stride, (tap - 1) * dilation))
        return total
    # Runs of 1, 2, 4... cells make up a window by the binary digits of its size, the short ones
    # last. `runs` has those of `width` cells, at every `spacing` cells.
    total, width, spacing = (), 1, 1
    while True:
        if slide.taps & width:
            first = slide.taps // (2 * width) * (2 * width) * dilation
            run = picked(runs, first // spacing, slide.length, stride // spacing)
            last = first + (width - 1) * dilation
            total = join(run, total, void(slide.length, stride, last)) if total else run
        if 2 * width > slide.taps:
            return total
        wider = math.gcd(stride, 2 * width * dilation)
        count = (slide.reach - (2 * width - 1) * dilation - 1) // wider + 1
        halves = (
            picked(runs, at // spacing, count, wider // spacing) for at in (0, width * dilation)
        )
        runs = join(next(halves), next(halves), void(count, wider, (width - 1) * dilation))
        width, spacing = 2 * width, wider


def unfold(xp: Arrays, x: Array, dim: int, slide: Slide) -> Array:
    """Splits `dim` into windows and their cells. Padding is 0."""
    shape, width = xp.shape(x), 1
    blocks = slide.length + 2 ** (slide.overlap - 1).bit_length() - 1

    def shaped(x: Array) -> Array:
        return xp.reshape(x, (*shape[:dim], blocks, width * slide.stride, *shape[dim + 1 :]))

    x = shaped(_fitted(xp, x, dim, slide.before, slide.size, blocks * slide.stride, 0))
    while width < slide.overlap:  # each block takes in as many of its followers again
        blocks = blocks - width
        halves = [xp.slice(x, dim, at, blocks) for at in (0, width)]
        width *= 2
        x = shaped(xp.stack(halves, dim + 1))
    return xp.slice(x, dim + 1, 0, slide.taps, slide.dilation)


def windows_over(xp: Arrays, y: Array, dim: int, slide: Slide) -> Iterator[Array]:
    """For each cell, the `overlap` windows up to its last, in turn. A missing one is 0."""
    shape, stride = xp.shape(y), slide.stride
    blocks = (slide.before + slide.size + (stride - 1)) // stride
    y = _fitted(xp, y, dim, slide.overlap - 1, slide.length, blocks + slide.overlap - 1, 0)
    for first in range(slide.overlap):
        x = xp.reshape(
            xp.slice(y, dim, first, blocks), (*shape[:dim], blocks, 1, *shape[dim + 1 :])
        )
        x = xp.broadcast(x, (*shape[:dim], blocks, stride, *shape[dim + 1 :]))
        x = xp.reshape(x, (*shape[:dim], blocks * stride, *shape[dim + 1 :]))
        yield xp.slice(x, dim, slide.before, slide.size)


def spread(xp: Arrays, y: Array, dim: int, slide: Any) -> Array:
    """For each cell, the sum of the windows that hold it. The sizes have to be known."""
    phases, terms = (np.arange(slide.size) + slide.before) % slide.stride, []
    for back, x in zip(reversed(range(slide.overlap)), windows_over(xp, y, dim, slide)):
        offsets = phases + back * slide.stride
        held = (offsets < slide.extent) & (offsets % slide.dilation == 0)
        terms.append(x if held.all() else xp.where(along(xp, held, dim, len(y.shape)), x, 0))
    return sum(terms[1:], terms[0])
