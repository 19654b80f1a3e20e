"""Two replicas on the CPU, in each backend's own way. Each gets the whole batch of a model."""

import contextlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import keras

from benchmarks import timing

COUNT = 2
_STORE = "KERAS_POOLING_BENCHMARK_STORE"
"""Set for torch's second process: the file through which it finds the first."""


class OneDevice:
    batches = 1
    """How many replicas' batches one call is given."""
    reports = True
    scope = staticmethod(contextlib.nullcontext)
    interleave = staticmethod(timing.interleave)


class _DataParallel(OneDevice):
    batches = COUNT


class _Mirrored(OneDevice):
    """Keras's `*_on_batch` gives each of TensorFlow's replicas all of the batch."""

    def __init__(self, strategy):
        self.scope = strategy.scope


class _Processes(OneDevice):
    """The first process times the runs, and tells the second which one comes next."""

    def __init__(self, rank):
        self.reports = rank == 0

    def _agreed(self, number):
        import torch

        shared = torch.tensor(number)
        torch.distributed.broadcast(shared, 0)
        return int(shared)

    def interleave(self, runs, rounds):
        calls, done = list(runs.values()), -1
        if not self.reports:
            while (number := self._agreed(0)) != done:
                calls[number]()
            return None
        announced = {
            name: lambda number=number: calls[self._agreed(number)]()
            for number, name in enumerate(runs)
        }
        seconds = timing.interleave(announced, rounds)
        self._agreed(done)
        return seconds


@contextlib.contextmanager
def started():
    backend = keras.backend.backend()
    if backend == "jax":
        import jax

        jax.config.update("jax_num_cpu_devices", COUNT)
        keras.distribution.set_distribution(keras.distribution.DataParallel())
        yield _DataParallel()
    elif backend == "tensorflow":
        import tensorflow as tf

        (cpu,) = tf.config.list_physical_devices("CPU")
        halves = [tf.config.LogicalDeviceConfiguration()] * COUNT
        tf.config.set_logical_device_configuration(cpu, halves)
        yield _Mirrored(tf.distribute.MirroredStrategy([f"CPU:{i}" for i in range(COUNT)]))
    elif _STORE in os.environ:
        yield _joined(os.environ[_STORE], rank=1)
    else:
        with tempfile.TemporaryDirectory() as folder:
            store = Path(folder, "store").as_uri()
            with subprocess.Popen(sys.orig_argv, env=os.environ | {_STORE: store}) as second:
                try:
                    yield _joined(store, rank=0)
                finally:
                    second.kill()


def _joined(store, rank):
    """Keras wraps a model in `DistributedDataParallel` once there is a process group."""
    import torch

    torch.set_num_threads(max(torch.get_num_threads() // COUNT, 1))
    os.environ["KERAS_POOLING_NUM_THREADS"] = str(torch.get_num_threads())
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.distributed.init_process_group("gloo", store, rank=rank, world_size=COUNT)
    return _Processes(rank)
