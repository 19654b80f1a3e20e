"""LiteRT exports, converted with built-in ops alone and run in its interpreter."""

import numpy as np
import pytest

from tests.keras.export import zoo
from tests.keras.export.runtimes import LiteRT


@pytest.mark.parametrize("rank", [1, 2])
def test_ordinary_pooling_is_one_op(rank, tmp_path):
    model, inputs = zoo.ordinary(rank), zoo.with_nans(rank)
    run, wanted = LiteRT(tmp_path, model), zoo.expected(model, inputs)
    ops = sorted(op for op in run.ops if op not in ("EXPAND_DIMS", "RESHAPE"))
    assert ops == ["AVERAGE_POOL_2D", "MAX_POOL_2D"]
    for y, name in zip(run(inputs), sorted(wanted), strict=True):
        np.testing.assert_allclose(y[..., 3], wanted[name][..., 3], atol=1e-6)
