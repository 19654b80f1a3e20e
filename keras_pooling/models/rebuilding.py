"""Builds a model anew with some of its layers replaced, and a copy of every other."""

from collections.abc import Iterator, Mapping
from typing import Any

import keras

from keras_pooling.layers.averaged import Averaged
from keras_pooling.ops.core.arguments import refusal

_Functional = type(keras.Model(_probe := keras.Input(()), _probe))
"""Keras does not export this class."""


def layers_within(layer: keras.Layer) -> Iterator[keras.Layer]:
    """The layer and, at any depth, those that it holds."""
    seen: set[int] = set()
    waiting: list[Any] = [layer]
    while waiting:  # `keras.tree` would fail to sort the keys of a compiled model's dicts
        current = waiting.pop()
        if id(current) in seen:
            continue
        seen.add(id(current))
        if isinstance(current, keras.Layer):
            yield current
            waiting += [*vars(current).values(), *getattr(current, "layers", ())]
        elif isinstance(current, Mapping | list | tuple):
            waiting += current.values() if isinstance(current, Mapping) else current


def mask_of(x: Any) -> Any:
    """A symbolic tensor's mask, from the attribute that Keras's guide to masking names."""
    return getattr(x, "_keras_mask", None)


def _like(x: keras.KerasTensor, name: str | None = None) -> keras.KerasTensor:
    return keras.Input(batch_shape=x.shape, dtype=x.dtype, sparse=x.sparse, name=name)


class Rebuilder:
    """Walks a model's graph. A subclass says what stands in for a layer."""

    def __init__(self) -> None:
        self._made: dict[tuple[int, str | None], Any] = {}
        """By the old layer's id and, if they matter, its inputs' shapes."""
        self._copies: list[tuple[Any, Any]] = []
        self._names: dict[int, int] = {}

    def replacement(self, layer: keras.Layer, inputs: Any, name: str) -> keras.Layer | None:
        """What to call on the symbolic `inputs`, which are None if unknown; or None to copy."""
        raise NotImplementedError

    def carry(self, old: Any, new: Any) -> None:
        """Hears that the symbolic tensor `old` goes by `new` inside or outside a nested model."""

    def check_mask(self, layer: keras.Layer) -> None:
        """Hears that a layer is given a mask, and raises if its replacement could not take one."""

    def rebuild(self, model: keras.Model) -> keras.Model:
        if not isinstance(model, keras.Sequential | _Functional):
            rule = (
                "must be a Sequential or Functional model. For a subclassed model, pass "
                "`keras.Model(x, model.call(x))` with a `keras.Input` as `x`"
            )
            raise refusal("model", rule, model, TypeError)
        made = self._new(model, None)
        for old, new in self._copies:
            new.set_weights(old.get_weights())
            for layer in layers_within(new):
                if hasattr(layer, "finalize_state") and layer.built:  # `Normalization`
                    layer.finalize_state()
        if model.compiled and not made.compiled:
            made.compile_from_config(model.get_compile_config())
        return made

    def _new(self, layer: Any, inputs: Any) -> Any:
        """A layer that is shared stays so, unless its replacement depends on the inputs' shapes."""
        shapes = str([getattr(x, "shape", None) for x in keras.tree.flatten(inputs)])
        if made := self._made.get((id(layer), None)) or self._made.get((id(layer), shapes)):
            return made
        uses = self._names[id(layer)] = self._names.get(id(layer), 0) + 1
        name = layer.name if uses == 1 else f"{layer.name}_{uses}"
        if isinstance(layer, keras.Layer) and (made := self.replacement(layer, inputs, name)):
            self._made[id(layer), shapes if isinstance(made, keras.Model) else None] = made
            return made
        if isinstance(layer, keras.Sequential):
            made = self._sequential(layer, inputs, name)
        elif isinstance(layer, _Functional):
            made = self._functional(layer, inputs, name)
        elif isinstance(layer, keras.layers.TimeDistributed):
            frame = None
            if inputs is not None:
                frame = keras.KerasTensor((inputs.shape[0], *inputs.shape[2:]), inputs.dtype)
            options = {key: value for key, value in layer.get_config().items() if key != "layer"}
            made = type(layer)(self._new(layer.layer, frame), **options | {"name": name})
        elif isinstance(layer, Averaged):
            made = Averaged(self._new(layer.model, inputs), layer.passes, layer.seed, name=name)
        elif isinstance(layer, keras.layers.Pipeline):
            made = type(layer)(self._chain(layer.layers, inputs), name=name)
        else:
            self._made[id(layer), None] = made = self.copy(layer)
            return made
        self._made[id(layer), shapes] = made
        return made

    def copy(self, layer: Any) -> Any:
        made = type(layer).from_config(layer.get_config())
        if isinstance(layer, keras.Layer) and layer.weights:
            if not made.built:
                made.build_from_config(layer.get_build_config() or {})
            self._copies.append((layer, made))
        return made

    def _entered(self, outer: Any, name: str | None = None) -> keras.KerasTensor:
        inner = _like(outer, name)
        self.carry(outer, inner)
        return inner

    def _chain(self, layers: list[keras.Layer], x: Any) -> list[keras.Layer]:
        made = []
        for layer in layers:
            made.append(new := self._new(layer, x))
            if x is not None:  # a call would leave a node behind, in a graph that is thrown away
                y, mask = new.compute_output_spec(x), mask_of(x)
                if new.supports_masking and isinstance(y, keras.KerasTensor):
                    y._keras_mask = new.compute_mask(x, mask)
                x = y
        return made

    def _sequential(self, model: keras.Sequential, inputs: Any, name: str) -> keras.Model:
        own = getattr(model, "inputs", None)
        x = own[0] if inputs is None and own else inputs
        layers = self._chain(model.layers, x)
        first = [_like(x, own[0].name if own else None)] if isinstance(x, keras.KerasTensor) else []
        return keras.Sequential([*first, *layers], name=name)

    def _functional(self, model: keras.Model, inputs: Any, name: str) -> keras.Model:
        def call(layer: Any, *args: Any, **kwargs: Any) -> Any:
            if any(mask is not None for mask in keras.tree.flatten(kwargs.get("mask"))):
                self.check_mask(layer)
            new = self._new(layer, args[0] if args else next(iter(kwargs.values())))
            if isinstance(new, keras.Model) and not isinstance(layer, keras.Model):
                kwargs.pop("mask", None)
            outputs = new(*args, **kwargs)
            if isinstance(new, _Functional):
                for inner, outer in zip(new.outputs, keras.tree.flatten(outputs)):
                    self.carry(inner, outer)
            return outputs

        tensors = None
        if inputs is not None:
            given = zip(keras.tree.flatten(inputs), model.inputs)
            flat = [self._entered(outer, own.name) for outer, own in given]
            tensors = keras.tree.pack_sequence_as(model.input, flat)
        made = keras.models.clone_model(
            model, tensors, clone_function=lambda layer: layer, call_function=call
        )
        made.name = name
        return made
