"""Follows masks and indices through a model's graph, since a layer's twin depends on both."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras

from keras_pooling.layers.seeding import SeededPooling, current_pass
from keras_pooling.layers.traversal import layers_within
from keras_pooling.models import mask_tracing
from keras_pooling.models.symbolic import IndexedWindows


class Facts(NamedTuple):
    """What a twin must know about a symbolic tensor, beyond its shape and type."""

    mask_rank: int = 0
    """The number of axes of its mask, or 0 if it has none."""
    indexed: IndexedWindows | None = None
    """If the tensor holds indices straight from a pooling layer, the windows of that layer."""


class Dataflow:
    def __init__(self, model: keras.Model, needs_sizes: Callable[[keras.Layer], bool]) -> None:
        self.has_masks, self.needs_sizes = mask_tracing.makes_masks(model), needs_sizes
        self._facts: dict[int, tuple[Any, Facts]] = {}
        """Keyed by a tensor's id. The tensor is stored too, so that Python cannot reuse its id."""
        self._returned: dict[int, Sequence[IndexedWindows | None]] = {}

    def of(self, x: Any) -> Facts:
        return self._facts.get(id(x), (x, Facts()))[1]

    def of_call(self, inputs: Sequence[Any], mask: Any) -> Facts:
        """The facts of all of a call's inputs together."""
        ranks = [self.of(x).mask_rank for x in inputs]
        ranks += [len(each.shape) for each in keras.tree.flatten(mask) if each is not None]
        indexed = next(filter(None, (self.of(x).indexed for x in inputs)), None)
        return Facts(max(ranks, default=0), indexed)

    def cache_key(self, layer: keras.Layer, inputs: Sequence[Any], mask: Any = None) -> Any:
        """Returns everything that the twin of a layer or model depends on, except input shapes."""
        draws = [
            each._fixed_draw(current_pass.get())
            for each in layers_within(layer)
            if isinstance(each, SeededPooling)
        ]
        facts = [*map(self.of, inputs), self.of_call([], mask)]
        return *draws, *((each.mask_rank, id(each.indexed)) for each in facts)

    def enters(self, outer: Any, inner: Any, mask: Any = None) -> None:
        """Records that the input `inner` of a nested model receives the tensor `outer`."""
        rank = self.of(outer).mask_rank if mask is None else len(mask.shape)
        # Inside `TimeDistributed`, the inner tensor lacks the time axis.
        lost_axes = len(outer.shape) - len(inner.shape)
        self._facts[id(inner)] = inner, Facts(max(rank - lost_axes, 0), self.of(outer).indexed)

    def returns(self, new: keras.Layer, indexed: Sequence[IndexedWindows | None]) -> None:
        """Records which outputs of a twin or a rebuilt model are indices."""
        self._returned[id(new)] = indexed

    def calls(self, layer: Any, new: Any, args: Any, kwargs: Any, outputs: Any) -> None:
        """Records the facts of the outputs of a call to `new`, which replaces `layer`."""
        flat = keras.tree.flatten(outputs)
        ranks = self._mask_ranks(layer, args, kwargs, flat)
        for y, rank, indexed in zip(flat, ranks, self._returned.get(id(new), [None] * len(flat))):
            self._facts[id(y)] = y, Facts(rank, indexed)

    def _mask_ranks(self, layer: Any, args: Any, kwargs: Any, outputs: list[Any]) -> list[int]:
        masks = keras.tree.flatten([value for key, value in kwargs.items() if "mask" in key])
        is_given_one = any(mask is not None for mask in masks) or any(
            self.of(x).mask_rank for x in keras.tree.flatten((args, kwargs))
        )
        if not (is_given_one or (self.has_masks and mask_tracing.makes_masks(layer))):
            return [0] * len(outputs)
        try:
            return mask_tracing.output_mask_ranks(
                layer, (args, kwargs), lambda x: self.of(x).mask_rank
            )
        except Exception:  # If the layer cannot be traced, assume that each output has a mask.
            return [len(y.shape) - 1 for y in outputs]
