"""An export never changes what a function of the user's later computes in Python."""

import jax
import jax2onnx
import numpy as np
import onnxruntime
import pytest
import tensorflow as tf
import tf2onnx

from keras_pooling import explain, ops
from keras_pooling.ops.core import probing
from tests.conformance import nan, signal

X, SPEC = signal([1, nan, nan, 5, 2, 3]), tf.TensorSpec((1, 6, 1), name="x")


def pool(x):
    return ops.max_pool(x, 2)


def check_keeps_nan(function):
    np.testing.assert_array_equal(np.ravel(function(X)), [nan, nan, 3])


def in_onnx_runtime(model, x):
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return session.run(None, {session.get_inputs()[0].name: x})[0].ravel()


def test_a_function_that_was_handed_to_tf2onnx():
    function = tf.function(pool, input_signature=[SPEC])
    model, _ = tf2onnx.convert.from_function(function, [SPEC])
    check_keeps_nan(function)
    assert in_onnx_runtime(model, np.nan_to_num(X)).tolist() == [1, 5, 3]


@pytest.mark.parametrize(
    ("op", "wanted"), [(ops.max_pool, [1, 5, 3]), (ops.average_pool, [1, 5, 2.5])]
)
def test_pythons_form_still_skips_nan_once_it_is_converted(op, wanted):
    function = tf.function(lambda x: op(x, 2, propagate_nans=False))
    model, _ = tf2onnx.convert.from_function(function, [SPEC])
    assert in_onnx_runtime(model, X).tolist() == wanted


@pytest.mark.parametrize("is_nested", [False, True])
def test_a_jitted_function_that_was_handed_to_jax2onnx(is_nested):
    function = jax.jit(lambda x: pool(x))
    model = jax2onnx.to_onnx((lambda x: function(x) + 0) if is_nested else function, [X.shape])
    check_keeps_nan(function)
    assert in_onnx_runtime(model, np.nan_to_num(X)).tolist() == [1, 5, 3]


def test_the_kernels_still_serve_if_an_export_was_the_first_call():
    probing.obstacle.cache_clear()
    jax2onnx.to_onnx(lambda x: pool(x), [X.shape])
    assert explain(jax.numpy.asarray(X)).startswith("numba")
