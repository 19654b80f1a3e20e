"""Masks, NumPy's masked arrays and averages that skip NaN, against NumPy's own reductions."""

import warnings

import numpy as np
import pytest

from keras_pooling import ops
from tests import reference
from tests.conformance import agree, data, inf, nan, signal
from tests.frameworks import GRAPH, JIT, NUMPY, TENSORFLOW, TORCH

SIZES = {1: (11,), 2: (7, 6), 3: (4, 5, 3)}
REGULAR = {"pool_size": 3, "strides": 2, "padding": "same"}
WINDOWS = {
    "max_pool": REGULAR,
    "min_pool": {"pool_size": 2, "dilation_rate": 2, "padding": 1, "ceil_mode": True},
    "average_pool": REGULAR,
    "adaptive_max_pool": {"output_size": 3},
    "adaptive_average_pool": {"output_size": 3},
    "fractional_max_pool": {"pooling_ratio": 1.4, "seed": 1, "overlapping": True},
    "fractional_average_pool": {"pooling_ratio": 1.4, "seed": 1},
}
MEANS = [op for op in WINDOWS if "average" in op]


def members(op, sizes):
    """Which cells each window holds, as (windows, cells), and the result's spatial sizes."""
    units = np.eye(np.prod(sizes)).reshape(1, *sizes, -1)
    average = getattr(reference, op.replace("max", "average").replace("min", "average"))
    shares = average(units, **WINDOWS[op]).values
    return shares.reshape(-1, units.shape[-1]) > 0, shares.shape[1:-1]


def expected(op, x, kept, dy=None, skips=False):
    """The values, winners and gradient, for channels last, and which windows have no kept cell."""
    held, sizes = members(op, x.shape[1:-1])
    rows, kept = (np.broadcast_to(a, x.shape).reshape(len(x), -1, x.shape[-1]) for a in (x, kept))
    y, dx = np.zeros((len(x), len(held), x.shape[-1])), np.zeros(rows.shape)
    winners, empty = np.ma.masked_all(y.shape, int), np.ones(y.shape, bool)
    dy = np.ones(y.shape) if dy is None else dy.reshape(y.shape)
    for b, w, c in np.ndindex(y.shape):
        cells = np.flatnonzero(held[w] & kept[b, :, c])
        if not len(cells):
            continue
        values, empty[b, w, c] = rows[b, cells, c].astype(float), False
        with warnings.catch_warnings(action="ignore"):
            if op in MEANS:
                y[b, w, c] = (np.nanmean if skips else np.mean)(values)
                cells = cells[~np.isnan(values)] if skips else cells
            else:
                cells = cells[[(np.argmin if "min" in op else np.argmax)(values)]]
                y[b, w, c], winners[b, w, c] = rows[b, cells[0], c], cells[0]
            dx[b, cells, c] += dy[b, w, c] / len(cells)
    shape = len(x), *sizes, x.shape[-1]
    return y.reshape(shape), winners.reshape(shape), dx.reshape(x.shape), empty.reshape(shape)


def example(rank, form, dtype="float32"):
    """An input, a mask as it is passed, and that mask with every axis."""
    rng = np.random.default_rng(rank)
    x = data(rng, (2, *SIZES[rank], 3), dtype)
    shape = {
        "cells": x.shape[:-1],
        "frames": x.shape[:2],
        "elements": x.shape,
        "broadcast": (1, *SIZES[rank][:-1], 1, 3),
    }[form]
    mask = rng.random(shape) < 0.5
    return x, mask, mask.reshape(*shape, *[1] * (x.ndim - len(shape)))


@pytest.mark.parametrize("op", WINDOWS)
@pytest.mark.parametrize(
    ("adapter", "rank", "form"),
    [
        (TORCH, 3, "cells"),
        (TORCH, 1, "elements"),
        (TENSORFLOW, 2, "frames"),
        (GRAPH, 2, "elements"),
        (JIT, 2, "broadcast"),
    ],
    ids=str,
)
def test_a_masked_cell_counts_for_nothing_even_if_it_holds_nan(op, adapter, rank, form):
    x, mask, kept = example(rank, form)
    x = np.where(kept, x, np.float32(nan))
    dy = data(np.random.default_rng(0), expected(op, x, kept)[0].shape, "float32")
    y, _, dx, _ = expected(op, x, kept, dy)
    (found,), slope = adapter.vjp(
        lambda x, mask: getattr(ops, op)(x, mask=mask, **WINDOWS[op]), dy, x, mask
    )
    agree("values", found, y, 1e-5)
    agree("gradient", slope, dx, 1e-5)


@pytest.mark.parametrize("op", [op for op in WINDOWS if op not in MEANS])
@pytest.mark.parametrize("adapter", [NUMPY, GRAPH], ids=str)
@pytest.mark.parametrize(("dtype", "form"), [("float32", "elements"), ("int8", "cells")])
def test_a_kept_cell_wins_even_with_the_value_that_always_loses(op, adapter, dtype, form):
    x, mask, kept = example(2, form, dtype)
    losers = {"float32": (-inf, inf), "int8": (-128, 127)}[dtype]
    x[0] = losers["min" in op]
    y, winners, *_ = expected(op, x, kept)
    options = {**WINDOWS[op], "data_format": "channels_first", "return_indices": True}
    mask = np.moveaxis(mask, -1, 1) if form == "elements" else mask
    found = adapter.call(lambda x: getattr(ops, op)(x, mask=mask, **options), np.moveaxis(x, -1, 1))
    for got, wanted in zip(found, (y, winners)):
        agree(op, np.moveaxis(got, 1, -1), wanted)


@pytest.mark.parametrize("op", MEANS)
@pytest.mark.parametrize(
    ("adapter", "rank", "masked"),
    [(TORCH, 3, False), (TENSORFLOW, 1, True), (JIT, 2, True), (GRAPH, 2, False)],
    ids=str,
)
def test_an_average_skips_nan_as_nanmean_does(op, adapter, rank, masked):
    x, mask, kept = example(rank, "cells")
    x[np.random.default_rng(5).random(x.shape) < 0.4], x[1, :3] = nan, nan
    y, _, dx, _ = expected(op, x, kept if masked else True, skips=True)
    options = {**WINDOWS[op], "propagate_nans": False, "mask": mask if masked else None}
    (found,), slope = adapter.vjp(
        lambda x: getattr(ops, op)(x, **options), np.ones(y.shape, "float32"), x
    )
    assert np.isnan(y).any() and not np.isnan(y).all()
    agree("values", found, y, 1e-5)
    agree("gradient", slope, dx, 1e-5)


@pytest.mark.parametrize("dtype", ["float16", "float64"])
def test_the_global_average_skips_nan(dtype):
    x = example(2, "cells", dtype)[0] + np.array(0.1, dtype)
    x[0, :5], x[1, ..., 0] = nan, nan
    with warnings.catch_warnings(action="ignore"):
        wanted = np.nanmean(x.astype(float), (1, 2))
    y = ops.global_average_pool(x, propagate_nans=False)
    assert y.dtype == dtype
    agree("means", y, wanted, 1e-14 if dtype == "float64" else 1e-3)


@pytest.mark.parametrize(
    ("options", "wanted"),
    [
        ({}, [2, 0, nan, 6]),
        ({"divisor_override": 4}, [0.5, 0, nan, 1.5]),
        ({"count_include_pad": True}, [1, 0, nan, 6]),
    ],
)
def test_the_divisors_beside_missing_cells(options, wanted):
    x, mask = signal([2, 3, 4, nan, 5, nan, 6]), [[1, 0, 0, 1, 0, 1, 1]]
    y = ops.average_pool(x, 2, padding=(1, 0), mask=mask, propagate_nans=False, **options)
    agree("means", y, signal(wanted))


@pytest.mark.parametrize("op", WINDOWS)
def test_a_masked_array_gives_one_back(op):
    x, dropped, _ = example(2, "elements")
    _, mask, kept = example(2, "cells")
    y, *_, empty = expected(op, x, kept & ~dropped)
    found = getattr(ops, op)(np.ma.array(x, mask=dropped), mask=mask, **WINDOWS[op])
    assert empty.any() and np.array_equal(found.mask, empty)
    agree("values", found.data, y, 1e-5)
    assert not getattr(ops, op)(np.ma.array(x), **WINDOWS[op]).mask.any()


@pytest.mark.parametrize("name", ["max", "min", "average", "generalized"])
def test_the_global_ops_take_a_masked_array(name):
    x, dropped, _ = example(2, "elements")
    dropped[0, ..., 1], x = True, abs(x) + 1
    x = np.ma.array(x, mask=dropped)
    if name == "generalized":
        y, wanted = ops.generalized_mean_pool(x), (x**3).mean((1, 2)) ** (1 / 3)
    else:
        y = getattr(ops, f"global_{name}_pool")(x)
        wanted = getattr(x, name.replace("average", "mean"))((1, 2))
    assert np.array_equal(y.mask, wanted.mask)
    agree("values", y.data, wanted.filled(0), 1e-5)


@pytest.mark.parametrize("axes", [(0,), (0, 2), (1, 2)])
def test_masks_with_any_axes(axes):
    rng = np.random.default_rng(0)
    x, mask = np.ma.masked_less(data(rng, (4, 6, 2), "float32"), -1), rng.random((4, 1, 2)) < 0.7
    split = [part for a, n in enumerate(x.shape) for part in ((n // 2, 2) if a in axes else (n, 1))]
    blocks = np.ma.masked_where(~np.broadcast_to(mask, x.shape), x).reshape(split)
    for pool, wanted in (
        (ops.max_pool, blocks.max((1, 3, 5))),
        (ops.average_pool, blocks.mean((1, 3, 5))),
    ):
        y = pool(x, 2, axes=axes, mask=mask)
        assert np.array_equal(y.mask, wanted.mask)
        agree("values", y.data, wanted.filled(0), 1e-6)


@pytest.mark.parametrize(
    ("shape", "options"),
    [((2, 5, 4), {}), ((2, 4, 4, 2), {}), ((4,), {}), ((2, 4, 4), {"axes": (1, 2)})],
)
def test_a_mask_of_the_wrong_shape_is_refused(shape, options):
    with pytest.raises(ValueError, match=r"`mask` must .*Received: mask.shape="):
        ops.max_pool(np.zeros((2, 4, 4, 3)), 2, mask=np.ones(shape, bool), **options)


def test_other_ops_refuse_a_masked_array():
    with pytest.raises(TypeError, match="masked cells"):
        ops.lp_pool(np.ma.masked_equal(signal([1, 2]), 1), 2)
