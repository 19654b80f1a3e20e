"""Ops called from threads, forked workers and input pipelines."""

import ctypes
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf
import torch

import keras_pooling
from keras_pooling import ops
from keras_pooling.ops.engines.numba.kernels import records
from keras_pooling.ops.engines.numba.runtime import planning
from tests.conformance import agree, data
from tests.frameworks import EAGER, JIT, NUMPY, TORCH

# Large enough for the kernels to share the work among their own threads.
X = data(np.random.default_rng(0), (8, 64, 64, 32), "float32", "distinct")


@pytest.mark.parametrize("adapter", [*EAGER, JIT, NUMPY, TORCH], ids=str)
def test_eight_threads_at_once(adapter):
    barrier = threading.Barrier(8, timeout=120)

    def work(number):
        def pool(x):
            y = ops.fractional_max_pool(x, 1.5, overlapping=True, seed=number)
            return ops.average_pool(y, 3, 1, "same")

        x = np.roll(X, number, 0)
        if not adapter.differentiable:
            return adapter.call(pool, x)[0]
        return adapter.vjp(pool, x[:, :42, :42].copy(), x)[1]

    def together(number):
        barrier.wait()
        return work(number)

    with ThreadPoolExecutor(8) as pool:
        for number, result in enumerate(list(pool.map(together, range(8)))):
            assert result.tobytes() == work(number).tobytes()


def test_each_thread_has_its_own_engine():
    barrier = threading.Barrier(3, timeout=120)

    def chosen(name):
        with keras_pooling.use_engine(name):
            barrier.wait()
            line = keras_pooling.explain(X)
            barrier.wait()
        return line.split(":")[0]

    with ThreadPoolExecutor(3) as pool:
        names = ["numpy", "numba", "portable"]
        assert list(pool.map(chosen, names)) == names


@pytest.mark.parametrize("adapter", [NUMPY, TORCH], ids=str)
def test_work_is_shared_on_our_threads_or_those_of_torch(adapter, monkeypatch):
    monkeypatch.setenv("KERAS_POOLING_NUM_THREADS", "2")
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    seen, both, teams = set(), threading.Barrier(2, timeout=60), set()
    function = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64, ctypes.c_int64)

    def watched(*args):
        plan = planning.Plan(*args)
        kernel = function(plan.record.kernel)

        def spy(call, job):
            teams.add(records.Call.from_address(call).team_size)
            if threading.get_ident() not in seen:
                seen.add(threading.get_ident())
                both.wait()
            return kernel(call, job)

        plan.spy = function(spy)
        plan.record.kernel = ctypes.cast(plan.spy, ctypes.c_void_p).value
        return plan

    monkeypatch.setattr(planning, "plan", watched)
    (y,) = adapter.call(lambda x: ops.max_pool(x, 2), X)
    agree("y", y, X.reshape(8, 32, 2, 32, 2, 32).max((2, 4)))
    assert len(seen) == 2
    assert teams == {3 if adapter is TORCH else 0}


FORKING = """
import multiprocessing, os
os.environ["KERAS_POOLING_NUM_THREADS"] = "2"
import numpy as np, torch
from keras_pooling import ops

torch.set_num_threads(2)
x = {kind}(np.random.default_rng(0).standard_normal((8, 64, 64, 32), "float32"))
wanted = ops.max_pool(x, 3, 2)

def work(_):
    same = np.array_equal(ops.max_pool(x, 3, 2), wanted)
    return same, ops.fractional_boundaries(100, 70)[0].tobytes()

with multiprocessing.get_context("fork").Pool(2, maxtasksperchild=1) as workers:
    same, draws = zip(*workers.map_async(work, range(4), 1).get(120))
print(all(same), len(set(draws)), work(0)[0])
"""


@pytest.mark.slow_except("torch")
@pytest.mark.parametrize("kind", ["np.asarray", "torch.from_numpy"])
def test_forked_workers_after_the_parent_has_pooled(kind):
    """Each worker also draws its own unseeded regions."""
    script = FORKING.format(kind=kind)
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout.split() == ["True", "4", "True"], done.stderr


@pytest.mark.parametrize("name", ["auto", "numba"])
def test_inside_a_dataset(name):
    def pool(draw, x):
        return ops.max_pool(ops.fractional_average_pool(x, 1.5, seed=(7, draw)), 2)

    x = X[:, :12, :12, :3]
    with keras_pooling.use_engine(name):
        batches = tf.data.Dataset.from_tensor_slices(x).batch(3).enumerate()
        results = list(batches.map(pool, num_parallel_calls=3).as_numpy_iterator())
    assert len(results) == 3
    for draw, y in enumerate(results):
        agree(draw, y, pool(draw, x[3 * draw : 3 * draw + 3]), 1e-6)
