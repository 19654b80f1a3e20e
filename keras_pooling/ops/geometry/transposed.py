"""Transposed tables, which list the windows that hold each cell.

With them, a gradient can gather from the windows instead of scattering to the cells.
"""

import math
from dataclasses import dataclass

import numpy as np

from keras_pooling.ops.core.arrays import Array, Arrays, Size
from keras_pooling.ops.core.host import HOST
from keras_pooling.ops.core.windows import Axis, Table
from keras_pooling.ops.geometry.sliding import Sliding
from keras_pooling.ops.geometry.tables import namespace, transposed_on_host


@dataclass(frozen=True)
class TransposedSliding:
    """The transposed table of regular windows, at dynamic sizes."""

    rule: Sliding
    period: int

    def table(self, xp: Arrays, input_size: Size, output_size: Size) -> Table:
        """Here `input_size` counts the windows and `output_size` the cells. A count may be 0."""
        rule, period = self.rule, self.period
        cells = xp.arange(output_size) + rule.padding(xp, output_size, input_size)[0]
        first = (xp.maximum(cells - (rule.dilated_size - 1), 0) + (rule.stride - 1)) // rule.stride
        stop = xp.minimum(cells // rule.stride + 1, input_size)
        if rule.dilation > 1:
            # Of the dilated windows that span a cell, either every `period`-th holds it, or none
            # does.
            phases = np.full(rule.dilation, -1)
            phases[np.arange(period) * rule.stride % rule.dilation] = np.arange(period)
            phase = xp.take(xp.asarray(phases, xp.index), cells % rule.dilation, 0)
            first = first + (phase + period - first % period) % period
            stop = xp.where(phase < 0, first, stop)
        count = (xp.maximum(stop - first, 0) + (period - 1)) // period
        return Table(xp.minimum(first, input_size - 1), count, count)


def transposed_table(xp: Arrays, axis: Axis, table: Table) -> tuple[Axis, Table, Array | None]:
    """Transposes any table. A cell in no window gets a dummy window, so that no count is 0.

    The third result flags the cells that really lie in a window. It is None if all do.
    """
    ip = namespace(xp, table.start)
    if ip is HOST and table.start.ndim == 1:
        transposed_axis, (start, count, _) = transposed_on_host(axis, table)
    elif isinstance(axis.rule, Sliding):
        rule = TransposedSliding(axis.rule, axis.period)
        window_size = math.ceil(axis.rule.dilated_size / (axis.rule.stride * axis.period))
        transposed_axis = Axis(rule, axis.output_size, axis.input_size, window_size, axis.period)
        start, count, _ = rule.table(xp, axis.output_size, axis.input_size)
    else:
        dtype = ip.small_index_dtype()
        cells = ip.cast(ip.arange(axis.input_size), dtype)
        first, stop = (ip.cast(row, dtype) for row in (table.start, table.start + table.count))
        ended = ip.searchsorted(stop, cells)
        start = ip.minimum(ended, ip.asarray(axis.output_size - 1, ip.dtype(ended)))
        transposed_axis, count = axis.transposed(), ip.searchsorted(first, cells) - ended
        if axis.overlap is not None:
            transposed_axis = transposed_axis._replace(
                window_size=axis.overlap.most(xp, axis.input_size, axis.output_size)
            )
    if axis.shared is not None or (ip is HOST and count.all()):
        return transposed_axis, Table(start, count, count), None
    filled = ip.maximum(count, 1)
    return transposed_axis, Table(start, filled, filled), count > 0
