"""Chooses a fractional layer's regions: a new draw in training, and fixed regions outside it.

Only training reads the state variable of the `SeedGenerator`. Predictions depend on `seed` and
`inference` and on no variable, so a traced program holds their regions as constants.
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

_EVEN_REGIONS = -(2**31)
"""What a weights file holds in place of a seed, for a layer that predicts with even regions."""


class Pass(NamedTuple):
    """One pass of an ensemble."""

    draw: int
    positions: Mapping[int, int]
    """Maps the id of each fractional layer to its index among the model's fractional layers."""


current_pass: contextvars.ContextVar[Pass | None] = contextvars.ContextVar("pass", default=None)


@contextlib.contextmanager
def pass_scope(this_pass: Pass) -> Iterator[None]:
    token = current_pass.set(this_pass)
    try:
        yield
    finally:
        current_pass.reset(token)


def positions_in(model: keras.Layer) -> dict[int, int]:
    """Numbers a model's fractional layers, by id. Saved ensembles depend on this order."""
    fractional = [layer for layer in depth_first(model) if isinstance(layer, SeededPooling)]
    return {id(layer): position for position, layer in enumerate(fractional)}


class SeededPooling(WindowPooling):
    _draws_regions = True
    """False if the layer was given `boundaries`, and so draws no regions."""
    _inference_of_file: str | None
    """The value of `inference` that a loaded file implies: "even", "drawn" or None."""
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
        """The seed. Setting it makes training start again from the first draw."""
        return self._seed

    @seed.setter
    def seed(self, seed: int | None) -> None:
        seed = None if seed is None else seeds.number(seed)
        _check_drawn_has_a_seed(self.inference, seed)
        self._restart(seed)
        self._seed_is_given, self._inference_of_file = seed is not None, None

    @property
    def inference(self) -> str | None:
        """The value that was given. For a seeded layer, `get_config` has the value in effect."""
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
    def _windows_vary(self) -> bool:  # type: ignore[override]
        return self._draws_regions and not self.deterministic

    def _fixed_draw(self, in_pass: Pass | None) -> tuple[int, int] | None:
        """Returns `(seed, draw number)` for use outside training, or None for even regions."""
        if in_pass is not None and self._windows_vary:
            # A layer that the model calls but does not hold, such as one inside a `Lambda`, is not
            # in `positions`. It gets the position after the last one.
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
            else:
                # A subclass whose `get_config` omits `inference` gives no sign of which version
                # saved it. So "drawn" is only a default here, and a weights file may override it.
                layer._inference_of_file = "drawn"
        return layer

    def _saved_seed(self) -> int:
        draw = self._fixed_draw(None)
        return _EVEN_REGIONS if draw is None else draw[0]

    def _load_seed(self, saved: Any) -> None:
        seed = None if arguments.as_python(saved) == _EVEN_REGIONS else seeds.number(saved)
        if not self._draws_regions or self._saved_seed() == (
            _EVEN_REGIONS if seed is None else seed
        ):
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
        """Loads the seed too. It is not a weight, so files and weight lists without it load."""
        entries = {name: store[name] for name in store.keys()}  # noqa: SIM118 (not a dict)
        self._load_seed(np.asarray(entries.pop("seed", self._saved_seed())))
        super().load_own_variables(entries)

    # These are torch's counterparts of `save_own_variables` and `load_own_variables`. A state dict
    # without the seed also loads with `strict=True`.

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, *args: Any) -> None:
        super()._save_to_state_dict(destination, prefix, *args)
        destination[prefix + "seed"] = keras.ops.convert_to_tensor(self._saved_seed(), "int32")

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        self._load_seed(state_dict.pop(prefix + "seed", self._saved_seed()))
        super()._load_from_state_dict(state_dict, prefix, *args)


def _check_drawn_has_a_seed(inference: str | None, seed: int | None) -> None:
    if inference == "drawn" and seed is None:
        raise arguments.argument_error("seed", 'is needed with `inference="drawn"`', seed)
