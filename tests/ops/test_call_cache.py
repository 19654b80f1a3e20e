"""On torch, a layer's later calls go straight to the kernels that its first call came down to."""

import numpy as np
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from keras_pooling import ops, use_engine
from keras_pooling.ops.backends.torch import call_cache
from tests.conformance import Case, agree, data
from tests.spies import kernel_runs

X = data(np.random.default_rng(0), (2, 8, 6, 4), "float32", "distinct")
KERNELS_ALONE = [
    Case("max_pool", X, {"pool_size": 3, "strides": 2, "padding": "same"}),
    Case("average_pool", X, {"pool_size": 2, "data_format": "channels_first"}),
    Case("adaptive_average_pool", X, {"output_size": 3}),
    Case("channel_max_pool", X, {"pool_size": 2}),
    Case("blur_pool", X, {"pool_size": 4}),
]
MORE_THAN_KERNELS = [
    Case("blur_pool", X, {"strides": 3}),
    Case("lp_pool", X, {"pool_size": 2, "p": 1}),
    Case("lp_pool", X, {"pool_size": 2, "p": 2}),
    Case("lp_pool", X, {"pool_size": 2, "p": 3}),
    Case("max_pool", X, {"pool_size": [2, 3]}),
]


def warm(case):
    pool = call_cache.bind_op(getattr(ops, case.op), **case.options)
    pool(torch.tensor(case.x))
    return pool


@pytest.mark.parametrize("case", KERNELS_ALONE + MORE_THAN_KERNELS, ids=lambda case: case.op)
def test_later_calls_have_their_own_values_and_gradients(case):
    pool = warm(case)
    for values in -X, X[:, :7], X.astype("float64"), -X[:, :7]:
        x, expected = torch.tensor(values, requires_grad=True), case.expected(values)
        y = pool(x)
        y.backward(y.detach())
        assert y.dtype == x.dtype
        agree(case, y.detach().numpy(), expected.values, 1e-5)
        np.testing.assert_allclose(x.grad, expected.gradient(expected.values), 1e-4, 1e-4)


def test_later_calls_return_indices():
    case = Case("max_pool", X, {"pool_size": 2, "return_indices": True})
    values, indices = warm(case)(torch.tensor(-X))
    np.testing.assert_array_equal(values, case.expected(-X).values)
    np.testing.assert_array_equal(indices, case.expected(-X).indices)


@pytest.mark.parametrize(("engine", "runs"), [("numba", 2), ("numpy", 0), ("portable", 0)])
def test_later_calls_obey_the_engine(engine, runs):
    pool, seen = warm(KERNELS_ALONE[0]), []
    with kernel_runs(seen.append), use_engine(engine):
        for _ in range(2):
            pool(torch.tensor(X))
    assert len(seen) == runs


@pytest.mark.parametrize(
    "transform",
    [
        lambda pool, x: torch.jit.trace(lambda x: pool(x), x),
        lambda pool, x: make_fx(lambda x: pool(x))(x),
        lambda pool, x: torch.compile(pool, backend="aot_eager", fullgraph=True),
        lambda pool, x: lambda x: torch.vmap(pool)(torch.stack([-x, x]))[1],
    ],
    ids=["trace", "make_fx", "compile", "vmap"],
)
def test_later_calls_can_be_traced_and_mapped(transform):
    case = KERNELS_ALONE[0]
    pool = transform(warm(case), torch.tensor(X))
    np.testing.assert_array_equal(pool(torch.tensor(-X)), case.expected(-X).values)
