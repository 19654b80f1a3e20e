"""Counts the kernels of a program that XLA has compiled for a GPU that is absent.

It needs JAX's CUDA plug-in, which compiles TensorFlow's programs too.
"""

import functools
import math
import re
from unittest import mock

import jax
import keras
import numpy as np
from jax.experimental import topologies
from jax.extend.mlir import ir
from jax.interpreters import mlir
from jaxlib import xla_client

from benchmarks.counts import Count

_A100 = """
gpu_device_info {
  cuda_compute_capability { major: 8 minor: 0 }
  core_count: 108  fpus_per_core: 64  clock_rate_ghz: 1.41
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  registers_per_block_limit: 65536  registers_per_core_limit: 65536
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 166912
  shared_memory_per_core: 167936  l2_cache_size: 41943040
  device_memory_size: 85049802752  memory_bandwidth: 2039000000000
}
platform_name: "CUDA"
device_description_str: "NVIDIA A100"
dnn_version_info { major: 9 minor: 10 }
runtime_version { major: 13 }
"""
_FREE = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast"}
_WAITS = {"conditional", "while"}
_INSTRUCTION = re.compile(r"^ +(?:ROOT )?%(\S+) = (\(.*?\)|\S+) ([a-z-]+)\(([^)]*)\)", re.MULTILINE)


@functools.cache
def _device():
    found = topologies.get_topology_desc("A100", "cuda", target_config=_A100, topology="1x1x1")
    return found.devices[0]


def _from_jax(layer, shape, dtype, backward):
    def step(state, x, *dy):
        def pool(x):
            return layer.stateless_call([], state, x, training=backward)

        if not backward:
            return pool(x)[0]
        y, pull, state = jax.vjp(pool, x, has_aux=True)
        return y, pull(*dy), state

    layer(keras.Input(batch_shape=shape, dtype=dtype))  # builds it
    sharding = jax.sharding.SingleDeviceSharding(_device())
    spec = functools.partial(jax.ShapeDtypeStruct, sharding=sharding)
    shapes = [shape, layer.compute_output_shape(shape)] if backward else [shape]
    state = [spec(each.shape, each.dtype) for each in layer.non_trainable_variables]
    # As on a machine with a GPU and CuPy, so that a route to the `cuda` engine would show.
    with (
        mock.patch("keras_pooling.ops.backends.jax.context._platform", return_value="cuda"),
        mock.patch("keras_pooling.ops.engines.fallback", return_value=None),
    ):
        return jax.jit(step).lower(state, *(spec(each, dtype) for each in shapes)).as_text()


def _from_tensorflow(layer, shape, dtype, backward):
    from benchmarks.counts import tensorflow_graph

    step, arguments = tensorflow_graph.traced(layer, shape, dtype, backward, jit_compile=True)
    text = step.experimental_get_compiler_ir(*arguments)("stablehlo")
    return re.sub(r"mhlo\.copy (%\w+)", r"stablehlo.convert \1", text)  # JAX knows no such op


def compiled(layer, shape, dtype, backward):
    """The optimised HLO."""
    lower = _from_jax if keras.backend.backend() == "jax" else _from_tensorflow
    module = ir.Module.parse(lower(layer, shape, dtype, backward), mlir.make_ir_context())
    options = xla_client.CompileOptions()
    options.env_option_overrides = [("xla_gpu_autotune_level", 0)]  # tuning needs the device
    program = _device().client.compile(module, xla_client.DeviceList((_device(),)), options)
    return program.hlo_modules()[0].to_string()


def _bytes(types):
    """A boolean, whose type names no width, takes a byte."""
    found = re.findall(r"[a-z](\d*)\[([\d,]*)\]", types)
    return sum(
        int(bits or 8) // 8 * math.prod(int(n) for n in sizes.split(",") if n)
        for bits, sizes in found
    )


def count(layer, shape, dtype, backward):
    text = compiled(layer, shape, dtype, backward)
    instructions = _INSTRUCTION.findall(text.partition("\nENTRY ")[2])
    sizes = {name: _bytes(types) for name, types, _, _ in instructions}
    launches = [(name, kind, read) for name, _, kind, read in instructions if kind not in _FREE]
    traffic = sum(
        sizes[each]
        for name, _, read in launches
        for each in (name, *re.findall(r"%([\w.-]+)", read))
    )
    waits = sum(kind in _WAITS for _, kind, _ in launches) + text.count('_callback"')
    return Count(len(launches), traffic / (math.prod(shape) * np.dtype(dtype).itemsize), waits)
