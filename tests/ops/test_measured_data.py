"""Arrays as the libraries for measured data hand them over, and the processes that pool them."""

import numpy as np
import pytest

from keras_pooling import ops
from keras_pooling.ops.engines import threads
from tests.conformance import inf, nan, signal

HIDDEN = np.ma.masked_equal([[1.0, -9999.0, 3.0, 5.0]], -9999)


class Variable:
    """As netCDF's variables are."""

    def __array__(self, dtype=None, copy=None):
        return HIDDEN


class Masked(np.ndarray):
    """As astropy's arrays are: no `MaskedArray`, but with a `mask`."""

    mask = HIDDEN.mask


@pytest.mark.parametrize(
    "x",
    [Variable(), HIDDEN.data.view(Masked), [HIDDEN[0]], [[1.0, np.ma.masked, 3.0, 5.0]]],
    ids=["netCDF", "astropy", "a list of masked arrays", "a list with the masked constant"],
)
def test_a_mask_counts_or_is_refused(x):
    assert ops.average_pool(x, 2, axes=1).tolist() == [[1, 4]]
    with pytest.raises(TypeError, match="no masked cells"):
        ops.lp_pool(x, 2, axes=1)


@pytest.mark.parametrize("op", [ops.max_pool, ops.min_pool])
def test_a_masked_window_of_nan_gives_nan_at_its_first_kept_cell(route, op):
    worst = -inf if op is ops.max_pool else inf
    x = signal([9, nan, nan, 9, nan, worst, 9, 9, 9, nan, 2, 9])
    options = {"propagate_nans": False, "return_indices": True}
    y, indices = route.call(lambda x, kept: op(x, 3, mask=kept, **options), x, x != 9)
    np.testing.assert_array_equal(y.ravel(), [nan, worst, 0, 2])
    assert indices.ravel()[[0, 1, 3]].tolist() == [1, 5, 10]


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_a_masked_maximum_of_a_tiny_number(route, dtype):
    x = signal([-1e-6, 5], dtype)
    (y,) = route.call(lambda x, kept: ops.max_pool(x, 2, mask=kept), x, x < 0)
    assert y.item() == x.min()


@pytest.mark.parametrize(
    ("shared", "own", "wanted"),
    [("1", "", 1), (" 3,2", "", 3), ("64", "", 8), ("all", "", 8), ("0", "", 8), ("1", "4", 4)],
)
def test_a_worker_keeps_to_the_threads_that_it_was_given(shared, own, wanted, monkeypatch):
    monkeypatch.setattr(threads, "_cores", lambda process: 8)
    monkeypatch.setenv("OMP_NUM_THREADS", shared)
    monkeypatch.setenv("KERAS_POOLING_NUM_THREADS", own)
    assert threads.count() == wanted
