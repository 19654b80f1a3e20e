"""Regular pooling of Dask arrays, block by block. Dask is imported only for a Dask input.

The array is rechunked so that blocks start where windows start. Each block is then extended by the
cells of the next block that its last window needs. So every window lies in one block, and only the
outer blocks have padding.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from keras_pooling.ops import routing
from keras_pooling.ops.core.arguments import argument_error
from keras_pooling.ops.core.host import HOST
from keras_pooling.ops.geometry import sliding
from keras_pooling.ops.geometry.sliding import Sliding
from keras_pooling.ops.inputs import entry, masks
from keras_pooling.ops.inputs.arrangement import read_axes

Rules = tuple[Sliding, ...]
_MAX_CHECKED_LENGTH = 2**30
"""The length to which an axis is clipped when the windows are validated. Every window fits this
length, and a Dask array's real axis may be too long for a table."""


def is_dask(x: Any) -> bool:
    return type(x).__name__ == "Array" and type(x).__module__.startswith("dask.")


def pool(
    reduce: Callable[..., Any],
    x: Any,
    data_format: Any,
    axes: Any,
    mask: Any,
    windows: Sequence[Any],
) -> Any:
    """Pools a Dask array lazily.

    `reduce(masked, axes)` pools one block. `windows` are the arguments of `sliding.rules`.
    """
    import dask.array

    if np.isnan(x.size):
        raise argument_error("inputs", "must have known chunks: call `compute_chunk_sizes()`", x)
    cell = np.zeros([1] * x.ndim, x.dtype)
    source = entry.spatial(cell, data_format, "Pooling", axes)
    dims = (
        range(source.first, source.first + source.rank) if axes is None else read_axes(axes, x.ndim)
    )
    rules = sliding.rules(source.rank, *windows)
    # This call only validates: it raises if the windows do not fit.
    sliding.axes(HOST, rules, tuple(min(x.shape[dim], _MAX_CHECKED_LENGTH) for dim in dims))
    if 0 in [x.shape[dim] for dim in dims]:
        raise argument_error("inputs", "must have at least one cell on each spatial axis", x)
    run = functools.partial(_pool_block, reduce, routing.requested(), tuple(dims))
    meta = run([Sliding(1, 1)] * source.rank, np.ma.array(cell) if np.ma.isMA(x._meta) else cell)
    if isinstance(meta, tuple):
        raise argument_error(
            "return_indices", "is not for Dask arrays: compute the input first", True
        )

    operands, chunks, pooled, depth = [x], list(x.chunks), list(x.chunks), {}
    if mask is not None:
        mask = dask.array.asarray(mask)
        added = masks.missing_axes(mask.shape, x.shape, source.first, axes is not None)
        operands.append(mask[tuple(None if a in added else slice(None) for a in range(x.ndim))])
    rules = tuple(_with_known_padding(rule, x.shape[dim]) for rule, dim in zip(rules, dims))
    for rule, dim in zip(rules, dims):
        chunks[dim], pooled[dim] = _cut(rule, x.chunks[dim])
        depth[dim] = (0, _overlap_depth(rule) if len(chunks[dim]) > 1 else 0)
    operands = [_in_blocks(each, x.shape, chunks, depth) for each in operands]
    counts = [len(chunks[dim]) for dim in dims]
    block = functools.partial(_pool_block_at, run, list(zip(rules, dims, counts)))
    options = {"chunks": tuple(pooled), "meta": meta[(slice(0),) * x.ndim]}
    return dask.array.map_blocks(block, *operands, **options)


def _in_blocks(operand: Any, shape: Sequence[int], chunks: Sequence[Any], depth: Any) -> Any:
    """Rechunks and overlaps the input or its mask. A mask's broadcast axes keep length 1."""
    import dask.array

    is_whole = [own == size for own, size in zip(operand.shape, shape)]
    operand = operand.rechunk(tuple(cuts if whole else 1 for cuts, whole in zip(chunks, is_whole)))
    depth = {dim: cells for dim, cells in depth.items() if is_whole[dim] and any(cells)}
    return (
        dask.array.overlap.overlap(operand, depth, "none", allow_rechunk=False)
        if depth
        else operand
    )


def _with_known_padding(rule: Sliding, n: int) -> Sliding:
    if rule.pads is not None:
        return rule
    return rule._replace(pads=rule.padding(HOST, n, rule.output_size(n)), ceil_mode=False)


def _overlap_depth(rule: Sliding) -> int:
    return max(rule.dilated_size - rule.stride, 0)


def _cut(rule: Any, chunks: Sequence[int]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Returns the new chunk sizes of one axis, for the input and for the result.

    Each chunk boundary moves back to the nearest start of a window.
    """
    n, before, least = sum(chunks), rule.pads[0], max(_overlap_depth(rule), 1)
    count, cuts, windows = rule.output_size(n), [0], [0]
    for end in itertools.accumulate(chunks[:-1]):
        window = (end + before) // rule.stride
        cut = window * rule.stride - before
        if window < count and cuts[-1] + least <= cut <= n - least:
            cuts.append(cut)
            windows.append(window)
    return tuple(np.diff([*cuts, n]).tolist()), tuple(np.diff([*windows, count]).tolist())


def _pool_block_at(run: Callable[..., Any], axes: Any, *blocks: Any, block_id: Any = None) -> Any:
    rules = []
    for rule, dim, count in axes:
        is_first, is_last = block_id[dim] == 0, block_id[dim] == count - 1
        pads = rule.pads[0] if is_first else 0, rule.pads[1] if is_last else 0
        rules.append(rule._replace(pads=pads, ceil_mode=rule.ceil_mode and is_last))
    return run(rules, *blocks)


def _pool_block(
    reduce: Callable[..., Any], engine: str, dims: Any, rules: Any, x: Any, mask: Any = None
) -> Any:
    with routing.use_engine(engine):
        masked = masks.spatial(x, "channels_last", "Pooling", dims, mask)
        return reduce(masked, sliding.axes(HOST, tuple(rules), masked.source.sizes))
