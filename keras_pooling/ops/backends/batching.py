"""The `vmap` rule of every primitive: it merges the mapped axis into the batch axis."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from keras_pooling.ops.core.arrays import Array, Arrays, Size
from keras_pooling.ops.core.primitives import Primitive
from keras_pooling.ops.core.windows import Windows


class Merged(NamedTuple):
    arrays: list[Array]
    split: Callable[[Array], Array]
    """Splits a result's batch axis again, with the mapped axis in front."""


def merge(
    xp: Arrays,
    arrays: Sequence[Array],
    dims: Sequence[int | None],
    primitive: Primitive,
    windows: Windows,
    size: Size,
) -> Merged:
    """Merges the mapped axis, of length `size`, into the batch axis of `arrays`.

    `arrays` are the operands and then the runtime tables. `dims` gives the mapped axis of each, or
    None for an array that is not mapped.
    """

    def in_front(x: Array, dim: int | None) -> Array:
        if dim is None:
            return xp.broadcast(xp.asarray(x), (size, *x.shape))
        return xp.transpose(x, [dim, *(d for d in range(x.ndim) if d != dim)])

    operands, shared_axes = primitive.operands, windows.runtime_table_rank
    merged = [in_front(x, dim) for x, dim in zip(arrays[:operands], dims)]
    batch = merged[0].shape[1]
    runtime_tables = list(arrays[operands:])
    if any(
        dim is not None or t.ndim > shared_axes for t, dim in zip(runtime_tables, dims[operands:])
    ):
        for t, dim in zip(runtime_tables, dims[operands:]):
            t = in_front(t, dim)
            t = t if t.ndim == shared_axes + 2 else t[:, None]
            merged.append(xp.broadcast(t, (size, batch, *t.shape[-shared_axes:])))
        runtime_tables = []
    joined = [xp.reshape(x, (size * batch, *x.shape[2:])) for x in merged]
    return Merged(joined + runtime_tables, lambda y: xp.reshape(y, (size, batch, *y.shape[1:])))
