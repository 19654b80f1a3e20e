"""Which regions a fractional layer uses: a new draw in training, and fixed ones outside it.

The generator's variable serves training alone. Predictions depend on no variable, only on `seed`
and `inference`, so a traced program holds their regions as constants.
"""

import contextlib
import contextvars
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_pooling.layers.retracing import trace_loops_again
from keras_pooling.layers.traversal import depth_first
from keras_pooling.layers.windowed import WindowPooling
from keras_pooling.ops.core import arguments
from keras_pooling.ops.inputs import seeds

_EVEN = -(2**31)
"""What a weights file holds in place of a seed, for a layer that predicts with even regions."""


class Pass(NamedTuple):
    """One pass of an ensemble."""

    draw: int
    positions: Mapping[int, int]
    """The position of each of the model's fractional layers among them all, by the layer's id."""


current_pass: contextvars.ContextVar[Pass | None] = contextvars.ContextVar("pass", default=None)


@contextlib.contextmanager
def during(this_pass: Pass) -> Iterator[None]:
    token = current_pass.set(this_pass)
    try:
        yield
    finally:
        current_pass.reset(token)


def positions_in(model: keras.Layer) -> dict[int, int]:
    """Saved ensembles depend on this order."""
    fractional = [layer for layer in depth_first(model) if isinstance(layer, SeededPooling)]
    return {id(layer): position for position, layer in enumerate(fractional)}


class SeededPooling(WindowPooling):
    _draws = True
    """False if the layer was given its edges."""
    _inference_of_file: str | None
    """The regions that a weights file has given the layer."""
    deterministic: bool

    def __init__(
        self, data_format: str | None, seed: int | None, inference: str | None, **kwargs: Any
    ) -> None:
        super().__init__(data_format, **kwargs)
        self._seed = None if seed is None else seeds.number(seed)
        self._seed_is_given = seed is not None
        self.inference = inference
        self.seed_generator = keras.random.SeedGenerator(self._training_seed())

    @property
    def seed(self) -> int | None:
        """Setting it makes training start again from the first draw."""
        return self._seed

    @seed.setter
    def seed(self, seed: int | None) -> None:
        seed = None if seed is None else seeds.number(seed)
        _check_drawn_has_a_seed(self.inference, seed)
        self._restart(seed)
        self._seed_is_given, self._inference_of_file = seed is not None, None

    @property
    def inference(self) -> str | None:
        """As it was given. `get_config` has the choice that is in force for a seeded layer."""
        return self._inference

    @inference.setter
    def inference(self, inference: str | None) -> None:
        if inference is not None:
            inference = arguments.option("inference", inference, ("even", "drawn"))
        _check_drawn_has_a_seed(inference, self.seed)
        self._inference = inference
        self._inference_of_file = None

    @property
    def _inference_in_force(self) -> str:
        if self.seed is None:
            return "even"
        by_default = "drawn" if self.deterministic else "even"
        return self.inference or self._inference_of_file or by_default

    def _training_seed(self) -> int:
        return seeds.fresh() if self.seed is None else self.seed

    def _restart(self, seed: int | None) -> None:
        self._seed = seed
        self.seed_generator.state.assign([self._training_seed(), 0])

    @property
    def _varies(self) -> bool:  # type: ignore[override]
        return self._draws and not self.deterministic

    def _fixed_draw(self, in_pass: Pass | None) -> tuple[int, int] | None:
        """The seed and the draw outside training, or None for even regions."""
        if in_pass is not None and self._varies:
            # A layer that the model calls but does not hold, as from a `Lambda`, comes last.
            position = in_pass.positions.get(id(self), len(in_pass.positions))
            return position if self.seed is None else self.seed, in_pass.draw
        return None if self.seed is None or self._inference_in_force == "even" else (self.seed, 0)

    def get_config(self) -> dict[str, Any]:
        inference = self.inference if self.seed is None else self._inference_in_force
        return {**super().get_config(), "seed": self.seed, "inference": inference}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        """Up to version 0.4.0, a seed without `inference` meant drawn regions."""
        layer = super().from_config(config)
        if layer.seed is not None and layer.inference is None:
            if "inference" in layer.get_config():
                layer.inference = config.get("inference") or "drawn"
            else:  # a subclass's own config does not show its age, so a weights file may overrule
                layer._inference_of_file = "drawn"
        return layer

    def _saved_seed(self) -> int:
        draw = self._fixed_draw(None)
        return _EVEN if draw is None else draw[0]

    def _load_seed(self, saved: Any) -> None:
        seed = None if arguments.plain(saved) == _EVEN else seeds.number(saved)
        if not self._draws or self._saved_seed() == (_EVEN if seed is None else seed):
            return
        fits = seed is None or seed == self.seed or not self._seed_is_given
        if self.inference is None and fits:
            if not self._seed_is_given:
                self._restart(seed)
            self._inference_of_file = "even" if seed is None else "drawn"
            trace_loops_again(self.seed_generator.state)
            return
        remedy = 'inference="even"' if seed is None else f'seed={seed}, inference="drawn"'
        warnings.warn(
            f"Layer {self.name!r} keeps the `seed` and `inference` that it was given, so its "
            f"regions are not those of the saved model. To have those, give it `{remedy}`.",
            stacklevel=1,
        )

    def save_own_variables(self, store: Any) -> None:
        super().save_own_variables(store)
        store["seed"] = np.array(self._saved_seed(), np.int32)

    def load_own_variables(self, store: Any) -> None:
        """The seed is no weight, so that files and lists of weights without it still fit."""
        entries = {name: store[name] for name in store.keys()}  # noqa: SIM118 (it is no dict)
        self._load_seed(np.asarray(entries.pop("seed", self._saved_seed())))
        super().load_own_variables(entries)

    # torch's counterparts of the last two. A state dict without the seed loads strictly too.

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, *args: Any) -> None:
        super()._save_to_state_dict(destination, prefix, *args)
        destination[prefix + "seed"] = keras.ops.convert_to_tensor(self._saved_seed(), "int32")

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        self._load_seed(state_dict.pop(prefix + "seed", self._saved_seed()))
        super()._load_from_state_dict(state_dict, prefix, *args)


def _check_drawn_has_a_seed(inference: str | None, seed: int | None) -> None:
    if inference == "drawn" and seed is None:
        raise arguments.refusal("seed", 'is needed with `inference="drawn"`', seed)
