"""Reads, in the StableHLO lowered so far, what computes the operand of a pooling.

XLA fuses a stock pooling with the convolutions and the arithmetic before it, as far back as they
go. Inside that pass every maximum loses NaN, a ReLU's too. So a pooling may be fused only if all
that it is computed from is in sight, and each ReLU in there is made to keep NaN.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

_FUSES = jax.__version_info__ >= (0, 10)
"""Earlier versions are not known to fuse convolutions."""
_BROADCASTS = {"constant", "broadcast_in_dim"}
_ARITHMETIC = {"add", "subtract", "multiply", "divide", "negate", "exponential", "tanh"}
_LOSE_NANS = {"relu", "maximum", "minimum", "clamp"}


class Use(NamedTuple):
    op: Any
    operand: int


class Convolution(NamedTuple):
    """The convolution that an operand comes from, with nothing between that XLA cannot fuse."""

    channels: int = 0
    """Those of its input or its output, whichever are more. 0 if there is no such convolution."""
    before_relu: Sequence[Any] = ()
    """If a ReLU gives the operand, this holds that ReLU's input."""
    earlier_relus: Sequence[Use] = ()
    """Where the results of all the ReLUs before that are read."""


def _producer(value: Any) -> tuple[str, Any]:
    """The name of the op that makes a value, and the op. A function's argument has neither."""
    op = getattr(value.owner, "operation", None)
    return ("", None) if op is None else (op.name.partition(".")[2], op)


def _is_zero(value: Any) -> bool:
    name, op = _producer(value)
    if name == "broadcast_in_dim":
        return _is_zero(op.operands[0])
    return name == "constant" and str(op.attributes["value"]).startswith("dense<0.000000e+00>")


def _is_broadcast(value: Any) -> bool:
    name, op = _producer(value)
    is_splat = name == "constant" and getattr(op.attributes["value"], "is_splat", False)
    return is_splat or name == "broadcast_in_dim"


def _steps(name: str, op: Any, symbols: Any) -> list[str]:
    """What an op computes. JAX lowers its activations to calls."""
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
    if not (_FUSES and (channels := _channels_behind(value, symbols))):
        return Convolution()
    before_relu = [_producer(value)[1].operands[0]] if _is_relu(value, symbols) else []
    earlier_relus = _relus_behind(before_relu[0] if before_relu else value, symbols)
    if earlier_relus is None:
        return Convolution()
    return Convolution(channels, before_relu, earlier_relus)


def _channels_behind(operand: Any, symbols: Any) -> int:
    """A value with a second use has to be stored anyway, as in training, and ends the search."""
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


def _relus_behind(start: Any, symbols: Any) -> list[Use] | None:
    """Follows every operand to its end. Returns None if anything else there is unsafe to fuse."""
    found, seen, waiting = [], {start}, [start]
    while waiting:
        name, op = _producer(value := waiting.pop())
        if op is None:
            if not _is_stored(value):
                return None
            continue
        if _restores_nans(name, op) or len(op.regions) or _is_kernel(name, op):
            continue  # an op with a region, such as a reduction, starts a pass of its own
        if name == "convolution" and any(map(_is_broadcast, op.operands)):
            return None  # in a fused pass, JAX 0.10 misreads such a kernel
        holds_floats = "f" in str(getattr(value.type, "element_type", ""))
        is_guarded = value is not start and _is_relu(value, symbols)
        if holds_floats and not is_guarded and _LOSE_NANS.intersection(_steps(name, op, symbols)):
            return None
        for number, source in enumerate(op.operands):
            if _is_relu(source, symbols):
                found.append(Use(op, number))
            if source not in seen:
                seen.add(source)
                waiting.append(source)
    return found


def _is_stored(argument: Any) -> bool:
    """Whether it is the program's or a loop's. XLA inlines any other function into its caller."""
    owner = argument.owner.owner.operation
    return owner.name != "func.func" or owner.attributes["sym_name"].value == "main"


def _is_kernel(name: str, op: Any) -> bool:
    return name == "custom_call" and op.attributes["call_target_name"].value == "keras_pooling"


def _restores_nans(name: str, op: Any) -> bool:
    """Whether it subtracts `0 / x`, as an earlier fused pooling or `keep_nans` has left it."""
    if name != "subtract":
        return False
    divides, quotient = _producer(op.operands[1])
    return divides == "divide" and _is_zero(quotient.operands[0])


def keep_nans(relus: Sequence[Use]) -> None:
    """Puts `relu(x) - 0 / (1 + x * x)` in the place of `relu(x)`. Only a NaN tells them apart."""
    from jax.extend.mlir import ir
    from jax.extend.mlir.dialects import stablehlo

    for op, number in relus:
        y = op.operands[number]
        x = _producer(y)[1].operands[0]
        with ir.InsertionPoint(op):
            numbers = (ir.FloatAttr.get(x.type.element_type, value) for value in (0, 1))
            zero, one = (
                stablehlo.constant(ir.DenseElementsAttr.get_splat(x.type, n)) for n in numbers
            )
            mark = stablehlo.divide(zero, stablehlo.add(one, stablehlo.multiply(x, x)))
            op.operands[number] = stablehlo.subtract(y, mark)
