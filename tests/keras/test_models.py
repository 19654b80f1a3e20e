"""The layers under Keras's tools for copying, wrapping and storing models."""

import copy
import pickle

import keras
import numpy as np
import pytest

from keras_pooling import layers, ops, predict_averaged, use_engine
from tests.keras.catalogue import host, tied

X = tied((2, 13, 11, 3))


def network(seed=None):
    inputs = keras.Input(X.shape[1:])
    x = keras.layers.Dense(8)(inputs)
    x = layers.FractionalMaxPooling2D(1.4, overlapping=True, seed=seed)(x)
    values, indices = layers.MaxPooling2D(padding=1, return_indices=True)(x)
    x = layers.MaxUnpooling2D()([values, indices, x])
    x = layers.SpatialPyramidPooling2D((1, 3))(layers.ChannelAveragePooling(2)(x))
    return keras.Model(inputs, keras.layers.Dense(2)(x))


def cloned(model):
    clone = keras.models.clone_model(model)
    clone.set_weights(model.get_weights())
    return clone


def pickled(model):
    return pickle.loads(pickle.dumps(model))


@pytest.mark.parametrize("duplicate", [cloned, pickled, copy.deepcopy])
@pytest.mark.parametrize("seed", [None, 3])
def test_copy_predicts_the_same_and_draws_by_itself(duplicate, seed):
    model = network(seed)
    twin = duplicate(model)
    np.testing.assert_array_equal(host(twin(X)), host(model(X)))
    steps = [host(model(X, training=True)) for _ in range(2)]
    assert not np.array_equal(*steps)
    own_steps = [host(twin(X, training=True)) for _ in range(2)]
    assert np.array_equal(own_steps, steps) == (seed is not None)


def test_weights_file_restores_a_model_with_the_same_seed(tmp_path):
    model, other = network(seed=3), network(seed=3)
    model.save_weights(tmp_path / "model.weights.h5")
    assert not np.array_equal(host(other(X)), host(model(X)))
    other.load_weights(tmp_path / "model.weights.h5")
    np.testing.assert_array_equal(host(other(X)), host(model(X)))


def test_time_distributed_pools_each_frame(tmp_path):
    clips = tied((2, 3, 13, 11, 3))
    model = keras.Sequential(
        [
            keras.Input(clips.shape[1:]),
            keras.layers.Dense(3, kernel_initializer="identity"),
            keras.layers.TimeDistributed(
                layers.FractionalMaxPooling2D(1.4, seed=1, inference="drawn")
            ),
            keras.layers.TimeDistributed(layers.AveragePooling2D(2, padding="same")),
            keras.layers.TimeDistributed(layers.SpatialPyramidPooling2D((2,))),
        ]
    )
    frames = ops.fractional_max_pool(clips.reshape(6, 13, 11, 3), 1.4, seed=1)
    expected = ops.adaptive_max_pool(ops.average_pool(frames, 2, padding="same"), 2)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert loaded.output_shape == (None, 3, 12)
    np.testing.assert_allclose(loaded.predict_on_batch(clips), expected.reshape(2, 3, 12))
    loaded.compile(keras.optimizers.SGD(0.01), "mse")
    losses = loaded.fit(clips, np.zeros((2, 3, 12)), epochs=4, verbose=0).history["loss"]
    assert losses[-1] < losses[0] * 0.7


@pytest.mark.filterwarnings("ignore:.*float64")  # JAX narrows it, unless told otherwise
def test_float64_is_as_exact_as_the_backend_allows():
    # Keras passes inputs through float32, so it is the thirds in the result that need 64 bits.
    x = np.array([[[1.0], [4.0], [-1.0]], [[2.0], [0.0], [0.0]]])
    held = host(keras.ops.convert_to_tensor(x.sum(1) / 3, "float64"))
    pyramid = layers.SpatialPyramidPooling1D((1, 1), "average", dtype="float64")
    model = keras.Sequential([keras.Input((3, 1), dtype="float64"), pyramid])
    with use_engine("numpy"):
        for y in (host(model(x)), predict_averaged(model, x, 2, verbose=0)):
            np.testing.assert_array_equal(y, np.tile(held, 2), strict=True)


def test_empty_batch_gives_an_empty_result():
    for layer, shape in [
        (layers.FractionalMaxPooling2D(1.4, per_sample=True), (0, 9, 7, 3)),
        (layers.SpatialPyramidPooling2D(), (0, 63)),
    ]:
        assert tuple(layer(X[:0], training=True).shape) == shape
