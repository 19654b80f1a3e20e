"""The commands for a GPU start in an environment that has only the packages that they name."""

import subprocess
import sys

import pytest

ABSENT = ("tensorflow", "numba", "llvmlite", "matplotlib", "pytest")


def last_words(module, absent):
    script = (
        f"import os, runpy, sys; sys.modules.update(dict.fromkeys({absent})); "
        f"os.environ['CUDA_VISIBLE_DEVICES'] = ''; "
        f"runpy.run_module({module!r}, run_name='__main__')"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 1
    return done.stderr.splitlines()[-1]


def test_every_missing_package_is_named():
    said = last_words("benchmarks.gpu_packages", (*ABSENT, "cupy", "cachetools", "absl"))
    assert "packages: cupy-cuda12x[ctk] or cupy-cuda13x[ctk], absl-py, cachetools. " in said


@pytest.mark.parametrize("module", ["tests.gpu", "benchmarks.gpu"])
def test_only_the_gpu_is_missing(module):
    assert "an NVIDIA GPU" in last_words(module, ABSENT)
