"""The JAX backend.

Our JAX primitive chooses its engine only when it is run or lowered. By then it is known whether the
program is being exported, so an export never contains a call to our kernels.
"""

import functools
import sys
from collections.abc import Sequence
from typing import Any

import jax

from keras_pooling.ops.backends.jax import context, derivatives, forms, unstable
from keras_pooling.ops.backends.jax.namespace import JaxArrays
from keras_pooling.ops.backends.jax.sampling import JaxSampling
from keras_pooling.ops.core.arguments import argument_error
from keras_pooling.ops.core.arrays import Array, Arrays
from keras_pooling.ops.core.primitives import Primitive
from keras_pooling.ops.core.protocols import Route
from keras_pooling.ops.core.windows import Windows


def forget_traces() -> None:
    """Makes every jitted function trace again at its next call."""
    jax.clear_caches()


def adopt(x: Any) -> Array:
    if not isinstance(x, jax.Array):
        if not hasattr(x, "__array__"):
            raise argument_error("inputs", "must be a dense array", x, TypeError)
        return jax.numpy.asarray(x)
    return x


def arrays(x: Array) -> Arrays:
    return JaxArrays(jax.numpy, context.of_call(x))


def sampling_arrays(xp: Arrays) -> JaxSampling:
    return JaxSampling(jax.numpy, xp.context)


def run(
    xp: Arrays,
    route: Route,
    primitive: Primitive,
    windows: Windows,
    operands: Sequence[Array],
    runtime_tables: Sequence[Array],
) -> Sequence[Array]:
    x = operands[0]
    if xp.context.for_onnx:
        return forms.in_onnx(xp, primitive, windows, operands, runtime_tables)
    if "jax2onnx" in sys.modules and not route.final:
        from keras_pooling.ops.backends.jax import onnx_plugin  # noqa: F401
    pool: Any = functools.partial(_run, xp, route, primitive, windows)
    if not xp.context.obstacle and (spec := unstable.explicit_sharding(x)):
        result_spec = [
            None if windows.first <= dim < windows.stop else name for dim, name in enumerate(spec)
        ]
        pool = unstable.sharded_automatically(pool, x, result_spec)
    return pool(*operands, *runtime_tables)


def _run(
    xp: Arrays, route: Route, primitive: Primitive, windows: Windows, *args: Array
) -> Sequence[Array]:
    if not route.final:
        return derivatives.apply(*args, requested=route.engine, kind=primitive, windows=windows)
    if xp.context.obstacle or not windows.static:  # our derivative rules cannot be attached
        return forms.run(xp, primitive, windows, *primitive.split(args), route)
    return derivatives.apply_portable(xp, route, primitive, windows, *primitive.split(args))
