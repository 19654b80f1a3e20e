"""What the ops ask of a framework's backend, and what a backend asks of an engine.

Modules implement both. The third protocol, `Arrays`, is in `arrays.py`.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from keras_pooling.ops.core.arrays import Array, Arrays
from keras_pooling.ops.core.primitives import Primitive
from keras_pooling.ops.core.windows import Windows

Buffer = TypeVar("Buffer")


class Site(NamedTuple):
    """Where an input lives, as far as the choice of engine goes."""

    device: str
    """"cpu", "cuda", or the framework's name for any other."""
    what: str
    """The input, in the words of a message."""
    barred: str | None = None
    """Why no kernel of ours can run here."""
    unwise: str | None = None
    """Why kernels run here only on request."""
    gpu: int | None = None
    """CUDA's number for the device, where that is known."""


class Backend(Protocol):
    """All that is particular to one framework."""

    def adopt(self, x: Any) -> Array:
        """The input in the form that the other functions take, or a refusal."""

    def arrays(self, x: Array) -> Arrays:
        """The namespace for `x`. Given None, that of the framework's default device."""

    def site(self, x: Array) -> Site: ...

    def run(
        self,
        primitive: Primitive,
        windows: Windows,
        operands: Sequence[Array],
        runtime_tables: Sequence[Array],
    ) -> Sequence[Array]:
        """A primitive on the engine that suits the first operand, with derivatives attached."""


class Engine(Protocol[Buffer]):
    """Runs primitives on plain memory: NumPy arrays on the host, or buffers on a GPU."""

    def obstacle(self, dtype: str) -> str | None:
        """Why it cannot serve this type on this machine, or None if it can."""

    def run(
        self,
        primitive: Primitive,
        windows: Windows,
        operands: Sequence[Buffer],
        runtime_tables: Sequence[Buffer | np.ndarray],
        outputs: Sequence[Buffer] | None = None,
    ) -> Sequence[Buffer]:
        """The primitive's results, written to `outputs` if those are given."""
