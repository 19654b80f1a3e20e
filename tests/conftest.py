"""Settings that have to be made before any framework is imported, and the option `--sample`."""

import collections
import gc
import hashlib
import os

import pytest

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
# TensorFlow picks its CPU kernels by the processor. Tests get the plain ones on every machine,
# and `python -m tests` gives the Keras tests those of oneDNN.
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")

# The frameworks keep millions of objects, which the collector would otherwise walk again and again.
gc.set_threshold(200_000, 50, 100)


def pytest_addoption(parser):
    parser.addoption("--sample", type=int, metavar="N", help="run at most N cases of each test")


@pytest.hookimpl(trylast=True)  # after `-k` and `--deselect`
def pytest_collection_modifyitems(config, items):
    """Picks by a hash of the names, so the sample is spread out and the same in every run."""
    most = config.getoption("sample")
    if most is None:
        return
    seen, dropped = collections.Counter(), set()
    for item in sorted(items, key=lambda item: hashlib.sha256(item.nodeid.encode()).digest()):
        test = item.nodeid.partition("[")[0]
        seen[test] += 1
        if seen[test] > most:
            dropped.add(item)
    config.hook.pytest_deselected(items=[item for item in items if item in dropped])
    items[:] = [item for item in items if item not in dropped]


def pytest_sessionfinish():
    gc.freeze()
