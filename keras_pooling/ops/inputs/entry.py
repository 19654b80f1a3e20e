"""The steps that all ops share: checking the input, running a primitive, restoring the axes."""

import functools
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from keras_pooling.ops import backends, routing
from keras_pooling.ops.core import arguments, dtypes
from keras_pooling.ops.core.arguments import AXIS_LIMIT, argument_error
from keras_pooling.ops.core.arrays import Array, Arrays, Size
from keras_pooling.ops.core.context import Context, Mode
from keras_pooling.ops.core.host import HOST
from keras_pooling.ops.core.primitives import Primitive
from keras_pooling.ops.core.protocols import Backend
from keras_pooling.ops.core.registry import OPS
from keras_pooling.ops.core.windows import Axis, Draw, Windows
from keras_pooling.ops.geometry import sliding
from keras_pooling.ops.inputs import seeds
from keras_pooling.ops.inputs.arrangement import Arrangement, read_axes

F = TypeVar("F", bound=Callable[..., Any])
_ALWAYS_FITS, _NEVER_FITS = 2**30, 2**47
"""Result sizes in bytes. Below the first, no check is made. The second is a whole address space, so
no result that large can fit."""


def _without_autograph(function: F) -> F:
    """Keeps TensorFlow's AutoGraph from rewriting the function, without importing TensorFlow."""
    vars(function)["autograph_info__"] = None
    return function


def in_dynamo() -> bool:
    """Whether Dynamo, the tracer of `torch.compile`, is tracing this code."""
    torch = sys.modules.get("torch")
    return torch is not None and torch.compiler.is_dynamo_compiling()


def op(function: F) -> F:
    """Marks an op, which `torch.compile` and `torch.fx` then record as one node."""
    name = f"{function.__module__}.{function.__name__}"
    OPS[name] = function

    @_without_autograph
    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if in_dynamo():
            from keras_pooling.ops.backends.torch import dynamo

            if "seed" in kwargs:  # a graph can hold a generator's state, but no generator
                is_read = kwargs.get("training", True)
                kwargs["seed"] = seeds.next_draw(kwargs["seed"]) if is_read else None
            return dynamo.call(name, *args, **kwargs)
        if (fx := sys.modules.get("torch.fx")) is not None:
            for value in (*args, *kwargs.values()):
                if type(value) is fx.Proxy:
                    return value.tracer.create_proxy("call_function", wrapper, args, kwargs)
        return function(*args, **kwargs)

    return cast(F, wrapper)


def read(inputs: Any, layer: str | None, name: str = "inputs") -> tuple[Backend, Arrays, Array]:
    """Returns the backend, the namespace and the array of an argument."""
    if type(inputs).__name__ == "OpenVINOKerasTensor":
        rule = "is of Keras's OpenVINO backend. There, run `keras_pooling.to_keras(model)` instead"
        raise argument_error(name, rule, inputs, TypeError)
    if type(inputs).__name__ != "KerasTensor":
        backend, x = backends.adopt(inputs)
    elif tracer := backends.of_symbolic.get():
        backend, x = tracer, inputs
    else:
        remedy = f"{layer} from `keras_pooling.layers`" if layer else "a layer of your own"
        raise argument_error(
            name, f"is symbolic. To build a model, use {remedy}", inputs, TypeError
        )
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
    arrangement: Arrangement | None = None
    """Set if `x` is the caller's array rearranged, so that results need `with_callers_axes`."""

    @property
    def rank(self) -> int:
        return len(self.sizes)

    @property
    def channels(self) -> Size:
        return self.shape[-1 if self.first == 1 else 1]

    @property
    def mean_dtype(self) -> str:
        """The type of its averages. As in NumPy, wide integers in arrays give float64."""
        dtype = self.xp.dtype(self.x)
        is_wide = dtype in dtypes.INTEGERS and dtypes.itemsize(dtype) >= 4
        is_array = self.xp.context.framework in ("NumPy", "CuPy")
        return "float64" if is_wide and is_array else dtypes.averaged(dtype)

    def with_callers_axes(self, results: Any) -> Any:
        """Gives a result, or each of a pair, the axes of the caller's array."""
        if self.arrangement is None:
            return results
        if isinstance(results, tuple):
            return tuple(map(self.with_callers_axes, results))
        return self.arrangement.unbatched(self.xp, results)

    def array_argument(self, name: str, value: Any, dtype: str | None = None) -> Array:
        """Converts another array argument, such as a mask, to the input's framework and device."""
        with arguments.renamed(inputs=name):
            _, own, value = read(value, "a layer")
        if own.module is not self.xp.module:
            known = None if own.needs_gradient(value) else own.host(value, wait=True)
            if known is None:
                rule = "must be of the input's framework if it is traced or needs a gradient"
                raise argument_error(name, rule, value, TypeError)
            value = HOST.cast(known, dtype or HOST.dtype(known))
        return self.xp.asarray_uncached(value, dtype)

    def run(
        self,
        primitive: Primitive,
        windows: Windows,
        operands: Sequence[Array],
        runtime_tables: Sequence[Array] = (),
    ) -> Sequence[Array]:
        """Runs a primitive on the engine that `routing` chooses."""
        work = routing.Work(self.xp.dtype(operands[0]), primitive, windows)
        route = routing.decide(self.xp.context, work)
        return self.backend.run(self.xp, route, primitive, windows, operands, runtime_tables)

    def check_fits(self, name: str, value: Any, output_sizes: Sequence[Size]) -> None:
        """Raises if the result could not fit in memory. `name` is the argument that sizes it."""
        shape = (*self.shape[: self.first], *output_sizes, *self.shape[self.first + self.rank :])
        nbytes = dtypes.itemsize(self.xp.dtype(self.x))
        nbytes *= math.prod([size for size in shape if type(size) is int])
        if nbytes > _ALWAYS_FITS and not _may_fit(self.xp.context, nbytes):
            rule = f"asks for a result of {nbytes / 2**30:,.0f} GiB, which does not fit in memory"
            raise argument_error(name, rule, value)

    def sliding_axes(self, rules: tuple[sliding.Sliding, ...], padding: Any) -> tuple[Axis, ...]:
        """Builds the axes of regular windows over the input.

        Only explicit padding can make the result larger than the input, so only then is its size
        checked.
        """
        axes = sliding.axes(self.xp, rules, self.sizes)
        if not isinstance(padding, str):
            self.check_fits("padding", padding, [axis.output_size for axis in axes])
        return axes

    def maximum(
        self,
        axes: tuple[Axis, ...],
        runtime_tables: Sequence[Array] = (),
        draw: Draw | None = None,
        *,
        propagate_nans: Any = True,
        return_indices: Any = False,
        smallest: bool = False,
    ) -> Any:
        """The maxima or, with `smallest`, the minima."""
        indexed = arguments.flag("return_indices", return_indices)
        skip_nans = not arguments.flag("propagate_nans", propagate_nans)
        windows = Windows(
            self.first, axes, skip_nans, indexed=indexed, draw=draw, smallest=smallest
        )
        if indexed:
            return tuple(self.run(Primitive.ARGMAX, windows, (self.x,), runtime_tables))
        return self.reduced(Primitive.MAX, windows, runtime_tables)

    def average(
        self,
        axes: tuple[Axis, ...],
        runtime_tables: Sequence[Array] = (),
        draw: Draw | None = None,
        *,
        divisor: int | None = None,
    ) -> Array:
        windows = Windows(self.first, axes, divisor=divisor, draw=draw)
        return self.reduced(Primitive.SUM, windows, runtime_tables)

    def reduced(self, primitive: Primitive, windows: Windows, tables: Sequence[Array]) -> Array:
        """Runs a primitive that gives one value for each window."""
        x, work = self.x, routing.Work(self.xp.dtype(self.x), primitive, windows)
        for part in routing.passes(self.xp.context, work, self.channels):
            x = self.run(primitive, part, (x,), tables)[0]
        return x


def _may_fit(context: Context, nbytes: int) -> bool:
    """Whether a result of `nbytes` may fit in memory.

    The host's memory is the limit only for an eager call on the CPU, so only then is an allocation
    tried.
    """
    if nbytes >= _NEVER_FITS:
        return False
    if context.mode is Mode.EAGER and context.device == "cpu":
        try:
            # This reserves the memory without writing to any page of it.
            np.empty(nbytes, np.uint8)
        except MemoryError:
            return False
    return True


def _checked(inputs: Any, layer: str | None) -> tuple[Backend, Arrays, Array, tuple[Size, ...]]:
    backend, xp, x = read(inputs, layer)
    shape = xp.shape(x)
    for size in shape:
        if type(size) is int and size >= AXIS_LIMIT:
            raise _shape_error("have axes shorter than 2**31", x)
    return backend, xp, x, shape


def _shape_error(rule: str, x: Array) -> ValueError:
    return ValueError(f"`inputs` must {rule}. Received: inputs.shape={tuple(x.shape)}")


def sizes_differ(some: Sequence[Size], others: Sequence[Size]) -> bool:
    """Whether any two sizes in the same place are known, and not the same."""
    return any(a != b for a, b in zip(some, others) if type(a) is int and type(b) is int)


def spatial(
    inputs: Any, data_format: Any, layer: str | None, axes: Any = None, rank: int | None = None
) -> Input:
    """Checks an input to pool over `axes`, or else over its spatial axes.

    `layer` names the layer that an error suggests for a symbolic input, without a suffix such as
    "2D". It is None for an op that has no layer. `rank` is set by an op that accepts only that
    number of spatial axes.
    """
    first = 1 if arguments.data_format(data_format) == "channels_last" else 2
    if layer and type(inputs).__name__ == "KerasTensor":
        layer = f"`{layer}{rank or min(max(len(inputs.shape) - 2, 1), 3)}D`"
    backend, xp, x, shape = _checked(inputs, layer)
    if axes is not None:
        if first == 2 and data_format is not None:
            raise argument_error("data_format", "has no meaning beside `axes`", data_format)
        pooled = read_axes(axes, len(shape))
        first, sizes = pooled[0], tuple(shape[axis] for axis in pooled)
    elif len(shape) - 2 in ((rank,) if rank else (1, 2, 3)):
        sizes = shape[first : first + len(shape) - 2]
    else:
        spatial_axes = f"{rank} spatial axis" if rank else "1 to 3 spatial axes"
        rule = f"have a batch axis, {spatial_axes} and a channel axis"
        raise _shape_error(f"{rule} (windowed ops take any array with `axes`)", x)
    for size in sizes:
        if type(size) is int and size == 0:
            raise _shape_error("have at least one cell on each spatial axis", x)
    if axes is None or pooled in (tuple(range(1, len(shape) - 1)), tuple(range(2, len(shape)))):
        return Input(backend, xp, x, shape, first, sizes)
    arrangement = Arrangement(shape, pooled)
    x = arrangement.batched(xp, x)
    return Input(backend, xp, x, xp.shape(x), 1, sizes, arrangement)


def channels(inputs: Any, data_format: Any, layer: str) -> Input:
    """Checks an input to pool over its channel axis."""
    last = arguments.data_format(data_format) == "channels_last"
    backend, xp, x, shape = _checked(inputs, f"`{layer}`")
    if not 2 <= len(shape) <= 5:
        raise _shape_error("have a batch axis, 0 to 3 spatial axes and a channel axis", x)
    first = len(shape) - 1 if last else 1
    return Input(backend, xp, x, shape, first, (shape[first],))


def dynamic_sizes(
    xp: Arrays, name: str, value: Any, rank: int, most: int = arguments.SIZE_LIMIT
) -> tuple[Size, ...]:
    """Reads a size argument whose entries may be dynamic sizes."""
    read = []
    for given in arguments.per_axis(name, value, rank):
        size = xp.dynamic_size(given)
        size = arguments.as_int(given, 1, most) if size is None else size
        if size is None:
            limit = "2**24" if most == arguments.SIZE_LIMIT else most
            raise argument_error(name, f"must hold whole numbers from 1 to {limit}", value)
        read.append(size)
    return tuple(read)


@_without_autograph
def explain(inputs: Any) -> str:
    """Says which engine would pool `inputs` here and now, and why.

    It does not know the windows, so the answer has a caveat where they could change the choice.
    The logger `keras_pooling` reports, at level DEBUG, the engine that each call really uses.

    Args:
        inputs: An array or tensor, eager or traced.

    Returns:
        One line that starts with the name of the engine.

    Example:
        >>> import numpy as np, keras_pooling
        >>> keras_pooling.explain(np.zeros((1, 4, 1), "float32"))
        'numba: for a NumPy array, because it is the fastest on this device'
    """
    if in_dynamo():
        from keras_pooling.ops.backends.torch import dynamo

        return dynamo.call_while_tracing(explain, inputs)
    _, xp, x = read(inputs, "a layer")
    return routing.explanation(xp.context, xp.dtype(x))
