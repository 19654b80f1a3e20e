"""Chooses the engine for a call and, if it runs in stock ops, the form.

Stock ops are a framework's own ops, as opposed to our kernels. The "portable" engine uses them.

`route` tries its rules in this order, and the first that applies decides:

1. On JAX the engine is chosen at lowering, when the device is known.
2. If no kernel could run the call at all, stock ops run it, whichever engine was requested.
3. If an engine was requested by name, it runs the call, or a `RuntimeError` says why it cannot.
4. Under "auto", stock ops run the call if the kernels are unsupported or known to be slower.
5. Otherwise "numba" runs it on the CPU and "cuda" on a GPU, or their fallback if they do not work.

Last, a norm that the chosen engine has no kernel for goes to stock ops. Norms are what `lp_pool`
runs for `p=2`. `core/context.py` explains each fact that the rules read.

For stock ops, `choose_form` then takes the first of the backend's forms whose condition holds.
"""

import contextlib
import contextvars
import logging
import math
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

from keras_pooling.ops import engines
from keras_pooling.ops.core import arguments, dtypes
from keras_pooling.ops.core.arrays import Size
from keras_pooling.ops.core.context import Context, Mode
from keras_pooling.ops.core.primitives import Primitive
from keras_pooling.ops.core.protocols import Route as Route
from keras_pooling.ops.core.windows import Axis, Windows
from keras_pooling.ops.core.work import Form
from keras_pooling.ops.core.work import Work as Work
from keras_pooling.ops.geometry import stock_windows, torch_windows
from keras_pooling.ops.geometry.sliding import Sliding

NAMES = ("auto", "numpy", "numba", "cuda", "portable")
_VARIABLE = "KERAS_POOLING_ENGINE"
_BY_NAME = "it was asked for by name"
_WIDEST_FUSED_MAXIMUM, _WIDEST_FUSED_AVERAGE = 3, 2
"""Up to this many cells per axis, `torch.compile` with stock ops is faster than a kernel."""
_MOST_UNFUSED_CHANNELS = 16
"""XLA fuses no convolution whose input and output both have at most this many channels."""
_WIDEST_AFTER_CONVOLUTION = 8
"""The widest window that is left to XLA to fuse with the convolution before it."""
_WIDE, _WIDE_ON_FEW_CHANNELS, _FEW_CHANNELS = 48, 20, 8
"""A window that spans at least `_WIDE` strides is faster to pool one axis at a time. Below
`_FEW_CHANNELS` channels, the threshold is `_WIDE_ON_FEW_CHANNELS`. The figures are measured."""
_FULL_PRECISION_FLOATS = ("float32", "float64")
_MOST_NORMS_PER_CELL = 32
"""If a cell lies in more windows than this, norms are taken one axis at a time."""

_ANY_POOLING = Primitive.ARGMAX, Windows(1, ())
"""The work that `explain` routes, as it has no windows. No rule treats this work specially."""

logger = logging.getLogger("keras_pooling")
_named: contextvars.ContextVar[str | None] = contextvars.ContextVar("engine", default=None)

Fallback: TypeAlias = Callable[[str, Context, str], Route | None]
"""Given an engine, a context and a type: the route to take if that engine does not work."""


OF_A_DERIVATIVE = Route("portable", "it is part of a derivative")
"""The route that is logged when a backend's derivative rules call stock ops."""


def route(context: Context, work: Work, requested: str, fallback: Fallback) -> Route:
    """Chooses the engine. It reads no global state: only `fallback` checks which engines work."""
    if _is_chosen_at_lowering(context, work, requested):
        return Route(requested, "on JAX the engine is chosen at lowering", final=False)
    if reason := _only_stock_ops(context, work):
        return Route("portable", reason)
    if requested == "auto":
        chosen = _fastest(context, work, fallback)
    else:
        chosen = _as_requested(context, work, requested, fallback)
    if chosen.engine != "portable" and _lacks_norm_kernel(context, work, chosen.engine):
        return Route("portable", f"{chosen.engine} has no kernel for this norm")
    return chosen


def _is_chosen_at_lowering(context: Context, work: Work, requested: str) -> bool:
    if not context.provisional or context.obstacle:
        return False
    if not work.windows.static:
        # Stock ops cannot even give the shape of irregular windows at a symbolic size.
        return not stock_windows.have_formulas(work.windows)
    return requested != "portable" and context.mode is not Mode.EXPORTABLE


def _only_stock_ops(context: Context, work: Work) -> str | None:
    if not context.holds_values:
        return "it holds no values for a kernel to read"
    if context.framework == "JAX" and context.mode is Mode.EXPORTABLE:
        return "an export holds stock ops alone"
    if context.framework == "JAX" and not work.windows.static:
        return "only an export has symbolic sizes"
    return None


def _as_requested(context: Context, work: Work, engine: str, fallback: Fallback) -> Route:
    if engine == "portable":
        return Route(engine, _BY_NAME)
    reason = _unsupported(context)
    if not reason and context.device != ("cuda" if engine == "cuda" else "cpu"):
        reason = f"it needs {'an NVIDIA GPU' if engine == 'cuda' else 'the CPU'}"
    if not reason and (other := fallback(engine, context, work.dtype)):
        reason = other.reason
    if reason:
        raise RuntimeError(f"The {engine!r} engine cannot serve {context.description}: {reason}.")
    return Route(engine, _BY_NAME)


def _fastest(context: Context, work: Work, fallback: Fallback) -> Route:
    if reason := _unsupported(context) or _avoided_under_auto(context, work):
        return Route("portable", reason)
    if context.device not in ("cpu", "cuda"):
        return Route("portable", f"there are no kernels for {context.device}")
    engine = "numba" if context.device == "cpu" else "cuda"
    return fallback(engine, context, work.dtype) or Route(
        engine, "it is the fastest on this device"
    )


def _unsupported(context: Context) -> str | None:
    """Why no kernel of ours can run here."""
    if context.obstacle:
        return context.obstacle
    if context.compiler == "XLA":
        return "TensorFlow's XLA compiles stock ops only"
    if context.framework == "JAX" and context.distributed:
        return "it is spread over several devices"
    if context.framework == "torch" and context.mode is Mode.EXPORTABLE:
        return "torch is tracing or exporting it"
    if context.framework == "torch" and context.mode is Mode.COMPILED and context.device != "cpu":
        return "a compiled torch program can call only the CPU kernels"
    return None


def _avoided_under_auto(context: Context, work: Work) -> str | None:
    """Why the kernels, which could run here, are the worse choice."""
    if context.framework == "torch" and context.mode is Mode.COMPILED and _fuses(context, work):
        return "the compiler fuses torch's own op for such small windows"
    if fuses_with_convolution(context, work):
        return "XLA fuses stock ops with the convolution before them"
    if context.framework == "JAX" and context.device == "cuda":
        return "XLA fuses stock ops and picks their layout, which it cannot for a callback"
    if (
        context.framework == "torch"
        and context.device == "cuda"
        and torch_windows.serves(context, work)
    ):
        return "torch has an op of its own for these windows"
    if context.framework != "TensorFlow":
        return None
    if context.mode is Mode.EAGER and context.device == "cuda":
        return "TensorFlow keeps nearly all of a GPU's memory, and the kernels' results are CuPy's"
    if context.mode is Mode.EAGER:
        return None
    if context.distributed:
        return "it runs under a distribution strategy"
    if context.mode is Mode.EXPORTABLE and not context.training:
        return "a graph outside training and Keras's own loops may be exported"
    return "the graph may run on an accelerator" if context.sees_accelerator else None


def _fuses(context: Context, work: Work) -> bool:
    if work.dtype not in dtypes.FLOATS:
        return False
    padding = stock_windows.named_padding(work.windows)
    if work.primitive is Primitive.MAX and not context.wants_gradient and padding:
        return all(
            r.window_size <= min(r.stride + 1, _WIDEST_FUSED_MAXIMUM) for r in work.windows.rules
        )
    is_small = stock_windows.are_disjoint(work.windows, _WIDEST_FUSED_AVERAGE)
    return work.primitive is Primitive.SUM and is_small and padding == "valid"


def fuses_with_convolution(context: Context, work: Work) -> bool:
    """Whether, on JAX, XLA should be left to fuse this pooling with the convolution before it.

    A kernel would split that fused pass. For windows that fail the test below, the kernels are
    faster even so.
    """
    windows, here = work.windows, context.mode is Mode.COMPILED and context.device == "cpu"
    if not (here and context.convolution_channels > _MOST_UNFUSED_CHANNELS):
        return False
    return (
        context.holds_values
        and work.primitive in (Primitive.MAX, Primitive.SUM)
        and (work.dtype, windows.first, windows.rank) == ("float32", 1, 2)
        and not windows.smallest
        and (context.follows_relu or not windows.skip_nans)
        and stock_windows.are_disjoint(windows, _WIDEST_AFTER_CONVOLUTION)
        and stock_windows.explicit(windows) is not None
    )


def passes(context: Context, work: Work, channels: Size) -> list[Windows]:
    """Splits the pooling into one pass for each axis, the last axis first, if that is faster.

    Otherwise it returns the windows as a single pass.

    The CPU kernels pool all axes in one tile, which no longer fits the cache if the windows are
    wide. A norm can be split because it equals the norm of its rows' norms. It gains from the split
    because its gradient visits, for each cell, every window that holds the cell.
    """
    windows: Any = work.windows
    if windows.rank == 1:
        return [windows]
    if work.primitive is Primitive.NORM:
        overlaps = (-(-axis.rule.window_size // axis.rule.stride) for axis in windows.axes)
        is_wide = math.prod(overlaps) > _MOST_NORMS_PER_CELL
    else:
        is_wide = any(_is_wide(axis, channels) for axis in windows.axes)
    if not is_wide:
        return [windows]
    is_exact = windows.result is not None and windows.divisor == 1
    rounds_twice = work.primitive is Primitive.SUM and not (
        work.dtype in _FULL_PRECISION_FLOATS or is_exact
    )
    if rounds_twice or context.device != "cpu" or context.mode is Mode.EXPORTABLE:
        return [windows]
    return [
        windows._replace(
            first=windows.first + a,
            axes=(axis,),
            divisor=windows.divisor and (1 if a else windows.divisor),
        )
        for a, axis in reversed(list(enumerate(windows.axes)))
    ]


def _is_wide(axis: Axis, channels: Size) -> bool:
    if not (isinstance(axis.rule, Sliding) and axis.static and type(channels) is int):
        return False
    size, strides = axis.rule.window_size, axis.rule.window_size // axis.rule.stride
    if channels < _FEW_CHANNELS:
        return strides >= _WIDE_ON_FEW_CHANNELS
    return strides >= _WIDE and axis.input_size > 2 * size


def _lacks_norm_kernel(context: Context, work: Work, engine: str) -> bool:
    if not work.primitive.is_norm:
        return False
    return engine != "numba" or work.primitive is Primitive.NORM_TANGENT or context.transformed


def decide(context: Context, work: Work, engine: str | None = None) -> Route:
    """Calls `route` with the real `fallback`, and logs it. `engine` overrides `requested()`."""
    chosen = route(context, work, engine or requested(), engines.fallback)
    if chosen.final and chosen.engine != "portable" and work.windows.axes:
        _log(chosen, context, work)
    return chosen


def choose_form(forms: Sequence[Form], context: Context, work: Work, route: Route) -> Form:
    """The first form that serves the work. The log names it."""
    form = next(form for form in forms if form.serves(context, work))
    _log(route._replace(form=form.name), context, work)
    return form


def _log(route: Route, context: Context, work: Work) -> None:
    if logger.isEnabledFor(logging.DEBUG):
        form = f"in the form {route.form!r}, " if route.form else ""
        what = f"{work.primitive.value} of {context.description}"
        logger.debug("%s: %sfor %s, because %s", route.engine, form, what, route.reason)


def explanation(context: Context, dtype: str) -> str:
    """Builds the result of `explain`, with a caveat where unknown facts could change the engine."""
    engine, reason, *_ = decide(context._replace(provisional=False), Work(dtype, *_ANY_POOLING))
    caveat = ""
    if engine != "portable" and context.mode is Mode.COMPILED:
        if context.provisional:
            caveat = " (unless it follows a convolution, or is exported, sharded or run elsewhere)"
        elif context.framework == "torch" and requested() == "auto":
            caveat = " (unless its windows are small enough for the compiler to fuse)"
    elif engine == "cuda" and context.framework == "torch" and requested() == "auto":
        caveat = " (unless torch has an op for its windows)"
    return f"{engine}: for {context.description}{caveat}, because {reason}"


def use_engine(name: str) -> contextlib.AbstractContextManager[None]:
    """Returns a context manager that makes this thread's ops run on the named engine.

    The variable `KERAS_POOLING_ENGINE` sets the default. A compiled function keeps the engine that
    it was traced with, and a gradient runs on the engine of its forward pass.

    Args:
        name: `"auto"`, `"numpy"`, `"numba"`, `"cuda"` or `"portable"`. A named engine that cannot
            serve an input raises a `RuntimeError` with the reason. Three cases use `"portable"`
            whichever engine is named: a JAX export, a tensor with no values (such as a meta
            tensor), and a norm in `lp_pool` for which the engine has no kernel.

    Example:
        >>> import numpy as np, keras_pooling
        >>> with keras_pooling.use_engine("numpy"):
        ...     keras_pooling.explain(np.zeros((1, 4, 1))).split(":")[0]
        'numpy'
    """
    return _using(arguments.option("name", name, NAMES))


@contextlib.contextmanager
def _using(name: str) -> Iterator[None]:
    token = _named.set(name)
    try:
        yield
    finally:
        _named.reset(token)


def requested() -> str:
    """The engine that the user has named, or "auto"."""
    return _named.get() or arguments.option(_VARIABLE, os.environ.get(_VARIABLE) or "auto", NAMES)
