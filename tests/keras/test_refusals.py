"""Bad arguments, configs and inputs get an error that names them."""

import json
import math
import zipfile

import keras
import numpy as np
import pytest

from keras_pooling import layers, ops
from tests.keras.catalogue import ARGUMENTS, CASES, quick_on, tied

pytestmark = quick_on("tensorflow", "torch")  # JAX changes no refusal

each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)

SIZES = [0, -1, 1.5, True, "2", 2**24 + 1, (2, 2, 2, 2), ()]
FLAGS = ["yes", 2, None]
INVALID = {
    "data_format": ["NHWC", 1],
    "pool_size": [*SIZES, None],
    "strides": SIZES,
    "dilation_rate": [*SIZES, None],
    "divisor_override": SIZES,
    "output_size": SIZES,
    "padding": ["full", -1, 0.5, 99, None, ((1, 1, 1),) * 2],
    "pooling_ratio": [0.5, -1, math.nan, math.inf, "2", True, (2, 2, 2, 2)],
    "boundaries": [((1, 13),), ((0, 5, 5, 13),), ((0, 1.5, 13),), ((0,),), 3],
    "seed": [-1, 2**31, 0.5, True, "0", (1, 2)],
    "inference": ["mean", "", True, 0],
    "mask_rule": ["all", "", True, 0],
    "p": [0, -2, math.nan, "two", None],
    "levels": [(), 2, (1, 0), "124", None],
    "epsilon": [0, -1, math.nan, math.inf, "1e-6", None],
    "rounding": ["ceil", None],
    "follow_mask": FLAGS,
    "keepdims": FLAGS,
    "mode": ["median", None],
    "pad_mode": ["zeros", None],
    "units": [*SIZES, None],
    "spatial_scale": [0, -1, math.nan, math.inf, "1", None],
    "canonical_size": [0, -1, math.nan, "1", None],
    "canonical_stride": [0, -1, math.inf, "1", None],
    "sampling_ratio": [-2, 1.5, True, "2", (2, 2)],
    "aligned": FLAGS,
    "per_channel": FLAGS,
    "return_scores": FLAGS,
    "ceil_mode": FLAGS,
    "count_include_pad": FLAGS,
    "deterministic": FLAGS,
    "overlapping": FLAGS,
    "per_sample": FLAGS,
    "propagate_nans": FLAGS,
    "pseudo_random": FLAGS,
    "return_indices": FLAGS,
}
TARGETS = {"pooling_ratio", "output_size", "boundaries"}


@each_case
def test_every_argument_refuses_invalid_values(case):
    kind, config = type(case.layer()), case.layer().get_config()
    unused_targets = TARGETS - set(ARGUMENTS[case.name])
    names = config.keys() - keras.Layer().get_config().keys() - unused_targets
    assert names
    for name in names:
        assert INVALID[name]
        is_optional = name == "pool_size" and "Fractional" in case.name
        for value in SIZES if is_optional else INVALID[name]:
            with pytest.raises(ValueError, match=f"`{name}` .*Received: {name}="):
                kind(**{**ARGUMENTS[case.name], name: value})
            with pytest.raises((TypeError, ValueError), match=f"Received: {name}="):
                kind.from_config({**config, name: value})


@each_case
def test_unknown_config_entry_is_named(case):
    layer = case.layer()
    with pytest.raises((TypeError, ValueError), match=r"Unrecognized keyword .*'pool_mode'"):
        type(layer).from_config({**layer.get_config(), "pool_mode": 1})


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"pooling_ratio": 0.5}, "Received: pooling_ratio=0.5"),
        ({"pooling_ratio": 99}, r"`pooling_ratio` must not exceed the 8 cells"),
        ({"jitter": True}, r"Unrecognized keyword .*'jitter'"),
    ],
)
def test_edited_file_is_refused(entry, message, tmp_path):
    inputs = keras.Input((8, 1))
    keras.Model(inputs, layers.FractionalMaxPooling1D(1.5)(inputs)).save(tmp_path / "good.keras")
    with zipfile.ZipFile(tmp_path / "good.keras") as good:
        files = {name: good.read(name) for name in good.namelist()}
    config = json.loads(files["config.json"])
    config["config"]["layers"][1]["config"].update(entry)
    with zipfile.ZipFile(tmp_path / "bad.keras", "w") as bad:
        for name, content in {**files, "config.json": json.dumps(config)}.items():
            bad.writestr(name, content)
    with pytest.raises((TypeError, ValueError), match=message):
        keras.saving.load_model(tmp_path / "bad.keras")


@pytest.mark.parametrize(
    ("kind", "arguments", "message"),
    [
        (layers.FractionalMaxPooling2D, {}, "exactly one of"),
        (layers.FractionalAveragePooling2D, dict(pooling_ratio=2, output_size=3), "exactly one of"),
        (layers.FractionalMaxPooling1D, dict(boundaries=[0, 2], per_sample=True), "`per_sample`"),
        (layers.MaxPooling2D, dict(padding="causal"), "`padding`"),
        (layers.AdaptiveMaxPooling2D, dict(output_size=2, follow_mask=True), "1-D pooling alone"),
        (layers.SpatialPyramidPooling3D, dict(follow_mask=True), "1-D pooling alone"),
        (layers.AdaptiveMaxPooling1D, dict(output_size=[None], follow_mask=True), "fixed number"),
        (layers.SpatialPyramidPooling1D, dict(levels=[2**16], follow_mask=True), "up to 32768"),
        (layers.GeneralizedMeanPooling1D, dict(p=math.inf), "Received: p=inf"),
    ],
)
def test_arguments_that_do_not_go_together(kind, arguments, message):
    with pytest.raises(ValueError, match=message):
        kind(**arguments)


@pytest.mark.parametrize(
    ("layer", "name"),
    [
        (layers.MaxPooling1D(4), "pool_size"),
        (layers.AveragePooling1D(2, dilation_rate=3), "pool_size"),
        (layers.LpPooling1D(4), "pool_size"),
        (layers.MaxPooling1D(2, 1, "same", dilation_rate=4), "dilation_rate"),
        (layers.BlurPooling1D(7), "pool_size"),
        (layers.ChannelMaxPooling(3), "pool_size"),
        (layers.FractionalMaxPooling1D(3.5), "pooling_ratio"),
        (layers.FractionalAveragePooling1D(output_size=4), "output_size"),
        (layers.FractionalMaxPooling1D(boundaries=[0, 2, 4]), "boundaries"),
    ],
)
def test_windows_that_do_not_fit_are_refused_while_building_and_calling(layer, name):
    for x in (keras.Input((3, 2)), tied((1, 3, 2))):
        with pytest.raises(ValueError, match=f"Received: {name}="):
            layer(x)


@each_case
def test_inputs_of_a_wrong_rank_or_type_are_refused_while_building_and_calling(case):
    def call(x):
        if "Unpooling" in case.name:
            x = [x, keras.ops.cast(keras.ops.real(x), "int32"), x][: 3 - len(ARGUMENTS[case.name])]
        if "ROI" in case.name:
            shape, symbolic = (2, 2 * case.rank), keras.backend.is_keras_tensor(x)
            levels = [x] * len(ARGUMENTS[case.name].get("strides", [1]))
            x = [*levels, keras.Input(shape) if symbolic else np.zeros((1, *shape), "float32")]
        return case.layer()(x)

    wrong = (13,) * (5 if "Channel" in case.name else case.rank)
    for x in (keras.Input(wrong), np.zeros((1, *wrong), "float32")):
        with pytest.raises(ValueError, match=r"ndim|axes"):
            call(x)
    right = (13,) * (case.rank + 1)
    for x in (keras.Input(right, dtype="complex64"), np.zeros((1, *right), "complex64")):
        with pytest.raises(TypeError, match=r"Received: inputs\.dtype=complex64"):
            call(x)


@pytest.mark.parametrize(
    "layer",
    [
        layers.AdaptiveMaxPooling1D(2),
        layers.GlobalAveragePooling1D(),
        layers.SpatialPyramidPooling1D(),
    ],
    ids=type,
)
def test_empty_spatial_axis_is_refused(layer):
    for x in (keras.Input((0, 2)), tied((1, 0, 2))):
        with pytest.raises(ValueError, match="at least one cell"):
            layer(x)


@pytest.mark.parametrize("symbolic", [True, False])
def test_unpooling_checks_its_three_inputs(symbolic):
    def tensor(steps, dtype="float32"):
        return keras.Input((steps, 2), dtype=dtype) if symbolic else np.zeros((1, steps, 2), dtype)

    values, indices, like = tensor(3), tensor(3, "int32"), tensor(6)
    for inputs in (values, [values, indices], [values, indices, like, like]):
        with pytest.raises(ValueError, match=r"\[values, indices, like\]"):
            layers.MaxUnpooling1D()(inputs)
    with pytest.raises(ValueError, match=r"\[values, indices\], .* `output_size` is \(6,\)"):
        layers.MaxUnpooling1D(output_size=6)([values, indices, like])
    with pytest.raises(ValueError, match="same for values and indices"):
        layers.MaxUnpooling1D()([like, indices, like])
    with pytest.raises(TypeError, match="`indices` must hold integers"):
        layers.MaxUnpooling1D()([values, values, like])


def test_op_on_a_symbolic_tensor_names_the_layer():
    with pytest.raises(TypeError, match="`FractionalMaxPooling3D`"):
        ops.fractional_max_pool(keras.Input((4, 4, 4, 1)), 2, seed=0)


def test_an_op_without_a_layer_is_sent_to_the_users_own_which_then_works():
    class Modes(keras.Layer):
        def call(self, x):
            return ops.mode_pool(x, 3)

    labels = keras.Input((6, 1), dtype="int32")
    with pytest.raises(TypeError, match=r"is symbolic.*use a layer of your own"):
        ops.mode_pool(labels, 3)
    model = keras.Model(labels, Modes()(labels))
    x = np.array([7, 2, 7, 9, 4, 5], "int32").reshape(1, 6, 1)
    assert model.predict(x, verbose=0).ravel().tolist() == [7, 4]
