"""Fractional windows: from a ratio, an output size or given edges, to one listing per axis."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from keras_pooling.ops.core import arguments, dtypes
from keras_pooling.ops.core.arguments import refusal
from keras_pooling.ops.core.arrays import Array, Arrays, Size
from keras_pooling.ops.core.host import HOST
from keras_pooling.ops.core.windows import Axis
from keras_pooling.ops.geometry import sampler
from keras_pooling.ops.geometry.tables import listing, namespace


class Target(NamedTuple):
    """What fixes the number of windows. Exactly one field is set, with an entry per axis."""

    pooling_ratio: tuple[float, ...] | None
    output_size: tuple[int, ...] | None
    boundaries: tuple[Array, ...] | None


def target(rank: int, pooling_ratio: Any, output_size: Any, boundaries: Any) -> Target:
    if (pooling_ratio is None) + (output_size is None) + (boundaries is None) != 2:
        raise ValueError(
            "Give exactly one of `pooling_ratio`, `output_size` and `boundaries`. Received: "
            f"pooling_ratio={pooling_ratio!r}, output_size={output_size!r}, "
            f"boundaries={boundaries!r}"
        )
    return Target(
        None if pooling_ratio is None else arguments.ratios(pooling_ratio, rank),
        None if output_size is None else arguments.sizes("output_size", output_size, rank),
        None if boundaries is None else _boundaries(boundaries, rank),
    )


def _boundaries(value: Any, rank: int) -> tuple[Array, ...]:
    rows = arguments.items(value) or ()
    if rank == 1 and len(rows) > 1 and np.ndim(rows[0]) == 0:
        rows = (value,)
    if len(rows) != rank:
        raise refusal("boundaries", f"must hold one sequence for each of {rank} pooled axes", value)
    read = []
    for row in map(arguments.plain, rows):
        if hasattr(row, "dtype") and len(row.shape) == 1 and row.shape[0] not in (0, 1):
            read.append(row)  # traced
            continue
        edges: list[Any] = [
            arguments.whole(edge, 0, arguments.AXIS_LIMIT) for edge in arguments.items(row) or ()
        ]
        if len(edges) < 2 or None in edges or edges[0] != 0 or np.diff(edges).min() < 1:
            raise refusal("boundaries", "must be whole numbers that rise strictly from 0", value)
        read.append(np.array(edges))
    return tuple(read)


def length(xp: Arrays, goal: Target, a: int, n: Size) -> Size:
    """The number of windows on axis `a`, or a refusal if its `n` cells cannot have them."""
    cells = (
        f"the {n} cells of pooled axis {a}" if type(n) is int else f"the size of pooled axis {a}"
    )
    if goal.pooling_ratio is not None:
        # TensorFlow's rule. A float64 quotient rounds to the float32 one, even where a compiler
        # multiplies by the reciprocal.
        ip = HOST if type(n) is int else xp
        ratio = float(np.float32(goal.pooling_ratio[a]))
        quotient = ip.cast(ip.asarray(n, "float32"), "float64") / ip.asarray(ratio, "float64")
        m = ip.minimum(ip.cast(ip.cast(quotient, "float32"), "int64"), n)
        return ip.require_size(
            int(m) if ip is HOST else m,
            lambda: refusal("pooling_ratio", f"must not exceed {cells}", goal.pooling_ratio),
        )
    if goal.output_size is not None:
        m = goal.output_size[a]
        return xp.require(
            n >= m, m, lambda: refusal("output_size", f"must not exceed {cells}", goal.output_size)
        )
    assert goal.boundaries is not None
    edges = goal.boundaries[a]
    ip = namespace(xp, edges)
    shown = edges.tolist() if ip is HOST else edges

    def error() -> Exception:
        return refusal("boundaries", f"must rise strictly from 0 to {cells}", shown)

    m = ip.shape(edges)[0] - 1
    if ip is HOST:
        return xp.require(n == int(edges[-1]), m, error)
    if xp.dtype(edges) not in dtypes.INTEGERS or (type(m) is int and type(n) is int and m > n):
        raise error()
    edges = xp.cast(edges, xp.index)
    rising = xp.min(edges[1:] - edges[:-1], 0) > 0
    return xp.require(rising & (edges[0] == 0) & (edges[-1] == n), m, error)


def draw(
    xp: Arrays,
    seed: tuple[Array, Array],
    sizes: tuple[Size, ...],
    lengths: tuple[Size, ...],
    pseudo_random: bool,
    samples: Size | None = None,
) -> tuple[Array, ...]:
    """Each axis's edges: NumPy arrays if nothing that they depend on is traced."""
    known = all(type(number) is int for number in (*seed, *sizes, *lengths))
    ip = HOST if known and (samples is None or type(samples) is int) else xp
    return sampler.draw(ip, seed, sizes, lengths, pseudo_random, samples)


def windows(
    xp: Arrays,
    goal: Target,
    sizes: tuple[Size, ...],
    seed: tuple[Array, Array],
    pseudo_random: bool,
    overlapping: bool,
    samples: Size | None,
) -> tuple[tuple[Axis, ...], tuple[Array, ...]]:
    """The axes, and their listings."""
    sizes = tuple(map(xp.fixed, sizes))
    if goal.boundaries is None and samples is None and {*map(type, (*seed, *sizes))} == {int}:
        return _known_windows(HOST, goal, sizes, seed, pseudo_random, overlapping, None)
    return _windows(xp, goal, sizes, seed, pseudo_random, overlapping, samples)


def _windows(
    xp: Arrays,
    goal: Target,
    sizes: tuple[Size, ...],
    seed: tuple[Array, Array],
    pseudo_random: bool,
    overlapping: bool,
    samples: Size | None,
) -> tuple[tuple[Axis, ...], tuple[Array, ...]]:
    checked = tuple(length(xp, goal, a, n) for a, n in enumerate(sizes))
    lengths = checked if goal.output_size is None else goal.output_size
    all_edges = goal.boundaries or draw(xp, seed, sizes, checked, pseudo_random, samples)
    axes, listings = [], []
    for a, (edges, n, m) in enumerate(zip(all_edges, sizes, lengths)):
        ip, widest = namespace(xp, edges), _widest(goal, a, edges, n, m)
        if goal.boundaries is not None and type(checked[a]) is not int:
            # Reading the edges through the checked length keeps the check in the graph.
            m = ip.shape(edges)[0] - 1
            if ip is HOST:
                ip, edges = xp, xp.take(xp.asarray(edges), xp.arange(checked[a] + 1), 0)
            else:  # XLA takes no size that depends on values
                edges = xp.cast(edges, xp.index) + (checked[a] - m)
        edges = ip.asarray(edges, "int32")
        last = ip.asarray(n - 1, "int32")
        start, end = edges[..., :-1], edges[..., 1:] - int(not overlapping)
        span = None if widest is None else widest + overlapping
        if goal.boundaries is not None and ip is not HOST:
            # Traced edges may have escaped every check. Whatever they are, the table is legal.
            edges = ip.sort(edges)
            start = ip.minimum(ip.maximum(edges[:-1], 0), last)
            end = ip.maximum(ip.maximum(edges[1:], 0) - int(not overlapping), start)
            end = end if span is None else start + ip.minimum(end - start, span - 1)
        axes.append(Axis(None, n, m, span))
        listings.append(listing(ip, start, ip.minimum(end, last) - start + 1))
    return tuple(axes), tuple(listings)


_known_windows: Any = functools.lru_cache(maxsize=64)(_windows)


def _widest(goal: Target, a: int, edges: Array, n: Size, m: Size) -> int | None:
    """A bound on the distance between two edges."""
    static = type(n) is int and type(m) is int
    if goal.boundaries is not None:
        if isinstance(edges, np.ndarray):
            return int(np.diff(edges).max())
        return n - m + 1 if static else None
    if static:
        return -(-n // m)
    if goal.pooling_ratio is not None:  # n / m is largest for one window, and then below 2 * ratio
        return math.ceil(2 * goal.pooling_ratio[a] * (1 + 2**-23)) - 1
    return None
