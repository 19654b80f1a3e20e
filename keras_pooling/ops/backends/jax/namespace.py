"""The namespace for JAX."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.export
import jax.numpy as jnp
import numpy as np

from keras_pooling.ops.backends.jax import loops
from keras_pooling.ops.core import arguments, dtypes
from keras_pooling.ops.core.arrays import Array, Size
from keras_pooling.ops.core.context import Context, Mode
from keras_pooling.ops.core.host import NumPyLike
from keras_pooling.ops.core.windows import Windows
from keras_pooling.ops.engines.portable import onnx_nodes
from keras_pooling.ops.geometry.tables import along

_LONGEST_SUM = 1024
"""XLA makes a sum of products a dot product, which on the CPU drifts if it is longer."""
_PIECE = 32
"""This many results' taps stay in the cache."""


def _available(dtype: str) -> np.dtype:
    return jax.dtypes.canonicalize_dtype(dtypes.numpy_dtype(dtype))


class JaxArrays(NumPyLike):
    word = "uint32"

    @property
    def prefers_own_maxima(self) -> bool:
        context = self.context  # an export may run on any device
        return context.device != "cpu" and context.mode is Mode.COMPILED and not context.provisional

    def tracing(self) -> bool:
        # Under `grad` and `vmap` alone, an op on constants is evaluated; under `jit` it is staged.
        return isinstance(jax.lax.neg(np.int32(0)), jax.core.Tracer)

    def host(self, x: Array, wait: bool = False) -> np.ndarray | None:
        if isinstance(x, jax.core.Tracer):
            return None
        return np.asarray(x) if wait or all(d.platform == "cpu" for d in x.devices()) else None

    def require(self, holds: Any, size: Size, error: Callable[[], Exception]) -> Size:
        # A JAX program cannot raise. Callers keep what they could not check within bounds.
        return size if isinstance(holds, jax.core.Tracer) else super().require(holds, size, error)

    def require_size(self, size: Size, error: Callable[[], Exception]) -> Size:
        if jax.export.is_symbolic_dim(size):  # as for JAX's own windows, which later ops rely on
            return jax.core.max_dim(size, 0)
        return super().require_size(size, error)

    def check_exportable(self, x: Array, is_fixed: bool) -> None:
        if self.context.for_onnx and not is_fixed:
            raise arguments.needs_fixed_sizes(x.shape)

    def key_words(self, x: Array) -> Array:
        if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
            x = jax.random.key_data(x)[..., -2:]
        return x % np.uint32(2**31) if x.dtype == np.uint32 else x

    def at_most(self, a: Size, b: Size) -> Any:
        # Such sizes serve only to infer shapes: `buffers.lowered` refuses them.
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
        return x.reshape(tuple(shape))  # jax2onnx's stand-in for the function cannot join open axes

    def where(self, condition: Array, x: Any, y: Any) -> Array:
        if self.context.for_onnx:  # jax2onnx takes a choice of float32 or an int for a double
            dtype = jnp.result_type(x, y)
            x, y = (np.array(a, dtype) if type(a) is int else a for a in (x, y))
        return jnp.where(condition, x, y)

    def constant(self, x: Array) -> Array:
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

    def matmul(self, a: Array, b: Array) -> Array:
        return jnp.matmul(a, b, precision="highest")

    def take(self, x: Array, cells: Array, axis: int) -> Array:
        if cells.ndim == 2:
            return jax.vmap(lambda x, cells: self.take(x, cells, axis - 1))(x, self.asarray(cells))
        if jax.export.is_symbolic_dim(x.shape[axis]):  # JAX wants proof that the axis has a cell
            x = self.pad(x, axis, 0, 1, 0)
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
        if not any(map(jax.export.is_symbolic_dim, x.shape[first : first + len(margins)])):
            return super().reflected(x, first, margins)
        for axis, margin in enumerate(margins, first):  # JAX cannot tell that the margin fits
            n = x.shape[axis]
            cells = abs(self.arange(n + 2 * margin) - margin)
            x = self.take(x, jnp.minimum(cells, 2 * (n - 1) - cells), axis)
        return x

    def rank_in(self, ordered: Array, values: Array) -> Array:
        if ordered.ndim == 2:
            return jax.vmap(self.rank_in, (0, None))(ordered, values)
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

    def own_pooling(self, selects: bool, x: Array, windows: Windows) -> Array | None:
        return onnx_nodes.pooling(self, selects, x, windows)

    def onnx_node(self, name: str, inputs: Any, shape: Sequence[Size], **attributes: Any) -> Array:
        from keras_pooling.ops.backends.jax import onnx_ops

        return onnx_ops.NODE.bind(*inputs, op=name, shape=(*shape,), fields=(*attributes.items(),))

    def quotients(self, count: Size, step: Size, offset: Size, divisor: Size) -> Array:
        i = self.arange(count)  # `i * step` may not fit in int32
        return i * (step // divisor) + (i * (step % divisor) + offset) // divisor

    def weighted_rows(self, rows: Array, cells: Array, weights: Array) -> Array:
        in_one_pass, count = super().weighted_rows, cells.shape[1]
        if (
            self.context.for_onnx
            or self.context.device != "cpu"
            or type(count) is not int
            or 0 in (count, *rows.shape)
        ):
            return in_one_pass(rows, cells, weights)

        def in_pieces(rows: Array, cells: Array, weights: Array) -> Array:
            """XLA's CPU scatter, which is the transpose of this, is fast only on small pieces."""

            def piece(own: tuple[Array, Array]) -> Array:
                taken = self.take(rows, own[0], 1)
                return (taken * own[1][..., None]).sum(1)

            swapped = cells.swapaxes(0, 1), weights.swapaxes(0, 1)
            y = jax.lax.map(piece, swapped, batch_size=_PIECE).swapaxes(0, 1)
            return jnp.where(weights[:, :, :1] > 0, y, 0)

        product = jax.custom_jvp(in_one_pass)

        @product.defjvp
        def derivative(args: tuple[Array, ...], slopes: tuple[Array, ...]) -> tuple[Array, Array]:
            # Older JAX transposes a loop only if its own `jvp` has found it to be linear.
            _, slope = jax.jvp(lambda rows: in_pieces(rows, *args[1:]), args[:1], slopes[:1])
            return product(*args), slope

        return product(rows, cells, weights)

    def weighted_levels(self, levels: Sequence[Array], cells: Array, weights: Array) -> Array:
        joined = super().weighted_levels
        sizes = (*cells.shape, *(size for x in levels for size in x.shape))
        if (
            len(levels) == 1
            or not self.counts_by(cells)
            or not all(type(n) is int and n for n in sizes)
        ):
            return joined(levels, cells, weights)
        product = jax.custom_jvp(loops.box_by_box)

        @product.defjvp
        def derivative(args: tuple[Array, ...], slopes: tuple[Array, ...]) -> tuple[Array, Array]:
            _, slope = jax.jvp(lambda levels: joined(levels, *args[1:]), args[:1], slopes[:1])
            return product(*args), slope

        return product([*levels], cells, weights)

    def sum_of(self, term: Callable[[Any], Array], count: Size) -> Array:
        if self.context.for_onnx:
            return super().sum_of(term, count)
        numbers, zeros = jnp.arange(count), jnp.zeros_like(jax.eval_shape(term, 0))
        return jax.lax.scan(lambda total, number: (total + term(number), None), zeros, numbers)[0]

    def counts_by(self, x: Array) -> bool:
        is_static = not any(map(jax.export.is_symbolic_dim, x.shape))
        return is_static and self.context.device == "cpu" and not self.context.for_onnx

    def linear_sum(
        self, term: Callable[..., Array], count: Array, x: Array, constants: Any
    ) -> Array:
        return loops.linear_sum(lambda number, x: term(number, x, constants), count, x)

    def added_rows(self, rows: Array, targets: Array, size: Size) -> Array:
        return jax.vmap(functools.partial(jax.ops.segment_sum, num_segments=size))(rows, targets)

    def plus_if(self, x: Array, flags: Array, term: Callable[[], Array]) -> Array:
        if self.context.for_onnx or self.context.device != "cpu":
            return x + term()
        return jax.lax.cond(flags.any(), lambda: x + term(), lambda: x)

    def fused(self, function: Callable[..., Array], options: Any, *arrays: Array) -> Array:
        if self.context.for_onnx:
            return function(self, options, *arrays)
        return _fused(function, self.context, options, *arrays)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _fused(function: Callable[..., Array], context: Context, options: Any, *arrays: Array) -> Array:
    return function(JaxArrays(jnp, context), options, *arrays)


JAX = JaxArrays(jnp, Context("JAX"))
"""For the derivative and batching rules, which JAX calls with no context."""
