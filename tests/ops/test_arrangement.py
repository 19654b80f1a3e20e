"""The `axes` keyword."""

import itertools
import tracemalloc

import numpy as np
import pytest

from keras_pooling import ops
from tests.conformance import data
from tests.frameworks import ADAPTERS, NUMPY

X = data(np.random.default_rng(0), (4, 5, 3, 6, 4), "float32")
CALLS = {
    "max_pool": {"pool_size": 2, "padding": "same", "return_indices": True},
    "min_pool": {"pool_size": 3, "strides": 1},
    "average_pool": {"pool_size": 2, "ceil_mode": True},
    "lp_pool": {"pool_size": 2, "p": 3},
    "blur_pool": {},
    "adaptive_max_pool": {"output_size": 2, "return_indices": True},
    "adaptive_average_pool": {"output_size": 4},
    "fractional_max_pool": {"pooling_ratio": 1.4, "seed": 3, "return_indices": True},
    "fractional_average_pool": {"pooling_ratio": 1.3, "seed": 4},
}
EVERY_CHOICE = [axes for n in (1, 2, 3) for axes in itertools.combinations(range(5), n)]


def listed(results):
    return list(results) if isinstance(results, tuple) else [results]


def as_a_batch(name, x, axes):
    """Pools each slice of the other axes as a sample with one channel."""
    last = tuple(range(-len(axes), 0))
    x = np.moveaxis(x, axes, last)
    others, sizes = x.shape[: last[0]], x.shape[last[0] :]
    results = listed(getattr(ops, name)(x.reshape(-1, *sizes, 1), **CALLS[name]))
    return [np.moveaxis(y.reshape(*others, *y.shape[1:-1]), last, axes) for y in results]


@pytest.mark.parametrize("name", CALLS)
def test_any_axes_equal_the_batched_call(name):
    for axes in EVERY_CHOICE:
        found = listed(getattr(ops, name)(X, **CALLS[name], axes=axes))
        for y, wanted in zip(found, as_a_batch(name, X, axes), strict=True):
            np.testing.assert_allclose(y, wanted, 1e-6, 1e-6, err_msg=str(axes), strict=True)


@pytest.mark.parametrize("adapter", [a for a in ADAPTERS if a is not NUMPY], ids=repr)
def test_frameworks_pool_and_unpool_axes_that_lie_apart(adapter):
    def pool(x):
        return ops.max_pool(x, 2, padding="same", return_indices=True, axes=(0, -2))

    y, indices = as_a_batch("max_pool", X, (0, 3))
    found, dx = adapter.vjp(pool, y, X)
    np.testing.assert_equal(found, [y, indices])
    (placed,) = adapter.call(lambda *a: ops.max_unpool(*a, (4, 6), axes=(0, 3)), y, indices)
    np.testing.assert_array_equal(placed, dx)
    assert ((placed == X) | (placed == 0)).all() and placed.sum() == y.sum()


@pytest.mark.parametrize("dtype", ["uint8", "float32"])
def test_scipy_and_scikit_image_agree(dtype):
    from scipy import ndimage
    from skimage.measure import block_reduce

    photo = data(np.random.default_rng(0), (18, 21, 3), dtype)
    for pool, filtered, reduce in (
        (ops.min_pool, ndimage.minimum_filter, np.min),
        (ops.max_pool, ndimage.maximum_filter, np.max),
    ):
        wanted = filtered(photo, (5, 3, 1), mode="nearest")
        np.testing.assert_array_equal(
            pool(photo, (5, 3), 1, "same", axes=(0, 1)), wanted, strict=True
        )
        wanted = block_reduce(photo, 3, reduce)
        np.testing.assert_array_equal(pool(photo, 3, axes=(0, 1, 2)), wanted, strict=True)
    wanted = block_reduce(photo, (2, 3, 1), np.mean)
    np.testing.assert_allclose(ops.average_pool(photo, (2, 3), axes=(0, 1)), wanted, 1e-6, 1e-6)


@pytest.mark.parametrize("axes", [0, (0, 1), (1, 2), (2, 3), -1])
def test_adjacent_axes_are_not_copied(axes):
    x = np.zeros((32, 32, 32, 32), "float32")
    ops.max_pool(x, 16, axes=axes)
    tracemalloc.start()
    ops.max_pool(x, 16, axes=axes)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes / 4


def test_per_sample_draws_for_each_entry_of_axis_0():
    options = {"pooling_ratio": 1.5, "seed": 1, "per_sample": True}
    x = data(np.random.default_rng(0), (4, 3, 20, 2), "float32", "distinct")
    wanted = [ops.fractional_max_pool(x[:, i], **options) for i in range(3)]
    np.testing.assert_array_equal(
        ops.fractional_max_pool(x, **options, axes=2), np.stack(wanted, 1)
    )
    with pytest.raises(ValueError, match="per_sample"):
        ops.fractional_max_pool(x, **options, axes=(0, 2))


@pytest.mark.parametrize("axes", [(), (1, 1), (2, 1), (-1, 0), (0, 1, 2, 3), 5, -6, 1.5, "1", True])
def test_bad_axes_are_refused(axes):
    with pytest.raises(ValueError, match=r"`axes` .*Received: axes="):
        ops.max_pool(X, 2, axes=axes)


def test_a_layout_beside_axes_is_refused_and_none_is_ignored():
    with pytest.raises(ValueError, match="`data_format` has no meaning beside `axes`"):
        ops.max_pool(X, 2, data_format="channels_first", axes=1)
    assert ops.max_pool(X, 2, data_format=None, axes=np.array([0, 3])).shape == (2, 5, 3, 3, 4)
