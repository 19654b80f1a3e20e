"""Every layer and every twin through each route of `docs/export.md` that this backend has."""

import keras
import numpy as np
import pytest

from keras_pooling import layers
from tests.keras.export import routes, runtimes, zoo
from tests.keras.export.routes import FIXED, TWIN, UNKNOWN

BACKEND = keras.backend.backend()
NO_TWIN = "Masked(?!GlobalAverage)"
WINDOWS_IN_3D = r"^(?!Global|Lp|Generalized|MaxUn).*3D"
WORKED_OUT = (
    "Fractional|Adaptive|Pyramid|Lp|Unpooling|ROI|^M..Pooling[12]|^AveragePooling[23]|^BlurPooling1"
)
"""The cases whose cells have to be worked out, because ONNX has no op for their windows."""
# A route, a form, and the layers that the manual says it does not take. A form that is missing
# here is one that the manual rules out as a whole.
CASES = {
    "tensorflow": [
        *((r, form, None) for r in (routes.saved_model, routes.onnx) for form in routes.FORMS),
        (routes.quantised_onnx, FIXED, None),
        (routes.litert, FIXED, None),
        (routes.litert, UNKNOWN, "^Fractional"),  # those have seeds
        (routes.litert, TWIN, f"{WINDOWS_IN_3D}|ROIAlign2D"),
        (routes.int8, FIXED, "ROI|Unpooling"),
        (
            routes.int8,
            TWIN,
            f"{WINDOWS_IN_3D}|Lp|Generalized|Unpooling|Pyramid|ROI|Sequence|Attention|Masked",
        ),
    ],
    "jax": [
        *(
            (route, form, "Fractional" if form == UNKNOWN else None)
            for route in (routes.saved_model, routes.jax_export)
            for form in routes.FORMS
        ),
        (routes.openvino, TWIN, None),
        (routes.onnx, FIXED, None),
        (routes.onnx, UNKNOWN, WORKED_OUT),
        (routes.onnx, TWIN, "^(?!Global).*(M..Pooling|Pyramid)|Lp|Generalized"),
    ],
    "torch": [
        (routes.onnx, FIXED, None),
        (routes.onnx, UNKNOWN, None),
        (routes.onnx, TWIN, "^(?!Global|Generalized|Sequence|Attention|ROI)"),
        (routes.quantised_onnx, FIXED, None),
        (routes.torch_export, FIXED, None),
        (routes.torch_export, UNKNOWN, "Fractional"),
        (routes.torch_export, TWIN, None),
    ],
}
QUICK = {
    "tensorflow": (f"litert-{UNKNOWN}", f"int8-{FIXED}"),
    "jax": (f"jax_export-{UNKNOWN}",),
    "torch": (f"onnx-{UNKNOWN}",),
}
"""Each export of the catalogue takes up to a minute, so `make test-slow` has the others."""


def named(route, form, left_out):
    name = f"{route.__name__}-{form}"
    marks = [] if name in QUICK[BACKEND] else [pytest.mark.slow]
    return pytest.param(route, form, left_out, id=name, marks=marks)


@pytest.mark.parametrize(("route", "form", "left_out"), [named(*case) for case in CASES[BACKEND]])
def test_the_catalogue_runs_right_after_its_export(route, form, left_out, tmp_path):
    left_out = "|".join(filter(None, [left_out, form == TWIN and NO_TWIN]))
    assert routes.faults(route, form, routes.cases_but(left_out), tmp_path) == []


def exported(runtime, folder, shape, *stack):
    model = keras.Sequential([keras.Input(shape), *stack])
    model(np.zeros((1, *(n or 16 for n in shape)), "float32"))
    return model, runtime(folder, model)


RUNTIMES = {"tensorflow": [runtimes.Onnx, runtimes.LiteRT], "torch": [runtimes.Onnx], "jax": []}

if BACKEND == "jax":

    @pytest.mark.parametrize("p", [2, 3])
    def test_norms_over_two_axes_run_in_onnx_runtime(p, tmp_path):
        model, run = exported(runtimes.Onnx, tmp_path, (9, 8, 4), layers.LpPooling2D(2, p=p))
        x = zoo.sample((2, 9, 8, 4))
        np.testing.assert_allclose(run([x])[0], zoo.host(model(x)), atol=1e-5)

    @pytest.mark.parametrize(
        "name", ["DefaultFractionalMaxPooling2D", "MaxUnpooling1D", "LpPooling1D", "ROIAlign2D"]
    )
    def test_a_refusal_of_unknown_sizes_names_the_layer_and_the_remedy(name, tmp_path):
        with pytest.raises(ValueError, match=r"(?s)D\.call.*Fix them in the `Input`"):
            routes.faults(routes.onnx, UNKNOWN, routes.cases_but(f"^(?!{name})"), tmp_path)
        assert not [*tmp_path.iterdir()]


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

    @pytest.mark.parametrize(
        ("route", "form", "name", "message"),
        [
            (routes.int8, FIXED, "ROIAlign2D", "keep it in floats"),
            (routes.litert, UNKNOWN, "FractionalMaxPooling1D", 'inference="even"'),
        ],
    )
    def test_a_refusal_names_the_layer_and_the_remedy(route, form, name, message, tmp_path):
        with pytest.raises(ValueError, match=f"(?s){name}.*{message}"):
            routes.faults(route, form, routes.cases_but(f"^(?!{name})"), tmp_path)
        assert not [*tmp_path.iterdir()]
