"""Teaches jax2onnx our primitive, which a user's `jax.jit` keeps even inside an export."""

from typing import Any

import jax
from jax2onnx.plugins import plugin_system

from keras_pooling.ops.backends.jax import derivatives, forms
from keras_pooling.ops.backends.jax.namespace import JaxArrays
from keras_pooling.ops.core.arrays import Array
from keras_pooling.ops.core.context import Context, Export, Mode

_ARRAYS = JaxArrays(jax.numpy, Context("JAX", mode=Mode.EXPORTABLE, export=Export("ONNX")))


@plugin_system.register_primitive(jaxpr_primitive=derivatives.NAME)
class _Pooling(plugin_system.PrimitiveLeafPlugin):
    def lower(self, ctx: Any, eqn: Any) -> None:
        """Traces the form for ONNX, and has it written as the body of a `jit`."""
        kind, windows = eqn.params["kind"], eqn.params["windows"]

        def pool(*args: Array) -> Any:
            return forms.in_onnx(_ARRAYS, kind, windows, *kind.split(args))

        body = jax.make_jaxpr(pool)(*(value.aval for value in eqn.invars))
        plugin_system.PLUGIN_REGISTRY["jit"].lower(ctx, eqn.replace(params={"jaxpr": body}))
