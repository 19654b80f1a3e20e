"""Every layer and every twin through each route of `docs/export.md` that this backend has."""

import keras
import numpy as np
import pytest

from keras_pooling import layers
from tests.keras.export import routes, runtimes, table, zoo

BACKEND = keras.backend.backend()
ROUTES = {
    "tensorflow": {
        "SavedModel from TensorFlow": routes.saved_model,
        "ONNX from TensorFlow": routes.onnx,
        "ONNX from TensorFlow, quantised": routes.quantised_onnx,
        "LiteRT from TensorFlow": routes.litert,
        "LiteRT from TensorFlow, int8": routes.int8,
    },
    "jax": {
        "SavedModel from JAX": routes.saved_model,
        "`jax.export`": routes.jax_export,
        "ONNX from JAX": routes.onnx,
        "OpenVINO": routes.openvino,
    },
    "torch": {
        "ONNX from torch": routes.onnx,
        "ONNX from torch, quantised": routes.quantised_onnx,
        "`torch.export`": routes.torch_export,
    },
}
CELLS = [
    pytest.param(route, form, cell, id=f"{route.__name__}-{form}")
    for name, route in ROUTES[BACKEND].items()
    for form, cell in table.cells(name)
]


@pytest.mark.parametrize(("route", "form", "cell"), CELLS)
def test_the_catalogue_exports_as_the_manual_says(route, form, cell, tmp_path):
    table.check(route, form, cell, tmp_path)


def exported(runtime, folder, shape, *stack):
    model = keras.Sequential([keras.Input(shape), *stack])
    model(np.zeros((1, *(n or 16 for n in shape)), "float32"))
    return model, runtime(folder, model)


RUNTIMES = {"tensorflow": [runtimes.Onnx, runtimes.LiteRT], "torch": [runtimes.Onnx], "jax": []}

if BACKEND == "jax":

    @pytest.mark.slow_except("3")
    @pytest.mark.parametrize("p", [2, 3])
    def test_a_maximum_and_norms_over_two_axes_run_in_onnx_runtime(p, tmp_path):
        stack = layers.MaxPooling2D(2, 1, "same"), layers.LpPooling2D(2, p=p)
        model, run = exported(runtimes.Onnx, tmp_path, (9, 8, 4), *stack)
        x = zoo.sample((2, 9, 8, 4))
        np.testing.assert_allclose(run([x])[0], zoo.host(model(x)), atol=1e-5)


if BACKEND == "torch":

    @pytest.mark.parametrize(("aligned", "opset"), [(True, None), (False, 16), (True, 15)])
    def test_roi_align_is_one_op_that_takes_any_box(aligned, opset, tmp_path):
        inputs = keras.Input((6, 7, 2), name="a"), keras.Input((6, 4), name="b")
        layer = layers.ROIAlign2D((2, 3), spatial_scale=(0.5, 2), aligned=aligned)
        model, x = keras.Model([*inputs], layer([*inputs])), zoo.sample((1, 6, 7, 2))
        usual, reversed_, outside = [1, 0.3, 9, 3], [9, 3, 1, 0.3], [-7, -2, 30, 5]
        empty, huge, padding = [4, 1, 4, 1], [-3e38, 0, 3e38, 3e38], [0, np.nan, 4, np.inf]
        boxes = np.float32([[usual, reversed_, outside, empty, huge, padding]])
        wanted = zoo.host(model([x, boxes]))
        run = runtimes.Onnx(tmp_path, model, opset_version=opset)
        assert run.ops.count("RoiAlign") == (opset != 15)
        np.testing.assert_allclose(run([x, boxes])[0], wanted, atol=1e-5)


if RUNTIMES[BACKEND]:

    @pytest.mark.parametrize("runtime", RUNTIMES[BACKEND])
    def test_the_stem_of_resnet_is_one_pooling_op_at_any_size(runtime, tmp_path):
        stack = (
            keras.layers.ZeroPadding2D(3),
            keras.layers.Conv2D(4, 7, 2),
            keras.layers.ZeroPadding2D(1),
        )
        model, run = exported(runtime, tmp_path, (None, None, 3), *stack, layers.MaxPooling2D(3, 2))
        assert sum(op in ("MaxPool", "MAX_POOL_2D") for op in run.ops) == 1
        assert not {"If", "IF", "Where", "SELECT_V2", "Gather", "GATHER"} & set(
            getattr(run, "work", run.ops)
        )
        for size in (20, 31):
            x = zoo.sample((2, size, size + 3, 3))
            np.testing.assert_allclose(run([x])[0], zoo.host(model(x)), atol=1e-5)

    @pytest.mark.parametrize("runtime", RUNTIMES[BACKEND])
    def test_even_and_adaptive_windows_are_exact_on_100_000_cells(runtime, tmp_path):
        stack = layers.FractionalMaxPooling1D(1.1), layers.AdaptiveMaxPooling1D(70_001)
        model, run = exported(runtime, tmp_path, (None, 1), *stack)
        for size in (100_000, 110, 11):  # in float32, 110 / 1.1 rounds up to 100
            x = np.random.default_rng(0).random((1, size, 1), "float32")
            np.testing.assert_array_equal(run([x])[0], zoo.host(model(x)))

    @pytest.mark.parametrize("runtime", RUNTIMES[BACKEND])
    def test_any_count_of_boxes(runtime, tmp_path):
        inputs = keras.Input((6, 7, 2), name="a"), keras.Input((None, 4), name="b")
        model, x = keras.Model([*inputs], layers.ROIAlign2D(2)([*inputs])), zoo.sample((2, 6, 7, 2))
        model([x, np.zeros((2, 1, 4), "float32")])
        run = runtime(tmp_path, model)
        # LiteRT's Python interface cannot return an empty result.
        for count in (3, 0 if runtime is runtimes.Onnx else 5):
            boxes = np.sort(abs(zoo.sample((2, count, 4))) * 4, 2)
            np.testing.assert_allclose(run([x, boxes])[0], zoo.host(model([x, boxes])), atol=1e-5)


if BACKEND == "tensorflow":

    @pytest.mark.parametrize("indices", [[3, 0, 2], [1, 3, 1]], ids=["apart", "shared"])
    def test_unpooling_in_onnx_adds_the_values_that_share_an_index(indices, tmp_path):
        inputs = keras.Input((3, 1), name="a"), keras.Input((3, 1), dtype="int32", name="b")
        model = keras.Model([*inputs], layers.MaxUnpooling1D(output_size=4)([*inputs]))
        batch = [np.float32([[[1], [-2], [4]]]), np.int32(indices).reshape(1, 3, 1)]
        model(batch)
        (y,) = runtimes.Onnx(tmp_path, model)(batch)
        np.testing.assert_array_equal(y.ravel(), np.bincount(indices, [1, -2, 4]))
