"""Settings that have to be made before any framework is imported."""

import gc
import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

# The frameworks keep millions of objects, which the collector would otherwise walk again and again.
gc.set_threshold(200_000, 50, 100)


def pytest_sessionfinish():
    gc.freeze()
