"""A masked step counts for nothing. `test_pooled_masks.py` has the rules for the mask passed on."""

import contextlib
import functools
import itertools

import keras
import numpy as np
import pytest

from keras_pooling import layers, ops
from tests.keras.catalogue import LAYOUTS, QUICKEST, host, tied

STEPS = 11
KEPT = np.array([[int(c) for c in row] for row in ("11111000000", "00010011101", "0" * 11)], bool)
VALUES = tied((3, STEPS, 2)) + 0.5  # never 0, which `Masking` would drop
PADDED = VALUES * KEPT[..., None]


def windows(size, stride, first=0, count=None, dilation=1):
    """Each window's steps, with those in the padding."""
    starts = range(first, first + stride * count, stride)
    return [range(start, start + size * dilation, dilation) for start in starts]


def regions(seed, draw=0, overlap=0, count=7):
    (edges,) = ops.fractional_boundaries((STEPS,), (count,), seed=(seed, draw))
    return [range(a, min(b + overlap, STEPS)) for a, b in itertools.pairwise(edges)]


def cells(count):
    return [range(i * STEPS // count, -(-(i + 1) * STEPS // count)) for i in range(count)]


def maximum(values, padding):
    return values.max(0)


def mean(values, padding):
    return values.mean(0)


# The layer, its arguments, its windows, and its result from the kept values and the padding's size.
WINDOW_LAYERS = [
    ("MaxPooling1D", dict(pool_size=3, strides=2), windows(3, 2, 0, 5), maximum),
    (
        "MaxPooling1D",
        dict(pool_size=2, padding="causal", dilation_rate=2, propagate_nans=False),
        windows(2, 2, -2, 6, 2),
        maximum,
    ),
    ("AveragePooling1D", dict(pool_size=3, ceil_mode=True), windows(3, 3, 0, 4), mean),
    (
        "AveragePooling1D",
        dict(pool_size=3, strides=2, padding=1, count_include_pad=True),
        windows(3, 2, -1, 6),
        lambda values, padding: values.sum(0) / (len(values) + padding),
    ),
    (
        "AveragePooling1D",
        dict(pool_size=3, strides=2, divisor_override=2),
        windows(3, 2, 0, 5),
        lambda values, _: values.sum(0) / 2,
    ),
    (
        "LpPooling1D",
        dict(pool_size=3, strides=2),
        windows(3, 2, 0, 5),
        lambda values, _: np.linalg.norm(values, axis=0),
    ),
    (
        "FractionalMaxPooling1D",
        dict(output_size=7, overlapping=True, seed=1, inference="drawn"),
        regions(1, overlap=1),
        maximum,
    ),
    (
        "FractionalAveragePooling1D",
        dict(output_size=7, seed=2, inference="drawn"),
        regions(2),
        mean,
    ),
    ("AdaptiveMaxPooling1D", dict(output_size=4), cells(4), maximum),
    ("AdaptiveAveragePooling1D", dict(output_size=4), cells(4), mean),
    ("BlurPooling1D", {}, [[abs(i - 1), i, i, 10 - abs(9 - i)] for i in range(0, 11, 2)], mean),
]


def looped(steps_of_windows, reduce):
    """The result and the mask."""
    y = np.zeros((len(KEPT), len(steps_of_windows), 2))
    mask = np.zeros(y.shape[:2], bool)
    for sample, i in np.ndindex(mask.shape):
        inside = [step for step in steps_of_windows[i] if 0 <= step < STEPS]
        if kept := [step for step in inside if KEPT[sample, step]]:
            y[sample, i] = reduce(VALUES[sample, kept], len(steps_of_windows[i]) - len(inside))
            mask[sample, i] = True
    return y, mask


@keras.saving.register_keras_serializable("tests")
class WithMask(keras.Layer):
    """Appends the mask that it was given as one more channel."""

    def compute_output_shape(self, shape):
        return (*shape[:2], shape[2] + 1)

    def compute_mask(self, x, mask=None):
        return None

    def call(self, x, mask=None):
        return keras.ops.concatenate([x, keras.ops.cast(mask, x.dtype)[..., None]], -1)


def assert_pooled(actual, steps_of_windows, reduce):
    expected = np.dstack(looped(steps_of_windows, reduce))
    np.testing.assert_allclose(host(actual), expected, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize(
    ("signal", "layer", "result"),
    [([0, 0, 2, 4], layers.AveragePooling1D(4), 3), ([-3, -2, 0], layers.MaxPooling1D(3), -2)],
)
def test_masked_zeros_in_a_sequential_model(signal, layer, result):
    x = np.array(signal, "float32").reshape(1, -1, 1)
    unbuilt = keras.Sequential([keras.layers.Masking(), layer])
    assert host(unbuilt(x)).item() == result
    built = keras.Sequential([keras.Input((None, 1)), keras.layers.Masking(), layer])
    assert built.predict(x, verbose=0).item() == result


@pytest.mark.each_value(1)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("name", "arguments", "steps", "reduce"), WINDOW_LAYERS)
def test_given_mask_hides_even_nan(name, arguments, steps, reduce, layout):
    order = (0, 1, 2) if layout == "channels_last" else (0, 2, 1)
    x = np.where(KEPT[..., None], VALUES, np.nan).transpose(order).copy()
    layer = getattr(layers, name)(**arguments, data_format=layout, mask_rule="any")
    y, mask = looped(steps, reduce)
    np.testing.assert_allclose(host(layer(x, mask=KEPT)), y.transpose(order), atol=1e-6)
    np.testing.assert_array_equal(host(layer.compute_mask(x, KEPT)), mask, strict=True)


def test_functional_model_passes_masks_on_after_save_and_load(tmp_path):
    inputs = keras.Input((None, 2))
    x = keras.layers.Masking()(inputs)
    pools = [getattr(layers, name)(**given, mask_rule="any") for name, given, *_ in WINDOW_LAYERS]
    outputs = [WithMask()(pool(x)) for pool in pools]
    keras.Model(inputs, outputs).save(tmp_path / "model.keras")
    predictions = keras.saving.load_model(tmp_path / "model.keras").predict_on_batch(PADDED)
    for y, (*_, steps, reduce) in zip(predictions, WINDOW_LAYERS, strict=True):
        assert_pooled(y, steps, reduce)


@pytest.mark.parametrize(("mode", "reduce"), [("max", maximum), ("average", mean)])
def test_pyramid_uses_the_mask_up(mode, reduce):
    y = layers.SpatialPyramidPooling1D((1, 4), mode)(keras.layers.Masking()(PADDED))
    expected, _ = looped(cells(1) + cells(4), reduce)
    np.testing.assert_allclose(host(y), expected.reshape(3, -1), atol=1e-6)
    assert getattr(y, "_keras_mask", None) is None


def test_channel_pooling_keeps_the_mask():
    y = WithMask()(layers.ChannelMaxPooling(2)(keras.layers.Masking()(PADDED)))
    np.testing.assert_array_equal(host(y), np.dstack([PADDED.max(-1), KEPT]))


def test_unpooling_restores_kept_maxima_and_the_mask():
    inputs = keras.Input((6, 1))
    x = keras.layers.Masking(9.0)(inputs)
    values, indices = layers.MaxPooling1D(return_indices=True)(x)
    shifted = keras.layers.Activation(lambda y: y + 1)(values)
    model = keras.Model(inputs, WithMask()(layers.MaxUnpooling1D()([shifted, indices, x])))
    y = model.predict_on_batch(np.array([9, -3, 9, 9, 9, -np.inf], "float32").reshape(1, 6, 1))
    assert y[0].T.tolist() == [[0, -2, 0, 0, 0, -np.inf], [0, 1, 0, 0, 0, 1]]


@pytest.mark.parametrize(
    ("dtype", "signal", "largest", "average"),
    [
        ("int8", [-128, 5, -128], -128, -128),
        ("uint8", [250, 255, 252], 252, 251),
        ("bool", [False, True, False], False, 0),
        ("float16", [60000, 0, 60000], 60000, 60000),
    ],
)
def test_masks_keep_types(dtype, signal, largest, average):
    x, mask = np.array(signal, dtype).reshape(1, 3, 1), np.array([[True, False, True]])
    y = host(layers.MaxPooling1D(3, autocast=False)(x, mask=mask))
    assert (y.dtype, y.item()) == (dtype, largest)
    y = host(layers.AveragePooling1D(3, autocast=False)(x, mask=mask))
    assert y.dtype == ("float16" if dtype == "float16" else "float32")
    assert y.item() == pytest.approx(average, rel=1e-6)


def test_fractional_mask_belongs_to_the_draw_of_its_training_step():
    model = keras.Sequential(
        [
            keras.Input((STEPS, 2)),
            keras.layers.Masking(),
            keras.layers.Dense(2, kernel_initializer="identity"),
            layers.FractionalAveragePooling1D(output_size=7, seed=2, inference="drawn"),
            WithMask(),
        ]
    )
    model.compile(keras.optimizers.SGD(0.0), "mse")
    wanted = [np.dstack(looped(regions(2, draw), mean)) for draw in range(4)]
    assert len({y[..., -1].tobytes() for y in wanted}) > 2
    history = model.fit(
        np.concatenate([PADDED] * 4), np.concatenate(wanted), 3, shuffle=False, verbose=0
    )
    assert history.history["loss"][0] < 1e-10
    assert_pooled(model(PADDED, training=True), regions(2, 4), mean)
    assert_pooled(model(PADDED), regions(2), mean)


def test_lstm_after_pooling_ignores_padding_and_what_it_holds():
    keras.utils.set_random_seed(0)
    embedding = keras.layers.Embedding(5, 4, mask_zero=True)
    model = keras.Sequential(
        [
            keras.Input((None,), dtype="int32"),
            embedding,
            layers.AveragePooling1D(2),
            layers.LpPooling1D(2, 1, "causal"),
            layers.MaxPooling1D(2),
            keras.layers.LSTM(2),
        ]
    )
    short = np.array([[3, 1, 4, 2, 2, 0, 0, 0], [2, 4, 1, 1, 0, 0, 0, 0]])
    padded = np.pad(short, [(0, 0), (0, 8)])
    np.testing.assert_allclose(host(model(padded))[0], host(model(short))[0], atol=1e-6)
    before = host(embedding.embeddings).copy()
    model.compile(keras.optimizers.SGD(1.0), "mse")
    model.fit(padded, np.ones((2, 2)), verbose=0)
    changed = np.abs(host(embedding.embeddings) - before).max(1)
    assert changed[0] == 0 and np.all(changed[1:] > 0)


def test_mask_from_an_earlier_call_is_not_passed_on():
    layer = layers.MaxPooling1D(3, 2, mask_rule="any")
    layer.call(keras.ops.convert_to_tensor(VALUES), mask=keras.ops.convert_to_tensor(~KEPT))
    _, mask = looped(windows(3, 2, 0, 5), maximum)
    np.testing.assert_array_equal(host(layer.compute_mask(VALUES, KEPT)), mask)


def test_rematerialised_layer_passes_its_mask_on():
    with keras.RematScope("full"):
        layer = layers.MaxPooling1D(3, 2, mask_rule="any")
    y = WithMask()(layer(keras.layers.Masking()(PADDED)))
    assert_pooled(y, windows(3, 2, 0, 5), maximum)


def test_mask_of_a_wrong_shape_is_refused():
    with pytest.raises(ValueError, match=r"Received: mask\.shape=\(3, 10\)"):
        layers.MaxPooling1D()(VALUES, mask=KEPT[:, 1:])


def test_rematerialised_fractional_layer_draws_once_a_step():
    def trained(scope):
        with scope:
            pool = layers.FractionalAveragePooling1D(output_size=7, seed=2)
        dense = keras.layers.Dense(2, kernel_initializer="identity")
        stack = [keras.Input((STEPS, 2)), keras.layers.Masking(), dense, pool, WithMask()]
        model = keras.Sequential(stack)
        model.compile(keras.optimizers.SGD(0.01), "mse")
        losses = [model.train_on_batch(PADDED, np.zeros((3, 7, 3))) for _ in range(3)]
        return [*losses, *host(dense.kernel).ravel(), host(pool.seed_generator.state)[1]]

    plain = trained(contextlib.nullcontext())
    np.testing.assert_allclose(trained(keras.RematScope("full")), plain, rtol=1e-6)
    assert plain[-1] == 3


@pytest.mark.each_value(1)
@pytest.mark.parametrize(
    ("make", "wanted"),
    [
        (layers.GlobalMaxPooling1D, [0, 1, 0, 0]),
        (layers.GlobalMaxPooling2D, [0, 1, 0, 0]),
        (functools.partial(layers.MaxPooling1D, 2), [0, 1, 0, 1]),
        (functools.partial(layers.MaxPooling1D, 3, 1, return_indices=True), [0, 2, 0, 0]),
        (functools.partial(layers.FractionalMaxPooling1D, output_size=1), [0, 1, 0, 0]),
        (functools.partial(layers.AdaptiveMaxPooling1D, 2, follow_mask=True), [0, 1, 0, 1]),
        (functools.partial(layers.SpatialPyramidPooling1D, (1, 2)), [0, 2, 0, 1]),
    ],
)
@pytest.mark.parametrize("layout", ["channels_last", "channels_first"])
def test_the_first_kept_minus_infinity_gets_the_gradient(make, wanted, layout):
    layer = make(data_format=layout)
    mask = np.array([False, True, False, True]).reshape(1, *[4 // layer.rank] * layer.rank)
    x = np.float32([7, -np.inf, 5, -np.inf]).reshape(mask.shape)
    x = np.expand_dims(x, -1 if layout == "channels_last" else 1)
    y, *_ = keras.tree.flatten(host(layer(x, mask=mask)))
    _, dx = QUICKEST.vjp(lambda x: layer(x, mask=mask), np.ones_like(y), x)
    assert (y == -np.inf).all() and dx.ravel().tolist() == wanted
