"""The layers as attributes of a plain `torch.nn.Module`."""

import keras
import numpy as np
import pytest
import torch

from keras_pooling import layers
from tests.keras.catalogue import tied

X = torch.tensor(abs(tied((2, 23, 3))))


class Plain(torch.nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.linear = torch.nn.Linear(3, 3)
        self.pool = layers.FractionalMaxPooling1D(1.5, **options)
        self.head = layers.GeneralizedMeanPooling1D()

    def forward(self, x):
        return self.head(self.pool(self.linear(x), training=self.training))


@pytest.fixture(autouse=True)
def seeded():
    keras.utils.set_random_seed(0)


def test_the_exponent_is_a_parameter_and_trains():
    module = Plain().requires_grad_()
    optimizer = torch.optim.SGD(module.parameters(), 1.0)
    module(X).sum().backward()
    optimizer.step()
    assert len(list(module.parameters())) == 3 and module.head.p.numpy() < 2.9


@pytest.mark.parametrize("seed", [None, 9])
def test_a_state_dict_restores_the_regions_and_the_exponent(seed):
    saved, rebuilt = Plain(seed=seed, inference=seed and "drawn").eval(), Plain().eval()
    rebuilt.load_state_dict(Plain(seed=4, inference="drawn").state_dict())
    saved.head.p.assign(5)
    assert rebuilt.pool.seed == 4
    keys = ["linear.weight", "linear.bias", "pool.seed", "head.exponent"]
    assert list(saved.state_dict()) == list(rebuilt.state_dict()) == keys
    rebuilt.load_state_dict(saved.state_dict())
    assert rebuilt.pool.get_config()["seed"] == saved.pool.seed
    assert torch.equal(rebuilt(X), saved(X))


def test_a_state_dict_without_our_keys_loads_strictly():
    module = Plain()
    seed, old = module.pool.seed, torch.nn.ModuleDict({"linear": torch.nn.Linear(3, 3)})
    module.load_state_dict(old.state_dict(), strict=True)
    assert (module.pool.seed, module.head.p.numpy()) == (seed, 3)
    assert torch.equal(module.linear.weight, old.linear.weight)


def test_a_given_seed_is_kept_with_a_warning():
    module = Plain(seed=5)
    with pytest.warns(UserWarning, match="keeps the `seed`"):
        module.load_state_dict(Plain(seed=9, inference="drawn").state_dict())
    assert module.pool.seed == 5


def test_passing_the_modules_flag_draws_in_training_alone():
    module = Plain()
    draws = [len({module.train(flag)(X).sum().item() for _ in range(3)}) for flag in (True, False)]
    assert draws == [3, 1]


def test_an_export_has_the_restored_seed_as_a_constant():
    saved, rebuilt = Plain(seed=9, inference="drawn").eval(), Plain().eval()
    rebuilt.load_state_dict(saved.state_dict())
    given = Plain(seed=saved.pool.seed, inference="drawn").eval()
    program, with_a_given_seed = (torch.export.export(each, (X,)) for each in (rebuilt, given))
    assert len(program.graph.nodes) == len(with_a_given_seed.graph.nodes)
    for pool in program.module(), torch.func.functionalize(rebuilt):
        np.testing.assert_allclose(pool(X).detach(), saved(X).detach(), 1e-5)
