"""Every part of JAX that we need and that JAX does not promise to keep."""

import functools
import importlib
import inspect
import re
import sys
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax

from keras_pooling.ops.backends.jax import producers
from keras_pooling.ops.core import probing
from keras_pooling.ops.core.arrays import Array

_ALIASING = {"copy", "copy_p", "stop_gradient", "name", "convert_element_type", "device_put"}
"""These may lower to no op, so that their result is their operand, which other ops may read."""


class Program(NamedTuple):
    """The program that a primitive is being lowered into."""

    platform: str
    exported: bool
    sharded: bool
    operands: Sequence[Any]
    results: Sequence[Any]
    """`operands` and `results` hold abstract values, which have a shape and a type."""
    scope: str = ""
    """The named scopes that enclose the call. Keras opens one for each layer."""
    convolution: producers.Convolution = producers.Convolution()


def _is_only_reader(context: Any) -> bool:
    """Whether nothing but the primitive that is being lowered reads its first operand.

    Later readers are not in the StableHLO yet, so this searches the jaxpr. The jaxpr is available
    only as a local variable in the stack frame of JAX's lowering loop, `jaxpr_subcomp`. If that
    frame is not found, this returns False, which costs only speed.
    """
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name == "jaxpr_subcomp":
            jaxpr, eqn = frame.f_locals["jaxpr"], frame.f_locals.get("eqn")
            if eqn is None or eqn.primitive is not context.primitive:
                return False
            value = eqn.invars[0]
            read = [*jaxpr.outvars, *(each for other in jaxpr.eqns for each in other.invars)]
            makers = [other.primitive.name for other in jaxpr.eqns if value in other.outvars]
            return sum(each is value for each in read) == 1 and bool(set(makers) - _ALIASING)
    return False


def _program(context: Any, operand: Any) -> Program:
    module = context.module_context
    return Program(
        platform=module.platforms[0],
        exported=module.lowering_parameters.for_export,
        sharded=getattr(module.axis_context, "num_devices", None) != 1,
        operands=context.avals_in,
        results=context.avals_out,
        scope=str(context.name_stack),
        convolution=producers.convolution_behind(operand, module.symbol_table)
        if _is_only_reader(context)
        else producers.Convolution(),
    )


def define_primitive(
    name: str,
    *,
    eager: Callable[..., Sequence[Array]],
    abstract: Callable[..., Any],
    lowered: Callable[..., Callable[..., Sequence[Array]]],
    jvp: Callable[..., Any],
    transpose: Callable[..., Any],
    batch: Callable[..., Any],
) -> Callable[..., Sequence[Array]]:
    """Defines a JAX primitive with several results, and returns its `bind`.

    `lowered(program, **params)` returns the function that JAX lowers in place of the primitive.
    """
    from jax.extend import core
    from jax.interpreters import ad, batching, mlir

    def lower(context: Any, *args: Any, **params: Any) -> Any:
        body = lowered(_program(context, args[0]), **params)
        return mlir.lower_fun(body, multiple_results=True)(context, *args)

    primitive = core.Primitive(name)
    primitive.multiple_results = True
    primitive.def_impl(eager)
    primitive.def_abstract_eval(abstract)
    # Newer JAX versions cache one lowering for each shape, and that lowering cannot see the ops
    # that compute its operands. `producers` needs to see them, so the cache is turned off.
    caches = "cacheable" in inspect.signature(mlir.register_lowering).parameters
    mlir.register_lowering(primitive, lower, **({"cacheable": False} if caches else {}))
    ad.primitive_jvps[primitive] = jvp
    ad.primitive_transposes[primitive] = transpose
    batching.primitive_batchers[primitive] = batch
    return primitive.bind


@functools.cache
def _zero() -> Any:
    from jax.interpreters import ad

    return ad.Zero


def zero_like(x: Array) -> Any:
    """A tangent that is known to be zero."""
    return _zero()(jax.typeof(x).to_tangent_aval())


def is_zero(tangent: Any) -> bool:
    return isinstance(tangent, _zero())


def callback(function: Callable[..., None], results: Sequence[Any]) -> Callable[..., Any]:
    """Calls `function(context, outputs, *operands)` on a program's own buffers."""
    from jax.experimental.buffer_callback import buffer_callback

    return buffer_callback(function, results)


def explicit_sharding(x: Array) -> tuple[Any, ...] | None:
    """The mesh axes of each axis of `x`, if its type has any that JAX would check."""
    spec = tuple(jax.typeof(x).sharding.spec)
    return spec if any(spec) else None


def sharded_automatically(
    function: Callable[..., Sequence[Array]], like: Array, spec: Sequence[Any]
) -> Callable[..., Sequence[Array]]:
    """Wraps `function` so that the compiler shards its body, and its results get `spec`."""
    mesh = (jax.typeof(like) if isinstance(like, jax.core.Tracer) else like).sharding.mesh
    results = jax.NamedSharding(mesh, jax.sharding.PartitionSpec(*spec))
    sharding_module: Any = jax.sharding
    if not hasattr(sharding_module, "auto_axes"):  # as in JAX 0.6.1
        sharding_module = importlib.import_module("jax.experimental.shard")
    return sharding_module.auto_axes(function, out_sharding=results)


def ffi_version() -> tuple[int, int]:
    """The version of XLA's C API for handlers. Its structures are stable in a major version."""
    header = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text("utf-8")
    version = dict(re.findall(r"#define XLA_FFI_API_(MAJOR|MINOR) (\d+)", header))
    if version.get("MAJOR") != "0":
        raise ImportError(f"XLA's foreign function API is at version {version}")
    return 0, int(version["MINOR"])


def _probe() -> None:
    """Lowers a primitive that copies its operand through a callback, without compiling it."""

    def unused(*_: Any) -> Any: ...

    bind = define_primitive(
        "keras_pooling_probe",
        eager=unused,
        abstract=lambda x: [x.update(weak_type=False)],
        lowered=lambda program: callback(unused, program.results),
        jvp=unused,
        transpose=unused,
        batch=unused,
    )
    # This may first run inside jax2onnx, which replaces JAX's functions but not its operators.
    traced = jax.jit(lambda x: (zero_like(x), bind(-x))[1]).trace(jax.ShapeDtypeStruct((), "f4"))
    traced.lower(lowering_platforms=("cpu",))  # the default platform may have no callbacks


_WHAT = f"the private API of JAX {jax.__version__}"


def obstacle() -> str | None:
    """Why the kernels cannot be reached, if they cannot."""
    return probing.obstacle(_WHAT, _probe)
