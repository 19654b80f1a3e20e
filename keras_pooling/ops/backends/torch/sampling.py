"""ROI align on torch: a sparse matrix times a dense one, through `embedding_bag`."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn import functional

from keras_pooling.ops.backends.torch import context
from keras_pooling.ops.backends.torch.namespace import TESTED_DEVICES, TorchArrays
from keras_pooling.ops.core.arrays import Array
from keras_pooling.ops.core.context import Mode
from keras_pooling.ops.core.sampling import SamplingArrays

_RESULTS_PER_PIECE = 512
"""The number of results computed at once. They fit in the CPU cache until copied to the output."""


class TorchSampling(TorchArrays, SamplingArrays):
    def matmul(self, a: Array, b: Array) -> Array:
        # Autocast and TF32 would round float32, in the backward pass too, but leave float64 alone.
        device, is_export = self.device.type, self.context.mode is Mode.EXPORTABLE
        if (device == "cuda" and not is_export) or (
            device == "cpu" and torch.is_autocast_enabled(device)
        ):
            return (a.double() @ b.double()).to(a.dtype)
        return a @ b

    def weighted_levels(self, levels: Sequence[Array], cells: Array, weights: Array) -> Array:
        if (
            len(levels) == 1
            or self.host(cells) is None
            or not (cells.numel() and levels[0].numel())
        ):
            return super().weighted_levels(levels, cells, weights)
        return OnLevels.apply(cells.flatten(1, 2), weights.flatten(1, 2), *levels)

    def weighted_rows(self, rows: Array, cells: Array, weights: Array) -> Array:
        plain = not (self.tracing() or self.context.transformed) and self.context.holds_values
        # Apple's GPUs lack `embedding_bag` before torch 2.10.
        if plain and self.context.device in TESTED_DEVICES and rows.numel() and cells.numel():
            return _weighted_rows(rows, cells, weights, self.context.device == "cpu")
        return super().weighted_rows(rows, cells, weights)


class Product(torch.autograd.Function):
    """Adds `weights[i] * rows[sources[i]]` to row `targets[i]` of a result with `count` rows.

    `targets` must be sorted.
    """

    @staticmethod
    def forward(
        ctx: Any,
        rows: torch.Tensor,
        sources: torch.Tensor,
        targets: torch.Tensor,
        weights: torch.Tensor,
        count: int,
    ) -> torch.Tensor:
        ctx.save_for_backward(sources, targets, weights)
        ctx.count = len(rows)
        numbers = torch.arange(count, device=targets.device)
        offsets = torch.searchsorted(targets, numbers)
        rows = rows.detach().contiguous()
        return functional.embedding_bag(
            sources, rows, offsets, mode="sum", per_sample_weights=weights
        )

    @staticmethod
    def backward(ctx: Any, dy: torch.Tensor) -> tuple[Any, ...]:
        sources, targets, weights = ctx.saved_tensors
        return _transposed(dy, sources, targets, weights, ctx.count), None, None, None, None


def _transposed(
    dy: torch.Tensor,
    sources: torch.Tensor,
    targets: torch.Tensor,
    weights: torch.Tensor,
    count: int,
) -> torch.Tensor:
    facts = context.of_call(dy)
    # `embedding_bag` does not support a batch of gradients, as from `vmap` or `is_grads_batched`.
    if facts.transformed or not facts.holds_values:
        terms = dy.index_select(0, targets) * weights[:, None]
        return dy.new_zeros((count, dy.shape[1])).index_add(0, sources, terms)
    sources, order = sources.sort(stable=True)
    return Product.apply(dy, targets[order], sources, weights[order], count)


class OnLevels(torch.autograd.Function):
    """Computes `weighted_levels` on the CPU level by level, which is faster than joining them."""

    @staticmethod
    def forward(ctx: Any, cells: torch.Tensor, weights: torch.Tensor, *levels: Any) -> torch.Tensor:
        (batch, count, taps), ctx.sizes = cells.shape, [x.shape[1] for x in levels]
        samples = torch.arange(batch, device=cells.device).repeat_interleave(count)[:, None]
        cells, weights = cells.view(-1, taps), weights.view(-1, taps)
        y, parts = weights.new_empty((batch * count, levels[0].shape[2])), []
        y.index_fill_(0, (weights[:, 0] <= 0).nonzero()[:, 0], 0)
        for x, first in zip(levels, itertools.accumulate(ctx.sizes, initial=0)):
            own = (weights[:, 0] > 0) & (cells[:, 0] >= first) & (cells[:, 0] < first + x.shape[1])
            targets, rows = own.nonzero()[:, 0], x.detach().flatten(0, 1).contiguous()
            sources, factors = (
                cells[targets] + (samples[targets] * x.shape[1] - first),
                weights[targets],
            )
            parts += [sources, targets, factors]
            for piece in zip(
                *(each.split(_RESULTS_PER_PIECE) for each in (targets, sources, factors))
            ):
                bags = functional.embedding_bag(
                    piece[1], rows, mode="sum", per_sample_weights=piece[2]
                )
                y.index_copy_(0, piece[0], bags)
        ctx.save_for_backward(*parts)
        return y.view(batch, count, -1)

    @staticmethod
    def backward(ctx: Any, dy: torch.Tensor) -> tuple[Any, ...]:
        (batch, count, channels), saved, found = dy.shape, ctx.saved_tensors, []
        dy = dy.reshape(batch * count, channels)
        for level, (size, wanted) in enumerate(zip(ctx.sizes, ctx.needs_input_grad[2:])):
            sources, targets, weights = saved[3 * level : 3 * level + 3]
            matrix = (
                sources.flatten(),
                targets.repeat_interleave(sources.shape[1]),
                weights.flatten(),
            )
            found.append(
                _transposed(dy, *matrix, batch * size).reshape(batch, size, channels)
                if wanted
                else None
            )
        return None, None, *found


def _weighted_rows(
    rows: torch.Tensor, cells: torch.Tensor, weights: torch.Tensor, on_host: bool
) -> torch.Tensor:
    """Computes `weighted_rows` with `embedding_bag`.

    On the CPU, it skips the results whose weights are all 0. On a GPU it computes and then zeroes
    them, because counting them would wait for the device.
    """
    (batch, count, taps), (_, size, channels) = cells.shape, rows.shape
    sources = cells + torch.arange(batch, device=cells.device)[:, None, None] * size
    weighted = weights[:, :, :1] > 0
    sources, weights = sources.flatten(0, 1), weights.flatten(0, 1)
    if on_host:
        (targets,) = weighted.flatten().nonzero(as_tuple=True)
        sources, weights = sources.index_select(0, targets), weights.index_select(0, targets)
    else:
        targets = torch.arange(batch * count, device=cells.device)
    matrix = sources.flatten(), targets.repeat_interleave(taps), weights.flatten()
    y = Product.apply(rows.flatten(0, 1), *matrix, batch * count).view(batch, count, channels)
    return y if on_host else torch.where(weighted, y, 0)
