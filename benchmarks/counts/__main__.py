"""Counts the launches, bytes and waits that our layers and Keras's would cost a GPU."""

import importlib
import os
import sys

from benchmarks import machine, options
from benchmarks.results import KERAS, OURS, Rows

TARGETS = {
    "torch": ("torch", "eager_torch"),
    "tensorflow": ("tensorflow", "tensorflow_graph"),
    "tensorflow-xla": ("tensorflow", "xla"),
    "jax": ("jax", "xla"),
}
"""Keras's backend, and the module that counts."""
_TARGET = "KERAS_POOLING_COUNTS_TARGET"


def run(target, given):
    from benchmarks.counts import Count, cases

    count = importlib.import_module(f"benchmarks.counts.{TARGETS[target][1]}").count
    print(f"\n{target}")
    rows = Rows()
    for case in options.chosen(cases.CASES, given.only):
        for step, backward in (("forward", False), ("with backward", True)):
            row = {"case": case.name, "pass": step}
            for name, layer in ((OURS, case.ours()), (KERAS, case.keras())):
                found = count(layer, case.shape, case.dtype, backward) if layer else [None] * 3
                row |= {
                    f"{name}_{field}": n and round(n, 2) for field, n in zip(Count._fields, found)
                }
            rows.append(row)
    rows.write(given.out / f"counts-{target}.csv", machine.conditions(hardware="none"))


def main():
    parser = options.parser("benchmarks.counts", __doc__, rounds=False)
    parser.add_argument("--targets", nargs="+", choices=TARGETS, default=list(TARGETS))
    given = parser.parse_args()
    if machine.is_child():
        return run(os.environ[_TARGET], given)
    failed = [
        machine.run_child(
            "benchmarks.counts",
            "default",
            sys.argv[1:],
            KERAS_BACKEND=TARGETS[target][0],
            **{_TARGET: target},
        )
        for target in given.targets
    ]
    return any(failed)


if __name__ == "__main__":
    sys.exit(main())
