"""The stock ops that a GPU gets, run on the CPU against the reference."""

import numpy as np
import pytest
import torch

from keras_pooling import ops
from tests import roi_reference
from tests.conformance import FLOATS, Case, agree, check, data, inf, nan, numpy_dtype, random_cases
from tests.devices import described_as
from tests.frameworks import GRAPH, JIT, TENSORFLOW, TORCH, XLA

MAXIMA = ["max_pool", "min_pool", "adaptive_max_pool", "fractional_max_pool"]


@pytest.fixture(params=[TORCH, TENSORFLOW, GRAPH, XLA, JIT], ids=str)
def gpu(request):
    with described_as(request.param, "cuda"):
        yield request.param


@pytest.mark.parametrize("half", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_random_cases(gpu, half):
    for case in random_cases(50, 12 if gpu.traced else 80, ops=[*MAXIMA, "average_pool"])[half::2]:
        check(case, gpu)


@pytest.mark.each_value(3)
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("op", "options"),
    [
        ("max_pool", {"pool_size": 2}),
        ("max_pool", {"pool_size": 3, "strides": 2, "padding": 1}),
        ("adaptive_max_pool", {"output_size": 1}),
        ("fractional_max_pool", {"pooling_ratio": 1.5, "seed": 0}),
    ],
    ids=["2", "padded", "global", "fractional"],
)
def test_the_extremes_of_each_type_stay_exact(op, options, dtype, gpu):
    largest = float(torch.finfo(getattr(torch, dtype)).max)
    levels = [-inf, -largest, -1, 0, largest, inf, nan]
    pairs = np.stack(np.meshgrid(levels, levels), -1).reshape(-1, 1, 2, 1)
    x = np.tile(pairs, (1, 4, 2, 1)).astype(numpy_dtype(dtype))
    check(Case(op, x, options), gpu)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("adapter", [TENSORFLOW, GRAPH], ids=str)
def test_tensorflow_sums_halves_in_float32_wherever_an_op_is_placed(adapter, dtype):
    x = np.full((2, 8, 8, 3), 60000, numpy_dtype(dtype))
    with described_as(adapter, "cuda"):
        check(Case("average_pool", x, {"pool_size": 4}), adapter)
        (y,), dx = adapter.vjp(ops.global_average_pool, x[:, 0, 0], x)
    agree("mean", y, x[:, 0, 0])
    agree("gradient", dx, x.astype(float) / 64)


@pytest.mark.parametrize("sampling_ratio", [2, None])
def test_roi_align_needs_no_branch_to_keep_nan_in_its_bins(sampling_ratio, gpu):
    x = data(np.random.default_rng(0), (1, 12, 12, 2), "float32")
    x[0, 0, 0] = nan
    boxes = np.float32([[[0, 0, 6, 6], [-9, -9, 11, 8], [nan, 0, 1, 1]]])
    (y,) = gpu.call(lambda x, b: ops.roi_align(x, b, 3, sampling_ratio=sampling_ratio), x, boxes)
    wanted = roi_reference.roi_align(x, boxes, 3, sampling_ratio=sampling_ratio)
    agree("bins", y, wanted.values, 1e-5)


def test_a_table_kept_from_inference_mode_serves_a_backward_pass():
    case = Case("fractional_max_pool", data(np.random.default_rng(0), (1, 37, 2), "float32"), {})
    case.options = {"pooling_ratio": 1.7, "seed": 11}
    with described_as(TORCH, "cuda"):
        with torch.inference_mode():
            case(torch.tensor(case.x))
        check(case, TORCH)
