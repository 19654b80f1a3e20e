"""The routes from torch whose tools clash with the `dev` extra. `make test-exports` runs them."""

import numpy as np
import pytest
import torch

from tests.keras.export import table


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

    open_size = torch.export.Dim.DYNAMIC(min=2, max=64)
    sizes = [{a: open_size for a, n in enumerate(x.shape) if a and not n} for x in model.inputs]
    program = torch.export.export(
        model, ([*map(torch.tensor, batches[0])],), dynamic_shapes=[(sizes,)]
    )
    converted = coremltools.convert(program.run_decompositions({}))
    assert len(converted.get_spec().description.output) == len(model.outputs)


ROUTES = {"LiteRT from torch": litert_from_torch, "Core ML": core_ml}


@pytest.mark.parametrize(
    ("name", "form", "cell"), [(name, *cell) for name in ROUTES for cell in table.cells(name)]
)
def test_the_catalogue_exports_as_the_manual_says(name, form, cell, tmp_path):
    table.check(ROUTES[name], form, cell, tmp_path)
