"""Finds the layers inside a Keras layer, and the methods that a user's subclass overrides."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras

_HARMLESS_OVERRIDES = ("__init__", "build", "get_config", "from_config")


def leaves(value: Any) -> Iterator[Any]:
    """The items in nested containers. `keras.tree` would fail to sort the keys of some dicts."""
    if isinstance(value, Mapping | list | tuple | set):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from leaves(item)
    else:
        yield value


def mapped(function: Callable[[Any], Any], value: Any) -> Any:
    """Applies `function` to each item in nested containers, and returns new containers.

    `keras.tree` cannot be used, because it treats TensorFlow's tracked tuples as leaves.
    """
    if isinstance(value, Mapping):
        return {key: mapped(function, item) for key, item in value.items()}
    for kind in (list, tuple, set):
        if isinstance(value, kind):
            items = [mapped(function, item) for item in value]
            return getattr(value, "_make", kind)(items)
    return function(value)


def sublayers(layer: keras.Layer) -> list[keras.Layer]:
    """The layers that a layer holds directly, in the order in which they were added to it."""
    held = layer.layers if isinstance(layer, keras.Sequential) else leaves(vars(layer))
    found = {id(each): each for each in held if isinstance(each, keras.Layer)}
    return [each for each in found.values() if not isinstance(each, keras.layers.InputLayer)]


def layers_within(layer: keras.Layer) -> list[keras.Layer]:
    """Lists the layer and its sublayers at any depth. Each comes after all its parents."""
    seen, found = set(), []

    def visit(current: keras.Layer) -> None:
        if id(current) not in seen:
            seen.add(id(current))
            for held in reversed(sublayers(current)):
                visit(held)
            found.append(current)

    visit(layer)
    return found[::-1]


def depth_first(layer: keras.Layer) -> list[keras.Layer]:
    """Lists the layer and its sublayers at any depth, once each, in depth-first preorder."""
    found: dict[int, keras.Layer] = {}

    def visit(current: keras.Layer) -> None:
        if id(current) not in found:
            found[id(current)] = current
            for held in current.layers if isinstance(current, keras.Model) else sublayers(current):
                visit(held)

    visit(layer)
    return list(found.values())


def is_functional(layer: Any) -> bool:
    return isinstance(layer, keras.Model) and isinstance(layer, keras.Function)


def is_graph(layer: Any) -> bool:
    return isinstance(layer, keras.Sequential) or is_functional(layer)


def is_user_class(kind: type) -> bool:
    return kind.__module__.partition(".")[0] not in ("keras", "keras_pooling")


def library_class(layer: Any) -> Any:
    """The first class in the layer's MRO that Keras or this package defines."""
    kinds = (kind for kind in type(layer).__mro__ if issubclass(kind, keras.Layer))
    return next(kind for kind in kinds if not is_user_class(kind))


def overrides(layer: Any) -> set[str]:
    """Names the methods that the user's code overrides, apart from `_HARMLESS_OVERRIDES`."""
    base, found = library_class(layer), {"call"} & vars(layer).keys()
    for kind in type(layer).__mro__[: type(layer).__mro__.index(base)]:
        for name, value in vars(kind).items():
            if hasattr(base, name) and (callable(value) or isinstance(value, property)):
                found.add(name)
    return found - {*_HARMLESS_OVERRIDES}


def overridden_predict_methods(layer: Any) -> list[str]:
    """Names the prediction methods that the user's code overrides."""
    return sorted(overrides(layer) & {"predict", "predict_step", "predict_on_batch"})


def has_own_call(layer: Any) -> bool:
    return bool(overrides(layer) & {"call", "__call__", "forward"})
