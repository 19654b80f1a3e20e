"""JAX: one primitive that picks its engine when it is lowered, and so never enters an export."""

import functools
import warnings
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from keras_pooling.ops import dtypes, engines, primitives
from keras_pooling.ops.arguments import refusal
from keras_pooling.ops.arrays import Array
from keras_pooling.ops.arrays.jax import JAX, JaxArrays
from keras_pooling.ops.engines import portable
from keras_pooling.ops.frameworks.batching import merge
from keras_pooling.ops.geometry.windows import Windows
from keras_pooling.ops.primitives import Primitive

_SHARDED = "it is spread over several devices"


def adopt(x: Any) -> Array:
    if not isinstance(x, jax.Array):
        if not hasattr(x, "__array__"):
            raise refusal("inputs", "must be a dense array", x, TypeError)
        return jax.numpy.asarray(x)
    return x


def arrays(x: Array) -> JaxArrays:
    return JAX


def _platform(device: Any) -> str:
    if device.platform != "gpu":
        return device.platform
    return "cuda" if "cuda" in device.client.platform_version.lower() else "ROCm"


def site(x: Array) -> engines.Site:
    if isinstance(x, jax.core.Tracer):
        what = "a traced JAX array (unless its program is exported or sharded)"
        return engines.Site(_platform(jax.devices()[0]), what)
    device, *others = x.sharding.device_set
    return engines.Site(_platform(device), f"a JAX array on {device}", _SHARDED if others else None)


def run(
    primitive: Primitive, windows: Windows, operands: Sequence[Array], listings: Sequence[Array]
) -> Sequence[Array]:
    name = engines.requested()
    if name == "portable" or not all(axis.static for axis in windows.axes):
        return portable.run(JAX, primitive, windows, operands, listings)
    return _pooling.bind(*operands, *listings, name=name, kind=primitive, windows=windows)


def _split(kind: Primitive, args: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Any]]:
    """The operands, and the listings."""
    return args[: 1 + kind.reads_winners], args[1 + kind.reads_winners :]


def _abstract(x: Any, *_: Any, name: str, kind: Primitive, windows: Windows) -> list[Any]:
    shape, types = primitives.results(kind, windows, x.shape, x.dtype.name)
    if "int64" in types[1:] and not jax.config.jax_enable_x64:
        raise refusal("inputs", "needs `jax_enable_x64` for over 2**31 cells a channel", x.shape)
    return [x.update(shape=shape, dtype=dtypes.numpy_dtype(t), weak_type=False) for t in types]


def _portable(*args: Array, kind: Primitive, windows: Windows) -> Sequence[Array]:
    operands, listings = _split(kind, args)
    if kind is not Primitive.SPREAD:
        return portable.run(JAX, kind, windows, operands, listings)
    (y,) = operands
    wide = JAX.ordered(y)
    cells = jax.ShapeDtypeStruct(windows.shape(y.shape, windows.sizes), wide.dtype)
    spread = jax.linear_transpose(
        lambda x: portable.run(JAX, Primitive.SUM, windows, [x], listings)[0], cells
    )
    return [spread(wide)[0].astype(y.dtype)]


def _eager(*args: Array, name: str, kind: Primitive, windows: Windows) -> Sequence[Array]:
    x = jax.numpy.asarray(args[0])
    engine, _ = engines.choose(site(x), x.dtype.name, name)
    if engine in ("portable", "cuda"):
        return _compiled(*args, name=name, kind=kind, windows=windows)
    host = [np.asarray(a) for a in args]
    made = engines.load(engine).run(kind, windows, *_split(kind, host))
    return jax.device_put(list(made), x.sharding if x.committed else None, may_alias=True)


@functools.partial(jax.jit, static_argnames=("name", "kind", "windows"))
def _compiled(*args: Array, **params: Any) -> Sequence[Array]:
    return _pooling.bind(*args, **params)


def _lower(ctx: Any, *args: Any, name: str, kind: Primitive, windows: Windows) -> Any:
    module, aval = ctx.module_context, ctx.avals_in[0]
    barred = None
    try:
        from jax.experimental.buffer_callback import buffer_callback

        if module.lowering_parameters.for_export:
            name = "portable"
        elif getattr(module.axis_context, "num_devices", None) != 1:
            barred = _SHARDED
    except (ImportError, AttributeError) as error:  # neither interface is a stable part of JAX
        barred = f"JAX {jax.__version__} has moved what the kernels are called through ({error})"
        warnings.warn(f"keras_pooling falls back to stock ops: {barred}.", stacklevel=1)
    where = engines.Site(module.platforms[0], "a compiled JAX program", barred)
    engine, _ = engines.choose(where, aval.dtype.name, name)
    if engine == "portable" or 0 in aval.shape:
        function = functools.partial(_portable, kind=kind, windows=windows)
    else:
        kernel = _on_gpu if engine == "cuda" else functools.partial(_on_cpu, engine)
        function = buffer_callback(functools.partial(kernel, kind, windows), ctx.avals_out)
    return mlir.lower_fun(function, multiple_results=True)(ctx, *args)


def _on_cpu(
    engine: str, kind: Primitive, windows: Windows, _: Any, outputs: Any, *args: Any
) -> None:
    host = [np.asarray(a) for a in args]
    made = [np.asarray(output) for output in outputs]
    engines.load(engine).run(kind, windows, *_split(kind, host), made)


def _on_gpu(kind: Primitive, windows: Windows, context: Any, outputs: Any, *args: Any) -> None:
    from keras_pooling.ops.engines import cuda

    def describe(buffer: Any) -> cuda.Buffer:
        pointer = cuda.capsule_pointer(buffer.__dlpack__())
        return cuda.Buffer(pointer, tuple(buffer.shape), buffer.dtype.name, buffer)

    queue = cuda.Queue(args[0].__dlpack_device__()[1], context.stream)
    buffers = [describe(a) for a in args]
    cuda.run(queue, kind, windows, *_split(kind, buffers), [describe(o) for o in outputs])


def _jvp(args: Sequence[Array], tangents: Sequence[Any], *, kind: Primitive, **params: Any) -> Any:
    finds_winners = kind.derivative is not kind
    made = _pooling.bind(*args, kind=Primitive.ARGMAX if finds_winners else kind, **params)
    slopes = [ad.Zero(jax.typeof(result).to_tangent_aval()) for result in made]
    if not isinstance(tangents[0], ad.Zero):
        others = (*made[1:], *args[1:])
        (slopes[0],) = _pooling.bind(tangents[0], *others, kind=kind.derivative, **params)
    count = 2 if kind is Primitive.ARGMAX else 1
    return made[:count], slopes[:count]


def _transpose(
    cotangents: Sequence[Any], x: Any, *others: Array, kind: Primitive, **params: Any
) -> list[Any]:
    gradient = None
    if not isinstance(cotangents[0], ad.Zero):
        (gradient,) = _pooling.bind(cotangents[0], *others, kind=kind.transpose, **params)
    return [gradient, *[None] * len(others)]


def _batch(args: Sequence[Array], dims: Sequence[Any], *, kind: Primitive, **params: Any) -> Any:
    size = next(x.shape[dim] for x, dim in zip(args, dims) if dim is not None)
    mapped = merge(JAX, args, dims, 1 + kind.reads_winners, size)
    made = _pooling.bind(*mapped.arrays, kind=kind, **params)
    return [mapped.split(result) for result in made], [0] * len(made)


_pooling = core.Primitive("keras_pooling")
_pooling.multiple_results = True
_pooling.def_impl(_eager)
_pooling.def_abstract_eval(_abstract)
mlir.register_lowering(_pooling, _lower)
ad.primitive_jvps[_pooling] = _jvp
ad.primitive_transposes[_pooling] = _transpose
batching.primitive_batchers[_pooling] = _batch
