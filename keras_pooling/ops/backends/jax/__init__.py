"""JAX. Our primitive picks its engine when it is lowered, and so never enters an export."""

from collections.abc import Sequence
from typing import Any

import jax

from keras_pooling.ops import engines
from keras_pooling.ops.backends.jax import derivatives, stock, unstable
from keras_pooling.ops.backends.jax.buffers import site as site
from keras_pooling.ops.backends.jax.namespace import JAX
from keras_pooling.ops.backends.probing import exporting_onnx
from keras_pooling.ops.core.arguments import refusal
from keras_pooling.ops.core.arrays import Array, Arrays
from keras_pooling.ops.core.primitives import Primitive
from keras_pooling.ops.core.windows import Windows
from keras_pooling.ops.geometry.blur import MirroredPairs
from keras_pooling.ops.geometry.sliding import Sliding
from keras_pooling.ops.geometry.unpooling import Unpooling


def adopt(x: Any) -> Array:
    if not isinstance(x, jax.Array):
        if not hasattr(x, "__array__"):
            raise refusal("inputs", "must be a dense array", x, TypeError)
        return jax.numpy.asarray(x)
    return x


def arrays(x: Array) -> Arrays:
    return JAX


def run(
    primitive: Primitive,
    windows: Windows,
    operands: Sequence[Array],
    runtime_tables: Sequence[Array],
) -> Sequence[Array]:
    def pool(*args: Array) -> Sequence[Array]:
        return _run(primitive, windows, *primitive.split(args))

    if not unstable.obstacle() and (spec := unstable.explicit_sharding(operands[0])):
        kept = [
            None if windows.first <= dim < windows.stop else name for dim, name in enumerate(spec)
        ]
        return unstable.sharded_automatically(pool, operands[0], kept)(*operands, *runtime_tables)
    return pool(*operands, *runtime_tables)


def _run(
    primitive: Primitive,
    windows: Windows,
    operands: Sequence[Array],
    runtime_tables: Sequence[Array],
) -> Sequence[Array]:
    name, x = engines.requested(), operands[0]
    if unstable.obstacle():
        engines.choose(site(x), x.dtype.name, name)  # refuses an engine that was named
        return stock.run(primitive, windows, operands, runtime_tables)
    if not windows.static:
        if all(isinstance(axis.rule, Sliding | Unpooling | MirroredPairs) for axis in windows.axes):
            return stock.run(primitive, windows, operands, runtime_tables)
    elif name == "portable" or (isinstance(x, jax.core.Tracer) and exporting_onnx()):
        return derivatives.apply_portable(primitive, windows, operands, runtime_tables)
    return derivatives.apply(*operands, *runtime_tables, name=name, kind=primitive, windows=windows)
