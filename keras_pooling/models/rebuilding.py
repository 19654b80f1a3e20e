"""Builds a model anew with some of its layers replaced. The others are shared or copied."""

import contextlib
import functools
import inspect
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import keras

from keras_pooling.layers import subclasses, unstable
from keras_pooling.layers.averaged import Averaged
from keras_pooling.layers.traversal import has_own_call, is_functional, is_graph, layers_within
from keras_pooling.models import copying, settings
from keras_pooling.models.dataflow import Dataflow
from keras_pooling.ops.core import arguments

_WRAPPERS = (keras.layers.TimeDistributed, keras.layers.Pipeline, Averaged)


def parts(layer: Any) -> list[keras.Layer] | None:
    """The layers that a model or wrapper calls. None for any other layer, or a custom `call`."""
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
        raise arguments.argument_error("model", rule, model, TypeError)


class Replacer(Protocol):
    """Says which layers a converter replaces, and by what."""

    def replaces(self, layer: keras.Layer) -> bool: ...

    def replacement(
        self, rebuilder: "Rebuilder", layer: keras.Layer, inputs: Any, mask: Any
    ) -> keras.Layer:
        """Returns what to call instead of `layer`. `inputs` are symbolic, or None if unknown."""


def rebuild(
    model: keras.Model, replacer: Replacer, share_weights: bool, flow: Dataflow | None = None
) -> keras.Model:
    """Returns the new model. Only `to_keras` passes `flow`."""
    made = _ConversionState({layer.name for layer in layers_within(model)})
    rebuilder = Rebuilder(replacer, None, flow, made)
    if not arguments.flag("share_weights", share_weights):
        rebuilder = rebuilder.with_own_copies()
    result = rebuilder.graph(model, None, None)
    for copier in made.copiers:
        copier.fill(result)
        made.sources |= copier.sources
    settings.keep_frozen(result, made.sources)
    settings.keep_paths(result, made.sources)
    settings.build_optimizers(result, made.sources)
    return result


@dataclass
class _ConversionState:
    """What one conversion has made so far. The int keys are the ids of layers."""

    old_names: set[str]
    rebuilt: dict[tuple[Any, ...], Any] = field(default_factory=dict)
    """A cache of the rebuilt models and wrappers, keyed by everything that they depend on."""
    sources: dict[int, Any] = field(default_factory=dict)
    """The original of each rebuilt model or wrapper."""
    latest: dict[int, Any] = field(default_factory=dict)
    """The new layer that was last used for each old layer."""
    names_given: Counter[int] = field(default_factory=Counter)
    """How many new layers have been named after each old one."""
    copiers: list[copying.Copier] = field(default_factory=list)


@dataclass(frozen=True)
class Rebuilder:
    """Walks a model's graph, and calls a new layer for each old one."""

    replacer: Replacer | None
    """None while walking a part of the model in which nothing is to be replaced."""
    copier: copying.Copier | None
    """None if the layers that are not replaced are shared with the old model."""
    flow: Dataflow | None
    made: _ConversionState

    def with_own_copies(self) -> "Rebuilder":
        copier = copying.Copier(lambda layer: rebuilder.unchanged(layer))
        self.made.copiers.append(copier)
        rebuilder: Rebuilder = replace(self, copier=copier)
        return rebuilder

    def unchanged(self, layer: keras.Layer, inputs: Any = None) -> keras.Layer:
        """The layer or its copy, with nothing replaced in it."""
        return replace(self, replacer=None).layer_for_call(layer, inputs)

    def name_for(self, layer: keras.Layer) -> str:
        """Names a new layer after `layer`. From the second such layer on, a number is appended."""
        self.made.names_given[id(layer)] += 1
        if (number := self.made.names_given[id(layer)]) == 1:
            return layer.name
        name = f"{layer.name}_{number}"
        return self.name_for(layer) if name in self.made.old_names else name

    def layer_for_call(self, layer: Any, inputs: Any, mask: Any = None) -> Any:
        """Returns what the new model calls instead of a layer or an op, for one call of it."""
        if self.replacer and isinstance(layer, keras.Layer) and self.replacer.replaces(layer):
            new = self.replacer.replacement(self, layer, inputs, mask)
        elif parts(layer) is None:
            new = self.copier.copy(layer) if self.copier else layer
        elif is_graph(layer):
            new = self.graph(layer, inputs, mask, nested=True)
        else:
            new = self._wrapper(layer, inputs, mask)
        self.made.latest[id(layer)] = new
        return new

    def _changes(self, layer: Any) -> bool:
        """Whether the layer, or any that the walk reaches in it, is replaced."""
        if not (self.replacer and isinstance(layer, keras.Layer)):
            return False
        return self.replacer.replaces(layer) or any(map(self._changes, parts(layer) or ()))

    def _wrapper(self, layer: Any, inputs: Any, mask: Any) -> keras.Layer:
        old: Any = parts(layer)
        if isinstance(layer, keras.layers.TimeDistributed) and inputs is not None:
            frame = keras.KerasTensor((inputs.shape[0], *inputs.shape[2:]), inputs.dtype)
            if self.flow:
                self.flow.enters(inputs, frame, mask)
            inputs, mask = frame, None
        new, _ = self._chain(old, inputs, mask)
        if not self.copier and all(a is b for a, b in zip(old, new)):
            return layer
        key = id(layer), *map(id, new)
        if key not in self.made.rebuilt:
            new_by_id = dict(zip(map(id, old), new))
            wrapper = copying.recreate(layer, lambda part: new_by_id[id(part)])
            wrapper.name = self.name_for(layer)
            copying.copy_attributes(copying.LAYER_SETTINGS, layer, wrapper)
            self.made.rebuilt[key], self.made.sources[id(wrapper)] = wrapper, layer
        return self.made.rebuilt[key]

    def graph(self, model: Any, inputs: Any, mask: Any, nested: bool = False) -> keras.Model:
        """Rebuilds a model for one call of it. `nested` means that it is a layer of another."""
        own = list(getattr(model, "inputs", None) or ())
        new_inputs = self._inputs(model, own, inputs, mask)
        shapes, changes = [x.shape for x in new_inputs], self._changes(model)
        if nested and not (self.copier or changes) and shapes == [x.shape for x in own]:
            return model
        key = id(model), id(self.copier), *shapes, changes
        if self.flow and changes:
            tensors = new_inputs or keras.tree.flatten(inputs)
            key += (
                *(getattr(x, "shape", None) for x in tensors),
                self.flow.cache_key(model, tensors),
            )
        if key not in self.made.rebuilt:
            is_second_version = nested and self.made.names_given[id(model)]
            rebuilder = self._for_second_version(model) if is_second_version else self
            self.made.rebuilt[key] = rebuilder._rebuilt(model, new_inputs, inputs)
        return self.made.rebuilt[key]

    def _rebuilt(self, model: Any, new_inputs: list[Any], inputs: Any) -> keras.Model:
        if is_functional(model):
            new = self._functional(model, keras.tree.pack_sequence_as(model.input, new_inputs))
            new.name, outputs = self.name_for(model), new.outputs
        else:
            layers, outputs = self._chain(model.layers, new_inputs[0] if new_inputs else inputs)
            new = keras.Sequential([*new_inputs, *layers], name=self.name_for(model))
        subclasses.copy_class(model, new, is_twin=self.flow is not None)
        settings.carry_over(model, new, functools.partial(self._for_attribute, model))
        self.made.sources[id(new)] = model
        if self.flow:
            self.flow.returns(new, [self.flow.of(y).indexed for y in keras.tree.flatten(outputs)])
        return new

    def _for_second_version(self, model: keras.Model) -> "Rebuilder":
        """Returns a `Rebuilder` for a nested model that is rebuilt a second time.

        It makes new copies of all layers, because Keras cannot load two models that share a layer.
        The two versions then no longer share weights. That is allowed only for a twin, because a
        twin is not trained.
        """
        if model.weights and not (self.flow and self.copier):
            remedy = "Leave the sizes in its `Input` open, or give each call a model of its own"
            raise ValueError(
                f"Layer {model.name!r} is a nested model whose calls now differ, and Keras cannot "
                "load two models that share weights. "
                f"{'Pass `share_weights=False`' if self.flow else remedy}."
            )
        return self.with_own_copies()

    def _for_attribute(self, model: keras.Model, held: Any) -> Any:
        """Returns the new counterpart of a layer or variable that is an attribute of `model`."""
        if id(held) in self.made.latest:
            return self.made.latest[id(held)]
        if isinstance(held, keras.Layer):
            return self.layer_for_call(held, None)
        if self.copier:
            raise copying.not_copied(model, f"it has a variable of its own, {held.name!r}")
        return held

    def _inputs(self, model: keras.Model, own: list[Any], inputs: Any, mask: Any) -> list[Any]:
        """New `Input`s like a model's own, fitted to the tensors that it is called on."""
        given, masks = (_one_for_each(own, structure) for structure in (inputs, mask))
        made = []
        for x, outer, outer_mask in zip(own, given, masks):
            layer = unstable.input_layer(x)
            fits = outer is not None and len(outer.shape) == len(x.shape)
            inner = keras.Input(
                batch_shape=self._inner_shape(model, x.shape, outer.shape) if fits else x.shape,
                dtype=x.dtype,
                sparse=x.sparse,
                ragged=x.ragged,
                name=layer.name,
                optional=layer.optional,
            )
            inner.name = x.name
            if self.flow and outer is not None:
                self.flow.enters(outer, inner, outer_mask)
            made.append(inner)
        return made

    def _inner_shape(self, model: keras.Model, own: Any, given: Any) -> tuple[int | None, ...]:
        """Returns the shape for a nested model's new `Input`.

        A known size in `given` replaces a different known size in `own`. If the model's twin needs
        fixed sizes, `given` fills in the unknown sizes of `own` instead.
        """
        if self.flow and any(map(self.flow.needs_sizes, layers_within(model))):
            return tuple(m or n for m, n in zip(own, given))
        return tuple(n if m and n and m != n else m for m, n in zip(own, given))

    def _chain(self, layers: list[Any], x: Any, mask: Any = None) -> tuple[list[Any], Any]:
        """Returns the new layers for a sequence of layers, and the last one's symbolic output."""
        made = []
        for layer in layers:
            made.append(new := self.layer_for_call(layer, x, mask))
            if x is not None:
                # The layer is built and not called, because a call would add a node to it that
                # belongs to a discarded graph.
                with _errors_naming_layer(layer, x):
                    if not new.built:
                        shapes = keras.tree.map_structure(lambda each: each.shape, x)
                        new.build_from_config({"input_shape": shapes})
                    y = new.compute_output_spec(x)
                if self.flow:
                    self.flow.calls(layer, new, (x,), {} if mask is None else {"mask": mask}, y)
                x, mask = y, None
        return made, x

    def _functional(self, model: keras.Model, inputs: Any) -> keras.Model:
        def call(layer: Any, *args: Any, **kwargs: Any) -> Any:
            if len(args) == 2 and [*inspect.signature(layer.call).parameters][1:2] == ["mask"]:
                kwargs["mask"] = args[1]
                args = (args[0],)
            first = None if args else _first_parameter(layer, kwargs)
            x = args[0] if first is None else kwargs[first]
            new = self.layer_for_call(layer, x, kwargs.get("mask"))
            if type(new) is not type(layer):
                # Older Keras records a `mask` even where there is none.
                has_none = all(mask is None for mask in keras.tree.flatten(kwargs.get("mask")))
                if has_none or getattr(layer, "mask_rule", "any") is None:
                    kwargs.pop("mask", None)
                if first is not None:  # the new layer may have another name for its input
                    args = (kwargs.pop(first),)
            with _errors_naming_layer(layer, x):
                outputs = new(*args, **kwargs)
            if self.flow:
                self.flow.calls(layer, new, args, kwargs, outputs)
            return outputs

        # `clone_model` gets a plain model with the same graph. Given `model` itself, it would run
        # the model's constructor and serialise its losses.
        graph = keras.Model(model.input, model.output, name=model.name)
        return keras.models.clone_model(
            graph, inputs, clone_function=lambda layer: layer, call_function=call
        )


def _first_parameter(layer: Any, kwargs: dict[str, Any]) -> str:
    """Returns the name of the input argument, for a layer that is called with keywords only."""
    names = [*inspect.signature(layer.call).parameters, *kwargs]
    return next(name for name in names if name in kwargs)


def _one_for_each(own: list[Any], structure: Any) -> list[Any]:
    """A call's tensors in the order of a model's inputs. A dict may give them by name."""
    if isinstance(structure, dict) and all(x.name in structure for x in own):
        return [structure[x.name] for x in own]
    flat = keras.tree.flatten(structure)
    return flat if len(flat) == len(own) else [None] * len(own)


@contextlib.contextmanager
def _errors_naming_layer(layer: Any, inputs: Any) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the user's own code may raise anything
        shapes = [getattr(x, "shape", None) for x in keras.tree.flatten(inputs)]
        raise ValueError(
            f"Layer {layer.name!r} ({type(layer).__name__}) does not take its inputs in the new "
            f"model, whose shapes are {shapes}. If those have changed, replace this layer too. If "
            f"not, pass `share_weights=True`. The cause: {error}"
        ) from error
