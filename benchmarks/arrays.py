"""Times `axes=` on plain arrays beside SciPy and scikit-image, and minima beside our maxima."""

import functools
import sys

import numpy as np

from benchmarks import machine, options, timing
from benchmarks.cases import FORWARD, Case
from benchmarks.results import OURS, Result, Table
from keras_pooling import ops

_PHOTO = Case("", "", (3000, 4000, 3), 2, dtype="uint8")
_VOLUME = Case("", "", (256, 256, 256), 2)
CASES = [
    array._replace(label=f"{label} {kind} {size}/{stride}", kind=kind, size=size, stride=stride)
    for label, array in (("photograph", _PHOTO), ("volume", _VOLUME))
    for kind in ("max", "min", "average")
    for size, stride in ((2, 2), (5, 1))
]


def runs(case):
    from scipy import ndimage
    from skimage.measure import block_reduce

    x = case.data()
    axes = (0, 1) if case.dtype == "uint8" else (0, 1, 2)
    window = [case.size if axis in axes else 1 for axis in range(3)]
    pools = {OURS: getattr(ops, f"{case.kind}_pool"), "our maximum": ops.max_pool}
    found = {
        name: functools.partial(pool, x, case.size, case.stride, "same", axes=axes)
        for name, pool in pools.items()
    }
    if case.stride > 1:
        reduce = getattr(np, case.kind.replace("average", "mean"))
        return found, functools.partial(block_reduce, x, tuple(window), reduce)
    if case.kind == "average":
        return found, functools.partial(ndimage.uniform_filter, x, window, "float32")
    return found, functools.partial(getattr(ndimage, f"{case.kind}imum_filter"), x, window)


def main():
    given = options.parser("benchmarks.arrays", __doc__).parse_args()
    chosen = options.chosen(CASES, given.only)
    if not machine.is_child():
        return machine.run_child("benchmarks.arrays", "default", sys.argv[1:])
    table = Table(["peer"])
    for case in chosen:
        ours, peer = runs(case)
        inner = np.s_[2:-2, 2:-2, 2:-2] if case.dtype == "float32" else np.s_[2:-2, 2:-2]
        np.testing.assert_allclose(ours[OURS]()[inner], peer()[inner], atol=1e-3)
        seconds = timing.race({OURS: ours[OURS], "peer": peer}, given.rounds, peers=["peer"])
        table.add(Result(case.label, FORWARD, seconds))
        if case.kind == "min":
            seconds = dict(zip((OURS, "peer"), timing.interleave(ours, 1).values()))
            table.add(Result(case.label, "beside our maximum", seconds))
    for step in (FORWARD, "beside our maximum"):
        table.summarise("cases", step)
    table.write(given.out / "arrays-default.csv", machine.conditions(allocator="default"))


if __name__ == "__main__":
    sys.exit(main())
