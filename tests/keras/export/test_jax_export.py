"""`jax.export` programs, read back from their bytes."""

import re

import jax

from tests.keras.export import zoo


def test_every_kind_matches_with_no_callback_nan_included():
    model = zoo.every_kind()
    (count,) = jax.export.symbolic_shape("batch")
    specs = [jax.ShapeDtypeStruct((count, *x.shape[1:]), "float32") for x in model.inputs]
    data = jax.export.export(jax.jit(lambda inputs: model(inputs)))(specs).serialize()
    program = jax.export.deserialize(data)
    assert not re.search(r"custom_call @\w*callback", program.mlir_module())
    inputs = zoo.batch(5)
    zoo.assert_matches(program.call(inputs), model, inputs)
    inputs = zoo.spoiled(inputs)
    zoo.assert_matches(program.call(inputs), model, inputs, but=["segnet"])
