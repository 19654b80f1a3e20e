"""Writes the code that builds a call's own tables, from the caller's table or from a seed.

The draws are those of `geometry/sampler.py`, bit for bit, and must stay so.
"""

from typing import Any, NamedTuple

from llvmlite import ir

from keras_pooling.ops.core.windows import Draw
from keras_pooling.ops.engines.numba.codegen import code
from keras_pooling.ops.engines.numba.codegen.code import Int, Ints, Record, Variable, Word, builder
from keras_pooling.ops.engines.numba.kernels import records
from keras_pooling.ops.geometry import sampler

_WORDS = 2**31


class Recipe(NamedTuple):
    """What the function is compiled for."""

    rank: int
    draw: Draw | None
    transposes: bool
    """Whether the tables are transposed, as the backward pass needs them."""
    scales: bool
    one_width: bool


def derive(recipe: Recipe, address: Int) -> None:
    call = Record(records.Call, address)
    plan = Record(records.PlanRecord, call.plan)
    for a in code.loop(0, recipe.rank):
        slots = records.SLOTS[recipe.rank]
        axis = plan.axes[slots[0] + a * (2 if recipe.rank == 2 else 1)].loaded()
        for sample in code.loop(0, code.select(axis.window_pitch, plan.samples, 1)):
            _derive_row(recipe, call, axis, a, sample)


def _derive_row(recipe: Recipe, call: Record, axis: Any, a: Int, sample: Int) -> None:
    n, m = (axis.targets, axis.sources) if recipe.transposes else (axis.sources, axis.targets)
    starts = Ints(call.tables + axis.origin + 4 * sample * m, 32)
    counts = Ints(call.tables + axis.widths + 4 * sample * m, 32)
    if recipe.draw:
        columns = 2 + recipe.draw.per_sample
        seeds = Ints(call.runtime_tables[0] + 4 * sample * columns, 32)
        key = _key(seeds, recipe.draw.per_sample, a)
        if recipe.one_width:
            _draw_starts(recipe.draw, key, n, m, axis.width, starts, counts)
        else:
            _draw(recipe.draw, key, n, m, starts, counts)
    else:
        runtime_table = Ints(call.runtime_tables[a] + 8 * sample * m, 32)
        for i in code.loop(0, m):
            starts[i], counts[i] = runtime_table[i], runtime_table[m + i]
    if recipe.scales:
        b, double = builder(), ir.DoubleType()
        scales = Ints(call.tables + axis.scale + 8 * sample * m)
        for i in code.loop(0, m):
            scale = b.sitofp(code.raw(counts[i]), double)
            scale = b.fdiv(double(1), scale) if recipe.transposes else scale
            scales[i] = Int(b.bitcast(scale, code.WORD))
    if recipe.transposes:
        first = Ints(call.tables + axis.start + 4 * sample * n, 32)
        number = Ints(call.tables + axis.count + 4 * sample * n, 32)
        ended, started = Variable(0), Variable(0)
        for cell in code.loop(0, n):
            _advance(ended, m, lambda i, cell=cell: starts[i] + counts[i] <= cell)
            _advance(started, m, lambda i, cell=cell: starts[i] <= cell)
            first[cell] = code.minimum(ended.get(), m - 1)
            number[cell] = started.get() - ended.get()


def _advance(window: Variable, windows: Int, passed: Any) -> None:
    """Increments `window` for as long as `passed(window)` holds, up to `windows`."""

    def moves() -> Int:
        return (window.get() < windows) & passed(code.minimum(window.get(), windows - 1))

    with code.as_long_as(moves):
        window.add(1)


def _scramble(x: Word, key: Word) -> Int:
    word = Int(code.raw(x))
    for constant in sampler.ROUNDS:
        word = sampler.mix(word + key + constant, _WORDS)
    return word


def _key(seeds: Ints, per_sample: bool, a: Int) -> Int:
    key = _scramble(seeds[1] % _WORDS, _scramble(seeds[0] % _WORDS, 0))
    if per_sample:
        key = _scramble(seeds[2] + sampler.FIRST_SAMPLE, key)
    return _scramble(a, key)


def _draw(draw: Draw, key: Int, n: Int, m: Int, starts: Ints, counts: Ints) -> None:
    narrow, wide = n // m, n % m
    if draw.pseudo_random:
        phase = _scramble(key, key) % code.minimum(2 * m - wide, m + wide)
    else:
        for i in code.loop(0, m):
            counts[i] = _scramble(i, key)
        threshold = _threshold(counts, m, wide)
    edge = Variable(0)
    for i in code.loop(0, m):
        start = edge.get()
        if draw.pseudo_random:
            edge.set(code.minimum((n * (i + 1) + phase) // m, n))
        else:
            edge.add(narrow + (counts[i] < threshold))
        starts[i], counts[i] = start, code.minimum(edge.get() + draw.overlapping, n) - start


def _draw_starts(
    draw: Draw, key: Int, n: Int, m: Int, width: Int, starts: Ints, counts: Ints
) -> None:
    """Draws windows that all have `width` cells.

    `_draw` cuts `n - width` cells into `m - 1` regions, and a window starts where each region
    starts. The last window ends at the end of the axis.
    """
    with code.when(m > 1):
        _draw(draw, key, n - width, m - 1, starts, counts)
    starts[m - 1] = n - width
    for i in code.loop(0, m):
        counts[i] = width


def _threshold(ranks: Ints, m: Int, wanted: Int) -> Int:
    """A number that `wanted` of the ranks lie below, by bisection. No two ranks are equal."""
    low, high, threshold, under = Variable(0), Variable(_WORDS), Variable(0), Variable(0)
    with code.as_long_as(lambda: under.get() != wanted):
        too_low = under.get() < wanted
        low.set(code.select(too_low, threshold.get(), low.get()))
        high.set(code.select(too_low, high.get(), threshold.get()))
        threshold.set((low.get() + high.get()) >> 1)
        under.set(0)
        for i in code.loop(0, m):
            under.add(ranks[i] < threshold.get())
    return threshold.get()
