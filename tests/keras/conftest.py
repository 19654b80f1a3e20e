import os
from unittest import mock

import keras

from tests.runner import QUICK_XLA

if keras.backend.backend() == "jax" and os.getenv("XLA_FLAGS") == QUICK_XLA["XLA_FLAGS"]:
    import jax

    # These tests compile thousands of tiny programs, which XLA's older code generator does in half
    # the time; `tests/ops` keeps the default one. JAX reads the flags once, and TensorFlow, which
    # refuses this one, must not see it.
    if jax.__version_info__ < (0, 11):
        flags = f"{os.getenv('XLA_FLAGS', '')} --xla_cpu_use_fusion_emitters=false"
        with mock.patch.dict(os.environ, XLA_FLAGS=flags):
            jax.numpy.ones(2).block_until_ready()

_ONLY_ON = {
    "test_processes.py": "jax",  # it starts a process for each backend itself
    "test_layer_docstrings.py": "torch",  # no backend changes them
    "test_porting.py": "torch",
    "test_ragged.py": "tensorflow",
    "test_torch_generators.py": "torch",
    "test_torch_modules.py": "torch",
}

collect_ignore = [name for name, only in _ONLY_ON.items() if only != keras.backend.backend()]
