"""ONNX exports from JAX, through jax2onnx."""

import keras

from keras_pooling import layers
from tests.keras.export import zoo
from tests.keras.export.runtimes import Onnx


def test_regular_and_fractional_pooling_match_at_any_batch_size(tmp_path):
    x = keras.Input((*zoo.SIZES[2], zoo.CHANNELS))
    pools = {
        "max": layers.MaxPooling2D(3, 2, "same"),
        "average": layers.AveragePooling2D(2),
        "fractional_max": layers.FractionalMaxPooling2D(1.4, overlapping=True),
        "fractional_average": layers.FractionalAveragePooling2D(1.7, seed=3),
    }
    model = keras.Model([x], {name: pool(x) for name, pool in pools.items()})
    zoo.expected(model, zoo.batch(1, {2: zoo.SIZES[2]}))  # Keras exports only a called model
    run = Onnx(tmp_path, model)
    for count in 1, 3:
        inputs = zoo.batch(count, {2: zoo.SIZES[2]})
        zoo.assert_matches(run(inputs), model, inputs)
