"""The kernel in which every target gathers from its sources, so no two threads share a target."""

from typing import NamedTuple

from keras_pooling.ops.engines.numba import code, compiler, weaving
from keras_pooling.ops.engines.numba.code import Int, Ints
from keras_pooling.ops.engines.numba.direct import RowLoop, direct
from keras_pooling.ops.engines.numba.jobs import Tile, tile_of
from keras_pooling.ops.engines.numba.memory import View, scratch_view
from keras_pooling.ops.engines.numba.reductions import REDUCTIONS, Format, Reduction
from keras_pooling.ops.engines.numba.separable import separable
from keras_pooling.ops.engines.numba.staged import staged
from keras_pooling.ops.engines.numba.swept import swept
from keras_pooling.ops.engines.numba.weaving import Loom


class Variant(NamedTuple):
    """What a kernel is compiled for."""

    form: Format
    source: str
    target: str
    labels: str | None
    """The types in the call's buffers."""
    columns: int = 0
    """As in `RowLoop`."""
    separable: int = 0
    """The number of axes, if they are taken one at a time."""
    staged: bool = False
    swept: bool = False
    woven: bool = False
    prefetches: bool = False
    folded: bool = False
    """Whether any axis has the table of a shorter one, as in `tiles.Fold`."""


def kernel(variant: Variant) -> int:
    """The address of `gather(call, job)`."""
    return compiler.address(gather, variant)


def gather(variant: Variant, call: Int, job: Int) -> None:
    reduction = REDUCTIONS[variant.form.op](variant.form)
    tile = tile_of(call, job, variant.folded, reduction.backward)
    labels = tile.buffer("labels", variant.labels) if variant.labels else None
    source = View(tile.buffer("source", variant.source), labels if reduction.backward else None)
    target = View(
        tile.buffer("target", variant.target, variant.form.streams),
        None if reduction.backward else labels,
    )
    if variant.form.stride:
        tile = tile._replace(channels=variant.form.channels)
    source = source.boxed(0, [side.sources for side in tile.sides], tile.channels)
    target = target.boxed(0, [side.targets for side in tile.sides], tile.channels)
    source_size = tile.sides[0].sources * source.strides[0]
    target_size = tile.sides[0].targets * target.strides[0]
    if variant.woven:
        _woven(variant, reduction, source, target, tile, source_size, target_size)
        return
    for plane in code.loop(tile.first_plane, tile.stop_plane):
        sources = source._replace(offset=plane * source_size)
        _reduce(variant, reduction, sources, target._replace(offset=plane * target_size), tile)


def _reduce(variant: Variant, reduction: Reduction, source: View, target: View, tile: Tile) -> None:
    if variant.separable:
        separable(reduction, source, target, tile, variant.separable)
    else:
        row_loop = RowLoop(reduction, source, target, tile, variant.columns, variant.prefetches)
        (staged if variant.staged else swept if variant.swept else direct)(row_loop)


def _woven(
    variant: Variant,
    reduction: Reduction,
    source: View,
    target: View,
    tile: Tile,
    source_size: Int,
    target_size: Int,
) -> None:
    form, launch = variant.form, tile.launch
    notes = tile.scratch + launch.lanes.values
    source_offsets, target_offsets, shifts = (Ints(notes + 8 * weaving.LANES * n) for n in range(3))
    for lane in code.loop(0, weaving.LANES):  # spare lanes repeat the last plane
        number = code.minimum(tile.first_plane + lane, tile.stop_plane - 1)
        plane, band = number // launch.bands, number % launch.bands
        source_offsets[lane] = plane * source_size + band * launch.source_shift
        target_offsets[lane] = plane * target_size + band * launch.target_shift
        shifts[lane] = band * launch.label_shift
    low, high = zip(*(side.reach() for side in tile.sides))
    first, stop = zip(*((side.first, side.stop) for side in tile.sides))
    tile = tile._replace(channels=(form.channels or tile.channels) * weaving.LANES)

    def woven_view(region: object, like: View) -> View:
        return scratch_view(tile.scratch, region, form.values, form.labels if like.labels else None)

    sources = woven_view(launch.source_tile, source).holding(low, high, tile.channels)
    targets = woven_view(launch.target_tile, target).holding(first, stop, tile.channels)
    Loom(source, source_offsets, low, high, sources).weave()
    _reduce(variant, reduction, sources, targets, tile)
    Loom(target, target_offsets, first, stop, targets).unweave(shifts, reduction.selects)
