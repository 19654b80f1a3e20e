"""The CUDA source of one kernel: the constants that specialise it, followed by a `.cu` file."""

import functools
from importlib import resources
from typing import NamedTuple

THREADS = 128
PLANES, HEIGHT = -1, 1
"""Two values of `Variant.along`. The spatial axes are numbered 0 to 2, and axis 2 always exists."""

_TYPES = ("source", "target", "work", "winner", "offset")
_HEADERS = ("launch.cuh", "merging.cuh")


class Variant(NamedTuple):
    """What a kernel is compiled for. Each field but `file` becomes a type or constant in CUDA.

    No size of the input is among them, so a new shape rarely needs a new kernel.
    """

    file: str
    op: str = "max"
    source: str = "int32"
    target: str = "int32"
    work: str = "int32"
    """The type in registers."""
    winner: str = "uint8"
    reads_winners: bool = False
    writes_winners: bool = False
    winners_are_offsets: bool = False
    """Whether winners are offsets from each window's first cell, and not flat positions."""
    per_sample: bool = False
    dilated: bool = False
    fixed_divisor: bool = False
    offset: str = "uint32"
    rank: int = 1
    lanes: int = 1
    """How many neighbouring channels a thread has."""
    blocks: int = 1
    """How many blocks have to fit on a multiprocessor, which limits a thread's registers."""
    depth: int = 0
    rows: int = 0
    columns: int = 0
    run: int = 1
    along: int = PLANES
    ahead: int = 0
    groups: int = 0
    tile: int = 0
    overlaps: bool = False
    """The opening comments of `narrow.cu` and `scatter.cu` explain `depth` to `overlaps`."""

    def code(self) -> str:
        """A translation unit with one kernel, `entry`."""
        types = {name: getattr(self, name) for name in _TYPES}
        types["index"] = "uint64" if self.winner == "int64" else "uint32"
        numbers = {name: n for name, n in self._asdict().items() if not isinstance(n, str)}
        return "\n".join(
            [
                _text("numbers.cuh"),
                "enum class Op { max, min, nanmax, nanmin, sum, sum_transpose, scatter_add };",
                f"constexpr Op OP = Op::{self.op};",
                f"constexpr int THREADS = {THREADS};",
                *(f"using {name.title()} = {dtype};" for name, dtype in types.items()),
                *(f"constexpr int {name.upper()} = {n:d};" for name, n in numbers.items()),
                *map(_text, (*_HEADERS, f"{self.file}.cu")),
            ]
        )


@functools.cache
def _text(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text()
