"""Times the two steps of a volume's pyramid: the mean of its integers, and the mode of its labels.

tinybrain is timed if it is installed. It breaks ties in another way, so the check leaves them out.
"""

import functools
import importlib.util
import sys

import numpy as np
import scipy.stats

from benchmarks import machine, options, scaling, timing
from benchmarks.cases import FORWARD
from benchmarks.results import OURS, Result, Table
from keras_pooling import ops

SIDE, AXES = 256, (0, 1, 2)
BLOCKS = (SIDE // 2, 2) * 3


def modes(rounds):
    x = np.random.default_rng(0).integers(0, 6, (SIDE,) * 3, "uint32")

    def by_scipy():
        cells = x.reshape(BLOCKS).transpose(0, 2, 4, 1, 3, 5).reshape(*BLOCKS[::2], 8)
        return scipy.stats.mode(cells, -1)

    runs = {OURS: functools.partial(ops.mode_pool, x, 2, axes=AXES), "peer": by_scipy}
    wanted, counts = by_scipy()
    np.testing.assert_array_equal(runs[OURS](), wanted)
    scaling.report("mode: memory", scaling.peak(lambda: [runs[OURS]()])[0] / x.nbytes, "inputs")
    yield Result("mode of uint32, beside SciPy", FORWARD, timing.race(runs, rounds))
    if importlib.util.find_spec("tinybrain"):
        import tinybrain

        in_its_order = np.asfortranarray(x)
        runs["peer"] = lambda: tinybrain.downsample_segmentation(in_its_order, (2, 2, 2))[0]
        np.testing.assert_array_equal(runs["peer"]()[counts > 4], wanted[counts > 4])
        yield Result("mode of uint32, beside tinybrain", FORWARD, timing.race(runs, rounds))


def means(rounds):
    x = np.random.default_rng(0).integers(0, 2**16, (SIDE,) * 3, "uint16")
    runs = {
        OURS: functools.partial(ops.average_pool, x, 2, axes=AXES, dtype="uint16"),
        "peer": lambda: x.reshape(BLOCKS).mean((1, 3, 5)).round().astype("uint16"),
    }
    np.testing.assert_array_equal(runs[OURS](), runs["peer"]())
    return Result("mean of uint16 to uint16, beside NumPy", FORWARD, timing.race(runs, rounds))


def main():
    given = options.parser("benchmarks.labels", __doc__).parse_args()
    if not machine.is_child():
        return machine.run_child("benchmarks.labels", "default", sys.argv[1:])
    table = Table(["peer"])
    for result in (*modes(given.rounds), means(given.rounds)):
        table.add(result)
    table.write(given.out / "labels-default.csv", machine.conditions(allocator="default"))


if __name__ == "__main__":
    sys.exit(main())
