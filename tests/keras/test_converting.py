"""`to_keras` and `from_keras`."""

import functools
import subprocess
import sys

import keras
import numpy as np
import pytest

from keras_pooling import from_keras, layers, to_keras, use_engine
from keras_pooling.models.traversal import layers_within
from tests.keras.catalogue import CASES, LAYOUTS, QUICKEST, every_layer, host, samples, tied
from tests.keras.export import zoo

X = tied((3, 12, 10, 2)) / 4


def outputs(model, x):
    with use_engine("numpy"):
        return host(model(keras.tree.map_structure(keras.ops.convert_to_tensor, x)))


def assert_same(actual, wanted, tolerance=1e-5):
    for a, w in zip(keras.tree.flatten(actual), keras.tree.flatten(wanted), strict=True):
        assert a.dtype == w.dtype
        np.testing.assert_allclose(a.astype(float), w.astype(float), tolerance, tolerance)


def is_stock(model):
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
        ("channels_last", "float32", "float32", 1e-5),
        ("channels_first", "float32", "float32", 1e-5),
        ("channels_last", "float32", "int8", 1e-5),
    ],
)
def test_the_twin_of_every_layer_predicts_the_same(case, layout, policy, dtype, tolerance):
    twin, actual, wanted = twinned(layout, policy, dtype)
    assert is_stock(twin)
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
        (layers.MaxPooling2D(propagate_nans=False), "MaxPooling2D", (None, None, 2)),
        (layers.AveragePooling2D((2, 3), 1), "AveragePooling2D", (None, None, 2)),
        (layers.AveragePooling2D(2, ceil_mode=True), "AveragePooling2D", X.shape[1:]),
        (layers.FractionalMaxPooling2D(2, overlapping=True), "MaxPooling2D", X.shape[1:]),
        (layers.AdaptiveMaxPooling2D((8, 4)), "AdaptiveMaxPooling2D", X.shape[1:]),
    ],
    ids=lambda value: getattr(value, "name", str(value)).rstrip("_0123456789"),
)
def test_a_layer_that_keras_has_becomes_that_layer(layer, name, shape):
    model = sequential(layer, shape=shape)
    (twin,) = to_keras(model).layers
    if hasattr(keras.layers, name):  # older versions have no adaptive layers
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
    assert is_stock(twin) and {"pool", "pool_2"} <= {layer.name for layer in twin.layers}
    assert_same(outputs(twin, CLIPS["clips"]), outputs(model, CLIPS["clips"]))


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
        (lambda: [layers.MaxPooling2D(name="it")], {"dtype": "int32"}, "Cast"),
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
