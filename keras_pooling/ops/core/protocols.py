"""The interfaces `Backend`, which the ops call, and `Engine`, which a backend calls.

Both are implemented by modules, not by classes. The third protocol, `Arrays`, is in `arrays.py`.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from keras_pooling.ops.core.arrays import Array, Arrays
from keras_pooling.ops.core.primitives import Primitive
from keras_pooling.ops.core.sampling import SamplingArrays
from keras_pooling.ops.core.windows import Windows

Buffer = TypeVar("Buffer")


class Route(NamedTuple):
    """The engine that `routing.route` chose, and why."""

    engine: str
    reason: str
    final: bool = True
    """False if the engine will be chosen later, at JAX's lowering. `engine` then holds the name
    that the user requested."""
    form: str | None = None
    """For the `portable` engine, the name of the form, once that has been chosen."""


class Backend(Protocol):
    """All that is particular to one framework."""

    def adopt(self, x: Any) -> Array:
        """Returns the input in the form that the other functions take, or refuses it."""

    def arrays(self, x: Array) -> Arrays:
        """The namespace for `x`, which holds its `Context`. None stands for the default device."""

    def sampling_arrays(self, xp: Any) -> SamplingArrays:
        """`xp` with the functions that ROI align needs."""

    def run(
        self,
        xp: Any,
        route: Route,
        primitive: Primitive,
        windows: Windows,
        operands: Sequence[Array],
        runtime_tables: Sequence[Array],
    ) -> Sequence[Array]:
        """Runs a primitive on the route's engine, and attaches its derivatives."""


class Engine(Protocol[Buffer]):
    """Runs primitives on plain memory: NumPy arrays on the host, or buffers on a GPU."""

    def obstacle(self, dtype: str) -> str | None:
        """Returns why this engine cannot run `dtype` on the current machine, or None if it can."""

    def run(
        self,
        primitive: Primitive,
        windows: Windows,
        operands: Sequence[Buffer],
        runtime_tables: Sequence[Buffer | np.ndarray],
        outputs: Sequence[Buffer] | None = None,
    ) -> Sequence[Buffer]:
        """The primitive's results, written to `outputs` if those are given."""
