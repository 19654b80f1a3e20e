"""The kernel that reads one winner at a time, and goes to the cell that it names.

It computes `GATHER`, and also `SCATTER_ADD` where it is faster than the vectorised window kernel.

A job is a band of the first pooled axis. For `GATHER` it is a band of windows. For `SCATTER_ADD` it
is a band of cells, so that no two jobs add to the same cell.
"""

from collections.abc import Iterator
from typing import NamedTuple

from keras_pooling.ops.core import dtypes
from keras_pooling.ops.engines.numba.codegen import code, compiler, vectors
from keras_pooling.ops.engines.numba.codegen.code import Int, Ints, Variable, Word, builder
from keras_pooling.ops.engines.numba.kernels.jobs import Tile, TileAxis, tile_of
from keras_pooling.ops.engines.numba.kernels.memory import Memory, scratch_view


class Variant(NamedTuple):
    """What a kernel is compiled for."""

    scatters: bool
    dtype: str
    winners: str
    one_channel: bool
    cut: int
    """Which of the three axes is cut into bands."""
    short_tables: bool

    @property
    def sums_in_scratch(self) -> bool:
        """Whether sums are kept as float32 in the scratch memory until they are complete."""
        return self.scatters and self.dtype in dtypes.HALVES


def kernel(variant: Variant) -> int:
    """Compiles the kernel, and returns the address of `pool(call, job)`."""
    return compiler.address(pool, variant)


def pool(variant: Variant, call: Int, job: Int) -> None:
    tile = tile_of(call, job, variant.short_tables, transposed=False)
    if variant.one_channel:
        tile = tile._replace(channels=1)
    for plane in code.loop(tile.first_plane, tile.stop_plane):
        (_scatter_add if variant.scatters else _gather)(variant, tile, plane)


def _follow(
    variant: Variant, tile: Tile, plane: Int, ranges: list[tuple[Word, Word]]
) -> Iterator[tuple[Int, Int]]:
    """Yields, for each element of these windows, its offset and its winner's offset in the plane.

    The winner's offset may be out of range. The axes are those of the forward pass, so targets are
    windows.
    """
    (outer, middle, inner), channels = tile.axes, tile.channels
    winners, are_offsets = tile.buffer("indices", variant.winners), variant.winners == "uint8"
    offsets = Ints(tile.call.tables + tile.plan.offsets)
    cells = outer.sources * middle.sources * inner.sources
    for i in code.loop(*ranges[0]):
        for j in code.loop(*ranges[1]):
            row = ((plane * outer.targets + i) * middle.targets + j) * inner.targets
            corner = (outer.origin[i] * middle.sources + middle.origin[j]) * inner.sources
            for k in code.loop(*ranges[2]):
                first_cell = (corner + inner.origin[k]) * channels if are_offsets else 0
                for channel in [0] if variant.one_channel else code.loop(0, channels):
                    index = (row + k) * channels + channel
                    winner = Int(vectors.first(winners.load(index, [0], "int64")))
                    if are_offsets:
                        yield index, first_cell + offsets[winner] + channel
                    else:
                        # The index may come from the user. It is checked first, because its
                        # product with `channels` could overflow into the valid range.
                        cell = code.select(code.below(winner, cells), winner, -1)
                        yield index, cell * channels + channel


def _plane_size(tile: Tile, after: int = -1) -> Word:
    """The number of elements in one plane, counting only the axes after axis `after`."""
    size = tile.channels
    for axis in tile.axes[after + 1 :]:
        size = axis.sources * size
    return size


def _gather(variant: Variant, tile: Tile, plane: Int) -> None:
    source, target = (tile.buffer(name, variant.dtype) for name in ("source", "target"))
    size, dtype = _plane_size(tile), variant.dtype
    for index, at in _follow(variant, tile, plane, [(s.first, s.stop) for s in tile.axes]):
        with code.either(code.below(at, size)) as (inside, outside):
            with inside:
                target.store(index, source.load(plane * size + at, [0], dtype), dtype)
            with outside:
                target.store(index, vectors.constant(dtype, 1, 0), dtype)


def _starting_before(axis: TileAxis, cell: Int) -> Int:
    """How many windows start before `cell`, by bisection."""
    low, high = Variable(0), Variable(axis.targets)
    with code.as_long_as(lambda: low.get() < high.get()):
        middle = (low.get() + high.get()) >> 1
        before = axis.origin[middle] < cell
        low.set(code.select(before, middle + 1, low.get()))
        high.set(code.select(before, high.get(), middle))
    return low.get()


def _scatter_add(variant: Variant, tile: Tile, plane: Int) -> None:
    source, target = (tile.buffer(name, variant.dtype) for name in ("source", "target"))
    axis, slab = tile.axes[variant.cut], _plane_size(tile, variant.cut)
    low, size = axis.first * slab, (axis.stop - axis.first) * slab
    home, dtype = plane * _plane_size(tile) + low, dtypes.widened(variant.dtype)
    sums: Memory = target
    base: Word = home
    if variant.sums_in_scratch:
        sums, base = scratch_view(tile.scratch, tile.launch.target_tile, dtype, None).values, 0
    sums.check(base, size)
    code.call("memset", sums.at(base), 0, size * dtypes.itemsize(dtype))
    ranges: list[tuple[Word, Word]] = [(0, each.targets) for each in tile.axes]
    first_window = _starting_before(axis, axis.first - tile.launch.dilated_size + 1)
    ranges[variant.cut] = first_window, _starting_before(axis, axis.stop)
    add = builder().fadd if dtype in dtypes.FLOATS else builder().add
    for index, at in _follow(variant, tile, plane, ranges):
        with code.when(code.below(at - low, size)):
            cell = base + at - low
            sums.store(
                cell, add(sums.load(cell, [0], dtype), source.load(index, [0], dtype)), dtype
            )
    if variant.sums_in_scratch:
        for e in code.loop(0, size):
            target.store(home + e, sums.load(e, [0], dtype), dtype, exact=False)
