"""Gives a rebuilt model what a user can set on a model, apart from its graph."""

from collections.abc import Callable
from typing import Any

import keras

from keras_pooling.layers.traversal import layers_within, leaves, library_class, overrides
from keras_pooling.models import copying


def carry_over(source: keras.Model, made: keras.Model, kept: Callable[[Any], Any]) -> None:
    """`kept` gives what stands for one of the source's layers or variables in the new model."""
    if overrides(source):
        _take_class(source, made)
    copying.carry(copying.LAYER_SETTINGS, source, made)
    if source.compiled:
        _compile(source, made)

    def carried(value: Any) -> Any:
        return kept(value) if isinstance(value, keras.Layer | keras.Variable) else _fresh(value)

    # On torch, the layers among the attributes are kept apart.
    for name, value in {**vars(source).get("_modules", {}), **vars(source)}.items():
        private = name.startswith("_") and not (overrides(source) and _is_simple(value))
        if not (private or hasattr(made, name) or isinstance(value, keras.callbacks.Callback)):
            setattr(made, name, _mapped(carried, value))


def _is_simple(value: Any) -> bool:
    return isinstance(value, bool | int | float | str | keras.Metric)


def _take_class(source: keras.Model, made: keras.Model) -> None:
    """Keeps a subclass's own methods, such as `train_step`, without running its constructor."""
    kind, base = type(source), library_class(made)
    if "__init__" in vars(kind):
        # Its config holds the arguments of a constructor that would build the old graph again.
        members = {name: getattr(base, name) for name in ("__init__", "get_config")}
        kind = type(kind.__name__, (kind,), {**members, "__module__": kind.__module__})
    made.__class__ = kind


def _mapped(function: Callable[[Any], Any], value: Any) -> Any:
    has_objects = any(
        hasattr(leaf, "variables") or hasattr(leaf, "assign") for leaf in leaves(value)
    )
    return keras.tree.map_structure(function, value) if has_objects else value


def _fresh(value: Any) -> Any:
    """A metric or optimizer with the same settings and no state. Anything else stays as it is."""
    if not isinstance(value, keras.Metric | keras.Optimizer):
        return value
    classes = {type(each).__name__: type(each) for each in vars(value).values()}
    try:
        with keras.saving.custom_object_scope(classes):
            return copying.remade(value)
    except Exception as error:  # the user's own code may raise anything
        if isinstance(value, keras.Metric):  # Keras resets a metric before each use
            return value
        raise ValueError(
            f"The optimizer {value.name!r} cannot be made anew from its config ({error}). Give "
            "it and its schedule a `get_config`, or convert the model before compiling it."
        ) from error


def _compile(source: keras.Model, made: keras.Model) -> None:
    # `get_compile_config` would encode the losses and metrics, which loses a lambda.
    given = {key: _mapped(_fresh, value) for key, value in source._compile_config.config.items()}
    given["optimizer"] = _fresh(source.optimizer)
    given["auto_scale_loss"] = False  # the optimizer already scales the loss, if it is to
    for name in ("jit_compile", "run_eagerly", "steps_per_execution"):
        given[name] = getattr(source, name)
    keras.Model.compile(made, **given)


def keep_frozen(model: keras.Model, sources: dict[int, Any]) -> None:
    """Sets every `trainable` flag as in the source. Setting a layer's also sets all within it."""
    layers = layers_within(model)
    wanted = [(each, sources.get(id(each), each).trainable) for each in (*layers, *model.weights)]
    for each, trainable in wanted:
        if each.trainable != trainable:
            each.trainable = trainable


def build_optimizers(model: keras.Model, sources: dict[int, Any]) -> None:
    """A weights file holds a built optimizer's state, and loads only into another built one."""
    for layer in layers_within(model):
        optimizer = getattr(layer, "optimizer", None) if id(layer) in sources else None
        if isinstance(optimizer, keras.Optimizer) and sources[id(layer)].optimizer.built:
            optimizer.build(layer.trainable_variables)
