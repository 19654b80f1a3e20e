"""The catalogue of layers on each export route: as twins, and as they are at two kinds of size."""

import re
import subprocess
import sys

import keras
import numpy as np

from keras_pooling import to_keras
from tests.keras.catalogue import CASES, samples
from tests.keras.export import runtimes, zoo

TWIN, FIXED, UNKNOWN = FORMS = "twin", "fixed sizes", "unknown sizes"
INPUTS = samples("channels_last")


def _network(cases, form):
    inputs, outputs = [], []
    for x in INPUTS:
        sizes = [None] * (x.ndim - 2) if form == UNKNOWN else x.shape[1:-1]
        inputs.append(keras.Input((*sizes, x.shape[-1]), name=f"input_{x.ndim - 2}d"))
    for case in cases:
        y = keras.tree.flatten(case.apply(inputs[case.rank - 1], "channels_last"))
        outputs += [(f"{case.name}_{number}".lower(), part) for number, part in enumerate(y)]
    ranks = sorted({case.rank for case in cases})
    model = keras.Model([inputs[rank - 1] for rank in ranks], dict(sorted(outputs)))
    return model, [INPUTS[rank - 1] for rank in ranks]


def check(route, form, cases, folder):
    """`route(folder, model, inputs)` exports and runs. It returns None if it can only convert."""
    model, inputs = _network(cases, form)
    wanted = zoo.expected(model, inputs)
    if form == TWIN:
        model = to_keras(model)
        zoo.expected(model, inputs)  # Keras exports only a model that has been called
    if (found := route(folder, model, inputs)) is None:
        return
    found = found if isinstance(found, dict) else dict(zip(sorted(wanted), found, strict=True))
    assert found.keys() == wanted.keys()
    for name, y in wanted.items():
        tolerance = 0.04 * max(abs(y).max(), 6) if route is int8 and y.dtype.kind == "f" else 1e-4
        np.testing.assert_allclose(found[name], y, 1e-5, tolerance, err_msg=name)


def cases_but(pattern):
    return [case for case in CASES if not (pattern and re.search(pattern, case.name))]


def saved_model(folder, model, inputs):
    import tensorflow as tf

    model.export(folder / "model", verbose=False)
    loaded = tf.saved_model.load(folder / "model")
    return loaded.serve(inputs)


def onnx(folder, model, inputs):
    return runtimes.Onnx(folder, model)(inputs)


def litert(folder, model, inputs):
    return runtimes.LiteRT(folder, model)(inputs)


def int8(folder, model, inputs):
    """Fails if any tensor holds floats."""
    import tensorflow as tf
    from ai_edge_litert.interpreter import Interpreter

    model.export(folder / "model", verbose=False)
    converter = tf.lite.TFLiteConverter.from_saved_model(str(folder / "model"), ["serving_default"])
    feed = dict(zip((x.name for x in model.inputs), inputs))
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    converter.representative_dataset = lambda: [feed]
    converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS_INT8]
    converter.inference_input_type = converter.inference_output_type = tf.int8
    interpreter = Interpreter(model_content=converter.convert())
    assert all(np.dtype(t["dtype"]).kind != "f" for t in interpreter.get_tensor_details())
    runner = interpreter.get_signature_runner()
    for name, details in runner.get_input_details().items():
        scale, zero = details["quantization"]
        feed[name] = np.round(feed[name] / scale + zero).clip(-128, 127).astype("int8")
    found = runner(**feed)
    for name, details in runner.get_output_details().items():
        scale, zero = details["quantization"]
        found[name] = (found[name].astype(float) - zero) * (scale or 1)
    return found


ON_OPENVINO = """
import os
os.environ["KERAS_BACKEND"] = "openvino"
import keras, numpy as np
inputs = list(np.load("inputs.npz").values())
np.savez("outputs.npz", **keras.saving.load_model("model.keras").predict_on_batch(inputs))
"""


def openvino(folder, model, inputs):
    model.save(folder / "model.keras")
    np.savez(folder / "inputs.npz", *inputs)
    subprocess.run([sys.executable, "-c", ON_OPENVINO], cwd=folder, check=True)
    return dict(np.load(folder / "outputs.npz"))


def torch_export(folder, model, inputs):
    import torch

    shapes = [([{0: torch.export.Dim.DYNAMIC}] * len(inputs),)]  # as `*args` holds them
    model.export(folder / "model.pt2", format="torch", verbose=False, dynamic_shapes=shapes)
    return zoo.host(torch.export.load(folder / "model.pt2").module()([*map(torch.tensor, inputs)]))


def jax_export(folder, model, inputs):
    import jax

    scope, specs = jax.export.SymbolicScope(), []
    for x in model.inputs:
        names = [size or f"{x.name}_{dim}" for dim, size in enumerate(x.shape)]
        shape = jax.export.symbolic_shape(", ".join(map(str, names)), scope=scope)
        specs.append(jax.ShapeDtypeStruct(shape, "float32"))
    return jax.export.export(jax.jit(lambda inputs: model(inputs)))(specs).call(inputs)
