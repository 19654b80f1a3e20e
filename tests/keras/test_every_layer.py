"""One checklist for every exported layer."""

import functools
import inspect
import json

import keras
import numpy as np
import pytest

from keras_pooling import layers
from tests.keras.catalogue import ARGUMENTS, CASES, LAYOUTS, every_layer, host, quick_on, samples

each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)

# Layout, dtype policy, input type.
SETTINGS = [
    pytest.param("channels_last", "float32", "float32", marks=quick_on("jax", "torch")),
    pytest.param("channels_first", "float32", "float32", marks=quick_on("torch")),
    pytest.param("channels_last", "mixed_float16", "float32", marks=quick_on("torch")),
    pytest.param(
        "channels_first", "mixed_bfloat16", "float32", marks=quick_on("tensorflow", "torch")
    ),
    pytest.param("channels_last", "float32", "int8", marks=quick_on("jax", "torch")),
]
ROUNDING = {"float32": 1e-6, "float16": 2**-10, "bfloat16": 2**-7}


def assert_same(actual, expected, roundings=1):
    assert keras.tree.flatten(expected)
    for a, e in zip(keras.tree.flatten(actual), keras.tree.flatten(expected), strict=True):
        assert keras.backend.standardize_dtype(a.dtype) == e.dtype.name
        rounding = ROUNDING.get(e.dtype.name, 0) * roundings
        a, e = host(a).astype("float64"), e.astype("float64")
        np.testing.assert_allclose(a, e, rtol=rounding, atol=rounding, strict=True)


def roundings(case):
    """Attention rounds its hidden layer and logits too, before it sums values of up to 6."""
    return 4 if "Attention" in case.name else 1


def computed(x, policy):
    """`x` as a layer with this policy sees it."""
    return x.astype(policy.removeprefix("mixed_")) if x.dtype.kind == "f" else x


@functools.cache
def predicted(layout, policy, dtype):
    model = every_layer(layout, dtype, dtype=policy)
    return model, model.predict_on_batch(samples(layout, dtype))


def test_the_catalogue_holds_every_exported_layer():
    assert {getattr(layers, name).__name__ for name in layers.__all__} == set(ARGUMENTS)


def read(layer, name):
    value = getattr(layer, name)
    return value.numpy() if isinstance(value, keras.Variable) else value


@each_case
def test_config_survives_json(case):
    layer = case.layer("channels_first", name="pool", dtype="mixed_float16")
    text = json.dumps(keras.saving.serialize_keras_object(layer), allow_nan=False)
    copy = keras.saving.deserialize_keras_object(json.loads(text))
    assert type(copy) is type(layer)
    assert copy.get_config() == layer.get_config()
    assert (copy.name, copy.compute_dtype) == ("pool", "float16")
    plain = type(layer).from_config(json.loads(json.dumps(layer.get_config(), allow_nan=False)))
    for name in (*ARGUMENTS[case.name], "data_format"):
        np.testing.assert_equal([read(copy, name), read(plain, name)], [read(layer, name)] * 2)


@each_case
def test_config_holds_every_argument(case):
    layer = case.layer()
    ours = [kind for kind in type(layer).__mro__ if kind.__module__.startswith("keras_pooling")]
    named = {name for kind in ours for name in inspect.signature(kind.__init__).parameters}
    assert named > {"self"}
    assert named - {"self", "args", "kwargs"} <= set(layer.get_config())


@pytest.mark.each_value(1)
@each_case
@pytest.mark.parametrize("layout", LAYOUTS)
def test_eager_call_equals_the_op(case, layout):
    x = samples(layout)[case.rank - 1]
    assert_same(case.apply(x, layout), case.expected(x, layout), roundings(case))


@each_case
@pytest.mark.parametrize(("layout", "policy", "dtype"), SETTINGS)
def test_model_predicts_the_op_with_the_inferred_shape_and_type(case, layout, policy, dtype):
    model, predictions = predicted(layout, policy, dtype)
    expected = case.expected(computed(samples(layout, dtype)[case.rank - 1], policy), layout)
    assert_same(predictions[case.name], expected, roundings(case))
    specs = keras.tree.flatten(model.output[case.name])
    for spec, y in zip(specs, keras.tree.flatten(expected), strict=True):
        assert (spec.shape, spec.dtype) == ((None, *y.shape[1:]), y.dtype.name)


@each_case
@pytest.mark.parametrize("layout", LAYOUTS)
def test_unknown_sizes_stay_unknown_and_channels_stay_known(case, layout):
    channels = -1 if layout == "channels_last" else 1
    x = samples(layout)[case.rank - 1]
    shape = [None] * x.ndim
    shape[channels] = x.shape[channels]
    spec = keras.tree.flatten(case.apply(keras.Input(batch_shape=shape), layout))[0]
    real = keras.tree.flatten(case.expected(x, layout))[0].shape
    fixed = len(real) == 2 or {"output_size", "boundaries", "keepdims"} & set(ARGUMENTS[case.name])
    wanted = [None, *(n if fixed else None for n in real[1:])]
    wanted[channels] = real[channels]
    assert spec.shape == tuple(wanted)


@each_case
def test_data_format_follows_keras_when_the_layer_is_made(case):
    keras.config.set_image_data_format("channels_first")
    try:
        first = case.layer()
    finally:
        keras.config.set_image_data_format("channels_last")
    assert first.get_config()["data_format"] == "channels_first"
    assert case.layer().get_config()["data_format"] == "channels_last"


@quick_on("torch")  # `test_fixtures.py` loads every layer on each backend
@pytest.mark.parametrize(("layout", "policy", "dtype"), SETTINGS[::3])
def test_saved_model_loads_and_predicts_the_same(layout, policy, dtype, tmp_path):
    model, predictions = predicted(layout, policy, dtype)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert [a.get_config() for a in loaded.layers] == [a.get_config() for a in model.layers]
    assert_same(loaded.predict_on_batch(samples(layout, dtype)), predictions)


class Gain(keras.Layer):
    def build(self, input_shape):
        self.gain = self.add_weight(shape=(), initializer="ones")

    def call(self, x):
        return x * self.gain


@functools.cache
def learned(layout, policy):
    """For each case, the gradient that one step of `fit` gave a gain in front of the layer."""
    gains = []

    def before(x):
        gains.append(Gain())
        return gains[-1](x)

    branches = every_layer(layout, before=before, dtype=policy)
    values = [keras.tree.flatten(y)[0] for y in branches.output.values()]
    flat = [keras.ops.cast(keras.layers.Flatten("channels_last")(y), "float32") for y in values]
    model = keras.Model(branches.inputs, keras.ops.concatenate(flat, 1))
    model.compile(
        keras.optimizers.SGD(1.0),
        lambda _, y: keras.ops.sum(y * y, 1) / 2,
        auto_scale_loss=False,
    )
    model.fit(samples(layout), np.zeros(3), shuffle=False, verbose=0)
    return {case: 1 - host(layer.gain) for case, layer in zip(CASES, gains)}


@each_case
@pytest.mark.parametrize(
    ("layout", "policy"),
    [
        pytest.param("channels_last", "float32", marks=quick_on("tensorflow", "torch")),
        pytest.param("channels_first", "mixed_bfloat16", marks=quick_on("jax", "torch")),
    ],
)
def test_fit_sends_the_right_gradient_through(case, layout, policy):
    x = samples(layout)[case.rank - 1]
    y = keras.tree.flatten(case.expected(x, layout, training=True))[0]
    # Every pooling scales with its input, so the loss is `gain**2 * sum(y**2) / 2` a sample.
    slope = np.sum(y * y)
    if "Attention" in case.name:  # but for its scores
        ends = [case.expected(x.astype(float) * gain, layout)[0] for gain in (1 + 1e-5, 1 - 1e-5)]
        slope = np.sum(ends[0] ** 2 - ends[1] ** 2) / 4e-5
    rounding = 1e-5 if policy == "float32" else 0.02
    np.testing.assert_allclose(learned(layout, policy)[case], slope / 3, rtol=rounding)
