"""A loop of a length that only the running program knows, with derivatives of every order."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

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
