"""The fractional ops outside training."""

import itertools

import numpy as np
import pytest
import tensorflow as tf
import torch

from keras_pooling import ops, use_engine
from tests.conformance import Case, agree, check, data, random_cases

OPS = ["fractional_max_pool", "fractional_average_pool"]
LONG = 100_000


def edges(n, m):
    return [(2 * i * n + m) // (2 * m) for i in range(m + 1)]


def test_each_edge_is_the_nearest_to_its_even_share_and_a_half_rounds_up():
    small = itertools.combinations_with_replacement(range(1, 30), 2)
    for m, n in [*small, (70_711, LONG), (1000, 2**31 - 1)]:
        (found,) = ops.fractional_boundaries(n, m, training=False)
        assert found.dtype == np.int32 and found.tolist() == edges(n, m)
    assert ops.fractional_boundaries(3, 2, training=None)[0].tolist() == [0, 2, 3]


def test_random_cases_read_no_seed(route):
    for case in random_cases(60, 2 if route.traced or route.name == "jax" else 16, ops=OPS):
        case.options |= {"training": False, "seed": None}
        check(case, route)


def test_training_must_be_a_flag():
    with pytest.raises(ValueError, match="Received: training='no'"):
        ops.fractional_max_pool(np.zeros((1, 4, 1)), 2, training="no")


def long_axis():
    x = data(np.random.default_rng(0), (1, LONG, 2), "float32")
    return x, np.maximum.reduceat(x, edges(LONG, 70_710)[:-1], 1)


def pool(x):
    return ops.fractional_max_pool(x, 2**0.5, training=False)


def test_a_long_axis(route):
    x, wanted = long_axis()
    agree("maxima", route.call(pool, x)[0], wanted)


@pytest.mark.parametrize("how", ["portable", "numba", "xla", "onnx"])
def test_a_long_axis_of_unknown_size_in_a_graph_with_no_sampler(how):
    spec = tf.TensorSpec((None, None, 2), name="x")
    with use_engine("numba" if how == "numba" else "portable"):
        function = tf.function(pool, [spec], autograph=False, jit_compile=how == "xla")
        graph = function.get_concrete_function().graph
    assert not {op.type for op in graph.get_operations()} & {"FloorMod", "TopKV2", "Cumsum"}
    x, wanted = long_axis()
    if how == "onnx":
        import onnxruntime
        import tf2onnx

        file = tf2onnx.convert.from_function(function, [spec])[0].SerializeToString()
        (y,) = onnxruntime.InferenceSession(file).run(None, {"x": x})
    else:
        y = function(x).numpy()
    agree("maxima", y, wanted)


@pytest.mark.slow_except("numba")
@pytest.mark.each_value(1)
@pytest.mark.parametrize("op", OPS)
def test_a_compiled_torch_function_takes_many_sizes(op, engine):
    options = {"pooling_ratio": 1.5, "overlapping": True, "training": False}
    torch.compiler.reset()
    compiled = torch.compile(
        lambda x: getattr(ops, op)(x, **options), dynamic=True, fullgraph=True, backend="aot_eager"
    )
    for size in 10, 13, 31:
        x = data(np.random.default_rng(size), (2, size, 3), "float32")
        agree(op, compiled(torch.tensor(x)).numpy(), Case(op, x, options).expected().values, 1e-6)
