"""Dask arrays give the result of the whole array, and only when it is asked for."""

import os
import random
import subprocess
import sys

import dask
import dask.array as da
import numpy as np
import pytest
import xarray
from distributed import Client, LocalCluster

from keras_pooling import ops, use_engine
from tests import conformance

POOLS = ("max_pool", "min_pool", "average_pool")


def never(*args, **kwargs):
    raise AssertionError("something was computed")


def chunks_of(pick, shape):
    cuts = [
        sorted(pick.sample(range(1, n), pick.randint(0, min(n - 1, 4)))) if n else [] for n in shape
    ]
    return tuple(tuple(np.diff([0, *own, n]).tolist()) for own, n in zip(cuts, shape))


def check(pool, x, chunks, mask=None, **options):
    wanted = pool(x, mask=mask, **options)
    with dask.config.set(scheduler=never):
        y = pool(
            da.from_array(x, chunks),
            mask=mask if mask is None else da.from_array(mask, 3),
            **options,
        )
    assert isinstance(y, da.Array) and (y.shape, y.dtype) == (wanted.shape, wanted.dtype)
    found = y.compute()
    assert type(found) is type(wanted)
    np.testing.assert_array_equal(np.ma.getmaskarray(found), np.ma.getmaskarray(wanted))
    np.testing.assert_allclose(np.ma.getdata(found), np.ma.getdata(wanted), 1e-6, 1e-6)


def test_any_chunks_and_windows_give_the_result_of_the_whole_array():
    pick, rng, checked = random.Random(0), np.random.default_rng(0), 0
    for case in conformance.random_cases(0, 120, ("float32", "int16"), POOLS):
        options = {**case.options, "return_indices": False} if "av" not in case.op else case.options
        if case.refusal or not case.x.size:
            continue
        x, lot = case.x, pick.random()
        mask = rng.random(x.shape) < 0.6 if lot < 0.3 else None
        x = np.ma.array(x, mask=rng.random(x.shape) < 0.3) if lot > 0.85 else x
        if case.op == "average_pool":
            options["propagate_nans"] = pick.random() < 0.5
        with use_engine("numpy"), np.errstate(all="ignore"):
            check(getattr(ops, case.op), x, chunks_of(pick, x.shape), mask, **options)
        checked += 1
    assert checked > 80


@pytest.mark.parametrize("padding", ["valid", "same", "causal", (2, 3)])
@pytest.mark.parametrize(("size", "stride"), [(4, 1), (5, 3), (4, 4), (4, 7)])
def test_a_signal_in_chunks_of_every_length(padding, size, stride):
    x = conformance.data(np.random.default_rng(0), (23,), "float32", "distinct")
    options = {"ceil_mode": True, "count_include_pad": True, "axes": 0, "padding": padding}
    with use_engine("numpy"):
        for chunk in (1, 2, 3, 5, 11, 22):
            check(ops.average_pool, x, chunk, pool_size=size, strides=stride, **options)


@pytest.mark.slow
def test_on_a_cluster_of_two_processes():
    x = conformance.data(np.random.default_rng(0), (24, 20, 18), "float32", "special")
    settings = {"n_workers": 2, "threads_per_worker": 2, "dashboard_address": None}
    with LocalCluster(host="127.0.0.1", **settings) as cluster, Client(cluster):
        check(ops.max_pool, x, 7, pool_size=3, strides=2, padding="same", axes=(0, 1, 2))
        check(ops.average_pool, x, 7, x > 0, pool_size=2, propagate_nans=False, axes=(0, 2))


def test_an_axis_may_be_longer_than_any_table():
    y = ops.max_pool(da.ones(2**33, chunks=2**24, dtype="uint8"), 4, axes=0)
    assert y.shape == (2**31,) and y[-3:].compute().tolist() == [1] * 3


LAZY = da.zeros((2, 8, 8, 3), chunks=4)
REFUSED = {
    "adaptive": lambda: ops.adaptive_max_pool(LAZY, 2),
    "global": lambda: ops.global_average_pool(LAZY),
    "in a list": lambda: ops.max_pool([LAZY[0]], 2),
    "as a mask": lambda: ops.max_pool(np.zeros(LAZY.shape), 2, mask=LAZY > 0),
    "as boxes": lambda: ops.roi_align(np.zeros(LAZY.shape), LAZY[:, :, :4, 0], 2),
    "in xarray": lambda: ops.max_pool(xarray.DataArray(LAZY), 2),
}


@pytest.mark.parametrize("name", REFUSED)
def test_nothing_is_computed_in_silence(name):
    with dask.config.set(scheduler=never), pytest.raises(TypeError, match=r"`\.compute\(\)`"):
        REFUSED[name]()


@pytest.mark.parametrize(
    ("name", "x", "options"),
    [
        ("pool_size", LAZY, {"pool_size": 9}),
        ("return_indices", LAZY, {"pool_size": 2, "return_indices": True}),
        ("propagate_nans", LAZY, {"pool_size": 2, "propagate_nans": "no"}),
        ("mask", LAZY, {"pool_size": 2, "mask": np.ones((2, 7), bool)}),
        ("inputs", LAZY[LAZY > 0], {"pool_size": 2, "axes": 0}),
        ("inputs", LAZY[0, 0], {"pool_size": 2}),
    ],
)
def test_bad_arguments_are_refused_at_once(name, x, options):
    with (
        dask.config.set(scheduler=never),
        pytest.raises((TypeError, ValueError), match=f"`{name}`"),
    ):
        ops.max_pool(x, **options)


WITH_EXPRESSIONS = """
import dask.array as da, numpy as np
from keras_pooling import ops
x = np.random.default_rng(0).integers(0, 3, (2, 9, 8, 2))
lazy = da.from_array(x, 4)
assert "expr" in type(lazy).__module__
for pool in ops.max_pool, ops.average_pool, ops.mode_pool:
    for mask in None, x[..., 0] > 0, x[:, :, 0, 0] > 0, x[:1] > 0:
        wanted = pool(x, 3, 2, "same", mask=mask)
        for given in mask, None if mask is None else da.from_array(mask, 3):
            np.testing.assert_array_equal(pool(lazy, 3, 2, "same", mask=given).compute(), wanted)
"""


def test_dasks_expression_backend():
    env = {**os.environ, "DASK_ARRAY__QUERY_PLANNING": "True", "KERAS_POOLING_ENGINE": "numpy"}
    command = [sys.executable, "-W", "error::FutureWarning", "-W", "error::UserWarning"]
    subprocess.run([*command, "-c", WITH_EXPRESSIONS], env=env, check=True)
