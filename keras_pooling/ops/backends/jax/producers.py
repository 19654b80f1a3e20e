"""Reads, in the StableHLO lowered so far, whether a convolution computes a pooling's operand.

XLA's CPU backend fuses a stock pooling with that convolution and the arithmetic after it.
"""

from typing import Any, NamedTuple

import jax

_FUSES = jax.__version_info__ >= (0, 10)
"""Earlier versions are not known to fuse convolutions."""
_BROADCASTS = {"constant", "broadcast_in_dim"}
_ARITHMETIC = {"add", "subtract", "multiply", "divide", "negate", "exponential", "tanh"}


class Convolution(NamedTuple):
    """The convolution that computes an operand, if XLA can fuse all the ops between the two."""

    channels: int = 0
    """The larger of its input and output channel counts, or 0 if there is no such convolution."""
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
    """Returns the names of the ops that `op` consists of, without constants and broadcasts.

    This looks inside a `call`, because JAX lowers its activation functions to calls.
    """
    if name == "call":
        (body,) = symbols[op.attributes["callee"].value].regions[0].blocks
        inner = [_producer(each.results[0]) for each in body.operations if len(each.results)]
        return [step for each in inner for step in _steps(*each, symbols)]
    if name == "maximum" and _is_zero(op.operands[1]):
        return ["relu"]
    return [] if name in _BROADCASTS else [name]


def _is_relu(value: Any, symbols: Any) -> bool:
    name, op = _producer(value)
    is_unary = name == "maximum" or (name == "call" and len(op.operands) == 1)
    return is_unary and op.operands[0].type == value.type and _steps(name, op, symbols) == ["relu"]


def convolution_behind(value: Any, symbols: Any) -> Convolution:
    """Returns the convolution that computes `value`. Only the pooling may read `value`."""
    channels = _channels_behind(value, symbols) if _FUSES else 0
    if not channels or _may_have_a_constant_kernel(value):
        return Convolution()
    return Convolution(channels, _is_relu(value, symbols))


def _channels_behind(operand: Any, symbols: Any) -> int:
    """Follows `operand` back to a convolution and returns its channel count, or 0 if there is none.

    The search stops at a value with a second use, as in training, because XLA must store that value
    in memory anyway.
    """
    value = operand
    while len(list(value.uses)) == (value is not operand):
        name, op = _producer(value)
        if name == "convolution":
            return max(op.operands[0].type.shape[-1], value.type.shape[-1])
        sources = [x for x in op.operands if _producer(x)[0] not in _BROADCASTS] if op else []
        if not sources or sources[0].type != value.type:
            break
        if not (_is_relu(value, symbols) or set(_steps(name, op, symbols)) <= _ARITHMETIC):
            break
        value = sources[0]
    return 0


def _may_have_a_constant_kernel(start: Any) -> bool:
    """Whether a convolution that XLA may fuse with `start` could have a constant kernel or input.

    JAX 0.10 reads a constant kernel wrongly when it fuses the convolution.
    """
    seen, waiting = {start}, [start]
    while waiting:
        name, op = _producer(value := waiting.pop())
        if op is None and not _is_stored(value):
            return True
        if name == "convolution" and any(map(_is_constant, op.operands)):
            return True
        # Fusion stops at an op with a region, such as a reduction, and at a `custom_call`.
        if op is not None and name != "custom_call" and not len(op.regions):
            waiting += [source for source in op.operands if source not in seen]
            seen.update(op.operands)
    return False


def _is_constant(value: Any) -> bool:
    """Whether all of its elements, or all along some axis, are one value."""
    name, op = _producer(value)
    is_splat = name == "constant" and getattr(op.attributes["value"], "is_splat", False)
    return is_splat or name == "broadcast_in_dim"


def _is_stored(argument: Any) -> bool:
    """Whether `argument` is an argument of the main program or of a loop.

    XLA inlines any other function into its caller, so an argument of one may be a constant.
    """
    owner = argument.owner.owner.operation
    return owner.name != "func.func" or owner.attributes["sym_name"].value == "main"
