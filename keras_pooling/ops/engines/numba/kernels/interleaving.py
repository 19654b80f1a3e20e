"""Interleaves the same tile of several planes, so that the planes become channels.

This is what vectorises channels-first and few-channel inputs. An interleaved tile fits in the
cache.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from keras_pooling.ops.engines.numba.codegen import code, vectors
from keras_pooling.ops.engines.numba.codegen.code import Int, Ints, Value, Word, builder
from keras_pooling.ops.engines.numba.kernels.memory import Memory, View

LANES = 16
"""The planes in an interleaved tile. In float32 they fill a cache line."""
_BLOCK = 8
"""The side of the square that `vectors.transpose` transposes."""


class Interleaver(NamedTuple):
    """Copies the elements from `first` to `stop` between `LANES` planes and one tile."""

    planes: View
    offsets: Ints
    """Where each plane starts."""
    first: Sequence[Int]
    stop: Sequence[Int]
    tile: View

    def _runs(self) -> Iterator[tuple[Int, Int, Int]]:
        """Yields each contiguous run's offset in a plane, its offset in the tile, and length."""
        (slab, row, cell), first = self.planes.strides, self.first
        depth, height, width = (b - a for a, b in zip(first, self.stop))
        length = width * cell
        whole_rows = length == row
        length = code.select(whole_rows, length * height, length)
        height = code.select(whole_rows, 1, height)
        whole_slabs = whole_rows & (length == slab)
        length = code.select(whole_slabs, length * depth, length)
        depth = code.select(whole_slabs, 1, depth)
        for i in code.loop(0, depth):
            for j in code.loop(0, height):
                at = (first[0] + i) * slab + (first[1] + j) * row + first[2] * cell
                yield at, (i * height + j) * length * LANES, length

    def _blocks(self) -> Iterator[tuple[list[Int], list[Int], Int]]:
        """Yields the square blocks to transpose.

        For each, it gives the offsets of its rows in the planes, their offsets in the tile, and its
        first lane.
        """
        for at, interleaved, length in self._runs():
            with code.either(length >= _BLOCK) as (long, short):
                for size, branch in ((_BLOCK, long), (1, short)):
                    with branch:
                        for lane in code.loop(0, LANES, size):
                            starts = [self.offsets[lane + p] + at for p in range(size)]
                            for block in code.loop(0, length, size):
                                e = code.minimum(block, length - size)
                                rows = [interleaved + (e + p) * LANES + lane for p in range(size)]
                                yield [start + e for start in starts], rows, lane

    def _memories(self) -> Iterator[tuple[Memory, Memory]]:
        yield self.planes.values, self.tile.values
        if self.planes.indices and self.tile.indices:
            yield self.planes.indices, self.tile.indices

    def interleave(self) -> None:
        for in_planes, in_tile, _ in self._blocks():
            for planes, tile in self._memories():
                for index, x in zip(in_tile, _transposed(planes, in_planes, tile.dtype)):
                    tile.store(index, x, tile.dtype)

    def deinterleave(self, shifts: Ints, exact: bool) -> None:
        """Copies the tile to the planes, and adds each plane's entry of `shifts` to its indices."""
        for in_planes, in_tile, lane in self._blocks():
            for has_indices, (planes, tile) in enumerate(self._memories()):
                for p, x in enumerate(_transposed(tile, in_tile, tile.dtype)):
                    if has_indices and planes.dtype != "uint8":
                        shift = code.raw(shifts[lane + p])
                        x = builder().add(
                            x, vectors.splat(shift, "int64", tile.dtype, x.type.count)
                        )
                    planes.store(in_planes[p], x, tile.dtype, exact)


def _transposed(memory: Memory, rows: Sequence[Word], dtype: str) -> list[Value]:
    square = [memory.load(index, range(len(rows)), dtype) for index in rows]
    return vectors.transpose(square) if len(rows) > 1 else square
