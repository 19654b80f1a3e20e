"""Hands the memory of torch's tensors to an engine."""

from collections.abc import Sequence

import numpy as np
import torch

from keras_pooling.ops import engines
from keras_pooling.ops.backends.torch import unstable
from keras_pooling.ops.backends.torch.namespace import arrays, to_numpy
from keras_pooling.ops.core.arrays import Array
from keras_pooling.ops.core.primitives import Primitive
from keras_pooling.ops.core.windows import Windows
from keras_pooling.ops.engines import threads


def run(
    engine: str, primitive: Primitive, windows: Windows, args: Sequence[Array]
) -> Sequence[torch.Tensor]:
    """`args` are the operands and then the listings."""
    if engine == "cuda":
        return _on_gpu(primitive, windows, args)
    host = [to_numpy(a) if torch.is_tensor(a) else a for a in args]
    with threads.borrowed(unstable.library(), torch.get_num_threads()):
        made = engines.load(engine).run(primitive, windows, *primitive.split(host))
    return [_from_numpy(result) for result in made]


def _from_numpy(x: np.ndarray) -> torch.Tensor:
    if x.dtype.kind not in "fiub":
        return torch.from_numpy(x.view(np.int16)).view(torch.bfloat16).detach()
    return torch.from_numpy(x)


def _on_gpu(primitive: Primitive, windows: Windows, args: Sequence[Array]) -> Sequence[Array]:
    from keras_pooling.ops.engines import cuda

    device, xp = args[0].device, arrays(args[0])

    def allocate(shape: Sequence[int], dtype: str) -> cuda.Buffer:
        return describe(torch.empty(tuple(shape), dtype=getattr(torch, dtype), device=device))

    def describe(tensor: torch.Tensor) -> cuda.Buffer:
        tensor = tensor.resolve_neg().contiguous()
        return cuda.Buffer(tensor.data_ptr(), tuple(tensor.shape), xp.dtype(tensor), tensor, queue)

    queue = cuda.Queue(device.index, torch.cuda.current_stream(device).cuda_stream, allocate)
    buffers = [describe(a) if torch.is_tensor(a) else a for a in args]
    return [buffer.owner for buffer in cuda.run(primitive, windows, *primitive.split(buffers))]
