"""torch: the kernels work on the tensor's own memory, under one `autograd.Function`."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.autograd import forward_ad

from keras_pooling.ops import engines
from keras_pooling.ops.arguments import refusal
from keras_pooling.ops.arrays import Array
from keras_pooling.ops.arrays.torch import TorchArrays, to_numpy, transformed
from keras_pooling.ops.engines import portable, threads
from keras_pooling.ops.frameworks import batching
from keras_pooling.ops.geometry.windows import Windows
from keras_pooling.ops.primitives import Primitive

_arrays = functools.cache(TorchArrays)


def adopt(x: Any) -> torch.Tensor:
    if not isinstance(x, torch.Tensor) or x.layout != torch.strided or x.is_nested:
        raise refusal("inputs", "must be a dense tensor", x, TypeError)
    return x


def arrays(x: torch.Tensor | None) -> TorchArrays:
    return _arrays(torch.device("cpu") if x is None else x.device)


def site(x: torch.Tensor) -> engines.Site:
    device = "ROCm" if x.is_cuda and torch.version.hip else x.device.type
    barred = None
    if arrays(x).tracing():
        barred = "torch is tracing, compiling or exporting"
    elif x.is_meta or type(x).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        barred = "it has no memory of its own"
    return engines.Site(device, f"a torch tensor on {x.device}", barred)


def run(
    primitive: Primitive, windows: Windows, operands: Sequence[Array], listings: Sequence[Array]
) -> Sequence[torch.Tensor]:
    x = operands[0]
    xp = arrays(x)
    # Keras infers shapes on meta tensors, whichever engine is to do the work.
    name = "portable" if x.is_meta else engines.requested()
    engine, _ = engines.choose(site(x), xp.dtype(x), name)
    if engine == "portable":
        return portable.run(xp, primitive, windows, operands, listings)
    return _apply(_Step(engine, primitive, windows, len(operands)), *operands, *listings)


class _Step:
    """The arguments of `_Pooling` that are no arrays, in a form that `torch.func` leaves whole."""

    def __init__(self, engine: str, primitive: Primitive, windows: Windows, operands: int) -> None:
        self.engine, self.primitive = engine, primitive
        self.windows, self.operands = windows, operands

    def then(self, primitive: Primitive) -> "_Step":
        return _Step(self.engine, primitive, self.windows, 1 + primitive.reads_winners)


def _apply(step: _Step, x: torch.Tensor, *others: Array) -> Sequence[torch.Tensor]:
    if torch._C._functorch.is_legacy_batchedtensor(x):  # from `is_grads_batched`: it has no memory
        operands, listings = (x, *others[: step.operands - 1]), others[step.operands - 1 :]
        listings = tuple(t.cpu().numpy() if torch.is_tensor(t) else t for t in listings)
        return portable.run(arrays(x), step.primitive, step.windows, operands, listings)
    recorded = x.requires_grad and torch.is_grad_enabled()
    if not (recorded or transformed() or forward_ad.unpack_dual(x).tangent is not None):
        return _Pooling.forward(step, x, *others)
    if step.primitive is Primitive.MAX:
        return _Pooling.apply(step.then(Primitive.ARGMAX), x, *others)[:1]
    return _Pooling.apply(step, x, *others)


def _from_numpy(x: np.ndarray) -> torch.Tensor:
    if x.dtype.kind not in "fiub":
        return torch.from_numpy(x.view(np.int16)).view(torch.bfloat16).detach()
    return torch.from_numpy(x)


def _on_gpu(step: _Step, operands: Sequence[Array], listings: Sequence[Array]) -> Sequence[Array]:
    from keras_pooling.ops.engines import cuda

    x, xp = operands[0], arrays(operands[0])

    def allocate(shape: Sequence[int], dtype: str) -> cuda.Buffer:
        return describe(torch.empty(tuple(shape), dtype=getattr(torch, dtype), device=x.device))

    def describe(tensor: torch.Tensor) -> cuda.Buffer:
        tensor = tensor.resolve_neg().contiguous()
        return cuda.Buffer(tensor.data_ptr(), tuple(tensor.shape), xp.dtype(tensor), tensor)

    stream = torch.cuda.current_stream(x.device).cuda_stream
    made = cuda.run(
        cuda.Queue(x.device.index, stream, allocate),
        step.primitive,
        step.windows,
        [describe(operand) for operand in operands],
        [describe(t) if torch.is_tensor(t) else t for t in listings],
    )
    return [buffer.owner for buffer in made]


class _Pooling(torch.autograd.Function):
    """Any primitive. Its derivatives are primitives too, so they go to every order."""

    @staticmethod
    def forward(step: _Step, *args: Array) -> tuple[torch.Tensor, ...]:
        if step.engine == "cuda":
            return tuple(_on_gpu(step, args[: step.operands], args[step.operands :]))
        host = [to_numpy(a) if torch.is_tensor(a) else a for a in args]
        kernels = engines.load(step.engine)
        operands, listings = host[: step.operands], host[step.operands :]
        with threads.borrowed(torch._C.__file__, torch.get_num_threads()):
            made = kernels.run(step.primitive, step.windows, operands, listings)
        return tuple(map(_from_numpy, made))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[torch.Tensor, ...]) -> None:
        ctx.step, _, *others = inputs
        kept = [*output[1:], *others]  # the winners, if any, and the listings
        ctx.others = len(others)
        ctx.on_host = [None if torch.is_tensor(a) else a for a in kept]
        tensors = [a if torch.is_tensor(a) else None for a in kept]
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)
        ctx.mark_non_differentiable(*output[1:])
        ctx.set_materialize_grads(False)

    @staticmethod
    def _linear(ctx: Any, primitive: Primitive, x: torch.Tensor | None) -> torch.Tensor | None:
        if x is None:
            return None
        if torch.compiler.is_dynamo_compiling():  # a compiled function has called `backward`
            from keras_pooling.ops.frameworks import dynamo

            return dynamo.untraced(_Pooling._linear, ctx, primitive, x)
        kept = [a if t is None else t for t, a in zip(ctx.saved_tensors, ctx.on_host)]
        return _apply(ctx.step.then(primitive), x, *kept)[0]

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor | None, *_: Any) -> tuple[Any, ...]:
        return (
            None,
            _Pooling._linear(ctx, ctx.step.primitive.transpose, gradient),
            *[None] * ctx.others,
        )

    @staticmethod
    def jvp(ctx: Any, _: None, tangent: torch.Tensor | None, *__: Any) -> tuple[Any, ...]:
        # torch turns forward mode off in here, which would zero a `jvp` of this `jvp`.
        with forward_ad._set_fwd_grad_enabled(True):
            result = _Pooling._linear(ctx, ctx.step.primitive.derivative, tangent)
        return (result, None) if ctx.step.primitive is Primitive.ARGMAX else (result,)

    @staticmethod
    def vmap(info: Any, dims: tuple[Any, ...], step: _Step, *args: Array) -> tuple[Any, Any]:
        mapped = batching.merge(arrays(args[0]), args, dims[1:], step.operands, info.batch_size)
        made = _apply(step, *mapped.arrays)
        return tuple(map(mapped.split, made)), (0,) * len(made)
