"""Describes regular windows as the frameworks' own pooling ops take them, where they can."""

import math
from typing import NamedTuple

from keras_pooling.ops.core.host import HOST
from keras_pooling.ops.core.windows import Axis, Windows
from keras_pooling.ops.geometry.adaptive import MOST_IN_INT32, Adaptive
from keras_pooling.ops.geometry.blur import MirroredPairs
from keras_pooling.ops.geometry.sliding import Sliding
from keras_pooling.ops.geometry.unpooling import Unpooling

# The frameworks' pooling ops visit every cell of a window, padding included. So they are not used
# for windows above these limits.
_WIDEST_AT_AN_UNKNOWN_SIZE = 256
MOST_CELLS = 4096


class StockAxis(NamedTuple):
    """One axis as a framework's own pooling op takes it."""

    window_size: int
    stride: int
    before: int
    after: int


def small_regular_rules(windows: Windows, dilated: bool = False) -> list[Sliding] | None:
    """Returns the rules if all are regular and small enough for a stock pooling op, else None."""
    found = []
    for axis in windows.axes:
        rule = axis.rule
        if not isinstance(rule, Sliding) or (rule.dilation > 1 and not dilated):
            return None
        widest = 2 * axis.input_size + 1 if axis.static else _WIDEST_AT_AN_UNKNOWN_SIZE
        if max(rule.dilated_size, rule.stride) > widest:
            return None
        found.append(rule)
    return found if math.prod(rule.window_size for rule in found) <= MOST_CELLS else None


def explicit(windows: Windows, dilated: bool = False) -> list[StockAxis] | None:
    """The windows with explicit padding, the ceil-mode overhang included.

    `dilated` says whether the op takes a dilation.
    """
    found = small_regular_rules(windows, dilated)
    if found is None or not all(axis.static for axis in windows.axes):
        return None
    made = []
    for rule, axis in zip(found, windows.axes):
        before, _ = rule.padding(HOST, axis.input_size, axis.output_size)
        after = (axis.output_size - 1) * rule.stride + rule.dilated_size - before - axis.input_size
        made.append(StockAxis(rule.window_size, rule.stride, before, max(after, 0)))
    return made


def without_padding(windows: Windows) -> Windows:
    """The same windows over an input that has been given the padding of `explicit`."""
    axes = (
        axis._replace(
            rule=Sliding(size, stride),
            input_size=before + axis.input_size + after,
            window_size=size,
        )
        for axis, (size, stride, before, after) in zip(windows.axes, explicit(windows) or ())
    )
    return windows._replace(axes=tuple(axes))


def is_global(windows: Windows) -> bool:
    """Whether there is a single window over all pooled cells, as in global pooling."""
    sizes = [axis.output_size if isinstance(axis.rule, Adaptive) else None for axis in windows.axes]
    return all(type(size) is int and size == 1 for size in sizes)


def named_padding(windows: Windows) -> str | None:
    """Which of "valid" and "same" gives these windows, if either does."""
    found = small_regular_rules(windows)
    if found is None:
        return None

    def matches(rule: Sliding, axis: Axis, pads: tuple[int, int] | None) -> bool:
        if not axis.static:
            return rule.pads == pads and (pads is None or not rule.ceil_mode)
        named = Sliding(rule.window_size, rule.stride, pads=pads)
        n = axis.input_size
        m = axis.output_size
        same_start = named.padding(HOST, n, m)[0] == rule.padding(HOST, n, m)[0]
        return same_start and named.output_size(n) == m

    for name, pads in (("valid", (0, 0)), ("same", None)):
        if all(matches(rule, axis, pads) for rule, axis in zip(found, windows.axes)):
            return name
    return None


def counts_padding(windows: Windows) -> bool:
    """Whether padding adds to any divisor."""
    return any(
        isinstance(axis.rule, Sliding) and axis.rule.count_include_pad and axis.rule.pads != (0, 0)
        for axis in windows.axes
    )


def fits_any_size(windows: Windows) -> bool:
    """Whether a pooling op that is set up for one size of input is right for every other."""
    return all(
        isinstance(r, Sliding) and r.pads == (0, 0) and not r.ceil_mode for r in windows.rules
    )


def have_formulas(windows: Windows) -> bool:
    """Whether the widest window and every start are formulas of the input's size."""
    return all(
        isinstance(axis.rule, Sliding | Unpooling | MirroredPairs)
        or (isinstance(axis.rule, Adaptive) and axis.output_size <= MOST_IN_INT32)
        for axis in windows.axes
    )


def are_disjoint(windows: Windows, widest: int) -> bool:
    """Whether the windows are regular and small, and no two overlap."""
    return all(
        isinstance(r, Sliding) and r.dilated_size <= min(r.stride, widest) for r in windows.rules
    )
