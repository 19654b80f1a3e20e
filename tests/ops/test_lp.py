"""Lp pooling of windows that are taken an axis at a time."""

import numpy as np
import pytest
import torch

from keras_pooling import ops


@pytest.mark.parametrize("scale", [1e-30, 1, 1e30])
def test_the_gradient_of_norms_that_overlap_much_is_that_of_float64(scale):
    x = np.random.default_rng(0).standard_normal((2, 20, 23, 3)) * scale
    x[0, :12, :12] = 0
    found = []
    for dtype in (torch.float32, torch.float64):
        cells = torch.tensor(x, dtype=dtype, requires_grad=True)
        y = ops.lp_pool(cells, (7, 9), 1, "same")
        found.append((y.detach() / scale, *torch.autograd.grad(y.sum(), cells)))
    for narrow, wide in zip(*found):
        np.testing.assert_allclose(narrow, wide, 1e-5, 1e-6)
