"""The plain CPU engine: the portable algorithm on NumPy arrays. It compiles nothing."""

from collections.abc import Sequence

import numpy as np

from keras_pooling.ops import dtypes, primitives
from keras_pooling.ops.arrays import HOST
from keras_pooling.ops.engines import portable
from keras_pooling.ops.geometry.windows import Windows
from keras_pooling.ops.primitives import Primitive


def obstacle(dtype: str) -> str | None:
    return None


def run(
    primitive: Primitive,
    windows: Windows,
    operands: Sequence[np.ndarray],
    listings: Sequence[np.ndarray],
    outputs: Sequence[np.ndarray] | None = None,
) -> Sequence[np.ndarray]:
    primitives.check(primitive, windows, [x.shape for x in operands])
    x = operands[0]
    if x.size == 0:
        shape, types = primitives.results(primitive, windows, x.shape, HOST.dtype(x))
        return [np.empty(shape, dtypes.numpy_dtype(dtype)) for dtype in types]
    with np.errstate(all="ignore"):
        made = portable.run(HOST, primitive, windows, operands, listings)
    for output, result in zip(outputs or (), made):
        np.copyto(output, result)
    return outputs or made
