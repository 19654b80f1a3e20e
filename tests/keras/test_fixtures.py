"""Files that earlier versions saved still load, and predict what they did then."""

import re
import zipfile
from pathlib import Path

import keras
import numpy as np
import pytest

from keras_pooling import __version__, layers
from tests.keras.fixtures.make import picked_seeds

FILES = sorted(Path(__file__).parent.glob("fixtures/*/*.keras"))
WEIGHTS = sorted(Path(__file__).parent.glob("fixtures/*/picked_seeds.weights.h5"))


@pytest.mark.parametrize("path", FILES, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_saved_model_predicts_what_it_did(path):
    model, kept = keras.saving.load_model(path), np.load(path.with_suffix(".npz"))
    inputs = [kept[name] for name in kept if name.startswith("input")]
    expected = [kept[name] for name in kept if name.startswith("output")]
    assert expected
    outputs = model.predict_on_batch(inputs if len(inputs) > 1 else inputs[0])
    for actual, then in zip(keras.tree.flatten(outputs), expected, strict=True):
        np.testing.assert_allclose(actual, then, rtol=1e-6, atol=1e-6, strict=True)


@pytest.mark.parametrize("path", WEIGHTS, ids=lambda path: path.parent.name)
def test_weights_file_gives_a_rebuilt_model_its_regions(path):
    (model, _), kept = picked_seeds(), np.load(path.with_name("picked_seeds.npz"))
    model.load_weights(path)
    np.testing.assert_array_equal(model.predict_on_batch(kept["input 0"]), kept["output 0"])


def test_the_files_hold_every_layer():
    assert __version__ in {path.parent.name for path in FILES}
    held = set()
    for path in FILES:
        with zipfile.ZipFile(path) as archive:
            held.update(re.findall(r'"keras_pooling>(\w+)"', archive.read("config.json").decode()))
    assert held >= {getattr(layers, name).__name__ for name in layers.__all__}
