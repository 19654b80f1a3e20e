"""Picks the kind of loop for a call, and cuts the work into jobs.

Nothing here depends on the number of threads, so neither does the order of any sum. The constants
come from measurement, and change only the speed.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from keras_pooling.ops.core import dtypes
from keras_pooling.ops.core.primitives import Primitive
from keras_pooling.ops.core.windows import Windows
from keras_pooling.ops.engines import kernel_layout
from keras_pooling.ops.engines.numba.codegen.vectors import CACHE_LINE
from keras_pooling.ops.engines.numba.kernels import (
    direct,
    index_kernel,
    interleaving,
    large_windows,
    window_kernel,
)
from keras_pooling.ops.engines.numba.kernels.records import Cut, Launch, Region
from keras_pooling.ops.engines.numba.kernels.reductions import Format
from keras_pooling.ops.engines.numba.runtime import tiles
from keras_pooling.ops.engines.numba.runtime.tiles import AxisMap, Bands
from keras_pooling.ops.geometry.sliding import Sliding

SMALL = 2**13
"""Below this many reads any loop is fast enough, so all such calls use a plain kernel, and fewer
kernels are compiled."""
JOB = 2**16
"""The fewest elements in a job, since fewer are not worth waking a thread for. A job has up to
`_JOB_RANGE` times as many, as long as there are still `_JOBS` jobs to share among the threads."""
_JOB_RANGE, _JOBS = 8, 32
INTERLEAVED_TILE = 2**16
SEPARABLE_TILE = 2**16
BAND = 2**16
"""Elements in a tile, and in a band of the index kernel. They have to fit the L2 cache."""
STREAMED = 2**23
"""A result of at least this many bytes is written with non-temporal stores, which bypass the cache.
In the cache it would only evict the input."""
_VECTOR_BYTES, _MOST_LANES = 128, 64
"""The widest vector. It fills several registers, which hides the latency of a merge."""
_FEW_CHANNELS = 8
"""Fewer channels do not fill a register, so the vectors run along a row or across planes."""
_MOST_COLUMNS = 5
"""Wider windows are not unrolled."""
_LARGE_WINDOW, _MANY_VECTORS = 48, 2
"""The loop for large windows needs this many cells in a window, and vectors in a cell."""
_MOST_STRIDE = 4
"""At a larger stride, a vector along a row would discard most of what it loads."""
_SHORTEST_RUN = 256
"""A tile's rows should be at least this many elements long."""
_LEAD = 1024
"""Elements that are prefetched beyond the rows that a window needs."""
_FARTHEST_PREFETCH = 2**17
"""The prefetch reaches at most this many bytes ahead."""
_SEPARABLE_READ, _SEPARABLE_WRITE = 5, 5
"""The separable loop's cost for each source and each target of an axis. The unit is one read of the
direct loop."""
_RING_COST = 4
"""The cost of storing a target in the ring buffer and loading it again, in the same unit."""
_END_COST = 32
"""With vectors along a row, an element outside `tiles.interior` costs as much as this many inside
it."""
_FOLLOWING_COST, _FOLLOWING_CHANNELS = 1.2, 16
"""In the index kernel, one winner costs as much as `_FOLLOWING_COST` vector reads. With fewer than
`_FOLLOWING_CHANNELS` channels, the index kernel is always faster than the window kernel."""
_INTERLEAVED_SCRATCH, _INTERLEAVED_SHARE = 2**21, 64
"""A thread's interleaved tiles may take this many bytes, or one 64th of a large input."""

Variant: TypeAlias = window_kernel.Variant | index_kernel.Variant


class Problem(NamedTuple):
    primitive: Primitive
    windows: Windows
    layout: kernel_layout.Layout
    dtype: str
    indices: str | None
    """The type of the winners or the norms, if there are any."""

    @property
    def planes(self) -> int:
        return self.layout.samples * self.layout.planes

    @property
    def reads(self) -> float:
        """About how many cells the windows of one plane and channel hold."""
        return math.prod(map(tiles.cells_held, self.windows.axes))

    @property
    def short_tables(self) -> bool:
        return any(tiles.shorten(axis).removed for axis in self.windows.axes)

    @property
    def small(self) -> bool:
        return self.reads * self.planes * self.layout.channels < SMALL


class Choice(NamedTuple):
    variant: Variant
    axes: list[AxisMap]
    launches: list[Launch]


def choose(problem: Problem) -> Choice:
    if _follows_winners(problem):
        return _index_choice(problem)
    axes = tiles.axis_maps(problem.windows, problem.primitive.backward)
    separable = _is_separable(problem, axes)
    few = problem.layout.channels < _FEW_CHANNELS and not problem.small
    choice = _along_rows(problem, axes) if few and not separable else None
    if few and choice is None:
        choice = _interleaved(problem, axes, separable)
    return choice or _across_channels(problem, axes, separable)


def _follows_winners(problem: Problem) -> bool:
    """Whether to use the index kernel, which goes straight to the cell that each winner names.

    The window kernel instead compares the winner with every cell of its window.
    """
    if problem.primitive is not Primitive.SCATTER_ADD:
        return problem.primitive is Primitive.GATHER
    windows, channels = problem.windows, problem.layout.channels
    if not windows.winners_are_offsets or problem.small or channels < _FOLLOWING_CHANNELS:
        return True
    lanes = min(channels, _VECTOR_BYTES // dtypes.itemsize("float32"))
    return problem.reads > _FOLLOWING_COST * lanes * math.prod(windows.output_sizes)


def _buffered_reads(problem: Problem, axes: Sequence[AxisMap]) -> float:
    """The buffered loop's cost, in the unit of `Problem.reads`, or infinity if it cannot run."""
    outer, windows = axes[0], problem.windows
    serves = problem.primitive in (Primitive.MAX, Primitive.ARGMAX, Primitive.SUM)
    if problem.small or not serves or windows.rank == 1 or outer.dilation > 1:
        return math.inf
    slabs = problem.reads / (outer.targets * outer.window_size) * outer.sources
    return slabs + (outer.window_size + _RING_COST) * math.prod(windows.output_sizes)


def _is_separable(problem: Problem, axes: Sequence[AxisMap]) -> bool:
    if problem.small or problem.primitive in (Primitive.SCATTER_ADD, Primitive.NORM_GRADIENT):
        return False
    elements, cost = float(math.prod(axis.sources for axis in axes)), 0.0
    for axis in reversed(axes):
        if axis.axis is not None:
            after = elements / axis.sources * axis.targets
            cost += _SEPARABLE_READ * elements + _SEPARABLE_WRITE * after
            elements = after
    return min(problem.reads, _buffered_reads(problem, axes)) > cost


def _variant(
    problem: Problem,
    axes: Sequence[AxisMap],
    lanes: int,
    separable: bool,
    interleaved: bool = False,
) -> window_kernel.Variant:
    """Chooses the kernel's types and its unrolling, for at most `lanes` lanes."""
    primitive, dtype, windows = problem.primitive, problem.dtype, problem.windows
    op = kernel_layout.operation(primitive, windows, dtype)
    values, indices = dtypes.widened(dtype), None
    target = windows.sum_dtype(dtype) if op == "sum" else dtype
    if op in ("sum", "sum_transpose"):
        window_sizes = [axis.window_size for axis in axes]
        longest_run = max(window_sizes) if separable else None
        values = kernel_layout.sum_type(dtype, target, math.prod(window_sizes), longest_run)
    elif op == "norm":
        values = "float64"
    elif interleaved and dtypes.itemsize(values) < 4:  # blocks are transposed as 32-bit lanes
        values = "int32"
    if primitive is Primitive.ARGMAX or primitive is Primitive.SCATTER_ADD:
        # Indices that are as wide as the values can share their comparison masks.
        narrow = primitive is Primitive.ARGMAX and dtypes.itemsize(values) == 1
        indices = "int32" if windows.winners_are_offsets and not narrow else windows.winner_dtype
    if not interleaved:
        lanes = min(lanes, _VECTOR_BYTES // dtypes.itemsize(values), _MOST_LANES)
    unrolls = not (separable or problem.small) and axes[2].window_size <= _MOST_COLUMNS
    return window_kernel.Variant(
        Format(op, lanes, values, indices, divides_once=op == "sum" and dtype not in dtypes.FLOATS),
        source=dtype,
        target=target,
        indices=problem.indices,
        columns=axes[2].window_size if unrolls else 0,
        separable=windows.rank if separable else 0,
        buffered=not separable and _buffered_reads(problem, axes) < problem.reads,
        interleaved=interleaved,
        short_tables=problem.short_tables,
    )


def _across_channels(problem: Problem, axes: list[AxisMap], separable: bool) -> Choice:
    channels = problem.layout.channels
    lanes = 1 if problem.small else 2 ** (channels.bit_length() - 1)
    variant = _variant(problem, axes, lanes, separable)
    size = dtypes.itemsize(variant.target)
    cell, vector = channels * size, variant.form.lanes * size
    written = problem.planes * math.prod(axis.targets for axis in axes) * cell
    if written >= STREAMED and not separable and cell % vector == vector % CACHE_LINE == 0:
        variant = variant._replace(form=variant.form._replace(streams=True))
    if not (separable or variant.buffered):
        if _has_large_windows(problem, axes, variant.form.lanes):
            variant = variant._replace(large_windows=True)
        else:
            variant = variant._replace(prefetches=_prefetches(problem, axes))
    return Choice(variant, axes, [_launch(problem, variant, axes)])


def _has_large_windows(problem: Problem, axes: Sequence[AxisMap], lanes: int) -> bool:
    if problem.small or problem.primitive.backward or axes[2].window_size <= _MOST_COLUMNS:
        return False
    cells = math.prod(axis.window_size for axis in axes)
    return cells >= _LARGE_WINDOW and problem.layout.channels >= _MANY_VECTORS * lanes


def _prefetches(problem: Problem, axes: Sequence[AxisMap]) -> bool:
    """Whether to prefetch the input.

    That pays in a forward pass if the input is large, the windows read most of it, and the rows of
    one window fit in the cache.
    """
    cell = problem.layout.channels * dtypes.itemsize(problem.dtype)
    cells, first = math.prod(axis.sources for axis in axes), problem.windows.axes[0]
    large = problem.planes * cells * cell >= STREAMED and 2 * problem.reads > cells
    near = (first.window_size or 1) * cells // first.input_size * cell <= _FARTHEST_PREFETCH
    return large and near and not problem.primitive.backward


def _along_rows(problem: Problem, axes: list[AxisMap]) -> Choice | None:
    """Runs vectors along a row, if the windows are regular and the rows are long enough."""
    axis, channels = problem.windows.axes[-1], problem.layout.channels
    rule = axis.rule
    if not isinstance(rule, Sliding) or rule.stride > _MOST_STRIDE:
        return None
    interior = tiles.interior(axis, problem.primitive.backward)
    elements = (interior.stop - interior.start) * channels
    ends = axes[2].targets * channels - elements
    if elements < _FEW_CHANNELS or _END_COST * ends > elements * rule.stride**2:
        return None
    variant = _variant(problem, axes, 2 ** (elements.bit_length() - 1), separable=False)
    if variant.form.lanes < channels * interior.step:
        return None
    variant = variant._replace(
        form=variant.form._replace(stride=rule.stride, channels=channels),
        buffered=False,
        prefetches=_prefetches(problem, axes),
    )
    launch = _launch(problem, variant, axes)
    launch.window = rule.window_size
    launch.interior_start, launch.interior_stop = interior.start, interior.stop
    return Choice(variant, axes, [launch])


def _interleaved(problem: Problem, axes: list[AxisMap], separable: bool) -> Choice | None:
    """Runs vectors across planes. With few planes, each is cut into bands that count as planes."""
    if problem.primitive is Primitive.NORM_GRADIENT:  # interleaving takes only two operands
        return None
    planes, channels = problem.layout.planes, problem.layout.channels
    # With this many planes, the unused lanes of the last group are a small share of the work.
    plenty = planes >= 4 * interleaving.LANES
    wanted = 1 if plenty else interleaving.LANES // math.gcd(planes, interleaving.LANES)
    bands = tiles.bands(problem.windows.axes[0], problem.primitive.backward, wanted)
    filled = planes * max(band.copies for band in bands) / interleaving.LANES
    if filled <= channels / _FEW_CHANNELS:
        return None
    variant = _variant(problem, axes, interleaving.LANES, separable, interleaved=True)
    variant = variant._replace(form=variant.form._replace(channels=int(channels == 1)))
    launches = [_launch(problem, variant, axes, band) for band in bands]
    elements = problem.planes * math.prod(axis.sources for axis in axes) * channels
    budget = max(
        _INTERLEAVED_SCRATCH, elements * dtypes.itemsize(problem.dtype) // _INTERLEAVED_SHARE
    )
    fits = all(launch.stack.end <= budget for launch in launches)
    return Choice(variant, axes, launches) if fits else None


def _launch(
    problem: Problem,
    variant: window_kernel.Variant,
    axes: Sequence[AxisMap],
    band: Bands | None = None,
) -> Launch:
    """The jobs for one band of the first pooled axis, or for all of it."""
    channels, lanes = problem.layout.channels, variant.form.lanes
    slot = tiles.SLOTS[problem.windows.rank][0]
    band = band or Bands(0, axes[slot].targets)
    ranges = [range(axis.targets) for axis in axes]
    ranges[slot] = range(band.first, band.stop)
    sources = math.prod(axis.sources for axis in axes)
    targets = math.prod(axis.targets for axis in axes)
    total = problem.planes * max(sources, targets) * channels
    job = min(max(total / _JOBS, JOB), _JOB_RANGE * JOB)
    if variant.interleaved:
        cells = (SEPARABLE_TILE if variant.separable else INTERLEAVED_TILE) / (lanes * channels)
    else:
        cells = SEPARABLE_TILE / lanes if variant.separable else job / channels
    lengths = tiles.fit(axes, list(map(len, ranges)), cells, _SHORTEST_RUN / channels)
    tile = max(math.prod(map(tiles.reach, axes, lengths)), math.prod(lengths)) * channels
    group = lanes if variant.interleaved else max(int(job / tile), 1)
    launch = _jobs(problem, ranges, lengths, group, band.copies)

    source_slab = math.prod(axis.sources for axis in axes[slot + 1 :]) * channels
    target_slab = math.prod(axis.targets for axis in axes[slot + 1 :]) * channels
    launch.source_shift = band.source_shift * source_slab
    launch.target_shift = (band.stop - band.first) * target_slab
    launch.index_shift = (
        0 if problem.windows.winners_are_offsets else band.source_shift * axes[slot].index_stride
    )
    launch.dilated_size = axes[slot].dilated_size
    launch.prefetch_lead = axes[slot].window_size * source_slab + _LEAD
    launch.prefetch_ratio = (sources << direct.RATIO_BITS) // targets
    _lay_out(launch, _scratch(problem, variant, axes, launch))
    return launch


def _jobs(
    problem: Problem, ranges: Sequence[range], lengths: Sequence[int], group: int, bands: int = 1
) -> Launch:
    launch = Launch(planes=problem.layout.planes * bands, group=group, bands=bands)
    launch.jobs = problem.layout.samples * math.ceil(launch.planes / group)
    for slot, (targets, length) in enumerate(zip(ranges, lengths)):
        count = math.ceil(len(targets) / length)
        launch.cuts[slot] = Cut(targets.start, targets.stop, length, count)
        launch.jobs *= count
    return launch


class _RegionSize(NamedTuple):
    """The bytes that a region needs."""

    values: int
    indices: int = 0


def _scratch(
    problem: Problem, variant: window_kernel.Variant, axes: Sequence[AxisMap], launch: Launch
) -> dict[str, _RegionSize]:
    form, backward = variant.form, problem.primitive.backward

    def vectors(count: int, has_indices: bool) -> _RegionSize:
        indices = dtypes.itemsize(form.indices) if has_indices and form.indices else 0
        return _RegionSize(
            count * form.lanes * dtypes.itemsize(form.values), count * form.lanes * indices
        )

    needs = {}
    if not variant.separable:
        needs["rows"] = _RegionSize(
            8 * direct.ROW_WORDS * max(axes[0].window_size * axes[1].window_size, 1)
        )
    targets = [cut.length for cut in launch.cuts]
    if variant.buffered:
        channels = problem.layout.channels * (form.lanes if variant.interleaved else 1)
        ring = axes[0].dilated_size * targets[1] * targets[2] * channels
        needs["partials"] = vectors(math.ceil(ring / form.lanes), True)
    if variant.large_windows:
        channels = min(problem.layout.channels, large_windows.BLOCK)
        needs["partials"] = vectors(math.ceil(channels / form.lanes), True)
    if not (variant.interleaved or variant.separable):
        return needs
    sources = [
        tiles.longest_reach(axis, cut.first, cut.stop, cut.length, backward)
        for axis, cut in zip(axes, launch.cuts)
    ]
    if variant.interleaved:
        channels = problem.layout.channels
        needs["lanes"] = _RegionSize(8 * 3 * interleaving.LANES)  # two offsets and a shift for each
        needs["source_tile"] = vectors(math.prod(sources) * channels, backward)
        needs["target_tile"] = vectors(math.prod(targets) * channels, not backward)
    if variant.separable:
        rows = sources[1] + sources[0] * targets[1]
        needs["partials"] = vectors(rows * targets[2] if variant.separable > 1 else 0, True)
        needs["stack"] = vectors(
            max(min(n, axis.dilated_size) for axis, n in zip(axes, sources)), True
        )
    return needs


def _lay_out(launch: Launch, needs: dict[str, _RegionSize]) -> None:
    """Places the scratch regions one after another, so that `launch.stack.end` is their total."""

    def whole_lines(size: int) -> int:
        return math.ceil(size / CACHE_LINE) * CACHE_LINE

    end = 0
    for name in ("rows", "lanes", "source_tile", "target_tile", "partials", "stack"):
        room = needs.get(name, _RegionSize(0))
        indices = end + whole_lines(room.values)
        region = Region(end, indices, indices + whole_lines(room.indices))
        setattr(launch, name, region)
        end = region.end


def _index_choice(problem: Problem) -> Choice:
    windows = problem.windows
    channels = problem.layout.channels
    scatters = problem.primitive.backward
    axes, slot = tiles.axis_maps(windows, backward=False), tiles.SLOTS[windows.rank][0]
    assert problem.indices
    variant = index_kernel.Variant(
        scatters, problem.dtype, problem.indices, channels == 1, slot, problem.short_tables
    )
    lengths = [axis.sources if scatters else axis.targets for axis in axes]
    ranges, dilated_size = list(map(range, lengths)), axes[slot].dilated_size
    slab = math.prod(lengths[slot + 1 :]) * channels
    length = max(BAND // slab, 1)
    if scatters:
        # A window that crosses a band's edge is visited by both bands, so a band has to be several
        # windows long. With padding, the starts of dilated windows are not sorted, but only within
        # the first band.
        dilation = axes[slot].dilation
        length = max(length, 4 * (dilated_size - 1), dilated_size + dilation if dilation > 1 else 0)
    lengths[slot] = min(length, lengths[slot])
    plane = max(math.prod(windows.input_sizes), math.prod(windows.output_sizes)) * channels
    launch = _jobs(problem, ranges, lengths, max(BAND // plane, 1))
    launch.dilated_size = dilated_size
    _lay_out(
        launch,
        {"target_tile": _RegionSize(4 * lengths[slot] * slab if variant.sums_in_scratch else 0)},
    )
    return Choice(variant, axes, [launch])
