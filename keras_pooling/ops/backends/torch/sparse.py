"""A sparse matrix times a dense one through `embedding_bag`, with gradients of every order."""

from typing import Any

import torch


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
        sources, order = sources.sort(stable=True)
        dx = Product.apply(dy, targets[order], sources, weights[order], ctx.count)
        return dx, None, None, None, None


def weighted_rows(rows: torch.Tensor, cells: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    (batch, count, taps), (_, size, channels) = cells.shape, rows.shape
    sources = cells + torch.arange(batch, device=cells.device)[:, None, None] * size
    (targets,) = weights[:, :, 0].flatten().nonzero(as_tuple=True)
    sources, weights = (a.flatten(0, 1).index_select(0, targets) for a in (sources, weights))
    matrix = sources.flatten(), targets.repeat_interleave(taps), weights.flatten()
    return Product.apply(rows.flatten(0, 1), *matrix, batch * count).view(batch, count, channels)
