"""Hypothesis searches the argument space. These also run with Numba's bounds checks on."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import keras_pooling
from keras_pooling import ops
from tests import conformance
from tests.conformance import Case, check
from tests.frameworks import CPU_ENGINES, TORCH

seeded = settings(max_examples=60, derandomize=True, database=None, deadline=None)
on_every_engine = pytest.mark.parametrize("name", CPU_ENGINES)


def per_axis(sizes, strategy):
    return st.tuples(*map(strategy, sizes))


def spatial_sizes(least_rank=1):
    return st.integers(least_rank, 3).flatmap(
        lambda rank: per_axis(range(rank), lambda _: st.integers(1, (40, 14, 7)[rank - 1]))
    )


@st.composite
def case_of(draw, op, sizes, options):
    batch, channels = draw(st.integers(1, 3)), draw(st.sampled_from(conformance.CHANNELS))
    options["data_format"] = draw(st.sampled_from(["channels_last", "channels_first"]))
    last = options["data_format"] == "channels_last"
    rng = np.random.default_rng(draw(st.integers(0, 999)))
    x = conformance.data(
        rng,
        (batch, *sizes, channels) if last else (batch, channels, *sizes),
        "float32",
        draw(st.sampled_from(["ties", "negative", "distinct", "special"])),
    )
    if op in ("max_pool", "min_pool", "fractional_max_pool", "adaptive_max_pool"):
        options["return_indices"] = draw(st.booleans())
    return Case(op, x, options, dy=rng.integers(-8, 9, 101) / 4)


@st.composite
def regular_cases(draw, op):
    """Some of these have no output, or a window with no cell."""
    sizes = draw(spatial_sizes())
    pool = draw(per_axis(sizes, lambda n: st.integers(1, 3) | st.integers(1, n + 2)))
    dilation = draw(st.just((1,) * len(sizes)) | per_axis(sizes, lambda _: st.integers(1, 4)))
    amounts = [st.integers(0, (k - 1) * d) for k, d in zip(pool, dilation)]
    names = ["valid", "same", "causal"][: 3 if len(sizes) == 1 else 2]
    options = {
        "pool_size": pool,
        "strides": draw(st.none() | per_axis(pool, lambda k: st.integers(1, k + 2))),
        "padding": draw(st.sampled_from(names) | per_axis(amounts, lambda a: st.tuples(a, a))),
        "dilation_rate": dilation,
        "ceil_mode": draw(st.booleans()),
    }
    if op in ("max_pool", "min_pool"):
        options["propagate_nans"] = draw(st.booleans())
    elif op == "average_pool":
        options["count_include_pad"] = draw(st.booleans())
        options["divisor_override"] = draw(st.none() | st.integers(1, 9))
    else:
        options["p"] = draw(st.sampled_from([1, 2, math.inf]) | st.floats(0.5, 12))
    return draw(case_of(op, sizes, options))


@st.composite
def fractional_cases(draw, op):
    sizes = draw(spatial_sizes())
    options = {"overlapping": draw(st.booleans())}
    if draw(st.booleans()):
        edges = per_axis(sizes, lambda n: st.sets(st.integers(0, n)).map(lambda s: s | {0, n}))
        return draw(case_of(op, sizes, {**options, "boundaries": list(map(sorted, draw(edges)))}))
    if draw(st.booleans()):
        options["pooling_ratio"] = draw(per_axis(sizes, lambda n: st.floats(1, n)))
    else:
        options["output_size"] = draw(per_axis(sizes, lambda n: st.integers(1, n)))
    options["rounding"] = draw(st.sampled_from(["floor", "nearest"]))
    word = st.integers(0, 2**31 - 1)
    options["seed"] = draw(word | st.tuples(word, word))
    options["pseudo_random"], options["per_sample"] = draw(st.booleans()), draw(st.booleans())
    return draw(case_of(op, sizes, options))


@st.composite
def adaptive_cases(draw, op):
    sizes = draw(spatial_sizes())
    lengths = draw(per_axis(sizes, lambda n: st.integers(1, n + 5)))
    return draw(case_of(op, sizes, {"output_size": lengths}))


@st.composite
def blur_cases(draw, op):
    """Some of these have too few cells."""
    sizes = draw(spatial_sizes())
    pool = draw(per_axis(sizes, lambda n: st.integers(1, min(n + 2, 9))))
    strides = draw(st.none() | per_axis(sizes, lambda _: st.integers(1, 4)))
    return draw(case_of(op, sizes, {"pool_size": pool, "strides": strides}))


@st.composite
def channel_cases(draw, op):
    options = {"pool_size": draw(st.integers(1, 4) | st.integers(1, 70))}
    options["strides"] = draw(st.none() | st.integers(1, 9))
    return draw(case_of(op, draw(spatial_sizes(0)), options))


@st.composite
def unpool_cases(draw, op):
    sizes = draw(spatial_sizes())
    lengths = draw(per_axis(sizes, lambda n: st.integers(1, 2 * n)))
    case = draw(case_of(op, sizes, {"output_size": lengths}))
    rng = np.random.default_rng(draw(st.integers(0, 999)))
    dtype = draw(st.sampled_from(["int32", "int64"]))
    case.others = (rng.integers(0, math.prod(lengths), case.x.shape, dtype),)
    return case


FAMILIES = {
    "fractional": fractional_cases,
    "adaptive": adaptive_cases,
    "blur": blur_cases,
    "channel": channel_cases,
    "unpool": unpool_cases,
}


@pytest.mark.slow_except("numba|portable")
@on_every_engine
@pytest.mark.parametrize("op", conformance.OPS)
def test_an_op_agrees_with_the_reference_or_refuses_what_it_refuses(op, name):
    cases = next((cases for word, cases in FAMILIES.items() if word in op), regular_cases)

    @settings(seeded, max_examples=90 if cases is regular_cases else 30)
    @given(cases(op))
    def agrees(case):
        try:
            case.expected(case.x[:0])
        except ValueError:
            case.refusal = "Received: "
        check(case, TORCH)

    with keras_pooling.use_engine(name):
        agrees()


@on_every_engine
@seeded
@given(
    st.lists(st.integers(-3, 12) | st.sampled_from([-(2**31), 2**31 - 1]), min_size=2, max_size=9),
    st.booleans(),
    st.sampled_from([ops.fractional_max_pool, ops.fractional_average_pool]),
)
def test_edges_that_cannot_be_checked_never_read_outside_the_sample(name, edges, overlapping, op):
    torch = TORCH.module
    x = torch.tensor([-5.0, 1.0, 5.0]).reshape(3, 1, 1) + torch.rand(3, 9, 2)

    def pool(edges):
        return op(x, boundaries=[edges], overlapping=overlapping)

    with keras_pooling.use_engine(name):
        (y,) = torch.func.vmap(pool)(torch.tensor([edges], dtype=torch.int32))
    assert y.shape == (3, len(edges) - 1, 2)
    assert ((y >= x.amin(1, True) - 1e-5) & (y <= x.amax(1, True) + 1e-5)).all()


@on_every_engine
@seeded
@given(unpool_cases("max_unpool"), st.sampled_from([-(2**31), -1, 2**20, 2**31 - 1]))
def test_indices_that_cannot_be_checked_are_dropped(name, case, stray):
    case.others[0].flat[::3] = stray
    dy = np.resize(case.dy, case.expected().values.shape).astype("float32")

    def mapped(x, indices):
        return TORCH.module.func.vmap(case)(x[None], indices[None])[0]

    with keras_pooling.use_engine(name):
        (y,), dx = TORCH.vjp(mapped, dy, case.x, *case.others)
    conformance.agree(case, y, case.expected().values, 1e-4)
    conformance.agree(case, dx, case.expected().gradient(dy))


@settings(seeded, max_examples=300)
@given(st.data(), st.integers(1, 3000), st.integers(0, 2**31 - 1), st.booleans())
def test_drawn_edges_cover_the_axis_in_near_equal_steps(data, n, seed, pseudo_random):
    m = data.draw(st.integers(1, n))
    (edges,) = ops.fractional_boundaries(n, m, pseudo_random=pseudo_random, seed=seed)
    assert (len(edges), edges[0], edges[-1]) == (m + 1, 0, n)
    assert set(np.diff(edges)) <= {n // m, n // m + 1}
