"""Draws the speedups in the benchmarks' CSVs, losses included."""

import argparse
import csv
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter

_UNLIKE = (
    "* The fastest peer runs another algorithm: torch's fractional windows have a fixed width. "
    "In brackets, the speed over a peer that runs ours.\n"
)


def _read(source):
    with Path(source).open(newline="") as file:
        return list(csv.DictReader(file))


def _save(figure, picture):
    Path(picture).parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(picture, dpi=110)
    print(f"Wrote {picture}")


def _panel(axes, cases, rows):
    for row in rows:
        place, speedup = cases.index(row["case"]), float(row["speedup"] or 1)
        unlike = row.get("other_algorithm")
        color = "tab:blue" if speedup >= 1 else "tab:red"
        axes.barh(place, speedup - 1, left=1, color=color, hatch="////" if unlike else None)
        ratio = f"{speedup:.2f}x" if row["speedup"] else "no peer"
        if unlike:
            alike = row["speedup_alike"]
            ratio += f"* ({float(alike):.2f}x)" if alike else "*"
        axes.annotate(
            f"{ratio}, {float(row['ours_ms']):.3g} ms",
            (max(speedup, 1), place),
            (4, 0),
            textcoords="offset points",
            va="center",
            fontsize=8,
        )
    axes.axvline(1, color="black", linewidth=0.8)


def draw(source, picture):
    rows = _read(source)
    cases, steps = (list(dict.fromkeys(row[key] for row in rows)) for key in ("case", "pass"))
    marks = [float(row["speedup"] or 1) for row in rows]
    figure = Figure((4 + 4.5 * len(steps), 1.6 + 0.24 * len(cases)), layout="constrained")
    panels = figure.subplots(1, len(steps), sharey=True, squeeze=False)[0]
    for axes, step in zip(panels, steps):
        axes.set_xscale("log", base=2)
        axes.set(title=step, xlim=(min(*marks, 1) / 1.3, max(*marks, 1) * 8))
        axes.xaxis.set_major_formatter(
            FuncFormatter(lambda value, _: f"{value:.2g}x" if value < 1 else f"{value:g}x")
        )
        _panel(axes, cases, [row for row in rows if row["pass"] == step])
    panels[0].set_yticks(range(len(cases)), cases, fontsize=8)
    panels[0].set_ylim(len(cases) - 0.4, -0.6)
    figure.suptitle(f"Speed over the fastest peer, and our time. {rows[0]['hardware']}")
    note = _UNLIKE if any(row.get("other_algorithm") for row in rows) else ""
    figure.supxlabel(note + rows[0]["versions"], fontsize=8)
    _save(figure, picture)


def _speedups(rows):
    rows = sorted(rows, key=lambda row: row["pass"] != "training")
    return {f"{row['case']}, {row['pass']}": float(row["speedup"]) for row in rows}


def draw_models(sources, picture):
    """A panel for each backend's CSV from `benchmarks.models`."""
    tables = [_read(source) for source in sources]
    speedups = [_speedups(rows) for rows in tables]
    labels = list(dict.fromkeys(label for found in speedups for label in found))
    marks = [1, *(speedup for found in speedups for speedup in found.values())]
    figure = Figure((3.5 + 2.2 * len(tables), 1.4 + 0.3 * len(labels)), layout="constrained")
    panels = figure.subplots(1, len(tables), sharey=True, squeeze=False)[0]
    for axes, rows, found in zip(panels, tables, speedups):
        axes.set_xscale("log", base=2)
        axes.set(title=rows[0]["backend"], xticks=[])
        axes.set_xlim(min(marks) / 1.05, max(marks) * 1.05 * (max(marks) / min(marks)) ** 0.4)
        axes.axvline(1, color="black", linewidth=0.8)
        for label, speedup in found.items():
            place, lost = labels.index(label), round(speedup, 2) < 1
            axes.barh(place, speedup - 1, left=1, color="tab:red" if lost else "tab:blue")
            axes.annotate(
                f"{speedup:.2f}x",
                (max(speedup, 1), place),
                (4, 0),
                textcoords="offset points",
                va="center",
                color="tab:red" if lost else "black",
            )
    panels[0].set_yticks(range(len(labels)), labels)
    panels[0].set_ylim(len(labels) - 0.4, -0.6)
    figure.suptitle("A whole model's speed with our pooling layers, over Keras's. Red is slower.")
    note = f"On a log scale. {tables[0][0]['hardware']}"
    figure.supxlabel(note, fontsize=8)
    _save(figure, picture)


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.chart", description=__doc__)
    parser.add_argument(
        "csv", type=Path, nargs="+", help="one CSV, or one of benchmarks.models for each backend"
    )
    parser.add_argument("png", type=Path)
    given = parser.parse_args()
    if len(given.csv) > 1:
        draw_models(given.csv, given.png)
    else:
        draw(given.csv[0], given.png)
