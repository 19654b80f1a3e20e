"""Unseeded draws. TensorFlow and torch make them with their own generators, so graphs draw anew."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_pooling.ops import seeds
from keras_pooling.ops.core.arguments import refusal
from keras_pooling.ops.core.arrays import Array, Size

_FROZEN = "is needed in a traced JAX function, which would otherwise repeat one draw for good"


def seed(xp: Any) -> Array:
    """A `(seed, draw)` pair for the ops' sampler."""
    module = xp.module
    if module.__name__ == "torch":
        pair = module.randint(seeds.LIMIT, (2,), device=xp.device if xp.tracing() else "cpu")
    elif module.__name__ == "tensorflow":
        pair = module.random.uniform((2,), 0, seeds.LIMIT - 1, "int32")
    elif xp.tracing():
        raise refusal("seed", f"other than 0 {_FROZEN}", 0)
    else:
        pair = None
    return seeds.pair(xp, pair)


def uniform(xp: Any, shape: Sequence[Size], dtype: str) -> Array:
    """torch's `_random_samples`. On torch, the very numbers that its own function would draw."""
    module = xp.module
    if module.__name__ == "torch":
        return module.rand(tuple(shape), dtype=getattr(module, dtype), device=xp.device)
    if module.__name__ == "tensorflow":
        return module.random.uniform([xp.asarray(size, "int32") for size in shape], dtype=dtype)
    if xp.tracing():
        raise refusal("_random_samples", _FROZEN, None)
    return np.random.default_rng(seeds.fresh()).random(shape)
