"""The whole networks that are timed, made of Keras's layers, and their twins with our pooling."""

import functools
import itertools
import time

import keras
import numpy as np
from keras import layers as stock

from benchmarks.cases import noise
from benchmarks.results import KERAS, OURS
from keras_pooling import from_keras, layers

_CLASSES = 10


def lenet(shape):
    return [
        stock.Conv2D(6, 5, padding="same", activation="relu"),
        stock.MaxPooling2D(2),
        stock.Conv2D(16, 5, activation="relu"),
        stock.MaxPooling2D(2),
        stock.Flatten(),
        stock.Dense(120, activation="relu"),
        stock.Dense(84, activation="relu"),
    ]


def stem(shape):
    return [
        stock.Conv2D(32, 3, 2, "same", activation="relu"),
        stock.MaxPooling2D(3, 2, "same"),
        stock.Conv2D(64, 3, padding="same", activation="relu"),
        stock.AveragePooling2D(2),
        stock.GlobalAveragePooling2D(),
    ]


def volume(shape):
    blocks = [
        (stock.Conv3D(filters, 3, padding="same", activation="relu"), stock.MaxPooling3D(2))
        for filters in (8, 16)
    ]
    return [*itertools.chain(*blocks), stock.GlobalAveragePooling3D()]


def audio(shape):
    blocks = [
        (stock.Conv1D(filters, 9, padding="same", activation="relu"), stock.MaxPooling1D(4))
        for filters in (16, 32, 64)
    ]
    return [*itertools.chain(*blocks), stock.GlobalAveragePooling1D()]


def vgg16(shape):
    body = keras.applications.VGG16(include_top=False, weights=None, input_shape=shape)
    return [body, stock.Flatten()]


def _classifier(shape, body):
    return keras.Sequential([keras.Input(shape), *body, stock.Dense(_CLASSES)])


def _compile(model):
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))


def _examples(count, shape):
    return noise((count, *shape), "float32") / 128, np.arange(count) % _CLASSES


def runs(builder, shape, batch):
    """For each step, a run for each contestant. Predictions agree before either has trained."""
    theirs = _classifier(shape, builder(shape))
    models = {OURS: from_keras(theirs), KERAS: theirs}
    x, labels = _examples(batch, shape)
    for model in models.values():
        _compile(model)
    found, expected = (model.predict_on_batch(x) for model in models.values())
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-4 * abs(expected).max())
    return {
        "predict": {n: functools.partial(m.predict_on_batch, x) for n, m in models.items()},
        "training": {n: functools.partial(m.train_on_batch, x, labels) for n, m in models.items()},
    }


def first_fit(ours):
    """The seconds of a new model's first `fit` and `predict`, whose last batches are short."""
    module, shape = layers if ours else stock, (48, 48, 3)
    pools = (
        module.MaxPooling2D(2),
        module.AveragePooling2D(2),
        # Keras's layers give the same sizes: 12 to 8, and 8 to 3.
        layers.FractionalMaxPooling2D(1.5) if ours else stock.MaxPooling2D(5, 1),
        layers.AdaptiveAveragePooling2D(3) if ours else stock.AveragePooling2D(4, 2),
    )
    blocks = [(stock.Conv2D(16, 3, padding="same", activation="relu"), pool) for pool in pools]
    model = _classifier(shape, [*itertools.chain(*blocks), stock.Flatten()])
    _compile(model)
    x, labels = _examples(2 * 32 + 7, shape)
    start = time.perf_counter()
    model.fit(x, labels, batch_size=32, verbose=0)
    model.predict(x, batch_size=32, verbose=0)
    return time.perf_counter() - start
