"""The kernels' arguments. Each record here is the struct of its name in the CUDA source.

Every member is 64 bits wide, so an argument is a flat list of words.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

RATIO_BITS = 31
"""A `ratio` of cells to windows is a fixed-point number with this many fractional bits."""


@dataclasses.dataclass(frozen=True)
class Address:
    """A word whose value is known only at the launch. Most are pointers into a buffer."""

    buffer: str
    offset: int = 0


Word: TypeAlias = int | Address


def words(record: Any) -> Iterator[Word]:
    for member in record:
        yield from words(member) if isinstance(member, tuple) else [member]


class Divider(NamedTuple):
    """Divides numbers below 2**31 by a multiplication and a shift."""

    divisor: int
    magic: int
    shift: int


def divider(divisor: int) -> Divider:
    shift = (divisor - 1).bit_length()
    return Divider(divisor, 2**32 * (2**shift - divisor) // divisor + 1, shift)


class AxisMap(NamedTuple):
    """One axis, from targets to sources. The defaults are those of an axis that is not pooled."""

    table: Word = 0
    table_pitch: int = 0
    origins: Word = 0
    divisors: Word = 0
    window_pitch: int = 0
    sources: int = 1
    targets: int = 1
    dilation: int = 1
    window_size: int = 1
    ratio: int = 0
    index_stride: Divider = divider(2**30)  # above every index, so that the coordinate is 0


class Buffers(NamedTuple):
    source: Word = 0
    source_winners: Word = 0
    target: Word = 0
    target_winners: Word = 0


class WindowArguments(NamedTuple):
    """The argument of the kernels that visit every target, as in `launch.cuh`."""

    buffers: Buffers
    axes: tuple[AxisMap, ...]
    planes: int
    channels: int
    source_pitch: int
    target_pitch: int
    divisor: int
    threads: int
    first: tuple[int, ...]
    extent: tuple[Divider, ...]


class TileArguments(NamedTuple):
    """The argument of `scatter.cu`."""

    windows: WindowArguments
    step: int
    groups: tuple[Divider, ...]


class Transposition(NamedTuple):
    """The argument of `transpose.cu`."""

    table: Word
    displacements: Word
    ratio: int
    transposed_table: Address
    windows: int
    threads: int
    first_sample: int
    cells: Divider


class DrawnAxis(NamedTuple):
    runtime_table: Word = 0
    transposed_table: Word = 0
    cells: int = 0
    windows: int = 0
    width: int = 0


class Draws(NamedTuple):
    """The argument of `draw.cu`."""

    seeds: Address
    seed: Address
    draw: Address
    pseudo_random: int
    overlapping: int
    per_sample: int
    rank: int
    axes: tuple[DrawnAxis, ...]
