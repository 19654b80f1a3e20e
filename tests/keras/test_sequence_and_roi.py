"""What the checklist leaves out of the sequence, attention, minimum and ROI layers."""

import keras
import numpy as np
import pytest

from keras_pooling import layers, ops, to_keras
from tests import reference, roi_reference
from tests.keras.catalogue import ATTENTION, host, tied

KEPT = np.array([[1, 1, 1, 0, 0, 0], [0, 0, 1, 0, 1, 1], [0] * 6], bool)
X = tied((3, 6, 4)) + 0.5
PADDED = np.where(KEPT[..., None], X, np.float32("nan"))


def masked(layer):
    x, mask = keras.Input((None, 4)), keras.Input((None,), dtype="bool")
    return keras.Model([x, mask], layer(x, mask=mask))


def test_sequence_modes_and_minima_skip_masked_steps():
    modes = tuple(reference.SEQUENCE_MODES)
    for layer, mode in (
        (layers.SequencePooling1D(modes), modes),
        (layers.GlobalMinPooling1D(), "min"),
    ):
        y = masked(layer).predict_on_batch([PADDED, KEPT])
        np.testing.assert_allclose(y, reference.sequence_pool(X, mode, mask=KEPT), 1e-5, 1e-6)


def test_min_pooling_skips_masked_steps_and_passes_its_mask_on():
    x = np.array([[[3.0], [0], [0], [0], [5], [4]]], "float32")
    pooled = layers.MinPooling1D(2)(keras.layers.Masking()(x))
    assert host(pooled).ravel().tolist() == [3, 0, 4]
    assert host(layers.GlobalMinPooling1D()(pooled)).item() == 3


def test_attention_skips_masked_steps_and_trains_past_their_nans():
    layer = layers.AttentionPooling1D(3, ("mean", "std"), return_scores=True)
    model = masked(layer)
    assert [weight.name for weight in layer.weights] == ["kernel", "bias", "query"]
    layer.set_weights(ATTENTION)
    wanted = reference.attention_pool(X, *ATTENTION, ("mean", "std"), KEPT)
    for y, expected in zip(model.predict_on_batch([PADDED, KEPT]), wanted, strict=True):
        np.testing.assert_allclose(y, expected, 1e-5, 1e-6)
    model.compile("sgd", ["mse", "mse"])
    model.train_on_batch([PADDED, KEPT], (np.zeros((3, 8)), np.zeros((3, 6))))
    for after, before in zip(layer.get_weights(), ATTENTION):
        assert np.isfinite(after).all() and abs(after - before).max() > 1e-5


def test_generalized_mean_learns_an_exponent_for_each_channel():
    layer = layers.GeneralizedMeanPooling1D(per_channel=True)
    model = keras.Sequential([keras.Input((6, 4)), layer])
    model.compile("sgd", "mse")
    model.train_on_batch(X, np.zeros((3, 4)))
    p = layer.p.numpy()
    assert len(set(p)) == 4
    for network in (model, to_keras(model)):
        np.testing.assert_allclose(
            network.predict_on_batch(X), ops.generalized_mean_pool(X, p), 1e-5
        )


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_mixed_precision_leaves_the_boxes_alone(policy):
    inputs = [keras.Input((3000, 1)), keras.Input((None, 2))]
    model = keras.Model(inputs, layers.ROIAlign1D(1, sampling_ratio=1, dtype=policy)(inputs))
    x, boxes = np.arange(3000).reshape(1, -1, 1) % 2 * 200.0, np.array([[[2501.25, 2502.25]]])
    for network in (model, to_keras(model)):
        y = network.predict_on_batch([x, boxes])
        assert (y.item(), y.dtype.name) == (150, policy.removeprefix("mixed_"))


def test_masked_boxes_give_zeros_and_their_mask_travels_on():
    boxes = np.array([[[1, 4], [-1, -1]]] * 3, "float32")
    pooled = layers.ROIAlign1D(2, aligned=False)([X, keras.layers.Masking(-1)(boxes)])
    wanted = roi_reference.roi_align(X, boxes[:, :1], 2, aligned=False).values
    np.testing.assert_allclose(host(pooled), np.concatenate([wanted, 0 * wanted], 1), atol=1e-5)
    mean = layers.GlobalAveragePooling2D()(pooled)
    np.testing.assert_allclose(host(mean), wanted.mean((1, 2)), atol=1e-5)


@pytest.mark.parametrize("shapes", [[(8, 8, 3)], [(8, 8, 3), (5, 6)], [(8, 3), (5, 4)]])
def test_roi_layer_says_what_it_is_called_on(shapes):
    with pytest.raises(ValueError, match=r"\[inputs, boxes\]"):
        layers.ROIAlign2D(2)([keras.Input(shape) for shape in shapes])


def test_roi_layer_says_how_to_pass_a_list_of_boxes():
    with pytest.raises(TypeError, match="Pad each sample's boxes"):
        layers.ROIAlign1D(2)([X[:2], [np.zeros((3, 2)), np.zeros((1, 2))]])


@pytest.mark.parametrize(
    "name", ["GlobalAveragePooling1D", "SequencePooling1D", "AttentionPooling1D"]
)
def test_a_mask_may_come_second_or_be_a_list(name):
    layer = getattr(layers, name)()
    wanted = host(layer(PADDED, mask=KEPT))
    assert np.isfinite(wanted).all()
    np.testing.assert_array_equal(host(layer(PADDED, KEPT)), wanted)
    np.testing.assert_array_equal(host(layer(PADDED, mask=KEPT.astype(int).tolist())), wanted)


def test_average_is_another_name_for_the_mean():
    assert layers.SequencePooling1D(["Average", "max"]).mode == ("mean", "max")
