"""Twins of layers with random arguments, and at unknown sizes, against the references."""

import re

import keras
import numpy as np
import pytest

from keras_pooling import layers, to_keras
from tests import conformance, reference, roi_reference
from tests.keras.catalogue import FRAMEWORK, QUICKEST, quick_on, tied
from tests.keras.test_converting import assert_same, is_of_keras, outputs

OPS = [op for op in conformance.OPS if op != "max_unpool"]
SEED = ["jax", "tensorflow", "torch"].index(FRAMEWORK.name)


def twin_of(layer, *shapes, dtype="float32"):
    """It goes through its config, as in a file."""
    inputs = [keras.Input(shapes[0], dtype=dtype), *map(keras.Input, shapes[1:])]
    given = inputs if shapes[1:] else inputs[0]
    twin = to_keras(keras.Model(given, layer(given)))
    assert is_of_keras(twin)
    return QUICKEST.compiled(keras.Model.from_config(twin.get_config()))


@quick_on("tensorflow", "torch")
@pytest.mark.parametrize(
    "case",
    conformance.random_cases(SEED, 120 if SEED == 2 else 30, ("float32", "int8", "int32"), OPS),
    ids=lambda case: f"{case.name}-{case.op}",
)
def test_the_twin_of_any_windows_gives_the_reference(case):
    drawn = {"inference": "drawn"} if "seed" in case.options else {}
    if drawn:
        case.options.update(seed=7, per_sample=False)
    case.x = tied(case.x.shape, dtype=case.x.dtype)
    name = re.sub("Pool$", "Pooling", case.op.title().replace("_", ""))
    name += "" if "Channel" in name else f"{case.x.ndim - 2}D"
    twin = twin_of(
        getattr(layers, name)(**case.options, **drawn), case.x.shape[1:], dtype=case.x.dtype.name
    )
    (y, *indices), wanted = keras.tree.flatten(outputs(twin, case.x)), case.expected()
    np.testing.assert_allclose(y, wanted.values, 1e-5, 1e-5)
    assert y.dtype == (case.x.dtype if re.search("max|min", case.op) else "float32")
    assert all(np.array_equal(found, wanted.indices) for found in indices)


MODES = ("mean", "sum", "std", "max", "min", "first", "last", "sum_over_sqrt_length")


@pytest.mark.parametrize(
    "layer",
    [
        layers.MaxPooling2D(3, 2, padding=((1, 1), (2, 0)), ceil_mode=True),
        layers.MinPooling2D(3, 2, padding=1),
        layers.MinPooling3D(2, padding="same"),
        layers.AveragePooling1D(300, 1, "same"),
        layers.ChannelMaxPooling(2),
        layers.ChannelAveragePooling(3, 1),
        layers.GlobalMinPooling2D(),
        layers.GeneralizedMeanPooling2D(),
        layers.AdaptiveAveragePooling2D(1),
        layers.SequencePooling1D(MODES),
    ],
    ids=lambda layer: type(layer).__name__,
)
def test_a_twin_at_unknown_sizes(layer):
    rank = getattr(layer, "rank", 2)
    twin = twin_of(layer, (*[None] * rank, 4))
    for sizes in ((7, 1, 4), (12, 10, 3)):
        x = tied((2, *sizes[:rank], 4))
        assert_same(outputs(twin, x), outputs(layer, x))


@quick_on("torch")
@pytest.mark.parametrize(("size", "stride"), [(3, 2), (4, 1), (300, 1)])
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_the_twin_of_an_average_counts_no_uneven_padding(rank, size, stride):
    """Keras's own layer does, on torch before 3.16."""
    x, options = tied((2, *(6, 5, 4)[:rank], 2)), {"strides": stride, "padding": "same"}
    case = conformance.Case("average_pool", x, {"pool_size": (size, 3, 2)[:rank], **options})
    twin = twin_of(getattr(layers, f"AveragePooling{rank}D")(**case.options), x.shape[1:])
    np.testing.assert_allclose(outputs(twin, x), case.expected().values, 1e-5, 1e-5)


def test_the_twin_of_a_sequence_of_integers_that_float32_cannot_hold():
    x = 1_700_000_000 + tied((2, 5, 3), dtype="int32")
    for modes in (("max", "min", "last"), ("std",)):
        twin = twin_of(layers.SequencePooling1D(modes), (None, 3), dtype="int32")
        np.testing.assert_allclose(outputs(twin, x), reference.sequence_pool(x, modes), 0, 1e-5)


@pytest.mark.parametrize("sampling_ratio", [2, None])
def test_the_twin_of_roi_align_takes_any_count_of_boxes(sampling_ratio):
    x = tied((2, 6, 7, 3))
    twin = twin_of(layers.ROIAlign2D((2, 3), sampling_ratio=sampling_ratio), x.shape[1:], (None, 4))
    for count in (1, 5):
        boxes = np.sort(abs(tied((2, count, 4), count)) * 1.3, 2).astype("float32")
        wanted = roi_reference.roi_align(x, boxes, (2, 3), sampling_ratio=sampling_ratio).values
        np.testing.assert_allclose(outputs(twin, [x, boxes]), wanted, 1e-5, 1e-5)
