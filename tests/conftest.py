"""Settings that have to be made before any framework is imported."""

import gc
import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
# TensorFlow picks its CPU kernels by the processor. Tests get the plain ones on every machine,
# and `python -m tests` gives the Keras tests those of oneDNN.
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")

# The frameworks keep millions of objects, which the collector would otherwise walk again and again.
gc.set_threshold(200_000, 50, 100)


def pytest_sessionfinish():
    gc.freeze()
