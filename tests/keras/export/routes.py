"""The catalogue of layers on each export route: as twins, and as they are at two kinds of size."""

import os
import subprocess
import sys
from collections.abc import Callable
from typing import NamedTuple

import keras
import numpy as np

from keras_pooling import ensemble, layers, to_keras
from tests.keras.catalogue import ATTENTION, CASES, boxes, samples, tied
from tests.keras.export import runtimes, zoo

TWIN, FIXED, UNKNOWN = FORMS = "twin", "fixed sizes", "unknown sizes"
INPUTS = samples("channels_last")
INPUTS[0][0, 8:], INPUTS[0][1, 2:5] = 0, 0  # masked steps
INPUTS[1][0, ..., 0] = 0  # a dead channel
LARGER = [tied((2, *(n + 3 + a for a, n in enumerate(x.shape[1:-1])), x.shape[-1])) for x in INPUTS]
INT8_ERROR = {FIXED: 0.02, TWIN: 0.02, UNKNOWN: 0.025}
"""The larger inputs' means are so narrow that the input's own rounding is 1% of their range."""


class Default(NamedTuple):
    """A layer as most people make it."""

    name: str
    make: Callable

    @property
    def rank(self):
        return int(self.name[-2])

    def apply(self, x, layout):
        layer = self.make()
        if "Attention" in self.name:
            layer.build(x.shape)
            layer.set_weights(ATTENTION)
        return layer(keras.layers.Masking()(x) if self.name.startswith("Masked") else x)


def _defaults(prefix, **arguments):
    return [
        Default(prefix + name, lambda name=name, given=given: getattr(layers, name)(*given))
        for name, given in arguments.items()
    ]


def _two_stages(x):
    """A mask that is handed from pooling to pooling, past an op that drops it."""
    rank, mask = len(x.shape) - 2, keras.ops.greater(keras.ops.max(keras.ops.abs(x), -1), 0)
    kind = getattr(layers, f"MaxPooling{rank}D")
    for pool in kind(2), kind(3, 1, "same"):
        x, mask = pool(x, mask=mask) * 1, pool.compute_mask(x, mask)
    return getattr(layers, f"GlobalMaxPooling{rank}D")()(x, mask=mask)


LAYERS = [
    *CASES,
    *_defaults(
        "Default",
        MaxPooling2D=(2,),
        MaxPooling3D=(2,),
        MinPooling2D=(3, 2, 1),
        AveragePooling2D=(3, 2, "same"),
        FractionalMaxPooling2D=(1.4,),
        FractionalAveragePooling1D=(2**0.5,),
        BlurPooling2D=(),
        SpatialPyramidPooling2D=(),
    ),
    *_defaults(
        "Masked",
        MaxPooling1D=(2,),
        AveragePooling1D=(2,),
        AdaptiveMaxPooling1D=(3,),
        GlobalMaxPooling1D=(),
        GlobalAveragePooling1D=(),
        SequencePooling1D=(("mean", "max"),),
        AttentionPooling1D=(3,),
    ),
    Default("MaskedHandedOnPooling1D", lambda: _two_stages),
    Default("MaskedHandedOnPooling2D", lambda: _two_stages),
    Default("FractionalEnsemble2D", lambda: ensemble(layers.FractionalMaxPooling2D(1.4), 2)),
    Default(
        "MaskedFollowingAdaptiveMaxPooling1D",
        lambda: layers.AdaptiveMaxPooling1D(3, follow_mask=True),
    ),
]


def has_form(case, form):
    """The arguments of two cases fix the size of their input."""
    return form != UNKNOWN or case.name not in ("FractionalAveragePooling1D", "MaxUnpooling3D")


def _network(cases, form):
    """Each layer has an input of its own, since a quantiser ties a pooling's two ranges."""
    inputs, outputs = [], []
    batches = {name: [] for name in ("first", "larger")[: 1 + (form == UNKNOWN)]}

    def enter(name, arrays):
        sizes = [None] * (arrays[0].ndim - 2) if form == UNKNOWN else arrays[0].shape[1:-1]
        inputs.append(keras.Input((*sizes, arrays[0].shape[-1]), name=name.lower()))
        for batch, x in zip(batches.values(), arrays):
            batch.append(x)
        return inputs[-1]

    for case in sorted(cases, key=lambda case: case.name.lower()):
        x = enter(case.name, (INPUTS[case.rank - 1], LARGER[case.rank - 1]))
        if "ROI" in case.name:
            two = boxes(case.rank)
            given = enter(f"{case.name}_boxes", (two.repeat(3, 0), np.tile(two, (2, 2, 1))[:, 1:]))
            y = case.layer("channels_last")([*case.inputs(x, "channels_last")[:-1], given])
        else:
            y = case.apply(x, "channels_last")
        parts = enumerate(keras.tree.flatten(y))
        outputs += [(f"{case.name}_{number}".lower(), part) for number, part in parts]
    return keras.Model(inputs, dict(sorted(outputs))), list(batches.values())


def faults(route, form, cases, folder):
    """The outputs that differ from Python's, at unknown sizes for two batches.

    `route(folder, model, batches)` exports, and returns a function that runs the file. It returns
    None if it can only convert.
    """
    source, batches = _network(cases, form)
    model = to_keras(source) if form == TWIN else source
    zoo.expected(model, batches[0])  # Keras exports only a model that has been called
    run, wrong = route(folder, model, batches), []
    for inputs in batches if run else ():
        found, wanted = run(inputs), zoo.expected(source, inputs)
        found = found if isinstance(found, dict) else dict(zip(sorted(wanted), found, strict=True))
        assert found.keys() == wanted.keys()
        for name, y in wanted.items():
            actual = found[name]
            actual = zoo.host(actual) if keras.ops.is_tensor(actual) else np.asarray(actual)
            if actual.shape != y.shape:
                wrong.append(f"{name}: shape {actual.shape} for {y.shape}")
            elif route in (int8, quantised_onnx):
                if (error := _quantised_error(name, actual, y)) > INT8_ERROR[form]:
                    wrong.append(f"{name}: {error:.1%}")
            elif not np.allclose(actual, y, 1e-5, 1e-4):
                wrong.append(f"{name}: {abs(actual - y).max()}")
    if route in (onnx, litert):
        wrong += _spoiled_by_a_neighbour(run, batches[0])
    return wrong


def _spoiled_by_a_neighbour(run, inputs):
    """NaN and infinities in one sample must leave the others alone, whatever the runtime's rule."""
    mixed = [np.concatenate([bad[:1], x[1:]]) for bad, x in zip(zoo.spoiled(inputs), inputs)]
    pairs = enumerate(zip(run(mixed), run(inputs), strict=True))
    return [f"output {n}, beside NaN" for n, (a, b) in pairs if not np.allclose(a[1:], b[1:])]


def _quantised_error(name, actual, y):
    """As a share of the range that a quantiser gives `y`. For indices, the share that differs."""
    if y.dtype.kind != "f":
        return np.mean(actual != y)
    is_softmax = name == "attentionpooling1d_1"
    return abs(actual - y).max() / (1 if is_softmax else np.ptp(np.append(y, 0)))


def saved_model(folder, model, batches):
    import tensorflow as tf

    model.export(folder / "model", verbose=False)
    loaded = tf.saved_model.load(folder / "model")
    return lambda inputs: loaded.serve(inputs)


def onnx(folder, model, batches):
    return runtimes.Onnx(folder, model)


def quantised_onnx(folder, model, batches):
    """With signed weights, the products of any `Dense` saturate on x86 without VNNI."""
    from onnxruntime.quantization import QuantType

    types = {"activation_type": QuantType.QUInt8, "weight_type": QuantType.QUInt8}
    return runtimes.Onnx(folder, model).quantised(batches, **types)


def litert(folder, model, batches):
    return runtimes.LiteRT(folder, model)


def int8(folder, model, batches):
    """Keras's own export, with the converter's settings for integers alone."""
    import tensorflow as tf

    names = [x.name for x in model.inputs]
    return runtimes.LiteRT(
        folder,
        model,
        optimizations=[tf.lite.Optimize.DEFAULT],
        representative_dataset=lambda: [dict(zip(names, batch)) for batch in batches],
        target_spec={"supported_ops": [tf.lite.OpsSet.TFLITE_BUILTINS_INT8]},
    )


ON_OPENVINO = """
import os, zipfile
os.environ["KERAS_BACKEND"] = "openvino"
import keras, numpy as np
if b"keras_pooling" in zipfile.ZipFile("model.keras").read("config.json"):
    import keras_pooling
inputs = list(np.load("inputs.npz").values())
np.savez("outputs.npz", **keras.saving.load_model("model.keras").predict_on_batch(inputs))
"""


def openvino(folder, model, batches):
    """OpenVINO sends no usage statistics where `CI` is set."""
    model.save(folder / "model.keras")

    def run(inputs):
        np.savez(folder / "inputs.npz", *inputs)
        command, env = [sys.executable, "-c", ON_OPENVINO], {**os.environ, "CI": "true"}
        done = subprocess.run(command, cwd=folder, env=env, stderr=subprocess.PIPE, text=True)
        if done.returncode:
            raise RuntimeError(done.stderr)
        return dict(np.load(folder / "outputs.npz"))

    return run


def torch_export(folder, model, batches):
    import torch

    open_sizes = [
        {dim: torch.export.Dim.DYNAMIC for dim, size in enumerate(x.shape) if size is None}
        for x in model.inputs
    ]
    model.export(
        folder / "model.pt2",
        format="torch",
        verbose=False,
        input_signature=[[keras.InputSpec(shape=x.shape, dtype="float32") for x in batches[0]]],
        dynamic_shapes=[(open_sizes,)],  # as `*args` holds them
    )
    loaded = torch.export.load(folder / "model.pt2").module()
    return lambda inputs: loaded([*map(torch.tensor, inputs)])


def jax_export(folder, model, batches):
    import jax

    scope, specs = jax.export.SymbolicScope(), []
    for x in model.inputs:
        names = ["batch", *(size or f"{x.name}_{dim}" for dim, size in enumerate(x.shape[1:]))]
        shape = jax.export.symbolic_shape(", ".join(map(str, names)), scope=scope)
        specs.append(jax.ShapeDtypeStruct(shape, "float32"))
    return jax.export.export(jax.jit(lambda inputs: model(inputs)))(specs).call
