"""The stated limits, and windows far larger than their input."""

from unittest import mock

import jax
import numpy as np
import pytest
import tensorflow as tf
import torch

import keras_pooling
from keras_pooling import ops
from keras_pooling.ops import routing
from keras_pooling.ops.inputs import entry
from tests.conformance import Case, agree, signal
from tests.frameworks import EAGER, JIT, TENSORFLOW

X = signal([1, -6, 2])
HUGE = {"pool_size": 2**20, "strides": 1, "padding": "same"}


@pytest.mark.parametrize(
    ("op", "value", "gradient"),
    [("max_pool", 2, [0, 0, 3]), ("average_pool", -1, [1, 1, 1])],
)
def test_a_huge_window_on_three_cells(op, value, gradient, route):
    case = Case(op, X, HUGE)
    agree(case, route.call(case, X)[0], signal([value] * 3), 1e-6)
    if route.differentiable:
        agree(case, route.vjp(case, np.ones_like(X), X)[1], signal(gradient), 1e-6)


def test_the_largest_arguments_on_every_axis(uncompiled):
    """Work or memory in proportion to these windows, of 2**72 cells, would never end."""
    x, limit = signal(np.arange(8).reshape(2, 2, 2) - 3), 2**24

    def results(x):
        return [
            *ops.max_pool(x, limit, 1, "same", return_indices=True),
            ops.average_pool(x, limit, limit, limit - 2),
            ops.average_pool(x, limit, limit, "same", count_include_pad=True) * 2.0**72,
            ops.lp_pool(x, limit, limit, ceil_mode=True),
            ops.max_pool(x, limit - 1, 1, "same", dilation_rate=limit),
            ops.max_pool(x, 1, limit),
        ]

    for y, wanted in zip(uncompiled.call(results, x), [4, 7, 0.5, 4, 44**0.5, x, -3], strict=True):
        agree("y", y, np.broadcast_to(wanted, y.shape), 1e-5)


def traced(op, size, shape):
    return tf.function(lambda x: op(x, size, 1, "same")).get_concrete_function(tf.TensorSpec(shape))


@pytest.mark.parametrize(("op", "value"), [(ops.max_pool, 2), (ops.average_pool, -1)])
def test_a_huge_window_on_an_unknown_size(op, value):
    y = traced(op, 2**20, (None, None, 1))(tf.constant(X))
    agree("y", y.numpy(), signal([value] * 3), 1e-5)


@pytest.mark.parametrize("op", [ops.max_pool, ops.average_pool])
def test_a_graph_grows_at_most_with_the_logarithm_of_the_window(op):
    def nodes(size, cells):
        graph = traced(op, size, (1, cells, 1)).graph.as_graph_def()
        return len(graph.node) + sum(len(f.node_def) for f in graph.library.function)

    def equations(size, cells):
        with keras_pooling.use_engine("portable"):
            trace = jax.make_jaxpr(lambda x: op(x, size, 1, "same"))
            return len(trace(np.ones((1, cells, 1), "float32")).eqns)

    for count in (nodes, equations):
        assert count(2**24, 3) == count(2**10, 3)
        assert count(2**16, 2**16) < 1.5 * count(2**13, 2**16)


@pytest.mark.parametrize("shape", [(1, 2**31, 1), (2**31, 2, 1), (1, 2, 2**31)])
def test_an_axis_past_the_limit_is_refused_unread(shape):
    def pool(x):
        return ops.max_pool(x, 2)

    for attempt in (
        lambda: pool(np.broadcast_to(np.float32(0), shape)),
        lambda: pool(torch.zeros(()).expand(shape)),
        lambda: jax.eval_shape(pool, jax.ShapeDtypeStruct(shape, "float32")),
        lambda: tf.function(pool).get_concrete_function(tf.TensorSpec(shape)),
    ):
        with pytest.raises(ValueError, match=r"axes shorter than 2\*\*31. Received: inputs.shape="):
            attempt()


def test_padding_may_not_push_an_axis_past_the_limit():
    with pytest.raises(ValueError, match=r"`padding` must leave an output axis shorter than 2"):
        ops.max_pool(np.broadcast_to(np.float32(0), (1, 2**31 - 1, 1)), 3, 1, 2)


@pytest.mark.parametrize(("columns", "dtype"), [(2**15, "int32"), (2**15 + 1, "int64")])
def test_indices_widen_only_when_they_must(columns, dtype):
    x = np.empty((0, 2**16, columns, 1), "float32")
    assert ops.max_pool(x, 2, return_indices=True)[1].dtype == dtype
    meta = torch.empty((1, *x.shape[1:]), device="meta")
    assert ops.max_pool(meta, 2, return_indices=True)[1].dtype == getattr(torch, dtype)


@pytest.mark.parametrize("adapter", [JIT, TENSORFLOW], ids=str)
def test_adaptive_edges_on_a_long_signal_overflow_nothing(adapter, engine):
    n, m = 100003, 70001
    x = signal(np.arange(n))
    (y,) = adapter.call(lambda x: ops.adaptive_max_pool(x, m), x)
    agree("last cells", y, signal(-(-np.arange(1, m + 1) * n // m) - 1))


@pytest.mark.parametrize(
    ("name", "pool"),
    [
        ("output_size", lambda x: ops.adaptive_max_pool(x, 2**24)),
        ("output_size", lambda x: ops.adaptive_average_pool(x, 2**22)),
        ("output_size", lambda x: ops.max_unpool(x, np.zeros(x.shape, "int32"), 2**24)),
        ("padding", lambda x: ops.max_pool(x, 2**24, 1, 2**24 - 1)),
        ("padding", lambda x: ops.lp_pool(x, 2**24, 1, 2**24 - 1)),
    ],
)
@pytest.mark.parametrize("adapter", EAGER, ids=str)
def test_a_result_that_no_memory_holds_is_refused_before_any_table(
    name, pool, adapter, monkeypatch
):
    monkeypatch.setattr(routing, "decide", None)
    with pytest.raises(ValueError, match=f"`{name}` asks for a result of .* GiB"):
        adapter.call(pool, np.ones((1, 4, 4, 3), "float32"))


def test_only_an_eager_result_has_to_fit_this_machine(monkeypatch):
    x = np.ones((1, 4, 4, 3), "float32")
    monkeypatch.setattr(entry, "np", mock.Mock(**{"empty.side_effect": MemoryError}))
    with pytest.raises(ValueError, match=r"12 GiB.*Received: output_size=32768"):
        ops.adaptive_max_pool(x, 2**15)
    assert jax.eval_shape(lambda x: ops.adaptive_max_pool(x, 2**15), x).shape[1] == 2**15
