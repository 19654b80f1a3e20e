"""Files that earlier versions saved still load, and predict what they did then."""

import re
import zipfile
from pathlib import Path

import keras
import numpy as np
import pytest

from keras_pooling import __version__, ensemble, layers
from tests.keras.catalogue import host, quick_on
from tests.keras.fixtures.make import masked, picked_seeds, seeded

FILES = sorted(Path(__file__).parent.glob("fixtures/*/*.keras"))
WEIGHTS = sorted(Path(__file__).parent.glob("fixtures/*/picked_seeds.weights.h5"))
OF_0_4_0 = Path(__file__).parent / "fixtures" / "0.4.0"
MASKED = [path for path in FILES if path.stem == "masked"]


def saved(path):
    """`make test` loads every file on torch, and the newest, in one layout, on all backends."""
    is_newest = path.parent.name == __version__ and path.stem != "channels_last"
    marks = [] if is_newest else [quick_on("torch")]
    return pytest.param(path, id=f"{path.parent.name}/{path.stem}", marks=marks)


@pytest.mark.parametrize("path", [*map(saved, FILES)])
def test_saved_model_predicts_what_it_did(path):
    model, kept = keras.saving.load_model(path), np.load(path.with_suffix(".npz"))
    inputs = [kept[name] for name in kept if name.startswith("input")]
    expected = [kept[name] for name in kept if name.startswith("output")]
    assert expected
    outputs = model.predict_on_batch(inputs if len(inputs) > 1 else inputs[0])
    for actual, then in zip(keras.tree.flatten(outputs), expected, strict=True):
        np.testing.assert_allclose(actual, then, rtol=1e-6, atol=1e-6, strict=True)


@pytest.mark.parametrize("path", WEIGHTS, ids=lambda path: path.parent.name)
@pytest.mark.parametrize("name", ["picked_seeds.weights.h5", "picked_seeds.keras"])
def test_a_file_gives_a_rebuilt_model_its_regions_after_a_first_prediction(path, name):
    model, (x,) = picked_seeds()
    averaged = ensemble(model, 3, seed=1)
    for each in model, averaged:
        each.predict_on_batch(x)
    model.load_weights(path.with_name(name))
    for each, kept in (model, "picked_seeds.npz"), (averaged, "ensemble.npz"):
        kept = np.load(path.with_name(kept))
        found = each.predict_on_batch(kept["input 0"])
        np.testing.assert_allclose(found, kept["output 0"], 1e-6 * (each is averaged))


@pytest.mark.parametrize("path", MASKED, ids=lambda path: path.parent.name)
def test_a_rebuilt_model_with_weights_predicts_what_it_did(path):
    """A file of 0.1.0 has its seeds in the config alone, so the layers are given them."""
    (model, (x,)), kept = masked(), np.load(path.with_suffix(".npz"))
    if path.parent.name == "0.1.0":
        for layer, saved in zip(model.layers[1:3], keras.saving.load_model(path).layers[1:3]):
            layer.seed, layer.inference = saved.seed, "drawn"
    model.predict_on_batch(x)
    model.load_weights(path)
    np.testing.assert_allclose(
        model.predict_on_batch(kept["input 0"]), kept["output 0"], 1e-6, 1e-6
    )


def test_deferred_masks_of_the_oldest_keras_load():
    """`make test-oldest` leaves out the other files of that version, which a newer Keras saved."""
    test_saved_model_predicts_what_it_did(OF_0_4_0 / "deferred_masks_keras_3_10.keras")


def from_a_file(suffix):
    return lambda model, stem: model.load_weights(f"{stem}{suffix}")


def from_a_list(model, stem):
    model.set_weights(keras.saving.load_model(f"{stem}.keras").get_weights())


def from_a_state_dict(model, stem):
    kept = np.load(f"{stem}_state_dict.npz")
    names = zip(model.state_dict(), kept, strict=True)  # each generator has a number in its name
    model.load_state_dict({new: keras.ops.convert_to_tensor(kept[old]) for new, old in names})


RESTORING = {
    ".keras": (from_a_file(".keras"), True),
    ".weights.h5": (from_a_file(".weights.h5"), True),
    ".h5": (from_a_file(".h5"), False),
    "list": (from_a_list, False),
    **({"state dict": (from_a_state_dict, False)} if keras.backend.backend() == "torch" else {}),
}
"""Each way to move weights into a model, and whether it records the regions."""


@pytest.mark.parametrize("kind", ["sequential", "functional"])
@pytest.mark.parametrize("way", RESTORING)
def test_seeded_weights_predict_as_they_did_or_do_so_after_the_upgrade_step(kind, way):
    (restore, records_regions), stem = RESTORING[way], OF_0_4_0 / f"seeded_{kind}"
    wanted = np.load(f"{stem}.npz")["output 0"]
    for options in {}, {"inference": "drawn"}:
        model, (x,) = seeded(kind, **options)
        restore(model, stem)
        is_right = np.allclose(host(model(x)), wanted, atol=1e-5)
        assert is_right == (records_regions or bool(options))


@pytest.mark.parametrize("kind", ["sequential", "functional"])
def test_a_whole_seeded_model_in_h5_predicts_as_it_did(kind):
    model = keras.saving.load_model(OF_0_4_0 / f"seeded_{kind}.h5")
    kept = np.load(OF_0_4_0 / f"seeded_{kind}.npz")
    np.testing.assert_allclose(host(model(kept["input 0"])), kept["output 0"], atol=1e-5)


def test_the_files_hold_every_layer():
    assert __version__ in {path.parent.name for path in FILES}
    held = set()
    for path in FILES:
        with zipfile.ZipFile(path) as archive:
            held.update(re.findall(r'"keras_pooling>(\w+)"', archive.read("config.json").decode()))
    assert held >= {getattr(layers, name).__name__ for name in layers.__all__}
