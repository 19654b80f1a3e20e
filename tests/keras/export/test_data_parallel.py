"""Each route of the data-parallel example trains to the weights that one device reaches."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest

from keras_pooling import use_engine
from tests.keras.catalogue import quick_on

SCRIPT = Path(__file__).parents[3] / "examples" / "data_parallel.py"
EXAMPLE = runpy.run_path(str(SCRIPT))


@pytest.fixture(scope="module")
def one_device():
    model = EXAMPLE["network"]()
    initial = model.get_weights()
    with use_engine("numpy"):
        trained = EXAMPLE["fit"](model, *EXAMPLE["clips"]()).get_weights()
    assert len(trained) == len(initial) > 0
    assert all(np.abs(new - old).max() > 1e-3 for new, old in zip(trained, initial))
    return trained


def run_example(*arguments):
    """In a process of its own, since devices are fixed once a backend has run."""
    subprocess.run([sys.executable, SCRIPT, *arguments], check=True, timeout=300)


def jax_data_parallel(save, folder, monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", f"--xla_dump_to={folder} --xla_dump_hlo_module_re=train_step")
    run_example(save)
    programs = [path.read_text() for path in folder.glob("*train_step*after_optimizations.txt")]
    assert programs
    for program in programs:  # devices exchange sums of gradients, and never samples
        exchanges = re.findall(r" (all-[a-z-]+?|collective-[a-z]+)(?:-start)?\(", program)
        assert set(exchanges) == {"all-reduce"}
        shapes = re.findall(r"\[(\d+),4,12,12,", program)
        assert set(shapes) == {str(EXAMPLE["BATCH"] // EXAMPLE["REPLICAS"])}


def mirrored_strategy(save, folder, monkeypatch):
    run_example(save)


def two_processes(save, folder, monkeypatch):
    if keras.backend.backend() == "torch":  # a named engine serves or raises
        monkeypatch.setenv("KERAS_POOLING_ENGINE", "numba")
    assert not EXAMPLE["launch_workers"]([save, "--processes"])


ROUTES = {
    "jax": [jax_data_parallel],
    "tensorflow": [mirrored_strategy, pytest.param(two_processes, marks=pytest.mark.slow)],
    "torch": [two_processes],
}


@quick_on("tensorflow")
@pytest.mark.parametrize("route", ROUTES[keras.backend.backend()])
def test_two_replicas_reach_the_weights_of_one_device(route, one_device, tmp_path, monkeypatch):
    route(f"--save={tmp_path / 'weights.npz'}", tmp_path, monkeypatch)
    for actual, wanted in zip(np.load(tmp_path / "weights.npz").values(), one_device, strict=True):
        np.testing.assert_allclose(actual, wanted, rtol=0, atol=1e-5)
