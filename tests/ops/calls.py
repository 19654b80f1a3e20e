"""One call of each windowed op, and its check. This imports no framework."""

import dataclasses

import numpy as np

from tests.conformance import Case, agree, data

OPTIONS = {
    "max_pool": {"pool_size": 3, "strides": 2, "padding": "same"},
    "average_pool": {"pool_size": 3, "strides": 2, "padding": "same"},
    "lp_pool": {"pool_size": 2},
    "blur_pool": {"pool_size": (3, 4)},
    "fractional_max_pool": {"pooling_ratio": 1.5, "overlapping": True, "seed": 1},
    "fractional_average_pool": {"output_size": 3, "per_sample": True, "seed": 1},
    "adaptive_max_pool": {"output_size": (3, None)},
    "adaptive_average_pool": {"output_size": 2},
    "channel_max_pool": {"pool_size": 2},
    "channel_average_pool": {"pool_size": 2},
}


def case_of(op, height=8, width=6, **options):
    x = data(np.random.default_rng(height), (2, height, width, 4), "float32")
    return Case(op, x, {**OPTIONS[op], **options})


def assert_right(case, y, dx=None):
    """`dx` is the gradient of half the sum of the squares."""
    if case.op == "adaptive_max_pool":
        case = dataclasses.replace(case, options={"output_size": (3, case.x.shape[2])})
    wanted = case.expected()
    agree(f"{case}: values", np.asarray(y), wanted.values, 1e-5)
    if dx is not None:
        agree(f"{case}: gradient", np.asarray(dx), wanted.gradient(wanted.values), 1e-4)
