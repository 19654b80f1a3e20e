"""Fractional regions survive a weights file."""

import h5py
import keras
import numpy as np
import pytest

from keras_pooling import layers, ops, predict_averaged
from tests.keras.catalogue import host, tied

X = tied((4, 23, 2))
Y = np.zeros((4, 15, 2), "float32")


def network(**options):
    pool = layers.FractionalMaxPooling1D(1.5, **options)
    model = keras.Sequential([keras.Input(X.shape[1:]), pool, keras.layers.Dense(2)])
    model.compile(keras.optimizers.SGD(0.0), "mse")
    return model


def regions(model):
    return ops.fractional_boundaries(23, 15, seed=model.layers[0].seed)[0].tolist()


@pytest.fixture(autouse=True)
def seeded():
    keras.utils.set_random_seed(0)


@pytest.mark.parametrize("name", ["model.weights.h5", "model.keras", "model.weights.json"])
def test_rebuilt_model_predicts_as_the_saved_one(name, tmp_path):
    saved, rebuilt = network(), network()
    assert regions(saved) != regions(rebuilt)
    if name.endswith("keras"):
        saved.save(tmp_path / name)
    else:
        saved.save_weights(tmp_path / name, max_shard_size=1e-7 if "json" in name else None)
    rebuilt.load_weights(tmp_path / name)
    assert rebuilt.layers[0].get_config()["seed"] == saved.layers[0].seed
    np.testing.assert_array_equal(host(rebuilt(X)), host(saved(X)))


@pytest.mark.parametrize("deterministic", [False, True])
def test_loops_that_are_already_traced_follow_a_checkpoint(deterministic, tmp_path):
    def results(model):
        return [
            model.predict(X, verbose=0),
            model.evaluate(X, Y, verbose=0),
            predict_averaged(model, X, 2, verbose=0),
            model.fit(X, Y, verbose=0).history["loss"] if deterministic else 0,
        ]

    saved, rebuilt = network(deterministic=deterministic), network(deterministic=deterministic)
    path = tmp_path / "best.weights.h5"
    checkpoint = keras.callbacks.ModelCheckpoint(path, save_weights_only=True)
    saved.fit(X, Y, epochs=2, callbacks=[checkpoint], verbose=0)
    results(rebuilt)
    rebuilt.load_weights(path)
    for actual, expected in zip(results(rebuilt), results(saved)):
        np.testing.assert_allclose(actual, expected, rtol=1e-6)
    np.testing.assert_allclose(rebuilt.predict(X, verbose=0), host(saved(X)), atol=1e-5)


def test_a_seed_that_was_given_set_or_in_a_config_is_kept_with_a_warning(tmp_path):
    network(seed=9).save_weights(tmp_path / "model.weights.h5")
    given, set_later = network(seed=5), network()
    set_later.layers[0].seed = 5
    for model in (given, set_later, keras.models.clone_model(given)):
        with pytest.warns(UserWarning, match="keeps the seed 5 .* set its `seed` to 9"):
            model.load_weights(tmp_path / "model.weights.h5")
        assert model.layers[0].seed == 5


def test_loading_its_own_file_leaves_the_draw_counter(tmp_path):
    model = network()
    model(X, training=True)
    model.save_weights(tmp_path / "model.weights.h5")
    model.load_weights(tmp_path / "model.weights.h5")
    assert host(model.layers[0].seed_generator.state)[1] == 1


def test_files_and_lists_without_a_seed_load_as_before(tmp_path):
    stock = keras.Sequential(
        [keras.Input(X.shape[1:]), keras.layers.MaxPooling1D(), keras.layers.Dense(2)]
    )
    stock.save_weights(tmp_path / "stock.weights.h5")
    model = keras.Sequential([keras.Input(X.shape[1:]), *network().layers])
    seed = model.layers[0].seed
    model.load_weights(tmp_path / "stock.weights.h5")
    assert model.layers[0].seed == seed
    for ours, theirs in zip(model.get_weights(), stock.get_weights(), strict=True):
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

    saved, rebuilt = (keras.Sequential([keras.Input((23, 2)), Scaled(1.5)]) for _ in range(2))
    saved.save_weights(tmp_path / "model.weights.h5")
    rebuilt.load_weights(tmp_path / "model.weights.h5")
    assert rebuilt.layers[0].seed == saved.layers[0].seed
    assert rebuilt.get_weights() == saved.get_weights()


def by_assignment(saved, rebuilt, folder):
    for variable, own in zip(saved.variables, rebuilt.variables, strict=True):
        own.assign(host(variable))


def by_the_backends_checkpoint(saved, rebuilt, folder):
    if keras.backend.backend() == "tensorflow":
        import tensorflow as tf

        first, second = (
            tf.train.Checkpoint(v=[v.value for v in m.variables]) for m in (saved, rebuilt)
        )
        second.read(first.write(str(folder / "checkpoint"))).assert_consumed()
    elif keras.backend.backend() == "torch":
        rebuilt.load_state_dict(dict(zip(rebuilt.state_dict(), saved.state_dict().values())))
    else:
        values = [
            [v.value for v in kind]
            for kind in (saved.trainable_variables, saved.non_trainable_variables)
        ]
        np.testing.assert_array_equal(rebuilt.stateless_call(*values, X)[0], saved(X))
        by_assignment(saved, rebuilt, folder)


def exported(model, folder):
    if keras.backend.backend() == "torch":
        import torch

        return host(torch.export.export(model, (torch.tensor(X),)).module()(torch.tensor(X)))
    import tensorflow as tf

    model.export(folder / "model", verbose=False)
    loaded = tf.saved_model.load(folder / "model")
    return loaded.serve(X)


@pytest.mark.parametrize("restore", [by_assignment, by_the_backends_checkpoint])
def test_whatever_restores_the_variables_restores_a_picked_seed(restore, tmp_path):
    saved, rebuilt = network(), network()
    wanted = host(saved(X))
    rebuilt.predict(X, verbose=0)
    restore(saved, rebuilt, tmp_path)
    for y in rebuilt.predict(X, verbose=0), host(rebuilt(X)), exported(rebuilt, tmp_path):
        np.testing.assert_allclose(y, wanted, atol=1e-5)
    assert rebuilt.layers[0].get_config()["seed"] == saved.layers[0].seed


def test_a_given_seed_outlasts_restored_variables(tmp_path):
    model = network(seed=5)
    by_assignment(network(), model, tmp_path)
    wanted = host(model.layers[1](ops.fractional_max_pool(X, 1.5, seed=5)))
    for y in model.predict(X, verbose=0), host(model(X)):
        np.testing.assert_allclose(y, wanted, atol=1e-5)


def test_a_callback_can_read_a_picked_seed_during_fit():
    model, seen = network(), []
    layer = model.layers[0]
    reader = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda *_, **__: seen.append(layer.seed)
    )
    model.fit(X, Y, callbacks=[reader], verbose=0)
    assert seen == [layer.seed]
