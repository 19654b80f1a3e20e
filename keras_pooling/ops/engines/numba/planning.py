"""Picks the kind of loop for a call and cuts it into jobs.

Nothing here depends on the number of threads, so neither does the order of any sum.
"""

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from keras_pooling.ops.core import dtypes
from keras_pooling.ops.core.primitives import Primitive
from keras_pooling.ops.core.windows import Table, Windows
from keras_pooling.ops.engines import threads
from keras_pooling.ops.engines.numba import gathering, records, routing, tiles
from keras_pooling.ops.engines.numba.gathering import LAUNCH, Launch, Variant
from keras_pooling.ops.engines.numba.lanes import Format
from keras_pooling.ops.engines.numba.tiles import Bands, Line
from keras_pooling.ops.engines.numba.vectors import LINE
from keras_pooling.ops.geometry.sliding import Sliding

Plan: TypeAlias = Callable[[np.ndarray, np.ndarray, np.ndarray], None]
"""A function of the bytes of the operand, the result and the winners."""
Run: TypeAlias = tuple[list[Line], Launch]

SMALL = 2**16
"""Below this many reads, any loop is quick, and the one that is quickest to compile serves."""
JOB = 2**17
"""The fewest elements that are worth waking a thread for. A job has one to four times as many."""
WOVEN_TILE = 2**15
SEPARABLE_TILE = 2**16
WOVEN_LANES = 16
STREAMED = 2**23
"""Bytes of a result from which on it would only push the input out of the cache."""
_LONGEST_FLOAT32_SUM = 1024


def _itemsize(dtype: str) -> int:
    return dtypes.numpy_dtype(dtype).itemsize if dtype else 0


def _reads(windows: Windows, tables: Sequence[Table]) -> float:
    """How many cells the windows of one plane and channel hold."""
    return math.prod(float(table.count.mean()) * m for table, m in zip(tables, windows.lengths))


def _separable_cost(axes: Sequence[Line]) -> float:
    """In the unit of `_reads`."""
    cells, cost = math.prod(line.sources for line in axes), 0.0
    for line in reversed(axes):
        after = cells / line.sources * line.targets
        cost += (line is not tiles.UNIT) * (3.5 * cells + 3 * after)
        cells = after
    return cost


def _format(primitive: Primitive, windows: Windows, dtype: str, terms: int, woven: bool) -> Format:
    """The types in registers."""
    op = {Primitive.SUM: "sum", Primitive.SPREAD: "spread", Primitive.PLACE: "place"}.get(primitive)
    values, labels = dtypes.widened(dtype), ""
    if op is None:
        op = "nanmax" if windows.skip_nans and dtype in dtypes.FLOATS else "max"
        values = "int32" if woven and _itemsize(values) < 4 else values
    elif op != "place":
        long = dtype == "float64" or terms > _LONGEST_FLOAT32_SUM
        values = "float64" if long else "float32"
    if primitive is Primitive.ARGMAX or primitive is Primitive.PLACE:
        labels = "int32" if windows.local and _itemsize(values) > 1 else windows.winner_dtype
    return Format(op, WOVEN_LANES, values, labels)


def _regions(variant: Variant, axes: Sequence[Line], channels: int) -> np.ndarray:
    """The layout of a thread's scratch memory."""
    targets = [int((line.tiles[:, 1] - line.tiles[:, 0]).max()) for line in axes]
    sources = [int((line.tiles[:, 3] - line.tiles[:, 2]).max()) for line in axes]
    cells = [0] * 4
    if variant.woven:
        cells[:2] = math.prod(sources) * channels, math.prod(targets) * channels
    if variant.separable:
        stack = max(min(n, (line.span - 1) * line.step + 1) for line, n in zip(axes, sources))
        cells[2:] = (sources[1] + sources[0] * targets[1]) * targets[2], max(stack, 1)
    form, sizes = variant.form, [0]
    for region, count in enumerate(cells):
        labelled = (region == 0) == (form.op == "place")
        sizes += [count * _itemsize(form.values), count * _itemsize(form.labels) * labelled]
    return np.cumsum([-(-size * form.lanes // 64) * 64 for size in sizes], dtype=np.int64)


def _launch(variant: Variant, whole: Launch, axes: Sequence[Line], slot: int, band: Bands) -> Run:
    """The jobs for one band of axis `slot`."""
    axes, channels, lanes = list(axes), whole.channels, variant.form.lanes
    lengths = [line.targets for line in axes]
    lengths[slot] = band.stop - band.first
    sources, targets = (math.prod(sizes) for sizes in zip(*((a.sources, a.targets) for a in axes)))
    job = min(
        max(whole.samples * whole.planes * max(sources, targets) * channels / 32, JOB), 4 * JOB
    )
    if variant.woven:
        room = (SEPARABLE_TILE if variant.separable else WOVEN_TILE) / (lanes * channels)
    else:
        room = SEPARABLE_TILE / lanes if variant.separable else job / channels
    lengths = tiles.fit(axes, lengths, room, 256 / channels)
    for a, length in enumerate(lengths):
        axes[a] = tiles.cut(axes[a], length, *(band[:2] if a == slot else ()))
    size = max(math.prod(map(tiles.reach, axes, lengths)), math.prod(lengths)) * channels
    dense = 2 * math.prod(line.span for line in axes) * targets > sources  # most cells are read
    after = axes[slot + 1 :]
    slab = math.prod(line.sources for line in after) * channels
    return axes, whole._replace(
        planes=whole.planes * band.copies,
        group=lanes if variant.woven else max(int(job / size), 1),
        bands=band.copies,
        source_shift=band.source_shift * slab,
        target_shift=(band.stop - band.first)
        * math.prod(line.targets for line in after)
        * channels,
        label_shift=0 if whole.local else band.source_shift * axes[slot].radix,
        lead=axes[slot].span * slab + 1024 if dense else 0,
        ratio=sources / targets,
        regions=_regions(variant, axes, channels),
    )


def _along(
    primitive: Primitive, windows: Windows, table: Table, channels: int
) -> tuple[Sliding, range, int] | None:
    """The last axis's rule, its interior and the lanes, if vectors can run along its rows."""
    axis = windows.axes[-1]
    if not isinstance(axis.rule, Sliding) or channels >= 8 or axis.rule.stride > 4:
        return None
    inner = tiles.interior(axis, table, primitive.backward)
    elements = (inner.stop - inner.start) * channels
    lanes = next((n for n in (64, 32, 16, 8) if elements >= n), 0)
    ends = (axis.size if primitive.backward else axis.length) * channels - elements
    if min(lanes, 16) < channels * inner.step or 32 * ends > elements * axis.rule.stride**2:
        return None  # an element at an end costs as much as a vector
    return axis.rule, inner, lanes


def choose(
    primitive: Primitive,
    windows: Windows,
    tables: Sequence[Table],
    shape: Sequence[int],
    dtype: str,
) -> tuple[Variant, list[Run]]:
    """The variant of the gathering kernel, and its launches."""
    planes, channels = math.prod(shape[: windows.first]), math.prod(shape[windows.stop :])
    scaled = primitive is Primitive.SUM or primitive is Primitive.SPREAD
    axes = tiles.lines(windows, tables, primitive.backward, scaled)
    samples = max(len(line.start) for line in axes)
    whole = Launch(channels, samples, planes // samples, windows.local)
    reads, slot = _reads(windows, tables), tiles.SLOTS[windows.rank][0]
    small = reads * planes * channels < SMALL
    separable = not small and primitive is not Primitive.PLACE and reads > _separable_cost(axes)
    terms = (max if separable else math.prod)([line.span for line in axes])

    def variant(lanes: int, woven: bool) -> Variant:
        form = _format(primitive, windows, dtype, terms, woven)
        if not woven:  # two 512-bit vectors hide the latency of a merge
            form = form._replace(lanes=min(lanes, 128 // _itemsize(form.values), 64))
        target = dtypes.averaged(dtype) if primitive is Primitive.SUM else dtype
        return Variant(form, dtype, target, form.labels and windows.winner_dtype, separable, woven)

    along = None if small or separable else _along(primitive, windows, tables[-1], channels)
    if along is not None:
        rule, inner, lanes = along
        strided = variant(lanes, False)
        strided = strided._replace(
            form=strided.form._replace(stride=rule.stride, channels=channels)
        )
        whole = whole._replace(
            window=rule.size,
            interior_start=inner.start,
            interior_stop=inner.stop,
            interior_step=inner.step,
        )
        return strided, [_launch(strided, whole, axes, slot, Bands(0, axes[slot].targets))]
    if channels < 8 and not small:
        wanted = (
            1
            if whole.planes >= 4 * WOVEN_LANES
            else WOVEN_LANES // math.gcd(whole.planes, WOVEN_LANES)
        )
        bands = tiles.bands(windows.axes[0], tables[0], primitive.backward, wanted)
        filled = whole.planes * max(band.copies for band in bands) / WOVEN_LANES
        if filled * 8 > channels:
            woven = variant(WOVEN_LANES, True)
            launches = [_launch(woven, whole, axes, slot, band) for band in bands]
            budget = max(2**21, math.prod(shape) * _itemsize(dtype) // 64)
            if all(launch.regions[-1] <= budget for _, launch in launches):
                return woven, launches
    plain = variant(1 if small else 2 ** (channels.bit_length() - 1), False)
    cell, vector = (count * _itemsize(plain.target) for count in (channels, plain.form.lanes))
    written = planes * math.prod(line.targets for line in axes) * cell
    if written >= STREAMED and not separable and cell % vector == vector % LINE == 0:
        plain = plain._replace(form=plain.form._replace(streams=1))
    return plain, [_launch(plain, whole, axes, slot, Bands(0, axes[slot].targets))]


def _routes(
    primitive: Primitive, windows: Windows, tables: Sequence[Table], shape: Sequence[int]
) -> bool:
    """Whether following each winner beats comparing it with every cell of its window."""
    if primitive is not Primitive.PLACE:
        return primitive is Primitive.PICK
    channels, reads = math.prod(shape[windows.stop :]), _reads(windows, tables)
    few = channels < 16 or math.prod(shape) < SMALL
    return few or not windows.local or reads > 1.5 * min(channels, 32) * math.prod(windows.lengths)


def plan(
    primitive: Primitive,
    windows: Windows,
    tables: Sequence[Table],
    shape: tuple[int, ...],
    dtype: str,
    winner_dtype: str,
) -> Plan:
    dtype = "uint8" if dtype == "bool" else dtype
    if _routes(primitive, windows, tables, shape):
        return routing.plan(primitive.backward, windows, tables, shape, dtype, winner_dtype)
    variant, launches = choose(primitive, windows, tables, shape, dtype)
    kernel = gathering.kernel(variant)
    parts = [_bind(kernel, variant, *launch) for launch in launches]

    def run(x: np.ndarray, y: np.ndarray, winners: np.ndarray) -> None:
        for part in parts:
            part(x, y, winners)

    return run if len(parts) > 1 else parts[0]


def _bind(kernel: Callable[..., None], variant: Variant, axes: list[Line], launch: Launch) -> Plan:
    jobs = launch.samples * -(-launch.planes // launch.group)
    jobs *= math.prod(len(line.tiles) for line in axes)
    cells = math.prod(int(line.tiles[-1, 1] - line.tiles[0, 0]) for line in axes)
    cells *= max(1, math.prod(line.sources // line.targets for line in axes))
    most = min(jobs, cells * launch.channels * launch.planes * launch.samples // JOB)
    rows = max(1 if variant.separable else axes[0].span * axes[1].span, WOVEN_LANES)
    packed = records.pack(LAUNCH, launch)[0], records.pack(records.LINE, *map(records.line, axes))

    def run(x: np.ndarray, y: np.ndarray, winners: np.ndarray, _kept: object = axes) -> None:
        def work(counter: np.ndarray) -> None:
            scratch = np.empty(launch.regions[-1] + 63, np.uint8)
            notes = np.empty((5, rows), np.int64), np.empty(rows)
            kernel(x, y, winners, *packed, scratch, *notes, counter)

        threads.share(work, most)

    return run
