"""The kernel that reduces windows. Each target reads its sources, and one thread writes it."""

from typing import NamedTuple

from keras_pooling.ops.engines.numba.codegen import code, compiler
from keras_pooling.ops.engines.numba.codegen.code import Int, Ints
from keras_pooling.ops.engines.numba.kernels import interleaving
from keras_pooling.ops.engines.numba.kernels.buffered import buffered
from keras_pooling.ops.engines.numba.kernels.direct import RowLoop, direct
from keras_pooling.ops.engines.numba.kernels.interleaving import Interleaver
from keras_pooling.ops.engines.numba.kernels.jobs import Tile, tile_of
from keras_pooling.ops.engines.numba.kernels.large_windows import large_windows
from keras_pooling.ops.engines.numba.kernels.memory import View, scratch_view
from keras_pooling.ops.engines.numba.kernels.reductions import REDUCTIONS, Format, Reduction
from keras_pooling.ops.engines.numba.kernels.separable import separable


class Variant(NamedTuple):
    """What a kernel is compiled for."""

    form: Format
    source: str
    target: str
    indices: str | None
    """The types in the call's buffers."""
    columns: int = 0
    """As in `RowLoop`."""
    separable: int = 0
    """The number of axes, if they are taken one at a time."""
    buffered: bool = False
    large_windows: bool = False
    interleaved: bool = False
    prefetches: bool = False
    short_tables: bool = False
    """Whether any axis has the table of a shorter one, as in `tiles.ShortAxis`."""


def kernel(variant: Variant) -> int:
    """Compiles the kernel, and returns the address of `pool(call, job)`."""
    return compiler.address(pool, variant)


def pool(variant: Variant, call: Int, job: Int) -> None:
    reduction = REDUCTIONS[variant.form.op](variant.form)
    tile = tile_of(call, job, variant.short_tables, reduction.backward)
    indices = tile.buffer("indices", variant.indices) if variant.indices else None
    source = View(tile.buffer("source", variant.source), indices if reduction.backward else None)
    target = View(
        tile.buffer("target", variant.target, variant.form.streams),
        None if reduction.backward else indices,
    )
    if variant.form.stride:
        tile = tile._replace(channels=variant.form.channels)
    source = source.boxed(0, [axis.sources for axis in tile.axes], tile.channels)
    target = target.boxed(0, [axis.targets for axis in tile.axes], tile.channels)
    source_size = tile.axes[0].sources * source.strides[0]
    target_size = tile.axes[0].targets * target.strides[0]
    if variant.interleaved:
        _interleaved(variant, reduction, source, target, tile, source_size, target_size)
        return
    for plane in code.loop(tile.first_plane, tile.stop_plane):
        sources = source._replace(offset=plane * source_size)
        _reduce(variant, reduction, sources, target._replace(offset=plane * target_size), tile)


def _reduce(variant: Variant, reduction: Reduction, source: View, target: View, tile: Tile) -> None:
    if variant.separable:
        separable(reduction, source, target, tile, variant.separable)
    else:
        row_loop = RowLoop(reduction, source, target, tile, variant.columns, variant.prefetches)
        loop = buffered if variant.buffered else large_windows if variant.large_windows else direct
        loop(row_loop)


def _interleaved(
    variant: Variant,
    reduction: Reduction,
    source: View,
    target: View,
    tile: Tile,
    source_size: Int,
    target_size: Int,
) -> None:
    form, launch = variant.form, tile.launch
    entries = tile.scratch + launch.lanes.values
    source_offsets, target_offsets, shifts = (
        Ints(entries + 8 * interleaving.LANES * n) for n in range(3)
    )
    for lane in code.loop(0, interleaving.LANES):  # spare lanes repeat the last plane
        number = code.minimum(tile.first_plane + lane, tile.stop_plane - 1)
        plane, band = number // launch.bands, number % launch.bands
        source_offsets[lane] = plane * source_size + band * launch.source_shift
        target_offsets[lane] = plane * target_size + band * launch.target_shift
        shifts[lane] = band * launch.index_shift
    low, high = zip(*(axis.reach() for axis in tile.axes))
    first, stop = zip(*((axis.first, axis.stop) for axis in tile.axes))
    tile = tile._replace(channels=(form.channels or tile.channels) * interleaving.LANES)

    def interleaved_view(region: object, like: View) -> View:
        return scratch_view(
            tile.scratch, region, form.values, form.indices if like.indices else None
        )

    sources = interleaved_view(launch.source_tile, source).holding(low, high, tile.channels)
    targets = interleaved_view(launch.target_tile, target).holding(first, stop, tile.channels)
    Interleaver(source, source_offsets, low, high, sources).interleave()
    _reduce(variant, reduction, sources, targets, tile)
    Interleaver(target, target_offsets, first, stop, targets).deinterleave(
        shifts, reduction.selects
    )
