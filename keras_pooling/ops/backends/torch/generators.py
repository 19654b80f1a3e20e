"""Mirrors the state of a Keras `SeedGenerator` on the host, so that the host can draw the regions.

In stock ops, a draw on a GPU takes about 200 kernel launches, and reading the state would wait for
the device. So the state is read once, and the host then advances its own copy at each draw. The
state on the device is still advanced and remains authoritative: it is read again whenever other
code has written to it.
"""

import weakref
from typing import Any, NamedTuple

import torch

from keras_pooling.ops.backends.torch import constants, unstable
from keras_pooling.ops.backends.torch.namespace import TorchArrays, arrays
from keras_pooling.ops.core.windows import SEED_LIMIT, NextDraw


class _Known(NamedTuple):
    state: torch.Tensor
    stamp: tuple[int, int]
    next: NextDraw
    increment: torch.Tensor


_known: weakref.WeakKeyDictionary[Any, _Known] = weakref.WeakKeyDictionary()
_captured: weakref.WeakSet[Any] = weakref.WeakSet()
"""Generators that a CUDA graph advances. They are not mirrored, as the host cannot see replays."""


def _stamp(state: torch.Tensor) -> tuple[int, int]:
    """Returns a value that changes when the tensor is written to or its memory is replaced."""
    return unstable.writes_to(state), state.data_ptr()


def next_draw(generator: Any) -> NextDraw | torch.Tensor:
    """As `generator.next()`, but without uploading the increment at each call."""
    state = generator.state.value
    xp = arrays(state)
    if constants.is_capturing():
        if xp.context.device == "cpu":
            raise RuntimeError(
                "A CUDA graph cannot advance a `SeedGenerator` on the CPU, and would repeat "
                "one draw of the regions. Create the layer or the generator on the GPU."
            )
        _captured.add(generator)
    known = _known.get(generator)
    draw = None if generator in _captured else _read(xp, state, known)
    if draw is None:
        state = state * 1  # a copy
        generator.state.assign(state + _increment(state))
        return state
    increment = known.increment if known and known.next is draw else _increment(state)
    generator.state.assign(state + increment)
    state, following = generator.state.value, NextDraw(draw.seed, (draw.draw + 1) % SEED_LIMIT)
    _known[generator] = _Known(state, _stamp(state), following, increment)
    return draw


def _increment(state: torch.Tensor) -> torch.Tensor:
    return torch.arange(2, dtype=state.dtype, device=state.device)


def _read(xp: TorchArrays, state: torch.Tensor, known: _Known | None) -> NextDraw | None:
    """Returns the state's values, or None if the host cannot mirror them, as in a trace."""
    facts = xp.context
    if xp.tracing() or facts.transformed or facts.obstacle or not facts.holds_values:
        return None
    if state.is_inference() or torch.is_inference_mode_enabled():  # torch then counts no writes
        return None
    if known and known.state is state and known.stamp == _stamp(state):
        return known.next
    return NextDraw(*(word % SEED_LIMIT for word in state.tolist()))
