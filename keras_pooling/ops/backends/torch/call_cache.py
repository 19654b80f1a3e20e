"""Caches the calls to kernels or torch ops that a layer's op makes, and replays them next time.

In a small eager model, checking the arguments and routing take longer than the pooling itself,
because the convolutions between poolings evict Python's code from the CPU caches.
"""

import contextvars
import functools
import logging
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from keras_pooling.ops import routing
from keras_pooling.ops.backends.torch import context
from keras_pooling.ops.core.context import Mode
from keras_pooling.ops.core.windows import NextDraw

_MOST_CACHED = 1024

Made = Sequence[torch.Tensor]
Call = Callable[[torch.Tensor, NextDraw | None], Made]


class Step(NamedTuple):
    """A run of a primitive on one tensor."""

    call: Call
    x: torch.Tensor
    made: Made


_steps: contextvars.ContextVar[list[Step] | None] = contextvars.ContextVar("steps", default=None)
"""The steps that have run so far while `_run_and_cache` records an op, and None at other times."""
_known: dict[tuple[Any, ...], list[Call]] = {}
"""The calls to replay, by op, arguments and kind of input. Empty if the op does other work too."""


def recorded(call: Callable[[torch.Tensor], Made], x: torch.Tensor) -> Made:
    """Returns `call(x)`, and records the call for replay.

    `call` must not capture a tensor, and must work for any tensor of the same shape, type and
    context as `x`.
    """
    return _record_step(Step(lambda x, _: call(x), x, call(x)))


def recorded_draw(
    call: Callable[[torch.Tensor, np.ndarray], Made], x: torch.Tensor, seeds: np.ndarray
) -> Made:
    """As `recorded`, for `call(x, seeds)`. A replay writes its draw into a copy of `seeds`."""

    def repeat(x: torch.Tensor, draw: NextDraw | None) -> Made:
        own = seeds.copy()
        own[..., :2] = draw
        return call(x, own)

    return _record_step(Step(repeat, x, call(x, seeds)))


def _record_step(step: Step) -> Made:
    if (steps := _steps.get()) is not None:
        steps.append(step)
    return step.made


def bind_op(op: Callable[..., Any], **arguments: Any) -> Callable[..., Any]:
    """As `functools.partial`, with this cache. The op's steps must not depend on tensor values."""
    return functools.partial(_pool, op, arguments)


def _pool(op: Callable[..., Any], arguments: dict[str, Any], x: Any, **more: Any) -> Any:
    if more:
        return op(x, **arguments, **more)
    if torch.compiler.is_dynamo_compiling() or type(x) is not torch.Tensor or x.is_nested:
        return op(x, **arguments)
    facts = context.of_call(x)
    if facts.mode is not Mode.EAGER or routing.logger.isEnabledFor(logging.DEBUG):
        return op(x, **arguments)
    draw = arguments["seed"] if type(arguments.get("seed")) is NextDraw else None
    values = ({**arguments, "seed": NextDraw} if draw else arguments).values()
    kind = op, *values, x.shape, x.dtype, x.layout, facts, routing.requested()
    try:
        calls = _known[kind]
    except KeyError:
        return _run_and_cache(kind, functools.partial(op, **arguments), x)
    except TypeError:  # the key is unhashable: a layer's attribute has been set to a list
        calls = []
    if not calls:
        return op(x, **arguments)
    for call in calls:
        made = call(x, draw)
        x = made[0]
    return tuple(made) if len(made) > 1 else x


def _run_and_cache(kind: tuple[Any, ...], op: Callable[[Any], Any], x: torch.Tensor) -> Any:
    steps: list[Step] = []
    token = _steps.set(steps)
    try:
        result = op(x)
    finally:
        _steps.reset(token)
    inputs = [*(step.x for step in steps), result[0] if isinstance(result, tuple) else result]
    outputs = [x, *(step.made[0] for step in steps)]
    chained = all(a is b for a, b in zip(inputs, outputs))
    if len(_known) >= _MOST_CACHED:
        _known.clear()
    _known[kind] = [step.call for step in steps] if chained else []
    return result
