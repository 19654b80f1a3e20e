"""The routes from torch whose tools clash with the `dev` extra. `make test-exports` runs them."""

import numpy as np
import pytest
import torch

from tests.keras.export import routes


def litert_from_torch(folder, model, inputs):
    from ai_edge_litert.interpreter import Interpreter

    model.export(folder / "model.tflite", format="litert", verbose=False)
    runner = Interpreter(str(folder / "model.tflite")).get_signature_runner()
    names, results = sorted(runner.get_input_details()), []
    for sample in zip(*inputs):  # this route fixes the batch size at 1
        results.append(runner(**{name: x[None] for name, x in zip(names, sample, strict=True)}))
    return {name: np.concatenate([each[name] for each in results]) for name in results[0]}


def core_ml(folder, model, inputs):
    """It only converts, since Core ML runs on Apple's systems alone."""
    import coremltools

    program = torch.export.export(model, ([*map(torch.tensor, inputs)],))
    converted = coremltools.convert(program.run_decompositions({}))
    assert len(converted.get_spec().description.output) == len(model.outputs)


@pytest.mark.parametrize(
    ("route", "form", "left_out"),
    [
        (litert_from_torch, routes.FIXED, "Unpooling|^AveragePooling3D"),
        (litert_from_torch, routes.TWIN, "^(?!Global)"),
        (core_ml, routes.FIXED, "Lp|Generalized|Unpooling|ROI|(Fractional|Adaptive)Average"),
        (
            core_ml,
            routes.TWIN,
            "^(?!Global).*Average|Lp|Generalized|Unpooling|ROI|Blur|AdaptiveMax.*3D"
            "|^MinPooling[12]|Sequence|Attention",
        ),
    ],
)
def test_the_catalogue_passes_but_for_what_the_manual_lists(route, form, left_out, tmp_path):
    routes.check(route, form, routes.cases_but(left_out), tmp_path)
