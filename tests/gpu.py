"""The tests that need an NVIDIA GPU. Run `make test-gpu`, or `python -m tests.gpu`.

They need the packages in `benchmarks/gpu_packages.py`, and no installation, network or pytest. Each
check has a process of its own, since a fault on a GPU spoils every later call in its process. Name
one check to run it in this process, as under compute-sanitizer: `python -m tests.gpu narrow`.
"""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import keras_pooling
from keras_pooling import ops
from keras_pooling.ops.core import caching
from keras_pooling.ops.engines.cuda import driver
from tests import conformance, frameworks
from tests.engines import narrow_cases

MOST_SECONDS = 270
"""For all checks together."""
CUPY, TORCH = frameworks.CuPy(), frameworks.Torch("cuda")
JAX, JIT = frameworks.Jax("gpu"), frameworks.Jax("gpu", "jit")
NOISE = np.random.default_rng(0).standard_normal((8, 61, 61, 32), "float32")


def on_cpu(op, *args, **kwargs):
    with keras_pooling.use_engine("numpy"):
        return op(NOISE, *args, **kwargs)


def conforms(adapter, count):
    said = keras_pooling.explain(adapter.tensor(NOISE))
    assert said.startswith("cuda"), said
    types = ("float32",) * 8 + conformance.FLOATS + conformance.DTYPES
    for case in [*conformance.ROWS, *conformance.random_cases(0, count, types)]:
        conformance.check(case, adapter)


def cupy():
    conforms(CUPY, 80)


def torch():
    conforms(TORCH, 80)


def jax():
    conforms(JAX, 26)
    conforms(JIT, 26)


def narrow():
    """Every loop of the kernels for narrow windows."""
    for case in narrow_cases.cases():
        conformance.check(case, TORCH)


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
    library, wanted = TORCH.module, on_cpu(ops.fractional_max_pool, 1.4, seed=(1, 2))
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
        lambda x: ops.max_pool(x, 3, 1, "same", data_format="channels_first"),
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
    np.testing.assert_array_equal(TORCH.array(y.permute(0, 2, 3, 1)), on_cpu(ops.max_pool, 2))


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


_GENERATOR = """
import numpy as np, torch
from keras_pooling import layers, ops
values = np.random.default_rng(0).standard_normal((4, 21, 21, 3), "float32")
x, layer = torch.tensor(values, device="cuda"), layers.FractionalMaxPooling2D(1.4, seed=7)
def check(y, draw):
    assert np.array_equal(y.cpu(), ops.fractional_max_pool(values, 1.4, seed=(7, draw))), draw
for draw in range(3):
    check(layer(x, training=True), draw)
torch.cuda._sleep(2 * 10**9)
y = layer(x, training=True)
assert not torch.cuda.current_stream().query(), "the host waited for the device"
check(y, 3)
with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
    y = layer(x, training=True)
for draw in 4, 5:
    graph.replay()
    check(y, draw)
check(layer(x, training=True), 6)
"""


def _in_keras(script, backend, engine):
    env = {**os.environ, "KERAS_BACKEND": backend, "KERAS_POOLING_ENGINE": engine}
    subprocess.run([sys.executable, "-c", script], env=env, check=True)


def keras():
    for backend in ("jax", "torch"):
        _in_keras(_FIT, backend, "cuda")


def generator():
    """A layer in stock ops draws on the host with no wait, and in a CUDA graph on the device."""
    _in_keras(_GENERATOR, "torch", "portable")


CHECKS = {
    f.__name__: f
    for f in (
        cupy,
        torch,
        jax,
        narrow,
        defaults,
        denormals,
        streams,
        repeats,
        graphs,
        launches,
        cliffs,
        huge,
        keras,
        generator,
    )
}


def _passes(name, deadline):
    start, command = time.monotonic(), [sys.executable, "-m", "tests.gpu", name]
    try:
        outcome = (
            "FAILED" if subprocess.run(command, timeout=deadline - start).returncode else "passed"
        )
    except subprocess.TimeoutExpired:
        outcome = "RAN OUT OF TIME (run it alone, by its name)"
    print(f"{name}: {outcome} in {time.monotonic() - start:.0f} s", flush=True)
    return outcome == "passed"


def main(names):
    if unknown := set(names) - set(CHECKS):
        return f"No such check: {', '.join(unknown)}. There are: {', '.join(CHECKS)}."
    if reason := driver.missing():
        return f"These tests need an NVIDIA GPU, and {reason}."
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # several processes share it
    if len(names) == 1:
        with keras_pooling.use_engine("cuda"):
            return CHECKS[names[0]]()
    names, deadline = names or list(CHECKS), time.monotonic() + MOST_SECONDS
    with ThreadPoolExecutor(min(os.cpu_count(), 8)) as pool:  # most of their time is compilation
        results = pool.map(lambda name: _passes(name, deadline), names)
        failed = [name for name, passed in zip(names, results) if not passed]
    return f"Failed: {', '.join(failed)}" if failed else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
