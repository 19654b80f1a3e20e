"""One TensorFlow graph for inputs of any size."""

import functools

import numpy as np
import pytest
import tensorflow as tf

import keras_pooling
from keras_pooling import ops
from tests.conformance import Case, check, data, random_cases, signal
from tests.frameworks import TensorFlow


class OneGraph(TensorFlow):
    """Traces an op once forward and once with its gradient, knowing only rank and channels."""

    def __init__(self, channel_axis=None, xla=False):
        super().__init__(mode="xla" if xla else "graph")
        self.channel_axis, self.graphs = channel_axis, {}

    def spec(self, x):
        shape = [None] * len(x.shape)
        if self.channel_axis is not None:
            shape[self.channel_axis] = x.shape[self.channel_axis]
        return tf.TensorSpec(shape, x.dtype)

    def compiled(self, function):
        def run(*tensors):
            if len(tensors) not in self.graphs:
                trace = TensorFlow.compiled(self, function).get_concrete_function
                self.graphs[len(tensors)] = trace(*map(self.spec, tensors))
            return self.graphs[len(tensors)](*tensors)

        return run


CALLS = [
    ("max_pool", {"pool_size": 3, "strides": 2, "padding": "same"}),
    ("max_pool", {"pool_size": 3, "padding": 1, "ceil_mode": True, "return_indices": True}),
    ("max_pool", {"pool_size": (10, 2), "strides": (2, 3), "padding": "same", "dilation_rate": 2}),
    ("average_pool", {"pool_size": 3, "strides": 2, "padding": "same"}),
    ("average_pool", {"pool_size": 3, "padding": 1, "ceil_mode": True, "count_include_pad": True}),
    ("fractional_max_pool", {"pooling_ratio": 1.41, "overlapping": True, "seed": 1}),
    ("fractional_max_pool", {"output_size": 5, "per_sample": True, "seed": 1}),
    ("fractional_average_pool", {"pooling_ratio": 2.5, "pseudo_random": True, "seed": 1}),
    ("adaptive_max_pool", {"output_size": (7, 40), "return_indices": True}),
    ("adaptive_average_pool", {"output_size": 7}),
    ("channel_max_pool", {"pool_size": 2, "strides": 1}),
    ("lp_pool", {"pool_size": 4, "p": 3}),
    ("fractional_max_pool", {"pooling_ratio": 2**0.5, "rounding": "nearest", "seed": 1}),
    ("blur_pool", {}),
    ("blur_pool", {"pool_size": (4, 5), "strides": 3}),
]


@pytest.mark.each_value(1)
@pytest.mark.parametrize(("op", "options"), CALLS, ids=[op for op, _ in CALLS])
def test_two_sizes_on_one_graph(op, options, engine):
    adapter, rng = OneGraph(-1), np.random.default_rng(0)
    for shape, kind in (((3, 32, 32, 3), "ties"), ((4, 45, 60, 3), "special")):
        check(Case(op, data(rng, shape, "float32", kind), options), adapter)
    assert adapter.graphs[1].outputs[0].shape[-1] == (2 if "channel" in op else 3)


@pytest.mark.slow_except("0")
@pytest.mark.parametrize("part", range(4))
def test_random_cases_with_no_size_known(part):
    for case in random_cases(40, 14)[part::4]:
        check(case, OneGraph())


@pytest.mark.slow_except("fractional")
@pytest.mark.parametrize(("op", "options"), [CALLS[i] for i in (1, 5, 9)])
def test_under_xla(op, options):
    x = data(np.random.default_rng(0), (2, 9, 8, 3), "float32")
    check(Case(op, x, options), OneGraph(-1, xla=True))


def test_an_average_whose_window_is_longer_than_some_inputs():
    adapter, rng = OneGraph(-1), np.random.default_rng(0)
    options = {"pool_size": (5, 9), "strides": (1, 2), "padding": "same"}
    for shape in ((2, 4, 12, 3), (2, 12, 7, 3), (1, 12, 12, 3)):
        check(Case("average_pool", data(rng, shape, "float32"), options), adapter)


def test_adaptive_average_of_an_unknown_length():
    case = Case("adaptive_average_pool", signal([1, 2, 3, 4, 5]), {"output_size": 3})
    case.values = [1.5, 3, 4.5]
    check(case, OneGraph())


@pytest.mark.parametrize(("rounding", "half"), [("floor", 0), ("nearest", 0.5)])
def test_a_ratio_gives_the_same_length_as_for_a_known_size(rounding, half):
    for ratio in (1.1, 1.2, 2**0.5, 2):
        pool = functools.partial(ops.fractional_max_pool, pooling_ratio=ratio, rounding=rounding)
        length = OneGraph().compiled(lambda x, pool=pool: tf.shape(pool(x, seed=0))[1])
        for n in range(2, 100):
            expected = np.floor(np.float32(n) / np.float32(ratio) + half)
            assert length(tf.ones((1, n, 1))) == pool(np.ones((1, n, 1))).shape[1] == expected


def test_unpooling_to_the_size_of_the_input(engine):
    def round_trip(x):
        values, indices = ops.max_pool(x, 2, padding="same", return_indices=True)
        y = ops.max_unpool(values, indices, tf.shape(x)[1:3])
        assert y.shape[-1] == 3
        return y

    adapter = OneGraph(-1)
    for shape in ((2, 7, 5, 3), (1, 4, 9, 3)):
        x = data(np.random.default_rng(0), shape, "float32", "distinct")
        (y,) = adapter.call(round_trip, x)
        np.testing.assert_array_equal(y, x * np.isin(x, ops.max_pool(x, 2, padding="same")))


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (lambda x: ops.max_pool(x, 4), "pool_size"),
        (lambda x: ops.average_pool(x, 4), "pool_size"),
        (lambda x: ops.max_pool(x, 2, 1, "same", dilation_rate=4), "dilation_rate"),
        (lambda x: ops.fractional_max_pool(x, 3.5, seed=0), "pooling_ratio"),
        (lambda x: ops.fractional_max_pool(x, output_size=4, seed=0), "output_size"),
        (lambda x: ops.fractional_max_pool(x, boundaries=[[0, 2, 4]]), "boundaries"),
        (lambda x: ops.blur_pool(x, 7), "pool_size"),
        (lambda x: ops.blur_pool(x, 6), "pool_size"),
        (lambda x: ops.adaptive_average_pool(x[:, :0], 2), "inputs"),
        (lambda x: ops.max_unpool(x, tf.cast(x[:, 1:], "int32"), 4), "indices"),
    ],
)
def test_a_size_that_does_not_fit_is_refused_when_it_arrives(call, name, engine):
    with pytest.raises((tf.errors.InvalidArgumentError, ValueError), match=f"`{name}` "):
        OneGraph().call(call, signal([1, 2, 3]))


def test_an_unknown_rank_is_refused():
    with pytest.raises(ValueError, match="known number of axes"):
        tf.function(lambda x: ops.max_pool(x, 2)).get_concrete_function(tf.TensorSpec(None))


@pytest.mark.parametrize("name", ["numba", "portable"])
@pytest.mark.parametrize(("op", "options"), [CALLS[i] for i in (0, 3, 6)])
def test_an_empty_batch_at_dynamic_sizes(op, options, name):
    with keras_pooling.use_engine(name):
        check(Case(op, np.ones((0, 9, 8, 3), "float32"), options), OneGraph(-1))
