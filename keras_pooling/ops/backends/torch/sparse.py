"""A sparse matrix times a dense one through `embedding_bag`, with gradients of every order."""

from typing import Any

import torch

from keras_pooling.ops.backends.torch import context


class Product(torch.autograd.Function):
    """Adds `weights[i] * rows[sources[i]]` to row `targets[i]` of `count`. `targets` is sorted."""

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
        return torch.nn.functional.embedding_bag(
            sources, rows, offsets, mode="sum", per_sample_weights=weights
        )

    @staticmethod
    def backward(ctx: Any, dy: torch.Tensor) -> tuple[Any, ...]:
        sources, targets, weights = ctx.saved_tensors
        if not context.of_call(dy).holds_values:  # a batch of gradients, which no bag takes
            terms = dy.index_select(0, targets) * weights[:, None]
            return dy.new_zeros((ctx.count, dy.shape[1])).index_add(0, sources, terms), *[None] * 4
        sources, order = sources.sort(stable=True)
        dx = Product.apply(dy, targets[order], sources, weights[order], ctx.count)
        return dx, None, None, None, None


def weighted_rows(
    rows: torch.Tensor, cells: torch.Tensor, weights: torch.Tensor, on_host: bool
) -> torch.Tensor:
    """Results with no weight are left out on the host. Counting them would wait for a GPU."""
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
