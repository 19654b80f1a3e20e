"""Converts one model of each family in `keras.applications` to our layers and back.

It checks the predictions, and times each conversion beside saving and loading the same model.
"""

import sys
import tempfile
import time
import warnings
from pathlib import Path

import keras
import numpy as np

from keras_pooling import from_keras, to_keras
from keras_pooling.layers.traversal import layers_within

FAMILIES = """
    ConvNeXtTiny DenseNet121 EfficientNetB0 EfficientNetV2B0 InceptionResNetV2 InceptionV3 MobileNet
    MobileNetV2 MobileNetV3Small NASNetMobile ResNet50 ResNet50V2 VGG16 VGG19 Xception
"""
SHAPE = (96, 96, 3)


def timed(function, *arguments, **options):
    start = time.perf_counter()
    return function(*arguments, **options), time.perf_counter() - start


def saved_and_loaded(model):
    with tempfile.TemporaryDirectory() as folder:
        model.save(Path(folder, "model.keras"))
        return keras.saving.load_model(Path(folder, "model.keras"))


def pooling_packages(model):
    kinds = {type(layer) for layer in layers_within(model) if "Pooling" in type(layer).__name__}
    return {kind.__module__.partition(".")[0] for kind in kinds}


def check(name):
    keras.utils.set_random_seed(0)
    build = getattr(keras.applications, name)
    model = build(weights=None, include_top=False, input_shape=SHAPE, pooling="avg")
    _, reference = timed(saved_and_loaded, model)
    ours, there = timed(from_keras, model, include_global=True)
    twin, back = timed(to_keras, ours)
    assert (pooling_packages(ours), pooling_packages(twin)) == ({"keras_pooling"}, {"keras"})
    x = np.random.default_rng(0).uniform(0, 255, (1, *SHAPE)).astype("float32")
    wanted = model.predict_on_batch(x)
    assert abs(wanted).max() > 0
    for made in ours, twin:
        np.testing.assert_allclose(made.predict_on_batch(x), wanted, 0, 1e-4 * abs(wanted).max())
    times = f"from_keras {there:.1f} s, to_keras {back:.1f} s, save and load {reference:.1f} s"
    print(f"{name}: {times}", flush=True)
    return max(there, back) / reference


if __name__ == "__main__":
    warnings.filterwarnings("error", "`from_keras` has left")
    ratios = {name: check(name) for name in sys.argv[1:] or FAMILIES.split()}
    worst = max(ratios, key=ratios.get)
    print(f"At worst, {worst} takes {ratios[worst]:.2f} times as long as saving and loading.")
