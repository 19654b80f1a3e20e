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
        numbers = torch.arange(count, dtype=targets.dtype, device=targets.device)
        offsets = torch.searchsorted(targets, numbers, out_int32=True)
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
    count, taps = cells.shape
    targets = torch.arange(count, dtype=cells.dtype, device=cells.device).repeat_interleave(taps)
    return Product.apply(rows, cells.flatten(), targets, weights.flatten(), count)
