"""The table of ops that `tests/ops/test_checklist.py` goes through. Every public op needs a row."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from keras_pooling import ops
from tests import reference, roi_reference

RNG = np.random.default_rng(0)
X = RNG.permutation(100).reshape(1, 10, 5, 2) / 8 - 3.3
"""No two cells are near each other in value or in magnitude, and none is near 0."""
KEPT = RNG.random(X.shape[:-1]) < 0.7
INDICES = RNG.integers(0, 36, X.shape).astype("int32")
WEIGHTS = RNG.random((1, 10))
BOXES = np.float32([[[0, 1, 4, 5], [-3, 2, 7, 9]]])


class Row(NamedTuple):
    op: str
    call: Callable
    """The op on a tensor that is shaped as `X`."""
    expected: Callable
    """The same in float64, from the reference."""
    wide: Callable | None = None
    """Takes a long 1-D or 2-D input and its sizes, and sums much of it. A constant is kept."""
    selects: bool = False
    variant: str = ""

    def __str__(self):
        return f"{self.op} {self.variant}".strip()


def windowed(op, options, wide, variant="", others=()):
    """`wide(sizes)` gives the options for a long input."""
    pool, plain = getattr(ops, op), getattr(reference, op)
    return Row(
        op,
        lambda x: pool(x, *others, **options),
        lambda x: plain(x, *others, **options).values,
        wide and (lambda x, sizes: pool(x, **wide(sizes))),
        "max" in op.split("_")[:-1] or "min" in op,
        variant,
    )


def whole(op, reduce, mask=None, **options):
    pool = getattr(ops, op)

    def wide(x, sizes):
        return pool(x, mask=None if mask is None else x[..., 0] > 0, **options)

    return Row(
        op,
        lambda x: pool(x, mask=mask, **options),
        lambda x: reference.global_pool(x, reduce, mask),
        wide,
        "_m" in op[:8],
        "" if mask is None else "masked",
    )


def sequence(variant, expected, wide, **options):
    return Row(
        "sequence_pool",
        lambda x: ops.sequence_pool(x[:, :, 0], **options),
        lambda x: expected(x[:, :, 0]),
        lambda x, sizes: wide(x if len(sizes) == 1 else x[:, 0]),
        variant=variant,
    )


def covering(sizes):
    return np.float32([[[0] * len(sizes) + [*sizes]]])


def roi(variant, ratio, rows=10):
    """With many `rows`, the input is first stretched until it is read in tiles."""
    options = {
        "boxes": BOXES * np.float32([rows // 10, 1] * 2),
        "output_size": (2, 1),
        "sampling_ratio": ratio,
    }

    def call(x):
        return ops.roi_align(
            x if rows == 10 else ops.adaptive_average_pool(x, (rows, 5)), **options
        )

    def wide(x, sizes):
        return ops.roi_align(x, covering(sizes), 1, sampling_ratio=ratio)

    return Row(
        "roi_align",
        call,
        lambda x: roi_reference.roi_align(x.repeat(rows // 10, 1), **options).values,
        wide if rows == 10 else None,
        variant=variant,
    )


def masked_windows(x, reduce):
    """Of 2x1 windows."""
    pairs = np.ma.array(x, mask=~np.broadcast_to(KEPT[..., None], x.shape)).reshape(1, 5, 2, 5, 2)
    return reduce(pairs, 2).filled(0)


def halves(sizes):
    return {"pool_size": [n // 2 for n in sizes]}


def three(sizes):
    return {"output_size": 3}


def drawn(sizes):
    return {"output_size": 3, "seed": 0}


def widest_norm(x, sizes):
    return ops.lp_pool(x, sizes, p=3) / math.prod(sizes) ** (1 / 3)


SAME = {"pool_size": 3, "strides": 2, "padding": "same"}
FRACTIONAL = {"pooling_ratio": 1.5, "overlapping": True, "seed": 1}
ONE_WIDTH = {"pooling_ratio": 2.4, "pool_size": (2, 3), "seed": 1}
MODES = tuple(reference.SEQUENCE_MODES)
PYRAMID = {"strides": (1, 2), "canonical_size": 5, "canonical_stride": 2}
ROWS = [
    windowed("max_pool", SAME, halves),
    windowed("min_pool", SAME, halves),
    windowed("average_pool", SAME, halves),
    Row(
        "max_pool",
        lambda x: ops.max_pool(x, (2, 1), mask=KEPT),
        lambda x: masked_windows(x, np.ma.max),
        lambda x, sizes: ops.max_pool(x, 4, mask=x > 0),
        True,
        "masked",
    ),
    Row(
        "average_pool",
        lambda x: ops.average_pool(x, (2, 1), mask=KEPT, propagate_nans=False),
        lambda x: masked_windows(x, np.ma.mean),
        lambda x, sizes: ops.average_pool(x, **halves(sizes), propagate_nans=False),
        variant="skipping",
    ),
    windowed("fractional_max_pool", {**FRACTIONAL, "per_sample": True}, drawn),
    windowed("fractional_average_pool", FRACTIONAL, drawn),
    windowed("fractional_max_pool", {**ONE_WIDTH, "per_sample": True}, None, "of one width"),
    windowed("fractional_average_pool", {**ONE_WIDTH, "training": False}, None, "of one width"),
    windowed("adaptive_max_pool", {"output_size": 3}, three),
    windowed("adaptive_average_pool", {"output_size": 3}, three),
    windowed("channel_max_pool", {"pool_size": 2}, lambda sizes: {"pool_size": 2}),
    windowed("channel_average_pool", {"pool_size": 2}, lambda sizes: {"pool_size": 2}),
    windowed("blur_pool", {}, lambda sizes: {}),
    windowed("lp_pool", SAME, None)._replace(wide=widest_norm),
    windowed("lp_pool", {**SAME, "pool_size": (9, 2), "strides": 1, "p": 3}, None, "wide"),
    windowed("max_unpool", {"output_size": 6}, None, others=(INDICES,))._replace(
        selects=False,
        wide=lambda x, sizes: ops.max_pool(
            ops.max_unpool(
                *ops.max_pool(x, 10, return_indices=True), [min(n, 2**24) for n in sizes]
            ),
            10,
        ),
    ),
    whole("global_max_pool", lambda cells: cells.max(0)),
    whole("global_min_pool", lambda cells: cells.min(0), KEPT),
    whole("global_average_pool", lambda cells: cells.mean(0)),
    whole("global_average_pool", lambda cells: cells.mean(0), KEPT),
    *(
        whole(
            "generalized_mean_pool",
            lambda cells: reference.generalized_mean(cells, 3, 0),
            mask,
            epsilon=1e-36,
        )
        for mask in (None, KEPT)
    ),
    Row(
        "spatial_pyramid_pool",
        lambda x: ops.spatial_pyramid_pool(x, (1, 2)),
        lambda x: np.hstack(
            [reference.adaptive_max_pool(x, n).values.reshape(1, -1) for n in (1, 2)]
        ),
        lambda x, sizes: ops.spatial_pyramid_pool(x, (1, 2), "average"),
        True,
    ),
    sequence(
        "masked",
        lambda x: reference.sequence_pool(x, MODES, mask=KEPT[:, :, 0]),
        lambda x: ops.sequence_pool(x, ("mean", "position_weighted_mean", "last")),
        mode=MODES,
        mask=KEPT[:, :, 0],
    ),
    sequence(
        "weighted",
        lambda x: np.hstack(
            [reference.weighted_statistics(x[0], WEIGHTS[0], m) for m in ("mean", "std")]
        )[None],
        lambda x: ops.sequence_pool(x, weights=x[..., 0]),
        mode=("mean", "std"),
        weights=WEIGHTS,
    ),
    roi("", 2),
    roi("adaptive", None),
    roi("by tiles", None, rows=60),
    Row(
        "multiscale_roi_align",
        lambda x: ops.multiscale_roi_align([x, x[:, ::2, ::2]], BOXES, 2, **PYRAMID),
        lambda x: (
            roi_reference.multiscale_roi_align([x, x[:, ::2, ::2]], BOXES, 2, **PYRAMID).values
        ),
        lambda x, sizes: ops.multiscale_roi_align(
            [x, x[:, ::2]], covering([n // 2 for n in sizes]), 1, **PYRAMID
        ),
    ),
]
TAKES_NO_FLOATS = {"fractional_boundaries", "mode_pool"}
"""`test_sampler.py` and `test_even_regions.py` check the first, and `test_modes.py` the second."""
