"""Validates and normalises arguments. The ops and the layers share these rules."""

import contextlib
import math
import numbers
import re
import sys
from collections.abc import Iterator, Mapping, Sequence, Set
from typing import Any, Literal, SupportsIndex, TypeAlias

import numpy as np

from keras_pooling.ops.core import dtypes

Sizes: TypeAlias = SupportsIndex | Sequence[SupportsIndex]
OptionalSizes: TypeAlias = SupportsIndex | Sequence[SupportsIndex | None]
PaddingName: TypeAlias = Literal["valid", "same", "causal", "VALID", "SAME", "CAUSAL"]
Padding: TypeAlias = PaddingName | SupportsIndex | Sequence[Sizes]
Pads: TypeAlias = tuple[tuple[int, int], ...]

SIZE_LIMIT = 2**24
AXIS_LIMIT = 2**31
_SMALLEST_POSITIVE = 1e-37
"""Near the least normal float32. Some devices read a smaller number as 0."""


def argument_error(
    name: str, rule: str, value: Any, kind: type[Exception] = ValueError
) -> Exception:
    """Builds the error for an argument that breaks `rule`. The caller raises it."""
    shown = repr(value)
    shown = shown if len(shown) <= 200 else shown[:200] + "..."
    return kind(f"`{name}` {rule}. Received: {name}={shown}")


def needs_fixed_sizes(shape: Any, where: str = "") -> Exception:
    rule = f"needs fixed spatial sizes for this export{where}"
    return argument_error(
        "inputs", f"{rule}. Fix them in the `Input`, or export from TensorFlow", shape
    )


@contextlib.contextmanager
def renamed(**names: str) -> Iterator[None]:
    """Renames arguments in the errors raised inside it, so that they match the caller's names.

    For example, `renamed(inputs="mask")` turns an error about `inputs` into one about `mask`.
    """
    try:
        yield
    except (TypeError, ValueError) as error:
        if error.args and isinstance(error.args[0], str):
            pattern = rf"(`|Received: )({'|'.join(names)})\b"
            error.args = (re.sub(pattern, lambda m: m[1] + names[m[2]], error.args[0]),)
        raise


def as_python(value: Any) -> Any:
    """The Python numbers in a NumPy value or an eager tensor; anything else as it is."""
    # Converting a symbolic value makes torch compile again for each value that it takes.
    if type(value).__name__ in ("SymInt", "SymFloat", "SymBool"):
        return {"SymInt": int, "SymFloat": float, "SymBool": bool}[type(value).__name__](value)
    if hasattr(value, "dtype"):
        try:
            return (value if hasattr(value, "tolist") else value.numpy()).tolist()
        except (AttributeError, TypeError, RuntimeError):  # traced: it has no value yet
            return value
    return value


def items(value: Any) -> tuple[Any, ...] | None:
    """The entries of a sequence, or None for a single value."""
    value = as_python(value)
    if isinstance(value, tuple | list):
        return tuple(value)
    if isinstance(value, str | bytes | Mapping | Set) or not hasattr(value, "__len__"):
        return None
    if hasattr(value, "dtype"):
        length = value.shape[0] if len(value.shape) else None
        return None if length is None else tuple(value[i] for i in range(length))
    return tuple(value)


def real(value: Any) -> float | None:
    value = as_python(value)
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        return None
    return float(min(max(value, -1e308), 1e308)) if isinstance(value, int) else float(value)


def as_int(value: Any, least: int = 1, most: int = SIZE_LIMIT) -> int | None:
    """`value` as an int, or None unless it is a whole number from `least` to `most`."""
    if type(value) is not int:
        number = real(value)
        if number is None or not number.is_integer():
            return None
        value = int(number)
    return value if least <= value <= most else None


def per_axis(name: str, value: Any, rank: int) -> tuple[Any, ...]:
    entries = items(value)
    if entries is None:
        return (value,) * rank
    if len(entries) != rank:
        raise argument_error(
            name, f"must be one value, or one for each of {rank} pooled axes", value
        )
    return entries


def size(name: str, value: Any) -> int:
    return sizes(name, value, 1)[0]


def _is_size(value: Any) -> bool:
    return type(value) is int and 1 <= value <= SIZE_LIMIT


def sizes(name: str, value: Any, rank: int) -> tuple[int, ...]:
    if _is_size(value):
        return (value,) * rank
    if type(value) is tuple and len(value) == rank and all(map(_is_size, value)):
        return value
    read: tuple[Any, ...] = tuple(map(as_int, per_axis(name, value, rank)))
    if None in read:
        raise argument_error(name, "must hold whole numbers from 1 to 2**24", value)
    return read


def optional_sizes(name: str, value: Any, rank: int) -> tuple[int | None, ...]:
    """`sizes`, but an entry of a sequence may be None."""
    entries = items(value) or ()
    if not any(entry is None for entry in entries):
        return sizes(name, value, rank)
    if not all(entry is None or as_int(entry) for entry in per_axis(name, value, rank)):
        raise argument_error(name, "must hold whole numbers from 1 to 2**24, or None", value)
    return tuple(map(as_int, entries))


def flag(name: str, value: Any) -> bool:
    if value is True or value is False:
        return value
    if isinstance(read := as_python(value), int) and read in (0, 1):
        return bool(read)
    raise argument_error(name, "must be True or False", value)


def option(name: str, value: Any, options: Sequence[str]) -> str:
    read = value.strip().lower() if isinstance(value, str) else ""
    if read in options:
        return read
    raise argument_error(name, f"must be one of {', '.join(map(repr, options))}", value)


def dtype(value: Any) -> str:
    """Returns the name of a dtype, given as a string or as a NumPy or framework dtype object."""
    name = str(getattr(value, "name", value)).strip().lower().removeprefix("torch.")
    if name not in dtypes.SUPPORTED:
        with contextlib.suppress(TypeError, ValueError, SyntaxError):
            name = np.dtype(value).name
    if name not in dtypes.SUPPORTED:
        raise argument_error(
            "dtype", "must be a float type of 16 to 64 bits, or an integer type", value
        )
    return name


def data_format(value: Any) -> str:
    """Reads `data_format`. None means Keras's setting if Keras is imported, else channels-last."""
    if value is None:
        keras = sys.modules.get("keras")
        return keras.config.image_data_format() if keras else "channels_last"
    return option("data_format", value, ("channels_last", "channels_first"))


def padding(value: Any, rank: int) -> str | Pads:
    """A padding's name, or its `(before, after)` amounts for each axis."""
    if isinstance(value, str):
        return option("padding", value, ("valid", "same", "causal")[: 3 if rank == 1 else 2])
    bare_pair = rank == 1 and len(items(value) or ()) == 2
    pads: list[Any] = []
    for entry in (value,) if bare_pair else per_axis("padding", value, rank):
        pair = items(entry)
        amounts = tuple(as_int(amount, 0) for amount in ((entry, entry) if pair is None else pair))
        if len(amounts) != 2 or None in amounts:
            rule = "must be a name, or for each axis a whole number from 0 to 2**24 or two of them"
            raise argument_error("padding", rule, value)
        pads.append(amounts)
    return tuple(pads)


def ratios(value: Any, rank: int) -> tuple[float, ...]:
    if type(value) is float and 1 <= value < AXIS_LIMIT:
        return (value,) * rank
    read: tuple[Any, ...] = tuple(map(real, per_axis("pooling_ratio", value, rank)))
    if not all(ratio is not None and 1 <= ratio < AXIS_LIMIT for ratio in read):
        raise argument_error(
            "pooling_ratio", "must hold numbers from 1 to the axis's length", value
        )
    return read


def positive(name: str, value: Any) -> float:
    number = real(value)
    if number is None or not _SMALLEST_POSITIVE <= number <= 1 / _SMALLEST_POSITIVE:
        raise argument_error(name, "must be a number from 1e-37 to 1e37", value)
    return number


def exponent(value: Any) -> float:
    p = math.inf if isinstance(value, str) and value.strip().lower() == "inf" else real(value)
    if p is None or not p > 0:
        raise argument_error("p", "must be a number above 0, or infinity", value)
    return p
