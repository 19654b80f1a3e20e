"""The axes as the kernels see them, and how they are cut into tiles and bands."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from keras_pooling.ops.core.windows import Axis, Table, Windows
from keras_pooling.ops.engines.numba.kernels.records import SLOTS
from keras_pooling.ops.geometry.sliding import Sliding
from keras_pooling.ops.geometry.tables import host_table, transposed_on_host

LONG_AXIS = 2**14
"""A regular axis of this many cells or more is stored as a `ShortAxis`."""
_MOST_GROWTH = 1.35
"""A tile is not halved along an axis if that multiplies its reads per target by this or more."""
_ROW_BIAS = 0.05
"""A small penalty for halving the last axis, so that rows stay long where all else is equal."""


class ShortAxis(NamedTuple):
    """A shorter axis whose table replaces that of a long regular axis.

    The middle windows of a regular axis differ only by a shift, so the table leaves most out.
    """

    short: Axis
    removed: int = 0
    """How many windows are left out. The axis is `stride` cells shorter for each."""
    stride: int = 0
    window: int = 0
    cell: int = 0
    """The windows that are left out reuse the table entry of `window`. The cells that are left out
    reuse the entries of the `stride` cells from `cell` on."""

    def start(self, window: int) -> int:
        skipped = min(max(window - self.window, 0), self.removed)
        return int(host_table(self.short).start[window - skipped]) + skipped * self.stride


def shorten(axis: Axis) -> ShortAxis:
    rule = axis.rule
    if not isinstance(rule, Sliding) or axis.input_size < LONG_AXIS:
        return ShortAxis(axis)
    # A window that is `margin` or more windows from both ends is not clipped, and overlaps no
    # clipped window.
    margin = 2 * math.ceil(rule.dilated_size / rule.stride) + 1
    removed = axis.output_size - 2 * margin - 1
    if removed <= 0:
        return ShortAxis(axis)
    short = axis._replace(
        input_size=axis.input_size - removed * rule.stride, output_size=axis.output_size - removed
    )
    return ShortAxis(short, removed, rule.stride, margin, int(host_table(short).start[margin]))


class AxisMap(NamedTuple):
    """One axis, from targets to sources. Backward, its table is the transposed one."""

    sources: int = 1
    targets: int = 1
    window_size: int = 1
    """The most sources that any target has."""
    dilation: int = 1
    period: int = 1
    index_stride: int = 0
    table: Table | None = Table(*np.array([[0], [1], [1]], np.int32))
    """None for a runtime table."""
    axis: Axis | None = None
    """None for an axis that is not pooled."""
    shortened: ShortAxis | None = None
    """Set for an axis with a rule. The table is that of its short axis."""

    @property
    def dilated_size(self) -> int:
        return (self.window_size - 1) * self.dilation + 1


def axis_maps(windows: Windows, backward: bool) -> list[AxisMap]:
    made = [AxisMap()] * 3
    for slot, axis, index_stride in zip(SLOTS[windows.rank], windows.axes, windows.index_strides):
        shortened = shorten(axis) if axis.rule else None
        seen, table = axis, shortened and host_table(shortened.short)
        if backward:
            seen, table = (
                transposed_on_host(shortened.short, table)
                if shortened and table
                else (axis.transposed(), None)
            )
        window_size = int(table.count.max()) if table else seen.window_size or seen.input_size
        sizes = axis.input_size, axis.output_size
        sources, targets = sizes[::-1] if backward else sizes
        made[slot] = AxisMap(
            sources,
            targets,
            window_size,
            seen.dilation,
            seen.period,
            index_stride,
            table,
            axis,
            shortened,
        )
    return made


def cells_held(axis: Axis) -> int:
    """The sum of the windows' sizes; for a runtime table, a bound on it."""
    if axis.rule is None:
        return axis.output_size * (axis.window_size or 1)
    shortened = shorten(axis)
    counts = host_table(shortened.short).count
    return int(counts.sum()) + shortened.removed * int(counts[shortened.window])


def reach(axis: AxisMap, length: int) -> float:
    """About how many sources `length` targets have."""
    spacing = axis.sources / axis.targets
    return min(axis.sources, (length - 1) * spacing + max(axis.dilated_size, spacing))


def longest_reach(axis: AxisMap, first: int, stop: int, length: int, backward: bool) -> int:
    """The most sources that any tile of `length` targets has, from `first` to `stop`."""
    if axis.table is None and axis.axis and axis.axis.one_width:
        shortest, longest = axis.axis.steps
        spread = length // shortest + 2 if backward else (length - 1) * longest
        return min(spread + axis.window_size, axis.sources)
    if axis.table is None:
        gapless = axis.axis is not None and axis.axis.shared is not None
        return min(length * axis.window_size, axis.sources) if gapless else axis.sources
    if axis.shortened and axis.shortened.removed:
        assert axis.axis and axis.axis.dilated_size
        stride, dilated_size = axis.shortened.stride, axis.axis.dilated_size
        if backward:
            return min((length + dilated_size) // stride + 1, axis.sources)
        return min((length - 1) * stride + dilated_size, axis.sources)
    start, count = axis.table.start[first:stop], axis.table.count[first:stop]
    edges = np.arange(0, stop - first, length)
    low = np.minimum.reduceat(np.where(count > 0, start, axis.sources), edges)
    ends = np.where(count > 0, start + (count - 1) * axis.dilation + 1, 0)
    return max(int((np.maximum.reduceat(ends, edges) - low).max()), 0)


def fit(axes: Sequence[AxisMap], lengths: Sequence[int], cells: float, run: float) -> list[int]:
    """Halves a tile until it has at most about `cells` sources, and as many targets.

    It stops early if smaller tiles would share too many sources with their neighbours.

    It does not cut rows to fewer than `run` cells while another axis can be halved.
    """
    lengths = list(lengths)
    while max(math.prod(map(reach, axes, lengths)), math.prod(lengths)) > cells:
        costs = []
        for a, (axis, length) in enumerate(zip(axes, lengths)):
            half = (length + 1) // 2
            growth = reach(axis, half) / half / (reach(axis, length) / length)
            if length > 1 and growth < _MOST_GROWTH:
                penalty = _ROW_BIAS + (reach(axis, half) < run) if a == 2 else 0
                costs.append((growth + penalty, a))
        if not costs:
            break
        _, a = min(costs)
        lengths[a] = (lengths[a] + 1) // 2
    return lengths


def _unclipped(axis: Axis) -> tuple[int, int]:
    """The range of the regular windows that no end of the axis clips."""
    size = axis.rule.window_size if isinstance(axis.rule, Sliding) else 0
    shortened = shorten(axis)
    found = np.flatnonzero(host_table(shortened.short).count == size)
    return (int(found[0]), int(found[-1]) + 1 + shortened.removed) if len(found) else (0, 0)


def interior(axis: Axis, backward: bool) -> range:
    """Returns the targets that no end of the axis affects. Vectors along a row compute these.

    Targets that are `step` apart, for the range's `step`, read the same pattern of sources,
    shifted. The range is empty unless the windows are regular and undilated.
    """
    rule = axis.rule
    if not isinstance(rule, Sliding) or rule.dilation > 1:
        return range(0)
    start, (first, stop) = shorten(axis).start, _unclipped(axis)
    if not backward:
        return range(first, stop)
    first += (rule.window_size - 1) // rule.stride
    if first >= stop:
        return range(0)
    end = min(start(stop - 1) + rule.stride, axis.input_size)
    return range(start(first), end, rule.stride)


class Bands(NamedTuple):
    """`copies` consecutive bands with the same table. The first has targets `first` to `stop`."""

    first: int
    stop: int
    copies: int = 1
    source_shift: int = 0
    """The distance between two copies' sources."""


def bands(axis: Axis, backward: bool, wanted: int) -> list[Bands]:
    """Cuts an axis into bands. Regular windows give about `wanted` bands with the same table."""
    targets, rule = axis.input_size if backward else axis.output_size, axis.rule
    if wanted == 1 or not isinstance(rule, Sliding):
        return [Bands(0, targets)]
    start, (first, stop) = shorten(axis).start, _unclipped(axis)
    if first == stop:
        return [Bands(0, targets)]
    unit, shift = 1, rule.stride
    if backward:  # the cells that no clipped or missing window would reach
        first, stop = start(first) + rule.dilated_size - 1, start(stop - 1) + 1
        unit, shift = rule.stride, 1
    if stop - first < 2 * unit:
        return [Bands(0, targets)]
    made = [Bands(0, first)]
    while (units := (stop - first) // unit) > 0:
        length = max(units // wanted, 1)
        count = min(units // length, wanted)
        made.append(Bands(first, first + length * unit, count, length * shift))
        first += length * unit * count
    return [band for band in (*made, Bands(first, targets)) if band.stop > band.first]
