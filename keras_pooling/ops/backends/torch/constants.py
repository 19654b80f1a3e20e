"""Caches tables and other constants on a GPU, so that later steps upload nothing."""

import numpy as np
import torch

from keras_pooling.ops.core import caching

_captured: dict[int, torch.Tensor] = {}
"""Constants that a CUDA graph may read. They are never freed, as its lifetime is unknown."""


def is_capturing() -> bool:
    """Whether work on the current stream is being recorded in a CUDA graph instead of run."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def host_tensor(x: np.ndarray, device: torch.device) -> torch.Tensor:
    """Converts a table to a CPU tensor. For CUDA it is pinned, so `upload` does not block."""
    with torch.inference_mode(False):  # autograd cannot save an inference tensor for backward
        table = torch.from_numpy(x)
        return table.pin_memory() if device.type == "cuda" else table


def upload(table: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Uploads a table for one use, on the current stream."""
    return table.to(device, non_blocking=device.type == "cuda")


def on_device(x: np.ndarray, dtype: str | None, device: torch.device) -> torch.Tensor:
    """Returns a cached copy of `x` on `device`. Never modify it or return it to an op's caller."""
    kept = _uploaded(x.tobytes(), x.shape, x.dtype, dtype, device)
    if is_capturing():
        _captured[id(kept)] = kept
    return kept


@caching.cached(lambda kept: 2 * kept.nbytes)
def _uploaded(
    content: bytes, shape: tuple[int, ...], given: np.dtype, dtype: str | None, device: torch.device
) -> torch.Tensor:
    """Uploads a constant and waits for the copy to finish, so that any stream may read it."""
    with torch.inference_mode(False):  # autograd cannot save an inference tensor for backward
        x = torch.tensor(np.frombuffer(content, given).reshape(shape), device="cpu")
        return x.to(getattr(torch, dtype) if dtype else x.dtype).to(device)
