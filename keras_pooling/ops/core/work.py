"""What is to be computed, and the forms that a computation can take in a framework's own ops."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from keras_pooling.ops.core import dtypes
from keras_pooling.ops.core.arrays import Array, Arrays, Size
from keras_pooling.ops.core.context import Context
from keras_pooling.ops.core.primitives import Primitive
from keras_pooling.ops.core.windows import Windows


class Work(NamedTuple):
    dtype: str
    primitive: Primitive
    windows: Windows
    shape: tuple[Size, ...] = ()
    """The shape of the first operand. Only the forms read `shape` and `is_global`."""
    is_global: bool = False
    """Whether there is a single window over all pooled cells, as in global pooling."""

    @property
    def is_maximum(self) -> bool:
        """Whether it takes the maxima of floats, without their winners."""
        return self.primitive is Primitive.MAX and self.dtype in dtypes.FLOATS

    @property
    def is_average(self) -> bool:
        """Whether this is a `SUM` in floats. A `SUM` in int64 runs only in the "general" form."""
        return self.primitive is Primitive.SUM and self.windows.result != "int64"

    @property
    def has_usual_axes(self) -> bool:
        """Whether there is one batch axis and one channel axis, as the frameworks' ops need."""
        return len(self.shape) == self.windows.rank + 2

    @property
    def is_empty(self) -> bool:
        return any(type(size) is int and size == 0 for size in self.shape)


class Call(NamedTuple):
    """All of a call but its operands."""

    xp: Arrays
    work: Work
    runtime_tables: Sequence[Array]


Pool: TypeAlias = Callable[..., Sequence[Array]]
"""Takes a primitive's operands, and returns its results."""


class Form(NamedTuple):
    """One way to compute a primitive. `docs/architecture.md` has the table of them all."""

    name: str
    condition: Callable[[Context, Work], bool]
    bind: Callable[[Call], Pool]
    devices: tuple[str, ...] | None = None
    """The devices on which we trust the framework ops that this form calls. None means all."""
    skips_nans: bool = False
    """Whether the form handles `Windows.skip_nans` itself. If so, it needs no copy of the input
    with NaN replaced."""

    def serves(self, context: Context, work: Work) -> bool:
        is_trusted = self.devices is None or context.place in self.devices
        return is_trusted and self.condition(context, work)
