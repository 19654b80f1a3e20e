"""`to_keras` and `from_keras`: which layers they give. `test_copying.py` has what they keep."""

import functools
import subprocess
import sys

import keras
import numpy as np
import pytest

from keras_pooling import from_keras, layers, ops, to_keras, use_engine
from keras_pooling.layers.traversal import layers_within
from tests.keras.catalogue import (
    CASES,
    LAYOUTS,
    QUICKEST,
    every_layer,
    host,
    quick_on,
    samples,
    tied,
)
from tests.keras.export import zoo

X = tied((3, 12, 10, 2)) / 4


def outputs(model, x):
    with use_engine("numpy"):
        return host(model(keras.tree.map_structure(keras.ops.convert_to_tensor, x)))


def assert_same(actual, wanted, tolerance=1e-5):
    for a, w in zip(keras.tree.flatten(actual), keras.tree.flatten(wanted), strict=True):
        assert a.dtype == w.dtype
        np.testing.assert_allclose(a.astype(float), w.astype(float), tolerance, tolerance)


def is_of_keras(model):
    kinds = {type(layer) for layer in layers_within(model)}
    return keras.layers.Lambda not in kinds and {k.__module__[:6] for k in kinds} == {"keras."}


@functools.cache
def twinned(layout, policy="float32", dtype="float32"):
    model = every_layer(layout, dtype, dtype=policy)
    twin, x = to_keras(model), samples(layout, dtype)
    return twin, *(outputs(QUICKEST.compiled(each), x) for each in (twin, model))


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
@pytest.mark.parametrize(
    ("layout", "policy", "dtype", "tolerance"),
    [
        pytest.param("channels_last", "float32", "float32", 1e-5, marks=quick_on("jax")),
        pytest.param("channels_first", "float32", "float32", 1e-5, marks=quick_on("torch")),
        pytest.param("channels_last", "float32", "int8", 1e-5, marks=quick_on("tensorflow")),
    ],
)
def test_the_twin_of_every_layer_predicts_the_same(case, layout, policy, dtype, tolerance):
    twin, actual, wanted = twinned(layout, policy, dtype)
    assert is_of_keras(twin)
    assert_same(actual[case.name], wanted[case.name], tolerance)


LOADING = """
import sys
sys.modules["keras_pooling"] = None
import keras, numpy as np
for layout in sys.argv[1:]:
    inputs = list(np.load(f"{layout}.npz").values())
    outputs = keras.saving.load_model(f"{layout}.keras").predict_on_batch(inputs)
    np.savez(f"{layout} out.npz", *keras.tree.flatten(outputs))
"""


@pytest.mark.slow
def test_the_twin_loads_where_the_package_cannot_be_imported(tmp_path):
    layout = LAYOUTS[keras.backend.backend() == "torch"]
    twin, _, wanted = twinned(layout)
    twin.save(tmp_path / f"{layout}.keras")
    np.savez(tmp_path / f"{layout}.npz", *samples(layout))
    subprocess.run([sys.executable, "-c", LOADING, layout], cwd=tmp_path, check=True)
    assert_same(list(np.load(tmp_path / f"{layout} out.npz").values()), wanted)


def sequential(*stack, shape=X.shape[1:], **options):
    return keras.Sequential([keras.Input(shape, **options), *stack], name="network")


@pytest.mark.parametrize(
    ("layer", "name", "shape"),
    [
        (layers.MaxPooling2D(3, 2, "same"), "MaxPooling2D", (None, None, 2)),
        (layers.AveragePooling2D((2, 3), 1), "AveragePooling2D", (None, None, 2)),
        (layers.AveragePooling2D(2, ceil_mode=True), "AveragePooling2D", X.shape[1:]),
        (layers.FractionalMaxPooling2D(2, overlapping=True), "MaxPooling2D", X.shape[1:]),
        (layers.AdaptiveMaxPooling2D((6, 2)), "MaxPooling2D", X.shape[1:]),
    ],
    ids=lambda value: getattr(value, "name", str(value)).rstrip("_0123456789"),
)
def test_a_layer_that_keras_has_becomes_that_layer(layer, name, shape):
    model = sequential(layer, shape=shape)
    (twin,) = to_keras(model).layers
    assert type(twin) is getattr(keras.layers, name)
    assert twin.name == layer.name
    assert_same(outputs(twin, X), outputs(model, X))


def test_adaptive_twins_are_right_under_a_compiler_for_awkward_lengths():
    x = keras.Input((42, 1))
    model = keras.Model(x, [layers.AdaptiveAveragePooling1D(m)(x) for m in (3, 7, 14, 18, 30, 50)])
    twin, signal = to_keras(model), tied((2, 42, 1))
    twin.compile(jit_compile=keras.backend.backend() != "torch")
    assert_same(twin.predict_on_batch(signal), outputs(model, signal))


def test_mixed_precision_keeps_its_types():
    options = {"dtype": "mixed_float16"}
    x = keras.Input(X.shape[1:])
    kinds = layers.FractionalMaxPooling2D, layers.FractionalAveragePooling2D, layers.LpPooling2D
    model = keras.Model(x, [kind(3, **options)(x) for kind in kinds])
    assert_same(outputs(to_keras(model), X), outputs(model, X), 2**-9)


def test_a_twin_of_a_norm_overflows_no_sooner_than_the_layer():
    model = sequential(layers.LpPooling2D(3, 2, "same", p=7))
    assert_same(outputs(to_keras(model), X * 1e30) / 1e30, outputs(model, X))


def nested(module):
    """Shared, nested and wrapped layers, with weights and statistics."""
    keras.utils.set_random_seed(0)
    clips = keras.Input((2, *X.shape[1:]), name="clips")
    shared = module.MaxPooling2D(3, 2, "same", name="shared")
    normal = keras.layers.Normalization(name="normal")
    normal.adapt(X + 1)
    inner = keras.Sequential(
        [normal, keras.layers.Conv2D(3, 2), module.AveragePooling2D(2)], name="inner"
    )
    x = keras.layers.TimeDistributed(module.MaxPooling2D(2, 1), name="frames")(clips)
    x = keras.layers.BatchNormalization(name="norm")(inner(x[:, 0] + x[:, 1]))
    block_input = keras.Input((None, None, 3))
    block = keras.Model(block_input, keras.layers.Dense(3)(shared(block_input)), name="block")
    model = keras.Model({"clips": clips}, {"y": shared(block(x))}, name="outer")
    model.get_layer("norm").moving_mean.assign(np.arange(3))
    return model


CLIPS = {"clips": tied((3, 2, *X.shape[1:])) / 4}


@pytest.mark.parametrize(
    ("convert", "module"), [(from_keras, keras.layers), (to_keras, layers)], ids=["from", "to"]
)
def test_structure_names_and_weights_are_kept_and_the_argument_is_left_alone(convert, module):
    model = nested(module)
    config, wanted = model.get_config(), outputs(model, CLIPS)
    made = convert(model)
    assert_same(outputs(made, CLIPS), wanted)
    names = [[each.name for each in m.layers] for m in (made, model)]
    assert (made.name, names[0]) == (model.name, names[1])
    pools = [each for each in layers_within(made) if "Pooling" in type(each).__name__]
    package = "keras_pooling" if convert is from_keras else "keras"
    assert [type(each).__module__.split(".")[0] for each in pools] == [package] * 3
    made.set_weights([weight + 1 for weight in made.get_weights()])
    assert model.get_config() == config
    assert_same(outputs(model, CLIPS), wanted)


def test_one_layer_at_two_sizes_and_in_a_wrapper():
    pool, x = layers.FractionalMaxPooling2D(1.4, name="pool"), keras.Input((2, *X.shape[1:]))
    frames = keras.layers.TimeDistributed(layers.FractionalAveragePooling2D(1.2))(x)
    model = keras.Model(x, pool(pool(frames[:, 1])))
    twin = to_keras(model)
    assert is_of_keras(twin) and {"pool", "pool_2"} <= {layer.name for layer in twin.layers}
    assert_same(outputs(twin, CLIPS["clips"]), outputs(model, CLIPS["clips"]))


@quick_on("tensorflow", "torch")
def test_indices_find_their_way_into_a_nested_model():
    x = keras.Input(X.shape[1:])
    encoder = keras.Model(x, layers.MaxPooling2D(3, 2, return_indices=True)(x))
    parts = [keras.Input(y.shape[1:], dtype=y.dtype) for y in (*encoder.output, x)]
    decoder = keras.Model(parts, layers.MaxUnpooling2D()(parts))
    image = keras.Input(X.shape[1:])
    model = keras.Model(
        image, zoo.segnet((12, 10))(keras.layers.Dense(4)(decoder([*encoder(image), image])))
    )
    assert_same(outputs(to_keras(model), X), outputs(model, X))
    with pytest.raises(ValueError, match=r"MaxUnpooling2D.*fixed `batch_size`"):
        to_keras(decoder)


@pytest.mark.parametrize("chain", [keras.Sequential, keras.layers.Pipeline])
def test_unpooling_at_the_head_of_a_chain(chain):
    x = keras.Input(X.shape[1:])
    pooled = layers.MaxPooling2D(3, 2, return_indices=True)(x)
    model = keras.Model(x, chain([layers.MaxUnpooling2D(), keras.layers.ReLU()])([*pooled, x]))
    assert_same(outputs(to_keras(model), X), outputs(model, X))


def test_unpooling_by_any_indices_at_a_fixed_batch_size():
    parts = [keras.Input(X.shape[1:], 3, dtype) for dtype in ("float32", "int32", "float32")]
    model = keras.Model(parts, layers.MaxUnpooling2D()(parts))
    inputs = [X, np.random.default_rng(0).integers(0, 120, X.shape, "int32"), X]
    assert_same(outputs(to_keras(model), inputs), outputs(model, inputs))


class Custom(keras.Model):
    def __init__(self, **options):
        super().__init__(**options)
        self.pools = [layers.MaxPooling2D()]

    def call(self, x):
        return self.pools[0](x)


class Doubling(layers.MaxPooling2D):
    def call(self, inputs):
        return 2 * super().call(inputs)


@pytest.mark.parametrize(
    ("stack", "options", "remedy"),
    [
        (
            lambda: [layers.FractionalMaxPooling2D(1.5, name="it")],
            {"shape": (None, 9, 1)},
            "fixed sizes",
        ),
        (
            lambda: [keras.layers.Masking(), layers.MaxPooling1D(name="it")],
            {"shape": (8, 1)},
            "mask",
        ),
        (
            lambda: [keras.layers.Masking(), keras.Sequential([layers.LpPooling1D(2, name="it")])],
            {"shape": (8, 1)},
            "mask",
        ),
        (lambda: [layers.BlurPooling1D(name="it")], {"shape": (None, 1)}, "fixed sizes"),
        (lambda: [Custom(name="it")], {}, "Functional"),
        (lambda: [Doubling(name="it")], {}, "layer of its own"),
    ],
)
def test_a_refusal_names_the_layer_and_the_remedy(stack, options, remedy):
    model = sequential(*stack(), **options)
    for form in (model, keras.Model(model.inputs, model.outputs)):
        with pytest.raises(ValueError, match=f"Layer 'it' .*{remedy}"):
            to_keras(form)


@pytest.mark.parametrize("convert", [from_keras, to_keras])
def test_a_subclassed_model_is_refused_and_the_remedy_works(convert):
    model, x = Custom(), keras.Input(X.shape[1:])
    with pytest.raises(TypeError, match=r"keras.Model\(x, model.call\(x\)\)"):
        convert(model)
    assert_same(outputs(convert(keras.Model(x, model.call(x))), X), outputs(model, X))


def test_a_model_that_is_not_built_and_one_that_is_compiled():
    model = keras.Sequential([keras.layers.Dense(2), keras.layers.MaxPooling2D()])
    model.compile("sgd", "mae")
    made = from_keras(model)
    assert type(made.layers[1]) is layers.MaxPooling2D
    assert made.evaluate(X * 0, np.ones((3, 6, 5, 2)), verbose=0) == pytest.approx(1)


APPLICATION = {"jax": "ResNet50", "tensorflow": "DenseNet121", "torch": "InceptionV3"}


@pytest.mark.slow
def test_an_application_predicts_the_same_and_loads_its_weights_file(tmp_path):
    build = getattr(keras.applications, APPLICATION[keras.backend.backend()])
    model = build(weights=None, include_top=False, input_shape=(75, 75, 3))
    made, x = from_keras(model), tied((1, 75, 75, 3)) / 6
    kinds = [
        {type(layer) for layer in m.layers if "Pooling" in type(layer).__name__}
        for m in (model, made)
    ]
    assert kinds[1] == {getattr(layers, kind.__name__) for kind in kinds[0]} != set()
    wanted = model.predict_on_batch(x)
    scale = abs(wanted).max()
    assert_same(made.predict_on_batch(x) / scale, wanted / scale)
    model.save_weights(tmp_path / "model.weights.h5")
    made.set_weights([weight * 0 for weight in made.get_weights()])
    made.load_weights(tmp_path / "model.weights.h5")
    assert_same(made.predict_on_batch(x) / scale, wanted / scale)


@pytest.mark.parametrize("sizes", [(12, 8), (8, 12)])
def test_a_layer_that_is_called_twice_gets_a_twin_for_each_size(sizes):
    pool, inputs = layers.AdaptiveAveragePooling2D(1), [keras.Input((n, n, 1)) for n in sizes]
    twin = to_keras(keras.Model(inputs, [pool(x) for x in inputs]))
    ramps = [np.arange(n * n, dtype="float32").reshape(1, n, n, 1) for n in sizes]
    assert [y.item() for y in outputs(twin, ramps)] == [(n * n - 1) / 2 for n in sizes]


class Embedded(keras.Layer):
    """Its mask shows on no symbolic tensor."""

    def build(self, input_shape):
        self.masking = keras.layers.Masking()

    def call(self, x):
        return self.masking(x)


PADDED = np.array([[-1, -2, 0], [0, 0, 0]], "float32")[..., None]
MASK_SOURCES = {
    "nested": lambda: [keras.Sequential([keras.layers.Masking()])],
    "custom": lambda: [Embedded()],
    "passed on": lambda: [keras.layers.Masking(), keras.Sequential([keras.layers.Dropout(0.5)])],
}


@pytest.mark.parametrize("source", MASK_SOURCES)
def test_a_mask_is_found_wherever_it_comes_from(source):
    def model(head):
        return sequential(*MASK_SOURCES[source](), head, shape=(3, 1))

    with pytest.raises(ValueError, match=r"Layer 'it' .* a mask"):
        to_keras(model(layers.GlobalMaxPooling1D(name="it")))
    twin = to_keras(model(layers.GlobalAveragePooling1D()))
    assert outputs(twin, PADDED).ravel().tolist() == [-1.5, 0]


def test_a_mask_that_a_layer_drops_rules_no_twin_out():
    stack = keras.layers.Masking(), keras.layers.Conv1D(1, 1), layers.GlobalMaxPooling1D()
    model = sequential(*stack, shape=(3, 1))
    assert_same(outputs(to_keras(model), PADDED), outputs(model, PADDED))


def test_a_model_with_no_input_is_refused_if_a_mask_may_reach_a_pooling():
    with pytest.raises(ValueError, match="Give the model an `Input`"):
        to_keras(keras.Sequential([keras.layers.Masking(), layers.MaxPooling1D()]))


def test_the_twin_of_an_average_ignores_a_mask_of_frames():
    frames = keras.layers.TimeDistributed(layers.GlobalAveragePooling1D())
    x, mask = keras.Input((2, 3, 1)), keras.Input((2,), dtype="bool")
    model, inputs = keras.Model([x, mask], frames(x, mask=mask)), [PADDED[None], [[True, False]]]
    inputs[1] = np.array(inputs[1])
    assert_same(outputs(to_keras(model), inputs), outputs(model, inputs))


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
@pytest.mark.parametrize("shape", [(32, 32, 1), (None, None, 1)])
def test_a_twin_sums_in_32_bits(policy, shape):
    x = keras.Input(shape)
    pools = layers.AveragePooling2D(32, dtype=policy), layers.GlobalAveragePooling2D(dtype=policy)
    twin = to_keras(keras.Model(x, [pool(x) for pool in pools]))
    found = outputs(twin, np.full((1, 32, 32, 1), 100, "float32"))
    assert [y.astype(float).item() for y in found] == [100, 100]


class Median(layers.AveragePooling2D):
    def _bound(self, training):
        return lambda x: keras.ops.median(x, (1, 2), keepdims=True)


class OtherOp(layers.AveragePooling2D):
    _op = staticmethod(ops.lp_pool)


@pytest.mark.parametrize("kind", [Median, OtherOp])
def test_a_subclass_that_pools_in_its_own_way_has_no_twin(kind):
    with pytest.raises(ValueError, match=r"Layer 'it' .* overrides `_"):
        to_keras(sequential(kind(2, name="it")))


@pytest.mark.parametrize(("convert", "module"), [(from_keras, keras.layers), (to_keras, layers)])
def test_a_subclass_that_only_sets_arguments_is_converted(convert, module):
    class Halving(module.MaxPooling2D):
        def __init__(self):
            super().__init__(2, padding="same")

    model = sequential(Halving())
    (made,) = convert(model).layers
    assert type(made) is (layers if convert is from_keras else keras.layers).MaxPooling2D
    assert_same(outputs(made, X), outputs(model, X))


class Block(keras.Layer):
    def __init__(self, **options):
        super().__init__(**options)
        self.pools = [
            keras.layers.MaxPooling2D(name="inner"),
            keras.layers.GlobalMaxPool2D(name="head"),
        ]

    def call(self, x):
        return self.pools[0](x) + self.pools[1](x)[:, None, None]


class Negated(keras.layers.MaxPooling2D):
    def call(self, x):
        return -super().call(-x)


@pytest.mark.parametrize("include_global", [False, True])
def test_pooling_that_stays_is_named_in_one_warning(include_global):
    x = keras.Input(X.shape[1:])
    y = keras.ops.max_pool(Negated(1, name="own")(Block()(x)), 2, 2)
    model = keras.Model(x, keras.layers.GlobalAveragePooling2D(name="mean")(y))
    with pytest.warns(UserWarning, match="has left") as caught:
        made = from_keras(model, include_global=include_global)
    (message,) = [str(each.message) for each in caught if "has left" in str(each.message)]
    named = [name in message for name in ("inner", "own", "max_pool", "head", "mean")]
    assert named == [True, True, True, include_global, False]
    assert (type(made.get_layer("mean")) is layers.GlobalAveragePooling2D) == include_global
    assert_same(outputs(made, X), outputs(model, X))
