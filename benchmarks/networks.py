"""The whole networks that are timed, made of Keras's layers, and their twins with our pooling."""

import functools
import itertools
import time
import warnings

import keras
import numpy as np

from benchmarks.cases import noise
from benchmarks.results import CONTROL, KERAS, OURS, SKIPPING
from keras_pooling import from_keras, layers, replace_layers

_CLASSES = 10


def _conv(filters, size=3, padding="same", rank=2, activation="relu", **options):
    kind = getattr(keras.layers, f"Conv{rank}D")
    return kind(filters, size, padding=padding, activation=activation, **options)


def _through(x, *chain):
    for layer in chain:
        x = layer(x)
    return x


def vgg(x):
    for filters in (32, 64):
        x = _through(x, _conv(filters), _conv(filters), keras.layers.MaxPooling2D(2))
    return keras.layers.Flatten()(x)


def normalised(x):
    for filters in (32, 64):
        x = _through(
            x, _conv(filters, activation=None, use_bias=False), keras.layers.BatchNormalization()
        )
        x = _through(x, keras.layers.ReLU(), keras.layers.MaxPooling2D(2))
    return keras.layers.GlobalAveragePooling2D()(x)


def mnist(x):
    """Keras's "Simple MNIST convnet"."""
    for filters in (32, 64):
        x = _through(x, _conv(filters, padding="valid"), keras.layers.MaxPooling2D(2))
    return _through(x, keras.layers.Flatten(), keras.layers.Dropout(0.5))


def cifar(x):
    """TensorFlow's tutorial on convolutional networks."""
    for filters in (32, 64):
        x = _through(x, _conv(filters, padding="valid"), keras.layers.MaxPooling2D(2))
    return _through(
        x, _conv(64, padding="valid"), keras.layers.Flatten(), keras.layers.Dense(64, "relu")
    )


def flowers(x):
    """TensorFlow's tutorial on image classification."""
    for filters in (16, 32, 64):
        x = _through(x, _conv(filters), keras.layers.MaxPooling2D(2))
    return _through(x, keras.layers.Flatten(), keras.layers.Dense(128, "relu"))


def lenet(x):
    for filters, padding in ((6, "same"), (16, "valid")):
        x = _through(
            x, _conv(filters, 5, padding, activation="tanh"), keras.layers.AveragePooling2D(2)
        )
    return _through(
        x, keras.layers.Flatten(), keras.layers.Dense(120, "tanh"), keras.layers.Dense(84, "tanh")
    )


def stem(x):
    """The start of a DenseNet."""
    x = _through(x, _conv(32, strides=2), keras.layers.MaxPooling2D(3, 2, "same"))
    x = _through(
        x, _conv(64, activation=None), keras.layers.BatchNormalization(), keras.layers.ReLU()
    )
    return _through(x, keras.layers.AveragePooling2D(2), keras.layers.GlobalAveragePooling2D())


def branching(x):
    """An Inception block."""
    x = _through(x, _conv(32, padding="valid"), keras.layers.MaxPooling2D(3, 2))
    pools = keras.layers.MaxPooling2D(3, 1, "same"), keras.layers.AveragePooling2D(3, 1, "same")
    branches = [_conv(16, 1)(x), _conv(16)(x), *(_conv(16, 1)(pool(x)) for pool in pools)]
    return keras.layers.GlobalAveragePooling2D()(keras.layers.Concatenate()(branches))


def encoder_decoder(x):
    """A U-Net."""
    skips = []
    for filters in (16, 32):
        skips.append(_conv(filters)(x))
        x = keras.layers.MaxPooling2D(2)(skips[-1])
    for skip in reversed(skips):
        x = _through(x, _conv(skip.shape[-1]), keras.layers.UpSampling2D())
        x = keras.layers.Concatenate()([x, skip])
    return keras.layers.GlobalAveragePooling2D()(_conv(8, 1)(x))


def text(x):
    """Keras's example with pretrained word embeddings, from the embedded words on."""
    for _ in range(2):
        x = _through(x, _conv(128, 5, "valid", 1), keras.layers.MaxPooling1D(5))
    return _through(x, _conv(128, 5, "valid", 1), keras.layers.GlobalMaxPooling1D())


def audio(x):
    for filters in (16, 32, 64):
        x = _through(x, _conv(filters, 9, rank=1), keras.layers.MaxPooling1D(4))
    return keras.layers.GlobalAveragePooling1D()(x)


def volume(x):
    for filters in (8, 16):
        x = _through(x, _conv(filters, rank=3), keras.layers.MaxPooling3D(2))
    return keras.layers.GlobalAveragePooling3D()(x)


def _classifier(shape, body):
    return keras.Sequential([keras.Input(shape), *body, keras.layers.Dense(_CLASSES)])


def _compile(model):
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))


def _examples(count, shape):
    return noise((count, *shape), "float32") / 128, np.arange(count) % _CLASSES


def _skipping_nans(layer):
    if isinstance(
        layer, keras.layers.MaxPooling1D | keras.layers.MaxPooling2D | keras.layers.MaxPooling3D
    ):
        return getattr(layers, type(layer).__name__)(**layer.get_config(), propagate_nans=False)
    return None


def runs(builder, shape, batch, step, scope):
    """A run of the step for each contestant, whose predictions agree. `scope` is the models'."""
    with scope(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "`replace_layers` has replaced nothing")  # it only copies
        inputs = keras.Input(shape)
        theirs = keras.Model(inputs, keras.layers.Dense(_CLASSES)(builder(inputs)))
        models = {OURS: from_keras(theirs)}
        if step == "predict":
            models[SKIPPING] = from_keras(replace_layers(theirs, _skipping_nans))
        models |= {CONTROL: replace_layers(theirs, lambda layer: None), KERAS: theirs}
        for model in models.values():
            _compile(model)
    x, labels = _examples(batch, shape)
    *others, expected = (model.predict_on_batch(x) for model in models.values())
    for found in others:
        np.testing.assert_allclose(found, expected, rtol=0, atol=1e-4 * abs(expected).max())
    if step == "predict":
        return {name: functools.partial(m.predict_on_batch, x) for name, m in models.items()}
    return {name: functools.partial(m.train_on_batch, x, labels) for name, m in models.items()}


def first_fit(ours):
    """The seconds of a new model's first `fit` and `predict`, whose last batches are short."""
    module, shape = layers if ours else keras.layers, (48, 48, 3)
    pools = (
        module.MaxPooling2D(2),
        module.AveragePooling2D(2),
        # Keras's layers give the same sizes: 12 to 8, and 8 to 3.
        layers.FractionalMaxPooling2D(1.5) if ours else keras.layers.MaxPooling2D(5, 1),
        layers.AdaptiveAveragePooling2D(3) if ours else keras.layers.AveragePooling2D(4, 2),
    )
    blocks = [
        (keras.layers.Conv2D(16, 3, padding="same", activation="relu"), pool) for pool in pools
    ]
    model = _classifier(shape, [*itertools.chain(*blocks), keras.layers.Flatten()])
    _compile(model)
    x, labels = _examples(2 * 32 + 7, shape)
    start = time.perf_counter()
    model.fit(x, labels, batch_size=32, verbose=0)
    model.predict(x, batch_size=32, verbose=0)
    return time.perf_counter() - start
