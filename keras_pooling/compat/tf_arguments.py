"""Parses and checks arguments that are given in the formats of `tf.nn`."""

from typing import Any, NamedTuple

import numpy as np

from keras_pooling.compat import draws
from keras_pooling.ops.core import arguments
from keras_pooling.ops.core.arguments import Pads, argument_error
from keras_pooling.ops.inputs import seeds

VECTORISED = "NCHW_VECT_C"
_FORMATS = {1: ("NWC", "NCW"), 2: ("NHWC", "NCHW", VECTORISED), 3: ("NDHWC", "NCDHW")}
_DEFAULT_GRAPH_SEED = 87654321


class Layout(NamedTuple):
    rank: int
    name: str

    @property
    def channels_first(self) -> bool:
        return self.name.startswith("NC")

    def split(self, entries: tuple[Any, ...]) -> tuple[Any, tuple[Any, ...], Any]:
        """Splits one entry per axis into `(batch entry, spatial entries, channel entry)`."""
        if self.channels_first:
            return entries[0], entries[2:], entries[1]
        return entries[0], entries[1:-1], entries[-1]


def choice(name: str, value: Any, options: tuple[str, ...]) -> str:
    if isinstance(value, str) and (read := value.strip().upper()) in options:
        return read
    raise argument_error(name, f"must be one of {', '.join(map(repr, options))}", value)


def layout(data_format: Any, rank: int | None, ndim: int) -> Layout:
    """Parses `data_format`. If `rank` is None, it is inferred from the input's `ndim`."""
    if rank is None:
        vectorised = isinstance(data_format, str) and data_format.strip().upper() == VECTORISED
        rank = 2 if vectorised else min(max(ndim - 2, 1), 3)
    options = _FORMATS[rank]
    return Layout(
        rank, choice("data_format", options[0] if data_format is None else data_format, options)
    )


def window(name: str, value: Any, layout: Layout) -> tuple[tuple[int, ...], int]:
    """Parses a `ksize` or `strides` into `(spatial entries, channel entry)`."""
    entries = arguments.items(value)
    if entries is None:
        entries = (1 if value is None else value,)
    if len(entries) not in (1, layout.rank, layout.rank + 2):
        rule = (
            f"must have one entry, one for each of {layout.rank} spatial axes, "
            "or one for every axis"
        )
        raise argument_error(name, rule, value)
    read: tuple[Any, ...] = tuple(map(arguments.as_int, entries))
    if None in read:
        raise argument_error(name, "must hold whole numbers from 1 to 2**24", value)
    if len(read) <= layout.rank:
        return read * (layout.rank // len(read)), 1
    batch, spatial, channel = layout.split(read)
    if batch != 1:
        raise argument_error(name, "must be 1 on the batch axis", value)
    if channel != 1 and layout.name == VECTORISED:
        raise argument_error(name, f"must be 1 on the channel axis under {VECTORISED!r}", value)
    return spatial, channel


def padding(value: Any, layout: Layout) -> str | Pads:
    """Returns "valid", "same", or a `(before, after)` pair for each spatial axis."""
    if isinstance(value, str):
        return choice("padding", value, ("VALID", "SAME")).lower()
    pairs: tuple[Any, ...] = tuple(
        tuple(arguments.as_int(amount, 0) for amount in arguments.items(pair) or ())
        for pair in arguments.items(value) or ()
    )
    if len(pairs) != layout.rank + 2 or any(len(pair) != 2 or None in pair for pair in pairs):
        rule = (
            f"must be 'VALID', 'SAME' or {layout.rank + 2} pairs of whole numbers from 0 to 2**24"
        )
        raise argument_error("padding", rule, value)
    batch, spatial, channel = layout.split(pairs)
    if any(batch + channel):
        raise argument_error("padding", "must be 0 on the batch and channel axes", value)
    return spatial


def ratios(value: Any) -> tuple[float, ...]:
    """Parses `pooling_ratio` into `(row ratio, column ratio)`."""
    entries = arguments.items(value)
    if entries is None or len(entries) == 1:
        return arguments.ratios(value if entries is None else entries[0], 2)
    if len(entries) == 4:
        if arguments.real(entries[0]) != 1 or arguments.real(entries[3]) != 1:
            raise argument_error("pooling_ratio", "must be 1 on the batch and channel axes", value)
        return arguments.ratios(entries[1:3], 2)
    if len(entries) != 2:
        raise argument_error("pooling_ratio", "must have 1, 2 or 4 entries", value)
    return arguments.ratios(value, 2)


def index_type(value: Any) -> str:
    """The name of `output_dtype`, which may be any framework's type."""
    name = np.dtype(value).name if isinstance(value, type) else getattr(value, "name", value)
    name = str(name).removeprefix("torch.")
    if name not in ("int32", "int64"):
        raise argument_error("output_dtype", "must be int32 or int64", value)
    return name


def _seed(name: str, value: Any) -> int:
    read = 0 if value is None else arguments.as_python(value)
    if type(read) is not int or not -(2**63) <= read < 2**63:
        raise argument_error(name, "must be an int of 64 bits", value)
    return read


def seed_pair(seed: Any, seed2: Any, deterministic: Any) -> tuple[int, int] | None:
    """Returns `(seed, seed2)` for `tf.raw_ops.FractionalMaxPool`, or None to draw at each call."""
    pair = _seed("seed", seed), _seed("seed2", seed2)
    if deterministic is None:
        if pair[1]:
            return pair
        return (_DEFAULT_GRAPH_SEED, pair[0] % (2**31 - 1)) if pair[0] else None
    if arguments.flag("deterministic", deterministic):
        return (
            pair if any(pair) else draws.after_global_seed() or (seeds.fresh() + 1, seeds.fresh())
        )
    if any(pair):
        raise argument_error(
            "deterministic", "must be True if `seed` or `seed2` is not 0", deterministic
        )
    return None
