"""With `follow_mask`, each sample's result is that of the sample alone."""

import keras
import numpy as np
import pytest

from keras_pooling import layers, use_engine
from tests import reference
from tests.keras.catalogue import FRAMEWORK, LAYOUTS, QUICKEST, host, quick_on, tied

STEPS = 40
STRETCHES = [slice(*ends) for ends in [(0, 40), (0, 17), (29, 40), (8, 11), (39, 40), (0, 1)]]
MASK = np.array([np.isin(np.arange(STEPS), np.r_[stretch]) for stretch in [*STRETCHES, slice(0)]])
KINDS = {
    "max": (layers.AdaptiveMaxPooling1D, reference.adaptive_max_pool),
    "average": (layers.AdaptiveAveragePooling1D, reference.adaptive_average_pool),
}


def padded(channels):
    return np.where(MASK[..., None], tied((len(MASK), STEPS, channels)), np.nan).astype("float32")


def check(layer, mode, windows, x, adapter=FRAMEWORK):
    order = (0, 1, 2) if layer.data_format == "channels_last" else (0, 2, 1)
    dy = tied((len(x), windows, x.shape[-1]), 1)
    arrays = (a.transpose(order).copy() for a in (dy, x))
    (y,), dx = adapter.vjp(lambda cells: layer(cells, mask=MASK[: len(x)]), *arrays)
    values, gradient = np.zeros(dy.shape), np.zeros(x.shape)
    for i, stretch in enumerate(STRETCHES):
        result = KINDS[mode][1](x[i : i + 1, stretch], windows)
        values[i], gradient[i, stretch] = result.values, result.gradient(dy[i : i + 1])
    np.testing.assert_allclose(y.transpose(order), values, atol=1e-5)
    np.testing.assert_allclose(dx.transpose(order), gradient, atol=1e-4)


@pytest.mark.each_value(2)
@pytest.mark.parametrize("engine", ["numba", "numpy", "portable"])
@pytest.mark.parametrize("mode", KINDS)
@pytest.mark.parametrize(
    ("windows", "channels", "layout"),
    [(1, 130, LAYOUTS[0]), (7, 33, LAYOUTS[0]), (4, 40, LAYOUTS[1]), (50, 2, LAYOUTS[0])],
)
def test_values_and_gradients(windows, channels, layout, mode, engine):
    layer = KINDS[mode][0](windows, layout, follow_mask=True)
    with use_engine(engine):
        check(layer, mode, windows, padded(channels), QUICKEST)


@quick_on("tensorflow", "torch")
@pytest.mark.each_value(2)
@pytest.mark.parametrize("engine", ["numba", "numpy", "portable"])
@pytest.mark.parametrize("mode", KINDS)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("windows", [4, None], ids=["adaptive", "global"])
def test_no_sample_is_empty_so_no_step_needs_filling(windows, layout, mode, engine):
    whole = getattr(layers, f"Global{mode.title()}Pooling1D")(layout, keepdims=True)
    layer = KINDS[mode][0](windows, layout, follow_mask=True) if windows else whole
    with use_engine(engine):
        check(layer, mode, windows or 1, padded(33)[:-1])


@pytest.mark.parametrize("mode", KINDS)
def test_second_derivatives(mode):
    (kind, alone), x, v = KINDS[mode], padded(2), tied((len(MASK), STEPS, 2), 1)
    layer, one = kind(4, follow_mask=True), keras.ops.ones(())

    def slope(x):
        return FRAMEWORK.pull(lambda x: [keras.ops.sum(layer(x, mask=MASK) ** 2) / 2], x, one)[1]

    _, second = QUICKEST.vjp(slope, v, x)
    for i, stretch in enumerate(STRETCHES):
        own, direction = alone(x[i : i + 1, stretch], 4), v[i : i + 1, stretch]
        moved = alone(x[i : i + 1, stretch].astype(float) + direction / 64, 4).values
        if mode == "max":  # ties stay with their first cell
            moved = own.values + np.take_along_axis(direction, own.indices, 1) / 64
        expected = own.gradient((moved - own.values) * 64)[0]
        np.testing.assert_allclose(second[i, stretch], expected, atol=1e-4)


def test_a_compiled_model_takes_any_amount_of_padding_at_either_end():
    x = keras.Input((None, 1))
    masked = keras.layers.Masking()(x)
    pools = [
        layers.AdaptiveAveragePooling1D(3, follow_mask=True),
        layers.SpatialPyramidPooling1D((1, 2), follow_mask=True),
        layers.SpatialPyramidPooling1D((1, 4), "average", follow_mask=True),
    ]
    model = keras.Model(x, [pool(masked) for pool in pools])
    for pads in (0, 0), (0, 12), (5, 2):
        signal = np.pad(np.arange(1.0, 7), pads).reshape(1, -1, 1)
        found = np.concatenate([y.ravel() for y in model.predict_on_batch(signal)])
        np.testing.assert_allclose(found, [1.5, 3.5, 5.5, 6, 3, 6, 3.5, 1.5, 2.5, 4.5, 5.5], 1e-6)


@pytest.mark.parametrize("training", [False, True])
def test_holes_count_for_nothing_and_indices_are_those_of_the_padded_input(training):
    x = keras.layers.Masking()(np.array([0, -1, -2, 0, 0, -4, -3, 0], "float32").reshape(1, 8, 1))
    layer = layers.AdaptiveMaxPooling1D(3, follow_mask=True, return_indices=True)
    y, indices = layer(x, training=training)
    assert host(y).ravel().tolist() == [-1, 0, -3]
    assert host(indices).ravel().tolist() == [1, 3, 6]
    assert host(layers.GlobalMaxPooling1D()(y)).item() == -1  # the empty window is masked


@pytest.mark.parametrize("kept", [[1, 0, 1, 0], [0, 1, 0, 1], [1, 0, 0, 1]])
@pytest.mark.parametrize(("mode", "expected"), [("Max", 3), ("Average", 2)])
def test_a_hole_in_one_sample_is_noticed(kept, mode, expected):
    mask, x = np.array([[1, 1, 0, 0], kept], bool), np.full((2, 4, 1), np.nan, "float32")
    x[mask, 0] = 1, 3, 3, 1
    following = getattr(layers, f"Adaptive{mode}Pooling1D")(1, follow_mask=True)
    for layer in following, getattr(layers, f"Global{mode}Pooling1D")():
        assert host(layer(x, mask=mask)).ravel().tolist() == [expected] * 2
