"""Gives a rebuilt model the class and the attributes of a user's Functional or Sequential subclass.

The subclass's constructor is never run for it, because that would build the old graph again.
"""

import inspect
from collections.abc import Iterator
from typing import Any

import keras

from keras_pooling.layers import unstable
from keras_pooling.layers.base import saveable
from keras_pooling.layers.traversal import (
    depth_first,
    leaves,
    library_class,
    mapped,
    overridden_predict_methods,
    overrides,
)

_COPIED_TYPES = (bool, int, float, str, type(None), keras.Metric, keras.Layer)
"""A subclass's private attribute is copied only if it holds these types.

Keras's own private attributes hold other types.
"""


def copy_class(source: keras.Model, made: keras.Model, is_twin: bool = False) -> None:
    """Changes the class of `made`, so that it keeps the source's methods, such as `train_step`."""
    kind, base = type(source), library_class(made)
    if not overrides(source):
        return
    if isinstance(source, Rebuilt):
        kind = kind.__bases__[1]
    if _saves_its_graph(kind, base):
        made.__class__ = kind
    elif is_twin and not overridden_predict_methods(source):
        # The new class has the name and module of Keras's class. So a saved twin loads without this
        # package and without the user's code.
        members = {name: getattr(base, name) for name in ("__init__", "get_config", "__module__")}
        made.__class__ = type(base.__name__, (kind,), members)
    else:
        derived = type(kind.__name__, (Rebuilt, kind), {"__module__": kind.__module__})
        register = keras.saving.register_keras_serializable("keras_pooling", Rebuilt.__name__)
        made.__class__ = register(derived)


def _saves_its_graph(kind: Any, base: Any) -> bool:
    """Whether a class's config holds its layers, as opposed to its constructor's arguments."""
    spec = inspect.getfullargspec(kind.__init__)
    takes_a_graph = spec.args == inspect.getfullargspec(base.__init__).args or bool(spec.varargs)
    return kind.get_config is base.get_config and takes_a_graph


def attributes(source: keras.Model, made: keras.Model) -> Iterator[tuple[str, Any]]:
    """Yields the attributes that the user has set on `source` and that `made` lacks."""
    is_subclass = bool(overrides(source))
    for name, value in {**unstable.torch_modules(source), **vars(source)}.items():
        is_plain = all(isinstance(leaf, _COPIED_TYPES) for leaf in leaves(value))
        wanted = not name.startswith("_") or (is_subclass and is_plain)
        if wanted and not (hasattr(made, name) or isinstance(value, keras.callbacks.Callback)):
            yield name, value


@saveable
class Rebuilt:
    """A mixin that saves a rebuilt model whose subclass's config would build the old graph.

    The saved config holds both the new graph and the subclass's config. Loading takes the layers
    from the new graph. It takes the class and the other attributes from a second model, which is
    made from the subclass's config.
    """

    def get_config(self: Any) -> dict[str, Any]:
        kind: Any = type(self).__bases__[1]
        if isinstance(self, keras.Sequential):
            graph, plain = self, keras.Sequential(name=self.name)
        else:
            graph = plain = keras.Model(self.input, self.output, name=self.name)
        position = {id(layer): i for i, layer in enumerate(depth_first(graph)) if i}
        held = {
            name: mapped(lambda layer: position[id(layer)], value)
            for name, value in attributes(self, plain)
            if (found := list(leaves(value))) and all(id(each) in position for each in found)
        }
        return {
            "graph": {**library_class(graph).get_config(graph), "trainable": self.trainable},
            "positions": keras.saving.serialize_keras_object(held),
            "source": {
                "module": kind.__module__,
                "class_name": kind.__name__,
                "registered_name": keras.saving.get_registered_name(kind),
                "config": kind.get_config(self),
            },
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> keras.Model:
        # The graph is loaded before the source. Its config refers to each layer's nodes by index,
        # and loading the source may add more nodes to the same layers.
        base = keras.Model if "input_layers" in config["graph"] else keras.Sequential
        made = base.from_config(config["graph"])
        source = keras.saving.deserialize_keras_object(config["source"])
        layers = depth_first(made)
        copy_class(source, made)
        for name, positions in keras.saving.deserialize_keras_object(config["positions"]).items():
            setattr(made, name, mapped(layers.__getitem__, positions))
        for name, value in attributes(source, made):
            setattr(made, name, value)
        return made
