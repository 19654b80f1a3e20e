"""Builds a model anew with some of its layers replaced. The others are shared or copied."""

import contextlib
import functools
import inspect
from collections import Counter
from collections.abc import Iterator
from typing import Any

import keras

from keras_pooling.layers import subclasses
from keras_pooling.layers.averaged import Averaged
from keras_pooling.layers.traversal import has_own_call, is_functional, is_graph, layers_within
from keras_pooling.models import copying, settings
from keras_pooling.ops.core import arguments

_WRAPPERS = (keras.layers.TimeDistributed, keras.layers.Pipeline, Averaged)


def parts(layer: Any) -> list[keras.Layer] | None:
    """The layers that a model or wrapper applies; None if only its own code knows how."""
    if is_graph(layer) and not has_own_call(layer):
        return [each for each in layer.layers if not isinstance(each, keras.layers.InputLayer)]
    if not isinstance(layer, _WRAPPERS) or has_own_call(layer):
        return None
    if isinstance(layer, keras.layers.Pipeline):
        return list(layer.layers)
    return [layer.model if isinstance(layer, Averaged) else layer.layer]


def check_model(model: Any) -> None:
    if not is_graph(model) or has_own_call(model):
        rule = (
            "must be a Sequential or Functional model with no `call` of its own. For any other, "
            "pass `keras.Model(x, model.call(x))` with a `keras.Input` as `x`"
        )
        raise arguments.refusal("model", rule, model, TypeError)


class Rebuilder:
    """Walks a model's graph. By itself it replaces nothing; a subclass says what it replaces."""

    makes_twin = False
    """Whether the result is for inference alone, and so need not keep weights tied."""

    def __init__(self, share_weights: bool) -> None:
        self.shares = arguments.flag("share_weights", share_weights)
        self.copiers = [copying.Copier(self.unchanged)]
        self.copier = self.copiers[0]
        self.sources: dict[int, Any] = {}
        """The source of each rebuilt model and wrapper, by the new one's id."""
        self.outputs: dict[int, Any] = {}
        """The symbolic outputs of each rebuilt model, by its id."""
        self._rebuilt: dict[tuple[Any, ...], Any] = {}
        self._latest: dict[int, Any] = {}
        """What has last stood for each layer, by the layer's id."""
        self._uses: Counter[int] = Counter()
        self._names: set[str] = set()
        self._replacing = True

    def replaces(self, layer: keras.Layer) -> bool:
        return False

    def replacement(self, layer: keras.Layer, inputs: Any, mask: Any) -> keras.Layer:
        """The layer to call in its place. The symbolic `inputs` are None if they are unknown."""
        raise NotImplementedError

    def taken(self, layer: Any, inputs: Any) -> Any:
        """Those of a layer's inputs that its replacement is called on."""
        return inputs

    def inner_shape(self, model: keras.Model, own: Any, given: Any) -> tuple[int | None, ...]:
        """The shape of a nested model's input. It follows the given one only where it has to."""
        return tuple(n if m and n and m != n else m for m, n in zip(own, given))

    def variant(self, model: keras.Model, inputs: Any) -> Any:
        """Whatever besides its inputs' shapes tells apart two rebuilt forms of a model."""

    def passed_on(self, outer: Any, inner: Any, mask: Any = None) -> None:
        """Records that the symbolic tensor `inner` stands for `outer` inside a nested model."""

    def called(self, layer: Any, new: Any, args: Any, kwargs: Any, outputs: Any) -> None:
        """Records that `new`, in the place of `layer`, has given these symbolic outputs."""

    def changes(self, layer: Any) -> bool:
        """Whether the layer, or any that the walk reaches in it, is replaced."""
        if not (self._replacing and isinstance(layer, keras.Layer)):
            return False
        return self.replaces(layer) or any(map(self.changes, parts(layer) or ()))

    def rebuild(self, model: keras.Model) -> keras.Model:
        self._names = {layer.name for layer in layers_within(model)}
        made = self.graph(model, None, None)
        for copier in self.copiers:
            copier.fill(made)
            self.sources |= copier.sources
        settings.keep_frozen(made, self.sources)
        settings.keep_paths(made, self.sources)
        settings.build_optimizers(made, self.sources)
        return made

    def name_for(self, layer: keras.Layer) -> str:
        """The first layer that takes this one's place gets its name. Others get a number too."""
        self._uses[id(layer)] += 1
        if (number := self._uses[id(layer)]) == 1:
            return layer.name
        name = f"{layer.name}_{number}"
        return self.name_for(layer) if name in self._names else name

    def new(self, layer: Any, inputs: Any, mask: Any = None) -> Any:
        """What stands for a layer in one call."""
        made = self._latest[id(layer)] = self._for_call(layer, inputs, mask)
        return made

    def _for_call(self, layer: Any, inputs: Any, mask: Any) -> Any:
        if self._replacing and isinstance(layer, keras.Layer) and self.replaces(layer):
            return self.replacement(layer, inputs, mask)
        if parts(layer) is None:
            return layer if self.shares else self.copier.copy(layer)
        if is_graph(layer):
            return self.graph(layer, inputs, mask, nested=True)
        return self._wrapper(layer, inputs, mask)

    def unchanged(self, layer: keras.Layer, inputs: Any = None) -> keras.Layer:
        """The layer or its copy, with nothing replaced in it."""
        replacing, self._replacing = self._replacing, False
        try:
            return self.new(layer, inputs)
        finally:
            self._replacing = replacing

    def _wrapper(self, layer: Any, inputs: Any, mask: Any) -> keras.Layer:
        old: Any = parts(layer)
        if isinstance(layer, keras.layers.TimeDistributed) and inputs is not None:
            frame = keras.KerasTensor((inputs.shape[0], *inputs.shape[2:]), inputs.dtype)
            self.passed_on(inputs, frame, mask)
            inputs, mask = frame, None
        new, _ = self._chain(old, inputs, mask)
        if self.shares and all(a is b for a, b in zip(old, new)):
            return layer
        key = id(layer), *map(id, new)
        if key not in self._rebuilt:
            made = copying.remade(layer, lambda part: new[[*map(id, old)].index(id(part))])
            made.name = self.name_for(layer)
            copying.carry(copying.LAYER_SETTINGS, layer, made)
            self._rebuilt[key], self.sources[id(made)] = made, layer
        return self._rebuilt[key]

    def graph(self, model: Any, inputs: Any, mask: Any, nested: bool = False) -> keras.Model:
        """A model's new form for one call. `nested` says that it will be a layer of another."""
        own = list(getattr(model, "inputs", None) or ())
        entered = self._inputs(model, own, inputs, mask)
        shapes = [x.shape for x in entered]
        changes = self.changes(model)
        if nested and self.shares and not changes and shapes == [x.shape for x in own]:
            return model
        flows = entered or keras.tree.flatten(inputs)
        key = id(model), id(self.copier), *shapes, changes and (self.variant(model, flows), True)
        if key not in self._rebuilt:
            is_second_form = nested and self._uses[id(model)]
            with self._own_copies(model) if is_second_form else contextlib.nullcontext():
                self._rebuilt[key] = self._new_form(model, entered, inputs)
        return self._rebuilt[key]

    def _new_form(self, model: Any, entered: list[Any], inputs: Any) -> keras.Model:
        if is_functional(model):
            made = self._functional(model, keras.tree.pack_sequence_as(model.input, entered))
            made.name, outputs = self.name_for(model), made.outputs
        else:
            layers, outputs = self._chain(model.layers, entered[0] if entered else inputs)
            made = keras.Sequential([*entered, *layers], name=self.name_for(model))
        subclasses.take_class(model, made, self.makes_twin)
        settings.carry_over(model, made, functools.partial(self._held, model))
        self.sources[id(made)], self.outputs[id(made)] = model, outputs
        return made

    @contextlib.contextmanager
    def _own_copies(self, model: keras.Model) -> Iterator[None]:
        """Copies all layers anew, since Keras cannot load two models that share one."""
        if model.weights and (self.shares or not self.makes_twin):
            remedy = "Leave the sizes in its `Input` open, or give each call a model of its own"
            raise ValueError(
                f"Layer {model.name!r} is a nested model whose calls now differ, and Keras cannot "
                "load two models that share weights. "
                f"{'Pass `share_weights=False`' if self.makes_twin else remedy}."
            )
        outer = self.copier, self.shares
        self.copier, self.shares = copying.Copier(self.unchanged), False
        self.copiers.append(self.copier)
        try:
            yield
        finally:
            self.copier, self.shares = outer

    def _held(self, model: keras.Model, held: Any) -> Any:
        """What stands for a layer or variable that a model has as an attribute."""
        if isinstance(held, keras.Layer):
            return self._latest[id(held)] if id(held) in self._latest else self.new(held, None)
        if not self.shares:
            raise copying.not_copied(model, f"it has a variable of its own, {held.name!r}")
        return held

    def _inputs(self, model: keras.Model, own: list[Any], inputs: Any, mask: Any) -> list[Any]:
        """New `Input`s like a model's own, fitted to the tensors that it is called on."""
        given, masks = (_one_for_each(own, structure) for structure in (inputs, mask))
        made = []
        for x, outer, outer_mask in zip(own, given, masks):
            layer = x._keras_history.operation
            fits = outer is not None and len(outer.shape) == len(x.shape)
            inner = keras.Input(
                batch_shape=self.inner_shape(model, x.shape, outer.shape) if fits else x.shape,
                dtype=x.dtype,
                sparse=x.sparse,
                ragged=x.ragged,
                name=layer.name,
                optional=layer.optional,
            )
            inner.name = x.name
            if outer is not None:
                self.passed_on(outer, inner, outer_mask)
            made.append(inner)
        return made

    def _chain(self, layers: list[Any], x: Any, mask: Any = None) -> tuple[list[Any], Any]:
        """The new layers for those that are applied in turn, and their symbolic result."""
        made = []
        for layer in layers:
            made.append(new := self._link(layer, x, mask))
            if x is not None:
                # A call would leave the layer a node of a graph that is thrown away.
                with _naming(layer, x):
                    if not new.built:
                        shapes = keras.tree.map_structure(lambda each: each.shape, x)
                        new.build_from_config({"input_shape": shapes})
                    y = new.compute_output_spec(x)
                self.called(layer, new, (x,), {} if mask is None else {"mask": mask}, y)
                x, mask = y, None
        return made, x

    def _link(self, layer: Any, x: Any, mask: Any) -> keras.Layer:
        """What stands for a layer in a chain, where it is given all of its inputs."""
        new = self.new(layer, x, mask)
        if x is None or len(keras.tree.flatten(self.taken(layer, x))) == len(keras.tree.flatten(x)):
            return new
        inputs = [keras.Input(batch_shape=each.shape, dtype=each.dtype) for each in x]
        return keras.Model(inputs, new(self.taken(layer, inputs)), name=new.name)

    def _functional(self, model: keras.Model, inputs: Any) -> keras.Model:
        def call(layer: Any, *args: Any, **kwargs: Any) -> Any:
            first = None if args else _first_parameter(layer, kwargs)
            x = args[0] if first is None else kwargs[first]
            new = self.new(layer, x, kwargs.get("mask"))
            if type(new) is not type(layer) and not any(_is_given(kwargs.get("mask"))):
                kwargs.pop("mask", None)  # older Keras records it even where there is none
            if first is None:
                args = self.taken(layer, x), *args[1:]
            elif type(new) is not type(layer):  # which may have another name for its input
                del kwargs[first]
                args = (self.taken(layer, x),)
            with _naming(layer, x):
                outputs = new(*args, **kwargs)
            self.called(layer, new, args, kwargs, outputs)
            return outputs

        # Given the model itself, Keras would run its constructor and encode its losses.
        graph = keras.Model(model.input, model.output, name=model.name)
        return keras.models.clone_model(
            graph, inputs, clone_function=lambda layer: layer, call_function=call
        )


def _first_parameter(layer: Any, kwargs: dict[str, Any]) -> str:
    """The name of the input of a layer that is called by keywords alone."""
    names = [*inspect.signature(layer.call).parameters, *kwargs]
    return next(name for name in names if name in kwargs)


def _is_given(structure: Any) -> list[bool]:
    return [each is not None for each in keras.tree.flatten(structure)]


def _one_for_each(own: list[Any], structure: Any) -> list[Any]:
    """A call's tensors in the order of a model's inputs. A dict may give them by name."""
    if isinstance(structure, dict) and all(x.name in structure for x in own):
        return [structure[x.name] for x in own]
    flat = keras.tree.flatten(structure)
    return flat if len(flat) == len(own) else [None] * len(own)


@contextlib.contextmanager
def _naming(layer: Any, inputs: Any) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the user's own code may raise anything
        shapes = [getattr(x, "shape", None) for x in keras.tree.flatten(inputs)]
        raise ValueError(
            f"Layer {layer.name!r} ({type(layer).__name__}) does not take its inputs in the new "
            f"model, whose shapes are {shapes}. If those have changed, replace this layer too. If "
            f"not, pass `share_weights=True`. The cause: {error}"
        ) from error
