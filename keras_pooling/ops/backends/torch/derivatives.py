"""The primitives as `autograd.Function`s, with their derivative and batching rules."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from keras_pooling.ops import routing
from keras_pooling.ops.backends import batching
from keras_pooling.ops.backends.torch import buffers, native, unstable
from keras_pooling.ops.backends.torch.context import is_transformed
from keras_pooling.ops.backends.torch.namespace import TorchArrays, arrays
from keras_pooling.ops.core.arrays import Array
from keras_pooling.ops.core.primitives import Primitive
from keras_pooling.ops.core.windows import Windows
from keras_pooling.ops.engines import portable


@dataclass
class Call:
    """A call's arguments besides its arrays. A tuple would be flattened by `torch.func`."""

    xp: TorchArrays
    engine: str
    primitive: Primitive
    windows: Windows

    def of(self, primitive: Primitive) -> "Call":
        return Call(self.xp, self.engine, primitive, self.windows)

    def rerouted(self, x: torch.Tensor) -> "Call":
        """Chooses the engine again, for a gradient `x` with another context than the input."""
        xp = arrays(x)
        work = routing.Work(xp.dtype(x), self.primitive, self.windows)
        engine = routing.decide(xp.context, work, self.engine).engine
        return Call(xp, engine, self.primitive, self.windows)

    def run(self, *args: Array) -> tuple[torch.Tensor, ...]:
        xp, primitive, windows = self.xp, self.primitive, self.windows
        # Only the general form gets here. The other forms use torch's own gradients.
        if self.engine == "portable":
            return tuple(portable.run(xp, primitive, windows, *primitive.split(args)))
        if xp.tracing():
            return tuple(native.call(xp, self.engine, primitive, windows, args))
        return tuple(buffers.run(self.engine, primitive, windows, args))


def _is_recorded(x: torch.Tensor) -> bool:
    return x.requires_grad and torch.is_grad_enabled()


def apply(call: Call, x: torch.Tensor, *others: Array) -> Sequence[torch.Tensor]:
    """`others` are the winners, if the primitive reads any, and the runtime tables."""
    if unstable.is_batched_gradient(x):
        operands, runtime_tables = call.primitive.split((x, *others))
        runtime_tables = tuple(t.cpu().numpy() if torch.is_tensor(t) else t for t in runtime_tables)
        return call.rerouted(x).run(*operands, *runtime_tables)
    transformed = is_transformed(x)
    if not (transformed or _is_recorded(x)):
        return call.run(x, *others)
    function = _Pooling if transformed else _Recorded
    if call.primitive is Primitive.MAX:
        return function.apply(call.of(Primitive.ARGMAX), x, *others)[:1]
    return function.apply(call, x, *others)


class _Pooling(torch.autograd.Function):
    """Runs any primitive. Its derivatives are primitives too, so derivatives of all orders work."""

    @staticmethod
    def forward(call: Call, *args: Array) -> tuple[torch.Tensor, ...]:
        return call.run(*args)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[torch.Tensor, ...]) -> None:
        ctx.call, _, *others = inputs
        kept = [*output[1:], *others]  # the winners, if any, and the runtime tables
        ctx.others = len(others)
        ctx.on_host = [None if isinstance(a, torch.Tensor) else a for a in kept]
        tensors = [a if isinstance(a, torch.Tensor) else None for a in kept]
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)
        ctx.mark_non_differentiable(*output[1:])
        ctx.set_materialize_grads(False)

    @staticmethod
    def _linear(ctx: Any, primitive: Primitive, x: torch.Tensor | None) -> torch.Tensor | None:
        if x is None:
            return None
        if torch.compiler.is_dynamo_compiling():  # a compiled function has called `backward`
            from keras_pooling.ops.backends.torch import dynamo

            return dynamo.untraced(_Pooling._linear, ctx, primitive, x)
        kept = [a if t is None else t for t, a in zip(ctx.saved_tensors, ctx.on_host)]
        return apply(ctx.call.of(primitive), x, *kept)[0]

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor | None, *_: Any) -> tuple[Any, ...]:
        return (
            None,
            _Pooling._linear(ctx, ctx.call.primitive.transpose, gradient),
            *[None] * ctx.others,
        )

    @staticmethod
    def jvp(ctx: Any, _: None, tangent: torch.Tensor | None, *__: Any) -> tuple[Any, ...]:
        # torch turns forward mode off in here, which would zero a `jvp` of this `jvp`.
        with unstable.forward_mode():
            result = _Pooling._linear(ctx, ctx.call.primitive.derivative, tangent)
        return (result, None) if ctx.call.primitive is Primitive.ARGMAX else (result,)

    @staticmethod
    def vmap(info: Any, dims: tuple[Any, ...], call: Call, *args: Array) -> tuple[Any, Any]:
        mapped = batching.merge(
            call.xp, args, dims[1:], call.primitive, call.windows, info.batch_size
        )
        made = apply(call, *mapped.arrays)
        return tuple(map(mapped.split, made)), (0,) * len(made)


class _Recorded(torch.autograd.Function):
    """`_Pooling` in the older style, which has less overhead but does not work in `torch.func`."""

    @staticmethod
    def forward(ctx: Any, call: Call, *args: Array) -> tuple[torch.Tensor, ...]:
        made = call.run(*args)
        _Pooling.setup_context(ctx, (call, *args), made)
        return made

    backward = staticmethod(_Pooling.backward)


def norms(call: Call, x: torch.Tensor) -> torch.Tensor:
    """Computes the 2-norms, and their gradient, on the `numba` kernels.

    Other derivatives come from differentiating the norm's formula in stock ops.
    """
    return _Norms.apply(call, x) if _is_recorded(x) else call.run(x)[0]


class _Norms(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Call, x: torch.Tensor) -> torch.Tensor:
        (y,) = call.run(x)
        ctx.call = call
        ctx.save_for_backward(y.clone(), x)  # the caller may change the result in place
        return y

    @staticmethod
    def backward(ctx: Any, dy: torch.Tensor) -> tuple[None, torch.Tensor]:
        if torch.compiler.is_dynamo_compiling():  # a compiled function has called `backward`
            from keras_pooling.ops.backends.torch import dynamo

            return dynamo.untraced(_Norms.backward, ctx, dy)
        (y, x), higher_order = ctx.saved_tensors, torch.is_grad_enabled()
        if not (higher_order or is_transformed(dy) or unstable.is_batched_gradient(dy)):
            return None, ctx.call.of(Primitive.NORM_GRADIENT).run(dy, y, x)[0]
        with torch.enable_grad():
            (y,) = portable.run(ctx.call.xp, Primitive.NORM, ctx.call.windows, [x], ())
        return None, torch.autograd.grad(y, x, dy, create_graph=higher_order)[0]
