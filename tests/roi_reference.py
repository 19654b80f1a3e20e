"""ROI align as slow, plain loops in exact arithmetic."""

import itertools
import math
from fractions import Fraction

import numpy as np

from tests.reference import Result, _each


def _roi_terms(start, end, n, m, spatial_scale=1, sampling_ratio=2, aligned=True):
    """For each bin of an axis, its cells and their weights, in exact arithmetic."""
    start, end = (Fraction(float(edge)) * Fraction(spatial_scale) for edge in (start, end))
    size = end - start if aligned else max(end - start, Fraction(1))
    start -= Fraction(aligned, 2)
    g = sampling_ratio if sampling_ratio not in (None, 0, -1) else math.ceil(size / m)
    bins = [{} for _ in range(m)]
    for i, j in itertools.product(range(m), range(g)):
        point = start + (i + Fraction(2 * j + 1, 2 * g)) * size / m
        if -1 <= point <= n:
            point = min(max(point, 0), n - 1)
            for cell in {math.floor(point), math.ceil(point)}:
                bins[i][cell] = bins[i].get(cell, 0) + float(1 - abs(point - cell)) / g
    return bins


def roi_align(x, boxes, output_size, data_format="channels_last", **options):
    first = data_format == "channels_first"
    x, rank = (np.moveaxis(x, 1, -1) if first else x).astype(float), x.ndim - 2
    bins, terms = _each(output_size, rank), []
    scales = _each(options.pop("spatial_scale", 1), rank)
    for b, k in np.ndindex(boxes.shape[:2]):
        if np.isfinite(boxes[b, k]).all():
            edges = zip(boxes[b, k, :rank], boxes[b, k, rank:], x.shape[1:], bins)
            axes = [_roi_terms(*axis, scale, **options) for axis, scale in zip(edges, scales)]
            for place in np.ndindex(*bins):
                for parts in itertools.product(*(a[i].items() for a, i in zip(axes, place))):
                    cell, weights = zip(*parts)
                    terms.append(((b, k, *place), (b, *cell), math.prod(weights)))
    y = np.zeros((*boxes.shape[:2], *bins, x.shape[-1]))
    with np.errstate(all="ignore"):
        for target, source, weight in terms:
            y[target] += weight * x[source]

    def gradient(dy):
        dy, dx = np.moveaxis(dy, 2, -1) if first else dy, np.zeros(x.shape)
        for target, source, weight in terms:
            dx[source] += weight * dy[target]
        return np.moveaxis(dx, -1, 1) if first else dx

    return Result(np.moveaxis(y, -1, 2) if first else y, None, gradient)


def level_of(box, strides, canonical_size=224, canonical_stride=16):
    extents = np.subtract(*np.split(box.astype(float), 2)[::-1])
    if not (np.isfinite(box).all() and (extents > 0).all()):
        return 0
    most = canonical_stride * np.prod(extents) ** (1 / len(extents)) / canonical_size * (1 + 1e-6)
    return max([level for level, stride in enumerate(strides) if stride <= most], default=0)


def multiscale_roi_align(levels, boxes, output_size, data_format="channels_last", **options):
    """Its gradient is a list, with an array for each level."""
    rule = {name: options.pop(name) for name in list(options) if name.startswith(("str", "canon"))}
    with np.errstate(invalid="ignore"):
        chosen = np.reshape(
            [level_of(box, **rule) for box in boxes.reshape(-1, boxes.shape[2])],
            (*boxes.shape[:2], 1),
        )
    results = [
        roi_align(
            x,
            np.where(chosen == level, boxes, np.nan),
            output_size,
            data_format,
            spatial_scale=1 / stride,
            **options,
        )
        for level, (x, stride) in enumerate(zip(levels, rule["strides"], strict=True))
    ]
    values = sum(result.values for result in results)
    return Result(values, None, lambda dy: [result.gradient(dy) for result in results])
