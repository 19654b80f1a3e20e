"""Times contestants against each other."""

import statistics
import time

_PAUSE = 0.03
"""Long enough for another library's spinning threads to go to sleep."""
_TURN = 0.04
_SLOW = 0.2
_SHORT_TURN = 0.01
"""Shorter than the spells in which a shared machine runs slow."""
_ROUND = 0.8


def settle(results):
    """Waits for JAX, which returns before it has computed."""
    for result in results if isinstance(results, tuple) else ():
        if hasattr(result, "block_until_ready"):
            result.block_until_ready()


def wall_clock(run):
    start = time.perf_counter()
    settle(run())
    return time.perf_counter() - start


def race(runs, rounds, clock=wall_clock, peers=()):
    """The median seconds of each of `runs`, which are warm. They take turns in every round.

    One of `peers` that is both slow and far behind another is timed only once.
    """
    times = {}
    for name, run in runs.items():
        time.sleep(_PAUSE)
        times[name] = [clock(run)]
    first = {name: found[0] for name, found in times.items()}
    fastest = min((first[name] for name in peers), default=0)
    for _ in range(rounds):
        for name, run in runs.items():
            if name in peers and first[name] > max(_SLOW, 3 * fastest):
                continue
            time.sleep(_PAUSE)
            count = 1 if first[name] > _SLOW else min(max(round(_TURN / first[name]), 3), 20)
            times[name] += [clock(run) for _ in range(count)]
    return {name: statistics.median(found) for name, found in times.items()}


def interleave(runs, rounds):
    """As `race`, for runs on one framework that may differ by less than the machine drifts.

    It warms them up. Turns are short, have no pauses, and go in both orders equally often.
    """
    for warm_up in runs.values():
        wall_clock(warm_up)
    calls = max(round(_SHORT_TURN / max(map(wall_clock, runs.values()))), 1)
    times = {name: [] for name in runs}
    for _ in range(max(rounds, 1)):
        end = time.perf_counter() + _ROUND
        while time.perf_counter() < end:
            for name in (*runs, *reversed(runs)):
                times[name] += [wall_clock(runs[name]) for _ in range(calls)]
    return {name: statistics.median(found) for name, found in times.items()}
