"""Converts whole models between Keras's pooling layers and ours."""

from typing import Any

import keras

from keras_pooling import layers
from keras_pooling.layers import (
    averaged,
    blur,
    channel,
    fractional,
    global_pooling,
    pyramid,
    regular,
    unpool,
)
from keras_pooling.layers.base import Pooling
from keras_pooling.models import counterparts, twins
from keras_pooling.models.rebuilding import Rebuilder, layers_within, mask_of
from keras_pooling.models.twins import Box
from keras_pooling.ops.core import dtypes

_OURS = {
    getattr(keras.layers, name): getattr(layers, name)
    for kind in ("Max", "Average", "AdaptiveMax", "AdaptiveAverage")
    for name in (f"{kind}Pooling{rank}D" for rank in (1, 2, 3))
    if hasattr(keras.layers, name)
}
"""Keras's classes, and ours of the same name. Older versions have no adaptive ones."""


def from_keras(model: keras.Model) -> keras.Model:
    """A copy of a model, with Keras's max, average and adaptive pooling layers replaced by ours.

    Names and weights are kept, so the model's weights files still load. Unlike Keras's layers, ours
    respect a mask in 1-D.

    Args:
        model: A Sequential or Functional model, which is left as it was. It may hold nested models
            and wrapped layers.

    Returns:
        The new model, compiled as the old one was but with a fresh optimizer.

    Example:
        >>> import keras, keras_pooling
        >>> model = keras.Sequential([keras.Input((8, 8, 3)), keras.layers.MaxPooling2D()])
        >>> type(keras_pooling.from_keras(model).layers[0]).__module__
        'keras_pooling.layers.regular'
    """
    return _FromKeras().rebuild(model)


def to_keras(model: keras.Model) -> keras.Model:
    """A model's twin for inference, of stock Keras layers and ops alone.

    It predicts the same for finite input, loads where this package is not installed, and converts
    wherever Keras's own layers do. A layer that Keras has becomes that layer; any other becomes a
    small nested model of the same name, which needs known sizes and no mask.

    Args:
        model: A Sequential or Functional model, which is left as it was. It may hold nested models
            and wrapped layers.

    Returns:
        The twin, with a copy of the weights. Fractional regions are those of `predict`.

    Example:
        >>> import keras, keras_pooling
        >>> pooling = keras_pooling.layers.FractionalMaxPooling2D(1.5)
        >>> twin = keras_pooling.to_keras(keras.Sequential([keras.Input((9, 9, 3)), pooling]))
        >>> twin.output_shape
        (None, 6, 6, 3)
    """
    return _ToKeras().rebuild(model)


class _FromKeras(Rebuilder):
    def replacement(self, layer: keras.Layer, inputs: Any, name: str) -> keras.Layer | None:
        ours = _OURS.get(type(layer))
        return ours and ours.from_config(layer.get_config())


def _no_twin(layer: keras.Layer, reason: str, remedy: str) -> ValueError:
    return ValueError(
        f"Layer {layer.name!r} ({type(layer).__name__}) has no twin in stock Keras, because "
        f"{reason}. {remedy}."
    )


class _ToKeras(Rebuilder):
    def __init__(self) -> None:
        super().__init__()
        self._boxes: dict[int, tuple[Any, Box]] = {}
        """By a symbolic tensor's id: the tensor, and the windows whose indices it holds."""
        self._masked: dict[int, Any] = {}
        """The inputs of nested models that are called with a mask."""
        self._draw = 0
        """That of the fractional layers. It is another in each pass of an ensemble."""

    def carry(self, old: Any, new: Any) -> None:
        if id(old) in self._boxes:
            self._boxes[id(new)] = new, self._boxes[id(old)][1]
        if mask_of(old) is not None or id(old) in self._masked:
            self._masked[id(new)] = new

    def check_mask(self, layer: keras.Layer) -> None:
        if isinstance(layer, Pooling) and layer.supports_masking:
            remedy = "Export the model as it is, or build it without the mask"
            raise _no_twin(layer, "it is given a mask, which Keras's pooling ignores", remedy)

    def copy(self, layer: Any) -> Any:
        if any(isinstance(held, Pooling) for held in layers_within(layer)):
            remedy = "Build it as a Sequential or Functional model"
            raise _no_twin(layer, "it calls keras_pooling's layers from code of its own", remedy)
        return super().copy(layer)

    def replacement(self, layer: keras.Layer, inputs: Any, name: str) -> keras.Layer | None:
        if isinstance(layer, averaged.Averaged):
            return self._side_by_side(layer, inputs, name)
        if not isinstance(layer, Pooling):
            return None
        if not type(layer).call.__module__.startswith("keras_pooling."):
            raise _no_twin(layer, "it overrides `call`", "Move that code to a layer of its own")
        tensors = [x for x in keras.tree.flatten(inputs) if x is not None]
        if any(mask_of(x) is not None or id(x) in self._masked for x in tensors):
            self.check_mask(layer)
        floating = all(x.dtype in dtypes.FLOATS for x in tensors[:1])
        fits = floating or isinstance(layer, global_pooling.GlobalMaxPooling)
        if fits and (stock := counterparts.stock_layer(layer, inputs, name, self._draw)):
            return stock
        if not tensors or None in counterparts.needed_sizes(layer, tensors):
            remedy = "Give the model an `Input` with fixed sizes"
            raise _no_twin(layer, "its windows depend on a size that is unknown", remedy)
        entered = [self._entered(x) for x in tensors]
        outputs = self._twin(layer, *entered)
        return keras.Model(entered if len(entered) > 1 else entered[0], outputs, name=name)

    def _side_by_side(self, layer: averaged.Averaged, inputs: Any, name: str) -> keras.Model:
        """The mean of a twin for each pass of an ensemble. They share all that stays the same."""
        if inputs is None:
            raise _no_twin(layer, "its input's sizes are unknown", "Give the model an `Input`")
        parts = [list(layers_within(part)) for part in getattr(layer.model, "layers", ())]
        varying = {id(layer.model)}
        for within in parts:
            if any(isinstance(held, fractional.FractionalPooling) for held in within):
                varying.update(map(id, within))
        entered = keras.tree.map_structure(lambda x: self._entered(x, x.name), inputs)
        passes, outer = [], self._draw
        for self._draw in layer.draws:
            self._made = {key: made for key, made in self._made.items() if key[0] not in varying}
            # `call` lays a pass out in this graph: Keras cannot load a layer that two models share.
            passes.append(self._new(layer.model, entered).call(entered))
        self._draw = outer
        outputs = averaged.mean(passes, lambda dtype: keras.layers.Average(dtype=dtype))
        return keras.Model(entered, outputs, name=name)

    def _twin(self, layer: Any, x: Any, *others: Any) -> Any:
        """Stock pooling takes floats alone, and rounds sums in 16 bits."""
        dtype = layer._dtype(x)
        if x.dtype in dtypes.FLOATS or not layer._selects:
            x = _cast(_cast(x, dtype), dtype if layer._selects else dtypes.widened(dtype))
        elif dtypes.itemsize(dtype) < dtypes.itemsize("float32"):
            x = _cast(x, "float32")
        else:
            remedy = "Cast the input to floats first"
            raise _no_twin(layer, f"Keras's pooling cannot take {dtype}", remedy)
        kind = "Max" if layer._selects else "Average"
        if isinstance(layer, unpool.MaxUnpooling):
            return _cast(self._unpooled(layer, x, *others), dtype)
        if isinstance(layer, pyramid.SpatialPyramidPooling):
            return _cast(counterparts.as_pyramid(layer, x, kind), dtype)
        if isinstance(layer, global_pooling.GlobalPooling):
            return _cast(counterparts.globally(layer, x), dtype)
        if isinstance(layer, blur.BlurPooling):
            return _cast(twins.blurred(x, layer._spatial.start, layer._rules()), dtype)
        box = counterparts.box_of(layer, x.shape, self._draw)
        if layer.return_indices:
            y, indices = twins.with_indices(x, box)
            self._boxes[id(indices)] = indices, box
            return _cast(y, dtype), indices
        if isinstance(layer, channel.ChannelPooling):
            return _cast(twins.across_channels(x, box, kind), dtype)
        if isinstance(layer, regular.LpPooling):
            return _cast(twins.norms(x, box, layer.p), dtype)
        return _cast(twins.pooled(x, box, kind, x.dtype), dtype)

    def _unpooled(self, layer: Any, values: Any, indices: Any, like: Any = None) -> Any:
        sizes = layer.output_size or like.shape[layer._spatial]
        _, box = self._boxes.get(id(indices), (None, None))
        box = box if box and box.windows.input_sizes == sizes else None
        if box is None and values.shape[0] is None:
            reason = "its indices do not come straight from the pooling that it undoes"
            raise _no_twin(layer, reason, "Give the model an `Input` with a fixed `batch_size`")
        return twins.unpooled(values, indices, sizes, layer._spatial.start, box)


def _cast(x: Any, dtype: str) -> Any:
    return x if x.dtype == dtype else keras.ops.cast(x, dtype)
