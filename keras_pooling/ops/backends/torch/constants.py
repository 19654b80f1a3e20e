"""Keeps tables and other constants on a GPU, so that a warm step uploads nothing."""

import numpy as np
import torch

from keras_pooling.ops.core import caching

_captured: dict[int, torch.Tensor] = {}
"""Those that a CUDA graph may read. Nothing tells when the graph goes, so they stay for good."""


def on_device(x: np.ndarray, dtype: str | None, device: torch.device) -> torch.Tensor:
    """The result is shared, and must never be changed or given to the caller of an op."""
    kept = _uploaded(x.tobytes(), x.shape, x.dtype, dtype, device)
    if kept.is_cuda and torch.cuda.is_current_stream_capturing():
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
