"""Element types, by the names that NumPy gives them."""

import functools

import ml_dtypes
import numpy as np

HALVES = ("float16", "bfloat16")
FLOATS = (*HALVES, "float32", "float64")
INTEGERS = tuple(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))
PRECISION = {"float32": 24, "float64": 53}
"""The bits of each type's significand. It holds integers of up to that many bits exactly."""
SUPPORTED = frozenset((*FLOATS, *INTEGERS, "bool"))


@functools.cache
def numpy_dtype(name: str) -> np.dtype:
    return np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name)


@functools.lru_cache(maxsize=64)
def name_of(dtype: np.dtype) -> str:
    """`dtype.name`, which NumPy takes microseconds to build."""
    return dtype.name


def averaged(name: str) -> str:
    """The type of an average."""
    return name if name in FLOATS else "float32"


def widened(name: str) -> str:
    """The type that arithmetic on `name` is done in."""
    return "float32" if name in HALVES else name


def summed(name: str) -> str:
    """The type in which an average is worked out."""
    return widened(averaged(name))


def sum_bits(name: str, terms: int) -> int:
    """The most bits that the magnitude of a sum of `terms` integers or bools can need."""
    return ((1 if name == "bool" else 2 ** (8 * itemsize(name)) - 1) * terms).bit_length()


def identity(name: str, smallest: bool = False) -> float | int:
    """The value that never beats another in a maximum or, with `smallest`, in a minimum."""
    if name in FLOATS:
        return np.inf if smallest else -np.inf
    if name == "bool":
        return smallest
    return int(np.iinfo(name).max if smallest else np.iinfo(name).min)


def itemsize(name: str) -> int:
    return numpy_dtype(name).itemsize
