"""Checks and times the op cases on one device."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

import keras_pooling
from benchmarks import contestants, timing
from benchmarks.cases import BOTH, FORWARD, PASSES, noise
from benchmarks.results import OURS, Result, Table


class Device(NamedTuple):
    name: str
    peers: tuple[str, ...]
    hosts: tuple[str, ...]
    """The frameworks on whose tensors ours is timed. The first is the plain `OURS`."""
    clock: Callable
    bandwidth: float
    """Bytes read and written in a second."""

    @property
    def ours(self):
        return (OURS, *(f"{OURS}_{host}" for host in self.hosts[1:]))


def copy_bandwidth(device, clock, size=2**28):
    source = torch.ones(size // 4, device=device)
    target = torch.zeros_like(source)
    return 2 * size / min(clock(lambda: target.copy_(source)) for _ in range(7))


def passes(entry, case, x, dy):
    x, dy = entry.tensor(x), entry.tensor(dy)
    runs = {
        FORWARD: functools.partial(entry.forward, x),
        BOTH: functools.partial(entry.both, x, dy),
    }
    return {step: runs[step] for step in case.passes}


def warm_up(entry, run):
    return [np.asarray(entry.array(part), np.float32) for part in run()]


def check(case, name, expected, found):
    """Stops the run unless a contestant's output, and in float32 its gradient, is ours."""
    exact = case.dtype == "float32"
    tolerance = 0 if "max" in case.kind else 1e-4 if exact else 0.03
    for part, ours, theirs in zip(("output", "gradient")[: 1 + exact], expected, found):
        # Frameworks differ on who gets the gradient of a tie, and a few ties remain.
        bar, spare = (128 * tolerance, 0) if part == "output" else (0.01, 1e-4)
        if ours.shape != theirs.shape or 1 - np.mean(abs(ours - theirs) <= bar) > spare:
            raise SystemExit(f"{case.name}: the {part} of {name} is not ours.")


def inputs(case, device):
    """`x` and `dy`."""
    x, ours = case.data(), contestants.ours(case, device)
    return x, noise(tuple(ours.forward(ours.tensor(x))[0].shape), case.dtype)


def _contest(case, device, rounds, absent):
    x, dy = inputs(case, device.name)
    entries = {
        **{n: contestants.ours(case, device.name, h) for n, h in zip(device.ours, device.hosts)},
        **{name: contestants.PEERS[name](case, device.name) for name in device.peers},
    }
    ours = entries.pop(OURS)
    runs = {step: {OURS: run} for step, run in passes(ours, case, x, dy).items()}
    expected = {step: warm_up(ours, runs[step][OURS]) for step in runs}
    for name, entry in entries.items():
        for step, run in passes(entry, case, x, dy).items() if entry else ():
            try:
                found = warm_up(entry, run)
            except entry.errors as error:
                absent.append(f"{name}, {case.name}, {step} ({type(error).__name__})")
                continue
            wanted = expected[step]
            if entry.twin:
                twin = contestants.on_torch(entry.twin, device.name)
                wanted = warm_up(twin, passes(twin, case, x, dy)[step])
            check(case, name, wanted, found)
            runs[step][name] = run
    unlike = [name for name, entry in entries.items() if entry and not entry.alike]
    moved = x.nbytes + dy.nbytes + (4 * x.size if case.kind == "unpool" else 0)
    for step, trips in zip(case.passes, (1, 2)):
        seconds = timing.race(runs[step], rounds, device.clock, runs[step].keys() & device.peers)
        floor = trips * moved / device.bandwidth
        yield Result(case.name, step, seconds, floor, unlike)


def run(cases, device, rounds):
    """Prints a table of the results, and returns it."""
    print(keras_pooling.explain(torch.zeros(1, device=device.name)))
    print(f"Copy bandwidth: {device.bandwidth / 1e9:.1f} GB/s, reads and writes together")
    print("speedup: the fastest peer's time over ours. floors: our time over the memory floor.")
    print("ours: on torch tensors, unless the column names another framework.")
    print("speedup_alike: leaves out the peers that run another algorithm.")
    table, absent = Table(device.peers, device.ours), []
    plain, others = set(), set()
    for case in cases:
        (plain if case.dtype == "float32" else others).add(case.name)
        for result in _contest(case, device, rounds, absent):
            table.add(result)
    for step in PASSES:
        table.summarise("float32 cases", step, plain)
        table.summarise("other cases", step, others)
    for line in absent:
        print(f"No kernel: {line}")
    return table
