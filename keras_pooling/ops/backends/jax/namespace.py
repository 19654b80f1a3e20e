"""The namespace for JAX."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.export
import jax.numpy as jnp
import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from keras_pooling.ops.core import dtypes
from keras_pooling.ops.core.arrays import Array, Size
from keras_pooling.ops.core.context import Context
from keras_pooling.ops.core.host import NumPyLike
from keras_pooling.ops.geometry.tables import along

_LONGEST_SUM = 1024
"""The most terms that `sum` adds in one reduction.

XLA turns a sum of products into a dot product. On the CPU, a longer one builds up rounding error.
"""


def _available(dtype: str) -> np.dtype:
    return jax.dtypes.canonicalize_dtype(dtypes.numpy_dtype(dtype))


def _is_symbolic(x: Array, axes: Sequence[int]) -> bool:
    return any(jax.export.is_symbolic_dim(x.shape[axis]) for axis in axes)


class JaxArrays(NumPyLike):
    hash_dtype = "uint32"

    def tracing(self) -> bool:
        # Under `grad` and `vmap` alone, an op on constants is evaluated; under `jit` it is staged.
        return isinstance(jax.lax.neg(np.int32(0)), jax.core.Tracer)

    def host(self, x: Array, wait: bool = False) -> np.ndarray | None:
        if isinstance(x, jax.core.Tracer):
            return None
        return np.asarray(x) if wait or all(d.platform == "cpu" for d in x.devices()) else None

    def require(self, holds: Any, size: Size, error: Callable[[], Exception]) -> Size:
        # A JAX program cannot raise, so a traced condition is not checked. Callers must keep
        # unchecked values within bounds themselves.
        return size if isinstance(holds, jax.core.Tracer) else super().require(holds, size, error)

    def require_size(self, size: Size, error: Callable[[], Exception]) -> Size:
        # JAX's own window ops also clamp a symbolic size at 0, and later ops rely on that.
        if jax.export.is_symbolic_dim(size):
            return jax.core.max_dim(size, 0)
        return super().require_size(size, error)

    def key_words(self, x: Array) -> Array:
        if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
            x = jax.random.key_data(x)[..., -2:]
        return x % np.uint32(2**31) if x.dtype == np.uint32 else x

    def at_most(self, a: Size, b: Size) -> Any:
        # A symbolic size is assumed to pass. It is only used to infer shapes, because
        # `buffers.lowered` refuses windows with symbolic sizes.
        return any(map(jax.export.is_symbolic_dim, (a, b))) or a <= b

    def dynamic_size(self, value: Any) -> Size | None:
        return value if jax.export.is_symbolic_dim(value) else None

    def asarray(self, x: Any, dtype: str | None = None) -> Array:
        return jnp.asarray(x, dtype and _available(dtype))

    def arange(self, stop: Size) -> Array:
        if self.context.for_onnx and type(stop) is not int:  # jax2onnx would forget the size
            return jax.lax.iota(jnp.int32, stop)
        return jnp.arange(stop)

    def reshape(self, x: Array, shape: Sequence[Size]) -> Array:
        # jax2onnx replaces `jnp.reshape` with a version that cannot merge axes of symbolic size.
        return x.reshape(tuple(shape))

    def where(self, condition: Array, x: Any, y: Any) -> Array:
        # jax2onnx treats a `where` between float32 and a Python int as float64.
        if self.context.for_onnx:
            dtype = jnp.result_type(x, y)
            x, y = (np.array(a, dtype) if type(a) is int else a for a in (x, y))
        return jnp.where(condition, x, y)

    def stop_gradient(self, x: Array) -> Array:
        return jax.lax.stop_gradient(x)

    def mean(self, x: Array, axes: Sequence[int]) -> Array:
        return self.cast(self.ordered(x).mean(tuple(axes)), self.dtype(x))

    def sum(self, x: Array, axis: int) -> Array:
        length = x.shape[axis]
        if type(length) is not int or length <= _LONGEST_SUM or self.context.for_onnx:
            return x.sum(axis)
        blocks = -(-length // _LONGEST_SUM)
        x = self.pad(x, axis, 0, blocks * _LONGEST_SUM - length, 0)
        x = x.reshape(*x.shape[:axis], blocks, _LONGEST_SUM, *x.shape[axis + 1 :])
        return self.sum(x.sum(axis + 1), axis)

    # JAX cannot prove that an axis of symbolic size has a cell once a window has shortened it, and
    # `jnp.max`, `jnp.min` and the gathers need that proof. `lax`'s reductions do not.
    def max(self, x: Array, axis: int | tuple[int, ...]) -> Array:
        axes = normalize_axis_tuple(axis, x.ndim)
        return jax.lax.reduce_max(x, axes) if _is_symbolic(x, axes) else jnp.max(x, axis)

    def min(self, x: Array, axis: int | tuple[int, ...]) -> Array:
        axes = normalize_axis_tuple(axis, x.ndim)
        return jax.lax.reduce_min(x, axes) if _is_symbolic(x, axes) else jnp.min(x, axis)

    def _surely_not_empty(self, x: Array, axis: int) -> Array:
        """Appends a cell to an axis of symbolic size, so that a gather can read it."""
        return self.pad(x, axis, 0, 1, 0) if _is_symbolic(x, (axis,)) else x

    def gather(self, x: Array, cells: Array) -> Array:
        return super().gather(self._surely_not_empty(x, 1), cells)

    def take(self, x: Array, cells: Array, axis: int) -> Array:
        if cells.ndim == 2:
            return jax.vmap(lambda x, cells: self.take(x, cells, axis - 1))(x, self.asarray(cells))
        x = self._surely_not_empty(x, axis)
        return x.at[(slice(None),) * axis + (cells,)].get(mode="promise_in_bounds")

    def slice(self, x: Array, axis: int, first: Size, count: Size, every: int = 1) -> Array:
        return jax.lax.slice_in_dim(x, first, first + (count - 1) * every + 1, every, axis)

    def pad(self, x: Array, axis: int, before: Size, after: Size, value: Any) -> Array:
        if self.context.for_onnx and type(n := x.shape[axis]) is int:
            # jax2onnx cannot pad an array whose batch size is symbolic.
            cells = np.arange(-before, n + after, dtype=np.int32)
            real = along(self, (cells >= 0) & (cells < n), axis, x.ndim)
            return jnp.where(
                real, self.take(x, cells.clip(0, n - 1), axis), np.array(value, x.dtype)
            )
        amounts = [(before, after, 0) if a == axis else (0, 0, 0) for a in range(x.ndim)]
        return jax.lax.pad(x, np.array(value, x.dtype), amounts)

    def reflected(self, x: Array, first: int, margins: Sequence[int]) -> Array:
        if not _is_symbolic(x, range(first, first + len(margins))):
            return super().reflected(x, first, margins)
        # JAX cannot prove that the margin fits in an axis of symbolic size, so this gathers.
        for axis, margin in enumerate(margins, first):
            n = x.shape[axis]
            cells = abs(self.arange(n + 2 * margin) - margin)
            x = self.take(x, jnp.minimum(cells, 2 * (n - 1) - cells), axis)
        return x

    def searchsorted(self, ordered: Array, values: Array) -> Array:
        if ordered.ndim == 2:
            return jax.vmap(self.searchsorted, (0, None))(ordered, values)
        return jnp.searchsorted(ordered, values, "right", method="scan_unrolled")

    def scatter(self, x: Array, cells: Array, size: Size) -> Array:
        if 0 in x.shape:  # older versions cannot differentiate an empty scatter
            return jnp.zeros((x.shape[0], size, x.shape[2]), x.dtype)

        if self.context.for_onnx:
            zeros = jnp.zeros((x.shape[0], size, x.shape[2]), x.dtype)
            return self.onnx_node(
                "ScatterElements", (zeros, cells, x), zeros.shape, axis=1, reduction="add"
            )

        # Mapped axes become the scatter's batch dimensions, which XLA can shard.
        def line(values: Array, cells: Array) -> Array:
            return jnp.zeros(size, x.dtype).at[cells].add(values)

        return jax.vmap(jax.vmap(line, 1, 1))(x, cells)

    def onnx_node(self, name: str, inputs: Any, shape: Sequence[Size], **attributes: Any) -> Array:
        from keras_pooling.ops.backends.jax import onnx_ops

        return onnx_ops.NODE.bind(*inputs, op=name, shape=(*shape,), fields=(*attributes.items(),))

    def quotients(self, count: Size, step: Size, offset: Size, divisor: Size) -> Array:
        i = self.arange(count)  # `i * step` may not fit in int32
        return i * (step // divisor) + (i * (step % divisor) + offset) // divisor


JAX = JaxArrays(jnp, Context("JAX"))
"""For the derivative and batching rules, which JAX calls with no context."""
