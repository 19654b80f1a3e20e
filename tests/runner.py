"""Runs pytest several times in turn, each with an environment of its own."""

import os
import subprocess
import sys
from collections.abc import Sequence
from typing import NamedTuple

# The workers share the cores, so idle threads must not spin; and the programs that XLA compiles
# here are too small to repay LLVM's optimiser.
SETTINGS = {
    "KERAS_BACKEND": "jax",
    "PYTHONDONTWRITEBYTECODE": "",  # `make` installs none, and many processes import the same
    "OMP_WAIT_POLICY": "PASSIVE",
    "XLA_FLAGS": "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true "
    "--xla_cpu_parallel_codegen_split_count=1",
}


class Run(NamedTuple):
    arguments: list[str]
    """For pytest."""
    variables: dict[str, str]
    python: Sequence[str] = (sys.executable,)


def run_all(runs):
    """Returns a message that names the runs that failed, or None."""
    failed = []
    for name, run in runs.items():
        print(f"\n{name}", flush=True)
        command = [*run.python, "-m", "pytest", "-q", "--disable-warnings"]
        env = {**os.environ, **SETTINGS, **run.variables}
        if subprocess.run([*command, *run.arguments], env=env, stdin=subprocess.DEVNULL).returncode:
            failed.append(name)
    return f"Failed: {', '.join(failed)}" if failed else None
