"""Cases that every framework, engine and device must get right, and the check of one case.

This needs no test runner and no framework: `check(case, adapter)` raises an `AssertionError`. It
runs on whichever engine is in use.
"""

import dataclasses
import itertools
import math
import random
import re

import ml_dtypes
import numpy as np

from keras_pooling import ops
from keras_pooling.ops import routing
from tests import reference

FLOATS = ("float16", "bfloat16", "float32", "float64")
INTEGERS = tuple(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))
DTYPES = (*FLOATS, *INTEGERS, "bool")
WITHOUT_WINDOWS = (
    "fractional_boundaries",
    "global_",
    "generalized_",
    "sequence",
    "spatial",
    "roi",
    "multiscale",
    "mode",
)
OPS = tuple(name for name in ops.__all__ if not name.startswith(WITHOUT_WINDOWS))
"""The windowed ops. Each of the others has a file of tests."""
CHANNELS = (1, 1, 2, 3, 3, 4, 5, 7, 8, 9, 15, 16, 17, 24, 31, 32, 33, 48, 64, 65, 70)
ROUNDING = {"float16": 2**-10, "bfloat16": 2**-7, "float32": 4e-6, "float64": 1e-13}
"""The error allowed in a sum, as a share of the sum of its terms' magnitudes."""

inf, nan = math.inf, math.nan


def numpy_dtype(name):
    return np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name)


@dataclasses.dataclass(eq=False, repr=False)
class Case:
    """A call, and what is known of its result. The reference supplies the rest."""

    op: str
    x: np.ndarray
    options: dict
    name: str = ""
    others: tuple = ()
    """Further tensor arguments: the indices of `max_unpool`."""
    dy: np.ndarray | None = None
    """The gradient of the output, repeated to fill it. None means ones."""
    values: list | None = None
    indices: list | None = None
    gradient: list | None = None
    refusal: str | None = None
    """A part of the message of the `ValueError` that the call must raise."""

    def __repr__(self):
        options = ", ".join(f"{name}={value!r}" for name, value in self.options.items())
        return f"{self.name}: {self.op}({self.x.dtype.name}{list(self.x.shape)}, {options})"

    def __call__(self, x, *others):
        return getattr(ops, self.op)(x, *others, **self.options)

    def expected(self, x=None):
        return getattr(reference, self.op)(self.x if x is None else x, *self.others, **self.options)


def signal(values, dtype="float32"):
    """One sample with one channel."""
    return np.array(values).astype(numpy_dtype(dtype))[None, ..., None]


def _row(
    name, op, x, values=None, *, indices=None, gradient=None, refusal=None, at=None, **options
):
    x = x if isinstance(x, np.ndarray) else signal(x)
    others = () if at is None else (signal(at, "int32"),)
    if indices is not None:
        options["return_indices"] = True
    return Case(op, x, options, name, others, None, values, indices, gradient, refusal)


_MAX, _MEAN, _FRACTIONAL = "max_pool", "average_pool", "fractional_max_pool"
_SAME = {"pool_size": 2, "strides": 1, "padding": "same"}
_DILATED = {"pool_size": 2, "strides": 2, "dilation_rate": 2}
_CEIL = {"padding": 1, "ceil_mode": True}
_CHANNELS = np.array([[1, 5, 3, 2]], "float32")
_TEN = signal(np.random.default_rng(0).permutation(100).reshape(10, 10) - 50)

# fmt: off
ROWS = [
    _row("same-average", _MEAN, [10, 20], [15], pool_size=3, strides=2, padding="same"),
    Case(_MEAN, signal([1, 2, 3, 7]), {**_SAME, "pool_size": 5}, "window-over-the-axis",
         dy=np.array([3, 4, 4, 3]), values=[2, 3.25, 3.25, 4], gradient=[3, 4, 4, 3]),
    _row("volume-with-gaps", _MAX, signal(np.arange(8).reshape(8, 1, 1)), [1, 5],
         pool_size=(2, 1, 1), strides=4, padding="same"),
    _row("padding-not-counted", _MEAN, [1, 2], [1.5, 2], **_SAME),
    _row("padding-counted", _MEAN, [1, 2], [1.5, 1], **_SAME, count_include_pad=True),
    _row("sum", _MEAN, [[1, 2], [3, 4]], [10, 6, 7, 4], **_SAME, divisor_override=1),
    _row("padding-never-wins", _MAX, [-1, -2], [-1, -2], pool_size=2, padding=1),
    _row("ceil-drops-a-window", _MAX, [1, 2, 3, 4, 5], [1, 3, 5], pool_size=2, **_CEIL),
    _row("overhang-not-counted", _MEAN, [1] * 6, [2 / 3, 1, 1, 1 / 2],
         pool_size=3, strides=2, **_CEIL, count_include_pad=True),
    _row("max-too-wide", _MAX, [1, 2, 3], pool_size=4, refusal="leaves no output"),
    _row("average-too-wide", _MEAN, [1, 2, 3], pool_size=4, refusal="leaves no output"),
    _row("no-cell", _MAX, [1], pool_size=2, dilation_rate=2, padding="same",
         refusal="holds no cell"),
    _row("dilated-max", _MAX, range(7), [2, 4, 6], gradient=[0, 0, 1, 0, 1, 0, 1], **_DILATED),
    _row("dilated-average", _MEAN, range(7), [1, 3, 5], **_DILATED),
    _row("channel-max", "channel_max_pool", _CHANNELS, [5, 3], gradient=[0, 1, 1, 0], pool_size=2),
    _row("channel-average", "channel_average_pool", _CHANNELS, [3, 2.5], pool_size=2),
    _row("nan", _MAX, [nan, 1, 1, nan, nan, nan], [nan] * 3, pool_size=2),
    _row("nan-indices", _MAX, [nan, 1, 1, nan, nan, nan], [nan] * 3, indices=[0, 3, 4],
         pool_size=2),
    _row("only-nan", _MAX, [1, nan, nan, nan, nan, -inf], [1, nan, -inf], pool_size=2,
         propagate_nans=False),
    _row("only-nan-indices", "min_pool", [nan, 1, nan, nan, nan, inf], [1, nan, inf],
         indices=[1, 2, 5], pool_size=2, propagate_nans=False),
    _row("minus-infinity", _MAX, [-inf, -inf], [-inf], gradient=[1, 0], pool_size=2),
    _row("minus-infinity-indices", _MAX, [-inf, -inf], [-inf], indices=[0], gradient=[1, 0],
         pool_size=2),
    _row("tie", _MAX, signal(np.ones((2, 2, 2))), [1], gradient=[1] + [0] * 7, pool_size=2),
    _row("near-tie", _MAX, signal(np.arange(8).reshape(2, 2, 2) * 1e-6), [7e-6],
         gradient=[0] * 7 + [1], pool_size=2),
    *(_row(f"ratio-{ratio}", _FRACTIONAL, _TEN, pooling_ratio=ratio, seed=0,
           refusal="Received: pooling_ratio=") for ratio in (-1, 0.5, nan, 11)),
    _row("ratio-and-size", _FRACTIONAL, _TEN, pooling_ratio=1.5, output_size=6, seed=0,
         refusal="exactly one of"),
    _row("seed-zero", _FRACTIONAL, _TEN, pooling_ratio=1.5, seed=0),
    _row("odd-indices", _MAX, signal(np.arange(9).reshape(3, 3)), [4, 5, 7, 8],
         indices=[4, 5, 7, 8], pool_size=2, padding="same"),
    _row("odd-unpool", "max_unpool", [[4, 5], [7, 8]], [0, 0, 0, 0, 4, 5, 0, 7, 8],
         at=[[4, 5], [7, 8]], output_size=3),
    _row("shared-index", "max_unpool", [5, 5], [0, 10, 0], at=[1, 1], gradient=[1, 1],
         output_size=3),
    _row("adaptive-14-to-7", "adaptive_average_pool", range(14), [0.5 + 2 * i for i in range(7)],
         output_size=7),
    _row("adaptive-7x7-to-1", "adaptive_average_pool", signal(np.arange(49).reshape(7, 7)), [24],
         output_size=1),
    _row("adaptive-5-to-3", "adaptive_average_pool", [1, 2, 3, 4, 5], [1.5, 3, 4.5], output_size=3),
    _row("float16-sum", _MEAN, signal([60000, 60000], "float16"), [60000], pool_size=2),
    _row("bfloat16-sum", _MEAN, signal(np.ones((64, 64)), "bfloat16"), [1], pool_size=64),
    _row("int8", _MAX, signal([1, 5, 3, 2], "int8"), [5, 3], pool_size=2),
    _row("min-uint8", "min_pool", signal([0, 5, 255, 2], "uint8"), [0, 2], pool_size=2),
    _row("min-lowest", "min_pool", signal([-127, -128], "int8"), [-128], indices=[1], pool_size=2),
    _row("min-padding", "min_pool", [inf, 2, 2, nan], [inf, 2, nan], indices=[0, 1, 3],
         gradient=[1, 1, 0, 1], pool_size=2, padding=1),
    _row("blur-one-cell", "blur_pool", [3], [3], gradient=[1], pool_size=4, pad_mode="replicate"),
    _row("odd-power", "lp_pool", [-1, -2], [9 ** (1 / 3)], pool_size=2, p=3),
    _row("blur", "blur_pool", [0, 4, 0, 8], [2, 3], gradient=[0.5, 0.75, 0.5, 0.25]),
    _row("blur-float16", "blur_pool", signal([60000] * 4, "float16"), [60000] * 3, pool_size=4,
         strides=1),
    _row("blur-too-short", "blur_pool", [1, 2], pool_size=5, refusal="needs 3 cells"),
    _row("nearest", _FRACTIONAL, [1, 2, 3], pooling_ratio=2**0.5, seed=0, rounding="nearest"),
    _row("one-width", _FRACTIONAL, range(8), [2, 5, 7], output_size=3, pool_size=3, training=False),
    _row("one-width-gaps", _FRACTIONAL, range(8), [1, 7], gradient=[0, 1, 0, 0, 0, 0, 0, 1],
         output_size=2, pool_size=2, seed=0),
    _row("one-window", "fractional_average_pool", range(8), [6], output_size=1, pool_size=3,
         seed=0),
    _row("one-width-too-wide", _FRACTIONAL, range(8), output_size=7, pool_size=3, seed=0,
         refusal="Received: pool_size="),
    _row("one-width-overlapping", _FRACTIONAL, range(8), output_size=3, pool_size=3, seed=0,
         overlapping=True, refusal="excludes `overlapping`"),
    _row("one-width-boundaries", _FRACTIONAL, range(8), boundaries=[[0, 4, 8]], pool_size=3,
         refusal="excludes `boundaries`"),
    _row("empty-batch", _MAX, np.zeros((0, 4, 4, 1), "float32"), [], gradient=[], pool_size=2),
]
# fmt: on
"""Small inputs that other pooling libraries get wrong or refuse."""


def data(rng, shape, dtype, kind="ties"):
    """Shuffled, signed values. `kind` is "ties", "negative", "distinct" or "special"."""
    dtype = numpy_dtype(dtype)
    if dtype.kind == "b":
        return rng.random(shape) < 0.3
    if dtype.kind in "iu":
        low, high = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
        levels = [low, low + 1, high // 2, high // 2 + 1, high - 1, high, 0, 1]
        return rng.choice(np.array(levels[:2] if kind == "negative" else levels, dtype), shape)
    x = rng.standard_normal(shape) if kind == "distinct" else rng.integers(-4, 5, shape) / 2
    if kind == "negative":
        x -= 3
    if kind == "special":
        for value, shares in ((-inf, (0, 0.05, 0.7)), (inf, (0, 0.02)), (nan, (0, 0.01, 0.2))):
            x[rng.random(shape) < rng.choice(shares)] = value
    return x.astype(dtype)


def _regular_options(pick, op, sizes):
    rank, wide = len(sizes), pick.random() < 0.3
    if pick.random() < 0.4 and not wide:  # the windows that most models have
        k, s = pick.choice([(2, 2), (3, 2), (3, 1), (3, 3), (2, 1), (5, 1)])
        options = {"pool_size": k, "strides": s, "padding": pick.choice(["valid", "same", 1])}
    else:
        pool = [pick.randint(1, n + 3 if wide else 4) for n in sizes]
        dilation = [pick.choice([1, 1, 1, 2, 3]) for _ in sizes]
        pads = [[pick.randint(0, (k - 1) * d) for _ in "ab"] for k, d in zip(pool, dilation)]
        strides = tuple(pick.choice([1, 1, 2, 3, pick.randint(1, k + 2)]) for k in pool)
        names = ["valid", "same", "causal" if rank == 1 else "same"]
        options = {
            "pool_size": tuple(pool),
            "strides": pick.choice([None, strides, strides]),
            "padding": pick.choice([*names, pads, pads, [pad[0] for pad in pads]]),
            "dilation_rate": tuple(dilation),
        }
    options["ceil_mode"] = pick.random() < 0.3
    reference.regular_windows(sizes, **options)
    if op in ("max_pool", "min_pool"):
        options["propagate_nans"] = pick.random() < 0.75
    elif op == "average_pool":
        options["count_include_pad"] = pick.random() < 0.4
        options["divisor_override"] = pick.choice([None, None, None, 1, 3])
    else:
        options["p"] = pick.choice([0.5, 1, 1.5, 2, 2, 3, 7, inf])
    return options


def _fractional_options(pick, sizes):
    options = {"overlapping": pick.random() < 0.5}
    goal = pick.choice(["pooling_ratio", "pooling_ratio", "output_size", "boundaries"])
    if goal == "boundaries":
        inner = [sorted(pick.sample(range(1, n), pick.randint(0, n - 1))) for n in sizes]
        return {**options, goal: [[0, *edges, n] for edges, n in zip(inner, sizes)]}
    if goal == "output_size" and pick.random() < 0.7:
        widths = tuple(pick.randint(1, min(n, pick.choice([2, 3, 12]))) for n in sizes)
        options, sizes = {"pool_size": widths}, [n - k + 1 for n, k in zip(sizes, widths)]
    ratios = tuple(min(n, pick.choice([1, 1.1, 2**0.5, 2**0.5, 1.9, 2.5, 9.5])) for n in sizes)
    return {
        **options,
        goal: ratios if goal == "pooling_ratio" else tuple(pick.randint(1, n) for n in sizes),
        "pseudo_random": pick.random() < 0.5,
        "seed": pick.choice([pick.randrange(2**31), (pick.randrange(9), pick.randrange(2**31))]),
        "per_sample": pick.random() < 0.3,
        "rounding": pick.choice(["floor", "nearest"]),
    }


def random_case(pick, op, dtype, name=""):
    """A valid call of `op`, drawn with `pick`, a `random.Random`."""
    rng = np.random.default_rng(pick.getrandbits(32))
    rank = pick.randint(0 if op.startswith("channel") else 1, 3)
    sizes = tuple(pick.randint(1, (70, 24, 10)[rank - 1]) for _ in range(rank))
    batch, channels, last = pick.randint(1, 3), pick.choice(CHANNELS), pick.random() < 0.5
    others = ()
    if op == "max_unpool":
        options = {"output_size": sizes}
        sizes = tuple(pick.randint(1, n // 2 + 1) for n in sizes)
    elif op.startswith("channel"):
        pool_size = pick.randint(1, pick.choice([min(4, channels), channels]))
        options = {"pool_size": pool_size, "strides": pick.choice([None, None, 1, 2, 5])}
    elif op.startswith("adaptive"):
        options = {"output_size": tuple(pick.randint(1, pick.choice([3, n + 3])) for n in sizes)}
    elif op == "blur_pool":
        options = pick.choice([{}, {"pool_size": 5}, {"pool_size": 4}, {"strides": None}, None])
        if options is None:
            options = {key: [pick.randint(1, 7) for _ in sizes] for key in ("pool_size", "strides")}
        if pick.random() < 0.3:
            options["pad_mode"] = "replicate"
        else:
            sizes = tuple(max(n, 7 if options else 2) for n in sizes)
    elif op.startswith("fractional"):
        options = _fractional_options(pick, sizes)
    else:
        try:
            options = _regular_options(pick, op, sizes)
        except ValueError:
            return random_case(pick, op, dtype, name)
    if op in ("max_pool", "min_pool", "fractional_max_pool", "adaptive_max_pool"):
        options["return_indices"] = pick.random() < 0.4
    options["data_format"] = "channels_last" if last else "channels_first"
    shape = (batch, *sizes, channels) if last else (batch, channels, *sizes)
    x = data(rng, shape, dtype, pick.choice(["ties", "negative", "distinct", "special", "special"]))
    if op == "max_unpool":
        others = (rng.integers(0, math.prod(options["output_size"]), shape, "int32"),)
    dy = rng.integers(-8, 9, 1009) / 4
    if op != "lp_pool" and pick.random() < 0.2:
        dy[rng.integers(0, len(dy), 9)] = [inf, -inf, nan] * 3
    return Case(op, x, options, name, others, dy)


def random_cases(seed, count, dtypes=("float32",), ops=OPS):
    """`count` cases that take the ops in turn, regular max and average pooling more often."""
    assert count > 0 and ops, "a loop over no cases would check nothing"
    pick = random.Random(seed)
    turns = [*ops, *(op for op in ("max_pool", "average_pool") * 2 if op in ops)]
    pick.shuffle(turns)
    return [
        random_case(pick, op, pick.choice(dtypes), f"random-{seed}-{number}")
        for number, op in zip(range(count), itertools.cycle(turns))
    ]


def agree(what, got, wanted, allowed=0):
    """Compares arrays, except where `wanted` is masked. NaN and infinities have to match."""
    assert got.shape == wanted.shape, f"{what}: shape {got.shape}, expected {wanted.shape}"
    specified, wanted = ~np.ma.getmaskarray(wanted), np.ma.getdata(wanted)
    if got.dtype.kind in "iub":
        right = got == wanted
    else:
        with np.errstate(all="ignore"):
            rounded = wanted.astype(got.dtype).astype(float)
            got, wanted = got.astype(float), wanted.astype(float)
            right = (got == rounded) | (np.isnan(got) & np.isnan(wanted))
            right |= np.isfinite(wanted) & (abs(got - wanted) <= np.ma.getdata(allowed))
    wrong = np.argwhere(specified & ~right)
    if len(wrong):
        at = tuple(wrong[0].tolist())
        raise AssertionError(
            f"{what}: {len(wrong)} of {got.size} are wrong; at {at}, {got[at]} for {wanted[at]}"
        )


def _magnitudes(x):
    return np.nan_to_num(abs(x.astype(float)), nan=0, posinf=0)


def _allowance(case, dtype, magnitudes):
    """A power multiplies the rounding error of its base."""
    p = case.options.get("p", 1)
    rounding = max(ROUNDING[dtype.name], ROUNDING["float32"] * (dtype.itemsize < 8) * (p < inf) * p)
    return rounding * magnitudes + float(ml_dtypes.finfo(dtype).smallest_normal) * (magnitudes > 0)


def _check_refusal(case, adapter):
    try:
        adapter.call(case, case.x, *case.others)
    except ValueError as error:
        assert case.refusal in str(error), f"{adapter}, {case}: {error}"
    else:
        raise AssertionError(f"{adapter}, {case}: not refused")


def _undecided(case, values):
    """The windows in which stock ops may give the gradient to any cell. The kernels may not."""
    if routing.requested() not in ("portable", "auto") or not case.options.get("propagate_nans", 1):
        return np.False_
    values = values.astype(float)
    return np.isnan(values) | (values == (inf if case.op == "min_pool" else -inf))


def _check_that_one_cell_takes_it(case, adapter, windows):
    """Up to 64 of the windows get a gradient of 1, so that any type holds their sums."""
    dy = np.zeros(windows.size)
    dy[np.random.default_rng(0).permutation(np.flatnonzero(windows))[:64]] = 1
    dy = dy.reshape(windows.shape)
    dx = adapter.vjp(case, dy.astype(case.x.dtype), case.x, *case.others)[1].astype(float)
    options = {
        k: v for k, v in case.options.items() if k not in ("propagate_nans", "return_indices")
    }
    mean = type(case)(re.sub("max|min", "average", case.op), np.zeros(dx.shape), options).expected()
    inside = mean.gradient(dy) > 0
    assert dx[inside].sum() == dy.sum() and not dx[~inside].any(), f"{adapter}, {case}: gradient"
    assert (dx >= 0).all() and (dx % 1 == 0).all(), f"{adapter}, {case}: shared gradient"


def check(case, adapter, gradient=True):
    """Checks values, indices, types and, where there is one, the gradient."""
    if case.refusal is not None:
        return _check_refusal(case, adapter)
    label, wanted = f"{adapter}, {case}", case.expected()
    floating, selects = case.x.dtype.name in FLOATS, case.op.endswith(("max_pool", "min_pool"))
    dtype = case.x.dtype if floating or selects or case.op == "max_unpool" else np.dtype("float32")
    is_mean = "average" in case.op or case.op == "blur_pool"
    if is_mean and not floating and case.x.itemsize >= 4 and adapter.has_arrays:
        dtype = np.dtype("float64")
    allowed = 0
    if not selects and dtype.name in FLOATS:
        allowed = _allowance(case, dtype, case.expected(_magnitudes(case.x)).values)

    def check_results(y, *indices):
        assert y.dtype == dtype, f"{label}: type {y.dtype}, expected {dtype}"
        agree(f"{label}: values", y, wanted.values, allowed)
        if case.values is not None:
            agree(f"{label}: stated values", y, np.reshape(case.values, y.shape), allowed)
        assert len(indices) == case.options.get("return_indices", False), label
        for found in indices:
            assert found.dtype == np.int32, f"{label}: indices of type {found.dtype}"
            agree(f"{label}: indices", found, wanted.indices)
            if case.indices is not None:
                agree(f"{label}: stated indices", found, np.reshape(case.indices, y.shape))

    check_results(*adapter.call(case, case.x, *case.others))
    if not (gradient and floating and adapter.differentiable):
        return None
    dy = np.resize(1 if case.dy is None else case.dy, wanted.values.shape).astype(dtype)
    undecided = _undecided(case, wanted.values) if selects else np.False_
    if undecided.any():
        _check_that_one_cell_takes_it(case, adapter, undecided)
        dy = np.where(undecided, 0, dy).astype(dtype)
    results, dx = adapter.vjp(case, dy, case.x, *case.others)
    check_results(*results)
    assert dx.dtype == dtype, f"{label}: gradient of type {dx.dtype}"
    allowed = _allowance(case, dtype, _magnitudes(np.ma.getdata(wanted.gradient(_magnitudes(dy)))))
    agree(f"{label}: gradient", dx, wanted.gradient(dy), allowed)
    if case.gradient is not None and not undecided.any():
        agree(f"{label}: stated gradient", dx, np.reshape(case.gradient, dx.shape))
    return None
