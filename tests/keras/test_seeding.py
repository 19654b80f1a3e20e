"""Which regions a fractional layer uses, and when."""

import warnings

import keras
import numpy as np
import pytest

from keras_pooling import ensemble, layers, ops, to_keras
from tests.keras.catalogue import host, tied

STEPS = 4
# All samples are alike, so rows of a result differ only where their regions do.
X = np.repeat(tied((1, 23, 2)), 3, 0)
EVEN_EDGES = [0, 2, 3, 5, 6, 8, 9, 11, 12, 14, 15, 17, 18, 20, 21, 23]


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
def test_fit_draws_at_each_step_and_inference_stays_fixed(steps_per_execution):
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
    shared = [even(), even(), even(), drawn(7, 0)]
    np.testing.assert_allclose(inferred, np.stack(shared, 1), atol=1e-6)


@pytest.mark.parametrize("seed", [0, 2**31 - 1])
def test_eager_calls_draw_only_in_training(seed):
    layer = layers.FractionalAveragePooling1D(1.5, seed=seed)
    layer(keras.Input(X.shape[1:]), training=True)
    for training, draw in [(True, 0), (True, 1), (None, 0), (False, 0), (True, 2)]:
        wanted = drawn(seed, draw) if training else even()
        np.testing.assert_allclose(host(layer(X, training=training)), wanted, atol=1e-6)


def even(**options):
    return ops.fractional_average_pool(X, boundaries=[EVEN_EDGES], **options)


def test_unseeded_draws_obey_set_random_seed_and_differ_between_layers():
    def first_draws(seed):
        keras.utils.set_random_seed(seed)
        made = [layers.FractionalAveragePooling1D(1.5) for _ in range(3)]
        return [host(layer(X, training=True)).tobytes() for layer in made]

    assert first_draws(1) == first_draws(1)
    assert len({*first_draws(1), *first_draws(2)}) == 6


@pytest.mark.parametrize(
    ("options", "seed"),
    [
        ({}, None),
        ({"per_sample": True, "pseudo_random": True}, None),
        ({"inference": "even"}, None),
        ({"seed": 3, "inference": " Even"}, None),
        ({"seed": 3}, None),
        ({"seed": 3, "deterministic": True}, 3),
        ({"seed": 3, "deterministic": True, "inference": "even"}, None),
        ({"seed": 0, "inference": "drawn"}, 0),
    ],
    ids=str,
)
@pytest.mark.parametrize("length", [X.shape[1], None])
def test_the_regions_of_inference_outlast_training_saving_and_converting(
    options, seed, length, tmp_path
):
    layer = layers.FractionalAveragePooling1D(1.5, overlapping=True, **options)
    model = keras.Sequential([keras.Input((length, 2)), layer])
    wanted = even(overlapping=True) if seed is None else drawn(seed, 0, overlapping=True)
    model(X, training=True)
    model.save(tmp_path / "model.keras")
    made = [model, keras.saving.load_model(tmp_path / "model.keras")]
    assert [m.layers[0].get_config()["seed"] for m in made] == [options.get("seed")] * 2
    for each in [*made, to_keras(model)] if length else made:
        np.testing.assert_allclose(each.predict_on_batch(X), wanted, atol=1e-6)
    made[1].layers[0].deterministic = True
    np.testing.assert_allclose(host(made[1](X, training=True)), wanted, atol=1e-6)


def test_seed_and_inference_can_be_set():
    layer = layers.FractionalAveragePooling1D(1.5)
    for name, value, wanted in [
        ("seed", 4, even()),
        ("inference", "drawn", drawn(4, 0)),
        ("inference", None, even()),
        ("deterministic", True, drawn(4, 0)),
        ("seed", None, even()),
    ]:
        setattr(layer, name, value)
        np.testing.assert_allclose(host(layer(X)), wanted, atol=1e-6)


@pytest.mark.parametrize("older", [{}, {"inference": None}], ids=str)
def test_a_seed_in_an_older_config_means_drawn_regions(older):
    layer = layers.FractionalAveragePooling1D.from_config(
        {"pooling_ratio": 1.5, "seed": 4, **older}
    )
    assert layer.inference == layer.get_config()["inference"] == "drawn"
    np.testing.assert_allclose(host(layer(X)), drawn(4, 0), atol=1e-6)


@keras.saving.register_keras_serializable("tests")
class WithItsOwnConfig(layers.FractionalAveragePooling1D):
    def __init__(self, seed):
        super().__init__(1.5, seed=seed)

    def get_config(self):
        return {"seed": self.seed}


def test_a_subclass_whose_config_lacks_inference_follows_its_weights(tmp_path):
    np.testing.assert_allclose(
        host(WithItsOwnConfig.from_config({"seed": 4})(X)), drawn(4, 0), atol=1e-6
    )
    keras.Sequential([keras.Input(X.shape[1:]), WithItsOwnConfig(4)]).save(tmp_path / "m.keras")
    loaded = keras.saving.load_model(tmp_path / "m.keras")
    np.testing.assert_allclose(host(loaded(X)), even(), atol=1e-6)


def test_an_ensemble_of_a_model_that_cannot_draw_warns_once(tmp_path):
    for options in {"deterministic": True, "output_size": 15}, {"boundaries": [EVEN_EDGES]}:
        pool = layers.FractionalAveragePooling1D(**options)
        with pytest.warns(UserWarning, match="no fractional layer that draws"):
            averaged = ensemble(keras.Sequential([keras.Input(X.shape[1:]), pool]))
    averaged.save(tmp_path / "model.keras")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*no fractional layer")
        keras.saving.load_model(tmp_path / "model.keras")
        ensemble(keras.Sequential([layers.FractionalAveragePooling1D(1.5)]))


def test_drawn_inference_needs_a_seed():
    with pytest.raises(ValueError, match=r"`seed` is needed.*Received: seed=None"):
        layers.FractionalMaxPooling1D(1.5, inference="drawn")
    with pytest.raises(ValueError, match="Received: inference='mean'"):
        layers.FractionalMaxPooling1D(1.5, inference="mean")
    layer = layers.FractionalMaxPooling1D(1.5, seed=1, inference="drawn")
    with pytest.raises(ValueError, match="`seed` is needed"):
        layer.seed = None
    assert layer.seed == 1


def test_op_outside_training_leaves_a_seed_generator_alone():
    generator, x = keras.random.SeedGenerator(5), keras.ops.convert_to_tensor(X)
    y = ops.fractional_average_pool(x, 1.5, seed=generator, training=False)
    np.testing.assert_allclose(host(y), even(), atol=1e-6)
    assert host(generator.state).tolist() == [5, 0]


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
