"""Reads, in the StableHLO lowered so far, what computes the operand of a pooling.

XLA fuses a convolution, the arithmetic after it and a stock pooling into one pass. Inside that pass
every maximum loses NaN, a ReLU's too.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

_FUSES = jax.__version_info__ >= (0, 10)
"""Earlier versions are not known to fuse convolutions."""
_BROADCASTS = {"constant", "broadcast_in_dim"}
_ARITHMETIC = {"add", "subtract", "multiply", "divide", "negate", "exponential", "tanh"}


class Convolution(NamedTuple):
    """The convolution that an operand comes from, with nothing between that XLA cannot fuse."""

    channels: int = 0
    """Those of its input or its output, whichever are more. 0 if there is no such convolution."""
    before_relus: Sequence[Any] = ()
    """The value that goes into each ReLU on the way, from the last ReLU back."""
    ends_in_relu: bool = False


def _producer(value: Any) -> tuple[str, Any]:
    """The name of the op that makes a value, and the op. A function's argument has neither."""
    op = getattr(value.owner, "operation", None)
    return ("", None) if op is None else (op.name.partition(".")[2], op)


def _is_zero(value: Any) -> bool:
    name, op = _producer(value)
    if name == "broadcast_in_dim":
        return _is_zero(op.operands[0])
    return name == "constant" and str(op.attributes["value"]).startswith("dense<0.000000e+00>")


def _steps(name: str, op: Any, symbols: Any) -> list[str]:
    """What an op computes. JAX lowers its activations to calls."""
    if name == "call" and len(op.operands) == 1:
        (body,) = symbols[op.attributes["callee"].value].regions[0].blocks
        inner = [_producer(each.results[0]) for each in body.operations if len(each.results)]
        return [step for each in inner for step in _steps(*each, symbols)]
    if name == "maximum" and _is_zero(op.operands[1]):
        return ["relu"]
    return [] if name in _BROADCASTS else [name]


def convolution_behind(value: Any, symbols: Any) -> Convolution:
    """A value with a second use has to be stored anyway, as in training, and ends the search."""
    before_relus: list[Any] = []
    operand, ends_in_relu = value, False
    while _FUSES and len(list(value.uses)) == (value is not operand):
        name, op = _producer(value)
        if name == "convolution":
            channels = max(op.operands[0].type.shape[-1], value.type.shape[-1])
            return Convolution(channels, before_relus, ends_in_relu)
        sources = [x for x in op.operands if _producer(x)[0] not in _BROADCASTS] if op else []
        if not sources or sources[0].type != value.type:
            break
        steps = _steps(name, op, symbols)
        if steps == ["relu"]:
            before_relus.append(sources[0])
            ends_in_relu |= value is operand
        elif not set(steps) <= _ARITHMETIC:
            break
        value = sources[0]
    return Convolution()
