"""The layer inside an ensemble: one model, run on several draws of its regions."""

import random
from collections.abc import Callable, Sequence
from typing import Any

import keras

from keras_pooling.layers.base import saveable
from keras_pooling.layers.seeding import Pass, pass_scope, positions_in
from keras_pooling.ops.core import arguments, dtypes
from keras_pooling.ops.core.windows import SEED_LIMIT
from keras_pooling.ops.inputs import seeds


def _mean_dtype(y: Any) -> str:
    return dtypes.widened(dtypes.averaged(keras.backend.standardize_dtype(y.dtype)))


class _Average(keras.layers.Average):
    """Adds with `+`. Keras's `Average` adds with `keras.ops`, which narrows float64 on torch."""

    def call(self, inputs: list[Any]) -> Any:
        return sum(inputs[1:], inputs[0]) / len(inputs)


_AVERAGES = {t: _Average(dtype=t, name="mean") for t in ("float32", "float64")}
"""These are made in advance, since `torch.compile` cannot make a layer inside a call."""


def mean(passes: Sequence[Any], average: Callable[[str], keras.Layer]) -> Any:
    """Averages each output over the passes.

    `average(dtype)` returns the `keras.layers.Average` to use. That layer also merges the masks: a
    step is unmasked if it is unmasked in any pass.
    """

    def mean_of_output(*outputs: Any) -> Any:
        dtype = _mean_dtype(outputs[0])
        if keras.backend.standardize_dtype(outputs[0].dtype) not in dtypes.FLOATS:
            outputs = tuple(keras.ops.cast(y, dtype) for y in outputs)
        return average(dtype)(list(outputs))

    return keras.tree.map_structure(mean_of_output, *passes)


@saveable
class Averaged(keras.Model):
    """Calls the model once per pass, so an export holds the regions of every pass as constants."""

    def __init__(self, model: keras.Layer, passes: int, seed: int, **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "autocast": False})
        self.passes, self.seed = arguments.size("passes", passes), seeds.number(seed)
        self.model = model
        self.built = model.built
        # Saved ensembles depend on these numbers. `random()` is the one method whose sequence
        # Python keeps from version to version.
        generator = random.Random(self.seed)
        self.draws = tuple(int(generator.random() * SEED_LIMIT) for _ in range(self.passes))

    def each_pass(self) -> list[Pass]:
        positions = positions_in(self.model)
        return [Pass(draw, positions) for draw in self.draws]

    def _run(self, inputs: Any, this_pass: Pass) -> Any:
        with pass_scope(this_pass):
            return self.model(inputs, training=False)

    def call(self, inputs: Any) -> Any:
        if not self.model.built:
            # A model may create its layers in its first call, and `each_pass` must find them all.
            self.model(inputs, training=False)
        return mean([self._run(inputs, each) for each in self.each_pass()], _AVERAGES.__getitem__)

    def compute_output_spec(self, inputs: Any) -> Any:
        outputs = self.model.compute_output_spec(inputs)
        return keras.tree.map_structure(
            lambda y: keras.KerasTensor(y.shape, _mean_dtype(y)), outputs
        )

    def compute_mask(self, inputs: Any, mask: Any = None) -> None:
        return None  # `mean` has already attached the outputs' masks.

    def get_config(self) -> dict[str, Any]:
        model = keras.saving.serialize_keras_object(self.model)
        return {"name": self.name, "model": model, "passes": self.passes, "seed": self.seed}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Averaged":
        model = keras.saving.deserialize_keras_object(_with_immediate_builds(config["model"]))
        return cls(**{**config, "model": model})


def _with_immediate_builds(config: Any) -> Any:
    """Edits a config so that each Sequential model in it is built as soon as it is deserialised.

    Keras 3.16 delays building a Sequential model that is inside a layer until after the enclosing
    graph has called it. That fails if the model's `Input` has an unknown size. Keras does not delay
    the build if one of the model's layers has no "module" key, so this removes that key from the
    `InputLayer`.
    """
    if isinstance(config, list):
        return [_with_immediate_builds(item) for item in config]
    if not isinstance(config, dict):
        return config
    config = {key: _with_immediate_builds(value) for key, value in config.items()}
    if config.get("class_name") == "Sequential":
        for layer in config["config"]["layers"]:
            if layer["class_name"] == "InputLayer":
                layer.pop("module", None)
    return config
