"""The tests that need an NVIDIA GPU. Run `python -m tests.gpu` from the checkout.

It needs CuPy, torch and JAX, and Keras for the last check; no installation, network or pytest.
Name checks to run only those, as under compute-sanitizer: `python -m tests.gpu cupy`.
"""

import os
import subprocess
import sys
import time
import traceback

import numpy as np

import keras_pooling
from keras_pooling import ops
from keras_pooling.ops.core import caching
from keras_pooling.ops.engines.cuda import driver
from tests import conformance, frameworks

CUPY, TORCH = frameworks.CuPy(), frameworks.Torch("cuda")
JAX, JIT = frameworks.Jax("gpu"), frameworks.Jax("gpu", "jit")
NOISE = np.random.default_rng(0).standard_normal((8, 61, 61, 32), "float32")


def conforms(adapter, count):
    said = keras_pooling.explain(adapter.tensor(NOISE))
    assert said.startswith("cuda"), said
    types = ("float32",) * 8 + conformance.FLOATS + conformance.DTYPES
    for case in [*conformance.ROWS, *conformance.random_cases(0, count, types)]:
        conformance.check(case, adapter)


def cupy():
    conforms(CUPY, 130)


def torch():
    conforms(TORCH, 130)


def jax():
    conforms(JAX, 26)
    conforms(JIT, 52)


def defaults():
    """What a user gets: mostly the frameworks' own ops, whose ties must go to the first cell."""
    with keras_pooling.use_engine("auto"):
        for adapter, count in (TORCH, 130), (JIT, 52):
            for case in [
                *conformance.ROWS,
                *conformance.random_cases(1, count, conformance.FLOATS),
            ]:
                conformance.check(case, adapter)


def denormals():
    x = np.array([1, 3, 2], "int32").view("float32").reshape(1, 3, 1)
    y, index = CUPY.call(lambda x: ops.max_pool(x, 3, return_indices=True), x)
    assert (y.view("int32").item(), index.item()) == (3, 1)


def streams():
    """The input is written behind a long wait on a side stream, which the host must not share."""
    library, wanted = TORCH.module, ops.fractional_max_pool(NOISE, 1.4, seed=(1, 2))
    noise, seed = TORCH.tensor(NOISE), TORCH.tensor(np.array([1, 2], "int32"))
    side, x = library.cuda.Stream(), library.zeros_like(noise)
    for waits in (False, True):  # the first round compiles and allocates
        x.zero_()
        library.cuda.synchronize()
        with library.cuda.stream(side):
            library.cuda._sleep(2 * 10**9 * waits)
            x.copy_(noise)
            made = [ops.fractional_max_pool(x, 1.4, seed=s) for s in ((1, 2), seed)]
            assert not (waits and side.query()), "the host waited for the stream"
            for y in made:
                np.testing.assert_array_equal(TORCH.array(y), wanted)
    with CUPY.module.cuda.Stream(non_blocking=True):
        y = ops.fractional_max_pool(CUPY.tensor(NOISE) + 0, 1.4, seed=(1, 2))
        np.testing.assert_array_equal(y.get(), wanted)


def repeats():
    indices = TORCH.tensor(np.random.default_rng(1).integers(0, 81, NOISE.shape))
    for function in (
        lambda x: ops.max_pool(x, 3, 1, "same"),
        lambda x: ops.average_pool(x, 13, 1, "same"),
        lambda x: ops.fractional_average_pool(x, 1.4, overlapping=True, seed=0, per_sample=True),
        lambda x: ops.max_unpool(x, indices, 9),
    ):
        (y,) = TORCH.call(function, NOISE)
        runs = [TORCH.vjp(function, y, NOISE) for _ in range(5)]
        assert len({(y.tobytes(), dx.tobytes()) for (y,), dx in runs}) == 1


def graphs():
    """Each op with its gradient in a CUDA graph, after torch's warm-up on another stream."""
    library = TORCH.module
    for case in conformance.random_cases(3, 22):
        x, *others = map(TORCH.tensor, (case.x, *case.others))

        def both(x=x.requires_grad_(), others=others, case=case):  # noqa: B008
            y = case(x, *others)
            y = y[0] if isinstance(y, tuple) else y
            return y, *library.autograd.grad(y, x, library.ones_like(y))

        side, graph = library.cuda.Stream(), library.cuda.CUDAGraph()
        side.wait_stream(library.cuda.current_stream())
        with library.cuda.stream(side):
            wanted = [TORCH.array(part) for part in both()]
        with library.cuda.graph(graph):
            made = both()
        caching._kept.clear()
        graph.replay()
        for part, expected in zip(made, wanted, strict=True):
            np.testing.assert_array_equal(TORCH.array(part), expected)


def launches():
    """A fractional op's step, with its seed on the device, as the profiler sees it."""
    library, x = TORCH.module, TORCH.tensor(NOISE).requires_grad_()
    seed, dy = TORCH.tensor(np.array([1, 2], "int32")), TORCH.tensor(NOISE[:, :43, :43].copy())
    for _ in range(2):  # the first round compiles
        with library.profiler.profile(activities=[library.profiler.ProfilerActivity.CUDA]) as run:
            library.autograd.grad(ops.fractional_max_pool(x, 1.4, seed=seed), x, dy)
            library.cuda.synchronize()
    on_device = [event.name for event in run.events() if event.device_type.name == "CUDA"]
    assert on_device == ["entry"] * 4, on_device


def cliffs():
    """Long windows in parts, a long fractional average, and torch's `channels_last` format."""
    signal = conformance.data(np.random.default_rng(0), (2, 5000, 4), "float32")
    for op, options in [
        ("average_pool", {"pool_size": 5000}),
        ("max_pool", {"pool_size": 2000, "padding": "same", "return_indices": True}),
        ("fractional_average_pool", {"pooling_ratio": 1.4, "overlapping": True, "seed": 0}),
    ]:
        conformance.check(conformance.Case(op, signal, options), TORCH)
    y = ops.max_pool(TORCH.tensor(NOISE).permute(0, 3, 1, 2), 2, data_format="channels_first")
    assert y.is_contiguous(memory_format=TORCH.module.channels_last)
    np.testing.assert_array_equal(TORCH.array(y.permute(0, 2, 3, 1)), ops.max_pool(NOISE, 2))


def huge():
    sample = np.random.default_rng(2).integers(0, 250, (1, 1024, 1024, 64), "uint8")
    shifts = CUPY.module.arange(33, dtype="uint8").reshape(33, 1, 1, 1) % 5
    x = CUPY.tensor(sample) + shifts
    assert x.size > 2**31
    wanted = CUPY.tensor(sample.reshape(1, 512, 2, 512, 2, 64).max((2, 4))) + shifts
    assert (ops.max_pool(x, 2) == wanted).all()


_FIT = """
from unittest import mock
import keras, numpy as np
from keras_pooling import layers
from keras_pooling.ops.engines import cuda
keras.utils.set_random_seed(0)
x = np.random.default_rng(0).standard_normal((64, 12, 12, 1), "float32")
pool = layers.FractionalMaxPooling2D(1.4, overlapping=True)
head = [keras.layers.GlobalAveragePooling2D(), keras.layers.Dense(1)]
model = keras.Sequential([keras.Input(x.shape[1:]), keras.layers.Conv2D(8, 3), pool, *head])
model.compile("sgd", "mse")
with mock.patch.object(cuda, "run", side_effect=cuda.run) as spy:
    losses = model.fit(x, np.full((64, 1), 3.0), epochs=10, verbose=0).history["loss"]
assert {"ARGMAX", "SCATTER_ADD"} <= {call.args[0].name for call in spy.call_args_list}
assert losses[-1] < losses[0] / 2, losses
"""


def keras():
    for backend in ("jax", "torch"):
        env = {**os.environ, "KERAS_BACKEND": backend, "KERAS_POOLING_ENGINE": "cuda"}
        subprocess.run([sys.executable, "-c", _FIT], env=env, check=True)


CHECKS = {
    f.__name__: f
    for f in (
        cupy,
        torch,
        jax,
        defaults,
        denormals,
        streams,
        repeats,
        graphs,
        launches,
        cliffs,
        huge,
        keras,
    )
}


def main(names):
    if unknown := set(names) - set(CHECKS):
        return f"No such check: {', '.join(unknown)}. There are: {', '.join(CHECKS)}."
    if reason := driver.missing():
        return f"These tests need an NVIDIA GPU, and {reason}."
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # three frameworks share it
    failed = []
    for name in names or CHECKS:
        start = time.monotonic()
        try:
            with keras_pooling.use_engine("cuda"):
                CHECKS[name]()
        except Exception:
            traceback.print_exc()
            failed.append(name)
        outcome = "FAILED" if name in failed else "passed"
        print(f"{name}: {outcome} in {time.monotonic() - start:.0f} s", flush=True)
    return f"Failed: {', '.join(failed)}" if failed else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
