"""The error of int8 LiteRT on long, ragged rows is what the manual says."""

import re
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter

from keras_pooling import layers

PAGE = (Path(__file__).parents[3] / "docs" / "export.md").read_text("utf-8")
STATED = dict(re.findall(r"^\| `(.+?)` \| (\d+)% \|$", PAGE, re.MULTILINE))
ROWS = np.random.default_rng(0).normal(size=(64, 200, 4)).astype("float32")
RAGGED = ROWS * (np.arange(200)[:, None] < np.linspace(1, 200, 64).astype(int)[:, None, None])


def error(model, x, converter):
    """The largest error, as a share of the range of the result."""
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    converter.representative_dataset = lambda: ([sample[None]] for sample in x)
    converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS_INT8]
    interpreter, found = Interpreter(model_content=converter.convert()), []
    interpreter.allocate_tensors()
    for sample in x:
        interpreter.set_tensor(interpreter.get_input_details()[0]["index"], sample[None])
        interpreter.invoke()
        found.append(interpreter.get_tensor(interpreter.get_output_details()[0]["index"])[0])
    wanted = np.asarray(model(x))
    return abs(np.array(found) - wanted).max() / np.ptp(np.append(wanted, 0))


def masked_error(call, seed):
    keras.utils.set_random_seed(seed)
    stack = keras.layers.Masking(), eval(call, vars(layers))
    model = keras.Sequential([keras.Input(ROWS.shape[1:]), *stack])
    x = abs(RAGGED) if "Generalized" in call else RAGGED
    model(x)
    return error(model, x, tf.lite.TFLiteConverter.from_keras_model(model))


@pytest.mark.parametrize("call", STATED)
def test_a_masked_layer_errs_as_the_manual_says(call):
    seeds = range(4 if "Attention" in call else 1)  # its error depends on its random weights
    found = 100 * max(masked_error(call, seed) for seed in seeds)
    assert int(STATED[call]) / 2 - 1 < found <= int(STATED[call])


@pytest.mark.parametrize(
    "layer",
    [*(layers.LpPooling1D(2, p=p) for p in (1, 2, 3)), layers.BlurPooling1D()],
    ids=["p=1", "p=2", "p=3", "blur"],
)
def test_a_users_own_function_is_within_two_percent(layer):
    model, x = keras.Sequential([keras.Input(ROWS.shape[1:]), layer]), ROWS[:8]
    function = tf.function(lambda x: model(x)).get_concrete_function(x[:1])
    converter = tf.lite.TFLiteConverter.from_concrete_functions([function], model)
    assert error(model, x, converter) < 0.02
