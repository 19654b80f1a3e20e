"""Reduces windows as TensorFlow does: they may span channels, and integer means are truncated."""

from collections.abc import Sequence
from typing import NamedTuple

from keras_pooling.ops.core import dtypes
from keras_pooling.ops.core.arrays import Array
from keras_pooling.ops.core.windows import Axis, Draw, Windows
from keras_pooling.ops.engines.portable.gathers import unfold
from keras_pooling.ops.geometry.tables import along, tables_of
from keras_pooling.ops.inputs import entry


class Stage(NamedTuple):
    """One pooling step: the windows over consecutive axes, starting at axis `first`."""

    first: int
    axes: tuple[Axis, ...]
    runtime_tables: Sequence[Array] = ()
    draw: Draw | None = None


def reduce(source: entry.Input, stages: Sequence[Stage], average: bool) -> Array:
    x = source.x
    if average and source.xp.dtype(x) in dtypes.INTEGERS:
        return _truncated_mean(source, stages)
    # The last axes are pooled first, so that a tie goes to the first maximum in row-major order.
    for first, axes, runtime_tables, draw in sorted(stages, key=lambda stage: -stage.first):
        part = source._replace(x=x, first=first)
        x = (part.average if average else part.maximum)(axes, runtime_tables, draw)
    return x


def _truncated_mean(source: entry.Input, stages: Sequence[Stage]) -> Array:
    """Averages in integer arithmetic. The kernels would sum in floats, which round above 2**24."""
    xp, ndim = source.xp, len(source.shape)
    total, cells = xp.cast(source.x, xp.index), 1
    for first, axes, runtime_tables, draw in stages:
        tables = tables_of(xp, Windows(first, axes, draw=draw), runtime_tables)
        for dim, (axis, table) in enumerate(zip(axes, tables), first):
            taken, in_window = unfold(xp, total, dim, axis, table)
            total = xp.sum(xp.where(in_window, taken, 0), dim + 1)
            cells = along(xp, table.count, dim, ndim, xp.index) * cells
    magnitude = abs(total) // cells
    return xp.cast(xp.where(total < 0, -magnitude, magnitude), xp.dtype(source.x))
