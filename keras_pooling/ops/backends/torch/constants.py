"""Keeps tables and other constants on a GPU, so that a warm step uploads nothing."""

import numpy as np
import torch

from keras_pooling.ops.core import caching

_captured: dict[int, torch.Tensor] = {}
"""Those that a CUDA graph may read. Nothing tells when the graph goes, so they stay for good."""


def is_capturing() -> bool:
    """Whether work on the current stream is being recorded in a CUDA graph instead of run."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def ready_to_send(x: np.ndarray, device: torch.device) -> torch.Tensor:
    """A table in the host's memory, which is pinned if that lets `sent` return at once."""
    with torch.inference_mode(False):  # or no backward pass could keep it
        table = torch.from_numpy(x)
        return table.pin_memory() if device.type == "cuda" else table


def sent(table: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Uploads a table for one use, on the current stream."""
    return table.to(device, non_blocking=device.type == "cuda")


def on_device(x: np.ndarray, dtype: str | None, device: torch.device) -> torch.Tensor:
    """The result is shared, and must never be changed or given to the caller of an op."""
    kept = _uploaded(x.tobytes(), x.shape, x.dtype, dtype, device)
    if is_capturing():
        _captured[id(kept)] = kept
    return kept


@caching.cached(lambda kept: 2 * kept.nbytes)
def _uploaded(
    content: bytes, shape: tuple[int, ...], given: np.dtype, dtype: str | None, device: torch.device
) -> torch.Tensor:
    """It waits for the upload, so that any stream may read the result."""
    with torch.inference_mode(False):  # or no backward pass could keep it
        x = torch.tensor(np.frombuffer(content, given).reshape(shape), device="cpu")
        return x.to(getattr(torch, dtype) if dtype else x.dtype).to(device)
