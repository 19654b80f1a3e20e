"""Every framework and engine against the reference."""

import dataclasses

import numpy as np
import pytest

import keras_pooling
from tests import conformance
from tests.conformance import DTYPES, OPS, ROWS, Case, check, data, random_cases
from tests.frameworks import GRAPH, JAX, JIT, NUMPY, TENSORFLOW, TORCH, XLA


@pytest.mark.each_value(3, also="torch-numba-bfloat16-sum")
@pytest.mark.parametrize("case", ROWS, ids=lambda case: case.name)
def test_known_case(case, route):
    check(case, route)


@pytest.mark.each_value(1)
@pytest.mark.parametrize("op", OPS)
def test_random_cases(op, uncompiled):
    for case in random_cases(OPS.index(op), 24, ops=[op]):
        check(case, uncompiled)


@pytest.mark.parametrize(
    ("seed", "count", "adapter", "engine"),
    [
        (20, 14, GRAPH, "numba"),
        (21, 28, GRAPH, "portable"),
        (22, 14, XLA, "portable"),
        (23, 14, JIT, "numpy"),
        (24, 28, JIT, "numba"),
        (25, 14, JIT, "portable"),
        (26, 6, JAX, "numba"),
        (27, 2, JAX, "portable"),
    ],
    ids=str,
)
@pytest.mark.parametrize("half", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_random_cases_compiled(seed, count, adapter, engine, half):
    with keras_pooling.use_engine(engine):
        for case in random_cases(seed, count)[half * count // 2 :][: count // 2]:
            check(case, adapter)


@pytest.mark.each_value(2, also="torch-portable-uint16")
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("adapter", "engine"),
    [(adapter, engine) for adapter in (NUMPY, TENSORFLOW, TORCH) for engine in adapter.engines],
    ids=str,
)
def test_every_op_takes_every_type(adapter, engine, dtype):
    with keras_pooling.use_engine(engine):
        for case in random_cases(30 + DTYPES.index(dtype), 14, [dtype]):
            check(case, adapter)


@pytest.mark.each_value(1)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("adapter", "engine"), [(JIT, "auto"), (JIT, "portable"), (XLA, "auto")], ids=str
)
def test_compilers_take_every_type(adapter, engine, dtype):
    x = conformance.data(np.random.default_rng(0), (2, 21, 3), dtype)
    narrow = conformance.Case("max_pool", x, {"pool_size": 3, "return_indices": True})
    cases = [
        dataclasses.replace(narrow, op=op, options={"pool_size": size})
        for op, size in (("max_pool", 10), ("average_pool", 3))
    ]
    with keras_pooling.use_engine(engine):
        *results, indices = adapter.call(lambda x: [*(case(x) for case in cases), *narrow(x)], x)
    for case, y in zip([*cases, narrow], results, strict=True):
        rounds = case.op == "average_pool"
        name = "float32" if rounds and dtype not in conformance.FLOATS else dtype
        allowed = rounds and conformance.ROUNDING[name] * abs(x.astype(float)).max()
        assert y.dtype.name == name
        conformance.agree(case, y, case.expected().values, allowed)
    conformance.agree(narrow, indices, narrow.expected().indices)


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("fault", ["values", "gradient"])
def test_the_check_notices_a_small_fault(op, fault):
    class Faulty(conformance.Case):
        def __call__(self, x, *others):
            if fault == "values":
                return super().__call__(x * 1.001, *others)
            return super().__call__(x + (x - x.detach()) * 0.001, *others)

    (case,) = random_cases(0, 1, ops=[op])
    x = conformance.data(np.random.default_rng(0), case.x.shape, "float32", "distinct")
    with pytest.raises(AssertionError, match=f": {fault}: "):
        check(Faulty(op, x, case.options, others=case.others), TORCH)


@pytest.mark.each_value(1)
@pytest.mark.parametrize("layout", ["channels_last", "channels_first"])
@pytest.mark.parametrize(
    ("op", "options"), [("max_pool", {}), ("average_pool", {"divisor_override": 3})]
)
def test_wide_windows_taken_an_axis_at_a_time(route, layout, op, options):
    shape = (2, 22, 5, 3) if layout == "channels_last" else (2, 3, 22, 5)
    windows = {"pool_size": (21, 3), "strides": 1, "padding": "same", "data_format": layout}
    x = data(np.random.default_rng(0), shape, "float32", "special")
    check(Case(op, x, {**windows, **options}), route)
