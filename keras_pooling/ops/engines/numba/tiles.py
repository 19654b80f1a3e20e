"""The geometry that kernels see: three axes, each a table from targets to sources, cut in tiles.

Forward, targets are windows and sources are cells. Backward they swap, and the table is transposed.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from keras_pooling.ops.core.windows import Axis, Table, Windows
from keras_pooling.ops.geometry.sliding import Sliding
from keras_pooling.ops.geometry.tables import transposed


class Line(NamedTuple):
    """One axis. Its arrays have a row for each sample, or a single one for all."""

    start: np.ndarray
    taps: np.ndarray
    """For each target, its first source and their number."""
    origin: np.ndarray
    """For each window, its first cell."""
    scale: np.ndarray
    """For each window, its divisor; backward, the reciprocal."""
    tiles: np.ndarray
    """For each tile, the range of its targets and then that of their sources."""
    sources: int
    targets: int
    span: int
    step: int
    period: int
    radix: int
    """What a label counts for each cell of this axis."""


class Box(NamedTuple):
    """Where a tile's elements lie: element `(i, j, k)` is at `offset + (i, j, k) . strides`."""

    offset: int
    strides: tuple[int, int, int]


_ZERO, _ONE = np.zeros((1, 1), np.int32), np.ones((1, 1), np.int32)
UNIT = Line(_ZERO, _ONE, _ZERO, np.ones((1, 1)), np.array([[0, 1, 0, 1]]), 1, 1, 1, 1, 1, 0)
SLOTS = {1: (2,), 2: (0, 2), 3: (0, 1, 2)}
"""Which of the three axes the pooled ones are. In 2-D, `separable` can skip the middle one."""


def _rows(values: np.ndarray, dtype: type) -> np.ndarray:
    return np.ascontiguousarray(values, dtype).reshape(-1, values.shape[-1])


def lines(windows: Windows, tables: Sequence[Table], backward: bool, scaled: bool) -> list[Line]:
    """The three axes, with no tiles yet."""
    made = [UNIT] * 3
    for a, (axis, table) in enumerate(zip(windows.axes, tables)):
        origin = scale = _rows(table.start, np.int32)
        if scaled:
            divisor = _rows(table.divisor, np.float64)
            if windows.divisor is not None:
                divisor = np.full_like(divisor, 1 if a else windows.divisor)
            scale = 1 / divisor if backward else divisor
        if backward:
            axis, table = transposed(axis, table)
        start, count = _rows(table.start, np.int32), _rows(table.count, np.int32)
        made[SLOTS[windows.rank][a]] = Line(
            *(start, count, origin, scale if scaled else UNIT.scale, UNIT.tiles),
            *(axis.size, axis.length, int(count.max()), axis.dilation, axis.period),
            windows.radices[a],
        )
    return made


def cut(line: Line, length: int, first: int = 0, stop: int | None = None) -> Line:
    """The line with its targets from `first` to `stop` in tiles of `length`."""
    stop = line.targets if stop is None else stop
    if line is UNIT or length >= stop - first == line.targets:
        return line._replace(tiles=np.array([[0, line.targets, 0, line.sources]]))
    edges = np.arange(first, stop, length)
    start, count = line.start[:, first:stop], line.taps[:, first:stop]
    low = np.where(count > 0, start, line.sources).min(0)
    high = np.where(count > 0, start + (count - 1) * line.step + 1, 0).max(0)
    low, high = np.minimum.reduceat(low, edges - first), np.maximum.reduceat(high, edges - first)
    tiles = edges, np.minimum(edges + length, stop), np.minimum(low, high), high
    return line._replace(tiles=np.stack(tiles, 1).astype(np.int64))


def reach(line: Line, length: int) -> float:
    """About how many sources `length` targets have."""
    spacing = line.sources / line.targets
    extent = max((line.span - 1) * line.step + 1, spacing)
    return min(line.sources, (length - 1) * spacing + extent)


def fit(axes: Sequence[Line], lengths: Sequence[int], cells: float, run: float) -> list[int]:
    """Halves a tile until it holds about `cells` sources and targets, or neighbours share too many.

    Rows stay at least `run` cells long while another axis can give way.
    """
    lengths = list(lengths)
    while max(math.prod(map(reach, axes, lengths)), math.prod(lengths)) > cells:
        costs = []
        for a, (line, length) in enumerate(zip(axes, lengths)):
            half = (length + 1) // 2
            growth = reach(line, half) / half / (reach(line, length) / length)
            if length > 1 and growth < 1.35:
                costs.append((growth + (a == 2) * (0.05 + (reach(line, half) < run)), a))
        if not costs:
            break
        a = min(costs)[1]
        lengths[a] = (lengths[a] + 1) // 2
    return lengths


def _whole(axis: Axis, table: Table) -> tuple[int, int]:
    """The range of the regular windows that no end of the axis clips."""
    size = axis.rule.size if isinstance(axis.rule, Sliding) else 0
    found = np.flatnonzero(table.count == size)
    return (int(found[0]), int(found[-1]) + 1) if len(found) else (0, 0)


def interior(axis: Axis, table: Table, backward: bool) -> range:
    """The targets that have the same taps, shifted, as those a step of the range away.

    It is empty unless the windows are regular and undilated.
    """
    rule, (first, stop) = axis.rule, _whole(axis, table)
    if not isinstance(rule, Sliding) or rule.dilation > 1:
        return range(0)
    if not backward:
        return range(first, stop)
    first += (rule.size - 1) // rule.stride
    if first >= stop:
        return range(0)
    end = min(int(table.start[stop - 1]) + rule.stride, axis.size)
    return range(int(table.start[first]), end, rule.stride)


class Bands(NamedTuple):
    """Targets from `first` to `stop`, and `copies` of them that have the same table."""

    first: int
    stop: int
    copies: int = 1
    source_shift: int = 0
    """The distance between two copies' sources."""


def bands(axis: Axis, table: Table, backward: bool, wanted: int) -> list[Bands]:
    """Covers an axis with bands, which for regular windows repeat about `wanted` times."""
    targets, rule = axis.size if backward else axis.length, axis.rule
    first, stop = _whole(axis, table)
    if wanted == 1 or not isinstance(rule, Sliding) or first == stop:
        return [Bands(0, targets)]
    unit, shift = 1, rule.stride
    if backward:  # the cells that no clipped or missing window would reach
        first, stop = int(table.start[first]) + rule.extent - 1, int(table.start[stop - 1]) + 1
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
