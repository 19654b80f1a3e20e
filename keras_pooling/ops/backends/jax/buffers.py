"""Hands the memory of JAX's arrays to an engine, eagerly or from inside a compiled program."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from keras_pooling.ops import engines
from keras_pooling.ops.backends.jax import stock, unstable
from keras_pooling.ops.core.arguments import refusal
from keras_pooling.ops.core.arrays import Array
from keras_pooling.ops.core.primitives import Primitive
from keras_pooling.ops.core.protocols import Site
from keras_pooling.ops.core.windows import Windows

_SHARDED = "it is spread over several devices"


def _platform(device: Any) -> str:
    if device.platform != "gpu":
        return device.platform
    return "cuda" if "cuda" in device.client.platform_version.lower() else "ROCm"


def site(x: Array) -> Site:
    if isinstance(x, jax.core.Tracer):
        what = "a traced JAX array (unless its program is exported or sharded)"
        return Site(_platform(jax.devices()[0]), what, unstable.obstacle())
    device, *others = x.sharding.device_set
    barred = _SHARDED if others else unstable.obstacle()
    return Site(_platform(device), f"a JAX array on {device}", barred, gpu=device.local_hardware_id)


def has_kernel(engine: str, kind: Primitive) -> bool:
    if kind.is_norm:
        return engine == "numba" and kind is not Primitive.NORM_TANGENT
    return engine != "portable"


def eager(engine: str, kind: Primitive, windows: Windows, args: Sequence[Array]) -> Sequence[Array]:
    """A primitive on a CPU engine."""
    x = jax.numpy.asarray(args[0])
    made = engines.load(engine).run(kind, windows, *kind.split([np.asarray(a) for a in args]))
    return jax.device_put(list(made), x.sharding if x.committed else None, may_alias=True)


def lowered(
    program: unstable.Program, *, name: str, kind: Primitive, windows: Windows
) -> Callable[..., Sequence[Array]]:
    """What stands for a primitive in a program, when the engine `name` was asked for."""
    x = program.operands[0]
    if not windows.static:
        raise refusal("inputs", "needs fixed spatial sizes for this pooling on JAX", x.shape)
    where = Site(program.platform, "a compiled JAX program", _SHARDED if program.sharded else None)
    engine, _ = engines.choose(where, x.dtype.name, "portable" if program.exported else name)
    if not has_kernel(engine, kind) or 0 in x.shape:
        return lambda *args: stock.run(kind, windows, *kind.split(args))
    if engine == "numba":
        from keras_pooling.ops.backends.jax import native

        return native.call(program, kind, windows)
    call = _on_gpu if engine == "cuda" else functools.partial(_on_cpu, engine)
    return unstable.callback(functools.partial(call, kind, windows), program.results)


def _on_cpu(
    engine: str, kind: Primitive, windows: Windows, _: Any, outputs: Any, *args: Any
) -> None:
    host = [np.asarray(a) for a in args]
    made = [np.asarray(output) for output in outputs]
    engines.load(engine).run(kind, windows, *kind.split(host), made)


def _on_gpu(kind: Primitive, windows: Windows, context: Any, outputs: Any, *args: Any) -> None:
    from keras_pooling.ops.engines import cuda

    queue = cuda.Queue(args[0].__dlpack_device__()[1], context.stream)

    def describe(buffer: Any) -> cuda.Buffer:
        pointer = cuda.capsule_pointer(buffer.__dlpack__())
        return cuda.Buffer(pointer, tuple(buffer.shape), buffer.dtype.name, buffer, queue)

    buffers = [describe(a) for a in args]
    cuda.run(kind, windows, *kind.split(buffers), [describe(output) for output in outputs])
