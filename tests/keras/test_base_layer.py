"""What Keras's own layers do, every one of ours does too."""

import copy
import pickle

import keras
import numpy as np
import pytest

from keras_pooling import layers, ops
from tests.keras.catalogue import ARGUMENTS, ATTENTION, CASES, host, quick_on, samples, tied

each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
SINGLE = [case for case in CASES if not case.name.startswith(("MaxUnpooling", "ROI", "Multi"))]


@each_case
def test_a_new_layer_is_built(case):
    assert keras.layers.MaxPooling2D().count_params() == 0
    if "Attention" in case.name or ARGUMENTS[case.name].get("per_channel"):
        assert not case.layer().built  # its weights depend on the channels
    else:
        assert case.layer().count_params() == (1 if "GeneralizedMean" in case.name else 0)


def test_a_subclass_that_has_weights_is_built_later():
    class Scaled(layers.MaxPooling1D):
        def build(self, input_shape):
            self.scale = self.add_weight(shape=input_shape[-1:])

    layer = Scaled()
    layer(tied((1, 4, 3)))
    assert layer.count_params() == 3


@quick_on("tensorflow", "torch")
@pytest.mark.parametrize("case", SINGLE, ids=lambda case: case.name)
def test_time_distributed_with_a_mask_of_frames(case):
    x = samples("channels_last")[case.rank - 1]
    layer = type(case.layer()).from_config(
        {key: value for key, value in case.layer().get_config().items() if "return_" not in key}
    )
    if "Attention" in case.name:
        layer.build(x.shape)
        layer.set_weights(ATTENTION)
    mask = keras.ops.convert_to_tensor([[True, False, True]])
    y = keras.layers.TimeDistributed(layer)(x[None], mask=mask)
    wanted = keras.tree.flatten(case.expected(x, "channels_last"))[0]
    np.testing.assert_allclose(host(y)[0], wanted, rtol=1e-6, atol=1e-6)


def through_h5(model, folder):
    model.save(folder / "model.h5")
    return keras.saving.load_model(folder / "model.h5")


def through_json(model, _):
    return keras.models.model_from_json(model.to_json())


@pytest.mark.parametrize(
    "restore",
    [
        through_h5,
        through_json,
        lambda model, _: pickle.loads(pickle.dumps(model)),
        lambda model, _: copy.deepcopy(model),
        lambda model, _: keras.models.clone_model(model),
    ],
    ids=["h5", "json", "pickle", "deepcopy", "clone"],
)
def test_every_way_to_save_keeps_every_config(restore, tmp_path):
    # The catalogue makes its boxes with `keras.ops`, which an `.h5` file cannot hold.
    inputs = [keras.Input(x.shape[1:]) for x in samples("channels_last")]
    boxes = [keras.Input((None, 2 * rank)) for rank in (1, 2, 3)]
    outputs = [
        case.layer()(
            [*[inputs[case.rank - 1]] * (1 + ("Multi" in case.name)), boxes[case.rank - 1]]
        )
        if "ROI" in case.name
        else case.apply(inputs[case.rank - 1], "channels_last")
        for case in CASES
    ]
    model = keras.Model(inputs + boxes, keras.tree.flatten(outputs))
    configs = [
        {layer.name: layer.get_config() for layer in each.layers if hasattr(layer, "data_format")}
        for each in (model, restore(model, tmp_path))
    ]
    assert len(configs[0]) >= len(CASES) and configs[0] == configs[1]


@pytest.mark.parametrize("mode", ["max", "average", "avg", "mean"])
def test_every_mode_of_the_pyramid_survives_h5(mode, tmp_path):
    model = keras.Sequential([keras.Input((4, 4, 1)), layers.SpatialPyramidPooling2D((1, 2), mode)])
    x = tied((1, 4, 4, 1))
    np.testing.assert_array_equal(host(through_h5(model, tmp_path)(x)), host(model(x)))


@pytest.mark.parametrize(
    ("layer", "changes"),
    [
        (lambda: layers.FractionalMaxPooling1D(1.5, seed=1), {"deterministic": True}),
        (
            lambda: layers.FractionalMaxPooling1D(1.5, seed=1, deterministic=True),
            {"deterministic": False},
        ),
        (lambda: layers.FractionalAveragePooling1D(1.5, seed=1), {"seed": 2}),
        (
            lambda: layers.FractionalMaxPooling1D(1.5, seed=1, deterministic=True),
            {"inference": "even"},
        ),
        (lambda: layers.SpatialPyramidPooling1D(), {"mode": "average"}),
        (lambda: layers.MaxPooling1D(2), {"pool_size": (3,), "padding": "same"}),
    ],
)
def test_a_changed_attribute_changes_the_layer_as_it_does_the_config(layer, changes):
    layer, x = layer(), tied((2, 40, 2))
    for name, value in changes.items():
        setattr(layer, name, value)
    twin = type(layer).from_config(layer.get_config())
    for _ in range(3):
        np.testing.assert_array_equal(host(layer(x, training=True)), host(twin(x, training=True)))


def test_a_trainable_exponent_is_refused():
    with pytest.raises(TypeError, match="`p` is not trained"):
        layers.LpPooling1D(2, p=keras.Variable(3.0))


def test_ops_follow_the_layout_of_keras_when_given_none():
    keras.config.set_image_data_format("channels_first")
    try:
        assert ops.max_pool(tied((1, 3, 4)), 2, data_format=None).shape == (1, 3, 2)
    finally:
        keras.config.set_image_data_format("channels_last")


def test_ops_in_a_layer_of_the_users_at_unknown_sizes():
    class Own(keras.Layer):
        def call(self, x):
            return ops.adaptive_average_pool(ops.fractional_max_pool(x, 1.5, seed=0), (2, None))

    x = keras.Input((None, None, 3))
    model, images = keras.Model(x, Own()(x)), tied((2, 9, 12, 3))
    assert model.output_shape == (None, 2, None, 3)
    np.testing.assert_allclose(model.predict_on_batch(images), Own().call(images), atol=1e-6)
