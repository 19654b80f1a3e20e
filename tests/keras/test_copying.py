"""What the converters keep of a model, and `replace_layers`."""

import keras
import numpy as np
import pytest

from keras_pooling import from_keras, layers, replace_layers, to_keras
from tests.keras.catalogue import quick_on
from tests.keras.test_converting import X, assert_same, outputs, sequential

pytestmark = quick_on("tensorflow", "torch")  # those two track attributes in ways of their own

each_mode = pytest.mark.parametrize("share", [False, True], ids=["copied", "shared"])


def fractional(layer):
    if isinstance(layer, keras.layers.MaxPooling2D):
        return layers.FractionalMaxPooling2D(1.5, seed=0)
    return None


def pooled(*stack):
    return sequential(*stack, keras.layers.MaxPooling2D(name="pool"))


def flags(model):
    return [(v.name, v.trainable) for v in model.weights], len(model.trainable_weights)


@each_mode
def test_what_is_frozen_stays_frozen(share):
    conv, inner = keras.layers.Conv2D(2, 1), pooled(keras.layers.Dense(2), keras.layers.Dense(2))
    model = pooled(conv, inner, keras.layers.BatchNormalization())
    conv.bias.trainable, inner.trainable, inner.layers[1].trainable = False, False, True
    wanted = flags(model)
    made = from_keras(model, share_weights=share)
    assert flags(made) == flags(model) == wanted
    assert [layer.trainable for layer in (made.layers[1], *made.layers[1].layers)] == [0, 0, 1, 0]
    assert (made.layers[0] is conv) == share


def test_a_vocabulary_is_copied():
    lookup = keras.layers.IntegerLookup()
    lookup.adapt(np.array([7, 7, 30, 5]))
    x = keras.Input((4,), dtype="int64")
    y = keras.layers.MaxPooling1D()(keras.layers.Embedding(4, 2)(lookup(x)))
    model, words = keras.Model(x, y), np.array([[5, 30, 1, 7]])
    made = from_keras(model)
    assert made.layers[1].get_vocabulary() == lookup.get_vocabulary()
    assert_same(outputs(made, words), outputs(model, words))


def test_the_vocabulary_of_a_text_vectorizer_is_copied():
    text = keras.layers.TextVectorization(output_mode="tf_idf")
    text.adapt(["pool the cells", "the first cell wins"])
    made = from_keras(keras.Sequential([text]))
    found, wanted = (np.asarray(each(["the cell pools"])) for each in (made.layers[0], text))
    assert made.layers[0] is not text and wanted.any()
    np.testing.assert_allclose(found, wanted)


class Scale(keras.Layer):
    """Its config leaves its argument out."""

    def __init__(self, factor=1.0, **options):
        super().__init__(**options)
        self._factor = factor

    def get_config(self):
        return {"name": self.name}

    def call(self, x):
        return x * self._factor


class Tied(keras.Layer):
    def __init__(self, dense, **options):
        super().__init__(**options)
        self.dense = dense

    def get_config(self):
        return {**super().get_config(), "dense": keras.saving.serialize_keras_object(self.dense)}

    def call(self, x):
        return keras.ops.matmul(x, keras.ops.transpose(self.dense.kernel))


def tied_pair():
    dense = keras.layers.Dense(2)
    return [dense, Tied(dense)]


def changed_later():
    dense = keras.layers.Dense(2)
    dense.activation = lambda x: x * 3
    return [dense]


@pytest.mark.parametrize(
    "stack",
    [
        lambda: [keras.layers.Lambda(lambda x: x * np.float32(2))],
        lambda: [keras.layers.Dense(2, activation=lambda x: x * x)],
        lambda: [Scale(3.0)],
        lambda: [keras.layers.TimeDistributed(Scale(3.0))],
        tied_pair,
        changed_later,
    ],
    ids=["Lambda", "activation", "partial config", "wrapped", "tie", "attribute"],
)
def test_code_that_is_not_registered_is_copied(stack):
    model = pooled(*stack())
    made = from_keras(model)
    assert_same(outputs(made, X), outputs(model, X))
    assert len(made.weights) == len(model.weights)
    assert not {*map(id, made.weights)} & {*map(id, model.weights)}


class NoConfig(keras.Regularizer):
    def __call__(self, x):
        return keras.ops.sum(x)


class NoKeywords(keras.Layer):
    def __init__(self, table):
        super().__init__(name="it")
        self.table = table

    def call(self, x):
        return x * self.table.sum()


class Unloadable(keras.layers.Identity):
    def load_own_variables(self, store):
        self.table = store["table"]


def closing_over_a_layer():
    dense = keras.layers.Dense(2)
    dense.build((2,))
    return [dense, keras.layers.Lambda(lambda x: x + dense.bias, name="it")]


@pytest.mark.parametrize(
    "stack",
    [
        lambda: [keras.layers.Dense(2, kernel_regularizer=NoConfig(), name="it")],
        lambda: [NoKeywords(np.ones(3, "float32"))],
        closing_over_a_layer,
        lambda: [Unloadable(name="it")],
    ],
    ids=["regularizer", "constructor", "closure", "loading"],
)
@pytest.mark.parametrize("convert", [from_keras, to_keras])
def test_a_layer_that_cannot_be_copied_is_named_and_sharing_works(stack, convert):
    model = pooled(*stack())
    with pytest.raises(ValueError, match=r"Layer 'it' .*share_weights=True"):
        convert(model)
    made = convert(model, share_weights=True)
    assert made.get_layer("it") is model.get_layer("it")
    assert_same(outputs(made, X), outputs(model, X))


@each_mode
def test_the_compile_settings_are_kept_with_a_fresh_optimizer(share, tmp_path):
    model, y = pooled(keras.layers.Dense(2)), np.ones((3, 6, 5, 2), "float32")
    metrics = [keras.metrics.MeanAbsoluteError(), lambda a, b: keras.ops.maximum(a, b) * 2]
    model.compile(keras.optimizers.SGD(0.25, 0.5), lambda a, b: (a - b) ** 4, metrics=metrics)
    model.train_on_batch(X, y)
    made = from_keras(model, share_weights=share)
    assert made.optimizer.get_config() == model.optimizer.get_config()
    assert int(made.optimizer.iterations.numpy()) == 0
    np.testing.assert_allclose(*(each.evaluate(X, y, verbose=0) for each in (made, model)), 1e-5)
    model.save_weights(tmp_path / "model.weights.h5")
    made.load_weights(tmp_path / "model.weights.h5")
    assert int(made.optimizer.iterations.numpy()) == 1


def test_training_the_copy_leaves_the_argument_alone():
    model = pooled(keras.layers.Dense(2))
    wanted, made = outputs(model, X), from_keras(model)
    made.compile("sgd", "mse")
    made.fit(X, wanted + 1, verbose=0)
    assert_same(outputs(model, X), wanted, 0)
    assert abs(outputs(made, X) - wanted).max() > 1e-3


class Doubled(keras.Sequential):
    def call(self, inputs, training=None, mask=None):
        return 2 * super().call(inputs, training, mask)


def test_a_model_whose_own_call_would_be_lost_is_refused_or_kept_whole():
    doubled = Doubled([keras.Input(X.shape[1:]), keras.layers.MaxPooling2D(name="inner")])
    with pytest.raises(TypeError, match="no `call` of its own"):
        from_keras(doubled)
    model = sequential(doubled)
    with pytest.warns(UserWarning, match="inner"):
        assert_same(outputs(from_keras(model), X), outputs(model, X))


class OwnLoss(keras.Model):
    def __init__(self, width):
        x, dense = keras.Input(X.shape[1:]), keras.layers.Dense(width)
        super().__init__(x, keras.layers.MaxPooling2D()(dense(x)))
        self.dense, self.weight, self.class_names = dense, 7.0, ["cat", "dog"]

    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        return self.weight * keras.ops.mean(y_pred)


def test_a_functional_subclass_keeps_its_methods_and_attributes():
    model = OwnLoss(3)
    model.compile("sgd")
    made = from_keras(model)
    assert isinstance(made, OwnLoss) and type(made.layers[2]) is layers.MaxPooling2D
    assert made.dense is made.layers[1] and made.class_names == ["cat", "dog"]
    assert made.evaluate(X, verbose=0) == pytest.approx(7 * outputs(model, X).mean(), rel=1e-5)
    assert "keras_pooling>MaxPooling2D" in made.to_json()


def test_an_optional_input_stays_optional():
    class Either(keras.Layer):
        def call(self, x, other=None):
            return x if other is None else x + other

    inputs = [keras.Input(X.shape[1:]), keras.Input(X.shape[1:], optional=True)]
    model = keras.Model(inputs, keras.layers.MaxPooling2D()(Either()(*inputs)))
    x = [keras.ops.convert_to_tensor(X), None]
    np.testing.assert_array_equal(
        *(keras.ops.convert_to_numpy(m(x)) for m in (from_keras(model), model))
    )


def classifier(head):
    x = keras.Input(X.shape[1:])
    y = keras.layers.MaxPooling2D(name="pool")(keras.layers.Conv2D(3, 1, name="conv")(x))
    backbone, image = keras.Model(x, y, name="backbone"), keras.Input(X.shape[1:])
    neck = keras.Sequential([keras.Input(y.shape[1:]), keras.layers.Dense(2)], name="neck")
    return keras.Model(image, keras.layers.Dense(4, name="logits")(head(neck(backbone(image)))))


@each_mode
def test_replacing_reaches_nested_models_and_later_layers_take_the_new_shapes(share):
    model, asked = classifier(keras.layers.GlobalAveragePooling2D(name="mean")), []
    made = replace_layers(
        model, lambda layer: asked.append(layer) or fractional(layer), share_weights=share
    )
    assert len(asked) == len({*map(id, asked)}) == 7
    assert made.get_layer("neck").output_shape == (None, 8, 6, 2)
    y = model.get_layer("backbone").get_layer("conv")(X)
    y = model.get_layer("neck").layers[0](made.get_layer("backbone").get_layer("pool")(y))
    wanted = model.get_layer("logits")(model.get_layer("mean")(y))
    assert_same(outputs(made, X), keras.ops.convert_to_numpy(wanted))


@pytest.mark.parametrize("wrap", [lambda model: model, lambda m: keras.Sequential(m.layers)])
@each_mode
def test_a_layer_whose_weights_no_longer_fit_is_named(share, wrap):
    model = wrap(classifier(keras.layers.Flatten()))
    with pytest.raises(ValueError, match="logits"):
        replace_layers(model, fractional, share_weights=share)


@pytest.mark.parametrize("build", [lambda: classifier(keras.layers.Flatten()), pooled])
def test_features_can_be_taken_from_a_layer_of_the_result(build):
    made = from_keras(build())
    layer = made.layers[-1]
    features = keras.Model(made.inputs[0], made.get_layer(layer.name).output)
    assert_same(outputs(features, X), outputs(made, X))


def test_a_replacement_may_wrap_the_old_layer():
    def with_a_relu(layer):
        return keras.Sequential([layer, keras.layers.ReLU()]) if layer.weights else None

    model = sequential(keras.layers.Dense(2))
    made = replace_layers(model, with_a_relu)
    assert_same(outputs(made, X), outputs(model, X).clip(0))
    assert not {*map(id, made.weights)} & {*map(id, model.weights)}


@pytest.mark.parametrize("replacement", [keras.layers.ReLU(), lambda layer: "relu", None])
def test_a_replacement_that_gives_no_layer_is_refused(replacement):
    with pytest.raises(TypeError, match="`replacement` must"):
        replace_layers(pooled(), replacement)


def test_a_layer_whose_constructor_takes_no_keywords_is_copied():
    class Tutorial(keras.Layer):
        def __init__(self, units):
            super().__init__()
            self.dense = keras.layers.Dense(units)

        def call(self, x):
            return self.dense(x)

    model = pooled(Tutorial(3))
    model.layers[0].dense.enable_lora(1)
    model.layers[0].dense.lora_kernel_b.assign([[1, 2, 3]])
    made = from_keras(model)
    assert made.layers[0].name == model.layers[0].name
    assert_same(outputs(made, X), outputs(model, X))


@pytest.mark.parametrize("scales", [True, False])
def test_the_loss_is_scaled_only_if_it_was(scales):
    model = keras.Sequential([keras.Input((4, 4, 1)), keras.layers.MaxPooling2D()])
    model.dtype_policy = "mixed_float16"
    model.compile("sgd", "mse", auto_scale_loss=scales)
    assert isinstance(from_keras(model).optimizer, keras.optimizers.LossScaleOptimizer) == scales


def test_replacing_nothing_warns_and_names_the_pooling_classes():
    model = keras.Sequential([keras.Input((4, 4, 1)), layers.MaxPooling2D()])
    with pytest.warns(UserWarning, match=r"replaced nothing.*keras_pooling.*MaxPooling2D"):
        replace_layers(model, lambda layer: None)
