"""Models and their twins in integer-only and other strict runtimes."""

import functools

import keras
import numpy as np
import pytest

from keras_pooling import layers, to_keras
from tests.keras.export import zoo
from tests.keras.export.runtimes import LiteRT, Onnx

ON_TENSORFLOW = keras.backend.backend() == "tensorflow"
X = np.random.default_rng(0).random((16, 24, 24, 3), "float32")
CONTROL_FLOW = {"If", "Loop", "IF", "WHILE"}


def network():
    """Regular, fractional, adaptive and pyramid pooling, with maxima and averages of each."""
    keras.utils.set_random_seed(0)
    stack = [
        keras.layers.Conv2D(8, 3, padding="same", activation="relu"),
        layers.MaxPooling2D(3, 1, (2, 1)),
        layers.FractionalMaxPooling2D(1.3, overlapping=True),
        layers.ChannelMaxPooling(2),
        keras.layers.Conv2D(8, 3),
        layers.FractionalAveragePooling2D(1.2),
        layers.AdaptiveMaxPooling2D(11),
        layers.AdaptiveAveragePooling2D(9),
        layers.AveragePooling2D(2, 1),
        layers.MaxPooling2D(2, 1),
        layers.SpatialPyramidPooling2D((1, 2, 3)),
        keras.layers.Dense(4),
    ]
    model = keras.Sequential([keras.Input(X.shape[1:]), *stack])
    model(X[:1])  # Keras exports only a model that has been called
    return model


@functools.cache
def deployable(kind):
    """A model to export, and what the default one predicts."""
    model = to_keras(network()) if kind == "twin" else network()
    model(X[:1])
    return model, zoo.host(network()(X))


def assert_near(actual, wanted, share):
    np.testing.assert_allclose(actual, wanted, rtol=0, atol=share * np.ptp(wanted))


KINDS = ["twin", "default"]


# On torch, Keras cannot export its own `take` to ONNX, which a twin of irregular windows holds.
@pytest.mark.parametrize("kind", KINDS if ON_TENSORFLOW else KINDS[1:])
def test_onnx_has_no_control_flow_and_is_quantised(kind, tmp_path):
    model, wanted = deployable(kind)
    run = Onnx(tmp_path, model)
    assert not CONTROL_FLOW & set(run.ops)
    assert_near(run([X])[0], wanted, 1e-5)
    from onnxruntime.quantization import QuantFormat, QuantType

    types = {"activation_type": QuantType.QUInt8, "weight_type": QuantType.QUInt8}
    run.quantised([[X]], quant_format=QuantFormat.QOperator, **types)
    assert "QLinearConv" in run.ops
    assert_near(run([X])[0], wanted, 0.05)


@pytest.mark.parametrize("runtime", [Onnx, LiteRT] if ON_TENSORFLOW else [Onnx])
def test_a_twin_exports_the_ops_of_the_keras_model(runtime, tmp_path):
    def ops(module, convert):
        stack = [
            keras.layers.Conv2D(4, 3),
            module.MaxPooling2D(),
            # On torch, Keras cannot export its own average with "same" padding.
            module.AveragePooling2D(3, 2, "same" if ON_TENSORFLOW else "valid"),
        ]
        model = convert(keras.Sequential([keras.Input(X.shape[1:]), *stack]))
        model(X[:1])
        return runtime(tmp_path, model).ops

    assert ops(layers, to_keras) == ops(keras.layers, lambda model: model)


def test_windows_that_happen_to_be_regular_are_one_op(tmp_path):
    x = keras.Input((8, 8, 3))
    pools = [
        layers.AdaptiveAveragePooling2D(2),
        layers.FractionalAveragePooling2D(boundaries=[[0, 4, 8], [0, 2, 4, 6, 8]]),
        layers.FractionalMaxPooling2D(2, overlapping=True),
    ]
    model, images = keras.Model(x, [pool(x) for pool in pools]), X[:, :8, :8]
    wanted = zoo.host(model(images))
    run = Onnx(tmp_path, model)
    assert sorted(set(run.work) - Onnx.LAYOUT) == ["AveragePool", "MaxPool"]
    assert sum("Pool" in op for op in run.ops) == 3
    for y, expected in zip(run([images]), wanted, strict=True):
        assert_near(y, expected, 1e-6)


def test_same_padding_follows_the_size_in_the_runtime(tmp_path):
    model = keras.Sequential([keras.Input((None, None, 1)), layers.AveragePooling2D(3, 2, "same")])
    x = np.arange(16, dtype="float32").reshape(1, 4, 4, 1)
    model(x)
    run = Onnx(tmp_path, model)
    assert run([x])[0].ravel().tolist() == [5, 6.5, 11, 12.5]
