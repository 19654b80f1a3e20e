"""The primitives that every engine provides. Each one's derivative is another of them."""

import enum
from collections.abc import Sequence

from keras_pooling.ops import dtypes
from keras_pooling.ops.arrays import Size
from keras_pooling.ops.geometry.windows import Windows


class Primitive(enum.Enum):
    MAX = "window_max"
    """`(x) -> (maxima)`."""
    ARGMAX = "window_argmax"
    """`(x) -> (maxima, winners)`. Its derivative is `PICK`."""
    PICK = "pick"
    """`(x, winners) -> (the cell that won each window)`."""
    PLACE = "place"
    """`(y, winners) -> (each value added to the cell that won)`."""
    SUM = "window_sum"
    """`(x) -> (each window's sum over its divisor)`."""
    SPREAD = "spread"
    """`(y) -> (each value, over its divisor, added to every cell of its window)`."""

    @property
    def backward(self) -> bool:
        """Whether it goes from windows to cells."""
        return self is Primitive.PLACE or self is Primitive.SPREAD

    @property
    def reads_winners(self) -> bool:
        return self is Primitive.PICK or self is Primitive.PLACE

    @property
    def derivative(self) -> "Primitive":
        return Primitive.PICK if self is Primitive.MAX or self is Primitive.ARGMAX else self

    @property
    def transpose(self) -> "Primitive":
        """The transpose of the derivative."""
        return _TRANSPOSES[self.derivative]


_TRANSPOSES = {
    Primitive.PICK: Primitive.PLACE,
    Primitive.PLACE: Primitive.PICK,
    Primitive.SUM: Primitive.SPREAD,
    Primitive.SPREAD: Primitive.SUM,
}


def results(
    primitive: Primitive, windows: Windows, shape: Sequence[Size], dtype: str
) -> tuple[tuple[Size, ...], tuple[str, ...]]:
    """The shape that a primitive's results share, and their types."""
    shape = windows.shape(shape, windows.sizes if primitive.backward else windows.lengths)
    if primitive is Primitive.ARGMAX:
        return shape, (dtype, windows.winner_dtype)
    return shape, (dtypes.averaged(dtype) if primitive is Primitive.SUM else dtype,)


def check(primitive: Primitive, windows: Windows, shapes: Sequence[tuple[int, ...]]) -> None:
    """Refuses operands that the kernels, which check no bounds, would overrun."""
    given = shapes[0]
    expected = [windows.shape(given, windows.sizes), windows.shape(given, windows.lengths)]
    expected[0] = expected[primitive.backward]
    for shape, wanted in zip(shapes, expected):
        if shape != wanted:
            raise ValueError(
                f"An operand of `{primitive.value}`, such as a gradient, must have shape {wanted}. "
                f"Received: shape={shape}"
            )
