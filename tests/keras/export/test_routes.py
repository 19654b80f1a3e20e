"""Every layer and every twin through each route of `docs/export.md` that this backend has."""

import keras
import pytest

from tests.keras.export import routes
from tests.keras.export.routes import FIXED, TWIN, UNKNOWN

WINDOWS_IN_3D = r"^(?!Global|Lp|Generalized|MaxUn).*3D"
IRREGULAR = "Fractional|Adaptive|Pyramid|GlobalM|Sequence"
# A route, a form, and the layers that the manual says it does not take. A form that is missing
# here is one that the manual rules out as a whole.
CASES = {
    "tensorflow": [
        *(
            (route, form, None)
            for route in (routes.saved_model, routes.onnx)
            for form in routes.FORMS
        ),
        (routes.litert, TWIN, f"{WINDOWS_IN_3D}|ROIAlign2D"),
        (routes.litert, FIXED, None),
        (routes.int8, TWIN, f"{WINDOWS_IN_3D}|Lp|Generalized|Unpooling|Pyramid|ROI"),
        # Its narrow range would also be that of the averages of the same input.
        (routes.int8, TWIN, "^(?!SpatialPyramidPooling2D)"),
    ],
    "jax": [
        *(
            (route, form, IRREGULAR if form == UNKNOWN else None)
            for route in (routes.saved_model, routes.jax_export)
            for form in routes.FORMS
        ),
        (routes.openvino, TWIN, None),
        (routes.onnx, FIXED, "Unpooling"),
        (routes.onnx, TWIN, "^(?!Global).*(M..Pooling|Pyramid)|Lp|Generalized"),
    ],
    "torch": [
        (routes.onnx, FIXED, None),
        (routes.onnx, TWIN, "^(?!Global|Sequence|Attention|ROI)"),
        (routes.torch_export, FIXED, None),
        (routes.torch_export, TWIN, None),
    ],
}
SLOW = {
    "tensorflow": (f"onnx-{TWIN}", f"onnx-{UNKNOWN}", f"saved_model-{UNKNOWN}"),
    "jax": (),
    "torch": (f"torch_export-{FIXED}", f"torch_export-{TWIN}"),
}


def named(route, form, left_out):
    name = f"{route.__name__}-{form}"
    marks = [pytest.mark.slow] if name in SLOW[keras.backend.backend()] else []
    return pytest.param(route, form, left_out, id=name, marks=marks)


@pytest.mark.parametrize(
    ("route", "form", "left_out"), [named(*case) for case in CASES[keras.backend.backend()]]
)
def test_the_catalogue_runs_right_after_its_export(route, form, left_out, tmp_path):
    routes.check(route, form, routes.cases_but(left_out), tmp_path)
