"""The three converters on generated models: each is right, or refuses by a layer's name.

One seed gives the same model and weights with Keras's pooling and with ours. The second is the
reference wherever a mask reaches a pooling; `test_masking.py` checks it against NumPy.
"""

import inspect
import random
import re
import types

import keras
import numpy as np
import pytest

from keras_pooling import from_keras, layers, replace_layers, to_keras
from keras_pooling.layers.traversal import layers_within
from tests.keras.catalogue import QUICKEST, quick_on, tied
from tests.keras.test_converting import assert_same, outputs
from tests.keras.test_copying import NoConfig, Scale, Tied

WIDTH, MODELS = 3, 20
KINDS_OF_MODEL = ("Sequential", "tie", "graph", "subclass")
PADDED = [tied((3, steps, WIDTH), steps) / 4 for steps in (16, 11)]
PADDED[0][1, 9:], PADDED[1][2, :4] = 0, 0


class Block(keras.Model):
    """A Functional subclass whose config holds the arguments of its constructor."""

    def __init__(self, first, second, **options):
        x = keras.Input((None, WIDTH))
        super().__init__(x, second(first(x)), **options)
        self._parts = first, second

    def compute_metrics(self, *args, **kwargs):
        return {}

    def get_config(self):
        first, second = map(keras.saving.serialize_keras_object, self._parts)
        return {"first": first, "second": second, "name": self.name}

    @classmethod
    def from_config(cls, config):
        return cls(**keras.saving.deserialize_keras_object(config))


class Generator:
    def __init__(self, seed, module):
        keras.utils.set_random_seed(seed)
        self.random, self.module, self.made = random.Random(seed), module, []
        self.masked = self.random.random() < 0.3
        self.policy = "mixed_float16" if self.random.random() < 0.25 else "float32"

    def layer(self, depth):
        """A layer that keeps the number of channels, and takes any number of steps."""
        pick, options = self.random.choice, {"dtype": self.policy}
        if self.made and self.random.random() < 0.15:
            return pick(self.made)
        kinds = [
            lambda: self.module.MaxPooling1D(pick([2, 3]), pick([1, 2]), "same", **options),
            lambda: self.module.AveragePooling1D(3, 1, "same", **options),
            lambda: keras.layers.Dense(WIDTH, pick([None, "tanh", lambda x: x / 2]), **options),
            lambda: keras.layers.TimeDistributed(keras.layers.Dense(WIDTH, **options), **options),
            lambda: keras.layers.BatchNormalization(
                moving_mean_initializer="random_normal", **options
            ),
            lambda: keras.layers.Lambda(lambda x: x + 1, **options),
            lambda: Scale(pick([2.0, -1.0]), **options),
        ]
        if self.random.random() < 0.02:
            kinds = [lambda: keras.layers.Dense(WIDTH, bias_regularizer=NoConfig(), **options)]
        made = pick(kinds + [lambda: self.nested(depth + 1)] * (2 if depth < 2 else 0))()
        self.made.append(made)
        return made

    def nested(self, depth):
        x, kind = keras.Input((None, WIDTH)), self.random.choice(KINDS_OF_MODEL)
        if kind == "Sequential":
            stack = {id(layer): layer for layer in (self.layer(depth), self.layer(depth))}
            return keras.Sequential([x, *stack.values()])
        if kind == "tie":
            dense = keras.layers.Dense(WIDTH)
            return keras.Model(x, Tied(dense)(self.layer(depth)(dense(x))))
        if kind == "subclass":
            return Block(self.layer(depth), self.layer(depth))
        return keras.Model(x, self.called(self.layer(depth), self.layer(depth)(x)))

    def called(self, layer, x):
        if self.random.random() < 0.25:
            return layer(**{next(iter(inspect.signature(layer.call).parameters)): x})
        return layer(x)

    def model(self):
        inputs, ends = [keras.Input(x.shape[1:]) for x in PADDED], []
        for x in inputs:
            x = keras.Sequential([keras.layers.Masking()])(x) if self.masked else x
            for _ in range(self.random.randint(1, 3)):
                x = self.called(self.layer(0), x)
            head = self.random.choice(["GlobalAveragePooling1D", "GlobalMaxPooling1D"])
            ends.append(getattr(self.module, head)(dtype=self.policy)(x))
        model = keras.Model(inputs, ends)
        for part in (*self.made, *model.weights):
            part.trainable = part.trainable and self.random.random() > 0.15
        return model


def state(model):
    weights = [(np.array(v.numpy()).tobytes(), v.trainable) for v in model.weights]
    return weights, len(model.trainable_weights), {layer.name for layer in model.layers}


def reloaded(model, path):
    model.save(path)
    classes = {kind.__name__: kind for kind in (Block, Scale, Tied)}
    return keras.saving.load_model(path, classes, safe_mode=False)


def loads(model, path):
    try:
        reloaded(model, path)
    except (AttributeError, IndexError, NotImplementedError, TypeError, ValueError):
        return False
    return True


def assert_takes_the_state_tree(made, model):
    """Also leaves the result with the weights of its source, if it passes."""
    for each in (made, model):
        each.compile("sgd", "mae")
    for variable in made.weights:
        variable.assign(variable * 0 + 9)
    made.set_state_tree(model.get_state_tree("numpy_array"))
    assert sorted(state(made)[0]) == sorted(state(model)[0])


def equivalent(layer):
    if type(layer) is keras.layers.MaxPooling1D:
        return keras.layers.MaxPooling1D.from_config(layer.get_config())
    return None


# `from_keras` lets only the global layers respect a mask.
ONLY_GLOBAL_ARE_OURS = types.SimpleNamespace(
    MaxPooling1D=keras.layers.MaxPooling1D,
    AveragePooling1D=keras.layers.AveragePooling1D,
    GlobalMaxPooling1D=layers.GlobalMaxPooling1D,
    GlobalAveragePooling1D=layers.GlobalAveragePooling1D,
)
CONVERTERS = {
    "from_keras": (
        keras.layers,
        ONLY_GLOBAL_ARE_OURS,
        lambda m, **k: from_keras(m, include_global=True, **k),
    ),
    "to_keras": (layers, layers, to_keras),
    "replace_layers": (
        keras.layers,
        keras.layers,
        lambda m, **k: replace_layers(m, equivalent, **k),
    ),
}


@pytest.mark.slow_except("to_keras|replace_layers")
@pytest.mark.filterwarnings("ignore:Layer .* was passed an input with a mask")
@pytest.mark.filterwarnings("ignore:The object being serialized includes a `lambda`")
@quick_on("torch")
@pytest.mark.parametrize("name", CONVERTERS)
def test_a_generated_model_keeps_its_predictions_and_state_or_is_refused(name, tmp_path):
    source, reference, convert = CONVERTERS[name]
    first = 100 * ["jax", "tensorflow", "torch"].index(keras.backend.backend())
    outcomes, saved = [], 0
    for seed in range(first, first + MODELS):
        generator = Generator(seed, source)
        model, share = generator.model(), seed % 3 == 0
        before = state(model)
        try:
            made = convert(model, share_weights=share)
        except ValueError as error:
            named = re.match(r"Layer '(\w+)'.*(share_weights=True|without the mask)", str(error))
            assert named and named[1] in {layer.name for layer in layers_within(model)}, seed
            assert generator.masked or not share, seed
            # A mask that reaches a maximum or a window rules a twin out.
            outcomes += [] if name == "to_keras" and "without the mask" in str(error) else [False]
            assert generator.masked or "without the mask" not in str(error), seed
            continue
        finally:
            assert state(model) == before, seed
        outcomes.append(True)
        weights, trainable, names = state(made)
        assert (sorted(weights), trainable) == (sorted(before[0]), before[1]), seed
        assert names >= before[2], seed
        assert {*map(id, made.weights)} & {*map(id, model.weights)} == (
            {*map(id, model.weights)} if share else set()
        )
        if not share:
            assert_takes_the_state_tree(made, model)
        same = Generator(seed, reference).model()
        same.set_weights(model.get_weights())
        if seed % 2 and loads(model, tmp_path / "source.keras"):
            made, same = (reloaded(each, tmp_path / "made.keras") for each in (made, same))
            saved += 1
        found, wanted = (outputs(QUICKEST.compiled(each), PADDED) for each in (made, same))
        assert_same(found, wanted, 1e-5 if generator.policy == "float32" else 2e-2)
    assert np.mean(outcomes) >= 0.8 and saved >= 3
    # Three models in ten have a mask, so fewer of all the models have a twin.
    assert sum(outcomes) >= (0.6 if name == "to_keras" else 0.8) * MODELS
