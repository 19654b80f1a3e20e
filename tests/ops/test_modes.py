"""`mode_pool` gives the commonest value of each window, on every kind of array."""

import random

import dask.array as da
import numpy as np
import pytest
import scipy.stats

from keras_pooling import ops
from tests import reference
from tests.conformance import INTEGERS, data
from tests.frameworks import ADAPTERS, GRAPH

each_adapter = pytest.mark.parametrize("adapter", ADAPTERS, ids=str)
WINDOWS = [
    {"pool_size": 2},
    {"pool_size": 3, "strides": 2, "padding": "same"},
    {"pool_size": 2, "strides": 3, "ceil_mode": True},
    {"pool_size": 3, "strides": 1, "padding": 2, "data_format": "channels_first"},
]


@pytest.mark.each_value(1)
@each_adapter
@pytest.mark.parametrize("dtype", [*INTEGERS, "bool"])
@pytest.mark.parametrize("options", WINDOWS, ids=str)
def test_it_agrees_with_the_reference(adapter, dtype, options):
    shape = random.Random(dtype).choice([(2, 11, 3), (2, 7, 5, 4), (1, 4, 5, 3, 3)])
    x = data(np.random.default_rng(0), shape, dtype)
    (y,) = adapter.call(lambda x: ops.mode_pool(x, **options), x)
    np.testing.assert_array_equal(y, reference.mode_pool(x, **options).values, strict=True)


def test_a_volume_of_many_slabs_agrees_with_scipy():
    x = np.random.default_rng(0).integers(2**32 - 4, 2**32, (96, 80, 70), "uint32")
    blocks = x.reshape(48, 2, 40, 2, 35, 2).transpose(0, 2, 4, 1, 3, 5).reshape(48, 40, 35, 8)
    wanted = scipy.stats.mode(blocks, -1).mode.astype("uint32")  # an old SciPy gives int64
    np.testing.assert_array_equal(ops.mode_pool(x, 2, axes=(0, 1, 2)), wanted, strict=True)
    lazy = ops.mode_pool(da.from_array(x, 33), 2, axes=(0, 1, 2))
    assert isinstance(lazy, da.Array)
    np.testing.assert_array_equal(lazy.compute(), wanted, strict=True)


def test_the_largest_window():
    x = np.random.default_rng(0).integers(0, 2, (1, 6, 5, 7, 1), "int8")
    x[:, :5, :, :5] = 1
    np.testing.assert_array_equal(ops.mode_pool(x, 5, 1), reference.mode_pool(x, 5, 1).values)


@each_adapter
def test_masked_cells_and_padding_count_for_nothing(adapter):
    x, kept = np.int32([7, 7, 9, 0, 0, 0, 5]), np.array([0, 0, 1, 0, 0, 0, 1], bool)
    (y,) = adapter.call(lambda x, m: ops.mode_pool(x, 3, ceil_mode=True, axes=0, mask=m), x, kept)
    assert y.tolist() == [9, 0, 5]


def test_a_masked_array_gives_one():
    assert ops.mode_pool(np.ma.masked_equal([1, 1, 1, 4], 1), 2, axes=0).tolist() == [None, 4]


@each_adapter
def test_an_empty_batch(adapter):
    (y,) = adapter.call(lambda x: ops.mode_pool(x, 2, padding="same"), np.zeros((0, 5, 2), "int32"))
    assert y.shape == (0, 3, 2)


@pytest.mark.parametrize("options", WINDOWS[:3], ids=str)
def test_unknown_sizes_in_a_graph(options):
    tf, x = GRAPH.module, data(np.random.default_rng(0), (2, 7, 5, 4), "int32")
    spec = tf.TensorSpec((None, None, None, 4), "int32")
    y = tf.function(lambda x: ops.mode_pool(x, **options), input_signature=[spec])(x)
    np.testing.assert_array_equal(y, reference.mode_pool(x, **options).values)


@pytest.mark.parametrize("array", [np.asarray, da.from_array])
def test_floats_and_large_windows_are_refused(array):
    with pytest.raises(TypeError, match=r"Received: inputs\.dtype=float64"):
        ops.mode_pool(array(np.zeros((1, 4, 1))), 2)
    with pytest.raises(ValueError, match=r"at most 125 cells.*pool_size=12"):
        ops.mode_pool(array(np.zeros((1, 12, 12, 1), int)), 12)
