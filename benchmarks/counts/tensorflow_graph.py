"""Counts the nodes of a TensorFlow graph that Grappler has optimised. Each is one launch."""

from unittest import mock

import tensorflow as tf
from tensorflow.python.framework import kernels
from tensorflow.python.grappler import tf_optimizer

from benchmarks.counts import Count
from keras_pooling.ops.backends.callers import Caller
from keras_pooling.ops.backends.tensorflow import context

_FREE = {"Const", "Placeholder", "Identity", "IdentityN", "NoOp", "StopGradient", "ReadVariableOp"}
_FREE |= {"Reshape", "ExpandDims", "Squeeze", "Shape", "ShapeN", "EnsureShape", "AssignVariableOp"}
_WAITS = {"If", "StatelessIf", "While", "StatelessWhile", "Switch", "Assert", "Where"}
_OPTIMISERS = ("pruning", "function", "constfold", "arithmetic", "dependency")
"""Those that do not depend on the device."""


def as_on_a_gpu():
    """Makes the ops believe that TensorFlow sees a GPU."""
    return mock.patch.object(
        tf.config, "get_visible_devices", lambda kind: [kind] * (kind == "GPU")
    )


def traced(layer, shape, dtype, backward, jit_compile=False):
    """The step as Keras's loops trace it, and its arguments."""

    @tf.function(autograph=False, jit_compile=jit_compile)
    def step(x, *dy):
        if not backward:
            return [layer(x)]
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = layer(x, training=True)
        return [y, tf.convert_to_tensor(tape.gradient(y, x, *dy))]

    shapes = [shape, layer.compute_output_shape(shape)] if backward else [shape]
    arguments = [tf.zeros(each, dtype) for each in shapes]
    with as_on_a_gpu(), mock.patch.object(context, "caller", lambda: Caller.KERAS_LOOP):
        step.get_concrete_function(*arguments)
    return step, arguments


def _optimised(function):
    """The function's ops after Grappler, with their shapes."""
    graph = function.graph
    whole = tf.compat.v1.train.export_meta_graph(
        graph=graph, graph_def=graph.as_graph_def(add_shapes=True)
    )
    kept = [*function.outputs, *graph.control_outputs]
    whole.collection_def["train_op"].node_list.value.extend(each.name for each in kept)
    config = tf.compat.v1.ConfigProto()
    config.graph_options.rewrite_options.optimizers.extend(_OPTIMISERS)
    config.graph_options.rewrite_options.min_graph_nodes = -1
    nodes = tf_optimizer.OptimizeGraph(config, whole)
    for node in nodes.node:
        if node.op == "ReadVariableOp":  # a generator's state, whose shape the optimiser drops
            node.attr.pop("_output_shapes", None)
            node.attr["_output_shapes"].list.shape.add().dim.add().size = 2
    with tf.Graph().as_default() as optimised:
        tf.import_graph_def(nodes, name="")
    return optimised.get_operations()


def _bytes(tensors):
    return sum(x.shape.num_elements() * x.dtype.size for x in tensors)


def on_host(op):
    """For each input and then each output, whether the op's GPU kernel keeps it in host memory."""

    def fits(kernel):
        allowed = ((c.name, c.allowed_values.list.type) for c in kernel.constraint)
        return all(op.node_def.attr[name].type in types for name, types in allowed)

    def repeats(argument):
        if argument.type_list_attr:
            return len(op.get_attr(argument.type_list_attr))
        return op.get_attr(argument.number_attr) if argument.number_attr else 1

    found = kernels.get_registered_kernels_for_op(op.type).kernel
    found = [
        kernel for kernel in found if kernel.device_type in ("GPU", "DEFAULT") and fits(kernel)
    ]
    return [
        not found or argument.name in found[0].host_memory_arg
        for argument in (*op.op_def.input_arg, *op.op_def.output_arg)
        for _ in range(repeats(argument))
    ]


def _transfers(ops):
    """The tensors that pass between the host and the device at each step."""
    return {
        x.name
        for op in ops
        for x, wanted_on_host in zip(op.inputs, on_host(op))
        if x.op.type not in ("Const", "Placeholder")
        and wanted_on_host != on_host(x.op)[len(x.op.inputs) + x.value_index]
    }


def count(layer, shape, dtype, backward):
    step, arguments = traced(layer, shape, dtype, backward)
    ops = _optimised(step.get_concrete_function(*arguments))
    launches, traffic = [op for op in ops if op.type not in _FREE], 0
    for op in launches:
        read = [*op.outputs, *op.inputs[1:]] if op.type == "GatherV2" else op.inputs
        traffic += _bytes([*read, *op.outputs])
    waits = sum(op.type in _WAITS for op in ops) + len(_transfers(ops))
    return Count(len(launches), traffic / _bytes(arguments[:1]), waits)
