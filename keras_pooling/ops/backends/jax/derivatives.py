"""Defines the one JAX primitive that runs every `Primitive`, and its derivative and batching rules.

Its parameters are `requested` (the engine that was asked for), `kind` (the `Primitive`) and
`windows`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from keras_pooling.ops import routing
from keras_pooling.ops.backends import batching
from keras_pooling.ops.backends.jax import buffers, context, forms, unstable
from keras_pooling.ops.backends.jax.namespace import JAX
from keras_pooling.ops.core import dtypes, primitives
from keras_pooling.ops.core.arguments import argument_error
from keras_pooling.ops.core.arrays import Array, Arrays
from keras_pooling.ops.core.context import Mode
from keras_pooling.ops.core.primitives import Primitive
from keras_pooling.ops.core.windows import Windows
from keras_pooling.ops.engines import portable

NAME = "keras_pooling"


def apply(*args: Array, **params: Any) -> Sequence[Array]:
    """`args` are the operands and then the runtime tables."""
    return _primitive()(*args, **params)


def apply_portable(
    xp: Arrays,
    route: routing.Route,
    kind: Primitive,
    windows: Windows,
    operands: Sequence[Array],
    runtime_tables: Sequence[Array],
) -> Sequence[Array]:
    """Runs a primitive so that its forward pass has only stock ops, for tools that read a jaxpr.

    The jaxpr of its derivative may still contain our JAX primitive.
    """
    is_exported = xp.context.mode is Mode.EXPORTABLE
    # For a maximum, our derivative rule is faster than JAX's own gradient of the slices.
    is_rule_faster = kind is Primitive.MAX and not is_exported
    if (portable.has_plain_gradient(xp.context, windows) and not is_rule_faster) or kind.is_norm:
        return forms.run(xp, kind, windows, operands, runtime_tables, route)

    # `custom_jvp` turns its arguments into tracers, so regions that are already known would be
    # sampled in the graph. To avoid that, `pool` reads NumPy tables from its closure.
    known = runtime_tables if all(isinstance(a, np.ndarray) for a in runtime_tables) else ()

    @jax.custom_jvp
    def pool(x: Array, *runtime_tables: Array) -> Sequence[Array]:
        return list(forms.run(xp, kind, windows, [x], known or runtime_tables, route))

    by_rules = functools.partial(apply, requested="portable", kind=kind, windows=windows)
    pool.defjvp(lambda args, tangents: jax.jvp(lambda *a: list(by_rules(*a)), args, tangents))
    return pool(*operands, *runtime_tables)


_compiled = jax.jit(apply, static_argnames=("requested", "kind", "windows"))


@functools.cache
def _primitive() -> Callable[..., Sequence[Array]]:
    return unstable.define_primitive(
        NAME,
        eager=_eager,
        abstract=_abstract,
        lowered=buffers.lowered,
        jvp=_jvp,
        transpose=_transpose,
        batch=_batch,
    )


def _eager(*args: Array, requested: str, kind: Primitive, windows: Windows) -> Sequence[Array]:
    x = jax.numpy.asarray(args[0])
    work = routing.Work(x.dtype.name, kind, windows)
    engine = routing.decide(context.of_array(x), work, requested).engine
    # These engines need `jit`: only a compiled program provides a CUDA stream or fuses stock ops.
    if engine in ("cuda", "portable"):
        return _compiled(*args, requested=engine, kind=kind, windows=windows)
    return buffers.eager(engine, kind, windows, args)


def _abstract(x: Any, *_: Any, requested: str, kind: Primitive, windows: Windows) -> list[Any]:
    shape, types = primitives.results(kind, windows, x.shape, x.dtype.name)
    if "int64" in types[1:] and not jax.config.jax_enable_x64:
        raise argument_error(
            "inputs", "needs `jax_enable_x64` for over 2**31 cells a channel", x.shape
        )
    return [x.update(shape=shape, dtype=dtypes.numpy_dtype(t), weak_type=False) for t in types]


def _jvp(args: Sequence[Array], tangents: Sequence[Any], *, kind: Primitive, **params: Any) -> Any:
    if kind.is_norm:
        return _norm_jvp(args, tangents, kind=kind, **params)
    made = apply(*args, kind=kind.differentiated, **params)
    result_tangents = [unstable.zero_like(result) for result in made]
    if not unstable.is_zero(tangents[0]):
        others = (*made[1:], *args[1:])
        (result_tangents[0],) = apply(tangents[0], *others, kind=kind.derivative, **params)
    count = 2 if kind is Primitive.ARGMAX else 1
    return made[:count], result_tangents[:count]


def _norm_jvp(
    args: Sequence[Array], tangents: Sequence[Any], *, kind: Primitive, **params: Any
) -> Any:
    """The JVP rule of the norm primitives.

    The first derivative is another primitive, so that it can run on kernels. Higher derivatives
    come from differentiating the norm's formula in stock ops.
    """
    if kind is Primitive.NORM:
        made = apply(*args, kind=kind, **params)
        return made, apply(*tangents, *made, *args, kind=Primitive.NORM_TANGENT, **params)
    dense = [jax.numpy.zeros_like(x) if unstable.is_zero(t) else t for x, t in zip(args, tangents)]
    return jax.jvp(
        lambda *args: forms.run(JAX, kind, params["windows"], args, ()), args, tuple(dense)
    )


def _transpose(
    cotangents: Sequence[Any], x: Any, *others: Array, kind: Primitive, **params: Any
) -> list[Any]:
    gradient = None
    if not unstable.is_zero(cotangents[0]):
        (gradient,) = apply(cotangents[0], *others, kind=kind.transpose, **params)
    return [gradient, *[None] * len(others)]


def _batch(args: Sequence[Array], dims: Sequence[Any], *, kind: Primitive, **params: Any) -> Any:
    size = next(x.shape[dim] for x, dim in zip(args, dims) if dim is not None)
    mapped = batching.merge(JAX, args, dims, kind, params["windows"], size)
    made = apply(*mapped.arrays, kind=kind, **params)
    return [mapped.split(result) for result in made], [0] * len(made)
