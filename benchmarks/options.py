"""The command line that the benchmarks share."""

import argparse
from pathlib import Path


def parser(module, description, rounds=True):
    made = argparse.ArgumentParser(f"python -m {module}", description=description)
    made.add_argument(
        "--only", nargs="+", metavar="SUBSTRING", help="cases whose names hold any of these"
    )
    made.add_argument("--out", type=Path, default=Path("out"), metavar="DIR", help="default: out")
    if rounds:
        text = "rounds of turns for each case; default: %(default)s"
        made.add_argument("--rounds", type=int, default=3, help=text)
    return made


def chosen(cases, only):
    found = [case for case in cases if not only or any(part in case.name for part in only)]
    if not found:
        names = "\n".join(case.name for case in cases)
        raise SystemExit(f"No case's name holds any of {only}. The cases are:\n{names}")
    return found
