"""Fractional windows: from a ratio, an output size or given edges, to axes and runtime tables."""

import functools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from keras_pooling.ops.core import arguments, dtypes
from keras_pooling.ops.core.arguments import argument_error
from keras_pooling.ops.core.arrays import Array, Arrays, Size
from keras_pooling.ops.core.host import HOST
from keras_pooling.ops.core.windows import Axis, Draw, Table
from keras_pooling.ops.geometry import tables
from keras_pooling.ops.geometry.tables import between, namespace, runtime_table


class Target(NamedTuple):
    """The arguments that set the number of windows.

    Exactly one of `pooling_ratio`, `output_size` and `boundaries` is set, with an entry per axis.
    """

    pooling_ratio: tuple[float, ...] | None
    output_size: tuple[int, ...] | None
    boundaries: tuple[Array, ...] | None
    rounding: str = "floor"
    pool_size: tuple[int, ...] | None = None
    """Set for windows of one width, which start at the edges instead of lying between them."""


def target(
    rank: int,
    pooling_ratio: Any,
    output_size: Any,
    boundaries: Any,
    rounding: Any = "floor",
    pool_size: Any = None,
) -> Target:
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
        arguments.option("rounding", rounding, ("floor", "nearest")),
        None if pool_size is None else arguments.sizes("pool_size", pool_size, rank),
    )


def check_compatible(goal: Target, overlapping: bool, per_sample: bool) -> None:
    """Refuses arguments that exclude each other."""
    if per_sample and goal.boundaries is not None:
        raise argument_error(
            "per_sample", "needs drawn regions, not given `boundaries`", per_sample
        )
    if goal.pool_size and (overlapping or goal.boundaries is not None):
        other = "overlapping" if overlapping else "boundaries"
        raise argument_error(
            "pool_size", f"fixes each window's width, and so excludes `{other}`", goal.pool_size
        )


def _boundaries(value: Any, rank: int) -> tuple[Array, ...]:
    rows = arguments.items(value) or ()
    if rank == 1 and len(rows) > 1 and np.ndim(rows[0]) == 0:
        rows = (value,)
    if len(rows) != rank:
        raise argument_error(
            "boundaries", f"must hold one sequence for each of {rank} pooled axes", value
        )
    read = []
    for row in map(arguments.as_python, rows):
        if hasattr(row, "dtype") and len(row.shape) == 1 and row.shape[0] not in (0, 1):
            read.append(row)  # traced
            continue
        edges: list[Any] = [
            arguments.as_int(edge, 0, arguments.AXIS_LIMIT) for edge in arguments.items(row) or ()
        ]
        if len(edges) < 2 or None in edges or edges[0] != 0 or np.diff(edges).min() < 1:
            raise argument_error(
                "boundaries", "must be whole numbers that rise strictly from 0", value
            )
        read.append(np.array(edges))
    return tuple(read)


def output_size(xp: Arrays, goal: Target, a: int, n: Size) -> Size:
    """Returns the number of windows on axis `a`. It raises if they do not fit its `n` cells."""
    cells = (
        f"the {n} cells of pooled axis {a}" if type(n) is int else f"the size of pooled axis {a}"
    )
    m = _window_count(xp, goal, a, n, cells)
    if goal.pool_size is None:
        return m
    windows = f"{m} windows" if type(m) is int else "the windows"
    rule = f"is too wide for {windows} to start at different cells within {cells}"
    fits = xp.at_most(m + (goal.pool_size[a] - 1), n)
    return xp.require(fits, m, lambda: argument_error("pool_size", rule, goal.pool_size))


def _window_count(xp: Arrays, goal: Target, a: int, n: Size, cells: str) -> Size:
    if goal.pooling_ratio is not None:
        ip, ratio = HOST if type(n) is int else xp, goal.pooling_ratio[a]
        m = ip.require_size(
            _quotient(ip, n, ratio),
            lambda: argument_error("pooling_ratio", f"must not exceed {cells}", goal.pooling_ratio),
        )
        if goal.rounding == "nearest":
            # Round up if `floor(2 * n / ratio)` is odd, which means that the fractional part of
            # `n / ratio` is at least a half. Doubling a float is exact.
            m = m + _quotient(ip, n, ratio, parts=2) % 2
        return m
    if goal.output_size is not None:
        m = goal.output_size[a]
        return xp.require(
            xp.at_most(m, n),
            m,
            lambda: argument_error("output_size", f"must not exceed {cells}", goal.output_size),
        )
    assert goal.boundaries is not None
    edges = goal.boundaries[a]
    ip = namespace(xp, edges)
    shown = edges.tolist() if ip is HOST else edges

    def error() -> Exception:
        return argument_error("boundaries", f"must rise strictly from 0 to {cells}", shown)

    m = ip.shape(edges)[0] - 1
    if ip is HOST:
        return xp.require(xp.at_most(n, int(edges[-1])) & xp.at_most(int(edges[-1]), n), m, error)
    if xp.dtype(edges) not in dtypes.INTEGERS or (type(m) is int and type(n) is int and m > n):
        raise error()
    return xp.require(_rise_strictly(xp, xp.cast(edges, xp.index), n), m, error)


def _quotient(xp: Arrays, n: Size, ratio: float, parts: int = 1) -> Size:
    """`floor(parts * float32(n) / float32(ratio))`. With `parts=1` this is TensorFlow's rule."""
    ratio = float(np.float32(ratio))
    if type(n) is not int and not xp.context.dynamic_sizes:
        return _symbolic_quotient(xp, n, ratio, parts)
    if xp.context.runtime == "LiteRT":
        return _integer_quotient(xp, n, ratio, parts)
    # Divide in float64 and round to float32. That gives the float32 quotient even if a compiler
    # multiplies by the reciprocal instead. The floor must stay between the two casts, or tf2onnx
    # would drop the cast to float32, which does the rounding.
    quotient = xp.cast(xp.asarray(n, "float32"), "float64") / xp.asarray(ratio / parts, "float64")
    m = xp.minimum(xp.cast(xp.module.floor(xp.cast(quotient, "float32")), xp.index), n * parts)
    return int(m) if xp is HOST else m


def _integer_quotient(xp: Arrays, n: Size, ratio: float, parts: int) -> Size:
    """`_quotient` for LiteRT, which lacks float64 and divides only int32.

    It is correct up to `2**24` cells. `scaled - rest` is a multiple of the odd number `top`, so it
    is divided by multiplying it with the inverse of `top` modulo `2**31`.
    """
    top, bottom = (ratio / parts).as_integer_ratio()
    if bottom == 1 or top == 1:
        return n * bottom // top
    scaled, modulus = xp.cast(n, "int64") * bottom, xp.asarray(2**31, "int64")
    rest = scaled % top
    floor = xp.cast((scaled - rest) % modulus * pow(top, -1, 2**31) % modulus, xp.index)
    powers = xp.asarray(2 ** np.arange(31), xp.index)
    leading_bit = xp.cast(xp.max(powers * xp.cast(powers <= floor, xp.index), 0), "int64")
    return floor + xp.cast((top - rest) * 2**24 < leading_bit * top, xp.index)


def _symbolic_quotient(xp: Arrays, n: Size, ratio: float, parts: int) -> Size:
    """`_quotient` in integer arithmetic, for a size that is a symbolic expression, not a tensor.

    The result is the floor of the exact quotient, unless the quotient is so near the next integer
    that float32 rounds it up. That happens within half a unit in the last place, which is between
    `2**-25` and `2**-24` of the value.
    """
    top, bottom = (ratio / parts).as_integer_ratio()
    floor = n * bottom // top
    gap, scale = (floor + 1) * top - n * bottom, (floor + 1) * top
    if xp.at_most(scale + 1, gap * 2**24) and xp.at_most(n * parts, 2**24):
        return floor
    if xp.at_most(gap * 2**25 + 1, scale) and xp.at_most(n * parts, 2**24):
        return floor + 1
    return _quotient(HOST, int(n), ratio, parts)


class Regions(NamedTuple):
    """Fractional windows, ready for a primitive."""

    axes: tuple[Axis, ...]
    runtime_tables: tuple[Array, ...]
    draw: Draw | None = None


def drawn(
    xp: Arrays,
    goal: Target,
    sizes: tuple[Size, ...],
    seeds: Array,
    draw: Draw,
    leading: tuple[Size, ...],
) -> Regions:
    """Windows that the engine will draw from `seeds`, a seed and a draw number.

    `leading` has the sizes of the axes that make up the batch. The first counts the samples.
    """
    axes = _axes_for(xp, goal, sizes, draw.overlapping)
    if xp.context.runtime == "LiteRT" and not all(axis.static for axis in axes):
        rule = (
            "asks for drawn regions, which LiteRT cannot draw at unknown sizes. "
            'Use `inference="even"` and no ensemble, or fix the sizes'
        )
        raise argument_error("seed", rule, seeds)
    if draw.per_sample:
        batch = math.prod(leading[1:], start=leading[0])
        ip = namespace(xp, seeds) if type(batch) is int else xp
        numbers = ip.arange(batch) // math.prod(leading[1:]) if leading[1:] else ip.arange(batch)
        seeds, numbers = (ip.asarray(part, ip.small_index_dtype()) for part in (seeds, numbers))
        seeds = ip.stack([*(ip.broadcast(seeds[i], (batch,)) for i in range(2)), numbers], 1)
        seeds = ip.cast(seeds, "int32")
    return Regions(axes, (seeds,), draw)


@dataclass(frozen=True)
class Even:
    """Edge `i` is the whole number nearest to `i * input_size / output_size`; a half rounds up."""

    overlapping: bool

    def table(self, xp: Arrays, input_size: Size, output_size: Size) -> Table:
        edges = even_edges(xp, input_size, output_size)
        return between(xp, edges, input_size, self.overlapping)


@dataclass(frozen=True)
class EvenStarts:
    """Windows of one width that start at even edges."""

    width: int

    def table(self, xp: Arrays, input_size: Size, output_size: Size) -> Table:
        edges = even_edges(xp, *tables.room_and_steps(xp, input_size, output_size, self.width))
        return tables.starting_at(xp, edges, output_size, self.width)


def even_edges(xp: Arrays, n: Size, m: Size) -> Array:
    """Returns the `m + 1` evenly spaced edges of `m` windows over `n` cells.

    If both sizes are known, NumPy computes them, so that the products have 64 bits.
    """
    ip = HOST if type(n) is int and type(m) is int else xp
    return ip.quotients(m + 1, n, m // 2, m)


def even(xp: Arrays, goal: Target, sizes: tuple[Size, ...], overlapping: bool) -> Regions:
    """Evenly spaced windows. Each edge lies near the mean position of the randomly drawn edge."""
    axes = _axes_for(xp, goal, sizes, overlapping)
    rules: Any = (
        map(EvenStarts, goal.pool_size) if goal.pool_size else [Even(overlapping)] * len(axes)
    )
    return Regions(tuple(axis._replace(rule=rule) for axis, rule in zip(axes, rules)), ())


def _axes_for(
    xp: Arrays, goal: Target, sizes: tuple[Size, ...], overlapping: bool
) -> tuple[Axis, ...]:
    sizes = tuple(map(xp.fixed, sizes))
    if all(type(n) is int for n in sizes):
        return _known_axes(HOST, goal, sizes, overlapping)
    return _axes(xp, goal, sizes, overlapping)


def _axes(xp: Arrays, goal: Target, sizes: tuple[Size, ...], overlapping: bool) -> tuple[Axis, ...]:
    axes = []
    for a, n in enumerate(sizes):
        m = output_size(xp, goal, a, n)
        if goal.output_size is not None:
            # The input size is made to depend on the check, or a graph would drop the check.
            n, m = n + (m - goal.output_size[a]), goal.output_size[a]
        if goal.pool_size:
            axes.append(Axis(None, n, m, goal.pool_size[a], one_width=True))
        else:
            axes.append(_axis(n, m, _widest(goal, a, None, n, m), overlapping))
    return tuple(axes)


_known_axes: Any = functools.lru_cache(maxsize=256)(_axes)


def _axis(n: Size, m: Size, widest: int | None, overlapping: bool) -> Axis:
    window_size = None if widest is None else widest + overlapping
    return Axis(None, n, m, window_size, shared=int(overlapping))


def given(xp: Arrays, goal: Target, sizes: tuple[Size, ...], overlapping: bool) -> Regions:
    """The windows between the caller's edges."""
    assert goal.boundaries is not None
    axes, runtime_tables = [], []
    if not xp.context.dynamic_sizes:  # given edges fit only one input size
        sizes = tuple(map(arguments.as_python, map(xp.fixed, sizes)))
    for a, (edges, n) in enumerate(zip(goal.boundaries, sizes)):
        ip, checked = namespace(xp, edges), output_size(xp, goal, a, n)
        m = ip.shape(edges)[0] - 1
        axes.append(_axis(n, m, _widest(goal, a, edges, n, m), overlapping))
        if type(checked) is not int:
            # The edges are made to depend on the check, or a graph would drop the check.
            if ip is HOST:
                edges = xp.take(xp.asarray(edges), xp.arange(checked + 1), 0)
            else:  # XLA does not allow a size that depends on values
                edges = xp.cast(edges, xp.index) + (checked - m)
        if ip is not HOST:
            # Some frameworks cannot raise on traced values, so invalid edges may get this far. They
            # are replaced by valid ones.
            edges, i = xp.cast(edges, xp.index), xp.arange(m + 1)
            edges = xp.where(_rise_strictly(xp, edges, n), edges, xp.where(i < m, i, n))
        start, count, _ = between(xp, edges, n, overlapping)
        runtime_tables.append(runtime_table(namespace(xp, start), start, count))
    return Regions(tuple(axes), tuple(runtime_tables))


def _rise_strictly(xp: Arrays, edges: Array, n: Size) -> Array:
    """Whether traced edges rise strictly from 0 to `n`."""
    rising = xp.min(xp.cast(edges[1:] > edges[:-1], "int32"), 0) > 0
    return rising & xp.equal(edges[0], 0) & xp.equal(edges[-1], n)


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
