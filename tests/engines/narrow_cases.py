"""Cases for the CUDA kernels of narrow windows, whose loops depend on the shape of the input."""

import numpy as np

from keras_pooling.ops.engines.cuda.variants import HEIGHT, PLANES
from tests import conformance

FIRST = {"data_format": "channels_first"}
DISJOINT = {"pooling_ratio": 1.41, "seed": 1}
OVERLAPPING = {**DISJOINT, "overlapping": True}
STRIDE_1 = {"pool_size": 3, "strides": 1, "padding": "same"}
GAPS = {"pool_size": 2, "strides": 3}


def _case(op, shape, dtype="float32", **options):
    rng = np.random.default_rng(0)
    x, dy = conformance.data(rng, shape, dtype, "special"), rng.integers(-8, 9, 1009) / 4
    return conformance.Case(op, x, options, "narrow", dy=dy)


def cases():
    for shape, dtype, options in [
        ((1, 77, 7, 9), "float32", {**OVERLAPPING, **FIRST}),  # planes in a tile, and a short run
        ((3, 3, 41, 43), "float16", {**OVERLAPPING, **FIRST, "per_sample": True}),
        ((1, 27, 67, 3), "float32", {**OVERLAPPING, "return_indices": True}),  # rows in a tile
        ((1, 9, 171, 3), "float32", OVERLAPPING),  # three groups of windows for each thread
        ((1, 1, 5, 1301), "float32", {**OVERLAPPING, **FIRST}),  # a part of a row
        ((1, 2, 4, 45, 51), "bfloat16", {**OVERLAPPING, **FIRST}),
        ((1, 2, 19, 13, 15), "float64", {**DISJOINT, **FIRST}),
        ((5, 1501, 2), "float32", DISJOINT),
        ((3, 9, 7, 16), "float16", {**OVERLAPPING, "per_sample": True}),  # packs of channels
        ((5, 9, 7, 17), "float32", OVERLAPPING),
    ]:
        yield _case("fractional_max_pool", shape, dtype, **options)
    yield _case("fractional_average_pool", (1, 19, 11, 3), **OVERLAPPING)
    yield _case("fractional_average_pool", (3, 7, 5, 6, 6), "float16", **OVERLAPPING)
    # Windows that leave gaps, that share more than one cell, and that are the same cell.
    yield _case("max_pool", (2, 2, 71, 69), **GAPS, **FIRST)
    yield _case("max_pool", (1, 1, 4, 3001), **GAPS, **FIRST)
    yield _case("max_pool", (1, 2, 47, 45), **STRIDE_1, **FIRST)
    for width, ratio in (2, 1.41), (3, 1.41), (2, 2.7):
        options = {"pool_size": width, "pooling_ratio": ratio, "seed": 1, "per_sample": True}
        yield _case("fractional_max_pool", (2, 1, 9, 701), **options, **FIRST)
        yield _case("fractional_average_pool", (2, 9, 11, 4), **options, pseudo_random=True)
    yield _case("fractional_max_pool", (1, 7, 9, 2), output_size=(1, 4), pool_size=3, seed=2)
    yield _case("adaptive_max_pool", (1, 2, 37, 31), output_size=(70, 45), **FIRST)
    # Winner 255 is a cell like any other, and the cells after the window get nothing.
    rising = np.arange(17 * 17 * 4, dtype="float32").reshape(1, 17, 17, 4)
    yield conformance.Case("max_pool", rising, {"pool_size": 16})


def with_shared_winners():
    """Cells that win three windows or more, so that the order of their additions matters."""
    yield _case("fractional_max_pool", (1, 5, 23, 25), **OVERLAPPING, **FIRST)
    yield _case("max_pool", (1, 2, 47, 45), **STRIDE_1, **FIRST)


def check_that_every_loop_ran(variants):
    narrow = [v for v in variants if v.file == "narrow" and v.run > 1]
    assert {(v.along, v.overlaps) for v in narrow} >= {
        (along, overlaps) for along in (PLANES, HEIGHT) for overlaps in (False, True)
    }
    assert {v.lanes for v in narrow} >= {1, 2, 4, 8}
    tiled = [v for v in variants if v.file == "scatter"]
    assert {v.along for v in tiled} == {PLANES, 0, 1, 2}
    assert {v.groups for v in tiled} >= {1, 2, 3}
    assert {v.rank for v in tiled if v.run > 1} == {1, 2, 3}
    for flag in "overlaps", "winners_are_offsets", "per_sample":
        assert {getattr(v, flag) for v in tiled} == {False, True}
