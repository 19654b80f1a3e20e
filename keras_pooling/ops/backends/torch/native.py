"""Our torch op, which keeps the CPU kernels in a program that `torch.compile` builds.

A graph can hold no `Windows`, so it holds a digest of them, and the sizes that it leaves open.
"""

import contextlib
import contextvars
import hashlib
from collections.abc import Iterator, Sequence

import torch

from keras_pooling.ops.backends.torch import buffers, unstable
from keras_pooling.ops.backends.torch.namespace import arrays
from keras_pooling.ops.core import primitives
from keras_pooling.ops.core.arrays import Array
from keras_pooling.ops.core.primitives import Primitive
from keras_pooling.ops.core.windows import Windows

_named: dict[str, Windows] = {}
_under_dynamo = contextvars.ContextVar("under_dynamo", default=False)
_OP = "keras_pooling::pool"
torch.library.define(
    _OP,
    "(Tensor[] args, str engine, str primitive, str windows, SymInt[] sizes) -> Tensor[]",
    tags=[torch.Tag.needs_fixed_stride_order],
)


@contextlib.contextmanager
def under_dynamo() -> Iterator[None]:
    """Marks an op that Dynamo has recorded. Other tracers, such as `make_fx`, get stock ops."""
    token = _under_dynamo.set(True)
    try:
        yield
    finally:
        _under_dynamo.reset(token)


def compiling(x: torch.Tensor) -> bool:
    """Whether a plain tensor is being traced for a program that stays in this process."""
    plain = _under_dynamo.get() and unstable.is_plain_stand_in(x)
    return plain and not (unstable.exporting() or unstable.transformed())


def call(
    engine: str, primitive: Primitive, windows: Windows, args: Sequence[Array]
) -> Sequence[torch.Tensor]:
    operands, runtime_tables = primitive.split([arrays(args[0]).asarray(a) for a in args])
    windows, operands, restored = buffers.as_stored(windows, operands)
    closed = windows.without_dynamic_sizes()
    name = hashlib.sha256(repr(closed).encode()).hexdigest()[:16]
    _named[name] = closed
    sizes = [] if windows.static else windows.all_sizes
    args = [*operands, *runtime_tables]
    made = torch.ops.keras_pooling.pool(args, engine, primitive.name, name, sizes)
    return [restored(y) for y in made]


def _windows(name: str, sizes: Sequence[int]) -> Windows:
    return _named[name].with_sizes(sizes) if sizes else _named[name]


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
    x, dtype = args[0], arrays(args[0]).dtype(args[0])
    shape, types = primitives.results(
        Primitive[primitive], _windows(windows, sizes), x.shape, dtype
    )
    return [x.new_empty(shape, dtype=getattr(torch, name)) for name in types]
