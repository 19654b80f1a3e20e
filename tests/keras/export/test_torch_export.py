"""`torch.export` programs, read back from their file."""

import pytest
import torch

from tests.keras.export import zoo


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    model, path = zoo.every_kind(), tmp_path_factory.mktemp("torch") / "model.pt2"
    shapes = [([{0: torch.export.Dim("batch")}] * len(zoo.SIZES),)]  # as `*args` holds them
    model.export(path, format="torch", verbose=False, dynamic_shapes=shapes)
    return model, torch.export.load(path)


def test_a_batch_of_one_matches(exported):
    model, program = exported
    inputs = zoo.batch(1)
    zoo.assert_matches(program.module()([*map(torch.tensor, inputs)]), model, inputs)


def test_nan_and_infinity_come_out_as_in_python(exported):
    model, program = exported
    inputs = zoo.spoiled(zoo.batch(3))
    outputs = program.module()([*map(torch.tensor, inputs)])
    zoo.assert_matches(outputs, model, inputs, but=["segnet"])


def test_program_holds_stock_ops_alone(exported):
    _, program = exported
    targets = {str(node.target) for node in program.graph.nodes if node.op == "call_function"}
    assert {"aten.avg_pool2d.default", "aten.max_pool2d.default"} <= targets
    assert [name for name in targets if not name.startswith(("aten.", "<built-in"))] == []
