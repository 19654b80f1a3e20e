"""Measures how time grows, what a call and a first call cost, and how much memory the ops take."""

import argparse
import ctypes
import functools
import os
import re
import subprocess
import sys
import tempfile
import timeit
from pathlib import Path

import numpy as np

import keras_pooling
from benchmarks import cases, growth, machine, timing
from benchmarks.results import Rows
from keras_pooling import ops

POOLS = {
    "max 3/2": lambda x, **options: ops.max_pool(x, 3, 2, "same", **options),
    "average 3/1": lambda x, **options: ops.average_pool(x, 3, 1, "same", **options),
    "fractional max": lambda x, **options: ops.fractional_max_pool(x, 1.41, seed=0, **options),
}

_FIRST_CALL = """
import time
import numpy as np
from keras_pooling import ops
x = np.ones((2, 16, 16, 32), "float32")
start = time.perf_counter()
ops.{call}
print(time.perf_counter() - start)
"""
_FIRST_FIT = "from benchmarks import networks; print(networks.first_fit(ours={ours}))"


def report(what, value, unit):
    print(f"  {what:<68}{value:>9.2f} {unit}", flush=True)


def _race(runs, rounds):
    for warm_up in runs.values():
        warm_up()
    return timing.race(runs, rounds)


def size(rounds):
    """Time at ten times the size. Both sizes are too large for the caches."""
    pairs = [((8, 112, 112, 128), (8, 355, 354, 128)), ((1, 10**7, 1), (1, 10**8, 1))]
    for shapes in pairs:
        inputs = [cases.noise(shape, "float32") for shape in shapes]
        for name, pool in POOLS.items():
            runs = {x.shape: functools.partial(pool, x) for x in inputs}
            small, large = _race(runs, rounds).values()
            what = f"{name}, {shapes[0]}: {small * 1e3:.1f} ms, then {large * 1e3:.1f} ms"
            report(what, large / small, "times")


def every_op(rounds):
    """Every op at ten times its input, its window and its boxes. Memory is in the first inputs."""
    table = Rows()
    for row in growth.rows(peak, rounds):
        table.append(row)
    table.write(Path("out/growth.csv"), machine.conditions())


def width(rounds):
    """Time against the window's width, at stride 1."""
    for shape, widths in (
        ((4, 128, 128, 64), (3, 5, 11, 31, 101)),
        ((1, 1024, 1024, 1), (11, 101)),
        ((1, 1024, 1024, 3), (11, 101)),
        ((1, 512, 512, 16), (11, 101)),
        ((8, 10**5, 4), (11, 101, 1001)),
    ):
        x = cases.noise(shape, "float32")
        for pool in (ops.max_pool, ops.average_pool):
            runs = {k: functools.partial(pool, x, k, 1, "same") for k in widths}
            for k, seconds in _race(runs, rounds).items():
                report(f"{pool.__name__}, {shape}, width {k}", seconds * 1e3, "ms")


def tiny(rounds):
    """A call on a NumPy array of 1x8x8x4."""
    x = cases.noise((1, 8, 8, 4), "float32")
    for name, pool in POOLS.items():
        pool(x)
        times = timeit.repeat(functools.partial(pool, x), number=1000, repeat=1 + 2 * rounds)
        report(name, np.median(times) * 1e3, "us")


def _fresh_process(code, cache, **variables):
    """The seconds that `code` prints."""
    # `make` installs no bytecode, so the first process has to be free to leave some.
    env = os.environ | {"NUMBA_CACHE_DIR": cache, "PYTHONDONTWRITEBYTECODE": "", **variables}
    return float(subprocess.check_output([sys.executable, "-c", code], env=env))


def start(rounds):
    """The first call of a process, with Numba's import."""
    for call in ("max_pool(x, 2)", "average_pool(x, 3, 1)", "fractional_max_pool(x, 1.41)"):
        with tempfile.TemporaryDirectory() as cache:
            for state in ("cold", "warm"):
                seconds = _fresh_process(_FIRST_CALL.format(call=call), cache)
                report(f"{call}, {state} cache", seconds, "s")


def first_fit(rounds):
    """The first `fit` and `predict` of a process, for a model with four kinds of pooling."""
    states = {"Keras's layers": False, "ours, cold cache": True, "ours, warm cache": True}
    for backend in machine.BACKENDS:
        with tempfile.TemporaryDirectory() as cache:
            for state, ours in states.items():
                seconds = _fresh_process(_FIRST_FIT.format(ours=ours), cache, KERAS_BACKEND=backend)
                report(f"{backend}, {state}", seconds, "s")


def peak(run):
    """The most bytes that `run` holds besides its results. Only Linux tells."""
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = _resident()
    results = run()
    peak = _resident("VmHWM") - before
    return peak - sum(result.nbytes for result in results), results


def memory(rounds):
    """Peak memory beyond inputs, outputs and winners."""
    from benchmarks import contestants

    for case in cases.CASES:
        if case.kind not in ("max", "average", "fractional_max", "fractional_average"):
            continue
        entry = contestants.ours(case, "cpu")
        x = entry.tensor(case.data())
        (y,) = entry.forward(x)  # compiles
        extra, _ = peak(functools.partial(entry.forward, x))
        if cases.BOTH in case.passes:
            entry.both(x, y)
            winners = y.numel() * ("max" in case.kind)  # a byte each for windows of this size
            extra = max(extra, peak(functools.partial(entry.both, x, y))[0] - winners)
        report(case.name, 100 * extra / x.nbytes, "% of x")


def long_run(rounds):
    """Memory on long signals: what 1,000 calls leave behind, and what one call takes."""
    z = cases.noise((1, 3_000_000, 1), "float32")
    calls = {
        "average 5/1, changing lengths": lambda i: ops.average_pool(
            z[:, : 480_000 + i], 5, 1, "same"
        ),
        "adaptive, changing lengths": lambda i: ops.adaptive_max_pool(z[:, : 480_000 + i], 200_000),
        "fractional, fresh seeds": lambda i: ops.fractional_max_pool(z[:, :480_000], 1.41, seed=i),
    }
    for name, call in calls.items():
        call(0)
        before = _resident()
        for i in range(1000):
            call(i)
        report(f"growth over 1,000 calls: {name}", (_resident() - before) / 2**20, "MiB")
    ops.average_pool(z[:, 1:], 5, 1, "same")  # compiles
    extra, _ = peak(lambda: [ops.average_pool(z, 5, 1, "same")])
    report(
        "first average 5/1 of 3 million samples, with its tables", 100 * extra / z.nbytes, "% of x"
    )


def _resident(field="VmRSS"):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def huge(rounds):
    """Max pooling of more than 2**31 elements, checked against NumPy. It needs 3 GB."""
    sample = cases.noise((1024, 1024, 64), "uint8")
    x = np.empty((33, *sample.shape), np.uint8)
    for i, row in enumerate(x):
        np.add(sample, 7 * i, row)
    ops.max_pool(x[:1], 2)
    made = []
    seconds = timing.wall_clock(lambda: made.append(ops.max_pool(x, 2)))
    for i, (row, y) in enumerate(zip(x, made[0], strict=True)):
        rows = np.maximum(row[::2], row[1::2])
        if not np.array_equal(y, np.maximum(rows[:, ::2], rows[:, 1::2])):
            raise SystemExit(f"Sample {i} is wrong.")
    report(f"uint8 {x.shape}, {x.size} elements, all right", seconds, "s")


SECTIONS = {
    section.__name__: section
    for section in (size, every_op, width, tiny, start, first_fit, memory, long_run)
}


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.scaling", description=__doc__)
    parser.add_argument("--only", nargs="*", choices=SECTIONS, default=SECTIONS)
    parser.add_argument("--huge", action="store_true", help="also pool over 2**31 elements")
    parser.add_argument("--rounds", type=int, default=3, help="turns after a first timed run")
    machine.add_allocator_option(parser)
    given = parser.parse_args()
    if not machine.is_child():
        return machine.run_child("benchmarks.scaling", given.allocator, sys.argv[1:])
    print(keras_pooling.explain(np.zeros(1, "float32")))
    for section in [SECTIONS[name] for name in given.only] + [huge] * given.huge:
        print(section.__doc__, flush=True)
        section(given.rounds)
    print(*machine.conditions(allocator=f"{given.allocator} allocator").values(), sep="; ")


if __name__ == "__main__":
    sys.exit(main())
