"""Test-time averaging."""

import gc
import random
import weakref

import keras
import numpy as np
import pytest

from keras_pooling import layers, ops, predict_averaged
from tests.keras.catalogue import host, tied

X = tied((6, 13, 2))


def pooling(*more, **options):
    pool = layers.FractionalAveragePooling1D(1.5, seed=4, **options)
    return keras.Sequential([keras.Input(X.shape[1:]), pool, *more])


def mean_of_draws(passes, seed=0):
    generator = random.Random(seed)
    draws = [int(generator.random() * 2**31) for _ in range(passes)]
    return np.mean([ops.fractional_average_pool(X, 1.5, seed=(4, draw)) for draw in draws], 0)


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=1e-5, strict=True)


def test_result_is_the_mean_over_twelve_draws_picked_by_the_seed():
    model = pooling()
    first = predict_averaged(model, X, verbose=0)
    assert_close(first, mean_of_draws(12))
    np.testing.assert_array_equal(predict_averaged(model, X, verbose=0), first)
    assert_close(predict_averaged(model, X, 3, seed=1, verbose=0), mean_of_draws(3, seed=1))
    assert not np.allclose(mean_of_draws(3, seed=1), mean_of_draws(3))


def test_many_passes_approach_the_mean_over_all_regions():
    # Three cells make two regions in two ways: [0] [6, 0] and [0, 6] [0].
    model = keras.Sequential([layers.FractionalMaxPooling1D(1.5, seed=0)])
    y = predict_averaged(model, np.array([0.0, 6, 0]).reshape(1, 3, 1), 200, verbose=0)
    np.testing.assert_allclose(y.ravel(), [3, 3], atol=0.6)


class Batches(keras.utils.PyDataset):
    def __len__(self):
        return 2

    def __getitem__(self, i):
        return X[4 * i : 4 * i + 4], np.zeros(len(X[4 * i : 4 * i + 4]))


def tf_dataset():
    import tensorflow as tf

    return tf.data.Dataset.from_tensor_slices(X).batch(4)


def torch_loader():
    import torch

    return torch.utils.data.DataLoader(torch.utils.data.TensorDataset(torch.tensor(X)), 4)


def generator():
    return ((X[i : i + 2],) for i in range(0, 6, 2))


def array():
    return X


@pytest.mark.parametrize("source", [array, generator, Batches, tf_dataset, torch_loader])
def test_any_source_and_batch_size_gives_the_same(source):
    y = predict_averaged(pooling(per_sample=True), source(), 3, batch_size=4, verbose=0)
    assert_close(y, mean_of_draws(3))


def test_structures_of_inputs_and_outputs_are_kept():
    inputs = {name: keras.Input(X.shape[1:], name=name) for name in ("a", "b")}
    outputs = {
        "varying": pooling()(inputs["a"]),
        "fixed": pooling(deterministic=True)(inputs["b"]),
        "half": layers.MaxPooling1D(dtype="float16")(inputs["a"]),
    }
    y = predict_averaged(keras.Model(inputs, outputs), {"a": X, "b": -X}, 3, verbose=0)
    assert y.keys() == outputs.keys()
    assert_close(y["varying"], mean_of_draws(3))
    assert_close(y["fixed"], ops.fractional_average_pool(-X, 1.5, seed=4))
    assert_close(y["half"], ops.max_pool(X, 2))


def test_only_regions_vary_and_the_model_is_left_as_it_was():
    norm = keras.layers.BatchNormalization(epsilon=3.0)  # halves its input at inference
    model = pooling(keras.layers.Dropout(0.5), norm)
    model.compile("sgd", "mse")
    plain, config = model.predict(X, verbose=0), model.get_config()
    state = [host(variable).copy() for variable in model.variables]
    assert state
    assert_close(predict_averaged(model, X, 3, verbose=0), mean_of_draws(3) / 2)
    with pytest.raises(ValueError, match="pooling_ratio"):
        predict_averaged(model, X[:, :1], 2, verbose=0)
    for variable, value in zip(model.variables, state, strict=True):
        np.testing.assert_array_equal(host(variable), value)
    assert model.get_config() == config and not model.run_eagerly
    np.testing.assert_array_equal(model.predict(X, verbose=0), plain)
    assert_close(host(model(X)), plain)


def test_progress_bar_shows_unless_turned_off(capsys):
    predict_averaged(pooling(), X, 2, batch_size=2)
    assert "3/3" in capsys.readouterr().out
    predict_averaged(pooling(), X, 2, batch_size=2, verbose=0)
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize(
    ("name", "value"),
    [("passes", 0), ("passes", 1.5), ("seed", -1), ("seed", None), ("batch_size", 0), ("model", 1)],
)
def test_bad_argument_is_named(name, value):
    with pytest.raises((TypeError, ValueError), match=f"Received: {name}="):
        predict_averaged(**{"model": pooling(), "x": X, name: value})


class Counter(keras.Layer):
    calls, factor = 0, 1

    def call(self, x):
        self.calls += 1
        return x * self.factor


def test_it_is_traced_once_and_again_after_a_change():
    counter = Counter()
    model = pooling(counter)
    predict_averaged(model, X, 3, batch_size=2, verbose=0)
    counter.calls = 0
    predict_averaged(model, X, 3, batch_size=2, verbose=0)
    assert counter.calls == (9 if keras.backend.backend() == "torch" else 0)  # as `predict` runs
    counter.factor = 2
    model.compile()
    assert_close(predict_averaged(model, X, 3, batch_size=2, verbose=0), 2 * mean_of_draws(3))
    model.layers[0].deterministic = True
    fixed = ops.fractional_average_pool(X, 1.5, seed=4)
    assert_close(predict_averaged(model, X, 3, batch_size=2, verbose=0), 2 * fixed)


def test_what_it_keeps_is_not_saved_and_does_not_keep_the_model(tmp_path):
    model = pooling(keras.layers.Dense(2))
    model.save_weights(tmp_path / "before.weights.h5")
    predict_averaged(model, X, 2, verbose=0)
    model.save_weights(tmp_path / "after.weights.h5")
    assert len({path.stat().st_size for path in tmp_path.iterdir()}) == 1
    alive = weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None


def test_an_interrupt_after_some_batches_leaves_the_weights():
    def batches():
        yield from [(X,)] * 8
        raise RuntimeError("interrupted")

    model = pooling(keras.layers.Dense(2))
    weights = model.get_weights()
    with pytest.raises(Exception, match="interrupted"):
        predict_averaged(model, batches(), 2, verbose=0)
    for now, then in zip(model.get_weights(), weights, strict=True):
        np.testing.assert_array_equal(now, then)
