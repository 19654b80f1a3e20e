"""Every form of stock ops runs, by its name, against the reference. The manual lists them all."""

import io
import logging
import re
from pathlib import Path
from unittest import mock

import jax
import jax2onnx
import keras
import numpy as np
import onnxruntime
import pytest
import torch

from keras_pooling import layers, ops, to_keras, use_engine
from keras_pooling.models import symbolic
from keras_pooling.ops.backends import jax as jax_backend
from keras_pooling.ops.backends import tensorflow as tensorflow_backend
from keras_pooling.ops.backends import torch as torch_backend
from keras_pooling.ops.backends.callers import Caller
from keras_pooling.ops.core.context import Context, Mode
from tests.conformance import Case, agree, check, data, inf, nan
from tests.devices import described_as
from tests.frameworks import GRAPH, JIT, TORCH, XLA

FORMS = {
    "TensorFlow": tensorflow_backend.FORMS,
    "JAX": jax_backend.forms.FORMS,
    "torch": torch_backend.FORMS,
    "Twins": symbolic.FORMS,
}
FINITE = data(np.random.default_rng(0), (2, 13, 12, 3), "float32")
SPECIAL = FINITE.copy()
SPECIAL[0, 2:4, 3, 0], SPECIAL[0, 7, 7], SPECIAL[1, 4:9, :6], SPECIAL[1, 0, 0] = nan, inf, -inf, nan
SPECIAL[0, :, :, 1], SPECIAL[1, 3:7, :4, 2] = nan, nan

MAX, WIDE_MAX = ("max_pool", {"pool_size": 2}), ("max_pool", {"pool_size": 3, "strides": 2})
PADDED_MIN = "min_pool", {"pool_size": 3, "strides": 2, "padding": 1}
AVERAGE = "average_pool", {"pool_size": 3, "strides": 2, "padding": "same"}
GLOBAL = "adaptive_max_pool", {"output_size": 1}
ADAPTIVE = "adaptive_max_pool", {"output_size": 5}
FRACTIONAL = "fractional_max_pool", {"pooling_ratio": 1.4, "overlapping": True, "seed": 1}
INDEXED = "max_pool", {"pool_size": 2, "return_indices": True}


def on(adapter, op, device="cpu"):
    def run():
        with described_as(adapter, device):
            for more in [{}, {"propagate_nans": False}][: 1 + ("average" not in op[0])]:
                check(Case(op[0], SPECIAL, {**op[1], **more}), adapter)

    return run


def in_a_sharded_program(op):
    """Such a program keeps our rules for derivatives, on stock ops."""

    def run():
        sharded = Context("JAX", mode=Mode.COMPILED, distributed=True)
        with mock.patch.object(jax_backend.context, "of_program", lambda _: sharded):
            check(Case(op[0], FINITE, op[1]), JIT)
        jax.clear_caches()

    return run


def behind_a_convolution(activation):
    def run():
        kernel, layouts = data(np.random.default_rng(1), (1, 1, 3, 32), "float32"), ("NHWC", "HWIO")

        def before(x):
            y = jax.lax.conv_general_dilated(
                x, kernel, (1, 1), "VALID", None, None, (*layouts, "NHWC")
            )
            return activation(y)

        y = jax.jit(lambda x: ops.max_pool(before(x), 2))(FINITE)
        wanted = Case("max_pool", np.asarray(before(FINITE)), MAX[1]).expected().values
        agree("fused", np.asarray(y), wanted, 1e-5)

    return run


def from_tensorflow(case):
    """Its forms for a runtime are TensorFlow's own ops, so the graph itself can run."""
    with mock.patch.object(tensorflow_backend.context, "caller", lambda: Caller.LITERT_CONVERTER):
        return GRAPH.call(case, case.x)[0]


def in_onnx_runtime(file, x):
    session = onnxruntime.InferenceSession(file)
    return session.run(None, {session.get_inputs()[0].name: x})[0]


def from_jax(case):
    return in_onnx_runtime(jax2onnx.to_onnx(case, [case.x.shape]).SerializeToString(), case.x)


def from_torch(case):
    module, file = torch.nn.Module(), io.BytesIO()
    module.forward = lambda x: case(x)
    torch.onnx.export(module, (torch.tensor(case.x),), file, dynamo=False)
    return in_onnx_runtime(file.getvalue(), case.x)


def as_a_twin(case):
    kinds = {"min_pool": layers.MinPooling2D, "adaptive_max_pool": layers.AdaptiveMaxPooling2D}
    layer = kinds.get(case.op, layers.MaxPooling2D)(**case.options)
    x = keras.Input(case.x.shape[1:])
    return np.asarray(to_keras(keras.Model(x, keras.tree.flatten(layer(x))[0]))(case.x))


def exported(route, op):
    def run():
        case = Case(op[0], FINITE, op[1])
        agree(case, route(case), case.expected().values, 1e-6)

    return run


def exports(route):
    ops = {"reduction": GLOBAL, "pooling op": PADDED_MIN, "gathers": ADAPTIVE}
    return {f"export: {name}": exported(route, op) for name, op in ops.items()}


CASES = {
    "TensorFlow": {
        **exports(from_tensorflow),
        "reduction": on(GRAPH, GLOBAL),
        "MaxPool under XLA": on(XLA, WIDE_MAX, "cuda"),
        "MaxPool with a branch": on(GRAPH, WIDE_MAX),
        "MaxPool with a correction": on(GRAPH, PADDED_MIN, "cuda"),
        "gathers": on(GRAPH, FRACTIONAL),
        "AvgPool": on(GRAPH, AVERAGE),
        "general": on(XLA, FRACTIONAL),
    },
    "JAX": {
        **exports(from_jax),
        "fused reduce_window": behind_a_convolution(jax.nn.relu),
        "fused maximum and sum": behind_a_convolution(jax.numpy.tanh),
        "reduction": on(JIT, GLOBAL, "cuda"),
        "reduce_window with winners": on(JIT, INDEXED, "cuda"),
        "reduce_window with NaN": on(JIT, PADDED_MIN, "tpu"),
        "gathers": on(JIT, FRACTIONAL, "cuda"),
        "summed windows": on(JIT, AVERAGE),
        "transposed average": in_a_sharded_program(
            ("average_pool", {"pool_size": 9, "strides": 1})
        ),
        "derivative of a norm": in_a_sharded_program(("lp_pool", {"pool_size": 2})),
        "general": on(JIT, FRACTIONAL),
    },
    "torch": {
        **exports(from_torch),
        "reduction": on(TORCH, GLOBAL, "cuda"),
        "pooling op": on(TORCH, ADAPTIVE, "cuda"),
        "plain pooling op": on(TORCH, PADDED_MIN, "mps"),
        "between edges": on(TORCH, FRACTIONAL, "cuda"),
        "general": on(TORCH, ADAPTIVE, "mps"),
    },
    "Twins": {**exports(as_a_twin), "general": exported(as_a_twin, INDEXED)},
}


@pytest.mark.parametrize(
    ("backend", "name"), [(backend, form.name) for backend in FORMS for form in FORMS[backend]]
)
def test_each_form_is_logged_and_right(backend, name, caplog):
    with caplog.at_level(logging.DEBUG, "keras_pooling"):
        CASES[backend][name]()
    assert f"portable: in the form {name!r}, for " in caplog.text


def test_numpy_arrays_have_the_general_form(caplog):
    with use_engine("portable"), caplog.at_level(logging.DEBUG, "keras_pooling"):
        ops.max_pool(FINITE, 2)
    assert "portable: in the form 'general', for window_max of a NumPy array" in caplog.text


def test_the_manual_lists_the_forms_in_order_with_their_devices():
    page = (Path(__file__).parents[2] / "docs" / "architecture.md").read_text("utf-8")
    rows = re.findall(rf"^\| ({'|'.join(FORMS)}) \| `(.+?)` \| (.+?) \|", page, re.MULTILINE)
    assert rows == [
        (backend, form.name, ", ".join(form.devices or ["any"]))
        for backend, forms in FORMS.items()
        for form in forms
    ]
