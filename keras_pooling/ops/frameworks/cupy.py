"""CuPy arrays, on their own device and its current stream."""

from collections.abc import Sequence
from typing import Any

import cupy

from keras_pooling.ops import dtypes, engines
from keras_pooling.ops.arrays import Array, Arrays
from keras_pooling.ops.engines import cuda, portable
from keras_pooling.ops.geometry.windows import Windows
from keras_pooling.ops.primitives import Primitive

_ARRAYS = Arrays(cupy)


def adopt(x: Any) -> Array:
    return x


def arrays(x: Array) -> Arrays:
    return _ARRAYS


def site(x: Array) -> engines.Site:
    device = "ROCm" if cupy.cuda.runtime.is_hip else "cuda"
    return engines.Site(device, f"a CuPy array on GPU {x.device.id}")


def run(
    primitive: Primitive, windows: Windows, operands: Sequence[Array], listings: Sequence[Array]
) -> Sequence[Array]:
    x = operands[0]
    engine, _ = engines.choose(site(x), x.dtype.name, engines.requested())
    with x.device:
        if engine == "portable":
            return portable.run(_ARRAYS, primitive, windows, operands, listings)
        queue = cuda.Queue(x.device.id, cupy.cuda.get_current_stream().ptr)
        buffers = [cuda.describe(cupy.asarray(a, order="C")) for a in (*operands, *listings)]
        count = len(operands)
        made = cuda.run(queue, primitive, windows, buffers[:count], buffers[count:])
        return [buffer.owner.view(dtypes.numpy_dtype(buffer.dtype)) for buffer in made]
