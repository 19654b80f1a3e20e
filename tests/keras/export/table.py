"""Reads the table of routes in `docs/export.md`, and holds each cell to what it says."""

import math
import re
from pathlib import Path

import pytest

from tests.keras.export import routes

_PAGE = Path(__file__).parents[3] / "docs" / "export.md"
_MOST_IN_A_MODEL = 12
"""The converters' time grows much faster than a model's size, so the layers go in several."""
_NO_TWIN = "Masked(?!GlobalAverage)"
_BY_US = {
    "fractional": "Fractional",
    "drawn regions": "^Fractional(MaxPooling[23]|AveragePooling3|Ensemble)",
    "ROI align": "ROI",
    "unpooling": "Unpooling",
    "`follow_mask`": "Following",
    "windows that ONNX lacks": (
        "Fractional|Adaptive(?!AveragePooling2D)|Pyramid|Lp|Unpooling|ROI"
        "|^M..Pooling[12]|^AveragePooling[23]|^BlurPooling1"
    ),
}
"""The table's words for the layers that we refuse, and the names of those cases."""
_OUR_ERROR = r"(?s)(?=.*(D\.call|pooling\dd)).*(Fix them|Keep it|keep it|Use `|Export from)"
"""It names the layer and a remedy."""
_BY_THE_CONVERTER = {
    "3-D ROI align": ("ROIAlign3D", "Core ML only supports tensors with rank <= 5"),
    "Keras's `Masking`": ("^Masked", "Unsupported fx node not_equal"),
    "Keras's 3-D maximum": (
        "^DefaultMaxPooling3D",
        "'tf.MaxPool3D' op is neither|onnx memory_format support is not implemented",
    ),
    'Keras\'s `"same"` pooling': (
        "^LpPooling1D|Default(Min|Average)Pooling2D",
        "Failed to export a node .*onnx::Cast",
    ),
}
"""The same for the layers that a converter refuses, with its error."""
_NO = {
    ("onnx", routes.TWIN): ("DefaultMaxPooling2D|DefaultBlur", "Unsupported pooling size"),
    ("litert_from_torch", routes.UNKNOWN): ("DefaultMaxPooling2D", "does not fit the 1 cells"),
    ("litert_from_torch", routes.TWIN): ("^MaxPooling2D", "legalize .*'tfl.embedding_lookup'"),
    ("core_ml", routes.UNKNOWN): ("DefaultAveragePooling2D", "Unsupported fx node sym_max"),
    ("core_ml", routes.TWIN): ("DefaultBlur", "Unsupported fx node multiply"),
    ("openvino", routes.FIXED): ("DefaultMaxPooling2D", r"run `keras_pooling.to_keras\(model\)`"),
    ("openvino", routes.UNKNOWN): ("DefaultMaxPooling2D", r"run `keras_pooling.to_keras\(model\)`"),
}
"""For each cell that says "no", layers that fail there and their error."""


def cells(route):
    """What the manual says of each form on a route."""
    (row,) = re.findall(rf"^\| {re.escape(route)} \|(.*\|.*\|.*)\|$", _PAGE.read_text(), re.M)
    forms = routes.FIXED, routes.UNKNOWN, routes.TWIN
    return list(zip(forms, map(str.strip, row.split("|")), strict=True))


def _matching(patterns, cases):
    return [case for case in cases if any(re.search(each, case.name) for each in patterns)]


def check(route, form, cell, folder):
    cases = [case for case in routes.LAYERS if routes.has_form(case, form)]
    if form == routes.TWIN:
        cases = [case for case in cases if not re.match(_NO_TWIN, case.name)]
    if cell == "no":
        failing, error = _NO[route.__name__, form]
        with pytest.raises(Exception, match=error):
            routes.faults(route, form, _matching([failing], cases), folder)
        return
    verdict, *exceptions = cell.split("; ")
    assert verdict == "yes"
    for exception in exceptions:
        kind, names = exception.split(": ")
        for name in names.split(", "):
            failing, error = _BY_THE_CONVERTER.get(name) or (_BY_US[name], _OUR_ERROR)
            left_out = _matching([failing], cases)
            assert left_out and kind in ("refused", "float only")
            cases = [case for case in cases if case not in left_out]
            for case in left_out if kind == "refused" else ():
                _check_refused(route, form, case, error, folder)
    models, faults = math.ceil(len(cases) / _MOST_IN_A_MODEL), []
    assert models
    for n in range(models):
        (folder / str(n)).mkdir()
        faults += routes.faults(route, form, cases[n::models], folder / str(n))
    assert faults == []


def _check_refused(route, form, case, error, folder):
    """The export raises and leaves no file."""
    (folder := folder / case.name).mkdir()
    with pytest.raises(Exception, match=error):
        routes.faults(route, form, [case], folder)
    assert not [path for path in folder.rglob("*") if path.is_file()], case.name
