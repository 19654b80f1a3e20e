"""NumPy arrays, and everything that `numpy.asarray` reads."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_pooling.ops import engines
from keras_pooling.ops.core.arguments import refusal
from keras_pooling.ops.core.arrays import Arrays
from keras_pooling.ops.core.host import HOST
from keras_pooling.ops.core.primitives import Primitive
from keras_pooling.ops.core.protocols import Site
from keras_pooling.ops.core.windows import Windows

_SITE = Site("cpu", "a NumPy array")


def adopt(x: Any) -> np.ndarray:
    if type(x) is not np.ndarray:
        if isinstance(x, np.ma.MaskedArray) and np.ma.is_masked(x):
            raise refusal("inputs", "must have no masked cells: fill them first", x, TypeError)
        try:
            x = np.asarray(x)
        except ValueError as error:
            raise refusal("inputs", "must be a rectangular array of numbers", x) from error
    return x if x.dtype.isnative else x.astype(x.dtype.newbyteorder("="))


def arrays(x: np.ndarray) -> Arrays:
    return HOST


def site(x: np.ndarray) -> Site:
    return _SITE


def run(
    primitive: Primitive,
    windows: Windows,
    operands: Sequence[np.ndarray],
    runtime_tables: Sequence[np.ndarray],
) -> Sequence[np.ndarray]:
    engine, _ = engines.choose(_SITE, HOST.dtype(operands[0]), engines.requested())
    engine = "numpy" if engine == "portable" else engine
    return engines.load(engine).run(primitive, windows, operands, runtime_tables)
