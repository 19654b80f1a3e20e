"""What a warm step would cost a GPU, beside Keras's layer. `make test-counts` adds XLA's."""

import importlib

import keras
import numpy as np
import pytest

from benchmarks.counts import cases
from keras_pooling import layers

BACKEND = keras.backend.backend()
COUNTERS = {"torch": ["eager_torch"], "tensorflow": ["tensorflow_graph"], "jax": []}[BACKEND]
if BACKEND != "torch":
    COUNTERS.append(pytest.param("xla", marks=pytest.mark.xla_gpu))
CORRECTION = 6
"""The launches with which TensorFlow's `MaxPool` gets NaN and `-inf` back."""


@pytest.fixture(params=COUNTERS)
def counter(request):
    return importlib.import_module(f"benchmarks.counts.{request.param}")


@pytest.mark.parametrize("case", cases.REGULAR + cases.WHOLE_AXES, ids=lambda case: case.name)
def test_a_step_costs_about_what_keras_does(case, counter):
    ours, theirs = (
        counter.count(x, case.shape, case.dtype, True) for x in (case.ours(), case.keras())
    )
    assert ours.waits == 0
    if not counter.__name__.endswith("tensorflow_graph"):
        assert ours.launches <= theirs.launches + 2
        # torch's channels-last gradient of a padded average is wrong, so ours copies the input.
        copies = BACKEND == "torch" and case.name.startswith("AveragePooling2D(3, 1, same)")
        assert ours.traffic <= 1.2 * theirs.traffic + 2 * copies
        return
    widens_both_ways = case.name == "AveragePooling2D(3, 2, same) float16"
    assert ours.traffic <= (5 if widens_both_ways else 4) * theirs.traffic
    if case in cases.REGULAR:
        # A volume takes two 2-D poolings, and the correction has an average for each.
        assert ours.launches <= 2 * theirs.launches + CORRECTION + 3 * case.kind.endswith("3D")


@pytest.mark.each_value(1)
@pytest.mark.parametrize("case", cases.FRACTIONAL, ids=lambda case: case.name)
@pytest.mark.parametrize("backward", [False, True])
def test_fractional_pooling_never_waits(case, backward, counter):
    assert counter.count(case.ours(), case.shape, case.dtype, backward).waits == 0


class Calling(keras.Layer):
    """Calls a layer with further arguments, which are already on the device."""

    def __init__(self, layer, call):
        super().__init__()
        self.layer, self.function = layer, call

    def call(self, x, training=None):
        return self.function(self.layer, x, training)

    def compute_output_shape(self, shape):
        return self.function(self.layer, keras.Input(batch_shape=shape), None).shape


def masked(layer, x, training):
    return layer(x, training=training, mask=keras.ops.greater(x[..., 0], x[..., 1]))


OTHERS = {
    "drawn inference": lambda: layers.FractionalMaxPooling1D(1.5, seed=1),
    "a draw for each sample": lambda: layers.FractionalMaxPooling1D(1.5, per_sample=True),
    "blur": layers.BlurPooling1D,
    "pyramid": layers.SpatialPyramidPooling1D,
    "masked maximum": lambda: Calling(layers.GlobalMaxPooling1D(), masked),
    "masked average": lambda: Calling(layers.GlobalAveragePooling1D(), masked),
    "ROI align": lambda: Calling(layers.ROIAlign1D(3), lambda roi, x, _: roi([x, x[:, :4, :2]])),
    "adaptive ROI align": lambda: Calling(
        layers.ROIAlign1D(3, sampling_ratio=None), lambda roi, x, _: roi([x, x[:, :4, :2]])
    ),
}


@pytest.mark.each_value(1)
@pytest.mark.parametrize("name", OTHERS)
@pytest.mark.parametrize("backward", [False, True])
def test_no_other_layer_waits(name, backward, counter):
    assert counter.count(OTHERS[name](), (2, 50, 3), "float32", backward).waits == 0


def test_the_count_finds_a_wait(counter):
    def branch(_, x, __):
        if isinstance(x, keras.KerasTensor):
            return x
        return keras.ops.cond(x[0, 0, 0] > 0, lambda: keras.ops.sort(x, 1), lambda: x * np.pi)

    assert counter.count(Calling(None, branch), (2, 50, 3), "float32", False).waits > 0
