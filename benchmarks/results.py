"""Results as a printed table and as a CSV."""

import csv
import statistics
from typing import NamedTuple

OURS, KERAS = "ours", "keras"


class Result(NamedTuple):
    case: str
    step: str
    seconds: dict[str, float]
    """By contestant."""
    floor: float | None = None
    """Seconds to move the bytes that must move."""

    @property
    def fastest_peer(self):
        return min(self.seconds.keys() - {OURS}, key=self.seconds.get, default=None)

    @property
    def speedup(self):
        return self.fastest_peer and self.seconds[self.fastest_peer] / self.seconds[OURS]

    def row(self, peers):
        def milliseconds(seconds):
            return seconds and round(seconds * 1e3, 4)

        floors = self.floor and self.seconds[OURS] / self.floor
        return {
            "case": self.case,
            "pass": self.step,
            **{f"{name}_ms": milliseconds(self.seconds.get(name)) for name in (OURS, *peers)},
            "speedup": self.speedup and round(self.speedup, 3),
            "floor_ms": milliseconds(self.floor),
            "floors": floors and round(floors, 3),
        }


class Table:
    """Prints each result as it comes, and keeps it."""

    def __init__(self, peers, floors=True):
        self.peers, self.results = tuple(peers), []
        columns = list(Result("", "", {OURS: 1}).row(self.peers))
        self.columns = [column for column in columns if floors or "floor" not in column]

    def _print(self, row):
        def cell(column):
            value = "-" if row[column] is None else row[column]
            if column in ("case", "pass"):
                return value.ljust(50 if column == "case" else 16)
            return (f"{value:.2f}" if isinstance(value, float) else str(value)).rjust(
                max(len(column), 7)
            )

        print(" ".join(map(cell, self.columns)), flush=True)

    def add(self, result):
        if not self.results:
            self._print({column: column for column in self.columns})
        self.results.append(result)
        self._print(result.row(self.peers))

    def summarise(self, title, step, cases):
        """Prints the geometric mean of the speedups of `cases` in one pass."""
        found = [
            r.speedup for r in self.results if r.step == step and r.case in cases and r.speedup
        ]
        if found:
            mean = statistics.geometric_mean(found)
            print(f"Geometric mean of {len(found)} {title}, {step}: {mean:.2f}")

    def write(self, path, conditions):
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("w", newline="") as file:
            writer = csv.DictWriter(file, [*self.columns, *conditions], extrasaction="ignore")
            writer.writeheader()
            writer.writerows(result.row(self.peers) | conditions for result in self.results)
        print(f"{'; '.join(f'{name}: {value}' for name, value in conditions.items())}")
        print(f"Wrote {path}", flush=True)
