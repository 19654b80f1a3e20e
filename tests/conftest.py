"""Settings that have to be made before any framework is imported, and the options of a run."""

import collections
import gc
import hashlib
import os
import re
import runpy
from pathlib import Path

import pytest

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
# TensorFlow picks its CPU kernels by the processor. Tests get the plain ones on every machine,
# and `python -m tests` gives the Keras tests those of oneDNN.
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")

# For this process, and for those that the tests start.
STARTUP = Path(__file__).with_name("startup")
runpy.run_path(str(STARTUP / "sitecustomize.py"))
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(STARTUP), os.getenv("PYTHONPATH")]))


def pytest_addoption(parser):
    parser.addoption("--sample", type=int, metavar="N", help="run at most N cases of each test")


@pytest.fixture(autouse=True, scope="module")
def earlier_objects_are_frozen():
    """Whatever walks all objects, the collector or a weights file, then walks few."""
    gc.freeze()
    yield
    gc.collect()


def _shuffled(items):
    """By a hash of the names, so a sample is spread out and the same in every run."""
    return sorted(items, key=lambda item: hashlib.sha256(item.nodeid.encode()).digest())


@pytest.hookimpl(specname="pytest_collection_modifyitems", tryfirst=True)  # before `-m`
def pytest_mark_further_combinations_slow(items):
    """Applies `slow_except` and `each_value`, which `pyproject.toml` describes."""
    seen = collections.Counter()
    for item in _shuffled(items):
        mark = item.get_closest_marker("slow_except")
        if mark and not re.search(mark.args[0], item.callspec.id):
            item.add_marker("slow")
        if (mark := item.get_closest_marker("each_value")) and not item.get_closest_marker("slow"):
            test = item.nodeid.partition("[")[0]
            values = [(test, *value) for value in enumerate(item.callspec._idlist)]
            is_named = item.callspec.id == mark.kwargs.get("also")
            if not is_named and all(seen[value] >= mark.args[0] for value in values):
                item.add_marker("slow")
            else:
                seen.update(values)


@pytest.hookimpl(trylast=True)  # after `-k` and `--deselect`
def pytest_collection_modifyitems(config, items):
    most, seen = config.getoption("sample") or len(items), collections.Counter()
    left_out = [name for name in ("slow", "xla_gpu") if name not in config.option.markexpr]
    dropped = {item for item in items if any(map(item.get_closest_marker, left_out))}
    for item in _shuffled(items):
        test = item.nodeid.partition("[")[0]
        seen[test] += item not in dropped
        if seen[test] > most:
            dropped.add(item)
    config.hook.pytest_deselected(items=[item for item in items if item in dropped])
    items[:] = [item for item in items if item not in dropped]
