"""Fractional regions survive a weights file."""

import gc

import h5py
import keras
import numpy as np
import pytest

from keras_pooling import layers, ops, predict_averaged
from tests.keras.catalogue import host, quick_on, tied

X = tied((4, 23, 2))
Y = np.zeros((4, 15, 2), "float32")
DRAWN = {"seed": 9, "inference": "drawn"}


def network(**options):
    pool = layers.FractionalMaxPooling1D(1.5, **options)
    model = keras.Sequential([keras.Input(X.shape[1:]), pool, keras.layers.Dense(2)])
    model.compile(keras.optimizers.SGD(0.0), "mse")
    return model


@pytest.fixture(autouse=True)
def seeded():
    keras.utils.set_random_seed(0)


def results(model):
    return [
        host(model(X)),
        model.predict(X, verbose=0),
        model.evaluate(X, Y, verbose=0),
        predict_averaged(model, X, 2, verbose=0),
        model.fit(X, Y, verbose=0).history["loss"] if model.layers[0].deterministic else 0,
    ]


def assert_same_results(model, wanted):
    for actual, expected in zip(results(model), wanted):
        np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("name", ["model.weights.h5", "model.keras", "model.weights.json"])
def test_an_unseeded_layer_takes_the_seed_of_a_file(name, tmp_path):
    saved, rebuilt = network(**DRAWN), network()
    if name.endswith("keras"):
        saved.save(tmp_path / name)
    else:
        saved.save_weights(tmp_path / name, max_shard_size=1e-7 if "json" in name else None)
    rebuilt.load_weights(tmp_path / name)
    assert rebuilt.layers[0].get_config()["seed"] == 9
    np.testing.assert_array_equal(host(rebuilt(X)), host(saved(X)))


@pytest.mark.parametrize("deterministic", [False, pytest.param(True, marks=quick_on("torch"))])
def test_loops_that_are_already_traced_follow_each_file(deterministic, tmp_path):
    rebuilt = network(deterministic=deterministic)
    outer = keras.Sequential([keras.Input(X.shape[1:]), rebuilt])
    for seed in 9, 4, None:
        saved = network(seed=seed, inference=seed and "drawn", deterministic=deterministic)
        path = tmp_path / "best.weights.h5"
        checkpoint = keras.callbacks.ModelCheckpoint(path, save_weights_only=True)
        saved.fit(X, Y, callbacks=[checkpoint], verbose=0)
        results(rebuilt), outer.predict(X, verbose=0)
        gc.freeze()  # which hides the models from a search among all objects
        _held = rebuilt.test_function  # which keeps its trace in JAX's cache
        rebuilt.load_weights(path)
        assert rebuilt.layers[0].seed == seed
        assert_same_results(rebuilt, results(saved))
        np.testing.assert_allclose(outer.predict(X, verbose=0), host(saved(X)), atol=1e-5)


def test_a_file_can_be_loaded_during_fit(tmp_path):
    model, path = network(), tmp_path / "model.weights.h5"
    (saved := network(**DRAWN)).save_weights(path)
    loader = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: model.load_weights(path))
    model.fit(X, Y, epochs=2, validation_data=(X, Y), callbacks=[loader], verbose=0)
    assert_same_results(model, results(saved))


FITTING = [
    (DRAWN, {"seed": 9}),
    (DRAWN, {"seed": 9, "deterministic": True}),
    ({"seed": 9, "deterministic": True}, {}),
    ({"seed": 9}, {}),
    ({"seed": 9}, {"seed": 5}),
    ({}, {"seed": 5, "deterministic": True}),
    ({"seed": 9}, {"seed": 5, "inference": "even"}),
]


@pytest.mark.filterwarnings("error:Layer .* keeps the")
@pytest.mark.parametrize(("of_file", "given"), FITTING, ids=str)
def test_a_layer_takes_the_regions_of_a_file_that_fits_it(of_file, given, tmp_path):
    saved, rebuilt = network(**of_file), network(**given)
    saved.save_weights(tmp_path / "model.weights.h5")
    rebuilt.predict_on_batch(X)
    rebuilt.load_weights(tmp_path / "model.weights.h5")
    assert rebuilt.layers[0].seed == given.get("seed", rebuilt.layers[0].seed)
    rebuilt.save(tmp_path / "again.keras")
    for model in rebuilt, keras.saving.load_model(tmp_path / "again.keras"):
        np.testing.assert_allclose(model.predict_on_batch(X), host(saved(X)), atol=1e-5)


def test_any_other_layer_keeps_its_regions_and_warns(tmp_path):
    path, set_later = tmp_path / "model.weights.h5", network()
    network(**DRAWN).save_weights(path)
    set_later.layers[0].seed = 5
    from_a_config = keras.models.clone_model(network(seed=9))
    for model in network(seed=5), set_later, network(inference="even"), from_a_config:
        before = model.layers[0].get_config()
        with pytest.warns(UserWarning, match='give it `seed=9, inference="drawn"`'):
            model.load_weights(path)
        assert model.layers[0].get_config() == before
    network().save_weights(path)
    with pytest.warns(UserWarning, match='give it `inference="even"`'):
        network(**DRAWN).load_weights(path)


def test_loading_its_own_file_leaves_the_draw_counter(tmp_path):
    model = network()
    model(X, training=True)
    model.save_weights(tmp_path / "model.weights.h5")
    model.load_weights(tmp_path / "model.weights.h5")
    assert host(model.layers[0].seed_generator.state)[1] == 1


def test_files_and_lists_without_a_seed_load_as_before(tmp_path):
    of_keras = keras.Sequential(
        [keras.Input(X.shape[1:]), keras.layers.MaxPooling1D(), keras.layers.Dense(2)]
    )
    of_keras.save_weights(tmp_path / "of_keras.weights.h5")
    model = keras.Sequential([keras.Input(X.shape[1:]), *network().layers])
    network(**DRAWN).save_weights(tmp_path / "seeded.weights.h5")
    model.load_weights(tmp_path / "seeded.weights.h5")
    model.load_weights(tmp_path / "of_keras.weights.h5")
    assert model.layers[0].seed == 9
    for ours, theirs in zip(model.get_weights(), of_keras.get_weights(), strict=True):
        np.testing.assert_array_equal(ours, theirs)


def test_a_bad_seed_in_a_file_is_refused(tmp_path):
    model = network()
    model.save_weights(tmp_path / "model.weights.h5")
    with h5py.File(tmp_path / "model.weights.h5", "r+") as file:
        file["layers/fractional_max_pooling1d/vars/seed"][()] = -1
    with pytest.raises(ValueError, match="`seed` must be an int"):
        model.load_weights(tmp_path / "model.weights.h5")


def test_a_subclass_keeps_its_own_weights_beside_the_seed(tmp_path):
    class Scaled(layers.FractionalMaxPooling1D):
        def build(self, input_shape):
            self.scale = self.add_weight((), "random_normal")

    saved, rebuilt = (
        keras.Sequential([keras.Input((23, 2)), Scaled(1.5, **options)]) for options in (DRAWN, {})
    )
    saved.save_weights(tmp_path / "model.weights.h5")
    rebuilt.load_weights(tmp_path / "model.weights.h5")
    assert rebuilt.layers[0].seed == 9
    assert rebuilt.get_weights() == saved.get_weights()


def by_a_list(saved, rebuilt, folder):
    rebuilt.set_weights(saved.get_weights())


def by_a_file(name):
    def restore(saved, rebuilt, folder):
        if ".weights." in name:
            saved.save_weights(folder / name, max_shard_size=1e-7 if "json" in name else None)
        else:
            saved.save(folder / name)
        rebuilt.load_weights(folder / name)

    return pytest.param(restore, id=name)


def by_a_state_tree(saved, rebuilt, folder):
    rebuilt.set_state_tree(saved.get_state_tree())


def by_assignment(saved, rebuilt, folder):
    for variable, own in zip(saved.variables, rebuilt.variables, strict=True):
        own.assign(host(variable))


def by_the_backends_checkpoint(saved, rebuilt, folder):
    if keras.backend.backend() == "tensorflow":
        import tensorflow as tf

        path = tf.train.Checkpoint(model=saved).write(str(folder / "checkpoint"))
        tf.train.Checkpoint(model=rebuilt).read(path).expect_partial()
    elif keras.backend.backend() == "torch":
        rebuilt.load_state_dict(saved.state_dict())
    else:
        values = [
            [v.value for v in kind]
            for kind in (saved.trainable_variables, saved.non_trainable_variables)
        ]
        np.testing.assert_array_equal(rebuilt.stateless_call(*values, X)[0], saved(X))
        by_assignment(saved, rebuilt, folder)


def named_alike():
    """A state tree and a state dict go by names."""
    keras.backend.clear_session(free_memory=False)
    return network()


FILES = ["model.weights.h5", "model.weights.json", "model.keras", "model.h5"]


@pytest.mark.slow_except("weights.h5|keras|checkpoint|list")
@pytest.mark.parametrize(
    "restore",
    [by_a_list, *map(by_a_file, FILES), by_a_state_tree, by_assignment, by_the_backends_checkpoint],
)
def test_the_weights_alone_decide_what_a_default_model_predicts(restore, tmp_path):
    saved, rebuilt = named_alike(), named_alike()
    saved.fit(X, Y, verbose=0)
    wanted = results(saved)
    assert not np.allclose(results(rebuilt)[0], wanted[0])
    restore(saved, rebuilt, tmp_path)
    assert_same_results(rebuilt, wanted)


@pytest.mark.parametrize("seed", [None, 5])
def test_a_generators_state_changes_the_draws_of_training_and_no_prediction(seed):
    class Model(keras.Sequential):
        def my_step(self, *args):
            return super().predict_step(*args)

        predict_step = my_step

    pool = layers.FractionalMaxPooling1D(1.5, seed=seed)
    model = Model([keras.Input(X.shape[1:]), pool])
    before = model.predict(X, verbose=0)
    pool.seed_generator.state.assign([7, 3])
    assert pool.seed == seed
    for y in model.predict(X, verbose=0), host(model(X)):
        np.testing.assert_array_equal(y, before)
    wanted = ops.fractional_max_pool(X, 1.5, seed=(7, 3))
    np.testing.assert_array_equal(host(model(X, training=True)), wanted)
