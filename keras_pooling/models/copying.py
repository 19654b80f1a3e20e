"""Copies layers, and checks each copy against its source.

A copy starts from the source's class and config. Once the new graph has built it, it is given all
that a config leaves out: variables, vocabularies and attributes. `copy.deepcopy` is not used,
because it fails on layers that two models share, and confuses classes of the same name.
"""

import copy
import functools
import inspect
import numbers
import tempfile
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from keras_pooling.layers.traversal import layers_within, leaves, sublayers
from keras_pooling.layers.unstable import REMAT

_DATA = (type(None), numbers.Number, str, bytes, np.ndarray, np.generic)
_SETTINGS = (
    keras.constraints.Constraint,
    keras.Initializer,
    keras.Regularizer,
    keras.optimizers.schedules.LearningRateSchedule,
)
_ENCODED = {"class_name", "value"}
"""The keys that mark a serialised object in a config. Older Keras uses "value" for a lambda."""
LAYER_SETTINGS = ("activity_regularizer", "autocast", "dtype_policy", "supports_masking", *REMAT)
"""Attributes that a user can set on any layer, and that its config may leave out."""
_VARIABLE_SETTINGS = ("trainable", "regularizer", "constraint", "overwrite_with_gradient")


def not_copied(layer: Any, reason: str) -> ValueError:
    return ValueError(
        f"Layer {layer.name!r} ({type(layer).__name__}) cannot be copied, because {reason}. "
        "Pass `share_weights=True`, which keeps the layer itself."
    )


def holds_state(value: Any) -> bool:
    """Whether a value is, holds or closes over a layer or a variable."""
    for leaf in leaves(value):
        referred = [leaf, getattr(leaf, "__self__", None)]
        if inspect.isfunction(leaf):
            closure = inspect.getclosurevars(leaf)
            referred += leaves([closure.nonlocals, closure.globals, leaf.__defaults__])
        if any(isinstance(each, keras.Layer | keras.Variable) for each in referred):
            return True
    return False


def _is_code(value: Any) -> bool:
    return inspect.isfunction(value) or isinstance(value, _SETTINGS)


def _is_constant(value: Any) -> bool:
    """Whether a value holds only data, tensors and stateless code, so that a copy can reuse it."""

    def is_tensor(leaf: Any) -> bool:
        return keras.ops.is_tensor(leaf) and not hasattr(leaf, "assign")

    plain = all(isinstance(x, _DATA) or _is_code(x) or is_tensor(x) for x in leaves(value))
    return plain and not holds_state(value)


def recreate(
    source: Any, copy_of: Callable[[keras.Layer], keras.Layer] = lambda layer: layer
) -> Any:
    """Recreates a Keras object from its config.

    Where the config holds functions, settings objects or layers, the source's own objects are used
    instead of deserialised ones. Each layer goes through `copy_of` first.
    """
    config, live = source.get_config(), {}
    for key, entry in config.items():
        entries = entry if isinstance(entry, list | tuple) and entry else [entry]
        if all(isinstance(each, dict) and each.keys() & _ENCODED for each in entries):
            entry = getattr(source, key, getattr(source, f"_{key}", None))
        held = list(leaves(entry))
        if held and all(isinstance(each, keras.Layer) for each in held):
            live[key] = keras.tree.map_structure(copy_of, entry)
        elif _is_code(entry):
            if holds_state(entry):
                raise ValueError(f"its `{key}` refers to a layer or a variable")
            live[key] = entry
    accepted = inspect.signature(type(source).__init__).parameters
    if all(each.kind is not each.VAR_KEYWORD for each in accepted.values()):
        unwanted = {"name", "trainable", "dtype"} - accepted.keys()  # these are set afterwards
        config = {key: entry for key, entry in config.items() if key not in unwanted}
    within = layers_within(source) if isinstance(source, keras.Layer) else []
    with keras.saving.custom_object_scope({type(each).__name__: type(each) for each in within}):
        if live:
            for make in (type(source).from_config, lambda config: type(source)(**config)):
                try:
                    return make(config | live)
                except (TypeError, ValueError):
                    # The class may insist on deserialising these entries itself.
                    continue
        return type(source).from_config(config)


def as_class(kind: Any, layer: keras.Layer) -> keras.Layer:
    """Converts a layer to `kind`: from our class to Keras's of the same name, or the reverse."""
    of_keras = getattr(keras.layers, kind.__name__)
    names = inspect.signature(of_keras.__init__).parameters.keys() - {"self", "kwargs"}
    return kind(**{name: getattr(layer, name) for name in names})


def copy_attributes(names: tuple[str, ...], source: Any, made: Any) -> None:
    for name in names:
        if hasattr(source, name) and getattr(made, name) != getattr(source, name):
            setattr(made, name, getattr(source, name))


@functools.cache
def _keras_own_attributes() -> frozenset[str]:
    x = keras.Input((1,), name="input")
    model = keras.Sequential([x, keras.layers.Identity(name="identity")], name="model")
    graph = keras.Model(x, model(x), name="graph")
    return frozenset(name for layer in (graph, model, *model.layers) for name in vars(layer))


class Copier:
    """Copies each layer only once, so that shared layers stay shared."""

    def __init__(self, copy_of: Callable[[keras.Layer], keras.Layer]) -> None:
        """`copy_of` copies a sublayer of a layer that is being copied. That may be a model."""
        self._copy_of = copy_of
        self._made: dict[int, Any] = {}
        self._roots: list[tuple[Any, Any]] = []
        self._before_build: dict[int, dict[str, Any]] = {}
        self._counterparts: dict[int, Any] = {}
        self.sources: dict[int, Any] = {}
        """The source of each layer and variable that `fill` has checked, by the copy's id."""

    def copy(self, source: Any) -> Any:
        """Copies a layer or a graph's op without its state, which `fill` adds later."""
        if id(source) not in self._made:
            try:
                made = recreate(source, self._copy_of)
            except Exception as error:  # the user's own code may raise anything
                cause = " ".join(str(error).split())[:300]
                raise not_copied(source, f"its config does not rebuild it ({cause})") from error
            self._made[id(source)], made.name = made, source.name
            copy_attributes(REMAT, source, made)
            if isinstance(source, keras.Layer):
                copy_attributes(LAYER_SETTINGS, source, made)
                self._roots.append((source, made))
                for held, own in zip(layers_within(source), layers_within(made)):
                    self._before_build.setdefault(id(own), dict(vars(own)))
                    if type(held) is type(own):
                        self._made.setdefault(id(held), own)
        return self._made[id(source)]

    def fill(self, model: keras.Model) -> None:
        """Gives each copy in the finished model the state of its source."""
        used = {id(layer) for layer in layers_within(model)}
        for source, made in self._roots:
            if id(made) in used:
                self._fill(source, made, source)

    def _pair(self, source: Any, made: Any, root: keras.Layer) -> bool:
        """Records `made` as the copy of a layer or variable. Returns whether the pair is new."""
        if made is source:
            raise not_copied(root, f"its copy still holds {source.name!r} itself")
        if self._counterparts.setdefault(id(source), made) is not made:
            raise not_copied(root, f"its copy would not share {source.name!r} with another layer")
        is_new = id(made) not in self.sources
        self.sources[id(made)] = source
        return is_new

    def _fill(self, source: keras.Layer, made: keras.Layer, root: keras.Layer) -> None:
        if not self._pair(source, made, root):
            return
        if source.built and not made.built:
            made.build_from_config(source.get_build_config() or {})
        if getattr(source, "lora_enabled", False) and not made.lora_enabled:
            made.enable_lora(source.lora_rank)
        if list(map(type, sublayers(source))) != list(map(type, sublayers(made))):
            raise not_copied(root, "its config does not give it the same layers")
        for held, own in zip(sublayers(source), sublayers(made)):
            self._fill(held, own, root)
        copy_attributes(LAYER_SETTINGS, source, made)
        same_input = source.get_build_config() == made.get_build_config()
        if source.built == made.built:
            _check_variables(source, made, root, same_input)
            try:
                _load_saved_state(source, made)
            except Exception as error:  # the layer's own code may raise anything
                raise not_copied(root, f"it cannot load what it saves ({error!r})") from error
            for variable, own in zip(source.variables, made.variables):
                if self._pair(variable, own, root):
                    own.assign(_values(variable))
                    copy_attributes(_VARIABLE_SETTINGS, variable, own)
        self._carry_attributes(source, made, root, same_input)

    def _carry_attributes(self, source: Any, made: Any, root: Any, same_input: bool) -> None:
        """Copies constant attributes, except those that `build` derived from a new input shape."""
        before = self._before_build.get(id(made), {})
        for name in vars(source).keys() - _keras_own_attributes():
            value, own = vars(source)[name], vars(made).get(name)
            if value is own or not (same_input or own is before.get(name)):
                continue
            if _is_constant(value):
                setattr(made, name, _unshared(value))
            elif own is None and not name.startswith("_"):
                raise not_copied(root, f"its config leaves out its attribute `{name}`")


def _unshared(value: Any) -> Any:
    """Copies a constant's dicts, lists and arrays, so that the two layers do not share them."""
    if isinstance(value, dict):
        return {key: _unshared(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_unshared(item) for item in value]
    return copy.copy(value) if isinstance(value, np.ndarray) else value


def _check_variables(source: Any, made: Any, root: Any, same_input: bool) -> None:
    old, new = ([(tuple(v.shape), v.dtype) for v in each.variables] for each in (source, made))
    if old != new and same_input:
        raise not_copied(root, f"its config gives it the variables {new}, and not {old}")
    if old != new:
        raise ValueError(
            f"The weights of layer {root.name!r} ({type(root).__name__}) no longer fit: they are "
            f"{old}, and its new input needs {new}. Replace this layer too."
        )


def _values(value: Any) -> np.ndarray:
    """Copies a value to NumPy. Variables must not share a buffer, since JAX's `fit` frees it."""
    is_tensor = isinstance(value, keras.Variable) or keras.ops.is_tensor(value)
    return np.array(keras.ops.convert_to_numpy(value) if is_tensor else value)


def _load_saved_state(source: keras.Layer, made: keras.Layer) -> None:
    """Copies the state that Keras would save to a file, such as a vocabulary."""
    store: dict[str, Any] = {}
    source.save_own_variables(store)
    made.load_own_variables({key: _values(value) for key, value in store.items()})
    if hasattr(source, "save_assets"):
        with tempfile.TemporaryDirectory() as folder:
            source.save_assets(folder)
            made.load_assets(folder)
