"""Counts the CUDA kernels' machine instructions for each byte that they move, on `sm_90`.

NVRTC compiles each kernel as CuPy would, and nvdisasm lists it. The kernels for narrow windows have
no loops, so the list bounds what a thread runs. Every thread is charged for all of it, even one
that is idle. Left out are the launches that only make tables, and the subroutine that a division
calls for extreme values.
"""

import functools
import importlib.metadata
import math
import re
import subprocess
import tempfile
from typing import NamedTuple

import numpy as np
from cuda.bindings import nvrtc

from benchmarks import machine, options
from benchmarks.results import Rows
from keras_pooling.ops.core import dtypes
from keras_pooling.ops.core.host import HOST
from keras_pooling.ops.core.primitives import Primitive
from keras_pooling.ops.core.windows import Draw, Windows
from keras_pooling.ops.engines.cuda.planning import Planner
from keras_pooling.ops.geometry import fractional, sliding

H100_ISSUES = 132 * 4 * 32 * 1.98e9 / 3.35e12
"""For each byte of its memory: multiprocessors x schedulers x threads x clock, over bandwidth."""
_RATIO = 1.41


class Case(NamedTuple):
    kind: str
    """"max" or "average"."""
    windows: str | tuple[int, int]
    """A size and a stride, or "disjoint", "overlapping" or "per-sample" for fractional ones."""
    sizes: tuple[int, ...] = (56, 56)
    channels: int = 64
    dtype: str = "float32"
    first: bool = False
    batch: int = 32

    @property
    def name(self):
        windows = self.windows if type(self.windows) is str else "{}/{}".format(*self.windows)
        shape = "x".join(map(str, self.shape(self.sizes)))
        return f"{windows} {self.kind} {shape} {'first' if self.first else 'last'} {self.dtype}"

    def shape(self, sizes):
        middle = (self.channels, *sizes) if self.first else (*sizes, self.channels)
        return (self.batch, *middle)

    def laid_out(self):
        """The windows, and the rows of their runtime tables."""
        if type(self.windows) is not str:
            rules = sliding.rules(len(self.sizes), *self.windows, "same")
            return Windows(1 + self.first, sliding.axes(HOST, rules, self.sizes)), ()
        draw = Draw(False, self.windows != "disjoint", self.windows == "per-sample")
        goal = fractional.target(len(self.sizes), _RATIO, None, None)
        axes = fractional.drawn(HOST, goal, self.sizes, np.zeros(2, int), draw, (self.batch,)).axes
        return Windows(1 + self.first, axes, draw=draw), (self.batch if draw.per_sample else 1,)


_VOLUME = {"sizes": (32, 32, 32), "channels": 32, "batch": 4}
MAIN_CASES = (
    Case("max", (2, 2)),
    Case("max", "disjoint"),
    Case("max", "overlapping"),
    Case("max", "overlapping", dtype="float16"),
    Case("max", "overlapping", first=True),
    Case("max", (2, 2), **_VOLUME),
)
CASES = (
    *MAIN_CASES,
    Case("max", "overlapping", dtype="bfloat16"),
    Case("max", "overlapping", dtype="float16", first=True),
    Case("max", "per-sample"),
    Case("max", "overlapping", (223, 223), 3),
    Case("max", "overlapping", (55, 55), 33),
    Case("max", "overlapping", (2001, 2001), 1, batch=1),
    Case("max", "overlapping", (4001,), first=True),
    Case("max", "disjoint", **_VOLUME, first=True),
    Case("max", "overlapping", **_VOLUME),
    Case("max", (2, 2), first=True),
    Case("max", (3, 2)),
    Case("max", (3, 1)),
    Case("average", "disjoint"),
    Case("average", "overlapping"),
    Case("average", "overlapping", first=True),
    Case("average", (3, 1)),
)


def compiled(variant, architecture="sm_90"):
    """The machine code and the assembler's report, with the options that CuPy gives NVRTC."""
    flags = [f"-arch={architecture}", "--std=c++17", "-ftz=true", "--ptxas-options=-v"]
    _, program = nvrtc.nvrtcCreateProgram(variant.code().encode(), b"entry.cu", 0, [], [])
    (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), [flag.encode() for flag in flags])
    log = b" " * nvrtc.nvrtcGetProgramLogSize(program)[1]
    nvrtc.nvrtcGetProgramLog(program, log)
    if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise RuntimeError(f"{variant}\n{log.decode()}")
    code = bytes(nvrtc.nvrtcGetCUBINSize(program)[1])
    nvrtc.nvrtcGetCUBIN(program, code)
    nvrtc.nvrtcDestroyProgram(program)
    return code, log.decode()


@functools.cache
def listing(variant):
    """A kernel's instructions, up to its last exit."""
    files = importlib.metadata.files("nvidia-cuda-nvdisasm")
    nvdisasm = next(file.locate() for file in files if file.name == "nvdisasm")
    with tempfile.NamedTemporaryFile() as binary:
        binary.write(compiled(variant)[0])
        binary.flush()
        command = [nvdisasm, "--print-code", binary.name]
        text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    text = text[: text.rindex("EXIT ;") + len("EXIT ;")]
    for label in re.finditer(r"^(\.L_x_\d+):", text, re.MULTILINE):
        if re.search(rf"BRA `\({re.escape(label[1])}\)", text[label.end() :]):
            raise ValueError(f"{variant} has a loop, so its length bounds nothing.")
    return re.findall(r"/\*[0-9a-f]{4,}\*/ +(.*?) ;", text)


def count(case, backward):
    """The case's kernel, and its instructions for each byte. A maximum writes or reads winners."""
    windows, rows = case.laid_out()
    cells, pooled = case.shape(windows.input_sizes), case.shape(windows.output_sizes)
    primitive = Primitive.ARGMAX if case.kind == "max" else Primitive.SUM
    primitive = primitive.transpose if backward else primitive
    planner = Planner(primitive, windows, pooled if backward else cells, rows)
    variant, threads, _ = planner.build(case.dtype, windows.winner_dtype, True).launches[-1]
    moved = (math.prod(cells) + math.prod(pooled)) * dtypes.itemsize(case.dtype)
    moved += math.prod(pooled) * (case.kind == "max")
    return variant, len(listing(variant)) * threads / moved


def main():
    given = options.parser("benchmarks.counts.instructions", __doc__, rounds=False).parse_args()
    print(f"Instructions for each byte. An H100 can issue {H100_ISSUES:.1f}.")
    rows = Rows()
    for case in options.chosen(CASES, given.only):
        row = {"case": case.name}
        for step, backward in ("forward", False), ("backward", True):
            variant, found = count(case, backward)
            row |= {step: round(found, 1), f"{step}_kernel": variant.file}
        rows.append(row | {"h100_issues": round(H100_ISSUES, 1)})
    version = "{}.{}".format(*nvrtc.nvrtcVersion()[1:])
    rows.write(given.out / "counts-instructions.csv", machine.conditions("none", nvrtc=version))


if __name__ == "__main__":
    main()
