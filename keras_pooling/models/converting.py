"""Replaces layers in whole models: `replace_layers`, `from_keras` and `to_keras`."""

import warnings
from collections.abc import Callable
from typing import Any

import keras

from keras_pooling import layers
from keras_pooling.layers import unstable
from keras_pooling.layers.traversal import is_graph, layers_within, library_class, overrides
from keras_pooling.models import copying, dataflow, rebuilding, samples, twins
from keras_pooling.ops.core import arguments


def replace_layers(
    model: keras.Model,
    replacement: Callable[[keras.Layer], keras.Layer | None],
    *,
    share_weights: bool = False,
) -> keras.Model:
    """Returns a model like the given one, with some of its layers replaced.

    The layers after a replaced one are built for its new output shape. The new model keeps names,
    weights and their paths, vocabularies, sharing between layers, `trainable` flags, any
    `RematScope`, a subclass's methods and attributes, and the compile settings. The optimizer is
    recreated from its config, so call `exclude_from_weight_decay` again. If the model is a subclass
    with its own constructor, loading the new model from a file needs `import keras_pooling`.

    It raises a `ValueError` that names the layer or model if a layer cannot be copied, if a layer's
    weights no longer fit, if the calls of one nested model would now need different models, or if
    code with a hard-coded old size would mix the samples of a batch. It warns if no layer is
    replaced.

    Args:
        model: A Sequential or Functional model, which is left as it was.
        replacement: Is called once for each layer, at any depth of nested models,
            `TimeDistributed`, `Pipeline` and ensembles. It returns a new layer, which is given the
            old one's name, or `None` to keep the old one.
        share_weights: Reuses the layers that are not replaced, instead of copying them. They then
            need no `get_config`, but training either model changes both. A shared layer keeps the
            sizes that it was built for, and its `output` still belongs to the old model.

    Returns:
        The new model.

    Example:
        >>> import keras, keras_pooling
        >>> model = keras.Sequential([keras.Input((8, 8, 3)), keras.layers.MaxPooling2D()])
        >>> def fractional(layer):
        ...     if isinstance(layer, keras.layers.MaxPooling2D):
        ...         return keras_pooling.layers.FractionalMaxPooling2D(1.5)
        >>> keras_pooling.replace_layers(model, fractional).output_shape
        (None, 5, 5, 3)
    """
    rebuilding.check_model(model)
    if not callable(replacement) or isinstance(replacement, keras.Layer):
        raise arguments.argument_error(
            "replacement", "must be a function of a layer", replacement, TypeError
        )
    replacer = _ByFunction(model, replacement)
    made = rebuilding.rebuild(model, replacer, share_weights)
    samples.check_kept_apart(model, made)
    within = layers_within(model)
    if not any(map(replacer.replaces, within)):
        pooling = {f"{type(x).__module__}.{type(x).__name__}" for x in within[1:]}
        found = ", ".join(sorted(name for name in pooling if "Pool" in name)) or "none"
        warnings.warn(
            "`replace_layers` has replaced nothing, because `replacement` gave no new layer. "
            f"The model's pooling classes are: {found}.",
            stacklevel=2,
        )
    return made


def from_keras(
    model: keras.Model, *, include_global: bool = False, share_weights: bool = False
) -> keras.Model:
    """Returns a new model in which our layers replace Keras's max, average and adaptive pooling.

    It keeps everything that `replace_layers` keeps, so the model's weights files still load.
    Pooling that it cannot reach, such as inside a custom layer, is left in place and named in a
    warning. The windowed layers get `mask_rule=None`, so they ignore masks as Keras's layers do and
    the predictions do not change.

    Args:
        model: A Sequential or Functional model, which is left as it was.
        include_global: Also replaces Keras's global pooling layers. Ours all respect a mask, which
            changes the predictions wherever Keras's layer ignored the mask.
        share_weights: As in `replace_layers`.

    Returns:
        The new model.

    Example:
        >>> import keras, keras_pooling
        >>> model = keras.Sequential([keras.Input((8, 8, 3)), keras.layers.MaxPooling2D()])
        >>> type(keras_pooling.from_keras(model).layers[0]).__module__
        'keras_pooling.layers.regular'
    """
    wanted = (
        ("windowed", "global")
        if arguments.flag("include_global", include_global)
        else ("windowed",)
    )
    classes = {getattr(layers, name) for name in layers.__all__}
    ours = {getattr(keras.layers, k.__name__, None): k for k in classes if k._replaces in wanted}

    def replacement(layer: keras.Layer) -> keras.Layer | None:
        kind = library_class(layer)
        if kind not in ours or overrides(layer) or layer.weights:
            return None
        made = copying.as_class(ours[kind], layer)
        if made._replaces == "windowed":
            made.mask_rule = None
        copying.copy_attributes(("activity_regularizer", "autocast", "dtype_policy"), layer, made)
        return made

    rebuilding.check_model(model)
    made = rebuilding.rebuild(model, _ByFunction(model, replacement), share_weights)
    within = layers_within(made)
    left = [layer.name for layer in within if library_class(layer) in ours]
    for graph in filter(is_graph, within):
        operations = getattr(graph, "operations", ())
        left += [op.name for op in operations if type(op).__name__.endswith("Pool")]
    if left:
        warnings.warn(
            f"`from_keras` has left this pooling of Keras's as it is: {', '.join(left)}. It does "
            "not replace layers inside custom code, subclasses with code of their own, or "
            "`keras.ops`. Use `keras_pooling.layers` there yourself.",
            stacklevel=2,
        )
    return made


def to_keras(model: keras.Model, *, share_weights: bool = False) -> keras.Model:
    """Returns a model's twin for inference, in which Keras's own layers and ops replace ours.

    It predicts the same for finite input, and loads where this package is not installed. A layer
    that equals one of Keras's max or average layers becomes that layer, and any other layer
    becomes a small nested model of the same name. The passes of an `ensemble` share their weights,
    except inside a nested model that holds a fractional layer. The saved twin of a subclass loads
    as a plain Keras model, unless the subclass changes `predict`. A layer that has no twin is named
    in a `ValueError`.

    Args:
        model: A Sequential or Functional model, which is left as it was.
        share_weights: As in `replace_layers`.

    Returns:
        The twin. It keeps everything that `replace_layers` keeps, and its fractional regions are
        those that `model.predict` uses.

    Example:
        >>> import keras, keras_pooling
        >>> pooling = keras_pooling.layers.FractionalMaxPooling2D(1.5)
        >>> twin = keras_pooling.to_keras(keras.Sequential([keras.Input((9, 9, 3)), pooling]))
        >>> twin.output_shape
        (None, 6, 6, 3)
    """
    rebuilding.check_model(model)
    flow = dataflow.Dataflow(model, twins.needs_sizes)
    return rebuilding.rebuild(model, twins.TwinReplacer(flow), share_weights, flow)


class _ByFunction:
    """A `Replacer` that calls the user's function once for each layer, before rebuilding starts."""

    def __init__(self, model: keras.Model, replacement: Any) -> None:
        self._old = {id(layer) for layer in layers_within(model)}
        self._new: dict[int, keras.Layer | None] = {}
        self._named: set[int] = set()
        self._collect_replacements(model, replacement)

    def _collect_replacements(self, model: keras.Layer, replacement: Any) -> None:
        for layer in rebuilding.parts(model) or ():
            if id(layer) not in self._new:
                new = self._new[id(layer)] = self._checked(layer, replacement(layer))
                if new is None:
                    self._collect_replacements(layer, replacement)

    def _checked(self, layer: keras.Layer, new: Any) -> keras.Layer | None:
        if new is None or new is layer:
            return None
        if not isinstance(new, keras.Layer):
            rule = f"must return a layer or None, but did not for {layer.name!r}"
            raise arguments.argument_error("replacement", rule, new, TypeError)
        if id(new) not in self._old and id(new) not in self._named:
            self._named.add(id(new))
            new.name = layer.name
            if not unstable.has_remat_scope(new):
                copying.copy_attributes(unstable.REMAT, layer, new)
            if not (layer.trainable or new.weights):
                new.trainable = False
        return new

    def replaces(self, layer: keras.Layer) -> bool:
        return self._new.get(id(layer)) is not None

    def replacement(
        self, rebuilder: rebuilding.Rebuilder, layer: keras.Layer, inputs: Any, mask: Any
    ) -> keras.Layer:
        new: Any = self._new[id(layer)]
        holds_old = any(id(each) in self._old for each in layers_within(new))
        return rebuilder.unchanged(new, inputs) if holds_old else new
