"""The max and average layers replace Keras's by a change of import."""

import inspect
import json

import keras
import numpy as np
import pytest

from keras_pooling import layers
from tests.keras.catalogue import LAYOUTS, host, samples

NAMES = [f"{kind}Pooling{rank}D" for kind in ("Max", "Average") for rank in (1, 2, 3)]
SHORT_NAMES = [f"{kind}Pool{rank}D" for kind in ("Max", "Avg") for rank in (1, 2, 3)]


def positional(kind):
    parameters = inspect.signature(kind.__init__).parameters.values()
    return [(p.name, p.default is p.empty) for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]


@pytest.mark.parametrize("name", NAMES + SHORT_NAMES)
def test_arguments_have_the_order_and_defaults_of_keras(name):
    ours, theirs = getattr(layers, name), getattr(keras.layers, name)
    assert ours.__name__ == theirs.__name__
    assert positional(ours) == positional(theirs)
    required = () if "Max" in name else (3,)
    config = ours(*required, name="pool").get_config()
    assert theirs(*required, name="pool").get_config().items() <= config.items()


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("windows", [(2, None, "valid"), (3, 2, "same"), (2, 1, "same")])
def test_layer_from_a_keras_config_gives_the_result_of_keras(name, layout, windows):
    config = json.loads(json.dumps(getattr(keras.layers, name)(*windows, layout).get_config()))
    ours = getattr(layers, name).from_config(config)
    x = samples(layout)[int(name[-2]) - 1] - 7  # all negative, so padding must not win
    # TensorFlow's own ops take only channels last on a CPU.
    last = layout == "channels_last"
    theirs = getattr(keras.layers, name)(*windows)
    expected = host(theirs(x if last else np.moveaxis(x, 1, -1).copy()))
    expected = expected if last else np.moveaxis(expected, -1, 1)
    np.testing.assert_allclose(host(ours(x)), expected, rtol=1e-6, strict=True)


def test_saved_keras_model_takes_our_layers_and_leaves_keras_its_own(tmp_path):
    model = keras.Sequential(
        [keras.Input((7, 9, 4)), keras.layers.MaxPooling2D(), keras.layers.AveragePooling2D(2, 1)]
    )
    model.save(tmp_path / "model.keras")
    plain = keras.saving.load_model(tmp_path / "model.keras")
    assert [type(layer) for layer in plain.layers] == [type(layer) for layer in model.layers]

    def ours(layer):
        return getattr(layers, type(layer).__name__).from_config(layer.get_config())

    swapped = keras.models.clone_model(plain, clone_function=ours)
    assert type(swapped.layers[0]) is layers.MaxPooling2D
    x = samples("channels_last")[1]
    np.testing.assert_allclose(host(swapped(x)), host(model(x)), rtol=1e-6)
