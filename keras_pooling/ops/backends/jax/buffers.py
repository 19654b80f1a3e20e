"""Hands the memory of JAX's arrays to an engine, eagerly or from inside a compiled program."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from keras_pooling.ops import engines, routing
from keras_pooling.ops.backends.jax import context, forms, unstable
from keras_pooling.ops.backends.jax.namespace import JaxArrays
from keras_pooling.ops.core.arguments import needs_fixed_sizes
from keras_pooling.ops.core.arrays import Array
from keras_pooling.ops.core.primitives import Primitive
from keras_pooling.ops.core.windows import Windows


def eager(engine: str, kind: Primitive, windows: Windows, args: Sequence[Array]) -> Sequence[Array]:
    """Runs a primitive on a CPU engine."""
    x = jax.numpy.asarray(args[0])
    made = engines.load(engine).run(kind, windows, *kind.split([np.asarray(a) for a in args]))
    return jax.device_put(list(made), x.sharding if x.committed else None, may_alias=True)


def lowered(
    program: unstable.Program, *, requested: str, kind: Primitive, windows: Windows
) -> Callable[..., Sequence[Array]]:
    """Chooses the engine, and returns the function that JAX lowers in place of our primitive."""
    x = program.operands[0]
    if not windows.static:
        raise needs_fixed_sizes(x.shape, f", in {program.scope!r}")
    work = routing.Work(x.dtype.name, kind, windows)
    facts = context.of_program(program)
    route = routing.decide(facts, work, requested)
    if (engine := route.engine) == "portable":
        if not routing.fuses_with_convolution(facts, work):
            facts = facts._replace(convolution_channels=0, follows_relu=False)
        xp = JaxArrays(jax.numpy, facts)
        return lambda *args: forms.run(xp, kind, windows, *kind.split(args), route)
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


def _on_gpu(kind: Primitive, windows: Windows, call: Any, outputs: Any, *args: Any) -> None:
    from keras_pooling.ops.engines import cuda

    queue = cuda.Queue(args[0].__dlpack_device__()[1], call.stream)

    def describe(buffer: Any) -> cuda.Buffer:
        pointer = cuda.capsule_pointer(buffer.__dlpack__())
        return cuda.Buffer(pointer, tuple(buffer.shape), buffer.dtype.name, buffer, queue)

    buffers = [describe(a) for a in args]
    cuda.run(kind, windows, *kind.split(buffers), [describe(output) for output in outputs])
