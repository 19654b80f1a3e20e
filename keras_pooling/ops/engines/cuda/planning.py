"""Turns a primitive into kernel launches. It touches no device, so it is cached and testable."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from keras_pooling.ops.core import dtypes
from keras_pooling.ops.core.primitives import Primitive
from keras_pooling.ops.core.windows import Axis, Windows
from keras_pooling.ops.engines import kernel_layout
from keras_pooling.ops.engines.cuda import kernel_choice, records
from keras_pooling.ops.engines.cuda.records import Address, AxisMap, Buffers, Word, divider
from keras_pooling.ops.engines.cuda.variants import THREADS, Variant
from keras_pooling.ops.engines.kernel_layout import Layout
from keras_pooling.ops.geometry.tables import host_table, transposed_on_host
from keras_pooling.ops.geometry.unpooling import is_unpooling

MOST_THREADS = 2**31
"""The most threads in one launch, so that a thread's number can be split up in 32 bits."""
UINT32_OFFSET_LIMIT = 2**31
"""Tensors with fewer elements are indexed in 32 bits."""
# The constants below have not been tuned on a GPU.
_MOST_REREADS, _MOST_SOURCES = 12, 256
"""Reducing one axis at a time writes intermediate results to memory. It is done only if a single
pass would read each cell more than `_MOST_REREADS` times, or give a thread more than
`_MOST_SOURCES` sources."""
_ENOUGH_THREADS, _LONG_WINDOW = 2**16, 256
"""If a launch would have fewer than `_ENOUGH_THREADS` threads, windows longer than `_LONG_WINDOW`
are reduced in two passes: first in parts, and then the parts' results."""
_NO_DISPLACEMENT = 0x80
"""Four of these bytes make an int32 far below any displacement."""


class Launch(NamedTuple):
    variant: Variant
    threads: int
    words: Sequence[Word]
    """The kernel's argument."""


class Scratch(NamedTuple):
    size: int
    dtype: str
    fill: int | None = None
    """The byte that the buffer is filled with before the launches, if any."""


@dataclasses.dataclass(eq=False)
class Plan:
    """The launches for one call, and the tables and scratch buffers that they use.

    An `Address` in a launch names one of those, or one of the call's own buffers: "source",
    "target", "winners", "runtime_table0" and so on.
    """

    launches: list[Launch] = dataclasses.field(default_factory=list)
    tables: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    uploads: dict[str, dict[int, Any]] = dataclasses.field(default_factory=dict)
    """Each table's copies, by device."""
    scratch: dict[str, Scratch] = dataclasses.field(default_factory=dict)


def _boxes(extents: Sequence[int]) -> Iterator[tuple[tuple[int, ...], tuple[int, ...]]]:
    """Cuts a grid of threads into launches. Yields each launch's first corner and extents."""
    sizes: list[int] = []
    room = MOST_THREADS
    for extent in reversed(extents):
        sizes.insert(0, min(extent, room))
        room //= sizes[0]
    for first in itertools.product(*(range(0, n, size) for n, size in zip(extents, sizes))):
        yield first, tuple(min(size, n - i) for i, n, size in zip(first, extents, sizes))


def _three_axes(axes: Sequence[AxisMap]) -> tuple[AxisMap, ...]:
    """The kernels always see three spatial axes, of which the last ones are pooled."""
    return (*[AxisMap()] * (3 - len(axes)), *axes)


def _arguments(
    buffers: Buffers,
    axes: Sequence[AxisMap],
    layout: Layout,
    divisor: int,
    first: tuple[int, ...],
    extents: tuple[int, ...],
) -> records.WindowArguments:
    return records.WindowArguments(
        buffers=buffers,
        axes=_three_axes(axes),
        planes=layout.planes,
        channels=layout.channels,
        source_pitch=layout.channels * math.prod(axis.sources for axis in axes),
        target_pitch=layout.channels * math.prod(axis.targets for axis in axes),
        divisor=divisor,
        threads=math.prod(extents),
        first=first,
        extent=tuple(map(divider, extents)),
    )


class Planner:
    def __init__(
        self, primitive: Primitive, windows: Windows, shape: Sequence[int], samples: Sequence[int]
    ) -> None:
        """`samples` has the number of rows of each runtime table."""
        self.primitive, self.windows, self.plan = primitive, windows, Plan()
        self.rows = [*samples] * windows.rank if windows.draw else samples
        self.layout = kernel_layout.layout(windows, shape, samples)

    def build(self, dtype: str, winner: str, aligned: bool) -> Plan:
        primitive, windows, layout = self.primitive, self.windows, self.layout
        if windows.draw:
            self._draw()
        axes = [self._forward(a, axis) for a, axis in enumerate(windows.axes)]
        reads, writes = primitive.reads_winners, primitive is Primitive.ARGMAX
        winners = Address("winners")
        buffers = Buffers(
            Address("source"), winners if reads else 0, Address("target"), winners if writes else 0
        )
        # Integer sums wrap round on overflow, so they are computed in unsigned types.
        if dtype == "bool" or (reads and dtype in dtypes.INTEGERS):
            dtype = f"uint{8 * dtypes.itemsize(dtype)}"
        if primitive is Primitive.GATHER:
            variant = Variant("gather", source=dtype, target=dtype, winner=winner)
            self._launch_over_targets(
                self._specialised(variant, axes, layout), buffers, axes, layout
            )
            return self.plan
        if is_unpooling(windows):
            # There is one bound for each side of each of the three axes.
            self.plan.scratch["displacements"] = Scratch(3 * 2, "int32", _NO_DISPLACEMENT)
            found = Buffers(source_winners=winners, target=Address("displacements"))
            variant = self._specialised(Variant("displacement", winner=winner), axes, layout)
            self._launch_over_targets(variant, found, axes, layout)
        if primitive.backward:
            axes = [self._backward(a, axis, axes[a]) for a, axis in enumerate(windows.axes)]
        op = kernel_layout.operation(primitive, windows, dtype)
        result = windows.sum_dtype(dtype) if op == "sum" else dtype
        whole = Variant("reduce", op, dtype, result, dtype, winner, reads, writes)
        if self._separable(axes) or any(map(self._is_long, range(windows.rank))):
            self._passes(whole, buffers, axes, aligned)
        else:
            self._reduce(whole, buffers, axes, layout, windows.divisor or 0, aligned)
        return self.plan

    def _add(self, variant: Variant, threads: int, argument: tuple[object, ...]) -> None:
        self.plan.launches.append(Launch(variant, threads, tuple(records.words(argument))))

    def _runtime_table(self, a: int) -> Address:
        return Address(f"drawn{a}" if self.windows.draw else f"runtime_table{a}")

    def _draw(self) -> None:
        """Adds the launch that draws the table of each axis.

        In a backward pass, it also writes the transposed table of each axis whose windows are cut
        at edges, and so leave no gaps.
        """
        windows, samples, axes = self.windows, self.layout.samples, [records.DrawnAxis()] * 3
        assert windows.draw
        for a, axis in enumerate(windows.axes):
            runtime_table = self._runtime_table(a)
            self.plan.scratch[runtime_table.buffer] = Scratch(
                samples * 2 * axis.output_size, "int32"
            )
            transposed_table: Word = 0
            if self.primitive.backward and not axis.one_width:
                transposed_table = Address(f"transposed{a}")
                self.plan.scratch[transposed_table.buffer] = Scratch(
                    samples * 2 * axis.input_size, "int32"
                )
            width = (axis.one_width and axis.window_size) or 0
            axes[a] = records.DrawnAxis(
                runtime_table, transposed_table, axis.input_size, axis.output_size, width
            )
        draws = records.Draws(
            seeds=Address("runtime_table0"),
            seed=Address("seed"),
            draw=Address("draw"),
            pseudo_random=windows.draw.pseudo_random,
            overlapping=windows.draw.overlapping,
            per_sample=windows.draw.per_sample,
            rank=windows.rank,
            axes=tuple(axes),
        )
        self._add(Variant("draw"), samples * windows.rank * THREADS, draws)

    def _forward(self, a: int, axis: Axis) -> AxisMap:
        made = AxisMap(
            sources=axis.input_size,
            targets=axis.output_size,
            dilation=axis.dilation,
            ratio=(axis.input_size << records.RATIO_BITS) // axis.output_size,
            index_stride=divider(self.windows.index_strides[a]),
        )
        if is_unpooling(self.windows):
            return made
        # A runtime table has two rows, the starts and the counts, and the counts are its divisors.
        # A table from a rule has the divisors in a third row.
        if axis.rule is None:
            table = self._runtime_table(a)
            divisor_row = 1
            window_size = axis.window_size or axis.input_size
            pitch = 2 * axis.output_size if self.rows[a] > 1 else 0
        else:
            table = Address(f"table{a}")
            divisor_row = 2
            window_size = int(host_table(axis).count.max())
            pitch = 0
            self.plan.tables[table.buffer] = np.stack(host_table(axis))
        return made._replace(
            table=table,
            origins=table,
            divisors=Address(
                table.buffer, divisor_row * axis.output_size * dtypes.itemsize("int32")
            ),
            table_pitch=pitch,
            window_pitch=pitch,
            window_size=window_size,
        )

    def _backward(self, a: int, axis: Axis, forward: AxisMap) -> AxisMap:
        """Adds the transposed table, which the host computes if it can, and otherwise a kernel."""
        transposed_table, n, m = Address(f"transposed{a}"), axis.input_size, axis.output_size
        made = forward._replace(table=transposed_table, sources=m, targets=n)
        runtime_table: Word = 0
        displacements: Word = 0
        if is_unpooling(self.windows):
            slot, samples, window_size = a + 3 - self.windows.rank, 1, m
            displacements = Address("displacements", slot * 2 * dtypes.itemsize("int32"))
        elif self.windows.draw and not axis.one_width:  # `draw.cu` has written it
            return made._replace(
                table_pitch=2 * n if self.rows[a] > 1 else 0,
                window_size=axis.transposed().window_size or m,
            )
        elif axis.rule is None:
            runtime_table = self._runtime_table(a)
            samples = self.rows[a]
            window_size = axis.transposed().window_size or m
        else:
            transposed_axis, table = transposed_on_host(axis, host_table(axis))
            self.plan.tables[transposed_table.buffer] = np.stack([table.start, table.count])
            return made._replace(
                dilation=transposed_axis.dilation, window_size=int(table.count.max())
            )
        self.plan.scratch[transposed_table.buffer] = Scratch(samples * 2 * n, "int32")
        batch = max(MOST_THREADS // n, 1)
        for first in range(0, samples, batch):
            threads = min(batch, samples - first) * n
            argument = records.Transposition(
                runtime_table,
                displacements,
                made.ratio,
                transposed_table,
                m,
                threads,
                first,
                divider(n),
            )
            self._add(Variant("transpose"), threads, argument)
        return made._replace(table_pitch=2 * n if samples > 1 else 0, window_size=window_size)

    def _specialised(self, variant: Variant, axes: Sequence[AxisMap], layout: Layout) -> Variant:
        """Sets the fields of a variant that depend on the tensor and its tables."""
        cells = max(math.prod(a.sources for a in axes), math.prod(a.targets for a in axes))
        # A table has 2 entries for each target.
        elements = layout.samples * cells * max(layout.planes * layout.channels, 2)
        return variant._replace(
            rank=len(axes),
            offset="uint32" if elements < UINT32_OFFSET_LIMIT else "uint64",
            winners_are_offsets=self.windows.winners_are_offsets,
            per_sample=layout.samples > 1,
            dilated=any(axis.dilation > 1 for axis in self.windows.axes),
        )

    def _reduce(
        self,
        variant: Variant,
        buffers: Buffers,
        axes: Sequence[AxisMap],
        layout: Layout,
        divisor: int,
        aligned: bool,
    ) -> None:
        """Adds the kernel that suits these axes. A `divisor` of 0 selects the tables' divisors."""
        variant = self._specialised(variant, axes, layout)._replace(fixed_divisor=bool(divisor))
        variant = kernel_choice.for_targets(variant, axes, layout, aligned)
        scatters = self.primitive is Primitive.SCATTER_ADD and not is_unpooling(self.windows)
        tiling = scatters and kernel_choice.for_tiles(
            variant, self.windows.axes, _three_axes(axes), layout
        )
        if not tiling:
            return self._launch_over_targets(variant, buffers, axes, layout, divisor)
        blocks = _arguments(buffers, axes, layout, 0, (0,) * len(tiling.blocks), tiling.blocks)
        argument = records.TileArguments(blocks, tiling.step, tuple(map(divider, tiling.groups)))
        return self._add(tiling.variant, blocks.threads * THREADS, argument)

    def _launch_over_targets(
        self,
        variant: Variant,
        buffers: Buffers,
        axes: Sequence[AxisMap],
        layout: Layout,
        divisor: int = 0,
    ) -> None:
        """Launches a thread for every target, or for every pack and run of targets."""
        samples, planes, channels = layout
        box = [samples, planes, *(a.targets for a in _three_axes(axes)), channels // variant.lanes]
        box[2 + variant.along] = math.ceil(box[2 + variant.along] / variant.run)
        for first, extents in _boxes(box):
            argument = _arguments(buffers, axes, layout, divisor, first, extents)
            self._add(variant, argument.threads, argument)

    def _separable(self, axes: Sequence[AxisMap]) -> bool:
        pooled_axes = sum(axis.window_size > 1 for axis in axes)
        is_narrow = all(axis.window_size <= kernel_choice.NARROW for axis in axes)
        if self.primitive is Primitive.SCATTER_ADD or pooled_axes < 2 or is_narrow:
            return False
        windows = self.windows
        sources = math.prod(axis.window_size or axis.input_size for axis in windows.axes)
        rereads = sources * math.prod(windows.output_sizes) / math.prod(windows.input_sizes)
        return rereads > _MOST_REREADS or (sources > _MOST_SOURCES and not self.primitive.backward)

    def _is_long(self, a: int) -> bool:
        """Whether an axis has so few and long windows that most of the GPU would be idle."""
        axis, windows = self.windows.axes[a], self.windows
        threads = math.prod((*self.layout, *windows.input_sizes[:a], *windows.output_sizes[a:]))
        long = (
            axis.rule and (axis.window_size or 0) > _LONG_WINDOW and not windows.winners_are_offsets
        )
        return bool(long) and threads < _ENOUGH_THREADS and not self.primitive.backward

    def _in_parts(self, a: int, whole: AxisMap) -> list[AxisMap]:
        """Splits an axis into two passes: from cells to parts of windows, and then to windows."""
        axis = self.windows.axes[a]
        table, size = host_table(axis), math.isqrt(whole.window_size)
        parts = -(-table.count // size)
        first = np.cumsum(parts) - parts
        window = np.repeat(np.arange(axis.output_size), parts)
        before = (np.arange(len(window)) - first[window]) * size
        counts = np.minimum(table.count[window] - before, size)
        cuts = table.start[window] + before * axis.dilation, counts
        self.plan.tables[f"parts{a}"] = np.stack(cuts).astype(np.int32)
        self.plan.tables[f"joins{a}"] = np.stack([first, parts]).astype(np.int32)
        # The first pass writes winners as flat positions, so the second has an index stride of 0.
        joins = whole._replace(
            dilation=1, index_stride=records.Divider(0, 0, 0), window_size=int(parts.max())
        )
        return [
            whole._replace(table=Address(f"parts{a}"), targets=len(window), window_size=size),
            joins._replace(table=Address(f"joins{a}"), sources=len(window)),
        ]

    def _passes(
        self, whole: Variant, buffers: Buffers, axes: Sequence[AxisMap], aligned: bool
    ) -> None:
        """Reduces one axis at a time, the last first. The others count as planes or channels."""
        selects = self.primitive in (Primitive.MAX, Primitive.ARGMAX)
        between = whole.source if selects else dtypes.widened(whole.target)
        variant, now, override = whole, buffers, self.windows.divisor
        for a in reversed(range(len(axes))):
            layout = self.layout._replace(
                planes=self.layout.planes * math.prod(axis.sources for axis in axes[:a]),
                channels=self.layout.channels * math.prod(axis.targets for axis in axes[a + 1 :]),
            )
            stages = self._in_parts(a, axes[a]) if self._is_long(a) else [axes[a]]
            for axis in stages:
                if a == 0 and axis is stages[-1]:
                    variant, divisor = variant._replace(target=whole.target), override or 0
                    now = now._replace(target=buffers.target, target_winners=buffers.target_winners)
                else:
                    variant = variant._replace(target=between)
                    divisor = 0 if axis is stages[-1] and not override else 1
                    now = self._into_scratch(now, variant, math.prod(layout) * axis.targets)
                self._reduce(variant, now, [axis], layout, divisor, aligned)
                variant = variant._replace(source=between, reads_winners=whole.writes_winners)
                now = Buffers(now.target, now.target_winners)

    def _into_scratch(self, buffers: Buffers, variant: Variant, size: int) -> Buffers:
        values, indices = (f"{kind}{len(self.plan.launches)}" for kind in ("values", "indices"))
        self.plan.scratch[values] = Scratch(size, variant.target)
        self.plan.scratch[indices] = Scratch(size * variant.writes_winners, variant.winner)
        return buffers._replace(target=Address(values), target_winners=Address(indices))
