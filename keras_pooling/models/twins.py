"""Makes a twin for each call of one of our layers, from only Keras's own layers and ops."""

from collections.abc import Sequence
from typing import Any

import keras

from keras_pooling import layers
from keras_pooling.layers import averaged, seeding
from keras_pooling.layers.base import Pooling
from keras_pooling.layers.masking import WholePooling
from keras_pooling.layers.regular import AveragePooling
from keras_pooling.layers.traversal import (
    has_own_call,
    is_graph,
    layers_within,
    library_class,
    overrides,
)
from keras_pooling.layers.windowed import WindowPooling
from keras_pooling.models import copying, dataflow, rebuilding, symbolic
from keras_pooling.models.symbolic import IndexedWindows, NoTwin
from keras_pooling.ops import backends
from keras_pooling.ops.core import dtypes


def _twin(
    layer: Pooling, inputs: Sequence[Any], facts: dataflow.Facts
) -> tuple[keras.Layer, IndexedWindows | None]:
    """Returns a layer's twin, and the windows that its indices point into if it returns indices.

    The twin is one Keras layer if possible, and otherwise a small model. `inputs` is empty if the
    model has no `Input`.
    """
    if overridden := overrides(layer):
        reason = f"it overrides `{'`, `'.join(sorted(overridden))}`"
        raise NoTwin(reason, "Move that code to a layer of its own")
    if not inputs:
        if not (isinstance(layer, WindowPooling | WholePooling) and layer.built):
            raise symbolic.needs_sizes("its input is unknown")
        inputs = [keras.KerasTensor((None,) * (layer.rank + 2), layer.compute_dtype)]
    x, *others = inputs = [keras.Input(batch_shape=x.shape, dtype=x.dtype) for x in inputs]
    tracer = symbolic.Tracer(facts.indexed)
    # Keras's layers would misread a mask that has only the batch axis, and they cannot take maxima
    # of integers.
    suits_keras = facts.mask_rank != 1 and (
        x.dtype in dtypes.FLOATS or not layer._keeps_input_dtype
    )
    # They cannot skip NaN either.
    suits_keras = suits_keras and getattr(layer, "propagate_nans", True)
    if isinstance(layer, AveragePooling):
        suits_keras = suits_keras and not symbolic.keras_miscounts(layer.padding, layer.pool_size)
    if facts.mask_rank > 1 and layer.supports_masking:
        outputs = _masked_mean(layer, x)
    elif suits_keras and layer._equals_keras:
        outputs = _by_keras_layer(layer, x)
    else:
        x = _cast(x, layer._dtype(x)) if x.dtype in dtypes.FLOATS else x
        with backends.symbolic(tracer):
            outputs = layer.call([x, *others] if others else x)
    if others:  # older Keras refuses an input that nothing reads, such as unpooling's `like`
        identity = keras.layers.Identity(dtype=dtypes.averaged(outputs.dtype))
        outputs, *_ = identity([outputs, *others])
    model = keras.Model(inputs if others else inputs[0], outputs)
    _, *operations = model.operations
    is_one_layer = len(operations) == 1 and "Pooling" in type(operations[0]).__name__
    return copying.recreate(operations[0]) if is_one_layer else model, tracer.returned


def _cast(x: Any, dtype: str) -> Any:
    return x if x.dtype == dtype else keras.ops.cast(x, dtype)


def _by_keras_layer(layer: Pooling, x: Any) -> Any:
    """Calls Keras's layer of the same name.

    A 16-bit average is computed in float32, because its sum would round or overflow in 16 bits.
    """
    result_dtype = layer._dtype(x)
    work_dtype = result_dtype if layer._keeps_input_dtype else dtypes.widened(result_dtype)
    keras_layer = copying.as_class(getattr(keras.layers, library_class(layer).__name__), layer)
    keras_layer.dtype_policy = (
        layer.dtype_policy if work_dtype == layer.compute_dtype else work_dtype
    )
    if not (x.dtype in dtypes.FLOATS and work_dtype == result_dtype):
        x = _cast(_cast(x, result_dtype), work_dtype)
    return _cast(keras_layer(x), result_dtype)


def _masked_mean(layer: Any, x: Any) -> Any:
    """Averages the unmasked steps with `GlobalAveragePooling1D`, or raises `NoTwin`.

    That is the only pooling layer of Keras's that applies a mask.
    """
    is_mean = getattr(layer, "_modes", None) == ("mean",) and not layer.weights
    is_mean = is_mean or isinstance(layer, layers.GlobalAveragePooling1D)
    if not (is_mean and x.dtype in dtypes.FLOATS and getattr(layer, "propagate_nans", True)):
        reason = "it is given a mask, which Keras's layers can neither apply here nor pass on"
        raise NoTwin(reason, "Export the model as it is, or build it without the mask")
    result_dtype, keepdims = layer._dtype(x), getattr(layer, "keepdims", False)
    # The cast is left to the layer's `dtype`, because `keras.ops.cast` would drop the mask.
    y = keras.layers.GlobalAveragePooling1D(
        layer.data_format, keepdims, dtype=dtypes.widened(result_dtype)
    )(x)
    # Keras's layer gives NaN for a sample whose steps are all masked. Ours gives 0.
    return _cast(keras.ops.where(keras.ops.equal(y, y), y, 0), result_dtype)


def needs_sizes(layer: keras.Layer) -> bool:
    """Whether a layer is one of ours that has no twin at unknown sizes."""
    try:
        return isinstance(layer, Pooling) and not _twin(layer, [], dataflow.Facts())
    except NoTwin:
        return True


class TwinReplacer:
    """The `Replacer` of `to_keras`."""

    def __init__(self, flow: dataflow.Dataflow) -> None:
        self._flow = flow
        self._twins: dict[tuple[Any, ...], keras.Layer] = {}

    def replaces(self, layer: keras.Layer) -> bool:
        if isinstance(layer, Pooling | averaged.Averaged):
            return True
        # A custom layer that holds one of ours counts too, so that `replacement` raises for it.
        is_custom = rebuilding.parts(layer) is None
        return is_custom and any(isinstance(held, Pooling) for held in layers_within(layer))

    def replacement(
        self, rebuilder: rebuilding.Rebuilder, layer: keras.Layer, inputs: Any, mask: Any
    ) -> keras.Layer:
        try:
            if isinstance(layer, Pooling):
                return self._of_layer(rebuilder, layer, inputs, mask)
            if isinstance(layer, averaged.Averaged) and not has_own_call(layer):
                return self._of_ensemble(rebuilder, layer, inputs)
            reason = "it calls keras_pooling's layers from code of its own"
            raise NoTwin(reason, "Build it as a Sequential or Functional model")
        except NoTwin as error:
            raise ValueError(
                f"Layer {layer.name!r} ({type(layer).__name__}) has no twin in Keras's own layers, "
                f"because {error.args[0]}. {error.args[1]}."
            ) from None

    def _of_layer(
        self, rebuilder: rebuilding.Rebuilder, layer: Pooling, inputs: Any, mask: Any
    ) -> keras.Layer:
        tensors = [x for x in keras.tree.flatten(inputs) if x is not None]
        if not tensors and self._flow.has_masks and layer.supports_masking:
            raise NoTwin("a mask may reach it", "Give the model an `Input`")
        facts = self._flow.of_call(tensors, mask)
        twin, indexed = _twin(layer, tensors, facts)
        form: Any
        if isinstance(twin, keras.Model):
            form = [(x.shape, x.dtype) for x in tensors], self._flow.cache_key(layer, tensors, mask)
        else:  # one Keras layer serves every call that gives it the same arguments
            form = type(twin), {**twin.get_config(), "name": None}
        key = id(layer), id(rebuilder.copier), repr(form)
        if key not in self._twins:
            twin.name, self._twins[key] = rebuilder.name_for(layer), twin
            copying.copy_attributes(("activity_regularizer", "trainable"), layer, twin)
            if indexed:
                self._flow.returns(twin, [None, indexed])
        return self._twins[key]

    def _of_ensemble(
        self, rebuilder: rebuilding.Rebuilder, layer: averaged.Averaged, inputs: Any
    ) -> keras.Model:
        """Averages one twin per pass. They are all in one graph, so that they can share layers."""
        if inputs is None:
            raise symbolic.needs_sizes("its input is unknown")

        def enter(outer: Any) -> Any:
            inner = keras.Input(batch_shape=outer.shape, dtype=outer.dtype, name=outer.name)
            self._flow.enters(outer, inner)
            return inner

        inner_inputs, passes = keras.tree.map_structure(enter, inputs), []
        for this_pass in layer.each_pass():
            with seeding.pass_scope(this_pass):
                if is_graph(layer.model) and not has_own_call(layer.model):
                    twin = rebuilder.graph(layer.model, inner_inputs, None)
                else:
                    twin = rebuilder.layer_for_call(layer.model, inner_inputs)
            passes.append(twin.call(inner_inputs))
        outputs = averaged.mean(passes, lambda dtype: keras.layers.Average(dtype=dtype))
        return keras.Model(inner_inputs, outputs, name=rebuilder.name_for(layer))
