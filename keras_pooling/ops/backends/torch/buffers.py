"""Hands the memory of torch's tensors to an engine."""

from collections.abc import Callable, Sequence

import numpy as np
import torch

from keras_pooling.ops import engines
from keras_pooling.ops.backends.torch import addresses
from keras_pooling.ops.backends.torch.namespace import name_of, to_numpy
from keras_pooling.ops.core.arrays import Array
from keras_pooling.ops.core.primitives import Primitive
from keras_pooling.ops.core.windows import Windows


def run(
    engine: str, primitive: Primitive, windows: Windows, args: Sequence[Array]
) -> Sequence[torch.Tensor]:
    """`args` are the operands and then the runtime tables."""
    if engine == "cuda":
        return _on_gpu(primitive, windows, args)
    if engine == "numba":
        operands, runtime_tables = primitive.split(args)
        return addresses.run(primitive, windows, _with_memory(operands), runtime_tables)
    host = [to_numpy(a) if torch.is_tensor(a) else a for a in args]
    made = engines.load(engine).run(primitive, windows, *primitive.split(host))
    return [_from_numpy(result) for result in made]


def as_stored(
    windows: Windows, operands: Sequence[torch.Tensor]
) -> tuple[Windows, list[torch.Tensor], Callable[[torch.Tensor], torch.Tensor]]:
    """Returns contiguous operands, their windows, and a function that restores a result's layout.

    If a tensor's axes are channels-first but its memory is channels-last (torch's `channels_last`
    format), or the reverse, it is pooled in the order of its memory.
    """
    last = operands[-1]
    if not last.is_contiguous() and last.ndim == windows.rank + 2:
        here, there = (-1, 1) if windows.first == 1 else (1, -1)
        if last.movedim(here, there).is_contiguous():
            moved = [x.movedim(here, there).contiguous() for x in operands]
            windows = windows._replace(first=3 - windows.first)
            # Unlike a view, a detached result may be changed in place.
            return windows, moved, lambda y: y.movedim(there, here).detach()
    return windows, [x.contiguous() for x in operands], lambda y: y


def _with_memory(operands: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Returns tensors whose memory holds their values.

    torch may negate a tensor lazily, by setting a flag, and allocates no memory for a zero
    gradient.
    """
    return [x.resolve_neg() if x.data_ptr() else x.clone() for x in operands]


def _from_numpy(x: np.ndarray) -> torch.Tensor:
    if x.dtype.kind not in "fiub":
        return torch.from_numpy(x.view(np.int16)).view(torch.bfloat16).detach()
    return torch.from_numpy(x)


def _on_gpu(primitive: Primitive, windows: Windows, args: Sequence[Array]) -> Sequence[Array]:
    from keras_pooling.ops.engines import cuda

    device = args[0].device

    def allocate(shape: Sequence[int], dtype: str) -> cuda.Buffer:
        return describe(torch.empty(tuple(shape), dtype=getattr(torch, dtype), device=device))

    def describe(tensor: torch.Tensor) -> cuda.Buffer:
        tensor = tensor.contiguous()
        dtype = name_of(tensor.dtype)
        return cuda.Buffer(tensor.data_ptr(), tuple(tensor.shape), dtype, tensor, queue)

    stream = torch.cuda.current_stream(device)
    queue = cuda.Queue(stream.device_index, stream.cuda_stream, allocate)
    windows, operands, in_callers_layout = as_stored(
        windows, _with_memory(args[: primitive.operands])
    )
    runtime_tables = [describe(t) if torch.is_tensor(t) else t for t in args[primitive.operands :]]
    made = cuda.run(primitive, windows, [describe(x) for x in operands], runtime_tables)
    return [in_callers_layout(buffer.owner) for buffer in made]
