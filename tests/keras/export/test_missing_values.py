"""`propagate_nans=False` holds in every file and twin. An export changes nothing in Python."""

import keras
import numpy as np
import pytest

from keras_pooling import layers, to_keras
from tests.conformance import nan
from tests.keras.export import runtimes, zoo

BACKEND = keras.backend.backend()
X = zoo.sample((3, 8, 4))
X[np.random.default_rng(0).random(X.shape) < 0.4] = nan
SKIPPING = {"propagate_nans": False}


def network():
    x = keras.Input(X.shape[1:])
    made = {
        "average": layers.AveragePooling1D(2, **SKIPPING),
        "channel": layers.ChannelMaxPooling(4, **SKIPPING),
        "global_average": layers.GlobalAveragePooling1D(**SKIPPING),
        "global_max": layers.GlobalMaxPooling1D(**SKIPPING),
        "max": layers.MaxPooling1D(2, **SKIPPING),
        "min": layers.MinPooling1D(3, 2, "same", **SKIPPING),
        "pyramid": layers.SpatialPyramidPooling1D((1, 3), **SKIPPING),
    }
    outputs = {name: layer(x) for name, layer in made.items()}
    pair = layers.MaxPooling1D(2, return_indices=True, **SKIPPING)(x)
    return keras.Model([x], outputs | {"with_indices": pair[0], "x_indices": pair[1]})


def check(found, wanted):
    for y, name in zip(found, sorted(wanted), strict=True):
        np.testing.assert_allclose(y, wanted[name], atol=1e-6, err_msg=name)


def test_a_twin_skips_nan():
    wanted, found = (zoo.expected(model, [X]) for model in (network(), to_keras(network())))
    assert 0 < np.isnan(wanted["max"]).mean() < np.isnan(X).mean()
    check([found[name] for name in sorted(found)], wanted)


@pytest.mark.parametrize(
    "runtime", [runtimes.Onnx, runtimes.LiteRT] if BACKEND == "tensorflow" else [runtimes.Onnx]
)
def test_a_file_skips_nan(runtime, tmp_path):
    for model in [network(), to_keras(network())][: 1 + (BACKEND == "tensorflow")]:
        wanted = zoo.expected(model, [X])
        check(runtime(tmp_path, model)([X]), wanted)


def test_a_file_gives_nan_for_the_mean_of_nothing_and_keeps_masks(tmp_path):
    x = keras.Input((6, 1))
    masked = keras.layers.Masking(9)(x)
    kinds = layers.AveragePooling1D, layers.MaxPooling1D
    model = keras.Model(x, [kind(2, **SKIPPING)(masked) for kind in kinds])
    values = np.float32([nan, nan, 9, 9, nan, -2]).reshape(1, 6, 1)
    model(values)
    average, maximum = runtimes.Onnx(tmp_path, model)([values])
    np.testing.assert_array_equal(average.ravel(), [nan, 0, -2])
    np.testing.assert_array_equal(maximum.ravel(), [nan, 0, -2])


if BACKEND == "tensorflow":
    import tensorflow as tf

    from keras_pooling import ops

    WITH_NAN = np.float32([1, nan, nan, 5]).reshape(1, 4, 1)

    @pytest.mark.parametrize("runtime", [runtimes.Onnx, runtimes.LiteRT])
    def test_a_function_inside_a_model_keeps_nan_after_an_export(runtime, tmp_path):
        spec = tf.TensorSpec((None, 4, 1))
        pool = tf.function(lambda x: ops.max_pool(x, 2), input_signature=[spec])
        model = keras.Sequential([keras.Input((4, 1)), keras.layers.Lambda(pool, (2, 1))])
        model._called = True  # calling it would trace the function before the export does
        (y,) = runtime(tmp_path, model)([np.nan_to_num(WITH_NAN)])
        assert y.ravel().tolist() == [1, 5] and np.isnan(pool(WITH_NAN)).all()

    def test_a_pipeline_that_feeds_a_calibration_is_no_part_of_the_model():
        seen = []

        def examples():
            pipeline = tf.data.Dataset.from_tensors(WITH_NAN).map(lambda x: ops.max_pool(x, 2))
            seen.extend(pipeline)
            yield [np.float32([[[1], [2]]])]

        model = keras.Sequential([keras.Input((2, 1)), layers.MaxPooling1D(2)])
        converter = tf.lite.TFLiteConverter.from_keras_model(model)
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
        converter.representative_dataset = examples
        converter.convert()
        assert seen and np.isnan(seen).all()
