"""Compiled programs reach the CPU kernels with no Python, through the directory of plans."""

import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf
import torch

from keras_pooling import ops, use_engine
from keras_pooling.ops.engines import numba
from keras_pooling.ops.engines.numba.runtime import plan_directory, planning
from keras_pooling.ops.geometry import sampler
from tests import spies
from tests.conformance import Case, agree, check, data
from tests.frameworks import GRAPH, JIT, NUMPY, TENSORFLOW, Torch
from tests.ops.test_portable import FRACTIONAL, REGULAR, SAME, X, with_gradient


def fractional(x, seed):
    return ops.fractional_max_pool(x, 1.5, overlapping=True, seed=seed)


@pytest.mark.parametrize("adapter", [GRAPH, JIT], ids=str)
def test_a_warm_call_runs_no_python_and_draws_for_itself(adapter):
    function, x = adapter.compiled(with_gradient(adapter, fractional)), adapter.tensor(X)
    wanted = [
        Case("fractional_max_pool", X, {**FRACTIONAL, "seed": (4, i)}).expected() for i in (1, 2)
    ]
    with use_engine("numba"), mock.patch.object(sampler, "draw", None):
        np.asarray(function(x, adapter.tensor(np.array([4, 0], "int32")))[1])
        with (
            mock.patch.object(plan_directory, "_planned", None),
            mock.patch.object(numba, "run", None),
        ):
            for draw, result in enumerate(wanted, 1):
                y, dx = function(x, adapter.tensor(np.array([4, draw], "int32")))
                agree("values", np.asarray(y), result.values)
                agree("gradient", np.asarray(dx), result.gradient(result.values))


@pytest.mark.parametrize("pseudo_random", [False, True])
def test_the_kernels_draw_the_edges_of_the_sampler(pseudo_random):
    rng = np.random.default_rng(0)
    for n in [*range(1, 40), 1000, 70_001]:
        for m in {1, n, *rng.integers(1, n + 1, 6).tolist()}:
            options = {"pseudo_random": pseudo_random, "seed": rng.integers(0, 2**31, 2)}
            (edges,) = ops.fractional_boundaries(n, m, **options)
            cells = np.arange(n, dtype="float32").reshape(1, n, 1)
            with use_engine("numba"):
                last = ops.fractional_max_pool(cells, output_size=m, **options)
            np.testing.assert_array_equal(last.ravel() + 1, edges[1:])


def dynamic_graph():
    with use_engine("numba"):
        function = tf.function(lambda x: ops.max_pool(x, 3, 2, "same"))
        return function.get_concrete_function(tf.TensorSpec((None, None, 4)))


def test_plans_come_and_go_while_threads_use_them(monkeypatch):
    monkeypatch.setattr(plan_directory, "MOST_PLANS", 3)
    monkeypatch.setattr(planning, "plan", planning.Plan)  # so that the directory alone keeps them
    function = dynamic_graph()

    def work(number):
        x = data(np.random.default_rng(number), (1, 20 + number % 17, 4), "float32")
        with use_engine("numpy"):
            return np.array_equal(function(x), ops.max_pool(x, 3, 2, "same"))

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(300))) == [True] * 300
    function(np.ones((1, 99, 4), "float32"))
    assert len(plan_directory._entries) == 3 and len(plan_directory._retired) <= 2


@pytest.mark.parametrize("adapter", [GRAPH, JIT], ids=str)
def test_a_plan_that_cannot_be_made_is_an_error_of_the_framework(adapter):
    function, x = adapter.compiled(REGULAR[0]), adapter.tensor(X)
    with use_engine("numba"):
        np.asarray(function(x))
    spies.forget_plans()
    broken = mock.patch.object(planning, "plan", side_effect=OSError("no room"))
    with broken, pytest.raises((tf.errors.OpError, ValueError, RuntimeError), match="no room"):
        np.asarray(function(x))
    agree("values", np.asarray(function(x)), REGULAR[0].expected().values)


def test_a_graph_traced_without_a_tape_can_be_differentiated():
    with use_engine("numba"):
        pool = GRAPH.compiled(REGULAR[1]).get_concrete_function(tf.TensorSpec(X.shape))
    result = REGULAR[1].expected()
    _, dx = TENSORFLOW.vjp(pool, result.values.astype("float32"), X)
    agree("gradient", dx, result.gradient(result.values))


CACHED = """
import sys, jax, numpy as np
from keras_pooling import ops
jax.config.update("jax_compilation_cache_dir", sys.argv[1])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
x = np.array([1, 5, 3, 2], "float32").reshape(1, 4, 1)
pool = jax.jit(jax.grad(lambda x: ops.max_pool(x, 2).sum()))
assert "keras_pooling" in pool.lower(x).as_text()
hits = []
jax.monitoring.register_event_listener(lambda event, **_: hits.append(event))
print(np.asarray(pool(x)).ravel().tolist(), hits.count("/jax/compilation_cache/cache_hits"))
"""


def test_jax_finds_a_program_in_its_persistent_cache(tmp_path):
    command, env = [sys.executable, "-c", CACHED, tmp_path], {**os.environ, "XLA_FLAGS": ""}
    said = [subprocess.check_output(command, env=env, text=True).strip() for _ in range(2)]
    assert said == ["[0.0, 1.0, 1.0, 0.0] 0", "[0.0, 1.0, 1.0, 0.0] 1"]


class FirstOrder(Torch):
    def pull(self, function, x, dy):
        results = function(x.requires_grad_())
        return results, torch.autograd.grad(results[0], x, dy)[0]


@pytest.mark.parametrize(
    ("adapter", "scale", "shape"),
    [
        (NUMPY, 1e30, (16, 7, 8, 3)),
        (FirstOrder(), 1e-30, (2, 11, 10, 24)),
        (FirstOrder(), 1e30, (1, 4, 1200, 1)),
        (GRAPH, 1e30, (2, 11, 10, 24)),
        (JIT, 1e-30, (16, 7, 8, 3)),
    ],
    ids=str,
)
def test_the_fused_norm(adapter, scale, shape):
    x = data(np.random.default_rng(0), shape, "float32", "special") * np.float32(scale)
    x[:, :4, :4] = 0
    noted = []
    with use_engine("numba"), spies.kernel_runs(lambda primitive: noted.append(primitive.name)):
        for size, stride in (2, 2), (3, 2), (9, 1):
            options = {"pool_size": size, "strides": stride, **SAME}
            check(Case("lp_pool", x, options, dy=np.arange(-8, 9) / 4), adapter)
    assert set(noted) == ({"NORM", "NORM_GRADIENT"} if adapter.differentiable else {"NORM"})


EXITING = """
import tensorflow as tf
from keras_pooling import ops, use_engine

with use_engine("numba"):
    pool = tf.function(lambda x: ops.max_pool(x, 2), autograph=False)
    pool = pool.get_concrete_function(tf.TensorSpec((1, None, 3)))
    sizes = tf.data.Dataset.range(4, 10**9)
    batches = iter(sizes.map(lambda n: pool(tf.ones((1, n, 3))), 2).prefetch(10**5))
next(batches)
"""
LAST_HANDLER = """
import atexit
atexit.register(lambda: print(pool(tf.ones((1, 2, 3))).shape))
"""


@pytest.mark.slow
def test_python_exits_while_a_pipeline_plans_new_shapes_and_exit_handlers_still_pool():
    command = [sys.executable, "-c", LAST_HANDLER + EXITING]
    assert subprocess.check_output(command, text=True, timeout=120).strip() == "(1, 1, 3)"


def test_an_interrupt_while_a_program_plans_is_a_keyboard_interrupt(monkeypatch):
    function, x = JIT.compiled(REGULAR[0]), JIT.tensor(X)
    np.asarray(function(x))
    spies.forget_plans()

    def interrupted(entry, publish=plan_directory._publish):
        os.kill(os.getpid(), signal.SIGINT)
        time.sleep(0.05)
        publish(entry)

    monkeypatch.setattr(plan_directory, "_publish", interrupted)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            np.asarray(function(x))
            time.sleep(60)
    finally:
        signal.signal(signal.SIGINT, previous)
    agree("values", np.asarray(function(x)), REGULAR[0].expected().values)
