"""Runs several pytest processes side by side, and reports on each in one line."""

import os
import re
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import NamedTuple

# The runs share the cores, so idle threads must not spin; and the programs that XLA compiles here
# are too small to repay LLVM's optimiser.
SETTINGS = {
    "KERAS_BACKEND": "jax",
    "PYTHONDONTWRITEBYTECODE": "",  # `make` installs none, and many processes import the same
    "OMP_WAIT_POLICY": "PASSIVE",
    "XLA_FLAGS": "--xla_backend_optimization_level=0",
}
# One line for each test, which ends in the run's percentage.
PYTEST = ["-m", "pytest", "-q", "-o", "verbosity_test_cases=1", "-p", "no:cacheprovider"]
OUTCOME = re.compile(r"\S+::.* (PASSED|SKIPPED|XFAIL|XPASS|FAILED|ERROR)\b.*\[ *(\d+%)\]$")
WORKERS = min(4, os.cpu_count())


class Run(NamedTuple):
    arguments: list[str]
    """For pytest."""
    variables: dict[str, str]
    python: Sequence[str] = (sys.executable,)


def say(text):
    sys.stdout.write(f"{text}\n")  # in one piece, since several threads speak
    sys.stdout.flush()


def _run(name, run, progress):
    """One pytest process, which keeps `progress[name]` up to date while it lasts."""
    progress[name], lines, failures = "0%", [], 0
    with subprocess.Popen(
        [*run.python, *PYTEST, "--color=no", *run.arguments],
        env={**os.environ, **SETTINGS, **run.variables},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    ) as process:
        for line in process.stdout:
            if outcome := OUTCOME.match(line):
                failures += outcome[1] in ("FAILED", "ERROR")
                progress[name] = outcome[2] + (f" ({failures} failed)" if failures else "")
            if not outcome or outcome[1] in ("FAILED", "ERROR"):
                lines.append(line.rstrip("\n"))
    del progress[name]
    if process.returncode:
        say("\n".join([f"{name}: failed with status {process.returncode}", *lines]))
    else:
        say(f"{name}: {next(line for line in reversed(lines) if ' passed' in line)}")
    return process.returncode


def run_all(runs, workers=WORKERS, interval=30):
    """Whether any run failed. Says how far the runs are every `interval` seconds."""
    progress = {}
    with ThreadPoolExecutor(workers) as pool:
        futures = [pool.submit(_run, name, Run(*run), progress) for name, run in runs.items()]
        try:
            while wait(futures, interval).not_done:
                for name, state in progress.copy().items():
                    say(f"  {name}: {state}")
        finally:
            pool.shutdown(cancel_futures=True)  # after Ctrl-C, start no further run
    return any(future.result() for future in futures)
