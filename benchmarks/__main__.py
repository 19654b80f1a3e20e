"""Times the ops beside TensorFlow's, torch's and JAX's on the CPU, and writes a CSV and a chart."""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from benchmarks import cases, machine, options, timing


def memcpy_bandwidth(size=2**28):
    """Often above torch's copy, because `memcpy` writes past the cache."""
    parts = [np.array_split(np.ones(size, np.uint8), machine.THREADS) for _ in range(2)]
    with ThreadPoolExecutor(machine.THREADS) as pool:
        times = [timing.wall_clock(lambda: list(pool.map(np.copyto, *parts))) for _ in range(7)]
    return 2 * size / min(times)


def main():
    parser = options.parser("benchmarks", __doc__)
    machine.add_allocator_option(parser)
    parser.set_defaults(rounds=2)  # six contestants on every case take minutes as it is
    given = parser.parse_args()
    chosen = options.chosen(cases.CASES, given.only)
    if not machine.is_child():
        return machine.run_child("benchmarks", given.allocator, sys.argv[1:])

    from benchmarks import chart, contest  # these take seconds, which the parent need not spend

    bandwidth = max(memcpy_bandwidth(), contest.copy_bandwidth("cpu", timing.wall_clock))
    device = contest.Device(
        name="cpu",
        peers=("tensorflow", "torch", "jax"),
        hosts=("torch", "jax", "tensorflow"),
        clock=timing.wall_clock,
        bandwidth=bandwidth,
    )
    table = contest.run(chosen, device, given.rounds)
    path = given.out / f"cpu-{given.allocator}.csv"
    copy = round(bandwidth / 1e9, 1)
    table.write(path, machine.conditions(allocator=given.allocator, copy_gb_per_s=copy))
    chart.draw(path, path.with_suffix(".png"))


if __name__ == "__main__":
    sys.exit(main())
