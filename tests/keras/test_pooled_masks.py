"""Which mask a windowed layer passes on, and that it can be handed to any later layer."""

import json

import keras
import numpy as np
import pytest

from keras_pooling import from_keras, layers, ops, replace_layers, to_keras
from tests.keras.catalogue import CASES, LAYOUTS, QUICKEST, SIZES, host, quick_on, samples, tied
from tests.keras.test_masking import KEPT, PADDED, WithMask, looped, mean, regions

WINDOWED = [case for case in CASES if hasattr(case.layer(), "mask_rule")]
EXACT = [
    dict(pool_size=2),
    dict(pool_size=3, strides=2),
    dict(pool_size=2, strides=3, ceil_mode=True),
    dict(pool_size=3, strides=2, padding=1, ceil_mode=True),
    dict(pool_size=2, strides=1, dilation_rate=2),
    dict(pool_size=4, strides=1, padding="same"),
]
CAUSAL = [
    dict(pool_size=4, strides=stride, padding="causal", ceil_mode=ceil_mode)
    for stride, ceil_mode in [(1, False), (1, True), (3, False), (2, True)]
]
MOVED = [dict(pool_size=size, strides=stride, padding="same") for size, stride in [(5, 2), (2, 3)]]
BLURS = [{}, dict(pool_size=4, strides=1), dict(pool_size=2, strides=1, pad_mode="replicate")]


WINDOWS = [*EXACT, *MOVED, *CAUSAL]


@quick_on("torch")
@pytest.mark.each_value(1)
@pytest.mark.parametrize("kind", ["Max", "Min", "Average", "Lp"])
@pytest.mark.parametrize(
    ("rank", "arguments"),
    [(rank, given) for rank in SIZES for given in WINDOWS if rank == 1 or given not in CAUSAL],
    ids=str,
)
def test_a_padded_row_gives_what_it_gives_alone(kind, rank, arguments):
    check_padded_rows(getattr(layers, f"{kind}Pooling{rank}D")(**arguments), arguments not in MOVED)


@pytest.mark.each_value(1)
@pytest.mark.parametrize("rank", SIZES)
@pytest.mark.parametrize("arguments", BLURS, ids=str)
def test_a_blurred_row_keeps_as_many_steps_as_it_has_alone(rank, arguments):
    check_padded_rows(getattr(layers, f"BlurPooling{rank}D")(**arguments), has_same_values=False)


def check_padded_rows(layer, has_same_values):
    sizes = (9, 7, 6)[: layer.rank]
    for lengths in (4, 5, 3), (7, 4, 6):
        inside = (slice(None), *map(slice, lengths[: layer.rank]))
        x, kept = np.full((2, *sizes, 2), np.nan, "float32"), np.zeros((2, *sizes), bool)
        x[inside], kept[inside] = tied(x[inside].shape) + 0.5, True
        alone = host(layer(x[inside]))
        steps = (slice(None), *map(slice, alone.shape[1:-1]))
        y, wanted = (
            host(layer(x, mask=kept)),
            np.zeros(layer.compute_output_shape(x.shape)[:-1], bool),
        )
        wanted[steps] = True
        np.testing.assert_array_equal(host(layer.compute_mask(x, kept)), wanted, strict=True)
        if has_same_values:
            np.testing.assert_allclose(y[steps], alone, atol=1e-5)
            dy = tied(y.shape, 1) * wanted[..., None]
            _, dx = QUICKEST.vjp(lambda x, kept: layer(x, mask=kept), dy, x, kept)
            _, dx_alone = QUICKEST.vjp(layer, dy[steps], x[inside])
            np.testing.assert_allclose(dx[inside], dx_alone, atol=1e-5)
            assert not dx[~kept].any()


@pytest.mark.parametrize("padding", ["same", "causal"])
def test_stride_one_leaves_any_mask_as_it_is(padding):
    pooled = layers.MaxPooling1D(4, 1, padding).compute_mask(PADDED, KEPT)
    np.testing.assert_array_equal(host(pooled), KEPT)


def test_a_causal_tagger_is_not_scored_on_its_padding():
    words = keras.layers.Embedding(5, 2, mask_zero=True, weights=[np.ones((5, 2))])
    model = keras.Sequential([words, layers.MaxPooling1D(4, 1, "causal")])
    model.compile("sgd", "mse", weighted_metrics=["mae"])
    targets = np.float32([1, 1, 1, 9, 9, 9, 9])[None, :, None].repeat(2, 2)
    assert model.evaluate(np.array([[3, 1, 4, 0, 0, 0, 0]]), targets, verbose=0) == [0, 0]


@quick_on("tensorflow", "torch")
@pytest.mark.each_value(1)
@pytest.mark.parametrize("case", WINDOWED, ids=lambda case: case.name)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_rank_reads_a_mask_unless_the_rule_is_none(case, layout):
    x = samples(layout)[case.rank - 1]
    kept = np.random.default_rng(0).random((3, *SIZES[case.rank])) < 0.6
    hidden = np.where(np.expand_dims(kept, -1 if layout == "channels_last" else 1), x, np.nan)

    def values(x, rule, **mask):
        return host(keras.tree.flatten(case.layer(layout, mask_rule=rule)(x, **mask))[0])

    y = values(hidden, "unpadded", mask=kept)
    assert np.isfinite(y).all()
    np.testing.assert_array_equal(y, values(x, "any", mask=kept))
    np.testing.assert_array_equal(values(x, None, mask=kept), values(x, None))
    with pytest.warns(UserWarning, match="does not support masking"):
        np.testing.assert_array_equal(values(keras.layers.Masking()(x), None), values(x, None))


def test_a_mask_in_2d_gives_the_result_of_the_op():
    x, kept = tied((2, 5, 6, 3)), tied((2, 5, 6), 1) > 0
    wanted = ops.adaptive_average_pool(x, 1, mask=kept)
    np.testing.assert_allclose(host(layers.AdaptiveAveragePooling2D(1)(x, mask=kept)), wanted, 1e-6)
    pyramid = layers.SpatialPyramidPooling2D((1,), "average")(x, mask=kept)
    np.testing.assert_allclose(host(pyramid), wanted.reshape(2, 3), 1e-6)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_mask_keeps_its_axes(layout):
    x, layer = tied((2, 6, 6, 6, 6)), layers.MaxPooling3D(2, data_format=layout)
    frames = np.arange(6) < np.array([[3], [6]])
    pooled = host(layer.compute_mask(x, frames))
    assert pooled.tolist() == [[True, False, False], [True, True, True]]
    assert layer.compute_mask(x, np.ones(x.shape, bool)).shape == layer(x).shape
    symbolic = keras.Input(x.shape[1:]), keras.Input((6,), dtype="bool")
    assert layer.compute_mask(*symbolic).shape == (None, 3)


def ones(width=1):
    return keras.layers.Conv1D(width, 1, kernel_initializer="ones")


def two_stages(pools, mask_first=False):
    h = x = keras.Input((None, 1))
    mask = kept = keras.Input((None,), dtype="bool")
    for pool in pools:
        h = ones()(h)
        if mask_first:
            mask, h = pool.compute_mask(h, mask), pool(h, mask=mask)
        else:
            h, mask = pool(h, mask=mask), pool.compute_mask(h, mask)
    h = ones()(h)
    heads = layers.GlobalAveragePooling1D(), keras.layers.GlobalAveragePooling1D()
    return keras.Model([x, kept], [*(head(h, mask=mask) for head in heads), mask])


SIGNAL = [np.float32([1] * 8 + [0] * 8).reshape(1, 16, 1), np.arange(16)[None] < 8]


def assert_ignores_padding(model, steps=4):
    *means, mask = model.predict_on_batch(SIGNAL)
    np.testing.assert_allclose(np.ravel(means), 1)
    assert mask.ravel().tolist() == [i < steps / 2 for i in range(steps)]


@pytest.mark.parametrize("mask_first", [False, True])
def test_a_mask_is_handed_through_two_stages(mask_first, tmp_path):
    model = two_stages([layers.MaxPooling1D(), layers.FractionalAveragePooling1D(2)], mask_first)
    model.save(tmp_path / "model.keras")
    for each in model, keras.saving.load_model(tmp_path / "model.keras"), from_keras(model):
        assert_ignores_padding(each)


def test_a_mask_follows_the_layer_that_a_converter_puts_in():
    model = two_stages([layers.MaxPooling1D()])

    def swapped(new):
        return replace_layers(model, lambda old: new if type(old) is layers.MaxPooling1D else None)

    assert_ignores_padding(swapped(layers.AveragePooling1D(8)), steps=2)
    with pytest.raises(ValueError, match="passes no mask on"):
        swapped(layers.MaxPooling1D(mask_rule=None))(SIGNAL)
    with pytest.raises(ValueError, match="it is given a mask"):
        to_keras(model)


def test_the_mask_that_a_symbolic_output_carries_can_be_handed_on():
    x = keras.Input((None, 1))
    y = layers.MaxPooling1D()(keras.layers.Masking()(x))
    mean = layers.GlobalAveragePooling1D()(ones()(y), mask=y._keras_mask)
    assert keras.Model(x, mean).predict_on_batch(SIGNAL[0]).item() == 1


def fractional():
    return layers.FractionalAveragePooling1D(output_size=7, seed=2)


def handing_on(pool, x, mask_first=False):
    kept = keras.ops.any(keras.ops.not_equal(x, 0), -1)
    if mask_first:
        pooled, y = pool.compute_mask(x, kept), pool(x, mask=kept)
    else:
        y, pooled = pool(x, mask=kept), pool.compute_mask(x, kept)
    return y * 1, pooled


class Subclassed(keras.Model):
    def __init__(self, mask_first=False):
        super().__init__()
        self.dense = keras.layers.Dense(2, kernel_initializer="identity")
        self.pool, self.reader, self.mask_first = fractional(), WithMask(), mask_first

    def call(self, x, training=None):
        y, pooled = handing_on(self.pool, self.dense(x), self.mask_first)
        return self.reader(y, mask=pooled)


def functional(mask_first=False):
    x = keras.Input(PADDED.shape[1:])
    return keras.Model(x, Subclassed(mask_first).call(x))


@pytest.mark.parametrize("make", [functional, lambda: functional(mask_first=True), Subclassed])
def test_in_training_a_handed_mask_is_that_of_the_draw(make):
    model = make()
    model(PADDED)
    model.compile(keras.optimizers.SGD(0.0), "mse")
    wanted = np.concatenate([np.dstack(looped(regions(2, draw), mean)) for draw in range(4)])
    history = model.fit(np.concatenate([PADDED] * 4), wanted, 3, shuffle=False, verbose=0)
    assert history.history["loss"][0] < 1e-10


def test_after_an_eager_draw_the_mask_is_that_of_the_draw():
    pool = fractional()
    for draw in range(3):
        pool(PADDED, mask=KEPT, training=True)
        _, wanted = looped(regions(2, draw), mean)
        np.testing.assert_array_equal(host(pool.compute_mask(PADDED, KEPT)), wanted)


def test_a_mask_of_other_regions_is_refused():
    with pytest.raises(ValueError, match="that very call"):
        Subclassed(mask_first=True)(PADDED, training=True)
    x, kept = keras.Input((11, 2)), keras.Input((11,), dtype="bool")
    (pool := fractional())(x)
    with pytest.raises(ValueError, match="that very call"):
        pool.compute_mask(x, kept)


@pytest.mark.parametrize("case", WINDOWED, ids=lambda case: case.name)
def test_a_config_keeps_its_rule_and_an_older_one_gets_the_older_rule(case):
    config = json.loads(json.dumps(case.layer().get_config()))
    kind = getattr(layers, case.name)
    assert config["mask_rule"] == "unpadded"
    assert kind.from_config({**config, "mask_rule": None}).mask_rule is None
    del config["mask_rule"]
    assert kind.from_config(config).mask_rule == ("any" if case.rank == 1 else None)


def test_each_rule_survives_an_h5_file(tmp_path):
    rules = ["any", "unpadded", None]
    pools = [layers.MaxPooling1D(mask_rule=rule) for rule in rules]
    keras.Sequential([keras.Input((8, 1)), *pools]).save(tmp_path / "model.h5")
    assert [x.mask_rule for x in keras.saving.load_model(tmp_path / "model.h5").layers] == rules


def test_a_subclass_is_passed_no_keyword_that_it_lacks():
    class Older(layers.FractionalMaxPooling1D):
        def __init__(self, pooling_ratio, name=None):
            super().__init__(pooling_ratio, name=name)

        def get_config(self):
            older = layers.FractionalMaxPooling1D(2).get_config().keys() - {
                "pool_size",
                "mask_rule",
            }
            left_out = older - {"pooling_ratio", "name"}
            return {k: v for k, v in super().get_config().items() if k not in left_out}

    layer = Older(1.5)
    layer.mask_rule, layer.pool_size = "any", (2,)
    copy = Older.from_config(json.loads(json.dumps(layer.get_config())))
    assert (copy.mask_rule, copy.pool_size) == ("any", (2,))


def test_from_keras_keeps_the_predictions_behind_a_mask():
    stack = [keras.layers.Masking(), keras.layers.AveragePooling1D(2), keras.layers.LSTM(2)]
    model = keras.Sequential([keras.Input(PADDED.shape[1:]), *stack])
    ours = from_keras(model)
    assert type(ours.layers[1]) is layers.AveragePooling1D
    for each in ours, to_keras(ours):
        np.testing.assert_allclose(host(each(PADDED)), host(model(PADDED)), atol=1e-6)


def test_a_bad_rule_is_refused():
    with pytest.raises(ValueError, match="Received: mask_rule='all'"):
        layers.MaxPooling2D(mask_rule="all")
