"""Pools narrow fractional windows with torch's own ops, and uses those ops' gradients.

One axis at a time, the windows' cells are gathered side by side, and then pooled as regular
windows. A window with fewer cells than the widest is filled up. For a maximum it repeats its last
cell, and for an average it reads a 0 that is appended to the axis. The gradient of that gather adds
at most two non-zero terms to each input cell, so the order of addition cannot change the result.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np
import torch

from keras_pooling.ops.backends.torch import constants
from keras_pooling.ops.backends.torch.namespace import TorchArrays
from keras_pooling.ops.core import caching
from keras_pooling.ops.core.arrays import Array, Arrays
from keras_pooling.ops.core.host import HOST
from keras_pooling.ops.core.windows import SEED_LIMIT, Table, Windows
from keras_pooling.ops.engines.portable.slices import UNROLLED
from keras_pooling.ops.geometry.tables import namespace, tables_of

_MOST_WINDOWS_PER_CELL = 2
_MOST_DRAWS, _MOST_ENTRIES = 128, 2**17
"""The host computes up to `_MOST_DRAWS` draws at once, or fewer to stay within `_MOST_ENTRIES`.

`_MOST_ENTRIES` limits the total size of those draws' tables.
"""
_sums = functools.partial(torch.nn.functional.avg_pool2d, divisor_override=1)


def serves(windows: Windows) -> bool:
    return all(
        (axis.transposed().window_size or math.inf) <= _MOST_WINDOWS_PER_CELL
        and (axis.window_size or math.inf) <= UNROLLED
        for axis in windows.axes
    )


def _rows(ip: Arrays, windows: Windows, tables: Sequence[Table], averages: bool) -> list[Array]:
    """Returns the cells to gather on each axis and then, for averages, each window's cell count."""
    rows = []
    for axis, (start, count, _) in zip(windows.axes, tables):
        taps, last = ip.arange(axis.window_size), count[..., None] - 1
        cells = start[..., None] + ip.minimum(last, taps)
        cells = ip.where(taps <= last, cells, axis.input_size) if averages else cells
        rows.append(ip.reshape(cells, (*start.shape[:-1], -1)))
    return rows + [table.count for table in tables] * averages


def rows_of(
    xp: TorchArrays, windows: Windows, averages: bool, runtime_tables: Sequence[Array]
) -> list[torch.Tensor]:
    """Returns `_rows` as tensors on the device. Rows that the host computes are cached there."""
    tables = tables_of(xp, windows, runtime_tables)
    return [*map(xp.asarray, _rows(namespace(xp, tables[0].start), windows, tables, averages))]


def rows_of_one_draw(
    xp: TorchArrays, windows: Windows, averages: bool, seeds: np.ndarray
) -> Sequence[torch.Tensor]:
    """`rows_of` for a generator's next draw, in one upload that does not wait for the device."""
    seed, draw = seeds.ravel()[:2].tolist()
    samples = seeds[:, 2].tobytes() if seeds.ndim == 2 else None
    entries = seeds.size * sum(windows.input_sizes)
    count = min(max(_MOST_ENTRIES // entries, 1), _MOST_DRAWS)
    first = draw - draw % count
    table, lengths = _drawn(windows, seed, first, count, samples, averages, xp.device)
    return constants.upload(table[draw - first], xp.device).split_with_sizes(lengths, -1)


@caching.cached(lambda made: made[0].nbytes)
def _drawn(
    windows: Windows,
    seed: int,
    first: int,
    count: int,
    samples: bytes | None,
    averages: bool,
    device: torch.device,
) -> tuple[torch.Tensor, list[int]]:
    """Returns the `_rows` of `count` draws, joined along their last axis, and each row's length."""
    words: list[Any] = [seed, np.arange(first, first + count) % SEED_LIMIT]
    if samples is not None:
        words = [seed, words[1][:, None], np.frombuffer(samples, np.int32)]
    seeds = np.stack(np.broadcast_arrays(*words), -1)
    tables = tables_of(HOST, windows, [seeds.reshape(-1, len(words))])
    rows = _rows(HOST, windows, tables, averages)
    table = np.concatenate(rows, -1).reshape(*seeds.shape[:-1], -1)
    return constants.host_tensor(table, device), [row.shape[-1] for row in rows]


def _along(row: torch.Tensor, dim: int, ndim: int) -> torch.Tensor:
    """Shapes a row, or one for each sample, to broadcast along `dim`."""
    shape = [1] * ndim
    shape[0], shape[dim] = row.numel() // row.shape[-1], row.shape[-1]
    return row.view(shape)


def _pooled(
    pool: Callable[..., torch.Tensor], x: torch.Tensor, dim: int, cells: torch.Tensor, size: int
) -> torch.Tensor:
    """Gathers `cells` along `dim`, and reduces each group of `size` cells with the 2-D `pool`."""
    before, after = x.shape[:dim], x.shape[dim + 1 :]
    if cells.ndim == 1:
        x = x.index_select(dim, cells)
    else:
        x = x.gather(dim, _along(cells, dim, x.ndim).expand(*before, -1, *after))
    if x.ndim in (3, 4) and len(after) < 2:  # `pool` accepts this shape without a reshape
        return pool(x, (size, 1) if after else (1, size))
    x = x.reshape(math.prod(before), 1, -1, math.prod(after))
    return pool(x, (size, 1)).view(*before, -1, *after)


def maxima(windows: Windows, x: torch.Tensor, rows: Sequence[torch.Tensor]) -> torch.Tensor:
    for a in reversed(range(windows.rank)):
        size = cast(int, windows.axes[a].window_size)
        x = _pooled(torch.max_pool2d, x, windows.first + a, rows[a], size)
    return x


def averages(windows: Windows, x: torch.Tensor, rows: Sequence[torch.Tensor]) -> torch.Tensor:
    x = torch.constant_pad_nd(x, (0, 0) * (x.ndim - windows.stop) + (0, 1) * windows.rank)
    counts = []
    for a in reversed(range(windows.rank)):
        size = cast(int, windows.axes[a].window_size)
        x = _pooled(_sums, x, windows.first + a, rows[a], size)
        counts.append(_along(rows[windows.rank + a], windows.first + a, x.ndim))
    return x / (windows.divisor or math.prod(counts[1:], start=counts[0]))
