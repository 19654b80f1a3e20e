"""Full-int8 LiteRT, and OpenVINO, from TensorFlow."""

import os
import subprocess
import sys

import keras
import numpy as np
import pytest

from keras_pooling import layers, to_keras
from tests.keras.export import zoo
from tests.keras.export.runtimes import Int8
from tests.keras.export.test_deployment import KINDS, X, assert_near, deployable


@pytest.mark.parametrize("kind", KINDS)
def test_litert_is_one_graph_of_integers(kind):
    model, wanted = deployable(kind)
    run = Int8(model, X)
    assert run.subgraphs == 1
    assert "int8" in run.types and not any("float" in name for name in run.types)
    assert_near(run(X), wanted, 0.05)


@pytest.mark.slow
def test_the_demo_loses_under_a_point_in_int8():
    from examples import demo

    x_train, x_test, y_train, y_test = demo.digits()
    keras.utils.set_random_seed(0)
    model = demo.network(layers.FractionalMaxPooling2D)
    demo.train(model, x_train, y_train)
    predictions = model.predict(x_test, verbose=0), Int8(to_keras(model), x_train[:200])(x_test)
    floats, integers = (np.mean(y.argmax(-1) == y_test) for y in predictions)
    assert floats > 0.95 and floats - integers < 0.01


def test_quantising_moves_an_unpooled_value_only_where_it_makes_a_tie():
    x = keras.Input((8, 8, 2))
    pooled = layers.MaxPooling2D(2, return_indices=True)(x)
    model = keras.Model(x, layers.MaxUnpooling2D()([*pooled, x]))
    images = X[:, :8, :8, :2]
    run = Int8(to_keras(model), images)
    y, rounded = run(images), run.rounded(images)
    assert abs(y - zoo.host(model(images))).max() > 0.5
    assert_near(y, zoo.host(model(rounded)), 0.01)


ON_OPENVINO = """
import keras, keras_pooling, numpy as np
model, x = keras.saving.load_model("model.keras"), np.load("x.npy")
np.save("y.npy", keras_pooling.to_keras(model).predict(x, verbose=0))
try:
    model.predict(x, verbose=0)
except TypeError as error:
    print(error)
"""


@pytest.mark.slow
def test_openvino_runs_the_twin_and_the_error_points_to_it(tmp_path):
    model, wanted = deployable("default")
    model.save(tmp_path / "model.keras")
    np.save(tmp_path / "x.npy", X)
    # OpenVINO sends no usage statistics where `CI` is set.
    env = {**os.environ, "KERAS_BACKEND": "openvino", "CI": "true"}
    said = subprocess.check_output([sys.executable, "-c", ON_OPENVINO], cwd=tmp_path, env=env)
    assert b"keras_pooling.to_keras(model)" in said
    assert_near(np.load(tmp_path / "y.npy"), wanted, 0.02)  # it may compute in bfloat16
