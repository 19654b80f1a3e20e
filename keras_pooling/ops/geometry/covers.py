"""For each cell, the windows over it. Gradients gather from these, so that none scatters."""

import math
from dataclasses import dataclass

import numpy as np

from keras_pooling.ops.core.arrays import Array, Arrays, Size
from keras_pooling.ops.core.host import HOST
from keras_pooling.ops.core.windows import Axis, Table
from keras_pooling.ops.geometry.sliding import Sliding
from keras_pooling.ops.geometry.tables import namespace, transposed


@dataclass(frozen=True)
class Covers:
    """The transposed table of regular windows, at sizes that a trace leaves open."""

    rule: Sliding
    period: int

    def table(self, xp: Arrays, size: Size, length: Size) -> Table:
        """Of `length` cells under `size` windows. A count may be 0."""
        rule, period = self.rule, self.period
        cells = xp.arange(length) + rule.padding(xp, length, size)[0]
        first = (xp.maximum(cells - (rule.extent - 1), 0) + (rule.stride - 1)) // rule.stride
        stop = xp.minimum(cells // rule.stride + 1, size)
        if rule.dilation > 1:
            # Of the windows that reach over a cell, one in `period` has a tap on it, or none has.
            phases = np.full(rule.dilation, -1)
            phases[np.arange(period) * rule.stride % rule.dilation] = np.arange(period)
            phase = xp.take(xp.asarray(phases, xp.index), cells % rule.dilation, 0)
            first = first + (phase + period - first % period) % period
            stop = xp.where(phase < 0, first, stop)
        count = (xp.maximum(stop - first, 0) + (period - 1)) // period
        return Table(xp.minimum(first, size - 1), count, count)


def covering(xp: Arrays, axis: Axis, table: Table) -> tuple[Axis, Table, Array | None]:
    """`transposed` for any table, but a cell that no window holds is given one.

    Also returns which cells are really held, or None if all are.
    """
    ip = namespace(xp, table.start)
    if ip is HOST and table.start.ndim == 1:
        flipped, (start, count, _) = transposed(axis, table)
    elif isinstance(axis.rule, Sliding):
        rule = Covers(axis.rule, axis.period)
        span = math.ceil(axis.rule.extent / (axis.rule.stride * axis.period))
        flipped = Axis(rule, axis.length, axis.size, span, axis.period)
        start, count, _ = rule.table(xp, axis.length, axis.size)
    else:
        cells = ip.cast(ip.arange(axis.size), "int32")
        first, stop = (ip.cast(row, "int32") for row in (table.start, table.start + table.count))
        ended = ip.rank_in(stop, cells)
        start = ip.minimum(ended, ip.asarray(axis.length - 1, ip.dtype(ended)))
        flipped, count = axis.flipped(), ip.rank_in(first, cells) - ended
        if axis.overlap is not None:
            flipped = flipped._replace(span=axis.overlap.most(xp, axis.size, axis.length))
    if axis.shared is not None or (ip is HOST and count.all()):
        return flipped, Table(start, count, count), None
    filled = ip.maximum(count, 1)
    return flipped, Table(start, filled, filled), count > 0
