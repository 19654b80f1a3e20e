"""The GPU engine: CUDA C++ that CuPy compiles and launches on the caller's stream."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from keras_pooling.ops.core import caching, primitives, probing
from keras_pooling.ops.core.host import HOST
from keras_pooling.ops.core.primitives import Primitive
from keras_pooling.ops.core.windows import Windows
from keras_pooling.ops.engines.cuda import driver
from keras_pooling.ops.engines.cuda.driver import (
    Buffer,
    Queue,
    capsule_pointer,
)
from keras_pooling.ops.engines.cuda.kernel_choice import PACK_BYTES
from keras_pooling.ops.engines.cuda.planning import Plan, Planner
from keras_pooling.ops.engines.cuda.records import Address
from keras_pooling.ops.geometry import sliding

__all__ = ["Buffer", "Queue", "capsule_pointer", "obstacle", "run", "trial"]


def obstacle(dtype: str) -> str | None:
    return driver.missing()


@functools.cache
def trial(device: int) -> str | None:
    """Pools one tiny input on a device. If that fails, this warns and returns the reason."""
    reason = (
        f"the CUDA kernels on GPU {device}, which need the extra keras-pooling[cuda] for CUDA 12 "
        "or keras-pooling[cuda13] for CUDA 13,"
    )
    return probing.obstacle(reason, functools.partial(_pool_a_sample, device))


def _pool_a_sample(device: int) -> None:
    queue, windows = Queue(device, 0), Windows(1, sliding.axes(HOST, sliding.rules(1, 2), (4,)))
    with queue.current():
        x = queue.upload(np.array([1, 5, -3, -2], np.float32).reshape(1, 4, 1))
    found = driver.fetch(run(Primitive.MAX, windows, [x], [])[0]).ravel().tolist()
    if found != [5, -2]:
        raise RuntimeError(f"it gave {found} for [5, -2]")


_captured: dict[int, Buffer] = {}
"""Tables that a captured CUDA graph may read. They are never freed, because there is no way to
learn when the graph is destroyed."""


@caching.cached(lambda plan: sum(table.nbytes for table in plan.tables.values()))
def _plan(
    primitive: Primitive,
    windows: Windows,
    shape: tuple[int, ...],
    types: tuple[str, str],
    samples: tuple[int, ...],
    aligned: bool,
) -> Plan:
    return Planner(primitive, windows, shape, samples).build(*types, aligned)


def _on_device(queue: Queue, table: np.ndarray, copies: dict[int, Buffer]) -> Buffer:
    """Returns the table on the queue's device. `copies` caches its uploads, by device."""
    if queue.device not in copies:
        copies.setdefault(queue.device, queue.upload(table))
    if queue.capturing():
        _captured[copies[queue.device].pointer] = copies[queue.device]
    return copies[queue.device]


@caching.cached(lambda made: 2 * made[0].nbytes)
def _runtime_table(content: bytes) -> tuple[np.ndarray, dict[int, Buffer]]:
    return np.frombuffer(content, np.int32), {}


def _is_one_draw(seeds: np.ndarray) -> bool:
    """Whether all samples share a seed and draw number, and any sample numbers are 0, 1, 2..."""
    rows = np.atleast_2d(seeds)
    numbered = rows.shape[1] == 2 or np.array_equal(rows[:, 2], np.arange(len(rows)))
    return numbered and bool((rows[:, :2] == rows[0, :2]).all())


def run(
    primitive: Primitive,
    windows: Windows,
    operands: Sequence[Buffer],
    runtime_tables: Sequence[Buffer | np.ndarray],
    outputs: Sequence[Buffer] | None = None,
) -> Sequence[Buffer]:
    x, queue = operands[0], operands[0].queue
    shapes = [array.shape for array in (*operands, *runtime_tables)]
    samples = primitives.check(primitive, windows, *primitive.split(shapes))
    shape, types = primitives.results(primitive, windows, x.shape, x.dtype)
    with queue.current():
        outputs = outputs or [queue.allocate(shape, dtype) for dtype in types]
        if math.prod(shape) == 0:
            return outputs
        winners = (*operands[1:], *outputs[1:], Buffer(0, (), "uint8", None, queue))[0]
        buffers = {"source": x, "target": outputs[0], "winners": winners}
        aligned = not any(buffer.pointer % PACK_BYTES for buffer in buffers.values())
        plan = _plan(primitive, windows, x.shape, (x.dtype, winners.dtype), samples, aligned)
        for name, table in plan.tables.items():
            buffers[name] = _on_device(queue, table, plan.uploads.setdefault(name, {}))
        for name, (size, dtype, fill) in plan.scratch.items():
            buffers[name] = queue.allocate((size,), dtype)
            if fill is not None:
                queue.fill(buffers[name], fill)
        known = {"seed": 0, "draw": 0, "runtime_table0": 0}
        for a, runtime_table in enumerate(runtime_tables):
            if isinstance(runtime_table, Buffer):
                buffers[f"runtime_table{a}"] = runtime_table
            elif windows.draw and _is_one_draw(runtime_table):
                # The seed and draw number go in the kernel's argument, so nothing is uploaded.
                known["seed"], known["draw"] = np.ravel(runtime_table)[:2].tolist()
            else:
                buffers[f"runtime_table{a}"] = _on_device(
                    queue, *_runtime_table(runtime_table.astype(np.int32).tobytes())
                )
        known |= {name: buffer.pointer for name, buffer in buffers.items()}
        for variant, threads, words in plan.launches:
            filled = [known[w.buffer] + w.offset if isinstance(w, Address) else w for w in words]
            queue.launch(variant, threads, filled)
    return outputs
