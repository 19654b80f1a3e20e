"""The primitives that every engine provides. Each one's derivative is another of them."""

import enum
import functools
import math
from collections.abc import Sequence
from typing import TypeVar

from keras_pooling.ops.core.arrays import Size
from keras_pooling.ops.core.windows import Windows

T = TypeVar("T")


class Primitive(enum.Enum):
    MAX = "window_max"
    """`(x) -> (maxima)`."""
    ARGMAX = "window_argmax"
    """`(x) -> (maxima, winners)`. Its derivative is `GATHER`."""
    GATHER = "gather"
    """`(x, winners) -> (the cell that won each window)`."""
    SCATTER_ADD = "scatter_add"
    """`(y, winners) -> (each value added to the cell that won)`."""
    SUM = "window_sum"
    """`(x) -> (each window's sum, divided by its divisor)`."""
    SUM_TRANSPOSE = "sum_transpose"
    """`(y) -> (each value, divided by its divisor, added to every cell of its window)`."""
    NORM = "window_norm"
    NORM_GRADIENT = "norm_gradient"
    NORM_TANGENT = "norm_tangent"
    """`NORM` is `(x) -> (2-norms)`, `NORM_GRADIENT` is `(y, norms, x) -> (cells)`, and
    `NORM_TANGENT` is its transpose. They exist to speed up float32. The `numba` engine has kernels
    for the first two. Every other case uses the formula in `engines/portable/norms.py`."""

    # `Enum.__hash__` is slow, and every call hashes its primitive.
    __hash__ = object.__hash__

    @functools.cached_property
    def is_norm(self) -> bool:
        return self in (Primitive.NORM, Primitive.NORM_GRADIENT, Primitive.NORM_TANGENT)

    @functools.cached_property
    def backward(self) -> bool:
        """Whether it reads a value for each window and writes a value for each input cell."""
        return self in (Primitive.SCATTER_ADD, Primitive.SUM_TRANSPOSE, Primitive.NORM_GRADIENT)

    @functools.cached_property
    def reads_winners(self) -> bool:
        return self is Primitive.GATHER or self is Primitive.SCATTER_ADD

    @functools.cached_property
    def operands(self) -> int:
        return 3 if self.is_norm and self is not Primitive.NORM else 1 + self.reads_winners

    def split(self, args: Sequence[T]) -> tuple[Sequence[T], Sequence[T]]:
        """Splits arguments into the operands and the runtime tables that follow them."""
        return args[: self.operands], args[self.operands :]

    @functools.cached_property
    def differentiated(self) -> "Primitive":
        """The primitive to run when a derivative will be taken.

        `MAX` becomes `ARGMAX`, because its derivative needs the winners.
        """
        return Primitive.ARGMAX if self is Primitive.MAX else self

    @functools.cached_property
    def derivative(self) -> "Primitive":
        return Primitive.GATHER if self is Primitive.MAX or self is Primitive.ARGMAX else self

    @functools.cached_property
    def transpose(self) -> "Primitive":
        """The transpose of the derivative."""
        return _TRANSPOSES[self.derivative]


_TRANSPOSES = {
    Primitive.GATHER: Primitive.SCATTER_ADD,
    Primitive.SCATTER_ADD: Primitive.GATHER,
    Primitive.SUM: Primitive.SUM_TRANSPOSE,
    Primitive.SUM_TRANSPOSE: Primitive.SUM,
    Primitive.NORM_GRADIENT: Primitive.NORM_TANGENT,
    Primitive.NORM_TANGENT: Primitive.NORM_GRADIENT,
}


def results(
    primitive: Primitive, windows: Windows, shape: Sequence[Size], dtype: str
) -> tuple[tuple[Size, ...], tuple[str, ...]]:
    """The shape that a primitive's results share, and their types."""
    shape = windows.shape(
        shape, windows.input_sizes if primitive.backward else windows.output_sizes
    )
    if primitive is Primitive.ARGMAX:
        return shape, (dtype, windows.winner_dtype)
    return shape, (windows.sum_dtype(dtype) if primitive is Primitive.SUM else dtype,)


def check(
    primitive: Primitive,
    windows: Windows,
    operands: Sequence[tuple[int, ...]],
    runtime_tables: Sequence[tuple[int, ...]],
) -> tuple[int, ...]:
    """Raises if an operand or a table has the wrong shape, because the kernels check no bounds.

    Returns each runtime table's number of rows.
    """
    given = operands[0]
    cells = windows.shape(given, windows.input_sizes)
    pooled = windows.shape(given, windows.output_sizes)
    for shape, wanted in zip(operands, (pooled if primitive.backward else cells, pooled, cells)):
        if shape != wanted or len(shape) < windows.stop:
            raise ValueError(
                f"An operand of `{primitive.value}`, such as a gradient, must have shape {wanted}. "
                f"Received: shape={shape}"
            )
    draw = windows.draw
    rows = [(2 + draw.per_sample,)] if draw else [(2, m) for m in windows.output_sizes]
    for shape, row in zip(runtime_tables, rows):
        if shape not in (row, (1, *row), (given[0], *row)):
            raise ValueError(f"Per-sample windows must match the batch. Received: shape={given}")
    return tuple(math.prod(shape[: -windows.runtime_table_rank]) for shape in runtime_tables)
