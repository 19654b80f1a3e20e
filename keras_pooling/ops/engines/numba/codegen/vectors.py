"""LLVM vector code: loads, stores, conversions and an 8x8 transpose, for every element type.

LLVM splits a vector of any width into the registers that the machine has, so a loop built from
these functions always uses SIMD, and does not depend on the auto-vectoriser.
"""

from collections.abc import Sequence

from llvmlite import ir

from keras_pooling.ops.core import dtypes
from keras_pooling.ops.engines.numba.codegen import code
from keras_pooling.ops.engines.numba.codegen.code import Int, Value, Word, builder

CACHE_LINE = 64
"""Bytes in a cache line."""
_FLOATS = {"float16": ir.HalfType(), "float32": ir.FloatType(), "float64": ir.DoubleType()}


def element(dtype: str) -> ir.Type:
    """Returns the LLVM type. bfloat16 is a 16-bit integer, which every LLVM target supports."""
    return _FLOATS.get(dtype) or ir.IntType(8 * dtypes.itemsize(dtype))


def vector(dtype: str, lanes: int) -> ir.VectorType:
    return ir.VectorType(element(dtype), lanes)


def literal(dtype: str, values: Sequence[float]) -> Value:
    return ir.Constant(vector(dtype, len(values)), list(values))


def constant(dtype: str, lanes: int, value: float) -> Value:
    return ir.Constant(vector(dtype, lanes), value or None)


def shuffle(x: Value, y: Value, order: Sequence[int]) -> Value:
    return builder().shuffle_vector(x, y, literal("int32", order))


def splat(scalar: Value, source: str, target: str, lanes: int) -> Value:
    one = builder().insert_element(ir.Constant(vector(source, 1), None), scalar, ir.IntType(32)(0))
    one = convert(one, source, target)
    return shuffle(one, one, [0] * lanes)


def convert(x: Value, source: str, target: str, exact: bool = False) -> Value:
    """Converts a vector to the type `target`.

    `exact` promises that `target` holds the values exactly, which skips the rounding to bfloat16.
    """
    b, lanes = builder(), x.type.count
    kind = vector(target, lanes)
    if source == target:
        return x
    if "float32" not in (source, target) and (source in dtypes.HALVES or target in dtypes.HALVES):
        return convert(convert(x, source, "float32"), "float32", target, exact)
    if source == "bfloat16":
        bits = b.zext(x, vector("int32", lanes))
        return b.bitcast(b.shl(bits, constant("int32", lanes, 16)), kind)
    if target == "bfloat16":
        return _to_bfloat16(x, exact)
    wider = dtypes.itemsize(target) > dtypes.itemsize(source)
    if source in dtypes.FLOATS:
        return (b.fpext if wider else b.fptrunc)(x, kind)
    signed = source.startswith("int")
    if target in dtypes.FLOATS:
        return (b.sitofp if signed else b.uitofp)(x, kind)
    return ((b.sext if signed else b.zext) if wider else b.trunc)(x, kind)


def _to_bfloat16(x: Value, exact: bool) -> Value:
    b, lanes = builder(), x.type.count

    def word(value: int) -> Value:
        return constant("int32", lanes, value)

    bits = b.bitcast(x, vector("int32", lanes))
    # Round to nearest, ties to even. NaN is set separately, as the carry could make it a number.
    if not exact:
        rounded = b.add(b.add(bits, word(0x7FFF)), b.and_(b.lshr(bits, word(16)), word(1)))
        bits = b.select(b.fcmp_unordered("uno", x, x), word(0x7FC00000), rounded)
    return b.trunc(b.lshr(bits, word(16)), vector("bfloat16", lanes))


def _pointer(base: Int, index: Word, dtype: str, lanes: int) -> Value:
    first = builder().gep(code.pointer(base, element(dtype)), [code.raw(index)])
    return builder().bitcast(first, vector(dtype, lanes).as_pointer())


def load(base: Int, index: Word, dtype: str, order: Sequence[int]) -> Value:
    """Loads the elements at `index + order`, and reads no memory beyond the last of them."""
    window_size, lanes = max(order) + 1, len(order)
    if list(order) == list(range(lanes)):
        return builder().load(_pointer(base, index, dtype, lanes), align=1)
    size = 2 ** (min(window_size, lanes).bit_length() - 1)
    x = constant(dtype, lanes, 0)
    for first in range(0, window_size, size):
        at = min(first, window_size - size)
        piece = load(base, index + at, dtype, range(size))
        piece = shuffle(piece, piece, [lane % size for lane in range(lanes)])
        taken = [lanes + e - at if first <= e < at + size else i for i, e in enumerate(order)]
        x = shuffle(x, piece, taken)
    return x


def store(base: Int, index: Word, dtype: str, x: Value, streams: bool) -> None:
    """Stores a vector. With `streams`, an aligned store is non-temporal: it bypasses the cache.

    The vector must then consist of whole cache lines.
    """
    b, pointer = builder(), _pointer(base, index, dtype, x.type.count)
    if not streams:
        b.store(x, pointer, align=1)
        return
    with code.either(base % CACHE_LINE == 0) as (aligned, otherwise):
        with aligned:
            hint = b.module.add_metadata([ir.IntType(32)(1)])
            b.store(x, pointer, align=CACHE_LINE).set_metadata("nontemporal", hint)
        with otherwise:
            b.store(x, pointer, align=1)


def prefetch(address: Int) -> None:
    """Asks the processor to load a cache line. An invalid address does no harm."""
    byte, int32 = ir.IntType(8), ir.IntType(32)
    function = code.declared("llvm.prefetch.p0", ir.VoidType(), byte.as_pointer(), *[int32] * 3)
    for_reading, into_every_level, data = int32(0), int32(3), int32(1)
    builder().call(function, [code.pointer(address, byte), for_reading, into_every_level, data])


def square_root(x: Value) -> Value:
    """The square root of each lane of a float64 vector."""
    return builder().call(code.declared(f"llvm.sqrt.v{x.type.count}f64", x.type, x.type), [x])


def transpose(rows: Sequence[Value]) -> list[Value]:
    """Transposes eight vectors of eight lanes. Only the last round crosses 128-bit boundaries."""
    rounds = (
        (1, (0, 8, 1, 9, 4, 12, 5, 13), (2, 10, 3, 11, 6, 14, 7, 15)),
        (2, (0, 1, 8, 9, 4, 5, 12, 13), (2, 3, 10, 11, 6, 7, 14, 15)),
        (4, (0, 1, 2, 3, 8, 9, 10, 11), (4, 5, 6, 7, 12, 13, 14, 15)),
    )
    for gap, low, high in rounds:
        rows = [shuffle(rows[i & ~gap], rows[i | gap], high if i & gap else low) for i in range(8)]
    return [rows[i] for i in (0, 2, 1, 3, 4, 6, 5, 7)]


def first(x: Value) -> Value:
    """The first lane."""
    return builder().extract_element(x, ir.IntType(32)(0))
