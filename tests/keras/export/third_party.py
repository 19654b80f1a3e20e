"""The routes from torch whose tools clash with the `dev` extra. `make test-exports` runs them."""

import numpy as np
import pytest
import torch

from tests.keras.export import routes


def litert_from_torch(folder, model, batches):
    from ai_edge_litert.interpreter import Interpreter

    model.export(folder / "model.tflite", format="litert", verbose=False)
    runner = Interpreter(str(folder / "model.tflite")).get_signature_runner()
    names = sorted(runner.get_input_details(), key=lambda name: (len(name), name))

    def run(inputs):  # this route fixes the batch size at 1
        results = [
            runner(**{k: x[None] for k, x in zip(names, one, strict=True)}) for one in zip(*inputs)
        ]
        return {name: np.concatenate([each[name] for each in results]) for name in results[0]}

    return run


def core_ml(folder, model, batches):
    """It only converts, since Core ML runs on Apple's systems alone."""
    import coremltools

    program = torch.export.export(model, ([*map(torch.tensor, batches[0])],))
    converted = coremltools.convert(program.run_decompositions({}))
    assert len(converted.get_spec().description.output) == len(model.outputs)


@pytest.mark.parametrize(
    ("route", "form", "left_out"),
    [
        (litert_from_torch, routes.FIXED, "Unpooling|^AveragePooling3D"),
        (litert_from_torch, routes.TWIN, "^(?!Global)"),
        (core_ml, routes.FIXED, "ROI|Masked"),  # Core ML does not take Keras's `Masking`
        (
            core_ml,
            routes.TWIN,
            "^(?!Global).*Average|Lp|Generalized|Unpooling|ROI|Blur|AdaptiveMax.*3D"
            "|^MinPooling[12]|Sequence|Attention",
        ),
    ],
)
def test_the_catalogue_passes_but_for_what_the_manual_lists(route, form, left_out, tmp_path):
    left_out += "|Masked" * (form == routes.TWIN)
    assert routes.faults(route, form, routes.cases_but(left_out), tmp_path) == []
