"""Runs the README's first example in environments that hold one backend's extra and nothing else.

`make test` installs every extra at once, which would hide a requirement that one of them lacks.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
UV = (sys.executable, "-m", "uv", "--quiet")
EXAMPLE = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.DOTALL)[1]
ON_THE_KERNELS = """
import keras_pooling
model.predict_on_batch(np.ones((2, 28, 28, 1)))
line = keras_pooling.explain(keras.ops.ones((1, 4, 1)))
assert line.startswith("numba"), line
"""


def check(backend, interpreter, folder):
    def run(*command, **options):
        subprocess.run(command, cwd=folder, check=True, **options)

    # Building leaves files beside the source, so it gets a copy.
    shutil.copytree(ROOT / "keras_pooling", folder / "source" / "keras_pooling")
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder / "source")
    python = folder / "venv" / "bin" / "python"
    run(*UV, "venv", "--python", interpreter, "venv")
    if backend == "torch":  # the Makefile's build, which keeps uv from fetching another
        pip = sys.executable, "-m", "pip", "--python", python, "install", "--quiet"
        run(*pip, "--no-deps", "--no-compile", "torch==2.13.0")
    run(*UV, "pip", "install", "--python", python, f"./source[{backend}]")
    settings = {"KERAS_BACKEND": backend, "TF_CPP_MIN_LOG_LEVEL": "3"}
    strict = "-Werror:keras_pooling falls back"
    run(python, "-I", strict, "-c", EXAMPLE + ON_THE_KERNELS, env=os.environ | settings)


def main():
    parser = argparse.ArgumentParser("python -m tests.bare", description=__doc__)
    parser.add_argument("newest", type=Path, help="the newest Python, which gets the newest JAX")
    cases = [(backend, sys.executable) for backend in ("tensorflow", "jax", "torch")]
    for backend, interpreter in [*cases, ("jax", parser.parse_args().newest.resolve())]:
        with tempfile.TemporaryDirectory() as folder:
            check(backend, interpreter, Path(folder))
        version = subprocess.check_output([interpreter, "--version"], text=True).strip()
        print(f"bare {backend} on {version}: the example runs", flush=True)


if __name__ == "__main__":
    main()
