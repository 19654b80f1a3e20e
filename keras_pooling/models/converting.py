"""Replaces layers in whole models: any by any, Keras's pooling by ours, and ours by Keras's."""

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

    Later layers take the new shapes. Names, weights and their paths, vocabularies, ties between
    layers, what is frozen, a `RematScope`, a subclass's methods and attributes and the compile
    settings are kept. The optimizer is made anew from its config, so call
    `exclude_from_weight_decay` again. A subclass with a constructor of its own then needs
    `import keras_pooling` to load.

    A layer that cannot be copied, or whose weights no longer fit, is named in a `ValueError`. So is
    a nested model whose calls come to differ, and a model whose samples would be mixed by code that
    has an old size written into it. If no layer is replaced, it warns.

    Args:
        model: A Sequential or Functional model, which is left as it was.
        replacement: Is called once for each layer, at any depth of nested models,
            `TimeDistributed`, `Pipeline` and ensembles. It returns a new layer, which is given the
            old one's name, or `None` to keep the old one.
        share_weights: Keeps the very same layers wherever none is replaced, instead of copies.
            That needs no config, but training either model then changes both. A shared layer keeps
            the sizes that it was built for, and its `output` still belongs to the old model.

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
        raise arguments.refusal(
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
    """Returns a model like the given one, with Keras's max, average and adaptive pooling made ours.

    It keeps all that `replace_layers` does, so the model's weights files still load. Pooling that
    it cannot reach, as inside a custom layer, stays and is named in a warning. The windowed layers
    get `mask_rule=None`, so that they ignore a mask as Keras's do and the predictions stay.

    Args:
        model: A Sequential or Functional model, which is left as it was.
        include_global: Also replaces Keras's global pooling layers. Ours all respect a mask, which
            changes the predictions where one of Keras's has ignored it.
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
        copying.carry(("activity_regularizer", "autocast", "dtype_policy"), layer, made)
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
    """Returns a model's twin for inference, in which Keras's own layers and ops stand for ours.

    It predicts the same for finite input, and loads where this package is not installed. A layer
    that equals one of Keras's max or average layers becomes that layer, and any other a small
    nested model of the same name. The passes of an `ensemble` share their weights, except inside
    a nested model that holds a fractional layer. A subclass loads as a plain model, unless it
    changes `predict`. A layer that has no twin is named in a `ValueError`.

    Args:
        model: A Sequential or Functional model, which is left as it was.
        share_weights: As in `replace_layers`.

    Returns:
        The twin, which keeps all that `replace_layers` does. Its regions are those of `predict`.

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
    """A `Replacer` that asks a function about each layer, once and in advance."""

    def __init__(self, model: keras.Model, replacement: Any) -> None:
        self._old = {id(layer) for layer in layers_within(model)}
        self._new: dict[int, keras.Layer | None] = {}
        self._named: set[int] = set()
        self._ask_within(model, replacement)

    def _ask_within(self, model: keras.Layer, replacement: Any) -> None:
        for layer in rebuilding.parts(model) or ():
            if id(layer) not in self._new:
                new = self._new[id(layer)] = self._checked(layer, replacement(layer))
                if new is None:
                    self._ask_within(layer, replacement)

    def _checked(self, layer: keras.Layer, new: Any) -> keras.Layer | None:
        if new is None or new is layer:
            return None
        if not isinstance(new, keras.Layer):
            rule = f"must return a layer or None, but did not for {layer.name!r}"
            raise arguments.refusal("replacement", rule, new, TypeError)
        if id(new) not in self._old and id(new) not in self._named:
            self._named.add(id(new))
            new.name = layer.name
            if not unstable.has_remat_scope(new):
                copying.carry(unstable.REMAT, layer, new)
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
