"""The ops without windows, on millions of cells and on numbers far from 1."""

import numpy as np
import pytest
import tensorflow as tf
import torch

from keras_pooling import ops
from tests.conformance import agree, signal
from tests.frameworks import GRAPH, JIT, NUMPY, TENSORFLOW, TORCH, XLA

PHOTOGRAPH, SIGNAL = (1, 3000, 4000, 3), (1, 12_000_000, 2)
LEVEL = 200.1


def kept(x):
    return x[..., 0] > 0


MEANS = {
    "average": (ops.global_average_pool, (PHOTOGRAPH, SIGNAL)),
    "masked average": (lambda x: ops.global_average_pool(x, mask=kept(x)), (SIGNAL,)),
    "generalised": (ops.generalized_mean_pool, (PHOTOGRAPH,)),
    "sequence": (ops.sequence_pool, (SIGNAL,)),
    "weighted": (lambda x: ops.sequence_pool(x, weights=x[..., 0]), (SIGNAL,)),
    "by position": (lambda x: ops.sequence_pool(x, "position_weighted_mean"), (SIGNAL,)),
}


@pytest.mark.parametrize("name", MEANS)
@pytest.mark.parametrize("adapter", [NUMPY, TORCH, JIT, GRAPH, XLA, "unknown sizes"], ids=str)
def test_the_mean_of_millions_of_cells_does_not_drift(name, adapter):
    pool, shapes = MEANS[name]
    for shape in shapes:
        x, wanted = np.full(shape, LEVEL, "float32"), LEVEL
        if name == "generalised":  # its powers of equal cells would all be 1
            x[0, 0, 0] = 2 * LEVEL
            wanted = LEVEL * (1 + 7 / (3000 * 4000)) ** (1 / 3)
        if adapter == "unknown sizes":
            spec = tf.TensorSpec((*[None] * (x.ndim - 1), shape[-1]))
            y = tf.function(pool, [spec], autograph=False)(x).numpy()
        else:
            (y,) = adapter.call(pool, x)
        agree(name, y, np.full(y.shape, wanted), 2e-5 * LEVEL)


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


@pytest.mark.parametrize("sampling_ratio", [2, None])
def test_roi_align_keeps_its_precision_under_autocast(sampling_ratio):
    x, boxes = torch.full((1, 12, 12, 2), 257.0), torch.tensor([[[1.0, 2, 9, 10]]])
    with torch.autocast("cpu"):
        y = ops.roi_align(x, boxes, 3, sampling_ratio=sampling_ratio)
    agree("bins", y.numpy(), np.full(y.shape, 257.0), 1e-3)
