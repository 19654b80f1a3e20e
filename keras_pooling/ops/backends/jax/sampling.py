"""ROI align on JAX. It uses loops and branches on the CPU, where control flow costs nothing."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.export
import jax.numpy as jnp
import numpy as np

from keras_pooling.ops.backends.jax.namespace import JaxArrays
from keras_pooling.ops.core.arrays import Array, Size
from keras_pooling.ops.core.context import Context
from keras_pooling.ops.core.sampling import SamplingArrays

_RESULTS_PER_PIECE = 32
"""The number of results in one step of the loop. The cells that they read fit in the CPU cache."""


class JaxSampling(JaxArrays, SamplingArrays):
    def matmul(self, a: Array, b: Array) -> Array:
        return jnp.matmul(a, b, precision="highest")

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
            """Computes `weighted_rows` a few results at a time.

            The gradient of this gather is a scatter, and XLA's CPU scatter is fast only on small
            pieces.
            """

            def piece(own: tuple[Array, Array]) -> Array:
                taken = self.take(rows, own[0], 1)
                return (taken * own[1][..., None]).sum(1)

            swapped = cells.swapaxes(0, 1), weights.swapaxes(0, 1)
            y = jax.lax.map(piece, swapped, batch_size=_RESULTS_PER_PIECE).swapaxes(0, 1)
            return jnp.where(weights[:, :, :1] > 0, y, 0)

        product = jax.custom_jvp(in_one_pass)

        @product.defjvp
        def derivative(args: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
            # This calls `jax.jvp` because older JAX can transpose a loop only if `jvp` has marked
            # the loop as linear.
            _, tangent = jax.jvp(lambda rows: in_pieces(rows, *args[1:]), args[:1], tangents[:1])
            return product(*args), tangent

        return product(rows, cells, weights)

    def weighted_levels(self, levels: Sequence[Array], cells: Array, weights: Array) -> Array:
        joined = super().weighted_levels
        sizes = (*cells.shape, *(size for x in levels for size in x.shape))
        if (
            len(levels) == 1
            or not self.can_loop_on_values(cells)
            or not all(type(n) is int and n for n in sizes)
        ):
            return joined(levels, cells, weights)
        product = jax.custom_jvp(_box_by_box)

        @product.defjvp
        def derivative(args: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
            _, tangent = jax.jvp(lambda levels: joined(levels, *args[1:]), args[:1], tangents[:1])
            return product(*args), tangent

        return product([*levels], cells, weights)

    def sum_of(self, term: Callable[[Any], Array], count: Size) -> Array:
        if self.context.for_onnx:
            return super().sum_of(term, count)
        numbers, zeros = jnp.arange(count), jnp.zeros_like(jax.eval_shape(term, 0))
        return jax.lax.scan(lambda total, number: (total + term(number), None), zeros, numbers)[0]

    def can_loop_on_values(self, x: Array) -> bool:
        is_static = not any(map(jax.export.is_symbolic_dim, x.shape))
        return is_static and self.context.device == "cpu" and not self.context.for_onnx

    def linear_sum(
        self, term: Callable[..., Array], count: Array, x: Array, constants: Any
    ) -> Array:
        return _linear_sum(lambda number, x: term(number, x, constants), count, x)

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
    return function(JaxSampling(jnp, context), options, *arrays)


def _linear_sum(term: Callable[[Any, Array], Array], count: Array, x: Array) -> Array:
    """Returns `term(0, x) + term(1, x) + ...`, for terms that are linear in `x`.

    JAX cannot transpose a loop whose length is traced, but `custom_linear_solve` lets its caller
    supply the transpose. So the sum, written `A x`, is computed as the solution of a linear system
    whose inverse is `(x, y) -> (x, y + A x)`.
    """

    def solve(_: Any, pair: tuple[Array, Array]) -> tuple[Array, Array]:
        x, y = pair
        return x, jax.lax.fori_loop(0, count, lambda number, y: y + term(number, x), y)

    def solve_transposed(_: Any, pair: tuple[Array, Array]) -> tuple[Array, Array]:
        dx, dy = pair

        def add(number: Any, dx: Array) -> Array:
            return dx + jax.vjp(lambda x: term(number, x), jnp.zeros_like(dx))[1](dy)[0]

        return jax.lax.fori_loop(0, count, add, dx), dy

    def with_dependency(y: Array, x: Array) -> Array:
        """Returns `y` unchanged, but makes it depend on `x` in the trace.

        JAX fails to differentiate a solve if a part of its input or result is constant or unused.
        """
        return y + x[:0].sum()

    # The identity stands in for the system's matrix. JAX uses that matrix only for derivatives with
    # respect to its coefficients, and those are constant.
    start = x, with_dependency(jnp.zeros_like(jax.eval_shape(term, 0, x)), x)
    x, y = jax.lax.custom_linear_solve(lambda pair: pair, start, solve, solve_transposed, True)
    return with_dependency(y, x)


def _box_by_box(levels: Sequence[Array], cells: Array, weights: Array) -> Array:
    """Computes `weighted_levels` in a loop over the boxes, with a branch for each level.

    This is used only for the forward pass, because its transpose would be slow.
    """
    batch, count, bins, taps = cells.shape
    firsts = np.cumsum([0, *(x.shape[1] for x in levels[:-1])])

    def on_level(level: int, sample: Array, cells: Array, weights: Array) -> Array:
        rows = levels[level].reshape(-1, levels[level].shape[2])
        cells = cells + (sample * levels[level].shape[1] - firsts[level])
        terms = [rows.at[cells[:, t]].get(mode="clip") * weights[:, t, None] for t in range(taps)]
        return jnp.where(weights[:, :1] > 0, sum(terms[1:], terms[0]), 0)

    branches = [functools.partial(on_level, level) for level in range(len(levels))]

    def one(box: tuple[Array, Array, Array]) -> Array:
        return jax.lax.switch((box[1][0, 0] >= firsts[1:]).sum(), branches, *box)

    samples = jnp.arange(batch).repeat(count)
    y = jax.lax.map(one, (samples, cells.reshape(-1, bins, taps), weights.reshape(-1, bins, taps)))
    return y.reshape(batch, count * bins, -1)
