"""A converter's result saves and loads as its source does, and takes the source's state."""

import subprocess
import sys

import keras
import numpy as np
import pytest

from keras_pooling import from_keras, layers, replace_layers, to_keras
from tests.keras.catalogue import host, quick_on
from tests.keras.test_converting import X, assert_same, outputs, sequential
from tests.keras.test_copying import each_mode, fractional

pytestmark = quick_on("tensorflow", "torch")  # those two track attributes in ways of their own

registered = keras.saving.register_keras_serializable("tests")


class Described(keras.Model):
    """As KerasHub's models, it is saved as the arguments of its constructor."""

    def __setattr__(self, name, value):
        super().__setattr__(name, value)

    @classmethod
    def from_config(cls, config):
        return cls(**keras.saving.deserialize_keras_object(config))


@registered
class Backbone(Described):
    def __init__(self, width, ours=False, **options):
        x, stem = keras.Input(X.shape[1:]), keras.layers.Dense(width)
        pool = (layers if ours else keras.layers).MaxPooling2D()
        super().__init__(x, pool(stem(x)), **options)
        self.width, self.ours, self._stem = width, ours, stem

    def get_config(self):
        return {"width": self.width, "ours": self.ours, "name": self.name}


@registered
class Task(Described):
    def __init__(self, backbone, preprocessor, **options):
        head = keras.layers.Dense(2)
        y = head(keras.layers.GlobalAveragePooling2D()(backbone(backbone.input)))
        super().__init__(backbone.input, y, **options)
        self._backbone, self._preprocessor, self.heads = backbone, preprocessor, [head]

    def predict(self, x):
        return super().predict(host(self._preprocessor(x)), verbose=0)

    def get_config(self):
        return {"backbone": self._backbone, "preprocessor": self._preprocessor, "name": self.name}


@registered
class Unconfigured(keras.Model):
    """It loads with the defaults of its constructor."""

    def __init__(self, width=3, ours=False, **options):
        x, pool = keras.Input(X.shape[1:]), (layers if ours else keras.layers).MaxPooling2D()
        super().__init__(x, pool(keras.layers.Dense(width)(x)), **options)

    def train_step(self, *args):
        return super().train_step(*args)


@registered
class Stack(keras.Sequential):
    def __init__(self, width, ours=False, **options):
        pool = (layers if ours else keras.layers).MaxPooling2D()
        super().__init__([keras.Input(X.shape[1:]), keras.layers.Dense(width), pool], **options)
        self.width = width

    def train_step(self, *args):
        return super().train_step(*args)

    def get_config(self):
        return {"width": self.width}

    @classmethod
    def from_config(cls, config):
        return cls(**config)


def reloaded(model, folder):
    model.save(folder / "model.keras")
    return keras.saving.load_model(folder / "model.keras")


def to_fractional(model, **options):
    return replace_layers(model, fractional, **options)


@each_mode
@pytest.mark.parametrize("kind", [Backbone, Unconfigured, Stack])
def test_a_subclass_with_a_constructor_loads_with_its_new_graph(kind, share, tmp_path):
    made = to_fractional(kind(3), share_weights=share)
    loaded = reloaded(reloaded(from_keras(made), tmp_path), tmp_path)
    assert isinstance(loaded, kind) and type(loaded.layers[-1]) is layers.FractionalMaxPooling2D
    assert_same(outputs(loaded, X), outputs(made, X))


@pytest.mark.parametrize("convert", [from_keras, to_fractional, to_keras])
def test_a_task_keeps_its_preprocessor_and_backbone_through_a_file(convert, tmp_path):
    preprocessor = keras.layers.Normalization()
    preprocessor.adapt(X * 5 + 1)
    task = Task(Backbone(3, ours=convert is to_keras), preprocessor)
    made = convert(task)
    loaded = reloaded(made, tmp_path)
    for each in (made, loaded):
        assert each._backbone is each.layers[1] and each.heads[0] is each.layers[-1]
    wanted = made.predict(X) if convert is to_fractional else task.predict(X)
    assert_same([made.predict(X), loaded.predict(X)], [wanted] * 2)


@quick_on("torch")
def test_other_processes_load_a_subclass_and_its_twin(tmp_path):
    model = Backbone(3, ours=True)
    to_keras(model).save(tmp_path / "twin.keras")
    from_keras(model).save(tmp_path / "made.keras")
    program = (
        "import sys, keras; keras.saving.load_model(sys.argv[1] + '/twin.keras');"
        "assert 'keras_pooling' not in sys.modules; import keras_pooling;"
        "assert keras.saving.get_registered_object('keras_pooling>Rebuilt');"
        f"import {__name__}; assert keras.saving.load_model(sys.argv[1] + '/made.keras').width == 3"
    )
    subprocess.run([sys.executable, "-c", program, tmp_path], check=True)


def called_at_two_sizes(pool):
    inner = sequential(keras.layers.Dense(3), shape=(None, None, 2))
    stack = inner, keras.layers.ReLU(), pool, keras.layers.GlobalMaxPooling2D()
    encoder, x = keras.Sequential(stack, name="encoder"), keras.Input(X.shape[1:])
    encoder.build((None, None, None, 2))
    return keras.Model(x, encoder(x) - encoder(x[:, :7]))


@pytest.mark.parametrize(("kind", "forms"), [("Max", 1), ("AdaptiveMax", 2)])
def test_the_twin_of_a_nested_model_that_is_called_at_two_sizes_loads(kind, forms, tmp_path):
    model = called_at_two_sizes(getattr(layers, f"{kind}Pooling2D")(3))
    twin = reloaded(to_keras(model), tmp_path)
    assert twin.count_params() == forms * model.count_params()
    assert_same(outputs(twin, X), outputs(model, X))


def test_two_forms_of_a_nested_model_never_share_weights():
    with pytest.raises(ValueError, match=r"'encoder' .* `share_weights=False`"):
        to_keras(called_at_two_sizes(layers.AdaptiveMaxPooling2D(3)), share_weights=True)
    x = keras.Input(X.shape[1:])
    head = sequential(keras.layers.Dense(3), keras.layers.GlobalMaxPooling2D(), shape=(6, 5, 2))
    pools = keras.layers.MaxPooling2D(), keras.layers.AveragePooling2D(2)
    with pytest.raises(ValueError, match="Leave the sizes in its `Input` open"):
        to_fractional(keras.Model(x, [head(pool(x)) for pool in pools]))


class Inner(keras.Layer):
    def __init__(self, **options):
        super().__init__(**options)
        self.dense, self.dropout = keras.layers.Dense(2), keras.layers.Dropout(0.5, seed=1)

    def build(self, shape):
        self.dense.build(shape)

    def call(self, x):
        return self.dropout(self.dense(x))


@pytest.mark.parametrize("has_input", [True, False])
@pytest.mark.parametrize(("convert", "module"), [(from_keras, keras.layers), (to_keras, layers)])
def test_the_result_takes_the_state_of_its_source(convert, module, has_input):
    nested = sequential(keras.layers.BatchNormalization(), Inner())
    stack = nested, module.MaxPooling2D(), keras.layers.Dense(2)
    model = keras.Sequential([keras.Input(X.shape[1:])] * has_input + [*stack])
    model.compile("adam", "mae")
    model.train_on_batch(X, np.ones((3, 6, 5, 2)))
    made = convert(model)
    for old, new in ((model, made), (model.optimizer, made.optimizer)):
        assert [v.path for v in new.variables] == [v.path for v in old.variables]
    model.set_weights([w + 1 for w in model.get_weights()])
    made.set_state_tree(model.get_state_tree("numpy_array"))
    assert_same(outputs(made, X), outputs(model, X))
    if keras.backend.backend() == "torch":
        model.set_weights([w * 2 for w in model.get_weights()])
        made.load_state_dict(model.state_dict())
        assert_same(outputs(made, X), outputs(model, X))


@pytest.mark.parametrize("convert", [from_keras, to_fractional, to_keras])
def test_a_model_that_was_built_in_a_remat_scope_stays_rematerialised(convert):
    with keras.RematScope("larger_than", output_size_threshold=7):
        x = keras.Input(X.shape[1:])
        y = keras.layers.MaxPooling2D()(sequential(keras.layers.Dense(2))(x) * 2)
        model = keras.Model(x, y)
    made = convert(model)
    for each in (made, *made.operations[1:], made.layers[1].layers[0]):
        assert each._remat_mode == model._remat_mode is not None


def reshaped_by_an_op(x):
    return keras.ops.reshape(x, (-1, 16))


def reshaped_and_restored(x):
    return keras.ops.reshape(keras.ops.cumsum(reshaped_by_an_op(x), 1), (-1, 4))


RESHAPES = [
    reshaped_by_an_op,
    reshaped_and_restored,
    lambda x: keras.layers.Lambda(reshaped_by_an_op, (16,))(x),
]


def with_windows_of(size, after):
    x = keras.Input((8, 8, 1))
    model = keras.Model(x, after(keras.layers.MaxPooling2D(name="pool")(x)))
    return replace_layers(
        model, lambda old: layers.MaxPooling2D(size) if old.name == "pool" else None
    )


@pytest.mark.parametrize(
    ("size", "after"), [*((4, after) for after in RESHAPES), (1, reshaped_by_an_op)]
)
def test_a_size_in_code_may_not_mix_samples(size, after):
    with pytest.raises(ValueError, match="would mix its samples"):
        with_windows_of(size, after)
    assert with_windows_of(2, after).output_shape[0] is None


def test_a_row_for_each_cell_mixes_no_samples():
    made = with_windows_of(4, lambda x: keras.ops.reshape(x, (-1, 1)))
    assert outputs(made, np.ones((3, 8, 8, 1), "float32")).shape == (12, 1)


def test_a_replacement_may_need_larger_inputs_than_the_source_did():
    model = sequential(keras.layers.MaxPooling2D(), shape=(None, None, 1))
    made = replace_layers(model, lambda old: layers.MaxPooling2D(200))
    assert outputs(made, np.ones((2, 200, 200, 1), "float32")).shape == (2, 1, 1, 1)
