"""The base of the layers that give one value for each window, and the mask that they pass on.

`compute_mask` has to give the mask of one particular call, because a fractional layer draws new
regions for each. So a layer remembers its calls, in a `_Calls`.
"""

import dataclasses
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import keras

from keras_pooling.layers import masking, unstable
from keras_pooling.layers.base import step
from keras_pooling.ops.core.arrays import Array
from keras_pooling.ops.inputs.masks import Pool

_PLACEHOLDER = keras.KerasTensor((), "bool", name="placeholder")
"""A temporary mask for a symbolic output. `_add_to_graph` replaces it with a `CarriedMask`."""
_KERAS_FORGETS_A_GIVEN_MASK = keras.__version__.startswith("3.10.")
"""That version does not give `compute_mask` a mask that was passed as `mask=`, so the layer has to
pool it itself: https://github.com/keras-team/keras/pull/21449"""


class _SymbolicCall(NamedTuple):
    inputs: Any
    mask: Any
    outputs: Any


@dataclasses.dataclass
class _Calls:
    """A layer's record of its calls. Keras would track and save these as layer attributes."""

    symbolic: list[_SymbolicCall] = dataclasses.field(default_factory=list)
    early: _SymbolicCall | None = None
    """The call that `compute_mask` made itself, if it ran before the layer was called."""
    masks_from_keras: list[Any] | None = None
    """During a symbolic call, collects the masks that Keras passes to `compute_mask`."""
    latest_inputs: Callable[[], Any] | None = None
    """A weak reference to the latest call's input, if it had a mask and the windows vary."""
    latest_pool: Any = None
    """The bound op of that call."""


class WindowPooling(masking.PoolingWithMaskRule):
    """A layer that gives one value per window. It takes a mask and passes one on.

    To write a subclass:

    - Set `_keywords`. If the layer takes maxima, set `_keeps_input_dtype` too.
    - Define `_output_sizes` and `_bound`. If the windows have a stride, define `_without_padding`.
    - Define an `__init__` that takes `data_format=None` and `mask_rule`, and passes them on.
    - For each number of spatial axes, add a `@saveable` subclass that sets `rank`.
    - Set `_replaces` only if Keras has a layer of the same name.
    """

    follow_mask = False
    """Whether the windows depend on the mask."""
    _windows_vary = False
    """Whether the windows change between training steps, and between an ensemble's passes."""

    def __init__(self, data_format: str | None, **kwargs: Any) -> None:
        super().__init__(data_format, **kwargs)
        self._calls = _Calls()

    def _bound(self, training: Any) -> Pool:
        """Returns the bound op for this call, usually `bind_op(op, **self._arguments())`."""
        raise NotImplementedError

    def _masked(self, pool: Pool, x: Array, mask: Array) -> Any:
        return pool(x, mask=mask)

    def _without_padding(self, windows: Array, kept: Array) -> Array:
        """Narrows the output mask `windows` to the windows that `mask_rule="unpadded"` keeps.

        `windows` is true for each window with an unmasked cell. `kept` is the input's mask as zeros
        and ones, with all of the input's axes.
        """
        return windows

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        inputs, calls = args[0] if args else kwargs.get("inputs"), self._calls
        if isinstance(inputs, keras.KerasTensor):
            return self._add_to_graph(inputs, args, kwargs)
        outputs = super().__call__(*args, **kwargs)
        if calls.latest_inputs is not None:
            # `call` recorded the input as Keras converted it. Record the caller's own object
            # instead, because that is what the caller will pass to `compute_mask`.
            calls.latest_inputs = weakref.ref(inputs)
        return outputs

    def call(self, inputs: Array, training: Any = None, mask: Array | None = None) -> Any:
        pool, calls = self._bound(training), self._calls
        calls.latest_inputs = calls.latest_pool = None
        with step(training):
            if not self._reads(mask):
                return pool(inputs)
            outputs = self._masked(pool, inputs, masking.spatial_mask(mask))
            if self._windows_vary:
                calls.latest_inputs, calls.latest_pool = weakref.ref(inputs), pool
            if training or _KERAS_FORGETS_A_GIVEN_MASK:
                # In training, the mask is pooled here so that its ops also run inside `step`. Keras
                # does not overwrite a mask that is already attached to an output.
                pooled = self._pooled_mask(pool, inputs, mask)
                masking.with_mask(keras.tree.flatten(outputs)[0], pooled)
        return outputs

    def compute_mask(self, inputs: Any, mask: Any = None) -> Any:
        """The mask of the output for these inputs. Pass it as `mask=` to a later layer."""
        if not self._reads(mask):
            return None
        if isinstance(inputs, keras.KerasTensor):
            pooled = self._symbolic_mask(inputs, mask)
        else:
            pooled = self._pooled_mask(self._pool_of_call(inputs), inputs, mask)
        return (pooled, None) if self.return_indices else pooled

    def _pool_of_call(self, inputs: Array) -> Pool:
        calls = self._calls
        if calls.latest_inputs is not None and calls.latest_inputs() is inputs:
            return calls.latest_pool
        if self._windows_vary and masking.is_training(inputs):
            raise self._regions_differ_error()
        return self._bound(training=False)

    def _regions_differ_error(self) -> Exception:
        return ValueError(
            f"Layer {self.name!r} draws new regions for each call in training, so `compute_mask` "
            "needs the `inputs` and the `mask` of that very call. Call `layer(inputs, mask=mask)`, "
            "and then `layer.compute_mask(inputs, mask)`."
        )

    def _mask_axes(self, mask: Any) -> tuple[int, ...]:
        """Lists the axes of the input that the mask has too."""
        rank, first = masking.rank_of(mask), self._spatial.start
        return tuple(range(rank)) if rank == self.rank + 2 else (0, *range(first, first + rank - 1))

    def _pooled_mask(self, pool: Pool, inputs: Array, mask: Array) -> Array:
        kept = keras.ops.cast(masking.cells(self, inputs, mask), "float32")
        flags = -kept if self._smallest else kept
        found, *_ = keras.tree.flatten(
            self._masked(pool, flags, masking.spatial_mask(mask))
            if self.follow_mask
            else pool(flags)
        )
        windows = found < 0 if self._smallest else found > 0
        if self.mask_rule == "unpadded":
            windows = self._without_padding(windows, kept)
        axes = self._mask_axes(mask)
        return windows[tuple(slice(None) if a in axes else 0 for a in range(self.rank + 2))]

    def _add_to_graph(self, inputs: Any, args: Any, kwargs: Any) -> Any:
        """Calls the layer on a symbolic input.

        The output's mask is made last, because `CarriedMask` needs the output to be in the graph.
        """
        calls = self._calls
        early, calls.early = calls.early, None
        if early and early.inputs is inputs:
            mask = kwargs.get("mask", unstable.symbolic_mask(inputs))
            if early.mask is mask and kwargs.keys() <= {"inputs", "mask"}:
                return early.outputs
            if self._windows_vary:
                raise self._regions_differ_error()
        masks = calls.masks_from_keras = []
        try:
            outputs = super().__call__(*args, **kwargs)
        finally:
            calls.masks_from_keras = None
        mask, values = masks[0] if masks else None, keras.tree.flatten(outputs)[0]
        replaced = _PLACEHOLDER
        if _KERAS_FORGETS_A_GIVEN_MASK and self._reads(kwargs.get("mask")):
            mask, replaced = kwargs["mask"], unstable.symbolic_mask(values)
        if mask is not None:
            carried = masking.CarriedMask(self._mask_axes(mask), is_required=False)(values)
            unstable.replace_symbolic_mask(values, replaced, carried)
        calls.symbolic.append(_SymbolicCall(inputs, mask, outputs))
        return outputs

    def _symbolic_mask(self, inputs: Any, mask: Any) -> Any:
        calls = self._calls
        if calls.masks_from_keras is not None:
            calls.masks_from_keras.append(mask)
            return _PLACEHOLDER
        on_inputs = [call for call in reversed(calls.symbolic) if call.inputs is inputs]
        outputs = next((call.outputs for call in on_inputs if call.mask is mask), None)
        if outputs is None:
            if on_inputs and self._windows_vary:
                raise self._regions_differ_error()
            outputs = self(inputs, mask=mask)
            calls.early = calls.symbolic[-1]
        carried = masking.CarriedMask(self._mask_axes(mask), is_required=True)
        return carried(keras.tree.flatten(outputs)[0])
