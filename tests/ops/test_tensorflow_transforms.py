"""Each kind of op through each of TensorFlow's ways to take a derivative."""

import numpy as np
import pytest
import tensorflow as tf

from tests import reference
from tests.conformance import Case, agree

RNG = np.random.default_rng(0)
X = (RNG.permutation(72).reshape(1, 6, 6, 2) / 8 - 4).astype("float32")
V = RNG.standard_normal(X.shape).astype("float32")
BOXES = np.float32([[[0, 1, 4, 5], [-3, 2, 3, 9]]])
CASES = [
    Case("max_pool", X, {"pool_size": 3, "strides": 2, "padding": "same"}),
    Case("adaptive_max_pool", X, {"output_size": 1}),
    Case("fractional_max_pool", X, {"pooling_ratio": 1.4, "seed": 0}),
    Case("fractional_average_pool", X, {"pooling_ratio": 1.4, "seed": 0}),
    Case("roi_align", X, {"boxes": BOXES, "output_size": 2}),
]


def traced(function):
    return tf.function(function, autograph=False)


def gradient(pool, x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = pool(x)
    return tape.gradient(y, x)


def tangent(pool, x):
    with tf.autodiff.ForwardAccumulator(x, tf.constant(V)) as forward:
        y = pool(x)
    return forward.jvp(y)


def jacobian(pool, x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = pool(x)
    return tape.jacobian(y, x)


def in_a_branch(pool):
    return lambda x: tf.cond(x[0, 0, 0, 0] < 99, lambda: pool(x), lambda: 2 * pool(x))


def in_a_loop(pool):
    return lambda x: tf.map_fn(pool, x[None])


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.op)
def test_every_way_gives_the_jacobian_of_the_reference(case, engine):
    result, x = getattr(reference, case.op)(X, **case.options), tf.constant(X)
    units = np.eye(result.values.size).reshape(-1, *result.values.shape)
    matrix = np.stack([result.gradient(unit).ravel() for unit in units])
    ways = {
        "a tape round a function": (gradient(traced(case), x), matrix.sum(0)),
        "a branch": (traced(lambda: gradient(in_a_branch(case), x))(), matrix.sum(0)),
        "a loop": (traced(lambda: gradient(in_a_loop(case), x))(), matrix.sum(0)),
        "jacobian": (jacobian(case, x), matrix.ravel()),
        "forward mode": (tangent(case, x), matrix @ V.ravel()),
        "forward mode in a function": (traced(lambda: tangent(case, x))(), matrix @ V.ravel()),
        "forward mode round a function": (tangent(traced(case), x), matrix @ V.ravel()),
    }
    for way, (found, wanted) in ways.items():
        agree(way, tf.convert_to_tensor(found).numpy().ravel(), wanted, 1e-5)
