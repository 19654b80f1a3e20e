"""A SavedModel serves where this package is not installed."""

import keras
import numpy as np
import pytest

from tests.keras.catalogue import quick_on
from tests.keras.export import zoo
from tests.keras.export.runtimes import served

OPEN_SIZES = [False]
if keras.backend.backend() == "tensorflow":  # the one backend that leaves spatial sizes open
    OPEN_SIZES.append(pytest.param(True, marks=pytest.mark.slow))


@quick_on("tensorflow")
@pytest.mark.parametrize("open_sizes", OPEN_SIZES)
def test_export_straight_after_fit_and_predict_serves_without_the_package(open_sizes, tmp_path):
    if open_sizes:
        model, sizes = zoo.every_kind({r: (None,) * r for r in zoo.SIZES}), zoo.OTHER_SIZES
    else:
        model, sizes = zoo.every_kind(), zoo.SIZES
    batches = [zoo.batch(1, sizes), zoo.batch(5), zoo.spoiled(zoo.batch(5))]
    segnet, images = model.get_layer("segnet"), batches[1][1]
    segnet.compile("sgd", "mse")
    segnet.fit(images, images, batch_size=5, verbose=0)  # leaves traces that call the kernels
    predicted = segnet.predict(images, verbose=0)

    results = served(tmp_path, model, batches)

    np.testing.assert_allclose(results[1]["segnet"], predicted, atol=1e-5)
    for outputs, inputs in zip(results[:2], batches):
        zoo.assert_matches(outputs, model, inputs)
    zoo.assert_matches(results[2], model, batches[2], but=zoo.LEFT_TO_THE_RUNTIME)
    skipping = zoo.expected(model, batches[2])["skipping_max"]
    specified = skipping > -np.inf
    np.testing.assert_array_equal(results[2]["skipping_max"][specified], skipping[specified])
