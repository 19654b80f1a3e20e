"""`torch_nn`, against the installed torch."""

import inspect
import re

import jax
import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf
import torch
from torch.nn import functional

from keras_pooling import use_engine
from keras_pooling.compat import torch_nn
from keras_pooling.ops.inputs import entry
from tests.frameworks import EAGER, GRAPH, JIT, NUMPY, ROUTES, TORCH, XLA


def data(*shape, dtype="float32", rank=None):
    """An input full of ties, and its `_random_samples`."""
    rng, rank = np.random.default_rng(shape), rank or len(shape) - 2
    lead = (1, *shape[:-rank])[-2:]
    return rng.integers(-4, 4, shape).astype(dtype), rng.random((*lead, rank)).astype(dtype)


def bound(module, rank, *arguments, **options):
    function = getattr(module, f"fractional_max_pool{rank}d")
    return lambda x, u: function(x, *arguments, **options, return_indices=True, _random_samples=u)


def same(ours, theirs):
    assert len(ours) > 0
    for a, b in zip(ours, theirs, strict=True):
        np.testing.assert_array_equal(a, b)


@pytest.mark.parametrize("name", torch_nn.__all__)
def test_signatures_are_torchs(name):
    def parameters(function):
        return [(p.name, p.default) for p in inspect.signature(function).parameters.values()]

    assert parameters(getattr(torch_nn, name)) == parameters(getattr(functional, f"_{name}"))


@pytest.mark.parametrize("rank", [2, 3])
@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", ml_dtypes.bfloat16])
def test_the_same_samples_give_torchs_result(rank, dtype):
    rng = np.random.default_rng(rank)
    for case in range(40):
        sizes, kernel = rng.integers(5, 60 if rank == 2 else 14, rank), rng.integers(1, 5, rank)
        lengths = rng.integers(1, sizes - kernel + 1 + (rank == 2))
        x, u = data(*(2, 3)[case % 2 :], *sizes, dtype=dtype, rank=rank)
        arguments = rank, kernel.tolist(), lengths.tolist()
        with use_engine("auto" if dtype == "float32" else "numpy"):
            y, indices = NUMPY.call(bound(torch_nn, *arguments), x, u)
        assert (y.dtype, indices.dtype) == (x.dtype, np.int64)
        same((y, indices), TORCH.call(bound(functional, *arguments), x, u))


@pytest.mark.parametrize("rank", [2, 3])
def test_output_ratio_and_spare_samples(rank):
    x, u = data(3, 2, *(10, 13, 9)[:rank])
    ratio = (0.7, 0.5, 0.61)[:rank]
    theirs = TORCH.call(bound(functional, rank, 2, output_ratio=ratio), x[:2], u)
    same(NUMPY.call(bound(torch_nn, rank, 2, output_ratio=ratio), x[:2], u), theirs)


@pytest.mark.parametrize(("adapter", "engine"), [r for r in ROUTES if r[0] != NUMPY], ids=str)
def test_every_route_gives_torchs_values_and_gradient(adapter, engine):
    x, u = data(2, 3, 11, 9)
    dy, _ = data(2, 3, 7, 4)
    expected, slope = TORCH.vjp(bound(functional, 2, (3, 2), (7, 4)), dy, x, u)
    with use_engine(engine):
        results, gradient = adapter.vjp(bound(torch_nn, 2, (3, 2), (7, 4)), dy, x, u)
    same((*results, gradient), (*expected, slope))


@pytest.mark.parametrize("adapter", [GRAPH, XLA, JIT], ids=repr)
@pytest.mark.parametrize("dtype", ["float32", "float16", ml_dtypes.bfloat16])
def test_compilers_round_as_torch_does(adapter, dtype):
    x, u = data(4, 50, 3, 3, 61, dtype=dtype)
    arguments = 3, (1, 2, 2), (2, 1, 43)
    with use_engine("portable"):
        ours = adapter.call(bound(torch_nn, *arguments), x, u)
    same(ours, TORCH.call(bound(functional, *arguments), x, u))


def test_second_derivatives():
    x = torch.randn(1, 2, 6, 5, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    _, u = data(1, 2, 6, 5)
    pool = bound(torch_nn, 2, 2, (4, 3))
    with use_engine("numpy"):
        assert torch.autograd.gradgradcheck(lambda x: pool(x, u)[0] ** 2, x.requires_grad_())


def test_one_graph_serves_all_sizes():
    signature = [tf.TensorSpec((None,) * 4), tf.TensorSpec((None, None, 2))]
    ours, theirs = (bound(m, 2, 2, output_ratio=(0.7, 0.6)) for m in (torch_nn, functional))
    graph = tf.function(ours, signature, autograph=False)
    for x, u in (data(2, 3, 11, 9), data(1, 2, 20, 31)):
        same(graph(x, u), TORCH.call(theirs, x, u))
    for misfits in ((x[..., :1], u), (x, u[:0]), (x, u[:, :1])):
        with pytest.raises(tf.errors.InvalidArgumentError):
            graph(*misfits)


def test_vmap_and_compile():
    x, u = data(2, 3, 11, 9)
    ours, theirs = (bound(module, 2, 2, 6) for module in (torch_nn, functional))
    expected = TORCH.call(theirs, x, u)
    same(TORCH.call(torch.compile(ours, backend="aot_eager", fullgraph=True), x, u), expected)
    same(TORCH.call(torch.vmap(ours), x, u[:, None]), expected)
    same(JIT.call(jax.vmap(ours), x, u[:, None]), expected)


def test_torchs_generator_gives_torchs_draw():
    x = TORCH.tensor(data(2, 3, 11, 9)[0])
    with torch.random.fork_rng():
        torch.manual_seed(3)
        theirs = functional.fractional_max_pool2d(x, 2, 6)
        torch.manual_seed(3)
        assert torch.equal(torch_nn.fractional_max_pool2d(x, 2, 6), theirs)


@pytest.mark.parametrize("adapter", [*EAGER, GRAPH, XLA], ids=repr)
def test_unseeded_draws_differ_by_call_sample_and_channel(adapter):
    pool = adapter.compiled(lambda x: bound(torch_nn, 2, 2, 29)(x, None)[1])
    x = adapter.tensor(np.zeros((8, 8, 41, 41), "float32"))
    draws = np.stack([adapter.array(pool(x)) for _ in range(2)])
    assert all(np.ptp(draws, axis).any() for axis in range(3))


@pytest.mark.parametrize("dtype", ["float32", "float16", ml_dtypes.bfloat16])
def test_listings_are_legal_for_samples_that_cannot_be_checked(monkeypatch, dtype):
    def listings(source, axes, listings, return_indices):
        found.extend(listings)
        return source.x[:, :3, :50_000]

    def traced(x, u):
        torch_nn.fractional_max_pool2d(x, 2, (3, 50_000), _random_samples=u)
        return found

    found = []
    monkeypatch.setattr(entry.Input, "maximum", listings)
    wild = [np.nan, np.inf, -np.inf, -3.5, 6e4, 1, 0, 0.999]
    u = np.array([wild, wild[::-1]]).T[None].astype(dtype)
    tables = JIT.call(traced, np.zeros((1, 8, 7, 70_001), dtype), u)
    for table, size in zip(tables, (7, 70_001), strict=True):
        start, count = table[:, 0], table[:, 1]
        assert table.dtype == np.int32 and (count == 2).all()
        assert start.min() >= 0 and start.max() == size - 2 and np.diff(start).min() >= 0


@pytest.mark.parametrize("adapter", EAGER, ids=repr)
@pytest.mark.parametrize("lead", [(0, 3), (2, 0)])
def test_empty_input(adapter, lead):
    pool, (x, u) = bound(torch_nn, 2, 2, 4), data(*lead, 7, 7)
    assert [part.shape for part in adapter.call(pool, x, u)] == [(*lead, 4, 4)] * 2
    if adapter.differentiable:
        assert adapter.vjp(pool, x[..., :4, :4], x, u)[1].shape == x.shape


@pytest.mark.parametrize(
    ("change", "received"),
    [
        ({"kernel_size": 0}, "kernel_size=0"),
        ({"kernel_size": (2, 2, 2)}, "kernel_size=(2, 2, 2)"),
        ({"kernel_size": 4}, "kernel_size=4"),
        ({"output_size": 0}, "output_size=0"),
        ({"output_size": None}, "output_size=None"),
        ({"output_size": None, "output_ratio": 0.1}, "output_ratio=0.1"),
        ({"output_size": None, "output_ratio": float("nan")}, "output_ratio=nan"),
        ({"output_size": None, "output_ratio": 1.5}, "output_ratio=1.5"),
        ({"_random_samples": np.zeros((1, 3, 2))}, "_random_samples.shape=(1, 3, 2)"),
        ({"_random_samples": np.zeros((2, 1, 2))}, "_random_samples.shape=(2, 1, 2)"),
        ({"_random_samples": np.zeros((2, 3, 3))}, "_random_samples.shape=(2, 3, 3)"),
        ({"_random_samples": np.zeros((3, 2))}, "_random_samples.shape=(3, 2)"),
        ({"_random_samples": np.full((2, 3, 2), -0.5)}, "_random_samples=-0.5"),
        ({"_random_samples": np.full((2, 3, 2), np.nan)}, "_random_samples=nan"),
    ],
)
def test_refusals(change, received):
    x, u = data(2, 3, 6, 6)
    arguments = {"kernel_size": 2, "output_size": 4, "_random_samples": u, **change}
    for adapter in (*EAGER, JIT):
        with pytest.raises(ValueError, match=f"(?m)Received: {re.escape(received)}$"):
            adapter.call(lambda x: torch_nn.fractional_max_pool2d(x, **arguments), x)


def test_other_refusals():
    x, _ = data(2, 3, 6, 6)
    with pytest.raises(ValueError, match=r"input\.shape=\(6, 6\)"):
        torch_nn.fractional_max_pool2d(x[0, 0], 2, 4)
    with pytest.raises(ValueError, match="_random_samples=None"):
        JIT.call(lambda x: torch_nn.fractional_max_pool2d(x, 2, 4), x)
