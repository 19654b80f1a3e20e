"""What takes a new process: the order of imports, and moving between backends."""

import itertools
import os
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest

from keras_pooling import layers
from tests.keras import relay
from tests.keras.catalogue import tied

BACKENDS = ("jax", "tensorflow", "torch")

HIDING = """
import sys
from importlib.machinery import PathFinder
class Hiding(PathFinder):
    @classmethod
    def find_spec(cls, name, path=None, target=None):
        return None if name in sys.argv[1:] else super().find_spec(name, path, target)
sys.meta_path[sys.meta_path.index(PathFinder)] = Hiding
"""


def python(code, backend, missing=()):
    """The lines that a new process prints, to which the `missing` packages are not installed."""
    done = subprocess.run(
        [sys.executable, "-c", HIDING + code, *missing],
        env={**os.environ, "KERAS_BACKEND": backend},
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def network():
    images, volumes = keras.Input((17, 15, 2)), keras.Input((7, 8, 6, 2))
    x = keras.layers.Dense(8, "tanh")(images)
    x = layers.FractionalMaxPooling2D(2**0.5, overlapping=True, per_sample=True)(x)
    x = layers.ChannelMaxPooling(2)(keras.layers.Conv2D(8, 2)(x))
    x = layers.FractionalAveragePooling2D(1.3, pseudo_random=True)(x)
    x = layers.SpatialPyramidPooling2D((1, 2))(layers.LpPooling2D(2)(x))
    v = keras.layers.Dense(4, "tanh")(volumes)
    v = layers.FractionalMaxPooling3D(1.4)(v)
    v = layers.MaxUnpooling3D()([*layers.MaxPooling3D(2, 1, return_indices=True)(v), v])
    v = layers.AveragePooling3D(3, 2, "same")(v)
    joined = keras.layers.concatenate([x, keras.layers.Flatten()(v)])
    return keras.Model([images, volumes], keras.layers.Dense(2)(joined))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Each backend trains one first model, and loads what the other two made of it."""
    folder = tmp_path_factory.mktemp("backends")
    keras.utils.set_random_seed(0)
    network().save(folder / "first.keras")
    images, volumes = tied((8, 17, 15, 2), 1) / 8, tied((8, 7, 8, 6, 2), 2) / 8
    np.savez(folder / "data.npz", images=images, volumes=volumes, targets=tied((8, 2)) / 8)

    def run(backend, imports, work):
        others = [name for name in BACKENDS if name != backend]
        code = f"import {imports}, pathlib; from tests.keras.relay import *"
        python(f"{code}; f = pathlib.Path({str(folder)!r}); {work}", backend, missing=others)

    relay.train(folder)
    run("torch", "keras, keras_pooling", "train(f); predict(f, 'jax')")
    # Importing TensorFlow can import Keras on the way.
    work = "train(f); predict(f, 'jax'); predict(f, 'torch')"
    run("tensorflow", "keras_pooling, tensorflow", work)
    run("torch", "keras_pooling, keras", "predict(f, 'tensorflow')")
    relay.predict(folder, "tensorflow")
    relay.predict(folder, "torch")
    return folder


@pytest.mark.parametrize(("one", "other"), list(itertools.combinations(BACKENDS, 2)))
def test_backends_train_to_the_same_weights(folder, one, other):
    models = [relay.load(folder, name) for name in ("first", one, other)]
    assert models[0].weights
    for first, a, b in zip(*(model.get_weights() for model in models), strict=True):
        assert np.abs(a - first).max() > 3e-3
        np.testing.assert_allclose(a, b, rtol=0, atol=1e-4)


@pytest.mark.parametrize(("maker", "loader"), list(itertools.permutations(BACKENDS, 2)))
def test_model_saved_on_one_backend_predicts_the_same_on_another(folder, maker, loader):
    expected = np.load(folder / f"{maker}.npy")
    np.testing.assert_allclose(np.load(folder / f"{maker} on {loader}.npy"), expected, atol=1e-5)


def test_importing_the_package_loads_no_framework():
    code = """
import sys, keras_pooling
keras_pooling.ops, keras_pooling.compat, keras_pooling.plotting
print(sorted({"keras", "tensorflow", "jax", "torch", "matplotlib", "numba"} & set(sys.modules)))
print(set(keras_pooling.__all__) <= set(dir(keras_pooling)), hasattr(keras_pooling, "nothing"))
"""
    assert python(code, "jax") == ["[]", "True False"]


@pytest.mark.slow_except("tensorflow")
@pytest.mark.parametrize("backend", BACKENDS)
def test_without_a_backend_ops_work_and_layers_name_the_extras(backend):
    code = """
import keras_pooling
with keras_pooling.use_engine("numpy"):
    print(keras_pooling.ops.channel_max_pool([[1, 5, 3, 2]], 2).tolist())
for name in ("layers", "predict_averaged"):
    try:
        getattr(keras_pooling, name)
    except ImportError as error:
        print(error)
"""
    result, *errors = python(code, backend, missing=BACKENDS)
    assert result == "[[5, 3]]"
    assert [f"keras-pooling[{backend}]" in error for error in errors] == [True, True]


def test_importing_leaves_no_hook_and_uses_up_none_of_the_names_of_keras():
    code = """
import sys
before = len(sys.meta_path)
import keras_pooling
(hook,) = sys.meta_path[: len(sys.meta_path) - before]
import keras
print(hook in sys.meta_path, bool(keras.saving.get_registered_object("keras_pooling>LpPooling1D")))
keras_pooling.ensemble, keras_pooling.to_keras
x = keras.Input(())
model = keras.Model(x, keras.layers.Identity()(x))
print(model.layers[0].name, model.name)
"""
    assert python(code, "jax") == ["False True", "input_layer functional"]
