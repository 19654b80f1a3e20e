"""On a GPU without CuPy, the host follows a layer's generator and draws its regions."""

from unittest import mock

import keras
import numpy as np
import pytest
import torch

from benchmarks.counts import cases, eager_torch
from keras_pooling import layers, ops, use_engine
from keras_pooling.ops.backends.torch import constants, context
from keras_pooling.ops.core import caching
from keras_pooling.ops.core.context import Context
from tests import reference
from tests.conformance import agree, data

X = data(np.random.default_rng(0), (3, 23, 17, 2), "float32")


@pytest.fixture(autouse=True)
def on_a_gpu():
    with eager_torch.as_on_a_gpu(), use_engine("portable"):
        yield


def check_step(layer, seed, values=X):
    """One training step must have the regions of `seed`."""
    options = {**layer._arguments(), "seed": seed}
    options.pop("propagate_nans")
    wanted = getattr(reference, layer._op.__name__)(values, **options)
    x = torch.tensor(values, requires_grad=True)
    y = layer(x, training=True)
    y = y[0] if layer.return_indices else y
    y.backward(y.detach())
    agree(seed, y.detach().numpy(), wanted.values, 1e-5)
    agree(seed, x.grad.numpy(), wanted.gradient(wanted.values), 1e-4)


def warm(kind=layers.FractionalMaxPooling2D, **options):
    layer = kind(1.41, seed=7, **options)
    for draw in range(3):
        check_step(layer, (7, draw))
    return layer


@pytest.mark.parametrize("data_format", ["channels_last", "channels_first"])
@pytest.mark.parametrize("per_sample", [False, True])
@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("kind", ["Max", "Average"])
def test_steps_have_the_draws_of_the_seed(kind, rank, per_sample, data_format):
    values = data(np.random.default_rng(0), (3, 5, 9, 7, 6)[: rank + 2], "float32")
    options = {"overlapping": rank != 1, "pseudo_random": rank == 3, "per_sample": per_sample}
    make = getattr(layers, f"Fractional{kind}Pooling{rank}D")
    layer = make(1.41, seed=7, data_format=data_format, **options)
    layer.seed_generator.state.assign([7, 125])  # the host draws up to 128 steps at once
    for draw in range(125, 130):
        check_step(layer, (7, draw), values)
    assert layer.seed_generator.state.numpy().tolist() == [7, 130]


def test_indices_and_other_batch_sizes():
    warm(return_indices=True)
    layer = warm(per_sample=True)
    for draw, batch in enumerate([2, 2, 1, 1, 3], 3):
        check_step(layer, (7, draw), X[:batch])


def test_a_generator_that_is_assigned_or_restored_is_read_again():
    layer = warm()
    model = keras.Sequential([keras.Input(X.shape[1:]), layer])
    saved = {name: value.clone() for name, value in model.state_dict().items()}
    layer.seed_generator.state.assign([9, 40])
    check_step(layer, (9, 40))
    model.load_state_dict(saved)
    check_step(layer, (7, 3))
    layer.seed_generator.next()
    check_step(layer, (7, 5))
    layer.seed_generator.state.value.data = torch.tensor([4, 1], dtype=torch.int32)
    check_step(layer, (4, 1))
    layer.seed = 11
    check_step(layer, (11, 0))


def test_a_stateless_step_leaves_the_generator_alone():
    layer = warm()
    state = [torch.tensor([5, 8], dtype=torch.int32)]
    for draw in 8, 9:
        y, state = layer.stateless_call([], state, torch.tensor(X), training=True)
        np.testing.assert_array_equal(y, reference.fractional_max_pool(X, 1.41, seed=(5, draw))[0])
    check_step(layer, (7, 3))


@pytest.mark.parametrize("kind", [layers.FractionalMaxPooling2D, layers.FractionalAveragePooling2D])
def test_a_captured_step_draws_on_the_device_and_so_does_every_later_one(kind):
    caching._kept.clear()
    layer = warm(kind, overlapping=True)
    refuse = mock.Mock(side_effect=AssertionError("a graph can neither upload nor read"))
    with (
        mock.patch.object(constants, "is_capturing", lambda: True),
        mock.patch.object(constants, "upload", refuse),
        mock.patch.object(np, "frombuffer", refuse),  # with which a constant is uploaded
        mock.patch.object(torch.Tensor, "tolist", refuse),
    ):
        layer(torch.tensor(X, requires_grad=True), training=True).sum().backward()
    layer.seed_generator.state.value.data[1] += 10  # replays, which torch does not count as writes
    check_step(layer, (7, 14))
    layer.seed_generator.state.value.data[1] += 10
    check_step(layer, (7, 25))


def test_a_graph_refuses_a_generator_that_it_could_not_advance():
    on_the_cpu = mock.patch.object(context, "_eager", lambda *_: Context("torch"))
    capturing = mock.patch.object(constants, "is_capturing", lambda: True)
    with on_the_cpu, capturing, pytest.raises(RuntimeError, match="would repeat one draw"):
        layers.FractionalMaxPooling2D(1.41)(torch.tensor(X), training=True)


def test_an_op_follows_a_generator_too():
    generator = keras.random.SeedGenerator(3)
    for draw in range(3):
        y = ops.fractional_max_pool(torch.tensor(X), 1.41, seed=generator)
        np.testing.assert_array_equal(y, reference.fractional_max_pool(X, 1.41, seed=(3, draw))[0])


@pytest.mark.parametrize("case", cases.FRACTIONAL, ids=lambda case: case.name)
def test_a_warm_step_takes_few_launches_and_no_wait(case):
    found = eager_torch.count(case.ours(), (2, 20, 20, 3), case.dtype, True)
    assert found.launches <= 20 and found.waits == 0
