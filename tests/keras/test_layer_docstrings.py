"""What `help()` and an editor show for each exported layer."""

import inspect
import pydoc
import re

import keras
import pytest

from keras_pooling import layers
from tests.keras.catalogue import Case

each_layer = pytest.mark.parametrize("name", layers.__all__)


def introduction(kind):
    """The text of `help(kind)` above the methods, without its margin."""
    text = pydoc.render_doc(kind, renderer=pydoc.plaintext).split("Method resolution order:")[0]
    return re.sub(r"^ \| {0,2}", "", text, flags=re.MULTILINE)


@each_layer
def test_signature_names_every_config_argument(name):
    kind = getattr(layers, name)
    config = Case(kind.__name__).layer().get_config()
    ours = set(config) - set(keras.layers.Identity().get_config())
    assert set(inspect.signature(kind).parameters) - {"name", "kwargs"} == ours


@each_layer
def test_help_has_the_signature_and_describes_each_argument_in_order(name):
    kind = getattr(layers, name)
    text, signature = introduction(kind), inspect.signature(kind)
    shown = text.split(kind.__doc__.splitlines()[0])[0]
    assert all(f"{argument}: " in shown for argument in signature.parameters)
    section = text.split("Args:\n")[1].split("\n\n")[0]
    assert re.findall(r"^    \**(\w+): \S", section, re.MULTILINE) == list(signature.parameters)


@each_layer
def test_help_has_an_example_of_the_family(name):
    kind = getattr(layers, name)
    family = re.sub(r"\dD$", "", kind.__name__)
    assert re.search(rf">>> {family}(\dD)?\(", introduction(kind).split("Example:\n")[1])


@each_layer
def test_editors_find_the_same_text_on_the_constructor(name):
    kind = getattr(layers, name)
    _, text = kind.__doc__.split("\n\n", 1)
    assert text == inspect.cleandoc(kind.__init__.__doc__)


def test_a_users_subclass_keeps_its_docstring():
    class Mine(layers.MaxPooling2D):
        """Mine."""

    assert Mine.__doc__ == "Mine."
