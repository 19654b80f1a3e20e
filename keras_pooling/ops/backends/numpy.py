"""NumPy arrays, and everything that `numpy.asarray` reads."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_pooling.ops import engines, routing
from keras_pooling.ops.core.arguments import argument_error
from keras_pooling.ops.core.arrays import Array, Arrays
from keras_pooling.ops.core.host import HOST
from keras_pooling.ops.core.primitives import Primitive
from keras_pooling.ops.core.protocols import Route
from keras_pooling.ops.core.sampling import NumPySampling, SamplingArrays
from keras_pooling.ops.core.windows import Windows
from keras_pooling.ops.routing import forms


def _is_lazy(x: Any) -> bool:
    return hasattr(x, "__dask_graph__") and x.__dask_graph__() is not None


def read(x: Any) -> np.ndarray:
    """As `numpy.asarray`, but a masked input gives a `MaskedArray` and does not lose its mask."""
    if type(x) is np.ndarray:
        return x
    if _is_lazy(x):
        rule = (
            "is lazy, and only `max_pool`, `min_pool`, `average_pool` and `mode_pool` take a Dask "
            "array (an xarray's `.data`). Call `.compute()`, or pool its chunks with `map_blocks`"
        )
        raise argument_error("inputs", rule, type(x), TypeError)
    is_nested = isinstance(x, list | tuple) and any(hasattr(part, "__len__") for part in x)
    parts = [read(part) for part in x] if is_nested else []
    try:
        if any(map(np.ma.isMaskedArray, parts)):
            return np.ma.stack(parts)
        x = np.asanyarray(parts or x)
    except ValueError as error:
        raise argument_error("inputs", "must be a rectangular array of numbers", x) from error
    if np.ma.isMaskedArray(x):
        return x
    mask = getattr(x, "mask", None)  # astropy's `Masked` arrays have this attribute
    return np.asarray(x) if mask is None else np.ma.array(np.asarray(x), mask=mask)


def adopt(x: Any) -> np.ndarray:
    if type(x) is not np.ndarray:
        if np.ma.is_masked(x := read(x)):
            raise argument_error(
                "inputs", "must have no masked cells: fill them first", x, TypeError
            )
        x = np.asarray(x)
    return x if x.dtype.isnative else x.astype(x.dtype.newbyteorder("="))


def arrays(x: np.ndarray) -> Arrays:
    return HOST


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
    name = route.engine
    # For NumPy arrays, the only form of `portable` is to run the `numpy` engine.
    if name == "portable":
        work, name = routing.Work(xp.dtype(operands[0]), primitive, windows), "numpy"
        routing.choose_form([forms.GENERAL], xp.context, work, route)
    return engines.load(name).run(primitive, windows, operands, runtime_tables)
