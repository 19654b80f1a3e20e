"""LiteRT exports, converted with built-in ops alone and run in its interpreter."""

import numpy as np
import pytest

from tests.keras.export import zoo
from tests.keras.export.runtimes import LiteRT


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    model = zoo.every_kind()
    return model, LiteRT(tmp_path_factory.mktemp("litert"), model)


@pytest.mark.parametrize("count", [1, 3])
def test_every_kind_matches_at_any_batch_size(exported, count):
    model, run = exported
    inputs = zoo.batch(count)
    zoo.assert_matches(run(inputs), model, inputs)


def test_nan_and_infinity_leave_the_finite_samples_alone(exported):
    model, run = exported
    zoo.assert_finite_sample_matches(run, model)


@pytest.mark.parametrize("rank", [1, 2])
def test_ordinary_pooling_is_one_op(rank, tmp_path):
    model, inputs = zoo.ordinary(rank), zoo.with_nans(rank)
    run, wanted = LiteRT(tmp_path, model), zoo.expected(model, inputs)
    ops = sorted(op for op in run.ops if op not in ("EXPAND_DIMS", "RESHAPE"))
    assert ops == ["AVERAGE_POOL_2D", "MAX_POOL_2D"]
    for y, name in zip(run(inputs), sorted(wanted), strict=True):
        np.testing.assert_allclose(y[..., 3], wanted[name][..., 3], atol=1e-6)
