"""TensorFlow's ragged rows, in the layers that reduce all steps."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from keras_pooling import layers
from tests.keras.catalogue import host, tied

KINDS = [
    layers.GlobalAveragePooling1D,
    layers.GlobalMaxPooling1D,
    layers.GeneralizedMeanPooling1D,
    layers.SpatialPyramidPooling1D,
]
ROWS = [tied((length, 3), length) - 3 for length in (5, 1, 0, 8)]


@pytest.mark.parametrize("kind", KINDS)
def test_each_row_is_pooled_as_it_would_be_alone(kind):
    layer = kind()
    model = keras.Sequential([keras.Input((None, 3), ragged=True), layer])
    x = tf.RaggedTensor.from_row_lengths(np.concatenate(ROWS), [len(row) for row in ROWS])
    zeros = np.zeros(model.output_shape[1:])
    wanted = [host(layer(row[None]))[0] if len(row) else zeros for row in ROWS]
    for y in layer(x), model.predict_on_batch(x):
        np.testing.assert_allclose(y, wanted, 1e-5, 1e-6)
    np.testing.assert_array_equal(layer(x[2:3]), [zeros])


def test_ragged_images_and_a_ragged_mask():
    images = tf.ragged.constant([[[[1.0], [3.0]], [[8.0]]], [[[-5.0]]]], ragged_rank=2)
    assert host(layers.GlobalAveragePooling2D()(images)).ravel().tolist() == [4, -5]
    rows = tf.ragged.constant([[[1.0], [3.0]], [[5.0]]], ragged_rank=1)
    mask = tf.ragged.constant([[True, False], [True]])
    assert host(layers.GlobalMaxPooling1D()(rows, mask=mask)).ravel().tolist() == [1, 5]
