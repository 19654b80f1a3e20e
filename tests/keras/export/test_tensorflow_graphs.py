"""What only TensorFlow's exports do: gradients, unknown sizes, and refusing a kernel."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from keras_pooling import layers, ops, use_engine
from tests.keras.export import zoo
from tests.keras.export.runtimes import Onnx


def gradients(function, inputs):
    inputs = [tf.constant(x) for x in inputs]
    with tf.GradientTape() as tape:
        tape.watch(inputs)
        outputs = tf.nest.flatten(function(inputs))
        loss = sum(tf.reduce_sum(y * zoo.sample(y.shape, i)) for i, y in enumerate(outputs))
    return [tf.convert_to_tensor(g).numpy() for g in tape.gradient(loss, inputs)]


def test_loaded_export_has_the_gradient_of_the_model_ties_included(tmp_path):
    image, volume = (keras.Input((*[None] * rank, zoo.CHANNELS)) for rank in (2, 3))
    outputs = [
        layers.FractionalMaxPooling2D(1.4, pseudo_random=True, overlapping=True, seed=1)(image),
        layers.AveragePooling2D(2, 2, 1, dilation_rate=2)(image),
        layers.ChannelMaxPooling(2)(layers.MaxPooling3D(2)(volume)),
    ]
    model = keras.Model([image, volume], outputs)
    model.export(tmp_path, verbose=False)
    loaded = tf.saved_model.load(tmp_path)
    inputs = zoo.batch(2, {rank: zoo.SIZES[rank] for rank in (2, 3)})
    with use_engine("numpy"):
        wanted = gradients(model, inputs)
    for actual, gradient in zip(gradients(loaded.serve, inputs), wanted, strict=True):
        np.testing.assert_allclose(actual, gradient, 1e-5, 1e-5)


def test_graph_with_a_callback_is_not_saved_and_the_remedy_works(tmp_path):
    x = zoo.sample((2, 6, 6, 2))
    model = keras.Sequential([keras.Input(x.shape[1:]), layers.MaxPooling2D(3, 2)])

    def export():
        archive = keras.export.ExportArchive()
        archive.track(model)
        archive.add_endpoint("train", lambda x: model(x, training=True), [tf.TensorSpec(x.shape)])
        archive.write_out(tmp_path, verbose=False)

    with pytest.raises(ValueError, match=r"training=False.*use_engine\('portable'\)"):
        export()
    with use_engine("portable"):
        export()
    np.testing.assert_array_equal(tf.saved_model.load(tmp_path).train(x), model(x))


def test_functions_of_the_users_are_saved_after_predict_has_used_the_kernels(tmp_path):
    class Compiled(keras.Layer):
        @tf.function
        def call(self, x):
            return ops.max_pool(x, 2)

    x = zoo.sample((2, 8, 8, 2))
    model = keras.Sequential([keras.Input(x.shape[1:]), layers.MaxPooling2D(3, 1), Compiled()])
    wanted = model.predict(x, verbose=0)
    archive = keras.export.ExportArchive()
    archive.track(model)
    archive.add_endpoint("serve", model.predict_step, [tf.TensorSpec((None, *x.shape[1:]))])
    archive.write_out(tmp_path, verbose=False)
    np.testing.assert_array_equal(tf.saved_model.load(tmp_path).serve(x), wanted)


@pytest.mark.slow
def test_onnx_draws_the_regions_of_every_seed_at_an_unknown_size(tmp_path):
    x = keras.Input((None, 1))
    pools = [layers.FractionalMaxPooling1D(1.6, seed=seed, inference="drawn") for seed in range(4)]
    model = keras.Model(x, [pool(x) for pool in pools])
    ramps = [np.arange(size, dtype="float32").reshape(1, size, 1) for size in (13, 5000)]
    model(ramps[0])
    run = Onnx(tmp_path, model)
    for ramp in ramps:
        for seed, y in enumerate(run([ramp])):
            np.testing.assert_array_equal(y, ops.fractional_max_pool(ramp, 1.6, seed=seed))
