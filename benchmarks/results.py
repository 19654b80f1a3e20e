"""Results as a printed table and as a CSV."""

import csv
import statistics
from collections.abc import Collection
from typing import NamedTuple

OURS, KERAS = "ours", "keras"
SKIPPING, CONTROL = f"{OURS}_skipping_nans", f"{OURS}_control"
"""Ours with `propagate_nans=False`; and a second copy of Keras's model, which shows the noise."""


class Result(NamedTuple):
    case: str
    step: str
    seconds: dict[str, float]
    """By contestant. The names of ours start with `OURS`, and the rest are peers."""
    floor: float | None = None
    """Seconds to move the bytes that must move."""
    unlike: Collection[str] = ()
    """The peers that run another algorithm."""

    def fastest_peer(self, without=()):
        peers = (name for name in self.seconds if not name.startswith(OURS) and name not in without)
        return min(peers, key=self.seconds.get, default=None)

    def speedup(self, ours=OURS, without=()):
        peer = self.fastest_peer(without)
        return self.seconds[peer] / self.seconds[ours] if peer and ours in self.seconds else None

    def row(self, ours, peers):
        def milliseconds(seconds):
            return seconds and seconds * 1e3

        row = {
            "case": self.case,
            "pass": self.step,
            **{f"{name}_ms": milliseconds(self.seconds.get(name)) for name in (*ours, *peers)},
            **{name.replace(OURS, "speedup"): self.speedup(name) for name in ours},
        }
        if self.floor:
            row |= {
                "other_algorithm": "yes" if self.fastest_peer() in self.unlike else None,
                "speedup_alike": self.speedup(without=self.unlike),
                "floor_ms": milliseconds(self.floor),
                "floors": self.seconds[OURS] / self.floor,
            }
        return {key: round(cell, 4) if type(cell) is float else cell for key, cell in row.items()}


class Rows:
    """Prints each row as it comes, and keeps it."""

    def __init__(self):
        self.rows = []

    def _print(self, row):
        def cell(column):
            value = "-" if row[column] is None else row[column]
            if column in ("case", "pass"):
                return value.ljust(50 if column == "case" else 16)
            return (f"{value:.2f}" if isinstance(value, float) else str(value)).rjust(
                max(len(column), 7)
            )

        print(" ".join(map(cell, row)), flush=True)

    def append(self, row):
        if not self.rows:
            self._print({column: column for column in row})
        self.rows.append(row)
        self._print(row)

    def write(self, path, conditions):
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("w", newline="") as file:
            writer = csv.DictWriter(file, [*self.rows[0], *conditions])
            writer.writeheader()
            writer.writerows(row | conditions for row in self.rows)
        print(f"{'; '.join(f'{name}: {value}' for name, value in conditions.items())}")
        print(f"Wrote {path}", flush=True)


class Table(Rows):
    """The rows of timings, with our speedups over the fastest peer."""

    def __init__(self, peers, ours=(OURS,)):
        super().__init__()
        self.peers, self.ours = peers, ours

    def add(self, result):
        self.append(result.row(self.ours, self.peers))

    def summarise(self, title, step, cases=None):
        """Prints the geometric mean of each kind of speedup in one pass, over `cases` or all."""
        rows = [r for r in self.rows if r["pass"] == step and (cases is None or r["case"] in cases)]
        for column in self.rows[0]:
            if column.startswith("speedup") and (found := [r[column] for r in rows if r[column]]):
                mean = statistics.geometric_mean(found)
                print(f"Geometric mean of {len(found)} {title}, {step}, {column}: {mean:.3f}")
