"""The seed of a layer that draws its regions: where it is kept, and which draw a call uses.

A seed that was given is the layer's own attribute. One that the layer picked lives in its
generator's variable alone, so whatever restores a model's variables restores its regions too.
"""

import contextlib
import contextvars
import warnings
from typing import Any

import keras
import numpy as np

from keras_pooling.layers.masking import WindowPooling
from keras_pooling.ops import backends, entry, seeds
from keras_pooling.ops.core.arrays import Array
from keras_pooling.ops.core.context import Mode

inference_draw = contextvars.ContextVar("inference_draw", default=0)
"""The draw that layers use outside training. Only an ensemble sets another."""


class SeededPooling(WindowPooling):
    _draws = True
    """False if the layer's regions do not depend on its seed."""

    def __init__(self, data_format: str | None, seed: int | None, **kwargs: Any) -> None:
        super().__init__(data_format, **kwargs)
        self._picked_seed = seed is None
        self._seed = seeds.fresh() if seed is None else seeds.number(seed)
        self.seed_generator = keras.random.SeedGenerator(self._seed)

    @property
    def seed(self) -> int:
        """Setting it makes training start again from the first draw."""
        if self._picked_seed:
            # The scope hides the values of a stateless call. While JAX's `fit` has emptied the
            # variable, Keras raises a `TypeError`, and the last seed that was read still holds.
            with keras.StatelessScope(initialize_variables=False), contextlib.suppress(TypeError):
                state = self.seed_generator.state.value
                if (stored := backends.of(state).arrays(state).stored(state)) is not None:
                    self._seed = int(stored[0])
        return self._seed

    @seed.setter
    def seed(self, seed: int) -> None:
        self._restart(seeds.number(seed))
        self._picked_seed = False

    def _restart(self, seed: int) -> None:
        self._seed = seed
        self.seed_generator.state.assign([seed, 0])

    def _next_draw(self) -> Array:
        """As `SeedGenerator.next`, which would upload its increment to a GPU at each step."""
        state = self.seed_generator.state
        seed = state.value * 1  # a copy
        state.assign(seed + keras.ops.cast(keras.ops.arange(2), state.dtype))
        return seed

    def _inference_seed(self) -> Any:
        """A program reads a picked seed from its variable. An export needs it as a constant."""
        if not (self._picked_seed and self._draws):
            return self._seed
        state = self.seed_generator.state.value
        if entry.in_dynamo():
            return state[0]
        backend = backends.of(state)
        xp = backend.arrays(state)
        if xp.context.mode is Mode.EXPORTABLE:
            return self.seed
        known = xp.host(backend.adopt(state), wait=xp.tracing())
        return state[0] if known is None else int(known[0])

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "seed": self.seed}

    def _load_seed(self, saved: Any) -> None:
        seed = seeds.number(saved)
        if seed != self.seed and self._picked_seed:
            self._restart(seed)
        elif seed != self.seed and self._draws:
            warnings.warn(
                f"Layer {self.name!r} keeps the seed {self.seed} that it was given, so its regions "
                f"are not those of the saved model. To have those, set its `seed` to {seed}.",
                stacklevel=1,
            )

    def save_own_variables(self, store: Any) -> None:
        super().save_own_variables(store)
        store["seed"] = np.array(self.seed, np.int32)

    def load_own_variables(self, store: Any) -> None:
        """The seed is no weight, so that files and lists of weights without it still fit."""
        entries = {name: store[name] for name in store.keys()}  # noqa: SIM118 (it is no dict)
        self._load_seed(np.asarray(entries.pop("seed", self.seed)))
        super().load_own_variables(entries)

    # torch's counterparts of the last two. A state dict without the seed loads strictly too.

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, *args: Any) -> None:
        super()._save_to_state_dict(destination, prefix, *args)
        destination[prefix + "seed"] = keras.ops.convert_to_tensor(self.seed, "int32")

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        self._load_seed(state_dict.pop(prefix + "seed", self.seed))
        super()._load_from_state_dict(state_dict, prefix, *args)
