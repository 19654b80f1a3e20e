"""Global max, average and generalised-mean pooling."""

import functools
import inspect

import keras
import numpy as np
import pytest

from keras_pooling import layers, to_keras
from tests import reference
from tests.keras.catalogue import FRAMEWORK, LAYOUTS, QUICKEST, SIZES, host, samples, tied

REDUCERS = {
    "GlobalMaxPooling": functools.partial(np.max, axis=0),
    "GlobalAveragePooling": functools.partial(np.mean, axis=0),
    "GeneralizedMeanPooling": reference.generalized_mean,
}
each_kind = pytest.mark.parametrize("kind", REDUCERS)


def made(kind, rank, **options):
    return getattr(layers, f"{kind}{rank}D")(**options)


def mask_for(sizes):
    """The first sample is kept whole, the second in part and the third not at all."""
    lots = np.random.default_rng(0).random((3, *sizes))
    return lots < np.reshape([1, 0.5, 0], (3, *[1] * len(sizes)))


@each_kind
@pytest.mark.parametrize("rank", SIZES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_mask_hides_even_nan_and_an_empty_sample_gives_zero(kind, rank, layout):
    mask = mask_for(SIZES[rank])
    kept = mask[..., None] if layout == "channels_last" else mask[:, None]
    x = np.where(kept, samples(layout)[rank - 1] - 5, np.nan).astype("float32")
    layer = made(kind, rank, data_format=layout)
    (y,), dx = QUICKEST.vjp(lambda x: layer(x, mask=mask), np.ones((3, 4), "float32"), x)
    np.testing.assert_allclose(y, reference.global_pool(x, REDUCERS[kind], mask, layout), 1e-5)
    assert np.isfinite(dx).all() and dx.any() and not (dx * ~kept).any()


@each_kind
def test_one_saved_model_takes_any_amount_of_padding(kind, tmp_path):
    keras.utils.set_random_seed(0)
    stack = [keras.layers.Embedding(9, 4, mask_zero=True), made(kind, 1), keras.layers.Dense(1)]
    keras.Sequential([keras.Input((None,), dtype="int32"), *stack]).save(tmp_path / "text.keras")
    model, words = keras.saving.load_model(tmp_path / "text.keras"), np.array([[3, 1, 4, 1]])
    alone = model.predict_on_batch(words)
    for pads in (0, 5), (7, 0):
        np.testing.assert_allclose(
            model.predict_on_batch(np.pad(words, [(0, 0), pads])), alone, 1e-5
        )


@each_kind
def test_a_mask_of_frames_covers_each_frame(kind):
    x, frames = samples("channels_last")[2], mask_for(SIZES[3][:1])
    cells = np.broadcast_to(frames[..., None, None], x.shape[:-1])
    expected = reference.global_pool(x, REDUCERS[kind], cells)
    np.testing.assert_allclose(host(made(kind, 3)(x, mask=frames)), expected, 1e-5, 1e-6)


@pytest.mark.parametrize("shape", [(3, 9, 7), (3, 7, 9, 3), (2, 7, 9)])
def test_a_mask_of_another_shape_is_refused(shape):
    with pytest.raises(ValueError, match=r"Received: mask\.shape="):
        layers.GlobalMaxPooling2D()(tied((3, 7, 9, 4)), mask=np.ones(shape, bool))


@pytest.mark.parametrize("name", [f"Global{k}Pool{r}D" for k in ("Max", "Avg") for r in SIZES])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_it_stands_in_for_the_layer_of_keras(name, layout):
    theirs, ours = getattr(keras.layers, name), getattr(layers, name)
    wanted, own = (
        [(p.name, p.default) for p in inspect.signature(kind.__init__).parameters.values()]
        for kind in (theirs, ours)
    )
    assert own[:3] == wanted[:3]
    of_keras, x = theirs(layout, True), samples(layout)[int(name[-2]) - 1]
    np.testing.assert_allclose(
        host(ours.from_config(of_keras.get_config())(x)), host(of_keras(x)), 1e-6
    )


def test_the_first_kept_maximum_alone_gets_the_gradient():
    x, mask = np.array([9, 2, 1, 2], "float32").reshape(1, 4, 1), np.array([[0, 1, 1, 1]])
    layer = layers.GlobalMaxPooling1D()
    _, dx = FRAMEWORK.vjp(lambda x: layer(x, mask=mask), np.ones((1, 1), "float32"), x)
    assert dx.ravel().tolist() == [0, 1, 0, 0]


@pytest.mark.parametrize("shape", [(1, 600, 600, 2), (1, 360_000, 2)])
def test_a_long_mean_does_not_drift(shape):
    y = made("GlobalAveragePooling", len(shape) - 2)(np.full(shape, 0.1, "float32"))
    np.testing.assert_allclose(host(y), 0.1, rtol=1e-5)


@each_kind
def test_second_derivatives_match_finite_differences(kind):
    rng, mask = np.random.default_rng(0), mask_for((5,))
    x, v = rng.permutation(30).reshape(3, 5, 2) / 16 - 0.28, rng.normal(size=(3, 5, 2))
    layer, step = made(kind, 1), 1e-4

    def loss(x):
        return (reference.global_pool(x, REDUCERS[kind], mask) ** 3).sum()

    def slope(x):
        return FRAMEWORK.pull(lambda x: [keras.ops.sum(layer(x, mask=mask) ** 3)], x, one)[1]

    one = keras.ops.ones(())
    (first,), second = QUICKEST.vjp(slope, v.astype("float32"), x.astype("float32"))
    for at in np.ndindex(x.shape):
        e = np.zeros(x.shape)
        e[at] = step
        rises = [(loss(x + d + e) - loss(x + d - e)) / (2 * step) for d in (step * v, -step * v)]
        assert first[at] == pytest.approx(np.mean(rises), abs=1e-4)
        assert second[at] == pytest.approx((rises[0] - rises[1]) / (2 * step), abs=1e-3)


def test_the_exponent_is_learned_saved_and_in_the_twin(tmp_path):
    x, layer = abs(tied((3, 13, 4))), layers.GeneralizedMeanPooling1D(p=2)
    model = keras.Sequential([keras.Input((None, 4)), layer])
    assert [weight.shape for weight in model.trainable_weights] == [()]
    model.compile(keras.optimizers.SGD(1.0), "mae")
    model.train_on_batch(x, np.full((3, 4), 99.0))

    def at(p):
        return reference.global_pool(x, functools.partial(reference.generalized_mean, p=p))

    p = 2 + (at(2.001) - at(1.999)).mean() / 0.002
    assert host(layer.p) == pytest.approx(p, rel=1e-4)
    model.save(tmp_path / "model.keras")
    for copy in keras.saving.load_model(tmp_path / "model.keras"), to_keras(model):
        np.testing.assert_allclose(host(copy(x)), at(p), rtol=1e-4)


@pytest.mark.parametrize(
    ("policy", "scale"), [("mixed_float16", 1e4), ("float16", 1e4), ("mixed_bfloat16", 1e30)]
)
@pytest.mark.parametrize("p", [3, 9])
def test_the_generalised_mean_is_safe_in_16_bits(policy, scale, p):
    dtype, layer = policy.removeprefix("mixed_"), layers.GeneralizedMeanPooling1D(p, dtype=policy)
    x = (tied((2, 13, 4)) * [[[scale]], [[0]]]).astype(dtype)  # powers would overflow, and vanish
    (y,), dx = FRAMEWORK.vjp(layer, np.ones((2, 4), dtype), x)
    expected = reference.global_pool(x, functools.partial(reference.generalized_mean, p=p))
    assert (y.dtype.name, layer.p.dtype) == (dtype, "float32")
    np.testing.assert_allclose(y.astype(float), expected, rtol=0.02)
    assert np.isfinite(dx.astype(float)).all() and dx.any()


def test_nan_and_infinity_reach_only_their_own_generalised_means():
    x = np.array([[[np.nan, np.inf, -np.inf, 2], [1, 1, -1, 2]]], "float32")
    y = host(layers.GeneralizedMeanPooling1D()(x))
    np.testing.assert_allclose(y, [[np.nan, np.inf, 1e-6, 2]], rtol=1e-5)


@each_kind
def test_the_mask_may_be_the_second_argument_as_in_keras(kind):
    x, mask, layer = samples("channels_last")[0], mask_for(SIZES[1]), made(kind, 1)
    tensor, flags = map(keras.ops.convert_to_tensor, (x, mask.astype("int32")))
    inputs = [keras.Input(x.shape[1:]), keras.Input(mask.shape[1:], dtype="bool")]
    model = keras.Model(inputs, layer(*inputs))
    for y in (
        layer(x, mask),
        layer(x, flags, training=True),
        layer.call(tensor, flags),
        layer.call(tensor, flags, True),
        model([x, mask], training=True),
    ):
        np.testing.assert_allclose(
            host(y), reference.global_pool(x, REDUCERS[kind], mask), 1e-5, 1e-6
        )
    unmasked = reference.global_pool(x, REDUCERS[kind])
    np.testing.assert_allclose(host(layer.call(tensor, True)), unmasked, 1e-5, 1e-6)


@pytest.mark.parametrize("kind", ["GlobalMaxPooling", "GeneralizedMeanPooling", "MaxPooling"])
def test_a_mask_that_is_passed_by_hand_rules_a_twin_out(kind):
    x, mask = keras.Input((4, 2)), keras.Input((4,), dtype="bool")
    with pytest.raises(ValueError, match=r"Layer 'it' .* a mask"):
        to_keras(keras.Model([x, mask], made(kind, 1, name="it")(x, mask=mask)))
