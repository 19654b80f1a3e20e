"""Turns a primitive into kernel launches. It touches no device, so it is cached and testable."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from keras_pooling.ops.core import dtypes
from keras_pooling.ops.core.primitives import Primitive
from keras_pooling.ops.core.windows import Axis, Windows
from keras_pooling.ops.engines.cuda.variants import Variant
from keras_pooling.ops.geometry.tables import host_table, transposed

MOST_THREADS = 2**30
"""In one launch, so that a thread's number can be taken apart in 32 bits."""
NARROW_OFFSETS = 2**31
"""Tensors with fewer elements are indexed in 32 bits."""
_UNROLLED = 3
_LONGEST_FLOAT32_SUM = 1024


class Address(NamedTuple):
    """A pointer into a buffer that is named now and allocated later."""

    buffer: str
    offset: int = 0


Word: TypeAlias = int | Address


class Step(NamedTuple):
    variant: Variant
    threads: int
    words: Sequence[Word]
    """The kernel's argument."""


@dataclasses.dataclass(eq=False)
class Plan:
    """Besides the buffers here, steps name "source", "target", "winners" and "listing0" onwards."""

    steps: list[Step] = dataclasses.field(default_factory=list)
    tables: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    """Read only, so a device keeps its copy."""
    fresh: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    """Copied to the device for each call."""
    scratch: dict[str, tuple[int, str]] = dataclasses.field(default_factory=dict)
    """Sizes and types."""


class Line(NamedTuple):
    """One axis, from targets to sources: `Line` in launch.cuh, and the widest count."""

    table: Word = 0
    table_pitch: int = 0
    origins: Word = 0
    divisors: Word = 0
    window_pitch: int = 0
    sources: int = 1
    targets: int = 1
    step: int = 1
    radix: int = 2**30
    span: int = 1


def _divider(divisor: int) -> tuple[int, int, int]:
    shift = (divisor - 1).bit_length()
    return divisor, 2**32 * (2**shift - divisor) // divisor + 1, shift


def _boxes(extents: Sequence[int]) -> Iterator[tuple[tuple[int, ...], tuple[int, ...]]]:
    """Cuts a box of threads into launches: their first corners and extents."""
    sizes: list[int] = []
    room = MOST_THREADS
    for extent in reversed(extents):
        sizes.insert(0, min(extent, room))
        room //= sizes[0]
    for first in itertools.product(*(range(0, n, size) for n, size in zip(extents, sizes))):
        yield first, tuple(min(size, n - i) for i, n, size in zip(first, extents, sizes))


def _itemsize(dtype: str) -> int:
    return dtypes.numpy_dtype(dtype).itemsize


class Planner:
    def __init__(
        self, primitive: Primitive, windows: Windows, shape: Sequence[int], samples: Sequence[int]
    ) -> None:
        self.primitive, self.windows, self.plan = primitive, windows, Plan()
        self.listed = samples
        self.samples = max(samples, default=1)
        self.planes = math.prod(shape[: windows.first]) // self.samples
        self.channels = math.prod(shape[windows.stop :])

    def _forward(self, a: int, axis: Axis) -> Line:
        line = Line(sources=axis.size, targets=axis.length, radix=self.windows.radices[a])
        if axis.rule is None:
            name, row, pitch = f"listing{a}", 1, 2 * axis.length * (self.listed[a] > 1)
            span = axis.span or axis.size
        elif axis.span is None:  # unpooling
            return line
        else:
            name, row, pitch, span = f"table{a}", 2, 0, int(host_table(axis).count.max())
            self.plan.tables[name] = np.stack(host_table(axis))
        table, divisors = Address(name), Address(name, 4 * row * axis.length)
        return Line(
            table, pitch, table, divisors, pitch, *line[5:7], axis.dilation, line.radix, span
        )

    def _backward(self, a: int, axis: Axis, line: Line) -> Line:
        name, n, m = f"cover{a}", axis.size, axis.length
        line = line._replace(table=Address(name), sources=m, targets=n)
        if axis.rule is not None and axis.span is not None:
            flipped, table = transposed(axis, host_table(axis))
            self.plan.tables[name] = np.stack(table[:2])
            return line._replace(step=flipped.dilation, span=int(table.count.max()))
        samples = self.listed[a] if axis.rule is None else 1
        self.plan.scratch[name] = samples * 2 * n, "int32"
        listing: Word = Address(f"listing{a}") if axis.rule is None else 0
        drifts: Word = 0 if listing else Address("drifts", 8 * (a + 3 - self.windows.rank))
        batch = max(MOST_THREADS // n, 1)
        for first in range(0, samples, batch):
            threads = min(batch, samples - first) * n
            words = listing, drifts, (n << 31) // m, Address(name), m, threads, first, *_divider(n)
            self.plan.steps.append(Step(Variant("cover"), threads, words))
        return line._replace(table_pitch=2 * n * (samples > 1), span=m)

    def _launch(
        self,
        variant: Variant,
        buffers: Sequence[Word],
        lines: Sequence[Line],
        planes: int,
        channels: int,
        divisor: int = 0,
    ) -> None:
        sizes = [math.prod(a.sources for a in lines), math.prod(a.targets for a in lines)]
        elements = self.samples * max(planes * max(sizes) * channels, 2 * max(sizes))
        variant = variant._replace(
            rank=len(lines), offset="int32" if elements < NARROW_OFFSETS else "int64"
        )
        lines = [Line()] * (3 - len(lines)) + list(lines)
        pitch = -(-lines[2].targets // variant.run)
        words = [*buffers, *(word for line in lines for word in (*line[:8], *_divider(line.radix)))]
        words += planes, channels, int(self.windows.local), divisor, pitch
        box = self.samples, planes, lines[0].targets, lines[1].targets, pitch
        for first, extents in _boxes((*box, channels // variant.lanes)):
            threads, dividers = math.prod(extents), itertools.chain(*map(_divider, extents))
            self.plan.steps.append(Step(variant, threads, (*words, threads, *first, *dividers)))

    def _gather(
        self, variant: Variant, lines: Sequence[Line], channels: int, aligned: bool
    ) -> Variant:
        """Chooses the loops, and the type to work in."""
        work = dtypes.widened(variant.source)
        if variant.op in ("sum", "spread"):
            terms = math.prod(line.span for line in lines) if variant.op == "sum" else 1
            terms = max(terms, *(line.span for line in lines))
            work = "float64" if work == "float64" or terms > _LONGEST_FLOAT32_SUM else "float32"
        lanes = 16 // _itemsize(variant.source)
        lanes = lanes if aligned and channels % lanes == 0 else 1
        rows, columns = [1, *(line.span * (line.span <= _UNROLLED) for line in lines)][-2:]
        run = 1
        if lanes == 1 and columns and lines[-1].targets >= 16:  # keeps enough loads in flight
            run = 4 if 0 < rows * columns <= 4 else 2
        return variant._replace(work=work, lanes=lanes, run=run, rows=rows, columns=columns)

    def _separable(self, lines: Sequence[Line]) -> bool:
        if self.primitive is Primitive.PLACE or sum(line.span > 1 for line in lines) < 2:
            return False
        # Every pass goes through memory, so it pays only where windows overlap much or are few.
        spans = [axis.span or axis.size for axis in self.windows.axes]
        overlap = math.prod(spans) * math.prod(self.windows.lengths) / math.prod(self.windows.sizes)
        return overlap > 12 or (math.prod(spans) > 256 and not self.primitive.backward)

    def build(self, dtype: str, winner: str, aligned: bool) -> Plan:
        primitive, windows = self.primitive, self.windows
        lines = [self._forward(a, axis) for a, axis in enumerate(windows.axes)]
        source, target, winners = map(Address, ("source", "target", "winners"))
        reads, writes = primitive.reads_winners, primitive is Primitive.ARGMAX
        buffers = source, winners if reads else 0, target, winners if writes else 0
        if dtype == "bool" or (reads and dtype in dtypes.INTEGERS):  # these sums wrap round
            dtype = f"uint{8 * _itemsize(dtype)}"
        if primitive is Primitive.PICK:
            variant = Variant("pick", source=dtype, target=dtype, winner=winner)
            self._launch(variant, buffers, lines, self.planes, self.channels)
            return self.plan
        if primitive is Primitive.PLACE and lines[0].table == 0:
            self.plan.fresh["drifts"] = np.full(6, 1 - 2**31, np.int32)
            ratios = [line._replace(step=(line.sources << 31) // line.targets) for line in lines]
            pointers = 0, winners, Address("drifts"), 0
            self._launch(
                Variant("drift", winner=winner), pointers, ratios, self.planes, self.channels
            )
        if primitive.backward:
            lines = [self._backward(a, axis, lines[a]) for a, axis in enumerate(windows.axes)]
        op = "nanmax" if windows.skip_nans and dtype in dtypes.FLOATS else "max"
        op = op if primitive.derivative is not primitive else primitive.name.lower()
        result = dtypes.averaged(dtype) if op == "sum" else dtype
        whole = Variant("gather", op, dtype, result, dtype, winner, reads, writes)
        if self._separable(lines):
            self._passes(whole, buffers, lines, aligned)
        else:
            variant = self._gather(whole, lines, self.channels, aligned)
            self._launch(variant, buffers, lines, self.planes, self.channels, windows.divisor or 0)
        return self.plan

    def _passes(
        self, whole: Variant, buffers: Sequence[Word], lines: Sequence[Line], aligned: bool
    ) -> None:
        """One axis at a time, the last first. The axes not in turn count as planes or channels."""
        between = whole.source if "max" in whole.op else dtypes.widened(whole.target)
        variant, source, channels = whole, buffers[:2], self.channels
        for a, line in reversed(list(enumerate(lines))):
            planes = self.planes * math.prod(before.sources for before in lines[:a])
            size, target = self.samples * planes * line.targets * channels, buffers[2:]
            if a > 0:
                self.plan.scratch[f"values{a}"] = size, between
                self.plan.scratch[f"labels{a}"] = size * whole.writes_winners, whole.winner
                target = Address(f"values{a}"), Address(f"labels{a}")
            variant = variant._replace(target=between if a > 0 else whole.target)
            divisor = 0 if self.windows.divisor is None else 1 if a else self.windows.divisor
            chosen = self._gather(variant, [line], channels, aligned)
            self._launch(chosen, (*source, *target), [line], planes, channels, divisor)
            variant = variant._replace(source=between, reads_winners=whole.writes_winners)
            source, channels = target, channels * line.targets
