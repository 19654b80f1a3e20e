"""The two layers that are more than one call of an op."""

import keras
import numpy as np
import pytest

from keras_pooling import layers
from tests.keras.catalogue import LAYOUTS, host


@pytest.mark.parametrize("layout", LAYOUTS)
def test_pyramid_goes_level_by_level_with_cells_row_major_and_channels_last(layout):
    plane = np.array([[3, 1, -4, -2], [0, 8, 6, 2]], "float32")
    x = np.stack([plane, -plane], -1 if layout == "channels_last" else 0)[None]
    maxima = layers.SpatialPyramidPooling2D((2, 1), data_format=layout)(x)
    assert host(maxima).tolist() == [[3, -1, -2, 4, 8, 0, 6, -2, 8, 4]]
    means = layers.SpatialPyramidPooling2D((1, (1, 2)), "average", layout)(x)
    assert host(means).tolist() == [[1.75, -1.75, 3, -3, 0.5, -0.5]]


def test_pyramid_defaults_to_three_levels_of_maxima():
    config = layers.SpatialPyramidPooling1D().get_config()
    assert (config["levels"], config["mode"]) == (((1,), (2,), (4,)), "max")


@pytest.mark.parametrize(
    ("rank", "layout"), [(1, "channels_first"), (2, "channels_last"), (3, "channels_last")]
)
def test_unpooling_puts_each_maximum_back_at_odd_and_unknown_sizes(rank, layout):
    def layer(name, *args, **kwargs):
        return getattr(layers, f"{name}{rank}D")(*args, data_format=layout, **kwargs)

    def shaped(sizes):
        return (*sizes, 2) if layout == "channels_last" else (2, *sizes)

    inputs = keras.Input(shaped([None] * rank))
    pooled = [
        layer("MaxPooling", 2, return_indices=True)(inputs),
        layer("FractionalMaxPooling", 1.6, return_indices=True)(inputs),
        layer("AdaptiveMaxPooling", 1, return_indices=True)(inputs),
    ]
    restored = [layer("MaxUnpooling")([*pair, inputs]) for pair in pooled]
    assert all(y.shape == inputs.shape for y in restored)
    model = keras.Model(inputs, [restored, [values for values, _ in pooled]])
    for sizes in [(5, 7, 3), (9, 4, 5)]:
        shape = (2, *shaped(sizes[:rank]))
        x = np.random.default_rng(0).permutation(np.prod(shape)).reshape(shape) - 200.5
        unpooled, maxima = model.predict_on_batch(x.astype("float32"))
        assert len(unpooled) == len(maxima) == 3
        for y, values in zip(unpooled, maxima):
            np.testing.assert_array_equal(y, np.where(np.isin(x, values), x, 0))
