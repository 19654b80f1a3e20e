"""Blur windows. A binomial row of `k` terms is `k - 1` means of two neighbours, in turn."""

from typing import Any, NamedTuple

from keras_pooling.ops.core.arguments import refusal
from keras_pooling.ops.core.arrays import Arrays, Size
from keras_pooling.ops.geometry import sliding
from keras_pooling.ops.geometry.sliding import Sliding


class Blur(NamedTuple):
    """The rule for one axis."""

    size: int
    stride: int

    @property
    def margin(self) -> int:
        """The cells that are reflected at each end."""
        return (self.stride + self.size - 2) // 2

    def length(self, n: Size) -> Size:
        return (n + (2 * self.margin - self.size + self.stride)) // self.stride

    @property
    def copied(self) -> int:
        """The cells to reflect at each end before the steps.

        The mean of the first cell and its reflection is that of the first two cells. So after one
        step, a margin of one cell would repeat its neighbour, and a mean that skips padding is the
        same. That serves each two steps of a centred window, which thus needs no copy.
        """
        return 0 if self.size == 2 * self.margin + 1 else self.margin

    def steps(self) -> list[Sliding]:
        pair = Sliding(2, 1), Sliding(2, 1, pads=(1, 1) if self.copied < self.margin else (0, 0))
        *steps, last = [pair[i % 2] for i in range(self.size - 1)] or [Sliding(1, 1)]
        return [*steps, last._replace(stride=self.stride)]


def rules(rank: int, pool_size: Any, strides: Any) -> tuple[Blur, ...]:
    """One rule per axis, from the op's arguments."""
    return tuple(Blur(rule.size, rule.stride) for rule in sliding.rules(rank, pool_size, strides))


def stages(rules: tuple[Blur, ...]) -> list[tuple[Sliding, ...]]:
    """The averages to take in turn, each with a rule for every axis."""
    steps = [rule.steps() for rule in rules]
    most = max(map(len, steps))
    return list(zip(*(own + [Sliding(1, 1)] * (most - len(own)) for own in steps)))


def checked(xp: Arrays, rules: tuple[Blur, ...], a: int, n: Size) -> Size:
    """`n`, if axis `a` has enough cells to reflect and to fill a window."""
    rule = rules[a]
    least = max(rule.margin + 1, rule.size - 2 * rule.margin)

    def error() -> Exception:
        cells = f", not {n}" if type(n) is int else ""
        text = f"needs {least} cells on pooled axis {a} at a stride of {rule.stride}{cells}"
        return refusal("pool_size", text, tuple(r.size for r in rules))

    return xp.require(xp.at_most(least, n), n, error)
