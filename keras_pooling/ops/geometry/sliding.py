"""Regular windows: size, stride, dilation and padding."""

import functools
import math
from typing import Any, NamedTuple

from keras_pooling.ops.core import arguments
from keras_pooling.ops.core.arguments import AXIS_LIMIT, argument_error
from keras_pooling.ops.core.arrays import Arrays, Size
from keras_pooling.ops.core.host import HOST
from keras_pooling.ops.core.windows import Axis, Table
from keras_pooling.ops.geometry.tables import host_table


class Sliding(NamedTuple):
    """The rule for one axis."""

    window_size: int
    stride: int
    dilation: int = 1
    pads: tuple[int, int] | None = (0, 0)
    """None for "same", whose amounts depend on the input."""
    ceil_mode: bool = False
    count_include_pad: bool = False

    @property
    def dilated_size(self) -> int:
        return (self.window_size - 1) * self.dilation + 1

    @property
    def padding_at_any_size(self) -> tuple[int, int]:
        """Explicit padding that gives these windows at every input size, without `ceil_mode`.

        It does not apply to "same", whose padding depends on the size.
        """
        before, after = self.pads or (0, 0)
        if self.ceil_mode:  # round up, but start no window past the input
            after = min(after + self.stride - 1, self.dilated_size - 1)
        return before, after

    def output_size(self, n: Size) -> Size:
        # ONNX rounds integer division towards zero, not down. So these formulas keep the numerator
        # non-negative for every valid input.
        if self.pads is None:
            return (n + (self.stride - 1)) // self.stride
        return (
            n + (sum(self.padding_at_any_size) - self.dilated_size + self.stride)
        ) // self.stride

    def padding(self, xp: Arrays, n: Size, output_size: Size) -> tuple[Size, Size]:
        if self.pads is not None:
            return self.pads
        total = xp.non_negative((output_size - 1) * self.stride + self.dilated_size - n)
        return total // 2, total - total // 2

    def table(self, xp: Arrays, input_size: Size, output_size: Size) -> Table:
        before, after = self.padding(xp, input_size, output_size)
        origin = xp.arange(output_size) * self.stride - before

        def taps_before(limit: Size) -> Any:
            reach = xp.maximum(-origin + limit, 0) + (self.dilation - 1)
            return xp.minimum(reach // self.dilation, self.window_size)

        skipped = taps_before(0)
        count = taps_before(input_size) - skipped
        divisor = taps_before(input_size + after) if self.count_include_pad else count
        return Table(origin + skipped * self.dilation, count, divisor)


def rules(
    rank: int,
    pool_size: Any,
    strides: Any = None,
    padding: Any = "valid",
    dilation_rate: Any = 1,
    ceil_mode: Any = False,
    count_include_pad: Any = False,
) -> tuple[Sliding, ...]:
    """One rule per axis, from an op's arguments."""
    sizes = arguments.sizes("pool_size", pool_size, rank)
    return _rules(
        sizes,
        sizes if strides is None else arguments.sizes("strides", strides, rank),
        arguments.padding(padding, rank),
        arguments.sizes("dilation_rate", dilation_rate, rank),
        arguments.flag("ceil_mode", ceil_mode),
        arguments.flag("count_include_pad", count_include_pad),
    )


@functools.lru_cache(maxsize=256)
def _rules(
    sizes: tuple[int, ...],
    strides: tuple[int, ...],
    padding: str | arguments.Pads,
    dilations: tuple[int, ...],
    ceil_mode: bool,
    count_include_pad: bool,
) -> tuple[Sliding, ...]:
    made = []
    for a, (size, stride, dilation) in enumerate(zip(sizes, strides, dilations)):
        reach = (size - 1) * dilation
        named = {"valid": (0, 0), "same": None, "causal": (reach, 0)}
        pads = named[padding] if isinstance(padding, str) else padding[a]
        if pads is not None and max(pads) > reach:
            rule = f"must be less than the window's extent, here {reach + 1}"
            raise argument_error("padding", rule, padding)
        dilation = dilation if size > 1 else 1
        made.append(Sliding(size, stride, dilation, pads, ceil_mode, count_include_pad))
    return tuple(made)


def axes(xp: Arrays, made: tuple[Sliding, ...], sizes: tuple[Size, ...]) -> tuple[Axis, ...]:
    """Builds an `Axis` for each rule and input size. It raises if a rule does not fit."""
    return tuple(
        static_axis(made, a, n) if type(n) is int else _axis(xp, made, a, n)
        for a, n in enumerate(sizes)
    )


@functools.lru_cache(maxsize=512)
def static_axis(made: tuple[Sliding, ...], a: int, n: int) -> Axis:
    return _axis(HOST, made, a, n)


def _axis(xp: Arrays, made: tuple[Sliding, ...], a: int, n: Size) -> Axis:
    rule, static = made[a], type(n) is int
    cells = f"the {n} cells of pooled axis {a}" if static else f"pooled axis {a}"

    def too_large() -> Exception:
        text = f"leaves no output: a window that spans {rule.dilated_size} does not fit {cells}"
        return argument_error("pool_size", text, tuple(r.window_size for r in made))

    def too_sparse() -> Exception:
        text = f"makes a window that holds no cell: it steps over {cells}"
        return argument_error("dilation_rate", text, tuple(r.dilation for r in made))

    output_size = rule.output_size(n)
    if static and output_size >= AXIS_LIMIT:
        raise argument_error("padding", "must leave an output axis shorter than 2**31", rule.pads)
    output_size = xp.require_size(output_size, too_large)
    dilation = rule.dilation
    window_size = min(rule.window_size, -(-n // dilation)) if static else rule.window_size
    axis = Axis(
        rule, n, output_size, window_size, dilation, dilation // math.gcd(dilation, rule.stride)
    )
    if dilation > 1 and rule.pads != (0, 0) and not (static and dilation <= n):
        table = host_table(axis) if static else rule.table(xp, n, output_size)
        axis = axis._replace(
            output_size=xp.require(xp.min(table.count, 0) > 0, output_size, too_sparse)
        )
    return axis
