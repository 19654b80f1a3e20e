"""Test-time averaging over fresh regions."""

import operator
import random
from collections.abc import Sequence
from typing import Any

import keras

from keras_pooling.layers.fractional import inference_draw
from keras_pooling.ops import seeds
from keras_pooling.ops.core import arguments, dtypes


class _Averaged(keras.Model):
    """Runs each batch through a model once per draw, so that a generator is read only once."""

    def __init__(self, model: keras.Model, draws: Sequence[int]) -> None:
        super().__init__(name="averaged", autocast=False)
        self.model, self.draws = model, tuple(draws)
        self.built = True

    def _predict(self, x: Any, draw: int) -> Any:
        token = inference_draw.set(draw)
        try:
            y = self.model(x, training=False)
        finally:
            inference_draw.reset(token)
        return keras.tree.map_structure(_summable, y)

    def call(self, x: Any) -> Any:
        total = self._predict(x, self.draws[0])
        for draw in self.draws[1:]:
            total = keras.tree.map_structure(operator.add, total, self._predict(x, draw))
        return keras.tree.map_structure(lambda y: y / len(self.draws), total)


def _summable(y: Any) -> Any:
    return keras.ops.cast(
        y, dtypes.widened(dtypes.averaged(keras.backend.standardize_dtype(y.dtype)))
    )


def predict_averaged(
    model: keras.Model,
    x: Any,
    passes: int = 12,
    *,
    batch_size: int = 32,
    seed: int = 0,
    verbose: int | str = "auto",
) -> Any:
    """The mean prediction over several draws of every fractional layer's regions.

    Only the regions vary: dropout and batch normalisation stay in inference mode, a layer with
    `deterministic=True` keeps its regions, and the model is left as it was.

    Args:
        model: A Keras model.
        x: Anything that `model.predict` takes. It is read once.
        passes: The number of draws.
        batch_size: As in `model.predict`. It does not change the result.
        seed: An int in `[0, 2**31)` that picks the draws.
        verbose: As in `model.predict`; shows a progress bar by default.

    Returns:
        NumPy arrays in the structure of the model's outputs, in float32 unless those are float64.

    Example:
        >>> import keras, keras_pooling, numpy as np
        >>> model = keras.Sequential([keras_pooling.layers.FractionalMaxPooling1D(1.5)])
        >>> keras_pooling.predict_averaged(model, np.ones((4, 9, 1)), verbose=0).shape
        (4, 6, 1)
    """
    if not isinstance(model, keras.Layer):
        raise arguments.refusal("model", "must be a Keras model", model, TypeError)
    generator = random.Random(seeds.number(seed))
    # `random()` is the one method whose sequence Python keeps from version to version.
    draws = [int(generator.random() * seeds.LIMIT) for _ in range(arguments.size("passes", passes))]
    batch_size = arguments.size("batch_size", batch_size)
    averaged = _Averaged(model, draws)
    averaged.compile(optimizer=None, run_eagerly=True, jit_compile=False)
    state = [(variable, variable.value) for variable in model.variables]
    try:
        return averaged.predict(x, batch_size=batch_size, verbose=verbose)
    except BaseException:
        # On JAX, `predict` takes the values out of the variables, and loses them if it is stopped.
        for variable, value in state:
            variable.assign(value)
        raise
