"""Files whose sizes are open, on the windows and boxes that are hardest for a runtime."""

import keras
import numpy as np
import pytest

from keras_pooling import layers
from tests.keras.export import runtimes, zoo

BACKEND = keras.backend.backend()
SAME = {"padding": "same"}


@pytest.mark.each_value(1)
@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (layers.MaxPooling2D((2, 1), 2, **SAME), (None, 24, 2)),
        (layers.AveragePooling2D((2, 1), 3, **SAME), (None, 24, 2)),
        (layers.LpPooling1D(2, 1, **SAME, dilation_rate=2), (None, 2)),
        (layers.MaxPooling1D(2, 1, **SAME, dilation_rate=3), (None, 2)),
        (layers.AveragePooling1D(2, 1, 1, dilation_rate=2), (None, 2)),
        (layers.FractionalMaxPooling1D(1.5, pool_size=3), (None, 2)),
    ],
    ids=lambda value: type(value).__name__,
)
def test_onnx_runs_at_any_length(layer, shape, tmp_path):
    model = keras.Sequential([keras.Input(shape), layer])
    model(zoo.sample((1, 9, *shape[1:])))
    run = runtimes.Onnx(tmp_path, model)
    for length in 9, 16:
        x = zoo.sample((2, length, *shape[1:]))
        np.testing.assert_allclose(run([x])[0], zoo.host(model(x)), atol=1e-5)


def test_openvino_reads_the_indices_of_an_onnx_file(tmp_path, monkeypatch):
    monkeypatch.setenv("CI", "true")  # OpenVINO then sends no usage statistics
    import openvino

    x = keras.Input((6, 8, 2))
    values, indices = layers.MaxPooling2D(return_indices=True)(x)
    model = keras.Model(x, [indices, layers.MaxUnpooling2D()([values, indices, x])])
    images = zoo.sample((2, 6, 8, 2))
    wanted, path = zoo.host(model(images)), runtimes.Onnx(tmp_path, model).path
    found = openvino.Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(images)
    for number, y in enumerate(wanted):
        np.testing.assert_array_equal(found[number], y)


if BACKEND == "tensorflow":

    @pytest.mark.parametrize("ratio", [2, None])
    def test_litert_takes_no_boxes(ratio, tmp_path):
        inputs = keras.Input((6, 7, 2), name="a"), keras.Input((None, 4), name="b")
        crops = layers.ROIAlign2D(2, sampling_ratio=ratio)([*inputs])
        # LiteRT's Python interface cannot return an empty result.
        model = keras.Model([*inputs], keras.ops.sum(crops, 1))
        x = zoo.sample((2, 6, 7, 2))
        model([x, np.zeros((2, 1, 4), "float32")])
        run = runtimes.LiteRT(tmp_path, model)
        for count in 0, 3:
            boxes = np.sort(abs(zoo.sample((2, count, 4))) * 4, 2)
            np.testing.assert_allclose(run([x, boxes])[0], zoo.host(model([x, boxes])), atol=1e-5)
