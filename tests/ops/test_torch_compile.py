"""`torch.compile(fullgraph=True)` raises at a graph break."""

import numpy as np
import pytest
import torch

from keras_pooling import ops, use_engine
from tests import spies
from tests.conformance import OPS, Case, agree, check, data, random_cases
from tests.frameworks import Torch

X = data(np.random.default_rng(0), (2, 9, 8, 3), "float32")


@pytest.fixture(autouse=True)
def no_earlier_graphs():
    torch.compiler.reset()


def compiled(function, **options):
    return torch.compile(function, fullgraph=True, backend="aot_eager", **options)


class Compiled(Torch):
    def call(self, function, *arrays):
        return super().call(compiled(function) if isinstance(function, Case) else function, *arrays)

    def vjp(self, function, *arrays):
        return super().vjp(compiled(function), *arrays)

    def pull(self, function, x, dy):
        results = function(x.requires_grad_())
        return results, torch.autograd.grad(results[0], x, dy)[0]


@pytest.mark.each_value(1)
@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize(("name", "seed"), [("auto", 50), ("portable", 51)])
def test_an_op_is_one_graph(op, name, seed):
    with use_engine(name):
        check(random_cases(seed, 1, ops=[op])[0], Compiled())


def test_a_seed_tensor_gives_fresh_regions_without_recompiling():
    pool = compiled(lambda x, seed: ops.fractional_max_pool(x, 1.5, seed=seed, per_sample=True))
    with torch._dynamo.config.patch(error_on_recompile=True):
        for draw in range(3):
            wanted = ops.fractional_max_pool(X, 1.5, seed=(4, draw), per_sample=True)
            agree(draw, pool(torch.tensor(X), torch.tensor([4, draw])).numpy(), wanted)


@pytest.mark.slow_except("fractional")
@pytest.mark.parametrize(
    "pool",
    [
        lambda x: ops.max_pool(x, 3, 2, "same"),
        lambda x: ops.fractional_average_pool(x, 1.5, seed=0),
        lambda x: ops.adaptive_average_pool(x, 2),
    ],
    ids=["regular", "fractional", "adaptive"],
)
def test_a_second_shape(pool):
    function = compiled(pool)
    for x in (X, np.tile(X, (2, 1, 1, 1))[:, :7, :5].copy()):
        agree(x.shape, function(torch.tensor(x)).numpy(), pool(x), 1e-6)


def test_no_seed_is_refused():
    with pytest.raises(Exception, match="`seed` is needed in a traced function"):
        compiled(lambda x: ops.fractional_max_pool(x, 1.5))(torch.tensor(X))


@pytest.mark.parametrize(
    ("op", "wanted"), [(ops.max_pool, [0, 1, 1, 0]), (ops.average_pool, [0.5] * 4)]
)
def test_a_compiled_function_may_run_the_backward_pass_of_the_kernels(op, wanted):
    x = torch.tensor([1.0, 5.0, 3.0, 3.0]).reshape(1, 4, 1).requires_grad_()
    torch.compile(lambda y: y.sum().backward(), backend="eager")(op(x, 2))
    assert x.grad.ravel().tolist() == wanted


@pytest.mark.slow
def test_a_small_model_runs_the_kernels_under_inductor():
    torch.manual_seed(0)
    convolution = torch.nn.Conv2d(3, 8, 2).to(memory_format=torch.channels_last)

    def model(x, seed):
        y = ops.max_pool(convolution(x), 3, 1, "same", "channels_first").permute(0, 2, 3, 1)
        y = ops.fractional_max_pool(y, 1.3, overlapping=True, seed=seed)
        return ops.lp_pool(ops.average_pool(y, 2, 1), 2).sum()

    def results(function):
        loss = function(torch.tensor(X).permute(0, 3, 1, 2), torch.tensor([4, 1]))
        return [loss, *torch.autograd.grad(loss, convolution.weight)]

    with use_engine("numpy"):
        wanted = results(model)
    noted = []
    with spies.kernel_runs(lambda primitive: noted.append(primitive.name)):
        torch.testing.assert_close(results(torch.compile(model, fullgraph=True)), wanted)
    backward = ["NORM_GRADIENT", "SUM_TRANSPOSE", "SCATTER_ADD", "SCATTER_ADD"]
    assert noted == ["ARGMAX", "ARGMAX", "SUM", "NORM", *backward]


@pytest.mark.slow
def test_inductor_compiles_tables_and_the_sampler_at_dynamic_sizes():
    def model(x):
        drawn = ops.fractional_average_pool(x.detach(), output_size=4, seed=1)
        return ops.max_pool(x, 300, padding="same"), drawn

    def results(function, x):
        y, drawn = function(x)
        return [y, drawn, *torch.autograd.grad(y, x, y)]

    compiled = torch.compile(model, dynamic=True, fullgraph=True)
    for size in 650, 1001:
        x = torch.randn(2, size, 3, generator=torch.Generator().manual_seed(0), requires_grad=True)
        with use_engine("numpy"):
            wanted = results(model, x)
        with use_engine("portable"):
            torch.testing.assert_close(results(compiled, x), wanted)
