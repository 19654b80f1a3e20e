"""Runs every test: the ops once, and all that needs Keras once on each backend."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

# Keras fixes its backend at import, so each backend needs a process of its own.
RUNS = {
    "ops": (["tests/ops", "tests/compat"], {}),
    "keras on tensorflow": (["tests/keras"], {"KERAS_BACKEND": "tensorflow"}),
    "keras on jax": (["tests/keras"], {"KERAS_BACKEND": "jax"}),
    "keras on torch": (["tests/keras"], {"KERAS_BACKEND": "torch"}),
    "engines, bounds checked": (
        ["tests/engines", "tests/ops/test_properties.py"],
        {"NUMBA_BOUNDSCHECK": "1"},
    ),
    "project": (["tests/project"], {}),
}


def run(name):
    paths, variables = RUNS[name]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *paths],
        env={**os.environ, "KERAS_BACKEND": "jax", **variables},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    report = done.stdout if done.returncode else done.stdout.splitlines()[-1]
    print(f"{name}: {report}", flush=True)
    return done.returncode


if __name__ == "__main__":
    with ThreadPoolExecutor(min(4, os.cpu_count())) as pool:
        sys.exit(any(list(pool.map(run, RUNS))))
