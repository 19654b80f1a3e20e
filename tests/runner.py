"""Runs pytest several times, each with an environment of its own."""

import os
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

SETTINGS = {
    "KERAS_BACKEND": "jax",
    "PYTHONDONTWRITEBYTECODE": "",  # `make` installs none, and many processes import the same
    "OMP_WAIT_POLICY": "PASSIVE",  # the runs share the cores, so idle threads must not spin
}
QUICK_XLA = {
    "XLA_FLAGS": "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true "
    "--xla_cpu_parallel_codegen_split_count=1",
}
"""Turns LLVM's optimiser off, which the tests' tiny programs do not repay. Users never do this."""


class Run(NamedTuple):
    arguments: list[str]
    """For pytest."""
    variables: dict[str, str]
    python: Sequence[str] = (sys.executable,)


def _passes(name, run):
    print(f"Started: {name}", flush=True)
    done = subprocess.run(
        [*run.python, "-m", "pytest", "-q", "--disable-warnings", *run.arguments],
        env={**os.environ, **SETTINGS, **run.variables},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    print(f"\n{name}\n{done.stdout.decode(errors='replace')}", flush=True)
    return done.returncode == 0


def run_all(runs, at_once=1):
    """Returns a message that names the runs that failed, or None."""
    with ThreadPoolExecutor(at_once) as pool:
        results = pool.map(_passes, runs, runs.values())
        failed = [name for name, passed in zip(runs, results) if not passed]
    return f"Failed: {', '.join(failed)}" if failed else None
