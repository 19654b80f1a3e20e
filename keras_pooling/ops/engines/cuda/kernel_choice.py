"""Chooses the kernel for a reduction or its gradient, and how its threads share the work.

The constants are estimates, based in part on instruction counts. They have not been tuned on a GPU.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from keras_pooling.ops.core import dtypes
from keras_pooling.ops.core.windows import Axis
from keras_pooling.ops.engines import kernel_layout
from keras_pooling.ops.engines.cuda.records import AxisMap
from keras_pooling.ops.engines.cuda.variants import HEIGHT, PLANES, THREADS, Variant
from keras_pooling.ops.engines.kernel_layout import Layout
from keras_pooling.ops.geometry.tables import host_table

PACK_BYTES = 16
"""The widest load."""
NARROW = 3
"""`narrow.cu` and `scatter.cu` take targets with up to this many sources on each axis."""
_BLOCKS = 512 // THREADS
"""This many blocks on a multiprocessor leave each thread 128 registers."""
_FEW_LANES, _RUN_OF_ONE_LANE = 4, 8
"""A thread with fewer than `_FEW_LANES` lanes computes a run of up to `_RUN_OF_ONE_LANE // lanes`
targets, so that they share the cost of computing its offsets."""
_FEW_PLANES = 4
"""With fewer planes than this, a thread's run of targets lies along the height, not the planes."""
_BYTES_AHEAD, _MOST_AHEAD = 16, 4
"""A thread loads about `_BYTES_AHEAD` bytes ahead, and at most `_MOST_AHEAD` slices. Cache lines
that are loaded earlier are evicted before they are used."""
_MANY_CHANNELS = 16
"""With this many channels or more, a tile cannot hold several rows of channels. `scatter.cu` is
then not used, and each cell gathers from its windows."""
_TILE_BYTES, _MOST_GROUPS = 2**14, 4
_TILES_IN_A_RUN = {9: 4, 16: 2}
"""Maps the most windows that a thread has in a tile to the most tiles in a run. Each window takes
registers, so more windows allow fewer tiles."""


def for_targets(
    variant: Variant, axes: Sequence[AxisMap], layout: Layout, aligned: bool
) -> Variant:
    """Chooses between `narrow.cu` and `reduce.cu`, in both of which a target reads its sources."""
    work, sizes = dtypes.widened(variant.source), [axis.window_size for axis in axes]
    if variant.op in ("sum", "sum_transpose"):
        terms = math.prod(sizes) if variant.op == "sum" else max(sizes)
        work = kernel_layout.sum_type(variant.source, variant.target, terms)
    itemsize = dtypes.itemsize(variant.source)
    lanes = math.gcd(layout.channels, PACK_BYTES // itemsize) if aligned else 1
    is_narrow = max(sizes) <= NARROW and variant.offset == "uint32"
    has_wide_types = any(dtypes.itemsize(t) == 8 for t in (variant.source, work, variant.offset))
    has_many_values = lanes == PACK_BYTES or (is_narrow and math.prod(sizes) > NARROW**2)
    blocks = 1 if has_wide_types or has_many_values else _BLOCKS
    variant = variant._replace(work=work, lanes=lanes, blocks=blocks)
    if not is_narrow:
        return variant

    depth, rows, columns = (1, 1, *sizes)[-3:]
    variant = variant._replace(file="narrow", depth=depth, rows=rows, columns=columns)
    run, along, length = _longest_run(variant), PLANES, layout.planes
    if length < min(run, _FEW_PLANES) and len(axes) > 1:
        along, length = HEIGHT, axes[-2].targets
    *_, across, stride = (1, *(axis.sources / axis.targets for axis in axes))
    # The bytes that one slice of sources brings into the cache.
    new_bytes = across * stride * lanes * itemsize
    return variant._replace(
        run=_even_part(length, run),
        along=along,
        ahead=min(max(round(_BYTES_AHEAD / new_bytes), 1), _MOST_AHEAD),
        overlaps=columns >= 2 * stride,
    )


def _longest_run(variant: Variant) -> int:
    if variant.lanes < _FEW_LANES:
        return _RUN_OF_ONE_LANE // variant.lanes
    sources = variant.depth * variant.rows * variant.columns
    # A second target would not fit in the registers.
    if variant.lanes == PACK_BYTES or sources > NARROW**2:
        return 1
    return 4 if sources == NARROW**2 and variant.lanes == _FEW_LANES else 2


def _even_part(length: int, most: int) -> int:
    """Cuts `length` into the fewest parts of at most `most`, evenly. Returns a part's length."""
    return math.ceil(length / math.ceil(length / most))


class Tiling(NamedTuple):
    """How `scatter.cu` covers a result. Its `TileArguments` explains `step` and `groups`."""

    variant: Variant
    step: int
    groups: tuple[int, ...]
    blocks: tuple[int, ...]
    """The number of blocks along the samples, the planes, each spatial axis and the channels."""


def for_tiles(
    variant: Variant, windows: Sequence[Axis], axes: Sequence[AxisMap], layout: Layout
) -> Tiling | None:
    """Lays out `scatter.cu` for a maximum's gradient, or returns None if `variant` is better.

    `variant` is what `for_targets` chose. `axes` has all three spatial axes, with cells as their
    targets.
    """
    has_few_channels = variant.lanes < _FEW_LANES and layout.channels < _MANY_CHANNELS
    if variant.file != "narrow" or variant.dilated or not has_few_channels:
        return None
    tilings = (
        _tiling(variant, windows, axes, layout, along, count)
        for along in (PLANES, *range(3 - len(windows), 3))
        for count in range(1, _MOST_GROUPS + 1)
    )
    return min(filter(None, tilings), key=_cost, default=None)


def _tiling(
    variant: Variant,
    windows: Sequence[Axis],
    axes: Sequence[AxisMap],
    layout: Layout,
    along: int,
    count: int,
) -> Tiling | None:
    """The largest tiles that cut the axis `along`, with `count` groups a thread, if any fit."""
    group = [axis.window_size for axis in axes]
    for a in range(max(along, HEIGHT, 3 - len(windows)), 3):
        group[a] = max(group[a], 2)  # so that more windows share a thread's offsets
    held = count * math.prod(group)
    if count > 1 and held > max(_TILES_IN_A_RUN):
        return None

    # A step is one plane, or one window of the axis that is cut.
    groups = (*(math.ceil(axis.sources / n) for axis, n in zip(axes, group)), layout.channels)
    most = count * THREADS // math.prod(groups[along + 1 :])
    elements = layout.channels * math.prod(axis.targets for axis in axes[along + 1 :])
    length = layout.planes
    if along != PLANES:
        earlier = axes[along].window_size - 1  # the windows that reach in from the tile before
        length, most = axes[along].sources, most * group[along] - earlier
        elements *= _longest_step(windows[along - 3])
    # A tile may start in the middle of a pack, so it needs room for one more pack.
    pack = PACK_BYTES // dtypes.itemsize(variant.target)
    most = min(most, (_TILE_BYTES // dtypes.itemsize(variant.work) - pack) // elements)
    if most < 1:
        return None
    step = _even_part(length, most)

    blocks = [layout.samples, layout.planes, *(axis.targets for axis in axes[: along + 1])]
    blocks[-1] = math.ceil(length / step)
    longest = max((run for room, run in _TILES_IN_A_RUN.items() if held <= room), default=1)
    run = _even_part(blocks[1], longest)
    blocks[1] = math.ceil(blocks[1] / run)
    variant = variant._replace(
        file="scatter",
        lanes=1,
        blocks=variant.blocks if held <= max(_TILES_IN_A_RUN) else 1,
        depth=group[0],
        rows=group[1],
        columns=group[2],
        run=run,
        along=along,
        ahead=0,
        groups=count,
        tile=math.ceil((step * elements + pack - 1) / (pack * THREADS)) * pack * THREADS,
        overlaps=any(axis.window_size > 1 for axis in axes),
    )
    return Tiling(variant, step, groups, (*blocks, *[1] * (3 - along)))


def _longest_step(axis: Axis) -> int:
    """The most cells from one window's start to the next. The ends of the axis count as starts."""
    if axis.rule is not None:
        return int(np.diff(host_table(axis).start[1:], prepend=0, append=axis.input_size).max())
    if axis.one_width and axis.window_size:
        return max(axis.steps[1], axis.window_size)
    if axis.window_size is None or axis.shared is None:
        return axis.input_size
    return axis.window_size - axis.shared


def _cost(tiling: Tiling) -> float:
    """Estimates a tiling's instructions, with a penalty for the registers that more groups use."""
    variant = tiling.variant
    windows = variant.groups * variant.depth * variant.rows * variant.columns
    to_set_up, for_each_tile = 50 + 35 * windows, 20 + 17 * windows + 3 * variant.tile // THREADS
    instructions = to_set_up + variant.run * for_each_tile
    return math.prod(tiling.blocks) * instructions * (0.7 + 0.3 * variant.groups)
