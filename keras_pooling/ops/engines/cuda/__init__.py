"""The GPU engine: CUDA C++ that CuPy compiles and launches on the caller's stream."""

import math
from collections.abc import Sequence

import numpy as np

from keras_pooling.ops.core import caching
from keras_pooling.ops.core import primitives
from keras_pooling.ops.core.primitives import Primitive
from keras_pooling.ops.core.windows import Windows
from keras_pooling.ops.engines.cuda import driver
from keras_pooling.ops.engines.cuda.driver import (
    Buffer,
    Queue,
    capsule_pointer,
    device_of,
)
from keras_pooling.ops.engines.cuda.planning import PACK_BYTES, Plan, Planner
from keras_pooling.ops.engines.cuda.records import Address

__all__ = ["Buffer", "Queue", "capsule_pointer", "device_of", "obstacle", "run"]


def obstacle(dtype: str) -> str | None:
    return driver.missing()


@caching.cached(lambda made: sum(table.nbytes for table in made[0].tables.values()))
def _prepare(
    primitive: Primitive,
    windows: Windows,
    shape: tuple[int, ...],
    types: tuple[str, str],
    samples: tuple[int, ...],
    aligned: bool,
    where: tuple[int, int],
) -> tuple[Plan, dict[str, Buffer]]:
    """A plan, and a place for its tables on one device and stream, which orders their upload."""
    return Planner(primitive, windows, shape, samples).build(*types, aligned), {}


def run(
    primitive: Primitive,
    windows: Windows,
    operands: Sequence[Buffer],
    listings: Sequence[Buffer | np.ndarray],
    outputs: Sequence[Buffer] | None = None,
) -> Sequence[Buffer]:
    x = operands[0]
    queue = x.queue
    shapes = [array.shape for array in (*operands, *listings)]
    samples = primitives.check(primitive, windows, *primitive.split(shapes))
    shape, types = primitives.results(primitive, windows, x.shape, x.dtype)
    with queue.current():
        outputs = outputs or [queue.allocate(shape, dtype) for dtype in types]
        if math.prod(shape) == 0:
            return outputs
        winners = (*operands[1:], *outputs[1:], Buffer(0, (), "uint8", None, queue))[0]
        buffers = {"source": x, "target": outputs[0], "winners": winners}
        aligned = not any(buffer.pointer % PACK_BYTES for buffer in buffers.values())
        where = queue.device, queue.stream
        plan, tables = _prepare(
            primitive, windows, x.shape, (x.dtype, winners.dtype), samples, aligned, where
        )
        for name, table in plan.tables.items():
            buffers[name] = tables.get(name) or tables.setdefault(name, queue.upload(table))
        for a, t in enumerate(listings):
            buffers[f"listing{a}"] = t if isinstance(t, Buffer) else queue.upload(t)
        buffers.update((name, queue.upload(array)) for name, array in plan.fresh.items())
        for name, (size, dtype) in plan.scratch.items():
            buffers[name] = queue.allocate((size,), dtype)
        for variant, threads, words in plan.launches:
            filled = [
                buffers[word.buffer].pointer + word.offset if isinstance(word, Address) else word
                for word in words
            ]
            queue.launch(variant, threads, filled)
    return outputs
