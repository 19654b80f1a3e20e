"""`tf_nn`'s fractional pooling, against the installed TensorFlow."""

import re

import numpy as np
import pytest
import tensorflow as tf
import torch

from keras_pooling import ops
from keras_pooling.compat import tf_nn
from tests.frameworks import ADAPTERS, EAGER, GRAPH, JIT, NUMPY, TENSORFLOW, TORCH, XLA

RAW = {
    "fractional_max_pool": tf.raw_ops.FractionalMaxPool,
    "fractional_avg_pool": tf.raw_ops.FractionalAvgPool,
}
RATIO = [1, 1.44, 1.73, 1]


@pytest.fixture(autouse=True)
def no_global_seed():
    tf.random.set_seed(None)


def signed(*shape, dtype="float32"):
    return np.random.default_rng(shape).integers(-9, 9, shape).astype(dtype)


def same(ours, theirs):
    assert len(ours) > 0
    for a, b in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(np.asarray(a), np.asarray(b), 1e-6, 1e-6, strict=True)


@pytest.mark.parametrize("name", RAW)
@pytest.mark.parametrize("pseudo_random", [False, True])
@pytest.mark.usefixtures("uncompiled")
def test_a_seed_gives_tensorflows_edges(name, pseudo_random):
    rng = np.random.default_rng(0)
    for seed in [1, -3, 2**31 - 1, 2**40, *rng.integers(1, 2**31, 46).tolist()]:
        x = signed(2, *rng.integers(4, 70, 2), 2)
        ratio = [1, *rng.choice([1, 1.1, 1.2, 2**0.5, 2, 2.3, 3.9], 2).tolist(), 1]
        arguments = x, ratio, pseudo_random, seed % 2 == 1, seed
        same(getattr(tf_nn, name)(*arguments), getattr(tf.nn, name)(*arguments))


@pytest.mark.parametrize("name", RAW)
@pytest.mark.parametrize("pseudo_random", [False, True])
@pytest.mark.parametrize("pair", [(1, 0), (0, 1), (7, 9), (-1, -(2**63)), (2**63 - 1, 2**40 + 5)])
@pytest.mark.usefixtures("uncompiled")
def test_the_raw_ops_seeds(name, pseudo_random, pair):
    x = signed(1, 41, 37, 2)
    arguments = {"pooling_ratio": RATIO, "pseudo_random": pseudo_random}
    arguments.update(seed=pair[0], seed2=pair[1])
    theirs = RAW[name](value=x, deterministic=True, **arguments)
    same(getattr(tf_nn, name)(x, deterministic=True, **arguments), theirs)
    if pair[1]:
        same(getattr(tf_nn, name)(x, **arguments), theirs)


@pytest.mark.usefixtures("uncompiled")
def test_results_have_tensorflows_names():
    arguments = signed(1, 9, 9, 1), 1.5, False, False, 3
    ours, theirs = tf_nn.fractional_max_pool(*arguments), tf.nn.fractional_max_pool(*arguments)
    assert ours._fields == theirs._fields
    same(ours, theirs)


@pytest.mark.parametrize(("dtype", "scale"), [("int32", 1), ("int64", 2**54 + 1)])
@pytest.mark.parametrize("adapter", EAGER, ids=repr)
def test_integer_averages(adapter, dtype, scale):
    x, arguments = signed(2, 11, 9, 2, dtype=dtype) * scale, (RATIO, False, True, 5)
    y, *_ = adapter.call(lambda x: tf_nn.fractional_avg_pool(x, *arguments), x)
    theirs = tf.nn.fractional_avg_pool(x, *arguments).output.numpy()
    np.testing.assert_array_equal(y, theirs, strict=True)


def both(nn, x):
    y, *edges = nn.fractional_max_pool(x, RATIO, False, True, 11)
    return y + nn.fractional_avg_pool(x, RATIO, True, True, 12)[0], *edges


@pytest.mark.parametrize("adapter", [a for a in ADAPTERS if a.differentiable], ids=repr)
def test_every_framework_gives_tensorflows_values_and_gradient(adapter):
    x, dy = signed(2, 11, 9, 2), signed(2, 7, 5, 2)
    expected, slope = TENSORFLOW.vjp(lambda x: both(tf.nn, x), dy, x)
    results, gradient = adapter.vjp(lambda x: both(tf_nn, x), dy, x)
    for ours, theirs in zip((*results, gradient), (*expected, slope), strict=True):
        np.testing.assert_allclose(ours, theirs, 1e-5, 1e-5)


def test_one_graph_serves_all_sizes():
    signature = [tf.TensorSpec((None, None, None, 2))]
    graph = tf.function(lambda x: both(tf_nn, x), input_signature=signature, autograph=False)
    for x in (signed(2, 11, 9, 2), signed(1, 20, 31, 2)):
        same(graph(x), both(tf.nn, x))


def two_calls(compile_, x, **options):
    function = compile_(lambda x: tf_nn.fractional_max_pool(x, 1.5, **options))
    calls = [[np.asarray(part) for part in function(x)] for _ in range(2)]
    for y, *edges in calls:
        np.testing.assert_array_equal(y, ops.fractional_max_pool(np.asarray(x), boundaries=edges))
        assert set(np.diff(edges).ravel()) == {1, 2}
    return [np.concatenate(edges).tolist() for _, *edges in calls]


@pytest.mark.parametrize("adapter", [*EAGER, GRAPH, XLA], ids=repr)
def test_unseeded_calls_draw_afresh(adapter):
    one, other = two_calls(adapter.compiled, adapter.tensor(signed(1, 60, 60, 1)))
    assert one != other


def test_unseeded_calls_draw_afresh_in_dynamic_and_compiled_graphs():
    def opened(function):
        return tf.function(function, [tf.TensorSpec((1, None, None, 1))], autograph=False)

    def compiled(function):
        return torch.compile(function, backend="aot_eager", fullgraph=True)

    x = signed(1, 60, 60, 1)
    for compile_, tensor in ((opened, x), (compiled, TORCH.tensor(x))):
        one, other = two_calls(compile_, tensor)
        assert one != other


@pytest.mark.parametrize("adapter", [GRAPH, JIT], ids=repr)
def test_deterministic_picks_seeds_once_for_a_trace(adapter):
    x = adapter.tensor(signed(1, 60, 60, 1))
    one, other = two_calls(adapter.compiled, x, deterministic=True)
    assert one == other != two_calls(adapter.compiled, x, deterministic=True)[0]


def test_jit_refuses_to_freeze_a_draw():
    with pytest.raises(ValueError, match="Received: seed=0"):
        JIT.call(lambda x: tf_nn.fractional_max_pool(x, 1.5), signed(1, 6, 6, 1))


@pytest.mark.parametrize(
    ("change", "received"),
    [
        ({"pooling_ratio": 0.5}, "pooling_ratio=0.5"),
        ({"pooling_ratio": float("nan")}, "pooling_ratio=nan"),
        ({"pooling_ratio": 7}, "pooling_ratio=(7.0, 7.0)"),
        ({"pooling_ratio": [1, 2, 2, 2]}, "pooling_ratio=[1, 2, 2, 2]"),
        ({"pooling_ratio": [1, 2, 2]}, "pooling_ratio=[1, 2, 2]"),
        ({"overlapping": "yes"}, "overlapping='yes'"),
        ({"seed": 1.5}, "seed=1.5"),
        ({"seed2": 2**63}, f"seed2={2**63}"),
        ({"seed": 1, "deterministic": False}, "deterministic=False"),
        ({"seed2": 1, "deterministic": False}, "deterministic=False"),
    ],
)
@pytest.mark.parametrize("name", RAW)
def test_refusals(name, change, received):
    arguments = {"pooling_ratio": 1.5, **change}
    for adapter in EAGER:
        with pytest.raises(ValueError, match=f"Received: {re.escape(received)}$"):
            adapter.call(lambda x: getattr(tf_nn, name)(x, **arguments), signed(1, 6, 6, 1))


def test_only_images_are_taken():
    with pytest.raises(ValueError, match=r"Received: value\.shape=\(1, 6, 1\)"):
        NUMPY.call(lambda x: tf_nn.fractional_max_pool(x, 1.5), signed(1, 6, 1))
