"""Runs every test: the ops once, and all that needs Keras once on each backend."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

# Keras fixes its backend at import, so each backend needs a process of its own.
# The longest runs come first.
PROPERTIES = "tests/ops/test_properties.py"
RUNS = {
    "ops": (["tests/ops", "tests/compat", f"--ignore={PROPERTIES}"], {}),
    "engines, bounds checked": (["tests/engines", PROPERTIES], {"NUMBA_BOUNDSCHECK": "1"}),
    "keras on tensorflow": (
        ["tests/keras"],
        {"KERAS_BACKEND": "tensorflow", "TF_ENABLE_ONEDNN_OPTS": "1"},
    ),
    "keras on jax": (["tests/keras"], {"KERAS_BACKEND": "jax"}),
    "project": (["tests/project"], {}),
    "keras on torch": (["tests/keras"], {"KERAS_BACKEND": "torch"}),
}
# The runs share the cores, so idle threads must not spin; and the programs that XLA compiles here
# are too small to repay LLVM's optimiser.
SETTINGS = {
    "KERAS_BACKEND": "jax",
    "PYTHONDONTWRITEBYTECODE": "",  # `make` installs none, and many processes import the same
    "OMP_WAIT_POLICY": "PASSIVE",
    "XLA_FLAGS": "--xla_backend_optimization_level=0",
}


def run(name):
    paths, variables = RUNS[name]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *paths],
        env={**os.environ, **SETTINGS, **variables},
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
