"""Copies everything that a user can set on a model, apart from its graph, to the rebuilt model."""

from collections.abc import Callable
from typing import Any

import keras

from keras_pooling.layers import subclasses, unstable
from keras_pooling.layers.traversal import layers_within, leaves, mapped
from keras_pooling.models import copying


def carry_over(source: keras.Model, made: keras.Model, counterpart: Callable[[Any], Any]) -> None:
    """Copies the layer settings, the compile settings and the user's attributes to `made`.

    `counterpart` maps a layer or variable of `source` to the one that the new model uses.
    """
    copying.copy_attributes(copying.LAYER_SETTINGS, source, made)
    if source.compiled:
        _compile(source, made)

    def carried(value: Any) -> Any:
        return (
            counterpart(value) if isinstance(value, keras.Layer | keras.Variable) else _fresh(value)
        )

    for name, value in subclasses.attributes(source, made):
        setattr(made, name, _mapped(carried, value))


def _mapped(function: Callable[[Any], Any], value: Any) -> Any:
    has_objects = any(
        hasattr(leaf, "variables") or hasattr(leaf, "assign") for leaf in leaves(value)
    )
    return mapped(function, value) if has_objects else value


def _fresh(value: Any) -> Any:
    """A metric or optimizer with the same settings and no state. Anything else stays as it is."""
    if not isinstance(value, keras.Metric | keras.Optimizer):
        return value
    classes = {type(each).__name__: type(each) for each in vars(value).values()}
    try:
        with keras.saving.custom_object_scope(classes):
            return copying.recreate(value)
    except Exception as error:  # the user's own code may raise anything
        if isinstance(value, keras.Metric):  # Keras resets a metric before each use
            return value
        raise ValueError(
            f"The optimizer {value.name!r} cannot be made anew from its config ({error}). Give "
            "it and its schedule a `get_config`, or convert the model before compiling it."
        ) from error


def _compile(source: keras.Model, made: keras.Model) -> None:
    given = {
        key: _mapped(_fresh, value) for key, value in unstable.compile_arguments(source).items()
    }
    given["optimizer"] = _fresh(source.optimizer)
    # If the loss is to be scaled, the source's optimizer does so already.
    given["auto_scale_loss"] = False
    for name in ("jit_compile", "run_eagerly", "steps_per_execution"):
        given[name] = getattr(source, name)
    keras.Model.compile(made, **given)


def keep_frozen(model: keras.Model, sources: dict[int, Any]) -> None:
    """Sets every `trainable` flag as in the source.

    Outer layers are set first, because setting a layer's flag also sets the flags inside it.
    """
    layers = layers_within(model)
    wanted = [(each, sources.get(id(each), each).trainable) for each in (*layers, *model.weights)]
    for each, trainable in wanted:
        if each.trainable != trainable:
            each.trainable = trainable


def keep_paths(model: keras.Model, sources: dict[int, Any]) -> None:
    """Gives each copy its source's path, because state trees and torch's state dicts use it as key.

    Keras derives a path from the name scopes that were open at the first call, and has no public
    way to set one.
    """
    for each in (*layers_within(model), *model.variables):
        copying.copy_attributes(unstable.PATHS, sources.get(id(each), each), each)
    if keras.backend.backend() == "torch":
        for layer in [*filter(unstable.lists_torch_parameters, model.modules())]:
            layer.torch_params.clear()
            layer.torch_params.update({each.path: each.value for each in layer.variables})


def build_optimizers(model: keras.Model, sources: dict[int, Any]) -> None:
    """Builds each new optimizer whose source was built.

    A weights file holds the state of a built optimizer, and that state loads only into a built one.
    """
    for layer in layers_within(model):
        optimizer = getattr(layer, "optimizer", None) if id(layer) in sources else None
        if isinstance(optimizer, keras.Optimizer) and sources[id(layer)].optimizer.built:
            optimizer.build(layer.trainable_variables)
