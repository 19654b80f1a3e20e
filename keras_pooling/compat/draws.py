"""Makes the random numbers for calls that have no seed.

On TensorFlow and torch they come from the framework's own generator, so a traced graph draws new
numbers each time it runs.
"""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_pooling.ops.core.arguments import argument_error
from keras_pooling.ops.core.arrays import Array, Size
from keras_pooling.ops.inputs import seeds

_NEEDED_UNDER_JAX_TRACING = (
    "is needed in a traced JAX function, which would otherwise repeat one draw for good"
)


def after_global_seed() -> tuple[int, int] | None:
    """The seeds of TensorFlow's next random op, if the program has set its global seed."""
    tf = sys.modules.get("tensorflow")
    pair: Any = tf.compat.v1.random.get_seed(None) if tf else (None, None)
    return None if pair[0] is None else pair


def seed(xp: Any) -> Array:
    """A seed and a draw number for the ops' sampler."""
    if xp.module.__name__ in ("tensorflow", "torch"):
        return seeds.pair(xp, xp.random_seed())
    if xp.tracing():
        raise argument_error("seed", f"other than 0 {_NEEDED_UNDER_JAX_TRACING}", 0)
    return seeds.pair(xp, after_global_seed())


def uniform(xp: Any, shape: Sequence[Size], dtype: str) -> Array:
    """Draws `_random_samples`. On torch they equal those that torch's own pooling would draw."""
    module = xp.module
    if module.__name__ == "torch":
        return module.rand(tuple(shape), dtype=getattr(module, dtype), device=xp.device)
    if module.__name__ == "tensorflow":
        return module.random.uniform([xp.asarray(size, "int32") for size in shape], dtype=dtype)
    if xp.tracing():
        raise argument_error("_random_samples", _NEEDED_UNDER_JAX_TRACING, None)
    return np.random.default_rng(seeds.fresh()).random(shape)
