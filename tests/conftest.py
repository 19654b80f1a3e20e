"""Settings that have to be made before any framework is imported."""

import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
