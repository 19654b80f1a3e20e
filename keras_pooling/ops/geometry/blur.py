"""Blur windows. A binomial filter of `k` terms equals `k - 1` successive two-cell averages."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from keras_pooling.ops.core.arguments import argument_error, option
from keras_pooling.ops.core.arrays import Arrays, Size
from keras_pooling.ops.core.windows import Axis, Table
from keras_pooling.ops.geometry import sliding
from keras_pooling.ops.geometry.sliding import Sliding


@dataclass(frozen=True)
class MirroredPairs:
    """Windows of two cells, on an axis with one cell reflected at each end."""

    stride: int

    def table(self, xp: Arrays, input_size: Size, output_size: Size) -> Table:
        start = xp.minimum(xp.maximum(xp.arange(output_size) * self.stride - 1, 0), input_size - 2)
        # Every count is 2. LiteRT's converter would lose the size of a plain `start * 0 + 2`.
        count = xp.minimum(start + 2, 2)
        return Table(start, count, count)


Step: TypeAlias = Sliding | MirroredPairs


class Blur(NamedTuple):
    """The rule for one axis."""

    window_size: int
    stride: int
    replicates: bool = False
    """Whether the margin repeats the end cell, instead of reflecting the axis."""

    @property
    def margin(self) -> int:
        """The cells that are added at each end."""
        return (self.stride + self.window_size - 2) // 2

    def output_size(self, n: int) -> int:
        return max((n + 2 * self.margin - self.window_size) // self.stride + 1, 1)

    def replicas(self, xp: Arrays, n: Size) -> tuple[Size, Size]:
        """Returns how many copies of the first and of the last cell to pad with.

        An axis of one cell may need an extra copy to fill a window.
        """
        lacking = self.window_size - 2 * self.margin - 1
        return self.margin, self.margin + (xp.non_negative(lacking + 1 - n) if lacking > 0 else 0)

    @property
    def copied(self) -> int:
        """The cells of padding to add at each end before averaging.

        With reflection this is 0 unless the margin is over half a window, because `steps` handles a
        smaller margin without padding the input.
        """
        return self.margin if self.replicates or self.margin > self.window_size // 2 else 0

    def steps(self) -> list[Step]:
        """Returns the two-cell averages to take in turn. If `copied` is 0, they handle the margin.

        With reflection, cell -1 equals cell 1, so the mean of cells -1 and 0 equals the mean of
        cells 0 and 1. After one step, the margin cell would therefore equal its neighbour. The mean
        of those two is the neighbour itself, which is also what a mean that skips padding gives.
        """
        pair = Sliding(2, 1), Sliding(2, 1, pads=(0, 0) if self.copied else (1, 1))
        *steps, last = [pair[i % 2] for i in range(self.window_size - 1)] or [Sliding(1, 1)]
        if not self.copied and 2 * self.margin == self.window_size:  # one reflected cell is left
            return [*steps, MirroredPairs(self.stride)]
        return [*steps, last._replace(stride=self.stride)]


def rules(rank: int, pool_size: Any, strides: Any, pad_mode: Any) -> tuple[Blur, ...]:
    """One rule per axis, from the op's arguments."""
    replicates = option("pad_mode", pad_mode, ("reflect", "replicate")) == "replicate"
    windows = sliding.rules(rank, pool_size, strides)
    return tuple(Blur(rule.window_size, rule.stride, replicates) for rule in windows)


def stages(rules: tuple[Blur, ...]) -> list[tuple[Step, ...]]:
    """The averages to take in turn, each with a rule for every axis."""
    steps = [rule.steps() for rule in rules]
    most = max(map(len, steps))
    return list(zip(*(own + [Sliding(1, 1)] * (most - len(own)) for own in steps)))


def axes(xp: Arrays, stage: tuple[Step, ...], sizes: Sequence[Size]) -> tuple[Axis, ...]:
    def axis(step: Step, n: Size) -> Axis:
        if isinstance(step, Sliding):
            return sliding.axes(xp, (step,), (n,))[0]
        return Axis(step, n, n // step.stride + 1, 2)

    return tuple(map(axis, stage, sizes))


def checked(xp: Arrays, rules: tuple[Blur, ...], a: int, n: Size) -> Size:
    """Returns `n`, having checked that axis `a` has enough cells to reflect and fill a window."""
    rule = rules[a]
    least = 1 if rule.replicates else max(rule.margin + 1, rule.window_size - 2 * rule.margin)

    def error() -> Exception:
        cells = f", not {n}" if type(n) is int else ""
        text = f"needs {least} cells on pooled axis {a} at a stride of {rule.stride}{cells}"
        return argument_error("pool_size", text, tuple(r.window_size for r in rules))

    return xp.require(xp.at_most(least, n), n, error)
