"""Test-time averaging as a model."""

import keras
import numpy as np
import pytest

from keras_pooling import ensemble, from_keras, layers, ops, predict_averaged, to_keras
from keras_pooling.layers.traversal import layers_within
from tests.keras.catalogue import host, tied

X = tied((6, 13, 2))
DRAWS = [1813382118, 1627694686, 903170592]
"""Those of seed 0, which saved ensembles rely on."""


def network(seed=0):
    keras.utils.set_random_seed(seed)
    return keras.Sequential(
        [
            keras.Input(X.shape[1:]),
            keras.layers.Dense(3),
            layers.FractionalMaxPooling1D(1.5),
            keras.layers.BatchNormalization(),
            keras.layers.Dropout(0.5),
            layers.FractionalAveragePooling1D(1.3, deterministic=True),
            keras.layers.MaxPooling1D(),
        ]
    )


def assert_close(actual, expected):
    keras.tree.assert_same_structure(actual, expected)
    for a, e in zip(keras.tree.flatten(actual), keras.tree.flatten(expected)):
        np.testing.assert_allclose(host(a), e, atol=1e-5, strict=True)


def test_it_is_the_mean_over_fixed_draws_in_training_too():
    model = keras.Sequential([keras.Input((None, 2)), layers.FractionalMaxPooling1D(1.5, seed=4)])
    expected = np.mean([ops.fractional_max_pool(X, 1.5, seed=(4, draw)) for draw in DRAWS], 0)
    averaged = ensemble(model, 3)
    assert averaged.output_shape == (None, None, 2)
    assert_close(averaged.predict(X, verbose=0), expected)
    assert_close(averaged(X, training=True), expected)


def test_an_unseeded_layer_draws_by_its_position_depth_first_and_counted_once():
    shared, seeded, last = (layers.FractionalMaxPooling1D(1.1, seed=s) for s in (None, 7, None))
    steady = layers.FractionalMaxPooling1D(1.1, deterministic=True)
    x = keras.Input((40, 2))
    inner = keras.Sequential([keras.Input((None, 2)), shared, seeded], name="z")
    model, data = keras.Model(x, last(shared(steady(inner(x))))), tied((3, 40, 2))

    def one_pass(y, draw):
        for seed in 0, 7, None, 0, 3:
            y = ops.fractional_max_pool(y, 1.1, seed=(seed, draw), training=seed is not None)
        return y

    expected = np.mean([one_pass(data, draw) for draw in DRAWS], 0)
    assert_close(ensemble(model, 3).predict(data, verbose=0), expected)
    assert_close(to_keras(ensemble(model, 3))(data), expected)


def test_layers_that_a_model_makes_at_its_first_call_have_their_positions():
    class Late(keras.Model):
        def build(self, shape):
            self.pools = [layers.FractionalMaxPooling1D(1.2) for _ in range(2)]

        def call(self, x):
            return self.pools[1](self.pools[0](x))

    first = ops.fractional_max_pool(X, 1.2, seed=(0, DRAWS[0]))
    assert_close(ensemble(Late(), 1)(X), ops.fractional_max_pool(first, 1.2, seed=(1, DRAWS[0])))


def test_it_shares_the_weights_and_evaluates():
    model = network()
    averaged = ensemble(model, 3, seed=1)
    averaged.compile(loss="mse")
    assert list(map(id, averaged.weights)) == list(map(id, model.weights))
    model.layers[0].bias.assign([1, 2, 3])
    y = predict_averaged(model, X, 3, seed=1, verbose=0)
    assert not np.allclose(y, host(model(X)))
    assert averaged.evaluate(X, y + 2, verbose=0) == pytest.approx(4, rel=1e-5)


def test_saving_and_converting_keep_the_predictions_and_one_copy_of_the_weights(tmp_path):
    model = network()
    averaged = ensemble(model, 3)
    expected, twin = host(averaged(X)), to_keras(averaged)
    assert not any("keras_pooling" in type(layer).__module__ for layer in layers_within(twin))
    ours = from_keras(averaged)
    assert any(isinstance(layer, layers.MaxPooling1D) for layer in layers_within(ours))
    for made in (averaged, twin, ours):
        made.save(tmp_path / "model.keras")
        loaded = keras.saving.load_model(tmp_path / "model.keras")
        assert_close(loaded(X), expected)
        assert made.count_params() == loaded.count_params() == model.count_params()


def test_its_weights_file_restores_it(tmp_path):
    saved, rebuilt = ensemble(network(), 2), ensemble(network(seed=1), 2)
    saved.save_weights(tmp_path / "model.weights.h5")
    rebuilt.load_weights(tmp_path / "model.weights.h5")
    assert_close(rebuilt(X), host(saved(X)))


@pytest.mark.parametrize("structure", [list, lambda pair: dict(zip("pq", pair))])
def test_structures_and_names_are_kept(structure):
    inputs = {name: keras.Input(X.shape[1:], name=name) for name in "ab"}
    p = layers.FractionalMaxPooling1D(1.5, seed=1, name="p")(inputs["a"])
    q = layers.MaxPooling1D(name="q", dtype="float16")(inputs["b"])
    model, data = keras.Model(inputs, structure([p, q])), {"a": X, "b": -X}
    averaged = ensemble(model, 2)
    expected = predict_averaged(model, data, 2, verbose=0)
    assert_close(averaged(data), expected)
    assert_close(to_keras(averaged)(data), expected)
    averaged.compile(loss={"p": "mse", "q": "mae"})
    first, second = keras.tree.flatten(expected)
    loss = averaged.evaluate(data, {"p": first + 2, "q": second + 1}, verbose=0, return_dict=True)
    assert loss["loss"] == pytest.approx(5, rel=1e-5)


def test_masked_steps_stay_out_of_the_loss():
    x = np.concatenate([np.ones((2, 4, 1)), np.zeros((2, 8, 1))], 1)
    pool = layers.FractionalMaxPooling1D(2, seed=0)
    averaged = ensemble(keras.Sequential([keras.Input((12, 1)), keras.layers.Masking(), pool]), 2)
    averaged.compile(loss="mae")
    assert averaged.evaluate(x, np.full((2, 6, 1), 4.0), verbose=0) == pytest.approx(3)


def test_integers_are_averaged_as_floats():
    x = np.full((1, 9, 1), 100, "int8")
    model = keras.Sequential(
        [keras.Input((9, 1), dtype="int8"), layers.FractionalMaxPooling1D(1.5)]
    )
    assert_close(ensemble(model, 3)(x), np.full((1, 6, 1), 100, "float32"))


@keras.saving.register_keras_serializable("tests")
class Subclassed(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.pool, self.dense = layers.FractionalMaxPooling1D(1.5), keras.layers.Dense(2)

    def call(self, x):
        return self.dense(self.pool(x))


def test_a_subclassed_model_is_averaged_and_saved(tmp_path):
    model = Subclassed()
    averaged = ensemble(model, 2)
    y = averaged.predict(X, verbose=0)
    assert_close(y, predict_averaged(model, X, 2, verbose=0))
    averaged.save(tmp_path / "model.keras")
    assert_close(keras.saving.load_model(tmp_path / "model.keras")(X), y)


@pytest.mark.parametrize(("name", "value"), [("passes", 0), ("seed", None), ("model", "model")])
def test_bad_argument_is_named(name, value):
    with pytest.raises((TypeError, ValueError), match=f"Received: {name}="):
        ensemble(**{"model": network(), name: value})


def test_the_twin_of_nested_models_loads(tmp_path):
    head = keras.Sequential([keras.layers.Flatten(), keras.layers.Dense(2)])
    x = keras.Input(X.shape[1:])
    averaged = ensemble(keras.Model(x, head(network()(x * 2))), 2)
    to_keras(averaged).save(tmp_path / "twin.keras")
    assert_close(keras.saving.load_model(tmp_path / "twin.keras")(X), host(averaged(X)))


@pytest.mark.parametrize("average", [ensemble, lambda model: predict_averaged(model, X)])
def test_a_model_that_prepares_its_input_in_predict_is_refused_with_a_remedy(average):
    class Task(keras.Model):
        def predict(self, x, **options):
            return super().predict(x / 255, **options)

    x = keras.Input(X.shape[1:])
    task = Task(x, layers.FractionalMaxPooling1D(2)(x))
    with pytest.raises(TypeError, match=r"`predict` of its own.*keras.Model\(x, model\(x\)\)"):
        average(task)
    remedied = predict_averaged(keras.Model(x, task(x)), X / 255, 1, verbose=0)
    assert_close(remedied, ops.fractional_max_pool(X / 255, 2, seed=(0, DRAWS[0])))
