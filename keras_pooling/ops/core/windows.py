"""The windows of a pooling: one table of starts and counts for each pooled axis."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from keras_pooling.ops.core import dtypes
from keras_pooling.ops.core.arguments import AXIS_LIMIT
from keras_pooling.ops.core.arrays import Array, Arrays, Size

BYTE_VALUES = 256
SEED_LIMIT = 2**31
"""Seeds and draw numbers are below this."""


class Table(NamedTuple):
    """The windows of one axis. Each field is `(windows,)` or, per sample, `(samples, windows)`.

    Window `i` holds the `count[i]` cells `start[i] + t * dilation`: at least one, and all inside
    the input. Among windows whose starts are equal modulo `dilation`, the positions of the first
    cell and of the last cell never decrease as `i` grows. An average divides by `divisor[i]`. The
    engines check none of this.
    """

    start: Array
    count: Array
    divisor: Array


class Rule(Protocol):
    """A hashable object that computes an axis's table from its sizes."""

    def table(self, xp: Arrays, input_size: Size, output_size: Size) -> Table: ...

    def __hash__(self) -> int: ...


class Overlap(Protocol):
    """A hashable bound on how many windows hold one cell. It may depend on a dynamic size."""

    def most(self, xp: Arrays, input_size: Size, output_size: Size) -> Size: ...

    def __hash__(self) -> int: ...


class Axis(NamedTuple):
    rule: Rule | None
    """None if the call passes a *runtime table* instead: the starts stacked on the counts."""
    input_size: Size
    """The number of cells."""
    output_size: Size
    """The number of windows."""
    window_size: int | None
    """No `count` may exceed this. It is None if no bound is known at a dynamic size.

    On an axis that `transposed_table` has made from an `overlap`, it may be a dynamic size itself.
    """
    dilation: int = 1
    """The distance between two cells of a window."""
    period: int = 1
    """Windows this far apart have starts that are equal modulo `dilation`."""
    shared: int | None = None
    """The number of cells that neighbouring windows share. It is set only if the windows lie
    between consecutive edges, and so leave no gap."""
    overlap: Overlap | None = None
    """Bounds how many windows hold one cell. It is set for a runtime table if no other field gives
    that bound."""
    one_width: bool = False
    """Whether all windows have `window_size` cells and reach from end to end of the axis, with
    steps between their starts that differ by at most one cell."""
    repeats: bool = False
    """Whether many windows may consist of the same single cell, as with `follow_mask`. If so,
    neighbouring windows share at most one cell, and no other axis is pooled."""

    def transposed(self) -> "Axis":
        """The axis for a runtime table's transpose, in which cells and windows swap roles."""
        window_size = None if self.shared is None else self.shared + 1
        if self.one_width and self.window_size:
            window_size = math.ceil(self.window_size / (self.steps[0] if self.static else 1))
        return Axis(None, self.output_size, self.input_size, window_size)

    @property
    def steps(self) -> tuple[int, int]:
        """With `one_width` and known sizes: the shortest and the longest step between starts."""
        if self.output_size == 1:
            return self.input_size, self.input_size
        room, steps = self.input_size - self.window_size, self.output_size - 1
        return room // steps, -(-room // steps)

    @property
    def static(self) -> bool:
        return type(self.input_size) is int and type(self.output_size) is int

    @property
    def dilated_size(self) -> int | None:
        """The most cells from a window's first to its last."""
        return None if self.window_size is None else (self.window_size - 1) * self.dilation + 1


class Draw(NamedTuple):
    """How fractional windows are drawn. The call then passes int32 seeds in place of its tables.

    Their last axis holds the seed, the draw number and, with `per_sample`, the sample's number.
    """

    pseudo_random: bool
    overlapping: bool
    per_sample: bool
    once: bool = False
    """Whether the seeds come from a `NextDraw`, so that these windows are used only once."""


class NextDraw(NamedTuple):
    """A seed generator's state, known on the host. No later call will have the same state."""

    seed: int
    draw: int


class Windows(NamedTuple):
    """All that a primitive needs besides arrays. It is hashable if the sizes are known."""

    first: int
    """The first pooled axis of the input. The others follow it."""
    axes: tuple[Axis, ...]
    skip_nans: bool = False
    divisor: int | None = None
    """Replaces the tables' divisors, if it is set."""
    indexed: bool = False
    """Whether the caller wants winners as flat positions."""
    draw: Draw | None = None
    smallest: bool = False
    """Whether `MAX` and `ARGMAX` compare the other way round, and so find minima."""
    result: str | None = None
    """The dtype in which a `SUM` of integers is computed and returned. If it is "int64", `divisor`
    has to be 1."""

    def sum_dtype(self, dtype: str) -> str:
        """The type that `SUM` returns for an input of this type."""
        return self.result or dtypes.averaged(dtype)

    @property
    def most_cells(self) -> int:
        """A bound on the cells of one window."""
        return math.prod(axis.window_size or AXIS_LIMIT for axis in self.axes)

    @property
    def runtime_table_rank(self) -> int:
        """The rank of a runtime table that all samples share. A per-sample table has one more."""
        return 1 if self.draw else 2

    @property
    def rank(self) -> int:
        return len(self.axes)

    @property
    def stop(self) -> int:
        return self.first + len(self.axes)

    @property
    def rules(self) -> list[Any]:
        return [axis.rule for axis in self.axes]

    @property
    def input_sizes(self) -> tuple[Size, ...]:
        return tuple(axis.input_size for axis in self.axes)

    @property
    def output_sizes(self) -> tuple[Size, ...]:
        return tuple(axis.output_size for axis in self.axes)

    @property
    def winners_are_offsets(self) -> bool:
        """Whether a winner is its one-byte offset in its window, and not its flat position."""
        extents = (axis.dilated_size or math.inf for axis in self.axes)
        return not self.indexed and math.prod(extents) <= BYTE_VALUES

    @property
    def winner_dtype(self) -> str:
        if self.winners_are_offsets:
            return "uint8"
        cells = math.prod(size for size in self.input_sizes if type(size) is int)
        return "int32" if cells <= 2**31 else "int64"

    @property
    def index_strides(self) -> tuple[Size, ...]:
        """A winner's index is the sum, over the axes, of its coordinate times this stride."""
        bases = (
            [axis.dilated_size for axis in self.axes]
            if self.winners_are_offsets
            else self.input_sizes
        )
        return tuple(math.prod(bases[a + 1 :]) for a in range(self.rank))

    @property
    def static(self) -> bool:
        return all(axis.static for axis in self.axes)

    @property
    def all_sizes(self) -> list[Size]:
        """Each axis's input size and then its output size, as `with_sizes` takes them."""
        return [size for axis in self.axes for size in (axis.input_size, axis.output_size)]

    def with_sizes(self, sizes: Sequence[Size]) -> "Windows":
        pairs = zip(self.axes, sizes[::2], sizes[1::2])
        return self._replace(
            axes=tuple(axis._replace(input_size=n, output_size=m) for axis, n, m in pairs)
        )

    def without_dynamic_sizes(self) -> "Windows":
        """A copy with None for each dynamic size, so that the copy can outlive the trace."""
        return self.with_sizes([size if type(size) is int else None for size in self.all_sizes])

    def shape(self, like: Sequence[Size], pooled: Sequence[Size]) -> tuple[Size, ...]:
        return (*like[: self.first], *pooled, *like[self.stop :])
