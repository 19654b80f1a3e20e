"""Unseeded draws. TensorFlow and torch make them with their own generators, so graphs draw anew."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_pooling.ops.core.arguments import refusal
from keras_pooling.ops.core.arrays import Array, Size
from keras_pooling.ops.inputs import seeds

_FROZEN = "is needed in a traced JAX function, which would otherwise repeat one draw for good"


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
        raise refusal("seed", f"other than 0 {_FROZEN}", 0)
    return seeds.pair(xp, after_global_seed())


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
