"""What every op does at its two ends: read the input, and hand windows to a primitive."""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar, cast

from keras_pooling.ops import backends, engines, seeds
from keras_pooling.ops.core import arguments, dtypes
from keras_pooling.ops.core.arguments import AXIS_LIMIT, refusal
from keras_pooling.ops.core.arrays import Array, Arrays, Size
from keras_pooling.ops.core.primitives import Primitive
from keras_pooling.ops.core.protocols import Backend
from keras_pooling.ops.core.registry import OPS
from keras_pooling.ops.core.windows import Axis, Draw, Windows

F = TypeVar("F", bound=Callable[..., Any])


def _unconverted(function: F) -> F:
    """Keeps TensorFlow's AutoGraph from rewriting the function, without importing TensorFlow."""
    vars(function)["autograph_info__"] = None
    return function


def op(function: F) -> F:
    """Marks a public op, which `torch.compile` takes as one node instead of reading its code."""
    name = f"{function.__module__}.{function.__name__}"
    OPS[name] = function

    @_unconverted
    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        torch = sys.modules.get("torch")
        if torch is not None and torch.compiler.is_dynamo_compiling():
            from keras_pooling.ops.backends.torch import dynamo

            if "seed" in kwargs:  # a generator is no graph value, but its next state is
                kwargs["seed"] = seeds.advanced(kwargs["seed"])
            return dynamo.call(name, *args, **kwargs)
        return function(*args, **kwargs)

    return cast(F, wrapper)


def read(inputs: Any, layer: str, name: str = "inputs") -> tuple[Backend, Arrays, Array]:
    """The backend, the namespace and the array of an argument."""
    if type(inputs).__name__ == "KerasTensor":
        rule = f"is symbolic. To build a model, use {layer} from `keras_pooling.layers`"
        raise refusal(name, rule, inputs, TypeError)
    if type(inputs).__name__ == "OpenVINOKerasTensor":
        rule = "is of Keras's OpenVINO backend. There, run `keras_pooling.to_keras(model)` instead"
        raise refusal(name, rule, inputs, TypeError)
    backend, x = backends.adopt(inputs)
    xp = backend.arrays(x)
    if xp.dtype(x) not in dtypes.SUPPORTED:
        raise TypeError(
            f"`{name}` must hold floats of 16 to 64 bits, integers or bools. "
            f"Received: {name}.dtype={xp.dtype(x)}"
        )
    return backend, xp, x


class Input(NamedTuple):
    """A checked input, and the axes of it that are pooled."""

    backend: Backend
    xp: Arrays
    x: Array
    shape: tuple[Size, ...]
    first: int
    sizes: tuple[Size, ...]

    @property
    def rank(self) -> int:
        return len(self.sizes)

    def maximum(
        self,
        axes: tuple[Axis, ...],
        runtime_tables: Sequence[Array] = (),
        draw: Draw | None = None,
        *,
        propagate_nans: Any = True,
        return_indices: Any = False,
    ) -> Any:
        indexed = arguments.flag("return_indices", return_indices)
        skip_nans = not arguments.flag("propagate_nans", propagate_nans)
        windows = Windows(self.first, axes, skip_nans, indexed=indexed, draw=draw)
        primitive = Primitive.ARGMAX if indexed else Primitive.MAX
        results = self.backend.run(primitive, windows, (self.x,), runtime_tables)
        return tuple(results) if indexed else results[0]

    def average(
        self,
        axes: tuple[Axis, ...],
        runtime_tables: Sequence[Array] = (),
        draw: Draw | None = None,
        *,
        divisor: int | None = None,
    ) -> Array:
        windows = Windows(self.first, axes, divisor=divisor, draw=draw)
        return self.backend.run(Primitive.SUM, windows, (self.x,), runtime_tables)[0]


def _checked(
    inputs: Any, layer: str, least_rank: int
) -> tuple[Backend, Arrays, Array, tuple[Size, ...]]:
    backend, xp, x = read(inputs, layer)
    shape = xp.shape(x)
    if not least_rank <= len(shape) - 2 <= 3:
        raise _misshapen(f"have a batch axis, {least_rank} to 3 spatial axes and a channel axis", x)
    for size in shape:
        if type(size) is int and size >= AXIS_LIMIT:
            raise _misshapen("have axes shorter than 2**31", x)
    return backend, xp, x, shape


def _misshapen(rule: str, x: Array) -> ValueError:
    return ValueError(f"`inputs` must {rule}. Received: inputs.shape={tuple(x.shape)}")


def spatial(inputs: Any, data_format: Any, layer: str) -> Input:
    """An input to pool over its spatial axes. `layer` is the layer's name less the rank."""
    first = 1 if arguments.data_format(data_format) == "channels_last" else 2
    if type(inputs).__name__ == "KerasTensor":
        layer = f"`{layer}{min(max(len(inputs.shape) - 2, 1), 3)}D`"
    backend, xp, x, shape = _checked(inputs, layer, 1)
    sizes = shape[first : first + len(shape) - 2]
    for size in sizes:
        if type(size) is int and size == 0:
            raise _misshapen("have at least one cell on each spatial axis", x)
    return Input(backend, xp, x, shape, first, sizes)


def channels(inputs: Any, data_format: Any, layer: str) -> Input:
    """An input to pool over its channel axis."""
    last = arguments.data_format(data_format) == "channels_last"
    backend, xp, x, shape = _checked(inputs, f"`{layer}`", 0)
    first = len(shape) - 1 if last else 1
    return Input(backend, xp, x, shape, first, (shape[first],))


def dynamic_sizes(
    xp: Arrays, name: str, value: Any, rank: int, most: int = arguments.SIZE_LIMIT
) -> tuple[Size, ...]:
    """A size argument whose entries may be dynamic sizes."""
    read = []
    for given in arguments.per_axis(name, value, rank):
        size = xp.dynamic_size(given)
        size = arguments.whole(given, 1, most) if size is None else size
        if size is None:
            limit = "2**24" if most == arguments.SIZE_LIMIT else most
            raise refusal(name, f"must hold whole numbers from 1 to {limit}", value)
        read.append(size)
    return tuple(read)


@_unconverted
def explain(inputs: Any) -> str:
    """Says which engine would pool `inputs` here and now, and why.

    Args:
        inputs: An array or tensor, eager or traced.

    Returns:
        One line that starts with the name of the engine.

    Example:
        >>> import numpy as np, keras_pooling
        >>> keras_pooling.explain(np.zeros((1, 4, 1), "float32"))
        'numba: for a NumPy array, because it is the fastest on this device'
    """
    backend, xp, x = read(inputs, "a layer")
    site = backend.site(x)
    name, reason = engines.choose(site, xp.dtype(x), engines.requested())
    return f"{name}: for {site.what}, because {reason}"
