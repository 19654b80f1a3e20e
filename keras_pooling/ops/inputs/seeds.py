"""Reads the `seed` argument as a `(seed, draw)` pair."""

import random
import sys
from typing import Any

import numpy as np

from keras_pooling.ops import backends
from keras_pooling.ops.core import arguments, dtypes
from keras_pooling.ops.core.arguments import argument_error
from keras_pooling.ops.core.arrays import Array, Arrays
from keras_pooling.ops.core.windows import SEED_LIMIT, NextDraw

_RULE = "must be an int in [0, 2**31), a (seed, draw) pair of them, or a `SeedGenerator`"


def fresh() -> int:
    """A seed from Python's generator, which `keras.utils.set_random_seed` governs."""
    return random.getrandbits(31)


def number(seed: Any) -> int:
    """A seed that has to be a plain int."""
    read = arguments.as_int(seed, 0, SEED_LIMIT - 1)
    if read is None:
        raise argument_error("seed", "must be an int in [0, 2**31)", seed)
    return read


def next_draw(seed: Any) -> Any:
    """The next state of a Keras `SeedGenerator`; any other seed as it is."""
    # Ints are tested first, because `torch.compile` cannot trace `hasattr` on an int.
    if isinstance(seed, int) or not (hasattr(seed, "next") and hasattr(seed, "state")):
        return seed
    torch = sys.modules.get("torch")
    if torch and not torch.compiler.is_dynamo_compiling() and torch.is_tensor(seed.state.value):
        from keras_pooling.ops.backends.torch import generators

        return generators.next_draw(seed)
    return seed.next()


def pair(xp: Arrays, seed: Any) -> Array:
    """Reads a seed as two int32.

    They are a NumPy array if they can be read without waiting for a device, and otherwise an array
    of `xp`.
    """
    if seed is None:
        if xp.tracing():
            rule = (
                "is needed in a traced function, and must change from call to call, since a "
                "constant repeats one draw for good. Pass a JAX key or `(seed, step)` with the "
                "step as an argument, or use a fractional layer from `keras_pooling.layers`"
            )
            raise argument_error("seed", rule, seed)
        seed = xp.random_seed()
    if type(seed) is NextDraw:
        return np.array(seed, np.int32)
    if type(seed) is int and 0 <= seed < SEED_LIMIT:
        return np.array((seed, 0), np.int32)
    parts: Any = seed if isinstance(seed, tuple | list) else _as_python_if_known(xp, seed, seed)
    if hasattr(parts, "dtype") and tuple(parts.shape) == (2,):
        return xp.cast(parts, "int32")
    if not isinstance(parts, tuple | list):
        parts = parts, 0
    if len(parts) != 2:
        raise argument_error("seed", _RULE, seed)
    read = []
    for part in parts:
        if not hasattr(part, "dtype") and (size := xp.dynamic_size(part)) is not None:
            # `part` was a Python int, which a compiler has made a symbolic argument.
            part = xp.asarray(size)
        part = _as_python_if_known(xp, part, seed)
        if not hasattr(part, "dtype"):
            part = arguments.as_int(part, 0, SEED_LIMIT - 1)
        if part is None or tuple(getattr(part, "shape", ())) != ():
            raise argument_error("seed", _RULE, seed)
        read.append(part)
    if all(type(part) is int for part in read):
        return np.array(read, np.int32)
    return xp.stack([xp.asarray(part, "int32") for part in read], 0)


def _as_python_if_known(xp: Arrays, value: Any, seed: Any) -> Any:
    if not hasattr(value, "dtype"):
        return value
    if isinstance(value, np.floating | np.ndarray) and value.ndim == 0:
        return value.item()
    backend, value = backends.adopt(value)
    own = backend.arrays(value)
    value = own.key_words(value)
    if own.dtype(value) not in dtypes.INTEGERS:
        raise argument_error("seed", _RULE, seed)
    foreign = own.module is not xp.module
    known = own.host(value, wait=foreign)
    if known is None and foreign:
        raise argument_error(
            "seed", "must be of the input's framework when it is traced", seed, TypeError
        )
    return value if known is None else known.tolist()
