"""Makes the ops take the stock forms of another device, while the tensors stay on the CPU."""

import contextlib
from unittest import mock

import jax

from benchmarks.counts import eager_torch, tensorflow_graph
from keras_pooling import use_engine
from keras_pooling.ops.core.context import Context, Mode
from tests.frameworks import JIT, TORCH


@contextlib.contextmanager
def described_as(adapter, device):
    with contextlib.ExitStack() as stack:
        if adapter is JIT and device != "cpu":  # JAX learns its device when it lowers a program
            program = Context("JAX", device, Mode.COMPILED)
            name = "keras_pooling.ops.backends.jax.context.of_program"
            stack.enter_context(mock.patch(name, lambda _: program))
            jax.clear_caches()
            stack.callback(jax.clear_caches)
        else:
            stack.enter_context(use_engine("portable"))
        if adapter is TORCH:
            stack.enter_context(eager_torch.as_on_a_gpu(device))
        elif adapter is not JIT and device != "cpu":
            stack.enter_context(tensorflow_graph.as_on_a_gpu())
        yield
