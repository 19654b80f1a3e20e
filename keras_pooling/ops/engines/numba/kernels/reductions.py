"""What each primitive does with a vector of elements: `read`, `merge` and `write`.

The loops use these three methods alone, so each loop serves every primitive and type. A maximum
also keeps the index of its winner.
"""

import math
from typing import NamedTuple

from keras_pooling.ops.core import dtypes
from keras_pooling.ops.engines.numba.codegen import code, vectors
from keras_pooling.ops.engines.numba.codegen.code import Value, Word, builder
from keras_pooling.ops.engines.numba.kernels.memory import Memory, View


class Format(NamedTuple):
    """What the registers hold."""

    op: str
    """A key of `REDUCTIONS`."""
    lanes: int
    values: str
    indices: str | None = None
    """The types of the values and of the indices."""
    stride: int = 0
    channels: int = 0
    """If `stride` is 0, the lanes are channels of one target. Otherwise they are neighbouring
    targets of a row, each with `channels` channels."""
    streams: bool = False
    """Whether results are written with non-temporal stores, which bypass the cache."""
    divides_once: bool = False
    """Whether a loop that works axis by axis divides only after its final pass. This keeps the sums
    of integers exact."""


class Partial(NamedTuple):
    """The result for some of a target's sources."""

    values: Value
    indices: Value | None = None


class Tap(NamedTuple):
    """What is known of one source of a target."""

    cell_index: Word = 0
    weight: Value | None = None
    """A vector that `SumTranspose` multiplies by."""
    is_real: Word = 1
    """0 if the source is a repeat that only pads an unrolled loop, and otherwise 1."""
    cells_to_end: Word | None = None
    """For a backward pass with vectors along a row: the number of cells from the first lane's cell
    to the end of the window."""
    target_input: Value | None = None
    """What `Reduction.target_input` has loaded for the target."""


class Reduction:
    """The plain sum, which the others build on."""

    backward = False
    """Whether the sources are windows and the targets cells."""
    selects = False
    """Whether a result is one of the sources."""
    weighs = False
    divides = False
    """With `weighs`, the tables' scales multiply each source. With `divides`, they divide each
    result."""

    def __init__(self, form: Format) -> None:
        self.form = form
        # LLVM would compile a `select` on one lane to a branch, so one lane is widened to four.
        self.width = 4 if form.lanes == 1 and self.selects else form.lanes
        self.places = [lane // form.channels if form.stride else 0 for lane in range(self.width)]
        """For each lane, how far its target is from the first lane's."""

    def order(self) -> list[int]:
        """For each lane, how many elements its source lies after the first lane's."""
        stride, channels = self.form.stride, self.form.channels
        if not stride:
            return [lane % self.form.lanes for lane in range(self.width)]
        cells = [place // stride if self.backward else place * stride for place in self.places]
        return [cell * channels + lane % channels for lane, cell in enumerate(cells)]

    def constant(self, value: float) -> Value:
        return vectors.constant(self.form.values, self.width, value)

    def scales(self, scale: Value) -> Value:
        """Converts a float64, and repeats it in every lane."""
        return vectors.splat(scale, "float64", self.form.values, self.width)

    def indices(self, cell_index: Word) -> Value:
        assert self.form.indices
        return vectors.splat(code.raw(cell_index), "int64", self.form.indices, self.width)

    def load(self, memory: Memory | None, index: Word, dtype: str | None) -> Value:
        assert memory and dtype
        return memory.load(index, self.order(), dtype)

    def target_input(self, cells: Memory, index: Word) -> Value | None:
        """Loads the forward input at the target's own position. Only `NormGradient` needs it."""
        return None

    def later_stage(self) -> "Reduction":
        """The reduction that merges the partial results of an earlier axis."""
        return self

    def empty(self, cell_index: Word = 0) -> Partial:
        return Partial(self.constant(0))

    def term(self, source: View, index: Word, tap: Tap) -> Value:
        return self.load(source.values, index, self.form.values)

    def read(self, source: View, index: Word, tap: Tap) -> Partial:
        b, x = builder(), self.term(source, index, tap)
        if tap.cells_to_end is not None and self.form.stride > 1:
            phases = vectors.literal("int32", [place % self.form.stride for place in self.places])
            cells_to_end = vectors.splat(code.raw(tap.cells_to_end), "int64", "int32", self.width)
            x = b.select(b.icmp_signed("<", phases, cells_to_end), x, self.constant(0))
        # A repeated source is zeroed with a bit mask, because LLVM compiles a `select` to a branch.
        if isinstance(tap.is_real, code.Int):
            bits = f"int{8 * dtypes.itemsize(self.form.values)}"
            mask = vectors.splat(code.raw(0 - tap.is_real), "int64", bits, self.width)
            x = b.bitcast(b.and_(b.bitcast(x, mask.type), mask), x.type)
        return Partial(x)

    def reread(self, view: View, index: Word) -> Partial:
        """Loads a partial result that `write` has stored."""
        indices = self.load(view.indices, index, self.form.indices) if view.indices else None
        return Partial(self.load(view.values, index, self.form.values), indices)

    def merge(self, earlier: Partial, later: Partial) -> Partial:
        if self.form.values in dtypes.FLOATS:
            return Partial(builder().fadd(earlier.values, later.values, flags=["contract"]))
        return Partial(builder().add(earlier.values, later.values))

    def finished(self, x: Value) -> Value:
        return x

    def write(
        self,
        target: View,
        index: Word,
        result: Partial,
        corner: Word = 0,
        divisor: Value | None = None,
        final: bool = True,
    ) -> None:
        """Stores a result, with its indices counted from `corner`."""
        b, lanes, x = builder(), range(self.form.lanes), result.values
        # Sums in int64 have a divisor of 1, so only floats are divided.
        if divisor is not None and self.form.values in dtypes.FLOATS:
            x = b.fdiv(x, self.scales(divisor))
        x = self.finished(x) if final else x
        target.values.store(index, vectors.shuffle(x, x, lanes), self.form.values, self.selects)
        if target.indices and self.form.indices:
            found = b.sub(result.indices, self.indices(corner))
            if self.form.stride and target.indices.dtype != "uint8":
                # So far every lane has the first lane's flat position.
                ahead = [place * self.form.stride for place in self.places]
                found = b.add(found, vectors.literal(self.form.indices, ahead))
            target.indices.store(index, vectors.shuffle(found, found, lanes), self.form.indices)


class Sum(Reduction):
    divides = True


class SumTranspose(Reduction):
    backward = weighs = True

    def term(self, source: View, index: Word, tap: Tap) -> Value:
        return builder().fmul(super().term(source, index, tap), tap.weight, flags=["contract"])


class ScatterAdd(Reduction):
    """Adds the windows whose winner is the target."""

    backward = True

    def read(self, source: View, index: Word, tap: Tap) -> Partial:
        b, nobody = builder(), -1
        winners = self.load(source.indices, index, self.form.indices)
        won = b.icmp_signed(
            "==", winners, self.indices(code.select(tap.is_real, tap.cell_index, nobody))
        )
        return Partial(b.select(won, self.term(source, index, tap), self.constant(0)))


class Extremum(Reduction):
    """Selects the first maximum or minimum, or the first NaN.

    The comparison is strict, so a source that is read twice changes nothing and needs no mask.
    """

    selects = True

    def __init__(self, form: Format) -> None:
        super().__init__(form)
        smallest = form.op.endswith("min")
        self.better = "<" if smallest else ">"
        self.identity = dtypes.identity(form.values, smallest)

    def empty(self, cell_index: Word = 0) -> Partial:
        """The result for no cells. Its index stays `cell_index` until a cell beats `identity`."""
        indices = self.indices(cell_index) if self.form.indices else None
        return Partial(self.constant(self.identity), indices)

    def read(self, source: View, index: Word, tap: Tap) -> Partial:
        x = self.term(source, index, tap)
        if not self.form.indices:
            return Partial(x)
        indices = self.indices(tap.cell_index)
        # Add the part of the index that comes from the axes that are already reduced.
        if source.indices:
            indices = builder().add(self.load(source.indices, index, self.form.indices), indices)
        return Partial(x, indices)

    def beats(self, new: Value, old: Value) -> Value:
        b = builder()
        if self.form.values in dtypes.FLOATS:  # better or NaN, unless a NaN came first
            return b.and_(b.fcmp_unordered(self.better, new, old), b.fcmp_ordered("ord", old, old))
        signed = self.form.values.startswith("int")
        return (b.icmp_signed if signed else b.icmp_unsigned)(self.better, new, old)

    def merge(self, earlier: Partial, later: Partial) -> Partial:
        b, wins = builder(), self.beats(later.values, earlier.values)
        indices = b.select(wins, later.indices, earlier.indices) if self.form.indices else None
        return Partial(b.select(wins, later.values, earlier.values), indices)


class NanSkippingExtremum(Extremum):
    """Every number beats NaN, so only a window that holds nothing else gives NaN."""

    def __init__(self, form: Format) -> None:
        super().__init__(form)
        self.identity = math.nan

    def beats(self, new: Value, old: Value) -> Value:
        b = builder()
        return b.and_(b.fcmp_unordered(self.better, new, old), b.fcmp_ordered("ord", new, new))


class _Root(Reduction):
    def finished(self, x: Value) -> Value:
        return vectors.square_root(x)


class Norm(_Root):
    """The 2-norm. It is summed in float64, where no square of a float32 overflows or underflows."""

    def term(self, source: View, index: Word, tap: Tap) -> Value:
        x = super().term(source, index, tap)
        return builder().fmul(x, x, flags=["contract"])

    def later_stage(self) -> Reduction:
        return _Root(self.form)


class NormGradient(Reduction):
    """Adds `gradient * cell / norm` of each window, unless the norm is 0 or not finite."""

    backward = True

    def target_input(self, cells: Memory, index: Word) -> Value:
        return cells.load(index, range(self.width), self.form.values)

    def term(self, source: View, index: Word, tap: Tap) -> Value:
        b, zero = builder(), self.constant(0)
        norms = self.load(source.indices, index, self.form.values)
        finite = b.fcmp_ordered("<", norms, self.constant(math.inf))
        usable = b.and_(b.fcmp_ordered(">", norms, zero), finite)
        slope = b.fmul(b.fdiv(tap.target_input, norms), super().term(source, index, tap))
        return b.select(usable, slope, zero)


REDUCTIONS: dict[str, type[Reduction]] = {
    "max": Extremum,
    "min": Extremum,
    "nanmax": NanSkippingExtremum,
    "nanmin": NanSkippingExtremum,
    "sum": Sum,
    "sum_transpose": SumTranspose,
    "scatter_add": ScatterAdd,
    "norm": Norm,
    "norm_gradient": NormGradient,
}


class Accumulator:
    """A `Partial` that changes as the code runs."""

    def __init__(self, reduction: Reduction, initial: Partial) -> None:
        self._reduction = reduction
        self._slots = [code.reserve(part.type) for part in initial if part is not None]
        self.set(initial)

    def get(self) -> Partial:
        return Partial(*map(builder().load, self._slots))

    def set(self, result: Partial) -> None:
        for part, slot in zip(result, self._slots):
            builder().store(part, slot)

    def append(self, later: Partial) -> None:
        self.set(self._reduction.merge(self.get(), later))
