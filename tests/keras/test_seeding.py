"""Which regions a fractional layer uses, and when."""

import keras
import numpy as np
import pytest

from keras_pooling import layers, ops
from tests.keras.catalogue import host, tied

STEPS = 4
# All samples are alike, so rows of a result differ only where their regions do.
X = np.repeat(tied((1, 23, 2)), 3, 0)


def drawn(seed, draw, **options):
    return ops.fractional_average_pool(X, 1.5, seed=(seed, draw), **options)


class Log(keras.Layer):
    """Keeps what passes through it in each training step, even inside a compiled loop."""

    def build(self, input_shape):
        self.rows = self.add_weight((STEPS, 3, *input_shape[1:]), "zeros", trainable=False)

    def call(self, x, training=False):
        if training:
            self.rows.assign(keras.ops.concatenate([self.rows[1:], x[None]]))
        return x


@pytest.mark.parametrize("steps_per_execution", [1, 2])
def test_fit_draws_at_each_step_and_inference_stays_on_draw_zero(steps_per_execution):
    options = [{}, {"pseudo_random": True}, {"per_sample": True}, {"deterministic": True}]
    inputs, logs = keras.Input(X.shape[1:]), [Log() for _ in options]
    pooled = [
        log(layers.FractionalAveragePooling1D(1.5, seed=7, **chosen)(inputs))
        for log, chosen in zip(logs, options)
    ]
    pooled = keras.ops.stack(pooled, 1)
    model = keras.Model(inputs, keras.layers.Dense(1)(pooled))
    model.compile("sgd", "mse", steps_per_execution=steps_per_execution)
    x = np.concatenate([X, X])
    y = np.zeros((6, *model.output_shape[1:]))
    model.fit(x, y, batch_size=3, verbose=0)
    loss = model.evaluate(x, y, batch_size=3, verbose=0)
    assert model.evaluate(x, y, batch_size=3, verbose=0) == loss
    inferred = keras.Model(inputs, pooled).predict_on_batch(X)
    model.fit(x, y, batch_size=3, verbose=0)

    for log, chosen in zip(logs[:3], options):
        expected = np.stack([drawn(7, step, **chosen) for step in range(STEPS)])
        assert len(np.unique(expected, axis=0)) > 1
        np.testing.assert_allclose(host(log.rows), expected, atol=1e-6)
    assert len(np.unique(host(logs[2].rows)[0], axis=0)) == 3
    np.testing.assert_allclose(host(logs[3].rows), [drawn(7, 0)] * STEPS, atol=1e-6)
    shared = [drawn(7, 0), drawn(7, 0, pseudo_random=True), drawn(7, 0), drawn(7, 0)]
    np.testing.assert_allclose(inferred, np.stack(shared, 1), atol=1e-6)


@pytest.mark.parametrize("seed", [0, 2**31 - 1])
def test_eager_calls_draw_only_in_training(seed):
    layer = layers.FractionalAveragePooling1D(1.5, seed=seed)
    layer(keras.Input(X.shape[1:]), training=True)
    for training, draw in [(True, 0), (True, 1), (None, 0), (False, 0), (True, 2)]:
        np.testing.assert_allclose(host(layer(X, training=training)), drawn(seed, draw), atol=1e-6)


def test_picked_seed_obeys_set_random_seed_and_differs_between_layers():
    def picked(seed):
        keras.utils.set_random_seed(seed)
        return [layers.FractionalMaxPooling2D(1.5).seed for _ in range(3)]

    assert picked(1) == picked(1)
    assert len({*picked(1), *picked(2)}) == 6


def test_picked_seed_is_saved(tmp_path):
    model = keras.Sequential([keras.Input(X.shape[1:]), layers.FractionalAveragePooling1D(1.5)])
    model(X, training=True)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    seed = model.layers[0].get_config()["seed"]
    np.testing.assert_allclose(host(loaded(X)), drawn(seed, 0), atol=1e-6)


def test_op_advances_a_seed_generator():
    generator, x = keras.random.SeedGenerator(5), keras.ops.convert_to_tensor(X)
    for draw in range(2):
        y = ops.fractional_average_pool(x, 1.5, seed=generator)
        np.testing.assert_allclose(host(y), drawn(5, draw), atol=1e-6)


@pytest.mark.parametrize(("size", "stages", "ratio"), [(36, 6, 2**0.5), (94, 12, 2 ** (1 / 3))])
@pytest.mark.parametrize("known", [True, False])
def test_the_networks_of_the_paper_end_at_2x2(size, stages, ratio, known):
    model = keras.Sequential([keras.Input((size, size, 1) if known else (None, None, 1))])
    for _ in range(stages):
        model.add(keras.layers.Conv2D(1, 2, kernel_initializer="ones"))
        model.add(layers.FractionalMaxPooling2D(ratio, rounding="nearest"))
    assert model.output_shape[1:3] == ((2, 2) if known else (None, None))
    assert model.predict_on_batch(np.ones((1, size, size, 1))).tolist() == [[[[4**stages]] * 2] * 2]
