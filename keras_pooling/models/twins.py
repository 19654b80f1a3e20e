"""Rebuilds a model with a twin, of stock Keras layers and ops, for each call of a layer of ours."""

from typing import Any, NamedTuple

import keras

from keras_pooling.layers import averaged, stock
from keras_pooling.layers.base import Pooling
from keras_pooling.layers.seeding import Pass, SeededPooling
from keras_pooling.layers.traversal import has_own_call, is_graph, layers_within, overrides
from keras_pooling.models import mask_tracing, rebuilding
from keras_pooling.ops.core import dtypes


def _twin(layer: Pooling, call: stock.Call) -> keras.Layer:
    """Keras's own layer if that computes the same, and otherwise a small model."""
    if overridden := overrides(layer):
        reason = f"it overrides `{'`, `'.join(sorted(overridden))}`"
        raise stock.NoTwin(reason, "Move that code to a layer of its own")
    given = call.inputs[0].dtype if call.inputs else layer.compute_dtype
    result = layer._dtype(keras.KerasTensor((), given))
    masked = call.mask_rank > 1 and layer.supports_masking
    work = _working_type(layer, given, result)
    casts = work != result or not (given in dtypes.FLOATS or layer._twin_takes_integers)
    fits_one_layer = not (masked or casts or layer.return_indices)
    if fits_one_layer and (one := layer._keras_layer(call, layer.dtype_policy)):
        return one
    if not call.inputs:
        raise stock.NoTwin("its input is unknown", stock.NEEDS_AN_INPUT)
    inputs = [keras.Input(batch_shape=x.shape, dtype=x.dtype) for x in call.inputs]
    if masked:
        outputs = layer._masked_stock_ops(call._replace(inputs=inputs))
    else:
        x = _cast(_cast(inputs[0], result if given in dtypes.FLOATS else work), work)
        outputs = _in_stock_ops(layer, call._replace(inputs=[x, *inputs[1:]]))
    y, *indices = keras.tree.flatten(outputs)
    outputs = (_cast(y, result), *indices) if indices else _cast(y, result)
    return keras.Model(inputs[: layer._twin_reads] if len(inputs) > 1 else inputs[0], outputs)


def _working_type(layer: Pooling, given: str, result: str) -> str:
    """Stock pooling takes floats alone, and would round or overflow a sum in 16 bits."""
    if not layer._selects:
        return dtypes.widened(result)
    if given in dtypes.FLOATS or layer._twin_takes_integers:
        return result
    if dtypes.itemsize(given) >= dtypes.itemsize("float32"):
        raise stock.NoTwin(f"Keras's pooling cannot take {given}", "Cast the input to floats first")
    return "float32"


def _in_stock_ops(layer: Pooling, call: stock.Call) -> Any:
    x = call.inputs[0]
    if not layer.return_indices and (one := layer._keras_layer(call, x.dtype)):
        return one(x)
    if None in layer._needed_sizes(x.shape):
        raise stock.NoTwin("its windows depend on a size that is unknown", stock.NEEDS_AN_INPUT)
    return layer._stock_ops(call)


def _cast(x: Any, dtype: str) -> Any:
    return x if x.dtype == dtype else keras.ops.cast(x, dtype)


def _needs_sizes(layer: keras.Layer) -> bool:
    if not isinstance(layer, Pooling) or not layer._needed_sizes((None,) * 5):
        return False
    return layer.return_indices or layer._keras_layer(stock.Call([]), "float32") is None


def _draws(layer: keras.Layer) -> bool:
    return any(isinstance(each, SeededPooling) for each in layers_within(layer))


class _Facts(NamedTuple):
    """What a twin has to know of a symbolic tensor, besides its shape and type."""

    tensor: Any = None
    mask_rank: int = 0
    origin: stock.KnownWindows | None = None


class TwinBuilder(rebuilding.Rebuilder):
    makes_twin = True

    def __init__(self, model: keras.Model, share_weights: bool) -> None:
        super().__init__(share_weights)
        self._makes_masks = mask_tracing.makes_masks(model)
        self._facts: dict[int, _Facts] = {}
        self._twins: dict[tuple[Any, ...], keras.Layer] = {}
        self._origins: dict[int, stock.KnownWindows] = {}
        """The windows of each twin that returns indices, by its id."""
        self._pass: Pass | None = None
        """The pass of an ensemble that is being rebuilt."""

    def _of(self, x: Any) -> _Facts:
        return self._facts.get(id(x), _Facts())

    def replaces(self, layer: keras.Layer) -> bool:
        if isinstance(layer, Pooling | averaged.Averaged):
            return True
        # A custom layer that holds one of ours is "replaced" too, by a refusal.
        opaque = rebuilding.parts(layer) is None
        return opaque and any(isinstance(held, Pooling) for held in layers_within(layer))

    def replacement(self, layer: keras.Layer, inputs: Any, mask: Any) -> keras.Layer:
        try:
            if isinstance(layer, Pooling):
                return self._twin_for_call(layer, inputs, mask)
            if isinstance(layer, averaged.Averaged) and not has_own_call(layer):
                return self._side_by_side(layer, inputs)
            reason = "it calls keras_pooling's layers from code of its own"
            raise stock.NoTwin(reason, "Build it as a Sequential or Functional model")
        except stock.NoTwin as error:
            raise ValueError(
                f"Layer {layer.name!r} ({type(layer).__name__}) has no twin in stock Keras, "
                f"because {error.args[0]}. {error.args[1]}."
            ) from None

    def taken(self, layer: Any, inputs: Any) -> Any:
        """Older Keras refuses a model with an input that nothing reads."""
        count = layer._twin_reads if isinstance(layer, Pooling) and self._replacing else None
        return list(inputs[:count]) if count else inputs

    def _twin_for_call(self, layer: Pooling, inputs: Any, mask: Any) -> keras.Layer:
        tensors = [x for x in keras.tree.flatten(inputs) if x is not None]
        if not tensors and self._makes_masks and layer.supports_masking:
            raise stock.NoTwin("a mask may reach it", "Give the model an `Input`")
        ranks = [self._of(x).mask_rank for x in tensors]
        ranks += [len(each.shape) for each in keras.tree.flatten(mask) if each is not None]
        origin = next(filter(None, (self._of(x).origin for x in tensors)), None)
        seed = layer._fixed_draw(self._pass) if isinstance(layer, SeededPooling) else None
        call = stock.Call(tensors, seed, max(ranks, default=0), origin)
        made = _twin(layer, call)
        if isinstance(made, keras.Model):
            form: Any = [(x.shape, x.dtype) for x in tensors], seed, call.mask_rank, id(origin)
        else:  # one Keras layer serves every call that gives it the same arguments
            form = type(made), {**made.get_config(), "name": None}
        key = id(layer), id(self.copier), repr(form)
        if key not in self._twins:
            made.name, self._twins[key] = self.name_for(layer), made
            made.activity_regularizer = layer.activity_regularizer
            made.trainable = layer.trainable
            if layer.return_indices:
                self._origins[id(made)] = layer._known_windows(call)
        return self._twins[key]

    def _side_by_side(self, layer: averaged.Averaged, inputs: Any) -> keras.Model:
        """The mean of a twin for each pass of an ensemble. They share all that stays the same."""
        if inputs is None:
            raise stock.NoTwin("its input is unknown", stock.NEEDS_AN_INPUT)

        def enter(outer: Any) -> Any:
            inner = keras.Input(batch_shape=outer.shape, dtype=outer.dtype, name=outer.name)
            self.passed_on(outer, inner)
            return inner

        entered, passes, outer_pass = keras.tree.map_structure(enter, inputs), [], self._pass
        for this_pass in layer.each_pass():
            self._pass = this_pass
            passes.append(self._laid_out(layer.model, entered))
        self._pass = outer_pass
        outputs = averaged.mean(passes, lambda dtype: keras.layers.Average(dtype=dtype))
        return keras.Model(entered, outputs, name=self.name_for(layer))

    def _laid_out(self, model: Any, inputs: Any) -> Any:
        """Lays a pass out in the caller's graph, where the passes can share their layers."""
        is_walked = is_graph(model) and not has_own_call(model)
        return (self.graph(model, inputs, None) if is_walked else self.new(model, inputs)).call(
            inputs
        )

    def inner_shape(self, model: keras.Model, own: Any, given: Any) -> tuple[int | None, ...]:
        """A twin may need the sizes that a nested model leaves open."""
        needed = any(map(_needs_sizes, layers_within(model)))
        return tuple(m or n for m, n in zip(own, given)) if needed else tuple(own)

    def variant(self, model: keras.Model, inputs: Any) -> Any:
        shapes = [getattr(x, "shape", None) for x in inputs]
        facts = [(self._of(x).mask_rank, id(self._of(x).origin)) for x in inputs]
        return *shapes, *facts, repr(self._pass) if _draws(model) else None

    def passed_on(self, outer: Any, inner: Any, mask: Any = None) -> None:
        rank = self._of(outer).mask_rank if mask is None else len(mask.shape)
        lost_axes = len(outer.shape) - len(inner.shape)  # a frame of `TimeDistributed` has one less
        self._facts[id(inner)] = _Facts(inner, max(rank - lost_axes, 0), self._of(outer).origin)

    def called(self, layer: Any, new: Any, args: Any, kwargs: Any, outputs: Any) -> None:
        flat = keras.tree.flatten(outputs)
        origins = [self._of(y).origin for y in keras.tree.flatten(self.outputs.get(id(new), flat))]
        if id(new) in self._origins:
            origins = [None, self._origins[id(new)]]
        ranks = self._mask_ranks(layer, (args, kwargs), flat)
        for y, rank, origin in zip(flat, ranks, origins):
            self._facts[id(y)] = _Facts(y, rank, origin)

    def _mask_ranks(self, layer: Any, call: Any, outputs: list[Any]) -> list[int]:
        is_given_one = any(self._of(x).mask_rank for x in keras.tree.flatten(call)) or any(
            x is not None
            for key in call[1]
            if "mask" in key
            for x in keras.tree.flatten(call[1][key])
        )
        if not (is_given_one or (self._makes_masks and mask_tracing.makes_masks(layer))):
            return [0] * len(outputs)
        try:
            return mask_tracing.output_mask_ranks(layer, call, lambda x: self._of(x).mask_rank)
        except Exception:  # a layer that cannot be traced is taken to give a mask
            return [len(y.shape) - 1 for y in outputs]
