"""torch's fractional max pooling, on any kind of array and without needing torch.

The algorithm differs from that of `keras_pooling.ops`. All windows have the same width and may
overlap or leave gaps, and each channel of each sample has its own random numbers that place them.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from keras_pooling.compat import draws
from keras_pooling.ops.core import arguments, dtypes
from keras_pooling.ops.core.arguments import AXIS_LIMIT, Sizes, argument_error
from keras_pooling.ops.core.arrays import Array, Arrays, Size
from keras_pooling.ops.core.host import HOST
from keras_pooling.ops.core.windows import Axis
from keras_pooling.ops.geometry.tables import namespace, runtime_table
from keras_pooling.ops.inputs import entry

__all__ = ["fractional_max_pool2d", "fractional_max_pool3d"]


def _output_sizes(
    xp: Arrays, sizes: tuple[Size, ...], output_size: Any, output_ratio: Any
) -> tuple[Size, ...]:
    if output_size is not None:
        return entry.dynamic_sizes(xp, "output_size", output_size, len(sizes))
    if output_ratio is None:
        raise argument_error("output_size", "or `output_ratio` must be given", output_size)

    def error() -> Exception:
        rule = "must hold numbers up to 1 that leave at least one output cell"
        return argument_error("output_ratio", rule, output_ratio)

    output_sizes = []
    for n, given in zip(sizes, arguments.per_axis("output_ratio", output_ratio, len(sizes))):
        ratio = arguments.real(given)
        if ratio is None or not 0 < ratio <= 1:
            raise error()
        m = int(n * ratio) if type(n) is int else xp.cast(xp.cast(n, "float64") * ratio, "int64")
        output_sizes.append(xp.require_size(m, error))
    return tuple(output_sizes)


def _samples(xp: Arrays, given: Any, shape: tuple[Size, Size, int], dtype: str) -> Array:
    """Checks `_random_samples` and reshapes it to `(batch * channels, rank)`.

    The result is a NumPy array if its values and its shape are known.
    """
    _, samples_xp, samples = entry.read(given, "a `FractionalMaxPooling` layer", "_random_samples")
    batch, channels, rank = shape
    found = samples_xp.shape(samples)

    def shape_error() -> Exception:
        return ValueError(
            f"`_random_samples` must be shaped (batch, channels, {rank}). "
            f"Received: _random_samples.shape={tuple(samples.shape)}"
        )

    if len(found) != 3:
        raise shape_error()
    for fits in (found[0] >= batch, found[1] == channels, found[2] == rank):
        batch = xp.require(fits, batch, shape_error)
    is_other_framework = samples_xp.module is not xp.module
    known = samples_xp.host(samples, wait=is_other_framework)
    if known is None and is_other_framework:
        rule = "must be of the input's framework when traced"
        raise argument_error("_random_samples", rule, given, TypeError)
    if known is not None:
        known = known.astype(np.float64)
        outside = known[~((known >= 0) & (known <= 1))]
        if outside.size:
            raise argument_error("_random_samples", "must lie in [0, 1]", outside[0].item())
    ip = HOST if known is not None and type(batch) is type(channels) is int else xp
    rows = xp.stop_gradient(samples) if known is None else ip.asarray(known)
    # A trace may drop the checks above. This reshape then still fails on a wrong number of rows.
    return ip.reshape(ip.cast(rows[:batch], dtype), (shape[0] * channels, rank))


def _runtime_table(
    xp: Arrays, sample: Array, last_start: Size, output_size: Size, width: int
) -> Array:
    """Returns a table of `output_size` windows for each row of `sample`.

    The last window starts at `last_start`, and no window starts after it.
    """
    ip = namespace(xp, sample) if type(last_start) is type(output_size) is int else xp
    dtype = namespace(xp, sample).dtype(sample)
    wide = dtypes.widened(dtype)

    def rounded(x: Any, space: Arrays = ip) -> Array:
        """Rounds to the input's type, because torch computes each step in that type."""
        return space.cast(space.cast(space.asarray(x, wide), dtype), wide)

    def cell(x: Array) -> Array:
        x = rounded(x)
        return ip.cast(ip.where(x < float(AXIS_LIMIT), x, 0), ip.index)

    sp = HOST if type(last_start) is type(output_size) is int else xp
    gaps = sp.maximum(sp.asarray(output_size - 1, sp.index), 1)
    pitch = ip.asarray(rounded(rounded(last_start, sp) / rounded(gaps, sp), sp))
    u, i = ip.asarray(sample, wide), ip.arange(output_size)
    u = ip.where(u > 0, ip.minimum(u, 1), 0)
    start = cell(rounded(rounded(i) + u) * pitch) - cell(u * pitch)
    # Rounding can move a start past `last_start`. The kernels check no bounds, so clamp it here.
    last = ip.asarray(last_start, ip.index)
    start = ip.sort(ip.where(i < output_size - 1, ip.minimum(ip.maximum(start, 0), last), last))
    return runtime_table(ip, start, start * 0 + width)


@dataclass(frozen=True)
class _Overlap:
    """An upper bound on the number of windows that contain any one cell.

    In exact arithmetic, the windows start at least one cell apart. Rounding can move them closer.
    """

    width: int
    dtype: str

    def most(self, xp: Arrays, input_size: Size, output_size: Size) -> Size:
        roundings = 4  # `_runtime_table` rounds `i`, `i + u`, `pitch` and `(i + u) * pitch`.
        exact = min(int(1 / float(ml_dtypes.finfo(self.dtype).eps)) // roundings, AXIS_LIMIT - 1)
        most = input_size // exact + (self.width + 2)
        if self.dtype in dtypes.HALVES:
            # Beyond 2**15 cells, 16-bit positions may overflow, and all windows may then overlap.
            most = most + input_size // (2**15 + 1) * output_size
        return most - xp.non_negative(most - output_size)


def _pool(
    rank: int,
    inputs: Any,
    kernel_size: Any,
    output_size: Any,
    output_ratio: Any,
    return_indices: Any,
    samples: Any,
) -> Any:
    backend, xp, x = entry.read(inputs, f"`FractionalMaxPooling{rank}D`", "input")
    shape = xp.shape(x)
    lead, sizes = shape[:-rank], shape[-rank:]
    if len(lead) not in (1, 2) or any(type(n) is int and n >= AXIS_LIMIT for n in sizes):
        raise ValueError(
            f"`input` must have an optional batch axis, a channel axis and {rank} spatial axes "
            f"shorter than 2**31. Received: input.shape={tuple(x.shape)}"
        )
    batch, channels = (1, *lead)[-2:]
    sizes = (
        sizes if xp.context.dynamic_sizes else tuple(map(arguments.as_python, map(xp.fixed, sizes)))
    )
    widths = arguments.sizes("kernel_size", kernel_size, rank)
    output_sizes = _output_sizes(xp, sizes, output_size, output_ratio)
    indexed = arguments.flag("return_indices", return_indices)

    def too_large() -> Exception:
        rule = "plus the output size must not exceed the input size plus 1"
        return argument_error(
            "kernel_size", f"{rule} on any axis of {tuple(x.shape[-rank:])}", kernel_size
        )

    checked = [
        xp.require(n >= m + k - 1, m, too_large) for n, m, k in zip(sizes, output_sizes, widths)
    ]
    dtype = dtypes.averaged(xp.dtype(x))
    if samples is None:
        samples = draws.uniform(xp, (batch, channels, rank), dtype)
    samples = _samples(xp, samples, (batch, channels, rank), dtype)
    columns = (1, 0) if rank == 2 else (0, 1, 2)  # in 2-D, torch reads the width's number first
    with np.errstate(all="ignore"):  # float16 overflows on long axes
        runtime_tables = [
            _runtime_table(xp, samples[:, column : column + 1], n - k, m, k)
            for column, n, m, k in zip(columns, sizes, checked, widths)
        ]
    planes = (batch * channels, *sizes, 1)
    source = entry.Input(backend, xp, xp.reshape(x, planes), planes, 1, sizes)
    axes = tuple(
        Axis(None, n, m, k, overlap=_Overlap(k, dtype))
        for n, m, k in zip(sizes, output_sizes, widths)
    )
    pooled = source.maximum(axes, runtime_tables, return_indices=indexed)
    if not indexed:
        return xp.reshape(pooled, (*lead, *output_sizes))
    y, cells = (xp.reshape(part, (*lead, *output_sizes)) for part in pooled)
    return y, xp.cast(cells, "int64")


@entry.op
def fractional_max_pool2d(
    input: Array,
    kernel_size: Sizes,
    output_size: Sizes | None = None,
    output_ratio: float | Sequence[float] | None = None,
    return_indices: bool = False,
    _random_samples: Array | None = None,
) -> Any:
    """`torch.nn.functional.fractional_max_pool2d`.

    Args:
        input: An array shaped `(batch, channels, height, width)`, or without the batch axis.
        kernel_size: The width of every window.
        output_size: The number of windows.
        output_ratio: If there is no `output_size`, the output size divided by the input size.
        return_indices: Also returns each maximum's flat row-major position in the spatial axes.
        _random_samples: Numbers from 0 to 1, shaped `(batch, channels, 2)`, that place the
            windows. `None` draws new numbers at each call, and raises an error under `jax.jit`.

    Returns:
        The maxima, or `(maxima, indices)`.

    Example:
        >>> import numpy as np
        >>> from keras_pooling.compat import torch_nn
        >>> torch_nn.fractional_max_pool2d(np.zeros((8, 3, 25, 25)), 2, output_ratio=0.7).shape
        (8, 3, 17, 17)
    """
    return _pool(2, input, kernel_size, output_size, output_ratio, return_indices, _random_samples)


@entry.op
def fractional_max_pool3d(
    input: Array,
    kernel_size: Sizes,
    output_size: Sizes | None = None,
    output_ratio: float | Sequence[float] | None = None,
    return_indices: bool = False,
    _random_samples: Array | None = None,
) -> Any:
    """`torch.nn.functional.fractional_max_pool3d`: as the 2-D function, with a third axis."""
    return _pool(3, input, kernel_size, output_size, output_ratio, return_indices, _random_samples)
