"""A JAX primitive that jax2onnx exports as one ONNX node, of the type given by its `op` parameter.

It can only be exported: it has no implementation in JAX.
"""

from typing import Any

from jax.extend import core
from jax2onnx.plugins import plugin_system

NODE = core.Primitive("keras_pooling_onnx_node")
NODE.def_abstract_eval(lambda x, *_, op, shape, fields: x.update(shape=shape, weak_type=False))


@plugin_system.register_primitive(jaxpr_primitive=NODE.name)
class _Node(plugin_system.PrimitiveLeafPlugin):
    def lower(self, ctx: Any, eqn: Any) -> None:
        inputs = [ctx.get_value_for_var(var) for var in eqn.invars]
        wanted = ctx.get_value_for_var(eqn.outvars[0])
        build = getattr(ctx.builder, eqn.params["op"])
        made = build(*inputs, _outputs=[ctx.fresh_name("pooled")], **dict(eqn.params["fields"]))
        made.type, made.shape = wanted.type, wanted.shape
        ctx.bind_value_for_var(eqn.outvars[0], made)
