"""Prints a pin for the floor of each dependency and backend in pyproject.toml."""

import re
import tomllib
from pathlib import Path

BACKENDS = ("tensorflow", "jax", "torch")


def pins():
    text = (Path(__file__).parents[1] / "pyproject.toml").read_text("utf-8")
    project = tomllib.loads(text)["project"]
    backends = [each for name in BACKENDS for each in project["optional-dependencies"][name]]
    for requirement in project["dependencies"] + backends:
        if not re.fullmatch(r"[\w-]+>=[\d.]+", requirement):
            raise ValueError(f"{requirement!r} is not of the form name>=version")
        yield requirement.replace(">=", "==")


if __name__ == "__main__":
    print(*pins(), sep="\n")
