"""Averages of integers and bools: each sum is exact, and each mean is rounded once.

A sum is taken in float32 if that holds it exactly, and otherwise in int64. The exception is 64-bit
integers: no type holds their sums exactly, so they are summed in float64.
"""

from collections.abc import Sequence

import numpy as np

from keras_pooling.ops import routing
from keras_pooling.ops.core import dtypes
from keras_pooling.ops.core.arguments import argument_error
from keras_pooling.ops.core.arrays import Array, Arrays
from keras_pooling.ops.core.context import Mode
from keras_pooling.ops.core.primitives import Primitive
from keras_pooling.ops.core.windows import Windows
from keras_pooling.ops.geometry.tables import divisors, tables_of
from keras_pooling.ops.inputs import entry


def check_result_type(source: entry.Input, dtype: str, is_sum: bool) -> None:
    """Refuses a `dtype` that could not hold every result."""
    own = source.xp.dtype(source.x)
    if dtype == "bool" or (dtype in dtypes.INTEGERS and own not in dtypes.INTEGERS):
        raise argument_error("dtype", f"must be a float type for an input of {own}", dtype)
    if dtype in dtypes.INTEGERS and not np.can_cast(own, dtype):
        raise argument_error("dtype", f"must hold the whole range of the input's {own}", dtype)
    if dtype in dtypes.INTEGERS and is_sum and dtypes.itemsize(dtype) < 8:
        raise argument_error("dtype", "must have 64 bits to hold a sum", dtype)
    _check_available(source.xp, dtype, dtype)


def _is_available(xp: Arrays, dtype: str) -> bool:
    if dtypes.itemsize(dtype) < 8:
        return True
    lacks_float64 = xp.context.device == "mps" or xp.context.runtime == "LiteRT"
    return not (dtype == "float64" and lacks_float64) and xp.dtype(xp.asarray(0, dtype)) == dtype


def _check_available(xp: Arrays, needed: str, dtype: str) -> None:
    if not _is_available(xp, needed):
        remedy = ". Set `jax_enable_x64`" if xp.context.framework == "JAX" else ""
        rule = f"needs {needed} here, which {xp.context.description} cannot have{remedy}"
        raise argument_error("dtype", rule, dtype)


class Means:
    """The averages of one call. `dtype` is the result's type, if the caller has named one."""

    def __init__(
        self, source: entry.Input, windows: Windows, tables: Sequence[Array], dtype: str | None
    ) -> None:
        self.source, self.xp, self.windows, self.tables = source, source.xp, windows, tables
        self.is_named, self.dtype = dtype is not None, dtype or source.mean_dtype
        own = self.xp.dtype(source.x)
        self.bits = dtypes.sum_bits(own, windows.most_cells)
        self.sum_type = "float32" if self.bits <= dtypes.PRECISION["float32"] else "int64"
        if dtypes.itemsize(own) == 8:
            self.sum_type = "float64"

    @property
    def are_exact(self) -> bool:
        """Whether to compute the means exactly with this class, instead of in plain float32.

        That is always so for NumPy and CuPy arrays, and if the caller gave a `dtype`. Otherwise it
        is so only for tensors that a CPU engine may pool.
        """
        context = self.xp.context
        if self.is_named or context.framework in ("NumPy", "CuPy"):
            return True
        on_cpu = context.place == "cpu" and context.mode is not Mode.EXPORTABLE
        return on_cpu and not context.compiler and _is_available(self.xp, self.sum_type)

    def of(self, kept: Array | None, counts_padding: bool) -> tuple[Array, Array | None]:
        """Returns the means of the unmasked cells, and which windows have an unmasked cell."""
        xp, x, windows = self.xp, self.source.x, self.windows
        if kept is None and self._one_pass_is_exact():
            windows = windows._replace(result="float64" if self.dtype == "float64" else None)
            return self.source.reduced(Primitive.SUM, windows, self.tables), None
        _check_available(xp, self.sum_type, self.dtype)
        total = self._sums(x if kept is None else xp.where(kept, x, xp.asarray(0, xp.dtype(x))))
        count = None if kept is None else self._sums(kept)
        divisor = count
        if kept is None or windows.divisor or counts_padding:
            divisor = divisors(xp, windows, total, tables_of(xp, windows, self.tables))
        if kept is not None and not windows.divisor:
            divisor = xp.maximum(divisor - self._sums(~kept) if counts_padding else count, 1)
        return self._quotients(total, divisor), None if count is None else count > 0

    def _one_pass_is_exact(self) -> bool:
        """Whether one call of a CPU engine already sums exactly, and divides once."""
        if self.is_named or (self.sum_type == "int64" and self.bits > dtypes.PRECISION["float64"]):
            return False
        work = routing.Work("float32", Primitive.SUM, self.windows)
        return len(routing.passes(self.xp.context, work, self.source.channels)) == 1

    def _sums(self, x: Array) -> Array:
        windows = self.windows._replace(divisor=1, result=self.sum_type)
        return self.source._replace(x=x).reduced(Primitive.SUM, windows, self.tables)

    def _quotients(self, total: Array, divisor: Array) -> Array:
        xp, dtype = self.xp, self.dtype
        if dtype in dtypes.FLOATS:
            wide = "float32" if dtype == self.sum_type == "float32" else "float64"
            wide = wide if _is_available(xp, wide) else "float32"
            return xp.cast(xp.cast(total, wide) / xp.cast(divisor, wide), dtype)
        if self.sum_type == "float64":
            return _as_integers(xp, _nearest_float(xp, total, divisor), dtype)
        wide = "int32" if self.sum_type == "float32" else "int64"
        total, divisor = xp.cast(total, wide), xp.cast(divisor, wide)
        return xp.cast(total if self.windows.divisor == 1 else _nearest(xp, total, divisor), dtype)


def _nearest(xp: Arrays, total: Array, divisor: Array) -> Array:
    """Rounds `total / divisor` to the nearest integer. A tie goes to the even one."""
    shifted, step = 2 * total + divisor, 2 * divisor
    rounded_up = shifted // step
    is_tie = xp.equal(rounded_up * step, shifted)
    return xp.where(is_tie, rounded_up // 2 * 2, rounded_up)


def _nearest_float(xp: Arrays, total: Array, divisor: Array) -> Array:
    """`_nearest` for floats.

    A compiler may replace the division by a product with the reciprocal, after which a tie is no
    longer an exact half. So ties are detected by multiplying back.
    """
    mean = total / divisor
    halves = xp.module.round(2 * mean)
    return xp.module.round(xp.where(xp.equal(halves * divisor, 2 * total), halves / 2, mean))


def _as_integers(xp: Arrays, y: Array, dtype: str) -> Array:
    """Casts float64 to a 64-bit integer type.

    In float64 the type's largest value rounds up and out of range, so it is handled separately.
    """
    least, most = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    known = xp.host(y)
    if (
        known is not None
        and known.size
        and not float(least) <= known.min() <= known.max() <= float(most)
    ):
        raise argument_error("dtype", 'cannot hold these sums. Use "float64"', dtype)
    inside = xp.minimum(xp.maximum(y, float(least)), float(np.nextafter(float(most), 0)))
    return xp.where(y < float(most), xp.cast(inside, dtype), xp.asarray(most, dtype))
