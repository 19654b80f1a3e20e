"""Every part of torch that we need and that torch does not promise to keep.

Once one is gone, only `recording` and `transformed` are still asked, and give the safe answer.
"""

import contextlib
from typing import Any

import torch

from keras_pooling.ops.backends import probing


def _recording() -> bool:
    keys = torch._C._TorchDispatchModeKey
    return any(torch._C._get_dispatch_mode(key) is not None for key in (keys.FAKE, keys.PROXY))


def recording() -> bool:
    """Whether ops are being faked or recorded, as by `make_fx`."""
    return not obstacle() and torch._C._len_torch_dispatch_stack() > 0 and _recording()


def transformed() -> bool:
    """Whether a `torch.func` transform may be running."""
    return bool(obstacle()) or torch._C._are_functorch_transforms_active()


def is_batched_gradient(x: torch.Tensor) -> bool:
    """Whether `x` comes from `is_grads_batched`, and so has no memory."""
    return torch._C._functorch.is_legacy_batchedtensor(x)


def is_plain_stand_in(x: torch.Tensor) -> bool:
    """Whether `x` is what a compiler traces an ordinary tensor with, and no subclass."""
    return type(x).__name__ in ("FakeTensor", "FunctionalTensor")


def exporting() -> bool:
    """Whether `torch.export` may be tracing. Older versions of torch do not say."""
    return getattr(torch.compiler, "is_exporting", lambda: True)()


def forward_mode() -> contextlib.AbstractContextManager[Any]:
    """Turns forward-mode differentiation on."""
    return torch.autograd.forward_ad._set_fwd_grad_enabled(True)


def library() -> str:
    """The file through which torch's OpenMP runtime is found."""
    return torch._C.__file__


def _probe() -> object:
    return (
        _recording(),
        torch._C._len_torch_dispatch_stack(),
        torch._C._are_functorch_transforms_active(),
        torch._C._functorch.is_legacy_batchedtensor,
        torch.autograd.forward_ad._set_fwd_grad_enabled,
        library(),
    )


_VERSION = f"torch {torch.__version__}"


def obstacle() -> str | None:
    """Why the kernels cannot be reached, if they cannot."""
    return probing.obstacle(_VERSION, _probe)
