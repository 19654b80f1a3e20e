"""Ops called from threads, forked workers and input pipelines."""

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
from keras_pooling.ops.engines import threads
from tests.conformance import agree, data
from tests.frameworks import EAGER, JIT

# Large enough for the kernels to share the work among their own threads.
X = data(np.random.default_rng(0), (8, 64, 64, 32), "float32", "distinct")


@pytest.mark.parametrize("adapter", [*EAGER, JIT], ids=str)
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


def test_work_is_shared_on_the_threads_of_torch(monkeypatch):
    monkeypatch.setenv("KERAS_POOLING_NUM_THREADS", "2")
    seen = []

    def work(_):
        seen.append(threading.get_ident())
        if threading.current_thread() is not threading.main_thread():
            raise KeyError(threading.current_thread().name)

    # Python calls a thread that it did not start a dummy.
    with threads.borrowed(torch._C.__file__, 3), pytest.raises(KeyError, match="Dummy"):
        threads.share(work, 8)
    assert len(seen) == len(set(seen)) == 2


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
