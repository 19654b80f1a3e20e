"""The plain CPU engine: the portable algorithm on NumPy arrays. It compiles nothing."""

from collections.abc import Sequence

import numpy as np

from keras_pooling.ops.core import dtypes, primitives
from keras_pooling.ops.core.host import HOST
from keras_pooling.ops.core.primitives import Primitive
from keras_pooling.ops.core.windows import Windows
from keras_pooling.ops.engines import portable


def obstacle(dtype: str) -> str | None:
    return None


def run(
    primitive: Primitive,
    windows: Windows,
    operands: Sequence[np.ndarray],
    runtime_tables: Sequence[np.ndarray],
    outputs: Sequence[np.ndarray] | None = None,
) -> Sequence[np.ndarray]:
    primitives.check(
        primitive, windows, [x.shape for x in operands], [t.shape for t in runtime_tables]
    )
    x = operands[0]
    if x.size == 0:
        shape, types = primitives.results(primitive, windows, x.shape, HOST.dtype(x))
        return [np.empty(shape, dtypes.numpy_dtype(dtype)) for dtype in types]
    with np.errstate(all="ignore"):
        made = portable.run(HOST, primitive, windows, operands, runtime_tables)
    for output, result in zip(outputs or (), made):
        np.copyto(output, result)
    # A result may be a read-only broadcast view. It is copied, since a framework cannot share it.
    return outputs or [np.require(result, requirements="W") for result in made]
