"""What a long run keeps, and what a damaged cache, a fork or a quota does."""

import os
import subprocess
import sys

import numpy as np
import pytest

from keras_pooling import ops, use_engine
from keras_pooling.compat import tf_nn
from keras_pooling.ops.core import caching
from keras_pooling.ops.engines.numba.runtime import planning


def test_the_caches_share_one_bound_on_their_bytes():
    before = set(caching._kept)
    for clip in range(16):
        z = np.zeros((1, 480_000 + clip, 1), "float32")
        ops.adaptive_average_pool(z, 400_000)
        tf_nn.fractional_max_pool(z[..., None], [1, 1.1, 1, 1], True, seed=1)
    kept = [caching._kept[key][0] for key in set(caching._kept) - before]
    arrays = [part for entry in kept for part in (entry if isinstance(entry, tuple) else [entry])]
    assert caching.MOST_BYTES / 2 < sum(part.nbytes for part in arrays) <= caching.MOST_BYTES


@pytest.mark.parametrize("op", [ops.max_pool, ops.average_pool])
def test_a_long_signal_has_a_short_table(op, monkeypatch):
    plans = []
    monkeypatch.setattr(planning, "plan", lambda *a: plans.append(planning.Plan(*a)) or plans[-1])
    z = np.random.default_rng(0).random((1, 300_001, 1), "float32")
    y = op(z, 5, 1, "same")
    assert [plan.nbytes < 2000 for plan in plans] == [True]
    with use_engine("numpy"):
        np.testing.assert_allclose(y, op(z, 5, 1, "same"), rtol=1e-6)


POOL = """
import numpy as np
from keras_pooling import ops
print(ops.max_pool(np.array([1, 5, 3, 2], "float32").reshape(1, 4, 1), 2).ravel().tolist())
"""
FULL_DISK = """
import resource, signal
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
"""


def pools(folder, before=""):
    env = {**os.environ, "NUMBA_CACHE_DIR": str(folder), "PYTHONDONTWRITEBYTECODE": "1"}
    said = subprocess.check_output([sys.executable, "-c", before + POOL], env=env, timeout=120)
    return said.splitlines()[-1] == b"[5.0, 3.0]"


@pytest.mark.slow
def test_a_damaged_or_full_cache_costs_a_compilation(tmp_path):
    def files():
        return {path: path.read_bytes() for path in tmp_path.rglob("*.nb[ic]")}

    assert pools(tmp_path, FULL_DISK) and pools(tmp_path)
    whole = files()
    assert whole and pools(tmp_path) and files() == whole
    for damage in (
        lambda data: data[: len(data) // 2],
        lambda data: data[:200] + bytes(len(data) // 2) + data[200 + len(data) // 2 :],
    ):
        damaged = {path: damage(data) for path, data in whole.items()}
        for path, data in damaged.items():
            path.write_bytes(data)
        assert pools(tmp_path)
        assert all(data != damaged[path] for path, data in files().items())


@pytest.mark.slow
def test_kernels_that_were_built_without_optimisation_serve_no_other_process(tmp_path):
    assert pools(tmp_path, "import os; os.environ['NUMBA_OPT'] = '0'")
    plain = len([*tmp_path.rglob("*.nbc")])
    assert pools(tmp_path) and len([*tmp_path.rglob("*.nbc")]) == 2 * plain > 0


FORKING = """
import os, threading, time
import numpy as np
from keras_pooling import ops
x = np.ones((1, 64, 64, 8), "float32")
threading.Thread(target=lambda: [ops.average_pool(x, size) for size in (2, 3, 4)]).start()
for turn in range(4):
    time.sleep(0.25)
    if (child := os.fork()) == 0:
        os._exit(int(ops.max_pool(x, 2).sum() != 32 * 32 * 8))
    assert os.waitpid(child, 0)[1] == 0
"""


def test_a_fork_while_another_thread_compiles(tmp_path):
    assert pools(tmp_path, FORKING)


def test_a_process_that_is_pinned_to_one_core_takes_one_thread():
    program = (
        "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]); "
        "from keras_pooling.ops.engines import threads; print(threads.count())"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "1\n"
