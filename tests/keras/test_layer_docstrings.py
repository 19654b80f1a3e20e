"""What `help()` and an editor show for each exported layer."""

import inspect

import keras
import pytest

from keras_pooling import layers
from tests.keras.catalogue import Case

each_layer = pytest.mark.parametrize("name", layers.__all__)


@each_layer
def test_signature_names_every_config_argument(name):
    kind = getattr(layers, name)
    config = Case(kind.__name__).layer().get_config()
    ours = set(config) - set(keras.layers.Identity().get_config())
    assert set(inspect.signature(kind).parameters) - {"name", "kwargs"} == ours


@each_layer
def test_help_and_editors_describe_each_argument(name):
    kind = getattr(layers, name)
    for text in inspect.getdoc(kind), inspect.getdoc(kind.__init__):
        assert all(f"{argument}: " in text for argument in inspect.signature(kind).parameters)


def test_a_users_subclass_keeps_its_docstring():
    class Mine(layers.MaxPooling2D):
        """Mine."""

    assert Mine.__doc__ == "Mine."
