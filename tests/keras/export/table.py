"""Reads the table of routes in `docs/export.md`, and holds each cell to what it says."""

import re
from pathlib import Path

import pytest

from tests.keras.export import routes

_PAGE = Path(__file__).parents[3] / "docs" / "export.md"
_NO_TWIN = "Masked(?!GlobalAverage)"
_BY_US = {
    "fractional": "Fractional",
    "drawn regions": "^Fractional(MaxPooling[23]|AveragePooling3)",
    "ROI align": "ROI",
    "unpooling": "Unpooling",
    "`follow_mask`": "Following",
    "windows that ONNX lacks": (
        "Fractional|Adaptive(?!AveragePooling2D)|Pyramid|Lp|Unpooling|ROI"
        "|^M..Pooling[12]|^AveragePooling[23]|^BlurPooling1"
    ),
}
_BY_THE_CONVERTER = {
    "3-D ROI align": "ROIAlign3D",
    "Keras's `Masking`": "^Masked",
    "Keras's 3-D maximum": "^DefaultMaxPooling3D",
    'Keras\'s `"same"` pooling': "^LpPooling1D|Default(Min|Average)Pooling2D",
}
"""The table's words for layers, by who refuses them, and the names of those cases."""


def cells(route):
    """What the manual says of each form on a route, but for the forms that it has not tested."""
    (row,) = re.findall(rf"^\| {re.escape(route)} \|(.*\|.*\|.*)\|$", _PAGE.read_text(), re.M)
    forms = routes.FIXED, routes.UNKNOWN, routes.TWIN
    said = zip(forms, map(str.strip, row.split("|")), strict=True)
    return [(form, cell) for form, cell in said if cell != "not tested"]


def _matching(patterns, cases):
    return [case for case in cases if any(re.search(each, case.name) for each in patterns)]


def check(route, form, cell, folder, pattern=""):
    """`pattern` picks some of the layers, by their names."""
    cases = [case for case in _matching([pattern], routes.LAYERS) if routes.has_form(case, form)]
    if form == routes.TWIN:
        cases = [case for case in cases if not re.match(_NO_TWIN, case.name)]
    if cell == "no":
        with pytest.raises(Exception, match=r"\w"):
            routes.faults(route, form, _matching(["Default(Max|Blur)Pooling2D"], cases), folder)
        return
    verdict, *exceptions = cell.split("; ")
    assert verdict == "yes"
    for exception in exceptions:
        kind, names = exception.split(": ")
        for name in names.split(", "):
            left_out = _matching([(_BY_US | _BY_THE_CONVERTER)[name]], cases)
            assert left_out and kind in ("refused", "float only")
            cases = [case for case in cases if case not in left_out]
            for case in left_out if kind == "refused" else ():
                _check_refused(route, form, case, name in _BY_US, folder)
    assert routes.faults(route, form, cases, folder) == []


def _check_refused(route, form, case, by_us, folder):
    """The export raises and leaves no file. Our own errors name the layer and a remedy."""
    ours = r"(?s)(?=.*(D\.call|pooling\dd)).*(Fix them|Keep it|keep it|Use `|Export from)"
    (folder := folder / case.name).mkdir()
    with pytest.raises(Exception, match=ours if by_us else r"\w"):
        routes.faults(route, form, [case], folder)
    assert not [path for path in folder.rglob("*") if path.is_file()], case.name
