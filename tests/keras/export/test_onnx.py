"""ONNX exports, in ONNX Runtime."""

import numpy as np
import pytest

from tests.keras.export import zoo
from tests.keras.export.runtimes import Onnx


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_ordinary_pooling_is_one_op_that_keeps_nan_to_its_windows(rank, tmp_path):
    model, inputs = zoo.ordinary(rank), zoo.with_nans(rank)
    wanted = zoo.expected(model, inputs)
    run = Onnx(tmp_path, model)
    assert sorted(op for op in run.ops if op not in Onnx.LAYOUT) == ["AveragePool", "MaxPool"]
    average, maximum = run(inputs)
    np.testing.assert_allclose(average, wanted["average"], atol=1e-6)
    np.testing.assert_array_equal(maximum[..., 3], wanted["max"][..., 3])
