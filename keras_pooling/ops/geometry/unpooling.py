"""The windows of unpooling. An index may point anywhere, so each window is a whole axis."""

from dataclasses import dataclass

from keras_pooling.ops.core.arrays import Arrays, Size
from keras_pooling.ops.core.windows import Table, Windows


@dataclass(frozen=True)
class Unpooling:
    def table(self, xp: Arrays, input_size: Size, output_size: Size) -> Table:
        start = xp.arange(output_size) * 0
        return Table(start, start + input_size, start + input_size)


def is_unpooling(windows: Windows) -> bool:
    return isinstance(windows.axes[0].rule, Unpooling)
