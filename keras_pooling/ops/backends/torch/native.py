"""Our custom torch op, through which a program built by `torch.compile` calls the CPU kernels.

A graph cannot store a `Windows` object. The op takes a hash that identifies the windows, and their
dynamic sizes, instead.
"""

import hashlib
from collections.abc import Sequence

import torch

from keras_pooling.ops.backends.torch import buffers
from keras_pooling.ops.backends.torch.namespace import name_of
from keras_pooling.ops.core import primitives
from keras_pooling.ops.core.arrays import Array, Arrays
from keras_pooling.ops.core.primitives import Primitive
from keras_pooling.ops.core.windows import Windows

_windows_by_hash: dict[str, Windows] = {}
_OP = "keras_pooling::pool"
torch.library.define(
    _OP,
    "(Tensor[] args, str engine, str primitive, str windows, SymInt[] sizes) -> Tensor[]",
    tags=[torch.Tag.needs_fixed_stride_order],
)


def call(
    xp: Arrays, engine: str, primitive: Primitive, windows: Windows, args: Sequence[Array]
) -> Sequence[torch.Tensor]:
    operands, runtime_tables = primitive.split([xp.asarray(a) for a in args])
    windows, operands, in_callers_layout = buffers.as_stored(windows, operands)
    key = windows.without_dynamic_sizes()
    name = hashlib.sha256(repr(key).encode()).hexdigest()[:16]
    _windows_by_hash[name] = key
    sizes = [] if windows.static else windows.all_sizes
    args = [*operands, *runtime_tables]
    made = torch.ops.keras_pooling.pool(args, engine, primitive.name, name, sizes)
    return [in_callers_layout(y) for y in made]


def _windows(name: str, sizes: Sequence[int]) -> Windows:
    return _windows_by_hash[name].with_sizes(sizes) if sizes else _windows_by_hash[name]


@torch.library.impl(_OP, "CPU")
def _run(
    args: list[torch.Tensor], engine: str, primitive: str, windows: str, sizes: list[int]
) -> list[torch.Tensor]:
    made = buffers.run(engine, Primitive[primitive], _windows(windows, sizes), args)
    return [y.contiguous() for y in made]


@torch.library.register_fake(_OP)
def _fake(
    args: list[torch.Tensor], engine: str, primitive: str, windows: str, sizes: list[int]
) -> list[torch.Tensor]:
    x, dtype = args[0], name_of(args[0].dtype)
    shape, types = primitives.results(
        Primitive[primitive], _windows(windows, sizes), x.shape, dtype
    )
    return [x.new_empty(shape, dtype=getattr(torch, name)) for name in types]
