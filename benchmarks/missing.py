"""Times the block mean of measured data beside xarray's, and that of a Dask array beside Dask's."""

import functools
import sys

import numpy as np

from benchmarks import machine, options, scaling, timing
from benchmarks.cases import FORWARD, noise
from benchmarks.results import OURS, Result, Table
from keras_pooling import ops

SIDE, AXES = 256, (0, 1, 2)
CHUNKS = (10, 8, 8)
"""Of 64 MiB each, which makes 40 GiB."""


def skipping(share, rounds):
    """`share` of the cells are NaN, at random."""
    import xarray

    x = noise((SIDE,) * 3, "float32")
    x[np.random.default_rng(0).random(x.shape) < share] = np.nan
    labelled = xarray.DataArray(x, dims=[*"zyx"])
    runs = {
        OURS: functools.partial(ops.average_pool, x, 2, axes=AXES, propagate_nans=False),
        "peer": lambda: labelled.coarsen(z=2, y=2, x=2).mean().data,
    }
    np.testing.assert_allclose(runs[OURS](), runs["peer"](), atol=1e-4)
    name = f"mean of 2x2x2 blocks, {share:.0%} NaN, beside xarray"
    scaling.report(f"{name}: memory", scaling.peak(lambda: [runs[OURS]()])[0] / x.nbytes, "inputs")
    return Result(name, FORWARD, timing.race(runs, rounds))


def lazy():
    """Each chunk is made when it is needed. The time that this takes by itself is taken off."""
    import dask.array as da

    chunk = noise((SIDE,) * 3, "float32")
    x = da.map_blocks(chunk.copy, chunks=[(SIDE,) * n for n in CHUNKS], meta=chunk[:0, :0, :0])
    arrays = {
        "source": x,
        OURS: ops.average_pool(x, 2, axes=AXES),
        "peer": da.coarsen(np.mean, x, dict.fromkeys(AXES, 2)),
    }
    ops.average_pool(chunk, 2, axes=AXES)  # compiles
    seconds, corners = {}, {}
    for name, array in arrays.items():
        firsts = array.map_blocks(lambda block: block[:1, :1, :1].copy(), chunks=(1, 1, 1))

        def run(name=name, firsts=firsts):
            seconds[name] = timing.wall_clock(lambda: corners.update({name: firsts.compute()}))
            return []

        scaling.report(f"40 GiB, {name}: memory", scaling.peak(run)[0] / 2**30, "GiB")
    np.testing.assert_allclose(corners[OURS], corners["peer"], atol=1e-4)
    source = seconds.pop("source")
    net = {name: total - source for name, total in seconds.items()}
    return Result("mean of 2x2x2 blocks of 40 GiB, beside Dask", FORWARD, net)


def main():
    given = options.parser("benchmarks.missing", __doc__).parse_args()
    if not machine.is_child():
        return machine.run_child("benchmarks.missing", "default", sys.argv[1:])
    table = Table(["peer"])
    for result in (skipping(0.01, given.rounds), skipping(0.3, given.rounds), lazy()):
        table.add(result)
    table.write(given.out / "missing-default.csv", machine.conditions(allocator="default"))


if __name__ == "__main__":
    sys.exit(main())
