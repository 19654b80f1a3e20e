"""Weights, coordinates and integers far from 1, beyond what `test_checklist.py` asks of all ops."""

import functools

import numpy as np
import pytest

from keras_pooling import ops
from tests import roi_reference
from tests.conformance import agree, signal
from tests.frameworks import GRAPH, JIT, NUMPY, TENSORFLOW, TORCH

DIFFERENTIABLE = pytest.mark.parametrize("adapter", [TENSORFLOW, JIT, TORCH], ids=str)


@DIFFERENTIABLE
@pytest.mark.parametrize("scale", [1e-25, 1, 1e25])
@pytest.mark.parametrize("weight", [None, 1e-30, 1e30])
def test_the_deviation_and_its_gradient_at_any_magnitude(adapter, scale, weight):
    x = signal([0, scale])
    weights = None if weight is None else np.full((1, 2), weight, "float32")
    (y,), dx = adapter.vjp(lambda x: ops.sequence_pool(x, "std", weights=weights), x[:, 0] + 1, x)
    agree("deviation", y, np.array([[scale / 2]]), 1e-6 * scale)
    agree("gradient", dx, signal([-0.5, 0.5]), 1e-5)


@DIFFERENTIABLE
@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_a_weighted_mean_and_its_weights_gradient_at_any_magnitude(adapter, scale):
    x, weights = signal([1e15, 5e15]), np.float32([[3, 1]]) * np.float32(scale)
    dy = np.full((1, 1), 1e-15, "float32")
    (y,), dw = adapter.vjp(lambda w, x: ops.sequence_pool(x, weights=w), dy, weights, x)
    agree("mean", y, np.array([[2e15]]), 1e10)
    agree("gradient", dw, np.array([[-0.25, 0.75]]) / scale, 1e-5 / scale)


@pytest.mark.parametrize("adapter", [NUMPY, TENSORFLOW, JIT, TORCH], ids=str)
@pytest.mark.parametrize(
    ("dtype", "values"),
    [
        ("int32", [1_700_000_000 + step for step in (0, 10, 20, 30)]),
        ("int32", [-(2**31), 2**31 - 1]),
        ("uint32", [2**32 - 1 - step for step in (0, 10, 20, 30)]),
        ("int64", [-(2**62) + step for step in (20, 0, 10, 30)]),
        ("uint64", [2**64 - 1 - step for step in (0, 10, 20, 30)]),
    ],
)
@pytest.mark.parametrize("weighted", [False, True])
def test_the_deviation_of_integers_that_float32_cannot_hold(adapter, dtype, values, weighted):
    x, wanted = np.array(values, dtype)[None, :, None], np.std([v - values[0] for v in values])
    weights = np.ones(x.shape[:2], "float32") if weighted else None
    (y,) = adapter.call(lambda x: ops.sequence_pool(x, "std", weights=weights), x)
    agree("deviation", y, np.array([[wanted]]), 1e-6 * wanted)


@pytest.mark.each_value(1)
@pytest.mark.parametrize("adapter", [NUMPY, GRAPH, JIT, TORCH], ids=str)
@pytest.mark.parametrize("ratio", [2, None])
@pytest.mark.parametrize("dtype", ["int32", "float64"])
def test_a_box_at_the_end_of_a_long_signal(adapter, ratio, dtype):
    """Past `2**24`, float32 holds neither its coordinates nor its cells' positions."""
    x, tail = np.zeros((1, 20_000_000, 1), "float32"), signal([3, -1, 4, 1, -5, 9, 2, -6])
    x[:, -8:], boxes = tail, np.array([[[1, 6], [3, 9]]], dtype)
    pool = functools.partial(ops.roi_align, output_size=2, sampling_ratio=ratio)
    (y,) = adapter.call(lambda x: pool(x, boxes + (x.shape[1] - 8)), x)
    agree("bins", y, roi_reference.roi_align(tail, boxes, 2, sampling_ratio=ratio).values, 1e-5)


def test_the_generalised_mean_of_a_photograph_with_one_bright_cell():
    x = np.full((1, 3000, 4000, 1), 200, "uint8")
    x[0, 0, 0] = 250
    wanted = 200 * (1 + (1.25**3 - 1) / x.size) ** (1 / 3)
    agree("mean", ops.generalized_mean_pool(x), np.array([[wanted]]), 1e-3)
