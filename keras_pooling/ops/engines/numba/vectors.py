"""LLVM vector code: loads, stores, conversions and an 8x8 transpose, for every element type.

LLVM splits a vector of any width into the registers that the machine has, so a loop built from
these is SIMD by construction and owes nothing to the auto-vectoriser.
"""

from collections.abc import Sequence
from typing import Any, TypeAlias

from llvmlite import ir
from numba.core import cgutils

from keras_pooling.ops.core import dtypes

Value: TypeAlias = Any
Builder: TypeAlias = Any

LINE = 64
"""Bytes in a cache line."""
_FLOATS = {"float16": ir.HalfType(), "float32": ir.FloatType(), "float64": ir.DoubleType()}


def element(dtype: str) -> ir.Type:
    """bfloat16 is handled as its bits, which every LLVM target can do."""
    return _FLOATS.get(dtype) or ir.IntType(8 * dtypes.numpy_dtype(dtype).itemsize)


def vector(dtype: str, lanes: int) -> ir.VectorType:
    return ir.VectorType(element(dtype), lanes)


def literal(dtype: str, values: Sequence[float]) -> Value:
    return ir.Constant(vector(dtype, len(values)), list(values))


def constant(dtype: str, lanes: int, value: float) -> Value:
    return literal(dtype, [value] * lanes)


def shuffle(b: Builder, x: Value, y: Value, order: Sequence[int]) -> Value:
    return b.shuffle_vector(x, y, literal("int32", order))


def splat(b: Builder, scalar: Value, source: str, target: str, lanes: int) -> Value:
    one = b.insert_element(ir.Constant(vector(source, 1), None), scalar, ir.IntType(32)(0))
    one = convert(b, one, source, target)
    return shuffle(b, one, one, [0] * lanes)


def convert(b: Builder, x: Value, source: str, target: str, exact: bool = False) -> Value:
    """`exact` promises that the values fit, which saves rounding to bfloat16."""
    lanes = x.type.count
    kind = vector(target, lanes)
    if source == target:
        return x
    if "float32" not in (source, target) and (source in dtypes.HALVES or target in dtypes.HALVES):
        return convert(b, convert(b, x, source, "float32"), "float32", target, exact)
    if source == "bfloat16":
        bits = b.zext(x, vector("int32", lanes))
        return b.bitcast(b.shl(bits, constant("int32", lanes, 16)), kind)
    if target == "bfloat16":
        return _to_bfloat16(b, x, exact)
    wider = dtypes.numpy_dtype(target).itemsize > dtypes.numpy_dtype(source).itemsize
    if source in dtypes.FLOATS:
        return (b.fpext if wider else b.fptrunc)(x, kind)
    signed = source.startswith("int")
    if target in dtypes.FLOATS:
        return (b.sitofp if signed else b.uitofp)(x, kind)
    return ((b.sext if signed else b.zext) if wider else b.trunc)(x, kind)


def _to_bfloat16(b: Builder, x: Value, exact: bool) -> Value:
    lanes = x.type.count

    def word(value: int) -> Value:
        return constant("int32", lanes, value)

    bits = b.bitcast(x, vector("int32", lanes))
    if not exact:  # to nearest, ties to even; the carry must not turn a NaN into something else
        rounded = b.add(b.add(bits, word(0x7FFF)), b.and_(b.lshr(bits, word(16)), word(1)))
        bits = b.select(b.fcmp_unordered("uno", x, x), word(0x7FC00000), rounded)
    return b.trunc(b.lshr(bits, word(16)), vector("bfloat16", lanes))


def _address(b: Builder, base: Value, index: Value, dtype: str, lanes: int) -> Value:
    first = b.gep(b.bitcast(base, element(dtype).as_pointer()), [index])
    return b.bitcast(first, vector(dtype, lanes).as_pointer())


def load(
    b: Builder, base: Value, index: Value, stored: str, dtype: str, order: Sequence[int]
) -> Value:
    """The elements at `index + order`, from whole vectors that reach no further than they do."""
    span, lanes = max(order) + 1, len(order)
    size = 2 ** (min(span, lanes).bit_length() - 1)
    x = ir.Constant(vector(stored, lanes), None)
    for first in range(0, span, size):
        at = min(first, span - size)
        piece = b.load(_address(b, base, b.add(index, index.type(at)), stored, size), align=1)
        piece = shuffle(b, piece, piece, [lane % size for lane in range(lanes)])
        taken = [lanes + e - at if first <= e < at + size else i for i, e in enumerate(order)]
        x = shuffle(b, x, piece, taken)
    return convert(b, x, stored, dtype)


def store(b: Builder, base: Value, index: Value, stored: str, x: Value, streams: bool) -> None:
    address = _address(b, base, index, stored, x.type.count)
    if not streams:
        b.store(x, address, align=1)
        return
    offset = b.and_(b.ptrtoint(address, index.type), index.type(LINE - 1))
    with b.if_else(b.icmp_unsigned("==", offset, index.type(0)), likely=True) as (aligned, other):
        with aligned:
            hint = b.module.add_metadata([ir.IntType(32)(1)])
            b.store(x, address, align=LINE).set_metadata("nontemporal", hint)
        with other:
            b.store(x, address, align=1)


def prefetch(b: Builder, address: Value) -> None:
    """Asks for a cache line. No address can fault."""
    int32 = ir.IntType(32)
    kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, int32, int32, int32])
    function = cgutils.get_or_insert_function(b.module, kind, "llvm.prefetch.p0")
    b.call(function, [b.inttoptr(address, cgutils.voidptr_t), int32(0), int32(3), int32(1)])


def transpose(b: Builder, rows: Sequence[Value]) -> list[Value]:
    """Eight vectors of eight. Only the last of the three rounds crosses a 128-bit boundary."""
    rounds = (
        (1, (0, 8, 1, 9, 4, 12, 5, 13), (2, 10, 3, 11, 6, 14, 7, 15)),
        (2, (0, 1, 8, 9, 4, 5, 12, 13), (2, 3, 10, 11, 6, 7, 14, 15)),
        (4, (0, 1, 2, 3, 8, 9, 10, 11), (4, 5, 6, 7, 12, 13, 14, 15)),
    )
    for gap, low, high in rounds:
        rows = [
            shuffle(b, rows[i & ~gap], rows[i | gap], high if i & gap else low) for i in range(8)
        ]
    return [rows[i] for i in (0, 2, 1, 3, 4, 6, 5, 7)]
