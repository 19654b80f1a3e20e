"""Max unpooling: the `SCATTER_ADD` primitive, with the caller's indices as winners."""

import math
from collections.abc import Sequence
from typing import Any

from keras_pooling.ops.core import dtypes
from keras_pooling.ops.core.arguments import Sizes, argument_error
from keras_pooling.ops.core.arrays import Array, ArrayT, Size
from keras_pooling.ops.core.context import Context
from keras_pooling.ops.core.host import HOST
from keras_pooling.ops.core.primitives import Primitive
from keras_pooling.ops.core.windows import Axis, Windows
from keras_pooling.ops.geometry.unpooling import Unpooling
from keras_pooling.ops.inputs import entry


def _indices(source: entry.Input, indices: Array, cells: Size) -> Array:
    xp, wanted = source.xp, (source.arrangement or source).shape
    _, own, indices = entry.read(indices, "a `MaxUnpooling` layer", "indices")
    dtype, shape = own.dtype(indices), own.shape(indices)
    if dtype not in dtypes.INTEGERS:
        raise TypeError(f"`indices` must hold integers. Received: indices.dtype={dtype}")

    def misshapen() -> Exception:
        shown = tuple(n if type(n) is int else None for n in wanted)
        return ValueError(
            f"`indices` must have the shape of `inputs`, {shown}. "
            f"Received: indices.shape={tuple(indices.shape)}"
        )

    if len(shape) != len(wanted):
        raise misshapen()
    shape = tuple(xp.require(xp.equal(a, b), a, misshapen) for a, b in zip(wanted, shape))
    foreign = own.module is not xp.module
    known = own.host(indices, wait=foreign)
    if known is not None and known.size and type(cells) is int:
        # Viewed as unsigned, a negative index is larger than any other. So one `max` finds both a
        # negative index and one that is too large.
        largest = known.view(f"u{known.itemsize}").max()
        index = int(largest.view(known.dtype))
        if not 0 <= index < cells:
            raise argument_error("indices", f"must lie in [0, {cells}), the output's cells", index)
    if foreign and known is None:
        raise argument_error(
            "indices", "must be of the input's framework when traced", indices, TypeError
        )
    wide = "int64" if dtype in ("uint32", "int64", "uint64") else "int32"
    indices = xp.asarray(HOST.cast(known, wide) if foreign else indices, wide)
    # The indices are made to depend on the checks, or a graph would drop the checks.
    indices = indices if all(type(size) is int for size in shape) else xp.reshape(indices, shape)
    return source.arrangement.batched(xp, indices) if source.arrangement else indices


def _check_exportable(context: Context) -> None:
    if context.quantised:
        raise ValueError(
            "Unpooling cannot be quantised, because 8 bits turn near-ties into ties and so move "
            "values to other cells. Keep it in floats, or convert `to_keras(model)` to allow that."
        )
    if context.runtime == "LiteRT" and context.framework == "torch":
        raise ValueError("LiteRT cannot run torch's scatter for unpooling. Export from TensorFlow.")


@entry.op
def max_unpool(
    inputs: ArrayT | Sequence[Any],
    indices: Array,
    output_size: Sizes,
    data_format: str | None = "channels_last",
    *,
    axes: Sizes | None = None,
) -> ArrayT:
    """Writes each value at its index, into zeros. Values that share an index add up.

    Args:
        inputs: Pooled values, with a batch axis, 1 to 3 spatial axes and a channel axis.
        indices: Their flat positions, as max or min pooling gives them with `return_indices=True`.
            One that is out of range is refused if it is known on the host, and dropped otherwise.
        output_size: The spatial size of the tensor that was pooled.
        data_format: `"channels_last"`, `"channels_first"`, or `None` for Keras's setting.
        axes: As in `max_pool`.

    Returns:
        An array of the input's type, with `output_size` as its spatial size.

    Example:
        >>> import numpy as np
        >>> from keras_pooling import ops
        >>> x = np.array([1, 5, 3, 2]).reshape(1, 4, 1)
        >>> ops.max_unpool(*ops.max_pool(x, 2, return_indices=True), 4).ravel().tolist()
        [0, 5, 3, 0]
    """
    source = entry.spatial(inputs, data_format, "MaxUnpooling", axes)
    xp, x, dtype = source.xp, source.x, source.xp.dtype(source.x)
    _check_exportable(xp.context)
    sizes = entry.dynamic_sizes(xp, "output_size", output_size, source.rank)
    source.check_fits("output_size", output_size, sizes)
    unpooled = tuple(Axis(Unpooling(), n, m, None) for n, m in zip(sizes, source.sizes))
    operands = (
        xp.cast(x, "int32") if dtype == "bool" else x,
        _indices(source, indices, math.prod(sizes)),
    )
    windows = Windows(source.first, unpooled, indexed=True)
    (y,) = source.run(Primitive.SCATTER_ADD, windows, operands)
    return source.with_callers_axes(xp.cast(y, dtype))
