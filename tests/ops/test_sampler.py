"""The edges of fractional regions: their law, their exact values, and their seeds."""

import collections
import itertools
import math
import random
from fractions import Fraction

import jax
import keras
import numpy as np
import pytest
import tensorflow as tf
import torch

from keras_pooling import ops
from keras_pooling.ops.core.host import HOST
from keras_pooling.ops.geometry import sampler
from tests.conformance import Case, agree, data
from tests.frameworks import ADAPTERS, EAGER, GRAPH, JIT, TORCH, TRACED, XLA

both_kinds = pytest.mark.parametrize("pseudo_random", [False, True], ids=["random", "pseudo"])
X = data(np.random.default_rng(0), (3, 30, 23, 2), "float32", "distinct")
LAST = 2**31 - 1

# Saved models depend on these numbers. If a change breaks them, undo the change.
SIZES, LENGTHS = (10, 13, 20), (7, 5, 8)
PINNED = {
    (False, (0, 0)): "0 1 2 4 6 7 9 10 | 0 3 6 8 10 13 | 0 3 6 8 10 13 15 17 20",
    (False, (1, 0)): "0 2 3 5 6 7 9 10 | 0 3 6 8 11 13 | 0 3 5 7 10 13 16 18 20",
    (False, (0, 1)): "0 2 3 4 5 7 9 10 | 0 2 5 7 10 13 | 0 2 5 7 10 12 15 17 20",
    (False, (LAST, LAST)): "0 1 2 4 5 6 8 10 | 0 2 4 7 10 13 | 0 3 5 8 10 12 15 17 20",
    (True, (0, 0)): "0 1 3 4 6 7 8 10 | 0 3 6 8 11 13 | 0 2 5 7 10 12 15 17 20",
    (True, (1, 0)): "0 1 2 4 5 7 8 10 | 0 2 5 7 10 13 | 0 3 5 8 10 13 15 18 20",
    (True, (0, 1)): "0 1 3 4 6 7 9 10 | 0 2 5 8 10 13 | 0 3 6 8 11 13 16 18 20",
    (True, (LAST, LAST)): "0 1 2 4 5 7 8 10 | 0 3 6 8 11 13 | 0 3 5 8 10 13 15 18 20",
}
PINNED_PER_SAMPLE = {
    False: "0 2 3 4 6 7 8 10 | 0 2 3 4 6 8 9 10 | 0 1 3 5 7 8 9 10",
    True: "0 1 3 4 5 7 8 10 | 0 1 3 4 6 7 9 10 | 0 2 3 5 6 8 9 10",
}
PINNED_LONG_SUM = {False: 107378478779027, True: 107378477310144}


def written(rows):
    return " | ".join(" ".join(map(str, row.tolist())) for row in rows)


@both_kinds
@pytest.mark.parametrize("adapter", ADAPTERS, ids=str)
def test_pinned_edges_from_a_seed_tensor(adapter, pseudo_random):
    draw = adapter.compiled(
        lambda seed: ops.fractional_boundaries(
            SIZES, LENGTHS, pseudo_random=pseudo_random, seed=seed
        )
    )
    assert any(kind == pseudo_random for kind, _ in PINNED)
    for (kind, seed), wanted in PINNED.items():
        if kind == pseudo_random:
            edges = [adapter.array(row) for row in draw(adapter.tensor(np.int32(seed)))]
            assert written(edges) == wanted
            assert {row.dtype.name for row in edges} == {"int32"}


@both_kinds
@pytest.mark.parametrize("seed", [0, 1])
def test_an_int_seed_is_draw_zero(seed, pseudo_random):
    edges = ops.fractional_boundaries(SIZES, LENGTHS, pseudo_random=pseudo_random, seed=seed)
    assert written(edges) == PINNED[pseudo_random, (seed, 0)]


@both_kinds
@pytest.mark.parametrize("adapter", ADAPTERS, ids=str)
def test_pinned_edges_per_sample(adapter, pseudo_random):
    def first_cells(x, seed):
        options = {"pseudo_random": pseudo_random, "per_sample": True, "return_indices": True}
        return ops.fractional_max_pool(x, output_size=7, seed=seed, **options)[1]

    (starts,) = adapter.call(first_cells, np.ones((3, 10, 1), "float32"), np.int32([5, 2]))
    assert written(np.append(row, 10) for row in starts) == PINNED_PER_SAMPLE[pseudo_random]


@both_kinds
@pytest.mark.parametrize("adapter", [EAGER[0], *TRACED], ids=str)
def test_the_longest_axis_overflows_nothing(adapter, pseudo_random):
    (edges,) = adapter.call(
        lambda seed: ops.fractional_boundaries(
            LAST, 100003, pseudo_random=pseudo_random, seed=seed
        ),
        np.int32([9, 0]),
    )
    assert set(np.diff(edges)) == {21474, 21475}
    assert edges.sum(dtype="int64") == PINNED_LONG_SUM[pseudo_random]


@both_kinds
@pytest.mark.parametrize("adapter", [GRAPH, XLA, JIT], ids=str)
def test_a_long_signal_in_many_regions(adapter, pseudo_random):
    def draw(seed):
        return ops.fractional_boundaries(150001, 80021, pseudo_random=pseudo_random, seed=seed)

    agree("edges", adapter.call(draw, np.int32([3, 4]))[0], draw((3, 4))[0])


@both_kinds
def test_one_graph_draws_for_any_sizes(pseudo_random):
    def draw(n, m):
        return ops.fractional_boundaries((n,), (m,), pseudo_random=pseudo_random, seed=7)[0]

    traced = tf.function(draw, input_signature=[tf.TensorSpec((), "int32")] * 2)
    for n, m in [(1, 1), (9, 9), (9, 1), (10, 7), (12, 4), (150001, 80021), (LAST, 1001)]:
        agree((n, m), traced(n, m).numpy(), draw(n, m))


def assert_follows(samples, law):
    """A chi-squared test, which a true law fails about once in a million."""
    counts = collections.Counter(samples)
    assert set(counts) == set(law)
    total, freedom = counts.total(), len(law) - 1
    score = sum((counts[key] - total * p) ** 2 / (total * p) for key, p in law.items())
    assert score <= freedom + 5 * math.sqrt(2 * freedom) + 17


def law_of_edges(n, m, pseudo_random):
    q, a = n // m, Fraction(n, m)
    if pseudo_random:
        # Edges change only where `n * u` is whole, so the midpoints stand for all of `u`.
        top = min((q + 2) / a - 1, (n + 1 - q) / a - (m - 1))
        assert (top * n).denominator == 1
        us = [Fraction(2 * j + 1, 2 * n) for j in range(int(top * n))]
        outcomes = [(0, *(math.ceil(a * (i + u)) - 1 for i in range(1, m)), n) for u in us]
    else:
        choices = itertools.combinations(range(m), n % m)
        outcomes = [(0, *itertools.accumulate(q + (i in c) for i in range(m))) for c in choices]
    return {edges: count / len(outcomes) for edges, count in collections.Counter(outcomes).items()}


@both_kinds
@pytest.mark.parametrize(("n", "m"), [(10, 7), (13, 5), (7, 2), (12, 4)])
@pytest.mark.parametrize("varied", ["seed", "draw", "sample"])
def test_edges_follow_their_law(varied, n, m, pseudo_random):
    if varied == "sample":
        (rows,) = sampler.draw(HOST, (0, 0, np.arange(50000)[:, None]), (n,), (m,), pseudo_random)
    else:
        seeds = [(i, 0) if varied == "seed" else (0, i) for i in range(700)]
        rows = [ops.fractional_boundaries(n, m, pseudo_random=pseudo_random, seed=s) for s in seeds]
    rows = np.reshape(rows, (-1, m + 1)).tolist()
    assert_follows(map(tuple, rows), law_of_edges(n, m, pseudo_random))


@both_kinds
def test_axes_and_neighbouring_draws_are_independent(pseudo_random):
    draws = [
        ops.fractional_boundaries((7, 7), 5, pseudo_random=pseudo_random, seed=(0, i))
        for i in range(1500)
    ]
    rows, columns = ([tuple(edges.tolist()) for edges in axis] for axis in zip(*draws))
    law = law_of_edges(7, 5, pseudo_random)
    joint = {(a, b): law[a] * law[b] for a in law for b in law}
    assert_follows(zip(rows, columns), joint)
    assert_follows(itertools.pairwise(rows), joint)


@pytest.mark.parametrize(("n", "ratio", "m"), [(33, 1.1, 30), (18, 1.2, 14), (5, 5, 1), (5, 1, 5)])
def test_a_ratio_divides_in_float32(n, ratio, m):
    assert ops.fractional_max_pool(np.ones((1, n, 1), "float32"), ratio, seed=0).shape[1] == m


@pytest.mark.parametrize("adapter", ADAPTERS, ids=str)
@pytest.mark.parametrize("op", ["fractional_max_pool", "fractional_average_pool"])
def test_one_trace_follows_its_seed(op, adapter):
    pool = adapter.compiled(lambda x, seed: getattr(ops, op)(x, 1.4, overlapping=True, seed=seed))
    for seed in [(4, 0), (4, 1), (5, 0)]:
        y = adapter.array(pool(adapter.tensor(X), adapter.tensor(np.int32(seed))))
        case = Case(op, X, {"pooling_ratio": 1.4, "overlapping": True, "seed": seed})
        agree(case, y, case.expected().values, 1e-6)


@pytest.mark.parametrize("adapter", ADAPTERS, ids=str)
def test_drawn_edges_can_be_given_back_as_tensors(adapter):
    def pool(x, seed):
        edges = ops.fractional_boundaries((30, 23), (21, 16), seed=seed)
        return ops.fractional_max_pool(x, boundaries=edges)

    agree(
        "y",
        adapter.call(pool, X, np.int32([4, 1]))[0],
        ops.fractional_max_pool(X, 1.4, seed=(4, 1)),
    )


@pytest.mark.parametrize("adapter", EAGER, ids=str)
@pytest.mark.parametrize(("seed", "results"), [(0, 1), (None, 8)])
def test_zero_repeats_and_none_does_not(seed, results, adapter):
    def pool(x):
        return ops.fractional_max_pool(x, 1.5, seed=seed)

    assert len({adapter.call(pool, X)[0].tobytes() for _ in range(8)}) == results


def test_no_seed_obeys_the_global_seed():
    state, draws = random.getstate(), set()
    for _ in range(2):
        keras.utils.set_random_seed(1)
        draws.add(written(ops.fractional_boundaries(100, 70)))
    random.setstate(state)
    assert len(draws) == 1


@pytest.mark.parametrize("adapter", EAGER, ids=str)
def test_each_call_advances_a_seed_generator(adapter):
    generator = keras.random.SeedGenerator(11)
    for draw in range(3):
        (y,) = adapter.call(lambda x: ops.fractional_max_pool(x, 1.5, seed=generator), X)
        agree(draw, y, ops.fractional_max_pool(X, 1.5, seed=(11, draw)))


@pytest.mark.parametrize(
    "call",
    [lambda x: ops.fractional_max_pool(x, 1.5), lambda x: ops.fractional_boundaries(10, 7)],
    ids=["pool", "boundaries"],
)
@pytest.mark.parametrize("adapter", [*TRACED, TORCH], ids=str)
def test_no_seed_is_refused_where_a_trace_would_freeze_it(adapter, call):
    if adapter is TORCH:
        call = torch.fx.experimental.proxy_tensor.make_fx(call)
    with pytest.raises(ValueError, match="`seed` is needed in a traced function"):
        adapter.call(call, X)


def test_no_seed_is_fine_under_grad_alone():
    slope = jax.grad(lambda x: ops.fractional_max_pool(x, 1.5).sum())
    assert slope(X).tobytes() != slope(X).tobytes()


def test_edges_are_the_callers_to_change():
    (edges,) = ops.fractional_boundaries(10, 7, seed=0)
    edges[:] = 0
    assert ops.fractional_boundaries(10, 7, seed=0)[0].tolist() == [0, 1, 2, 4, 6, 7, 9, 10]
