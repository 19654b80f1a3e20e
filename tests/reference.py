"""Every op as slow, plain loops, with the ops' own names and arguments.

Nothing here is shared with the package except the random draw of fractional edges, which has tests
of its own. Where a result is unspecified, it is masked.
"""

import itertools
import math
import statistics
from collections.abc import Callable
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from keras_pooling import ops
from keras_pooling.ops.core.host import HOST
from keras_pooling.ops.geometry import sampler


class Result(NamedTuple):
    values: np.ndarray
    """Maxima and unpooled values in the input's type; everything else in float64."""
    indices: np.ndarray | None
    gradient: Callable[[np.ndarray], np.ndarray]
    """From the gradient of the values to that of the input, in float64."""


class Window(NamedTuple):
    cells: list[int]
    divisor: int


def _each(value, rank):
    return list(value) if isinstance(value, tuple | list) else [value] * rank


def _sizes(x, data_format):
    return x.shape[1:-1] if data_format == "channels_last" else x.shape[2:]


def _rows(x, data_format):
    """`x` as (batch, cells, channels)."""
    x = x if data_format == "channels_last" else np.moveaxis(x, 1, -1)
    return x.reshape(x.shape[0], math.prod(x.shape[1:-1]), x.shape[-1])


def _unrows(rows, sizes, data_format):
    x = rows.reshape(rows.shape[0], *sizes, rows.shape[2])
    return x if data_format == "channels_last" else x.transpose(0, -1, *range(1, x.ndim - 1))


def _sliding(n, k, s, d, padding, ceil_mode, count_include_pad):
    extent = (k - 1) * d + 1
    if padding == "same":
        m = math.ceil(Fraction(n, s))
        total = max(0, (m - 1) * s + extent - n)
        before, after = total // 2, total - total // 2
    else:
        before, after = {"valid": (0, 0), "causal": (extent - 1, 0)}.get(padding, padding)
        steps = Fraction(n + before + after - extent, s)
        m = (math.ceil(steps) if ceil_mode else math.floor(steps)) + 1
        if ceil_mode and (m - 1) * s - before >= n:
            m -= 1
    windows = []
    for i in range(m):
        taps = [i * s - before + t * d for t in range(k)]
        cells = [tap for tap in taps if 0 <= tap < n]
        padded = [tap for tap in taps if tap < n + after]
        windows.append(Window(cells, len(padded if count_include_pad else cells)))
    if not windows or not all(window.cells for window in windows):
        raise ValueError("No output, or a window with no cell.")
    return windows


def regular_windows(
    sizes,
    pool_size,
    strides=None,
    padding="valid",
    dilation_rate=1,
    ceil_mode=False,
    count_include_pad=False,
):
    rank = len(sizes)
    pads = _each(padding, rank)
    pads = [pads] if len(pads) > rank else pads
    pads = [pad if isinstance(pad, str) else tuple(_each(pad, 2)) for pad in pads]
    rules = (_each(value, rank) for value in (pool_size, strides or pool_size, dilation_rate))
    return [_sliding(*axis, ceil_mode, count_include_pad) for axis in zip(sizes, *rules, pads)]


def _between(low, high):
    return Window(list(range(low, high)), high - low)


def _adaptive_windows(sizes, output_size):
    return [
        [
            _between(math.floor(Fraction(i * n, m)), math.ceil(Fraction((i + 1) * n, m)))
            for i in range(m)
        ]
        for n, m in zip(sizes, _each(output_size, len(sizes)))
    ]


def _fractional_windows(
    sizes,
    batch,
    pooling_ratio=None,
    output_size=None,
    boundaries=None,
    pseudo_random=False,
    overlapping=False,
    seed=None,
    per_sample=False,
    rounding="floor",
    training=True,
    pool_size=None,
):
    """The windows of each sample, or one set for them all."""
    if pooling_ratio is not None:
        ratios = _each(pooling_ratio, len(sizes))
        quotients = [float(np.float32(n) / np.float32(r)) for n, r in zip(sizes, ratios)]
        output_size = [math.floor(q + {"floor": 0, "nearest": 0.5}[rounding]) for q in quotients]
    if pool_size is not None:
        options = {"pseudo_random": pseudo_random, "per_sample": per_sample, "training": training}
        return _of_one_width(sizes, batch, output_size, pool_size, seed=seed, **options)
    if boundaries is not None:
        draws = [boundaries]
    elif not training:
        pairs = zip(sizes, _each(output_size, len(sizes)))
        half = Fraction(1, 2)
        draws = [[[math.floor(Fraction(i * n, m) + half) for i in range(m + 1)] for n, m in pairs]]
    elif per_sample and batch:
        lengths = _each(output_size, len(sizes))
        pair = tuple(seed) if isinstance(seed, tuple | list) else (seed, 0)
        numbered = *pair, np.arange(batch)[:, None]
        draws = zip(*sampler.draw(HOST, numbered, sizes, lengths, pseudo_random))
    else:
        draws = [
            ops.fractional_boundaries(sizes, output_size, pseudo_random=pseudo_random, seed=seed)
        ]
    return [
        [
            [_between(int(a), min(int(b) + overlapping, n)) for a, b in itertools.pairwise(edges)]
            for n, edges in zip(sizes, draw)
        ]
        for draw in draws
    ]


def _of_one_width(sizes, batch, output_size, pool_size, **options):
    """Each window starts where a region of the shorter axis does, and the last at its end."""
    counts, widths = _each(output_size, len(sizes)), _each(pool_size, len(sizes))
    rooms = [n - k for n, k in zip(sizes, widths)]
    if any(m - 1 > room for m, room in zip(counts, rooms)):
        raise ValueError("Too many windows.")
    cut, steps = [max(room, 1) for room in rooms], [max(m - 1, 1) for m in counts]
    return [
        [
            [_between(s, s + k) for s in [*(region.cells[0] for region in regions[: m - 1]), room]]
            for regions, m, k, room in zip(draw, counts, widths, rooms)
        ]
        for draw in _fractional_windows(cut, batch, output_size=steps, **options)
    ]


def _maximum(cells, divisor, propagate_nans=True, beats=np.greater):
    """Each reducer takes (cells, batch, channels) and gives values, winners and slopes."""
    best, winner = cells[0], np.zeros(cells.shape[1:], int)
    for t, cell in enumerate(cells[1:], 1):
        if propagate_nans:
            wins = beats(cell, best) | ((cell != cell) & (best == best))
        else:
            wins = beats(cell, best) | ((best != best) & (cell == cell))
        best, winner = np.where(wins, cell, best), np.where(wins, t, winner)
    slopes = np.equal.outer(range(len(cells)), winner).astype(float)
    if not propagate_nans:
        slopes[:, ~beats(best.astype(float), -np.inf if beats is np.greater else np.inf)] = np.nan
    return best, winner, slopes


def _mean(cells, divisor):
    return cells.astype(float).sum(0) / divisor, None, np.full(cells.shape, 1 / divisor)


def _norm(cells, divisor, p):
    cells = cells.astype(float)
    largest, _, slopes = _maximum(abs(cells), divisor)
    norm = largest
    if p != math.inf:
        unit = np.where(np.isfinite(largest) & (largest > 0), largest, 1)
        norm = unit * ((abs(cells) / unit) ** p).sum(0) ** (1 / p)
        slopes = np.where(cells == 0, 0, (abs(cells) / norm) ** (p - 1))
    return norm, None, np.where(np.isfinite(largest), slopes * np.sign(cells), np.nan)


def _pool(x, data_format, draws, reduce):
    """A NaN slope means that the cell's gradient is unspecified."""
    sizes, lengths = _sizes(x, data_format), [len(axis) for axis in draws[0]]
    rows = _rows(x, data_format)
    shape = (rows.shape[0], math.prod(lengths), rows.shape[2])
    values, indices, links = None, np.zeros(shape, "int32"), []
    for number, axes in enumerate(draws):
        samples = slice(None) if len(draws) == 1 else slice(number, number + 1)
        for w, box in enumerate(itertools.product(*axes)):
            cells = [0]
            for n, window in zip(sizes, box):
                cells = [outer * n + cell for outer in cells for cell in window.cells]
            with np.errstate(all="ignore"):
                value, winner, slopes = reduce(
                    rows[samples, cells].transpose(1, 0, 2), math.prod(b.divisor for b in box)
                )
            values = np.zeros(shape, value.dtype) if values is None else values
            values[samples, w] = value
            if winner is not None:
                indices[samples, w] = np.array(cells)[winner]
            links.append((samples, w, cells, slopes.transpose(1, 0, 2)))

    def gradient(dy):
        dy = _rows(dy.astype(float), data_format)
        dx, unspecified = np.zeros(rows.shape), np.zeros(rows.shape, bool)
        for samples, w, cells, slopes in links:
            with np.errstate(all="ignore"):
                dx[samples, cells] += np.where(slopes == 0, 0, slopes * dy[samples, w, None])
            unspecified[samples, cells] |= np.isnan(slopes)
        return _unrows(_masked(dx, unspecified), sizes, data_format)

    values, indices = (_unrows(a, lengths, data_format) for a in (values, indices))
    return Result(values, None if winner is None else indices, gradient)


def _masked(x, mask):
    return np.ma.array(x, mask=mask) if mask.any() else x


def max_pool(
    x,
    pool_size,
    strides=None,
    padding="valid",
    data_format="channels_last",
    *,
    propagate_nans=True,
    return_indices=False,
    beats=np.greater,
    **options,
):
    axes = regular_windows(_sizes(x, data_format), pool_size, strides, padding, **options)
    return _pool(x, data_format, [axes], lambda *window: _maximum(*window, propagate_nans, beats))


def min_pool(*args, **options):
    return max_pool(*args, **options, beats=np.less)


def average_pool(
    x,
    pool_size,
    strides=None,
    padding="valid",
    data_format="channels_last",
    *,
    divisor_override=None,
    **options,
):
    axes = regular_windows(_sizes(x, data_format), pool_size, strides, padding, **options)
    return _pool(x, data_format, [axes], lambda cells, own: _mean(cells, divisor_override or own))


def mode_pool(x, pool_size, strides=None, padding="valid", data_format="channels_last", **options):
    def mode(cells, divisor):
        found = np.zeros(cells.shape[1:], cells.dtype)
        for at in np.ndindex(found.shape):
            found[at] = min(statistics.multimode(cells[:, *at].tolist()))
        return found, None, np.zeros(cells.shape)

    axes = regular_windows(_sizes(x, data_format), pool_size, strides, padding, **options)
    return _pool(x, data_format, [axes], mode)


def lp_pool(
    x, pool_size, strides=None, padding="valid", data_format="channels_last", *, p=2, **options
):
    axes = regular_windows(_sizes(x, data_format), pool_size, strides, padding, **options)
    return _pool(x, data_format, [axes], lambda *window: _norm(*window, p))


def fractional_max_pool(
    x,
    pooling_ratio=None,
    *,
    data_format="channels_last",
    return_indices=False,
    propagate_nans=True,
    **options,
):
    draws = _fractional_windows(_sizes(x, data_format), len(x), pooling_ratio, **options)
    return _pool(x, data_format, draws, lambda *window: _maximum(*window, propagate_nans))


def fractional_average_pool(x, pooling_ratio=None, *, data_format="channels_last", **options):
    draws = _fractional_windows(_sizes(x, data_format), len(x), pooling_ratio, **options)
    return _pool(x, data_format, draws, _mean)


def adaptive_max_pool(
    x, output_size, data_format="channels_last", *, return_indices=False, propagate_nans=True
):
    axes = _adaptive_windows(_sizes(x, data_format), output_size)
    return _pool(x, data_format, [axes], lambda *window: _maximum(*window, propagate_nans))


def adaptive_average_pool(x, output_size, data_format="channels_last"):
    return _pool(x, data_format, [_adaptive_windows(_sizes(x, data_format), output_size)], _mean)


def _across_channels(pool, x, pool_size, strides, data_format):
    """The channels are a 1-D signal, and the cells are its channels."""

    def signals(array):
        return _rows(array, data_format).transpose(0, 2, 1)

    def restored(array):
        return _unrows(array.transpose(0, 2, 1), _sizes(x, data_format), data_format)

    result = pool(signals(x), pool_size, strides)
    return Result(restored(result.values), None, lambda dy: restored(result.gradient(signals(dy))))


def channel_max_pool(x, pool_size, strides=None, data_format="channels_last"):
    return _across_channels(max_pool, x, pool_size, strides, data_format)


def channel_average_pool(x, pool_size, strides=None, data_format="channels_last"):
    return _across_channels(average_pool, x, pool_size, strides, data_format)


def _blur_terms(n, k, s, pad_mode):
    """For each output of an axis, its cells and their weights."""
    margin = (s + k - 2) // 2
    if pad_mode == "replicate":
        cells = [0] * margin + [*range(n)] + [n - 1] * max(margin, k - n - margin)
    elif margin >= n or n + 2 * margin < k:
        raise ValueError("Too few cells to reflect, or no output.")
    else:
        cells = [*range(margin, 0, -1), *range(n), *range(n - 2, n - 2 - margin, -1)]
    return [
        [(cells[start + t], math.comb(k - 1, t) / 2 ** (k - 1)) for t in range(k)]
        for start in range(0, len(cells) - k + 1, s)
    ]


def blur_pool(x, pool_size=3, strides=2, data_format="channels_last", pad_mode="reflect"):
    sizes, first = _sizes(x, data_format), 1 if data_format == "channels_last" else 2
    rules = (_each(value, len(sizes)) for value in (pool_size, strides or pool_size))
    axes = [_blur_terms(*axis, pad_mode) for axis in zip(sizes, *rules)]

    def mapped(x, backward):
        for dim, (n, windows) in enumerate(zip(sizes, axes), first):
            x = np.moveaxis(x.astype(float), dim, 0)
            y = np.zeros((n if backward else len(windows), *x.shape[1:]))
            for i, terms in enumerate(windows):
                for cell, weight in terms:
                    with np.errstate(all="ignore"):
                        y[cell if backward else i] += weight * x[i if backward else cell]
            x = np.moveaxis(y, 0, dim)
        return x

    return Result(mapped(x, False), None, lambda dy: mapped(dy, True))


def global_pool(x, reduce, mask=None, data_format="channels_last"):
    """`reduce` takes one sample's kept cells as (cells, channels)."""
    rows = _rows(x, data_format).astype(float)
    kept = np.ones(rows.shape[:2], bool) if mask is None else mask.reshape(rows.shape[:2])
    return np.array([reduce(r[k]) if k.any() else np.zeros(r.shape[1]) for r, k in zip(rows, kept)])


def generalized_mean(cells, p=3.0, epsilon=1e-6):
    return np.mean(np.maximum(cells, epsilon) ** p, 0) ** (1 / p)


SEQUENCE_MODES = {
    "mean": lambda steps: steps.mean(0),
    "sum": lambda steps: steps.sum(0),
    "max": lambda steps: steps.max(0),
    "min": lambda steps: steps.min(0),
    "std": lambda steps: steps.std(0),
    "first": lambda steps: steps[0],
    "last": lambda steps: steps[-1],
    "sum_over_sqrt_length": lambda steps: steps.sum(0) / math.sqrt(len(steps)),
    "position_weighted_mean": lambda steps: np.average(steps, 0, np.arange(len(steps)) + 1),
}


def sequence_pool(x, mode="mean", data_format="channels_last", mask=None):
    modes = [mode] if isinstance(mode, str) else mode
    return np.concatenate([global_pool(x, SEQUENCE_MODES[m], mask, data_format) for m in modes], 1)


def weighted_statistics(steps, weights, mode):
    """Of one sample's kept steps, as (steps, channels)."""
    if not weights.sum():
        return np.zeros(steps.shape[1])
    mean = np.average(steps, 0, weights)
    std = np.sqrt(np.average((steps - mean) ** 2, 0, weights))
    return {"sum": weights @ steps, "mean": mean, "std": std}[mode]


def attention_pool(x, kernel, bias, query, modes, mask=None):
    """The pooled steps and their scores, for channels last."""
    x, scores, pooled = x.astype(float), np.zeros(x.shape[:2]), []
    for number, kept in enumerate(np.ones(x.shape[:2], bool) if mask is None else mask):
        powers = np.exp(np.tanh(x[number, kept] @ kernel + bias) @ query[:, 0])
        scores[number, kept] = weights = powers / (powers.sum() or 1)
        pooled.append([weighted_statistics(x[number, kept], weights, mode) for mode in modes])
    return np.reshape(pooled, (len(x), -1)), scores


def max_unpool(x, indices, output_size, data_format="channels_last"):
    sizes = _each(output_size, x.ndim - 2)
    rows, targets = _rows(x, data_format), _rows(indices, data_format)
    moves = [
        ((b, i, c), (b, int(targets[b, i, c]), c))
        for b, i, c in np.ndindex(rows.shape)
        if 0 <= targets[b, i, c] < math.prod(sizes)
    ]
    exact = x.dtype if x.dtype.kind in "iub" else float
    y = np.zeros((rows.shape[0], math.prod(sizes), rows.shape[2]), exact)
    with np.errstate(all="ignore"):
        for source, target in moves:
            y[target] += rows[source].astype(exact)
        y = y.astype(x.dtype)

    def gradient(dy):
        dy, dx = _rows(dy, data_format), np.zeros(rows.shape)
        for source, target in moves:
            dx[source] = dy[target]
        return _unrows(dx, _sizes(x, data_format), data_format)

    return Result(_unrows(y, sizes, data_format), None, gradient)
