"""The facts about a call on torch."""

import contextlib
import contextvars
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch.autograd import forward_ad

from keras_pooling.ops.backends import callers
from keras_pooling.ops.backends.torch import unstable
from keras_pooling.ops.core.context import Context, Export, Mode

_under_dynamo = contextvars.ContextVar("under_dynamo", default=False)
_NO_TENSOR = torch.empty(0, device="cpu")
_ROI_OPSETS = (None, *range(16, 22))
"""The ONNX opsets with a usable `RoiAlign`. None stands for the exporter's default.

Before opset 16 it has no aligned mode, and ONNX Runtime does not implement the version in opset 22.
"""


@contextlib.contextmanager
def under_dynamo() -> Iterator[None]:
    """Marks an op that Dynamo has recorded, as `torch.compile` and a strict export do."""
    token = _under_dynamo.set(True)
    try:
        yield
    finally:
        _under_dynamo.reset(token)


def is_transformed(x: torch.Tensor) -> bool:
    return unstable.transformed() or forward_ad.unpack_dual(x).tangent is not None


def of_call(x: torch.Tensor | None) -> Context:
    """Returns the context of a call on `x`.

    If a private torch API is missing, this assumes that a `torch.func` transform is active. The
    forms chosen for that case are correct in every other case too.
    """
    x = _NO_TENSOR if x is None else x
    obstacle = unstable.obstacle()
    transformed = bool(obstacle) or is_transformed(x)
    holds_values = not x.is_meta and (bool(obstacle) or not unstable.is_batched_gradient(x))
    compiler = _compiler()
    facts = x.device, x.requires_grad, torch.are_deterministic_algorithms_enabled(), transformed
    if not (compiler or (not obstacle and unstable.ops_are_intercepted())):
        if type(x).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            obstacle = obstacle or "it has no memory of its own"
        return _eager(*facts, holds_values, obstacle)
    stays_in_process = (
        compiler == "torch.compile" and _under_dynamo.get() and unstable.is_plain_tensor(x)
    )
    stays_in_process = stays_in_process and not transformed
    for_onnx = not stays_in_process and torch.onnx.is_in_onnx_export()
    scripted = for_onnx and compiler == "torch.jit"
    open_axes = (scripted and callers.torch_onnx_argument("dynamic_axes")) or {}
    export = Export(
        runtime="ONNX"
        if for_onnx
        else None
        if stays_in_process
        else callers.RUNTIMES.get(callers.caller()),
        open_sizes=any(any(axes) for axes in open_axes.values()),
        has_roi_align=scripted and callers.torch_onnx_argument("opset_version") in _ROI_OPSETS,
    )
    return _eager(*facts, holds_values, obstacle)._replace(
        mode=Mode.COMPILED if stays_in_process else Mode.EXPORTABLE,
        compiler=compiler,
        export=export if export.runtime else None,
    )


def _compiler() -> Any:
    if torch.jit.is_tracing():
        return "torch.jit"
    if torch.compiler.is_compiling() or _under_dynamo.get():
        return "torch.export" if torch.compiler.is_exporting() else "torch.compile"
    return None


@functools.cache
def _eager(
    device: torch.device,
    wants_gradient: bool,
    deterministic: bool,
    transformed: bool,
    holds_values: bool,
    obstacle: str | None,
) -> Context:
    return Context(
        "torch",
        "ROCm" if device.type == "cuda" and torch.version.hip else device.type,
        gpus=(device.index,) if device.type == "cuda" else (),
        wants_gradient=wants_gradient,
        deterministic=deterministic,
        transformed=transformed,
        holds_values=holds_values,
        obstacle=obstacle,
    )
