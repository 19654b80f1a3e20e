"""The CUDA source of one kernel: a `.cu` file under the constants that specialise it."""

import functools
from importlib import resources
from typing import NamedTuple

THREADS = 256


class Variant(NamedTuple):
    """What a kernel is compiled for. Each field but the first is a type or constant in it."""

    file: str
    op: str = "max"
    source: str = "int32"
    target: str = "int32"
    work: str = "int32"
    """The type in registers."""
    winner: str = "uint8"
    reads_winners: bool = False
    writes_winners: bool = False
    offset: str = "int32"
    rank: int = 1
    lanes: int = 1
    run: int = 1
    rows: int = 0
    columns: int = 0
    """The top of `reduce.cu` explains these four."""

    def code(self) -> str:
        """A translation unit with one kernel, `entry`."""
        types = {
            name: getattr(self, name) for name in ("source", "target", "work", "winner", "offset")
        }
        types["index"] = "int64" if self.winner == "int64" else "int32"
        numbers = ("reads_winners", "writes_winners", "rank", "lanes", "run", "rows", "columns")
        return "\n".join(
            [
                _text("numbers.cuh"),
                "enum class Op { max, min, nanmax, nanmin, sum, sum_transpose, scatter_add };",
                f"constexpr Op OP = Op::{self.op};",
                f"constexpr int THREADS = {THREADS};",
                *(f"using {name.title()} = {dtype};" for name, dtype in types.items()),
                *(f"constexpr int {name.upper()} = {getattr(self, name):d};" for name in numbers),
                _text("launch.cuh"),
                _text(f"{self.file}.cu"),
            ]
        )


@functools.cache
def _text(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text()
