"""What the kernels are written in: `read`, `merge` and `write` on many channels at once.

A `View` is memory. `Lanes` is a partial result in registers: values and, for a maximum, the labels
of the cells that they came from. Both carry a `Format` in their Numba type, and it decides what
the three verbs compile to. So one loop serves every primitive and element type.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from llvmlite import ir
from numba import config, types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

from keras_pooling.ops.core import dtypes
from keras_pooling.ops.engines.numba import vectors
from keras_pooling.ops.engines.numba.vectors import Builder, Value

_INDEX = ir.IntType(64)


class Format(NamedTuple):
    op: str
    """"max", "nanmax" (which skips NaN), "sum", "spread", "place" or "copy"."""
    lanes: int
    values: str
    labels: str
    """The types in registers. Without labels, this is empty."""
    stored_values: str = ""
    stored_labels: str = ""
    """The types in memory."""
    stride: int = 0
    channels: int = 0
    """With a stride, the lanes are neighbouring targets of a row, each with this many channels."""
    streams: int = 0
    """1 to write values past the cache. Each vector of them has to be whole cache lines."""

    def __str__(self) -> str:
        return ",".join(map(str, self))

    def stored(self, values: str, labels: str = "") -> str:
        """The argument of `view` for memory with these types."""
        return str(self._replace(stored_values=values, stored_labels=labels))

    @property
    def selects(self) -> bool:
        return self.op in ("max", "nanmax")

    @property
    def backward(self) -> bool:
        return self.op in ("spread", "place")

    @property
    def width(self) -> int:
        """Lanes in a register. LLVM would turn the choices of a single one into branches."""
        return 4 if self.lanes == 1 and self.selects else self.lanes

    def places(self) -> list[int]:
        """For each lane, how far its target is from the first lane's."""
        return [lane // self.channels if self.stride else 0 for lane in range(self.width)]

    def sources(self) -> list[int]:
        """For each lane, how many elements its source lies after the first lane's."""
        if not self.stride:
            return [lane % self.lanes for lane in range(self.width)]
        cells = [p // self.stride if self.backward else p * self.stride for p in self.places()]
        return [cell * self.channels + lane % self.channels for lane, cell in enumerate(cells)]


class View(types.Type):
    def __init__(self, form: Format) -> None:
        self.form = form
        super().__init__(f"View({form})")


class Lanes(types.Type):
    def __init__(self, form: Format) -> None:
        self.form = Format(*form[:4])
        super().__init__(f"Lanes({self.form})")


@register_model(View)
class _ViewModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: View) -> None:
        super().__init__(manager, kind, ir.ArrayType(ir.ArrayType(_INDEX, 2), 2))


@register_model(Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Lanes) -> None:
        form = kind.form
        parts = [
            vectors.vector(dtype, form.width) for dtype in (form.values, form.labels or "int8")
        ]
        super().__init__(manager, kind, ir.LiteralStructType(parts))


class _Memory(NamedTuple):
    """The values or the labels of a view, while code is being generated."""

    context: Any
    b: Builder
    buffer: Value
    stored: str
    dtype: str
    exact: bool
    streams: int

    def _base(self, index: Value, lanes: int) -> Value:
        if config.BOUNDSCHECK:
            itemsize = _INDEX(dtypes.numpy_dtype(self.stored).itemsize)
            size = self.b.sdiv(self.b.extract_value(self.buffer, 1), itemsize)
            for end in (index, self.b.add(index, _INDEX(lanes - 1))):
                cgutils.do_boundscheck(self.context, self.b, end, size)
        return self.b.inttoptr(self.b.extract_value(self.buffer, 0), cgutils.voidptr_t)

    def load(self, index: Value, order: Sequence[int]) -> Value:
        base = self._base(index, max(order) + 1)
        return vectors.load(self.b, base, index, self.stored, self.dtype, order)

    def store(self, index: Value, x: Value) -> None:
        base = self._base(index, x.type.count)
        x = vectors.convert(self.b, x, self.dtype, self.stored, self.exact)
        vectors.store(self.b, base, index, self.stored, x, bool(self.streams))


def memories(context: Any, b: Builder, kind: View, view: Value) -> Iterator[_Memory]:
    """The view's values and, if it has any, its labels."""
    form = kind.form
    values = form.stored_values, form.values, form.selects, form.streams
    yield _Memory(context, b, b.extract_value(view, 0), *values)
    if form.stored_labels:
        labels = form.stored_labels, form.labels, True, 0
        yield _Memory(context, b, b.extract_value(view, 1), *labels)


def _pack(context: Any, b: Builder, form: Format, values: Value, labels: Value | None) -> Value:
    packed = b.insert_value(context.get_constant_null(Lanes(form)), values, 0)
    return packed if labels is None else b.insert_value(packed, labels, 1)


def _label(b: Builder, form: Format, label: Value) -> Value | None:
    return vectors.splat(b, label, "int64", form.labels, form.width) if form.labels else None


@intrinsic(prefer_literal=True)
def view(_: Any, values: Any, labels: Any, spelled: Any) -> Any:
    """Two `(address, bytes)` pairs as a `View`, in the format that `Format.stored` has spelled."""
    fields = [
        int(field) if field.isdigit() else field for field in spelled.literal_value.split(",")
    ]
    kind, pair = View(Format._make(fields)), types.UniTuple(types.int64, 2)
    return kind(pair, pair, spelled), lambda _, b, __, args: cgutils.pack_array(b, args[:2])


@intrinsic
def extent(_: Any, array: Any) -> Any:
    """The address and length of a byte array."""

    def build(context: Any, b: Builder, signature: Any, args: Any) -> Value:
        struct = context.make_array(array)(context, b, args[0])
        return cgutils.pack_array(b, [b.ptrtoint(struct.data, _INDEX), struct.nitems])

    return types.UniTuple(types.int64, 2)(array), build


@intrinsic
def nothing(_: Any, source: View, label: Any) -> Any:
    """The result for no cells. A maximum keeps `label` until a cell beats the lowest value."""
    form = source.form

    def build(context: Any, b: Builder, signature: Any, args: Any) -> Value:
        start = dtypes.lowest(form.values) if form.selects else 0
        values = vectors.constant(form.values, form.width, start)
        return _pack(context, b, form, values, _label(b, form, args[1]))

    return Lanes(form)(source, types.int64), build


@intrinsic
def read(_: Any, source: View, index: Any, label: Any, weight: Any) -> Any:
    """One cell. A maximum adds `label` to the stored labels, "place" keeps the values whose stored
    label it is, and "spread" multiplies by `weight`."""
    form = source.form

    def build(context: Any, b: Builder, signature: Any, args: Any) -> Value:
        x, *stored = (
            m.load(args[1], form.sources()) for m in memories(context, b, source, args[0])
        )
        labels = _label(b, form, args[2])
        if form.op == "nanmax":
            lowest = vectors.constant(form.values, form.width, dtypes.lowest(form.values))
            x = b.select(b.fcmp_ordered(">", x, lowest), x, lowest)
        if form.op == "spread":
            weights = vectors.splat(b, args[3], "float64", form.values, form.width)
            x = b.fmul(x, weights, flags=["contract"])
        elif form.op == "place":
            x = b.select(b.icmp_unsigned("==", stored[0], labels), x, ir.Constant(x.type, None))
        elif stored:
            labels = b.add(stored[0], labels)
        return _pack(context, b, form, x, labels)

    return Lanes(form)(source, types.int64, types.int64, types.float64), build


@intrinsic
def within(_: Any, source: View, cell: Lanes, room: Any) -> Any:
    """Backward, zeroes the lanes past a window that has `room` cells from the first lane on."""
    form = source.form

    def build(context: Any, b: Builder, signature: Any, args: Any) -> Value:
        if not (form.backward and form.stride > 1):
            return args[1]
        limit = vectors.splat(b, args[2], "int64", "int32", form.width)
        phases = vectors.literal("int32", [place % form.stride for place in form.places()])
        inside = b.icmp_signed("<", phases, limit)
        x = b.extract_value(args[1], 0)
        return b.insert_value(args[1], b.select(inside, x, ir.Constant(x.type, None)), 0)

    return cell(source, cell, types.int64), build


@intrinsic
def merge(_: Any, earlier: Lanes, later: Lanes) -> Any:
    """The sum of two partial results, or their first maximum."""
    form = earlier.form

    def build(context: Any, b: Builder, signature: Any, args: Any) -> Value:
        old, new = (b.extract_value(arg, 0) for arg in args)
        floating = form.values in dtypes.FLOATS
        if not form.selects:
            total = b.fadd(old, new, flags=["contract"]) if floating else b.add(old, new)
            return _pack(context, b, form, total, None)
        if not floating:
            compare = b.icmp_signed if form.values.startswith("int") else b.icmp_unsigned
            wins = compare(">", new, old)
        elif form.op == "nanmax":
            wins = b.fcmp_ordered(">", new, old)
        else:  # larger or NaN, unless a NaN came first
            wins = b.and_(b.fcmp_unordered(">", new, old), b.fcmp_ordered("ord", old, old))
        labels = b.select(wins, b.extract_value(args[1], 1), b.extract_value(args[0], 1))
        return _pack(context, b, form, b.select(wins, new, old), labels)

    return earlier(earlier, later), build


@intrinsic
def write(_: Any, target: View, index: Any, result: Lanes, origin: Any, divisor: Any) -> Any:
    """Stores a result. Labels are counted from `origin`, and "sum" divides by `divisor`."""
    form = target.form

    def build(context: Any, b: Builder, signature: Any, args: Any) -> None:
        values, *labels = memories(context, b, target, args[0])
        x = b.extract_value(args[2], 0)
        if form.op == "sum":
            x = b.fdiv(x, vectors.splat(b, args[4], "float64", form.values, form.width))
        values.store(args[1], vectors.shuffle(b, x, x, range(form.lanes)))
        for memory in labels:
            found = b.sub(b.extract_value(args[2], 1), _label(b, form, args[3]))
            if form.stored_labels != "uint8":  # flat positions, which so far are the first lane's
                ahead = [place * form.stride for place in form.places()]
                found = b.add(found, vectors.literal(form.labels, ahead))
            memory.store(args[1], vectors.shuffle(b, found, found, range(form.lanes)))

    return types.none(target, types.int64, result, types.int64, types.float64), build


@intrinsic
def width(_: Any, source: View) -> Any:
    """The number of lanes, as a constant."""
    return types.int64(source), lambda *_: _INDEX(source.form.lanes)


@intrinsic
def backward(_: Any, source: View) -> Any:
    """Whether the sources are windows and the targets cells, as a constant."""
    return types.boolean(source), lambda *_: ir.IntType(1)(source.form.backward)


@intrinsic
def is_strided(_: Any, source: View) -> Any:
    """Whether the lanes run along a row, as a constant."""
    return types.boolean(source), lambda *_: ir.IntType(1)(source.form.stride > 0)


@intrinsic
def scaled(_: Any, source: View) -> Any:
    """Whether windows have divisors, as a constant."""
    return types.boolean(source), lambda *_: ir.IntType(1)(source.form.op in ("sum", "spread"))


@intrinsic
def move(_: Any, source: View, i: Any, target: View, j: Any, shift: Any) -> Any:
    """Copies one element, and adds `shift` to its label."""

    def build(context: Any, b: Builder, signature: Any, args: Any) -> None:
        pairs = zip(memories(context, b, source, args[0]), memories(context, b, target, args[2]))
        for labelled, (origin, goal) in enumerate(pairs):
            x = origin.load(args[1], [0])
            if labelled:
                x = b.add(x, vectors.splat(b, args[4], "int64", goal.dtype, 1))
            goal.store(args[3], x)

    return types.none(source, types.int64, target, types.int64, types.int64), build


@intrinsic
def turn(_: Any, source: View, rows: Any, target: View, columns: Any, shifts: Any) -> Any:
    """Copies an 8x8 block, transposed. The three tuples have an entry for each run of eight."""

    def build(context: Any, b: Builder, signature: Any, args: Any) -> None:
        starts, ends, added = (cgutils.unpack_tuple(b, args[i]) for i in (1, 3, 4))
        pairs = zip(memories(context, b, source, args[0]), memories(context, b, target, args[2]))
        for labelled, (origin, goal) in enumerate(pairs):
            block = vectors.transpose(b, [origin.load(index, range(8)) for index in starts])
            for x, index, shift in zip(block, ends, added):
                if labelled:
                    x = b.add(x, vectors.splat(b, shift, "int64", goal.dtype, 8))
                goal.store(index, x)

    eight = types.UniTuple(types.int64, 8)
    return types.none(source, eight, target, eight, eight), build


@intrinsic
def prefetch(_: Any, source: View, index: Any, count: Any) -> Any:
    """Starts to load `count` values, which need not exist."""
    itemsize = _INDEX(dtypes.numpy_dtype(source.form.stored_values).itemsize)

    def build(context: Any, b: Builder, signature: Any, args: Any) -> None:
        first = b.add(b.extract_value(args[0], [0, 0]), b.mul(args[1], itemsize))
        stop = b.add(first, b.mul(args[2], itemsize))
        with cgutils.for_range_slice(b, first, stop, _INDEX(vectors.LINE)) as (address, _):
            vectors.prefetch(b, address)

    return types.none(source, types.int64, types.int64), build
