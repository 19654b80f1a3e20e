"""The windows of unpooling. The caller's indices may point anywhere, so each is a whole axis."""

from dataclasses import dataclass

from keras_pooling.ops.core.arrays import Arrays, Size
from keras_pooling.ops.core.windows import Table, Windows


@dataclass(frozen=True)
class Anywhere:
    def table(self, xp: Arrays, size: Size, length: Size) -> Table:
        start = xp.arange(length) * 0
        return Table(start, start + size, start + size)


def is_anywhere(windows: Windows) -> bool:
    return isinstance(windows.axes[0].rule, Anywhere)
