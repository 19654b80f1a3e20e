"""Registers our JAX primitive with jax2onnx.

A function that the user has wrapped in `jax.jit` contains that primitive even during an export.
"""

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
        """Traces the ONNX form to a jaxpr, and lets jax2onnx's plugin for `jit` convert that."""
        kind, windows = eqn.params["kind"], eqn.params["windows"]

        def pool(*args: Array) -> Any:
            return forms.in_onnx(_ARRAYS, kind, windows, *kind.split(args))

        body = jax.make_jaxpr(pool)(*(value.aval for value in eqn.invars))
        plugin_system.PLUGIN_REGISTRY["jit"].lower(ctx, eqn.replace(params={"jaxpr": body}))
