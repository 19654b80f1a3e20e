"""The loops of ROI align on the CPU, where a program may branch on values at no cost."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from keras_pooling.ops.core.arrays import Array


def linear_sum(term: Callable[[Any, Array], Array], count: Array, x: Array) -> Array:
    """`term(0, x) + term(1, x) + ...`, for terms that are linear in `x`.

    JAX cannot transpose such a loop, but takes the transpose of a linear solve from its caller. So
    the sum `A x` is posed as the solution of a system whose inverse is `(x, y) -> (x, y + A x)`.
    """

    def solve(_: Any, pair: tuple[Array, Array]) -> tuple[Array, Array]:
        x, y = pair
        return x, jax.lax.fori_loop(0, count, lambda number, y: y + term(number, x), y)

    def solve_transposed(_: Any, pair: tuple[Array, Array]) -> tuple[Array, Array]:
        dx, dy = pair

        def add(number: Any, dx: Array) -> Array:
            return dx + jax.vjp(lambda x: term(number, x), jnp.zeros_like(dx))[1](dy)[0]

        return jax.lax.fori_loop(0, count, add, dx), dy

    def depending(y: Array, x: Array) -> Array:
        """JAX fails to differentiate a solve of which a part is constant or unused."""
        return y + x[:0].sum()

    # The system itself serves only for derivatives by its coefficients, and those are constant.
    start = x, depending(jnp.zeros_like(jax.eval_shape(term, 0, x)), x)
    x, y = jax.lax.custom_linear_solve(lambda pair: pair, start, solve, solve_transposed, True)
    return depending(y, x)


def box_by_box(levels: Sequence[Array], cells: Array, weights: Array) -> Array:
    """`Arrays.weighted_levels`, with a branch for each level. Its transpose would be slow."""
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
