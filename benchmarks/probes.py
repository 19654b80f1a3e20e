"""The Keras models that `benchmarks.layers` times. Each job gives a run for each contestant."""

import functools

import keras
import numpy as np

import keras_pooling
from benchmarks import formulas
from benchmarks.cases import noise
from benchmarks.results import KERAS, OURS
from keras_pooling import layers


class Shift(keras.Layer):
    """The cheapest weight that makes a gradient flow through the pooling."""

    def build(self, shape):
        self.shift = self.add_weight((), "zeros")
        self.supports_masking = True

    def call(self, x):
        return x + self.shift


def _probe(shape, pool, trained):
    """`pool` with as little as possible round it, which both sides of a ratio still include."""
    inputs = keras.Input(batch_shape=shape)
    y = pool(Shift()(inputs) if trained else inputs)
    if y.ndim > 2:
        y = keras.ops.mean(y, tuple(range(1, y.ndim - 1)))
    model = keras.Model(inputs, y)
    model.compile(keras.optimizers.SGD(1e-9), "mse")
    return model


def _layers(shape, pools, step, alike=True):
    x = keras.ops.convert_to_tensor(noise(shape, "float32"))
    models = {name: _probe(shape, pool, step == "training") for name, pool in pools.items()}
    if step == "training":
        zeros = keras.ops.zeros(models[OURS].output_shape)
        return {name: functools.partial(m.train_on_batch, x, zeros) for name, m in models.items()}
    if alike:
        ours, theirs = (model.predict_on_batch(x) for model in models.values())
        np.testing.assert_allclose(ours, theirs, rtol=1e-3, atol=1e-3)
    return {name: functools.partial(m.predict_on_batch, x) for name, m in models.items()}


def regular(layer, shape, arguments, step, **options):
    pools = {
        OURS: getattr(layers, layer)(*arguments, **options),
        KERAS: getattr(keras.layers, layer)(*arguments),
    }
    return _layers(shape, pools, step)


def fractional(shape, ratio, step):
    """Only TensorFlow has an op to put in a `Lambda`."""
    pools = {OURS: layers.FractionalMaxPooling2D(ratio, overlapping=True, seed=0)}
    if keras.backend.backend() == "tensorflow":
        import tensorflow as tf

        pools[KERAS] = keras.layers.Lambda(
            lambda x: tf.nn.fractional_max_pool(x, [1, ratio, ratio, 1], overlapping=True)[0]
        )
    return _layers(shape, pools, step, alike=False)


def pyramid(shape, levels, step):
    def by_levels(x):
        pooled = [keras.layers.MaxPooling2D(shape[1] // level)(x) for level in levels]
        return keras.layers.Concatenate()([keras.layers.Flatten()(y) for y in pooled])

    return _layers(shape, {OURS: layers.SpatialPyramidPooling2D(levels), KERAS: by_levels}, step)


class Padded(keras.Layer):
    """`pool` with up to half of each sample's steps masked. `Masking` would cost more than it."""

    def __init__(self, pool):
        super().__init__()
        self.pool = pool

    def build(self, shape):
        lengths = np.linspace(shape[1] / 2, shape[1], shape[0])[:, None]
        self.kept = keras.Variable(np.arange(shape[1]) < lengths, dtype="bool", trainable=False)

    def call(self, x):
        return self.pool(x, mask=self.kept.value)


def beside_a_formula(layer, shape, formula, step, padded=False, argument=None, **options):
    arguments = () if argument is None else (argument,)

    def theirs(x, mask):
        return getattr(formulas, formula)(x, mask, *arguments)

    pools = {OURS: getattr(layers, layer)(*arguments, **options), KERAS: formulas.Formula(theirs)}
    if padded:
        pools = {name: Padded(pool) for name, pool in pools.items()}
    return _layers(shape, pools, step)


def generalized_mean(shape, step):
    pools = {OURS: layers.GeneralizedMeanPooling2D(), KERAS: formulas.GeneralizedMean()}
    return _layers(shape, pools, step)


def unpooling(shape, step):
    """Both sides get their indices from our max pooling."""
    unpools = {
        OURS: layers.MaxUnpooling2D(output_size=shape[1]),
        KERAS: formulas.Formula(lambda pair, _: formulas.unpool(*pair, shape[1])),
    }
    pool = layers.MaxPooling2D(return_indices=True)
    pools = {name: lambda x, unpool=unpool: unpool([*pool(x)]) for name, unpool in unpools.items()}
    return _layers(shape, pools, step)


def _network(pool):
    blocks = [
        layer
        for filters in (16, 32, 64)
        for layer in (keras.layers.Conv2D(filters, 3, padding="same", activation="relu"), pool())
    ]
    model = keras.Sequential(
        [keras.Input((32, 32, 3)), *blocks, keras.layers.Flatten(), keras.layers.Dense(10)]
    )
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


def averaged(passes, step):
    """Beside as many plain predictions."""
    model = _network(lambda: layers.FractionalMaxPooling2D(2**0.5, overlapping=True))
    x = noise((128, 32, 32, 3), "float32") / 128
    return {
        OURS: lambda: keras_pooling.predict_averaged(model, x, passes, verbose=0),
        KERAS: lambda: [model.predict(x, verbose=0) for _ in range(passes)],
    }


def epoch(samples, step):
    x, labels = noise((samples, 32, 32, 3), "float32") / 128, np.arange(samples) % 10
    return {
        name: functools.partial(
            _network(functools.partial(module.MaxPooling2D, 3, 2, "same")).fit,
            x,
            labels,
            64,
            verbose=0,
        )
        for name, module in ((OURS, layers), (KERAS, keras.layers))
    }
