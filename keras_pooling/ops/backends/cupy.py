"""CuPy arrays, on their own device and its current stream."""

from collections.abc import Sequence
from typing import Any

import cupy
import numpy as np

from keras_pooling.ops.core import dtypes
from keras_pooling.ops.core.arrays import Array, Arrays
from keras_pooling.ops.core.context import Context
from keras_pooling.ops.core.host import NumPyLike
from keras_pooling.ops.core.primitives import Primitive
from keras_pooling.ops.core.protocols import Route
from keras_pooling.ops.core.sampling import NumPySampling, SamplingArrays
from keras_pooling.ops.core.windows import Windows
from keras_pooling.ops.engines import cuda
from keras_pooling.ops.routing import forms

FORMS = [forms.GENERAL]


def adopt(x: Any) -> Array:
    return x


def arrays(x: Array) -> Arrays:
    device = "ROCm" if cupy.cuda.runtime.is_hip else "cuda"
    return NumPyLike(cupy, Context("CuPy", device, gpus=(x.device.id,)))


def sampling_arrays(xp: Arrays) -> SamplingArrays:
    return NumPySampling(xp.module, xp.context)


def run(
    xp: Arrays,
    route: Route,
    primitive: Primitive,
    windows: Windows,
    operands: Sequence[Array],
    runtime_tables: Sequence[Array],
) -> Sequence[Array]:
    x = operands[0]
    with x.device:
        if route.engine == "portable":
            return forms.run(FORMS, xp, primitive, windows, operands, runtime_tables, route)
        queue = cuda.Queue(x.device.id, cupy.cuda.get_current_stream().ptr)
        buffers = [queue.describe(cupy.asarray(a, order="C")) for a in operands]
        tables = [
            t if isinstance(t, np.ndarray) else queue.describe(cupy.ascontiguousarray(t))
            for t in runtime_tables
        ]
        made = cuda.run(primitive, windows, buffers, tables)
        return [buffer.owner.view(dtypes.numpy_dtype(buffer.dtype)) for buffer in made]
