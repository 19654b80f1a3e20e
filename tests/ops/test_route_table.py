"""`route`, by one table of cases and with no framework. It checks the manual's table too."""

import re
from pathlib import Path

import pytest

from keras_pooling.ops.core.context import Context, Mode
from keras_pooling.ops.core.host import HOST
from keras_pooling.ops.core.primitives import Primitive
from keras_pooling.ops.core.protocols import Route
from keras_pooling.ops.core.windows import Windows
from keras_pooling.ops.geometry import adaptive, fractional, sliding
from keras_pooling.ops.routing import Work, route


def work(primitive, size, stride=None, dtype="float32"):
    return Work(
        dtype, primitive, Windows(1, sliding.axes(HOST, sliding.rules(1, size, stride), (8,)))
    )


def at_a_symbolic_size(given, output_size=None):
    return given._replace(windows=given.windows.with_sizes([object(), output_size or object()]))


MAX, SMALL_MAX = work(Primitive.MAX, 3, 1), work(Primitive.MAX, 2)
NORM = work(Primitive.NORM, 2)
IN_2D = Work(
    "float32", Primitive.MAX, Windows(1, sliding.axes(HOST, sliding.rules(2, 2, 2), (8, 8)))
)
ADAPTIVE = Work("float32", Primitive.MAX, Windows(1, (adaptive.axis(HOST, 8, 3),)))
GLOBAL = Work("float32", Primitive.MAX, Windows(1, (adaptive.axis(HOST, 10**6, 1),)))
EVEN = fractional.even(HOST, fractional.target(1, 1.5, None, None), (8,), False)
FRACTIONAL = Work("float32", Primitive.MAX, Windows(1, EVEN.axes))
JAX, TF, TORCH = Context("JAX"), Context("TensorFlow"), Context("torch")
TRACER = JAX._replace(mode=Mode.COMPILED, provisional=True)
LOOP, GRAPH = TF._replace(mode=Mode.COMPILED), TF._replace(mode=Mode.EXPORTABLE)
BEHIND = JAX._replace(mode=Mode.COMPILED, convolution_channels=32)
COMPILE = TORCH._replace(mode=Mode.COMPILED, compiler="torch.compile")

# For each row of the manual, its calls and four answers: under "auto" on the CPU and on a GPU, and
# when that device's kernels are asked for by name. "-" is a refusal, and "later" is JAX's deferral.
DOCUMENTED = {
    "NumPy or CuPy array": ([(Context("NumPy"), MAX)], "numba cuda numba cuda"),
    "torch tensor, where torch has an op for the windows": (
        [
            *((TORCH, given) for given in (MAX, SMALL_MAX, IN_2D, ADAPTIVE, GLOBAL)),
            (TORCH, work(Primitive.SUM, 3, 2, dtype="bfloat16")),
            (TORCH._replace(deterministic=True, wants_gradient=True), IN_2D),
        ],
        "numba portable numba cuda",
    ),
    "Any other torch tensor": (
        [
            (TORCH, FRACTIONAL),
            (TORCH, work(Primitive.ARGMAX, 2)),
            (TORCH, work(Primitive.MAX, 2, dtype="int8")),
            (TORCH, MAX._replace(windows=MAX.windows._replace(smallest=True))),
            (TORCH, MAX._replace(windows=MAX.windows._replace(skip_nans=True))),
            (TORCH._replace(deterministic=True, wants_gradient=True), ADAPTIVE),
        ],
        "numba cuda numba cuda",
    ),
    "torch under `torch.compile`": (
        [
            (COMPILE, MAX),
            (COMPILE._replace(wants_gradient=True), SMALL_MAX),
            (COMPILE, work(Primitive.MAX, 2, dtype="int8")),
        ],
        "numba portable numba -",
    ),
    "The same, for windows that it fuses": (
        [
            (COMPILE, SMALL_MAX),
            (COMPILE, work(Primitive.MAX, 3, 2)),
            (COMPILE._replace(wants_gradient=True), work(Primitive.SUM, 2)),
        ],
        "portable portable numba -",
    ),
    "torch under other tracing, or export": (
        [(TORCH._replace(mode=Mode.EXPORTABLE), MAX)],
        "portable portable - -",
    ),
    "JAX array, eager or under `jit`": (
        [(JAX, MAX), (BEHIND, SMALL_MAX), (BEHIND._replace(convolution_channels=16), IN_2D)],
        "numba portable numba cuda",
    ),
    "The same, where XLA fuses it with a convolution": (
        [(BEHIND, IN_2D), (BEHIND, IN_2D._replace(primitive=Primitive.SUM))],
        "portable portable numba cuda",
    ),
    "JAX program that is sharded": (
        [(JAX._replace(distributed=True), MAX)],
        "portable portable - -",
    ),
    "JAX program that is exported, or has symbolic sizes": (
        [
            (JAX._replace(mode=Mode.EXPORTABLE), MAX),
            (TRACER._replace(mode=Mode.EXPORTABLE), MAX),
            (TRACER, at_a_symbolic_size(MAX)),
            (TRACER, at_a_symbolic_size(ADAPTIVE, 3)),
        ],
        "portable portable portable portable",
    ),
    "Eager TensorFlow tensor": ([(TF, MAX)], "numba portable numba cuda"),
    "TensorFlow graph: Keras's `fit`, `evaluate` or `predict`, or a layer with `training=True`": (
        [(LOOP, MAX), (GRAPH._replace(training=True), MAX)],
        "numba portable numba -",
    ),
    "The same under a distribution strategy": (
        [(LOOP._replace(distributed=True), MAX)],
        "portable portable numba -",
    ),
    "TensorFlow under XLA": ([(LOOP._replace(compiler="XLA"), MAX)], "portable portable - -"),
    "Any other TensorFlow graph": ([(GRAPH, MAX)], "portable portable numba -"),
    "A tensor with no values, such as torch's meta tensors": (
        [(TORCH._replace(holds_values=False), MAX)],
        "portable portable portable portable",
    ),
    "Lp pooling's 2-norm": ([(TORCH, NORM), (JAX, NORM)], "numba portable numba portable"),
}
CASES = DOCUMENTED | {
    "a norm under a transform, or its tangent": (
        [(TORCH._replace(transformed=True), NORM), (JAX, work(Primitive.NORM_TANGENT, 2))],
        "portable portable portable portable",
    ),
    "JAX before it lowers": (
        [(TRACER, MAX), (TRACER, at_a_symbolic_size(FRACTIONAL))],
        "later later later later",
    ),
    "a failed probe": (
        [(context._replace(obstacle="it moved"), MAX) for context in (TRACER, TF, TORCH)],
        "portable portable - -",
    ),
}


def all_work(*_):
    return None


def with_a_gpu(context):
    if context.framework == "TensorFlow" and context.mode is not Mode.EAGER:
        return context._replace(sees_accelerator=True)  # a graph has no device yet
    return context._replace(device="cuda")


def answer(context, given, requested, fallback=all_work):
    try:
        chosen = route(context, given, requested, fallback)
    except RuntimeError as error:
        assert f"The {requested!r} engine cannot serve" in str(error)
        return "-"
    return chosen.engine if chosen.final else "later"


@pytest.mark.parametrize("name", CASES)
def test_route(name):
    calls, wanted = CASES[name]
    for cpu, given in calls:
        gpu = with_a_gpu(cpu)
        asked = (cpu, "auto"), (gpu, "auto"), (cpu, "numba"), (gpu, "cuda")
        assert [answer(context, given, engine) for context, engine in asked] == wanted.split()
        assert answer(cpu, given, "portable") == "portable" or given.windows.static is False


def test_the_manual_has_the_same_table():
    page = (Path(__file__).parents[2] / "docs" / "engines.md").read_text("utf-8")
    table = page.partition("| Input | On the CPU")[2].partition("\n\n")[0]
    rows = [line.strip("| ").split(" | ") for line in table.splitlines()[2:]]
    found = {name: [re.search(r"\w+", cell)[0] for cell in cells] for name, *cells in rows}
    assert found == {
        name: wanted.replace("-", "raises").split() for name, (_, wanted) in DOCUMENTED.items()
    }


@pytest.mark.parametrize("device", ["ROCm", "tpu", "mps"])
def test_other_accelerators_get_stock_ops(device):
    context = TORCH._replace(device=device)
    assert route(context, MAX, "auto", all_work)[:2] == (
        "portable",
        f"there are no kernels for {device}",
    )
    with pytest.raises(RuntimeError, match="needs an NVIDIA GPU"):
        route(context, MAX, "cuda", all_work)


def test_an_engine_that_does_not_work_has_a_fallback_only_under_auto():
    def without_numba(engine, *_):
        return Route("numpy", "it is off") if engine == "numba" else None

    found = [answer(TORCH, MAX, name, without_numba) for name in ("auto", "numba", "numpy")]
    assert found == ["numpy", "-", "numpy"]
    assert answer(TORCH, NORM, "auto", without_numba) == "portable"
