"""Every part of torch that we need and that torch does not promise to keep."""

import contextlib
from typing import Any

import torch

from keras_pooling.ops.core import probing


def _faked_or_recorded() -> bool:
    keys = torch._C._TorchDispatchModeKey
    return any(torch._C._get_dispatch_mode(key) is not None for key in (keys.FAKE, keys.PROXY))


def _functionalized() -> bool:
    functorch = torch._C._functorch
    kinds = [interpreter.key() for interpreter in functorch.get_interpreter_stack() or ()]
    return functorch.TransformType.Functionalize in kinds


def ops_are_intercepted() -> bool:
    """Whether ops are being faked, recorded or rewritten, as by `make_fx` or `functionalize`."""
    if torch._C._len_torch_dispatch_stack() and _faked_or_recorded():
        return True
    return transformed() and _functionalized()


def transformed() -> bool:
    """Whether a `torch.func` transform is running."""
    return torch._C._are_functorch_transforms_active()


def is_batched_gradient(x: torch.Tensor) -> bool:
    """Whether `x` comes from `is_grads_batched`, and so has no memory."""
    return torch._C._functorch.is_legacy_batchedtensor(x)


def is_plain_tensor(x: torch.Tensor) -> bool:
    """Whether `x` is an ordinary tensor or a compiler's placeholder for one, and not a subclass."""
    return type(x).__name__ in ("Tensor", "Parameter", "FakeTensor", "FunctionalTensor")


def writes_to(x: torch.Tensor) -> int:
    """A count that grows whenever an op changes `x` in place."""
    return x._version


def forward_mode() -> contextlib.AbstractContextManager[Any]:
    """Turns forward-mode differentiation on."""
    return torch.autograd.forward_ad._set_fwd_grad_enabled(True)


def library() -> str:
    """The file through which torch's OpenMP runtime is found."""
    return torch._C.__file__


def _probe() -> object:
    return (
        _faked_or_recorded(),
        _functionalized(),
        ops_are_intercepted(),
        torch.Tensor._version,
        torch._C._functorch.is_legacy_batchedtensor,
        torch.autograd.forward_ad._set_fwd_grad_enabled,
        library(),
    )


_WHAT = f"the private API of torch {torch.__version__}"


def obstacle() -> str | None:
    """Why the kernels cannot be reached, if they cannot."""
    return probing.obstacle(_WHAT, _probe)
