"""Runs the CPU kernels on the data pointers of tensors.

Converting the tensors to NumPy arrays would double the time of a small call.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch

from keras_pooling.ops import engines
from keras_pooling.ops.backends.torch import unstable
from keras_pooling.ops.backends.torch.namespace import name_of
from keras_pooling.ops.core import caching
from keras_pooling.ops.core.arrays import Array
from keras_pooling.ops.core.primitives import Primitive
from keras_pooling.ops.core.windows import Windows
from keras_pooling.ops.engines import threads

_CPU = torch.device("cpu")

Form: TypeAlias = tuple[Sequence[int], Sequence[int], torch.dtype]
"""A tensor's shape, strides and type."""


class _Prepared(NamedTuple):
    plan: Any
    copy_order: Sequence[int] | None
    """The order of axes to copy the operands into, or None if they are already in it."""
    results: Sequence[Form]


def _strides(shape: Sequence[int], order: Sequence[int]) -> list[int]:
    """The strides of a tensor without gaps, whose axes lie in memory in this order."""
    inner = [order[order.index(axis) + 1 :] for axis in range(len(shape))]
    return [math.prod(max(shape[axis], 1) for axis in axes) for axes in inner]


def _is_contiguous_in(order: Sequence[int], form: Form) -> bool:
    shape, strides, _ = form
    return all(a == b or n == 1 for n, a, b in zip(shape, strides, _strides(shape, order)))


@caching.cached(lambda prepared: prepared.plan.nbytes)
def _prepared(
    primitive: Primitive,
    windows: Windows,
    forms: Sequence[Form],
    table_shapes: Sequence[Sequence[int]],
) -> _Prepared:
    """Plans a call.

    If a tensor's axes are channels-first but its memory is channels-last, or the reverse, the plan
    pools it in the order of its memory.
    """
    order = list(range(len(forms[-1][0])))
    if len(order) == windows.rank + 2 and not _is_contiguous_in(order, forms[-1]):
        other = [0, order[-1], *order[1:-1]] if windows.first == 1 else [0, *order[2:], 1]
        if _is_contiguous_in(other, forms[-1]):
            order, windows = other, windows._replace(first=3 - windows.first)
    shapes = [tuple(shape[axis] for axis in order) for shape, _, _ in forms]
    types = tuple(name_of(dtype) for _, _, dtype in forms)
    numba: Any = engines.load("numba")
    plan = numba.planning.plan(primitive, windows, (*shapes, *table_shapes), types)
    shape = [plan.shape[order.index(axis)] for axis in range(len(order))]
    results = [(shape, _strides(shape, order), getattr(torch, name)) for name in plan.types]
    return _Prepared(
        plan, None if all(_is_contiguous_in(order, f) for f in forms) else order, results
    )


def run(
    primitive: Primitive,
    windows: Windows,
    operands: Sequence[torch.Tensor],
    runtime_tables: Sequence[Array],
) -> list[torch.Tensor]:
    numba: Any = engines.load("numba")
    forms = tuple([(x.shape, x.stride(), x.dtype) for x in operands])
    runtime_tables = [np.ascontiguousarray(t, np.int32) for t in runtime_tables]
    plan, order, results = _prepared(
        primitive, windows, forms, tuple([t.shape for t in runtime_tables])
    )
    if order:
        operands = [x.permute(order).contiguous() for x in operands]
    made = [
        torch.empty_strided(shape, strides, dtype=dtype, device=_CPU)
        for shape, strides, dtype in results
    ]
    if plan.elements:
        buffers = [x.data_ptr() for x in (operands[0], made[0], *operands[1:], *made[1:])]
        borrowed = threads.BorrowedThreads(unstable.library(), torch.get_num_threads())
        numba.execute(plan, buffers, [*map(numba.address, runtime_tables)], borrowed)
    return made
