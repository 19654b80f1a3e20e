"""The ops import no framework but their input's, and never Keras."""

import subprocess
import sys
import zipfile

import pytest

SCRIPT = """
import sys
import numpy as np
{setup}
before = set(sys.modules)
import keras_pooling
from keras_pooling import ops

x = tensor(np.ones((1, 6, 6, 2), "float32"))
keras_pooling.explain(x)
ops.fractional_boundaries(6, 4)
ops.lp_pool(ops.fractional_max_pool(x, 1.5), 2)
print(*{{"keras", "tensorflow", "jax", "torch", "cupy"}} & set(sys.modules) - before, "done")
"""


@pytest.mark.slow_except("others-blocked|jax")
@pytest.mark.parametrize(
    "setup",
    [
        "tensor = np.array",
        "tensor = np.array; sys.modules.update(keras=None, tensorflow=None, jax=None, torch=None)",
        "from torch import tensor",
        "from jax.numpy import array as tensor",
    ],
    ids=["numpy", "others-blocked", "torch", "jax"],
)
def test_no_other_framework_is_imported(setup):
    script = SCRIPT.format(setup=setup)
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout.split() == ["done"], done.stdout + done.stderr


def test_the_layers_follow_a_keras_that_shares_its_loader_with_other_modules(tmp_path):
    """As when a cluster is sent its packages in one zip file."""
    with zipfile.ZipFile(tmp_path / "packages.zip", "w") as packages:
        packages.writestr("keras/__init__.py", "import needed_by_keras; print('keras')")
        packages.writestr("needed_by_keras.py", "")
        packages.writestr("our_layers.py", "print('layers')")
    script = """
import sys
sys.path.insert(0, sys.argv[1])
import keras_pooling
keras_pooling._registration._LAYERS = "our_layers"
import keras
"""
    command = [sys.executable, "-c", script, tmp_path / "packages.zip"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.stdout.split(), done.stderr) == (["keras", "layers"], "")
