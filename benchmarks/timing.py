"""Times contestants against each other."""

import statistics
import time

_PAUSE = 0.03
"""Long enough for another library's spinning threads to go to sleep."""
_TURN = 0.06
_SLOW = 0.2


def settle(results):
    """Waits for JAX, which returns before it has computed."""
    for result in results if isinstance(results, tuple) else ():
        if hasattr(result, "block_until_ready"):
            result.block_until_ready()


def wall_clock(run):
    start = time.perf_counter()
    settle(run())
    return time.perf_counter() - start


def race(runs, rounds, clock=wall_clock):
    """The median seconds of each of `runs`, which are warm. They take turns in every round.

    One that is both slow and far behind is timed only once.
    """
    times = {}
    for name, run in runs.items():
        time.sleep(_PAUSE)
        times[name] = [clock(run)]
    first = {name: found[0] for name, found in times.items()}
    runner_up = sorted(first.values())[:2][-1]
    for _ in range(rounds):
        for name, run in runs.items():
            if first[name] > max(_SLOW, 3 * runner_up):
                continue
            time.sleep(_PAUSE)
            count = 1 if first[name] > _SLOW else min(max(round(_TURN / first[name]), 3), 20)
            times[name] += [clock(run) for _ in range(count)]
    return {name: statistics.median(found) for name, found in times.items()}
