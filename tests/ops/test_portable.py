"""The `portable` engine: which stock ops its programs hold, and that no gradient scatters."""

import functools
import itertools
import math
import re
from unittest import mock

import jax
import numpy as np
import pytest
import tensorflow as tf
import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.counts import tensorflow_graph
from benchmarks.counts.eager_torch import as_on_a_gpu
from keras_pooling import ops, use_engine
from keras_pooling.compat import torch_nn
from keras_pooling.ops.core.context import Context, Mode
from keras_pooling.ops.core.host import HOST
from keras_pooling.ops.geometry import sliding, tables, transposed
from tests.conformance import Case, agree, check, data, numpy_dtype
from tests.engines import stretches
from tests.frameworks import GRAPH, JIT, TORCH, XLA

X = data(np.random.default_rng(0), (2, 24, 22, 3), "float32")
SAME = {"padding": "same"}
REGULAR = [
    Case("max_pool", X, {"pool_size": 2}),
    Case("max_pool", X, {"pool_size": 3, "strides": 2, **SAME}),
    Case("max_pool", X, {"pool_size": 3, "strides": 1, "dilation_rate": 2, **SAME}),
    Case("max_pool", X, {"pool_size": (13, 11), "strides": (1, 4), **SAME}),
    Case("average_pool", X, {"pool_size": 3, "strides": 2, **SAME}),
    Case("average_pool", X, {"pool_size": 9, "strides": 2, "dilation_rate": (1, 2), **SAME}),
    Case("channel_max_pool", X, {"pool_size": 2, "strides": 1}),
    Case("blur_pool", X, {"strides": (2, 4)}),
    Case("lp_pool", X, {"pool_size": 3, "strides": 2, "p": 3, **SAME}),
]
FRACTIONAL = {"pooling_ratio": 1.5, "overlapping": True, "seed": 1}
IRREGULAR = [
    Case("fractional_max_pool", X, FRACTIONAL),
    Case("fractional_max_pool", X, {**FRACTIONAL, "per_sample": True, "return_indices": True}),
    Case("fractional_average_pool", X, {**FRACTIONAL, "per_sample": True}),
    Case("adaptive_max_pool", X, {"output_size": (2, 30)}),
    Case("adaptive_average_pool", X, {"output_size": (7, 2)}),
    Case("blur_pool", X, {"pool_size": 4}),
]
OVERLAPPING_IN_3D = [
    Case(op, X.reshape(2, 4, 6, 22, 3), {"pool_size": 3, "strides": 1})
    for op in ("max_pool", "average_pool")
]
STRETCHED = list(stretches.cases())


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def each(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.op)


def with_gradient(adapter, pool):
    def both(x, *others):
        def first(x):
            y = pool(x, *others)
            return [y[0] if isinstance(y, tuple) else y]

        (y,), dx = adapter.pull(first, x, first(x)[0] * 1)
        return y, dx

    return both


def lowered(adapter, pool, *others, x=X):
    """The instructions of the forward and backward pass, as (name, type) pairs."""
    both = with_gradient(adapter, pool)
    if adapter is XLA:
        text = XLA.compiled(both).experimental_get_compiler_ir(x, *others)("hlo")
    else:
        text = jax.jit(both).lower(x, *others).as_text("hlo")
    found = {(name, kind) for kind, name in re.findall(r"= (\w+)\[\S* ([a-z-]+)\(", text)}
    assert ("parameter", "f32") in found
    return found


@pytest.fixture(params=["xla", "jax", "jax without the kernels"])
def compiler(request):
    """The last is what a sharded or exported program gets: our rules, on stock ops."""
    if request.param == "jax without the kernels":
        sharded = Context("JAX", mode=Mode.COMPILED, distributed=True)
        with mock.patch("keras_pooling.ops.backends.jax.context.of_program", lambda _: sharded):
            jax.clear_caches()
            yield JIT
        jax.clear_caches()
    else:
        with use_engine("portable"):
            yield XLA if request.param == "xla" else JIT


@pytest.mark.each_value(1)
@each(REGULAR)
def test_regular_windows_are_slices_under_xla(case, compiler):
    names = {name for name, _ in lowered(compiler, case)}
    assert not names & {"gather", "scatter", "transpose", "custom-call"}
    check(case, compiler)


@pytest.mark.each_value(1)
@each(IRREGULAR)
def test_no_gradient_scatters_under_xla(case, compiler):
    assert ("scatter", "f32") not in lowered(compiler, case)
    check(case, compiler)


@pytest.mark.slow_except("xla-fractional_max|kernels-fractional_average")
@pytest.mark.each_value(1)
@pytest.mark.parametrize("op", [ops.fractional_max_pool, ops.fractional_average_pool])
def test_no_gradient_scatters_with_a_traced_seed(op, compiler):
    def pool(x, seed):
        return op(x, 1.5, overlapping=True, seed=seed)

    seed = np.array([1, 0], "int32")
    assert ("scatter", "f32") not in lowered(compiler, pool, compiler.tensor(seed))
    y, dx = compiler.call(with_gradient(compiler, pool), X, seed)
    agree("gradient", dx, Case(op.__name__, X, FRACTIONAL).expected().gradient(y), 1e-5)


@pytest.mark.each_value(1)
@each(STRETCHED[2:4] + STRETCHED[6:])
def test_no_gradient_scatters_with_a_traced_mask(case, compiler):
    kept, wanted = stretches.KEPT, case.expected()
    assert ("scatter", "f32") not in lowered(compiler, case, compiler.tensor(kept), x=case.x)
    dy = data(np.random.default_rng(1), wanted.values.shape, "float32")
    agree("gradient", compiler.vjp(case, dy, case.x, kept)[1], wanted.gradient(dy), 1e-5)


@pytest.mark.parametrize("op", ["adaptive_max_pool", "adaptive_average_pool"])
def test_windows_pile_up_in_every_way_on_stretches_of_every_length(op):
    x, kept = data(np.random.default_rng(0), (12, 12, 2), "float32"), np.tri(12, dtype=bool)
    for length in range(1, 27):
        pool = functools.partial(stretches.pool, op, kept=kept, output_size=length)
        dy = data(np.random.default_rng(length), (12, length, 2), "float32")
        with use_engine("portable"):
            _, dx = TORCH.vjp(pool, dy, x)
        for i in range(12):
            alone = Case(op, x[i : i + 1, : i + 1], {"output_size": length}).expected()
            agree("gradient", dx[i : i + 1, : i + 1], alone.gradient(dy[i : i + 1]), 1e-5)
        assert not dx[~kept].any()


def test_the_search_would_find_a_scatter(compiler):
    indices = compiler.tensor(np.zeros(X.shape, "int32"))
    assert ("scatter", "f32") in lowered(compiler, lambda x, i: ops.max_unpool(x, i, 30), indices)


def scatters_in(graph):
    whole = graph.as_graph_def()
    nodes = [*whole.node, *(node for part in whole.library.function for node in part.node_def)]
    return {node.op for node in nodes if re.search("Segment|Scatter", node.op)}


@pytest.mark.slow_except("^(max_pool1|average_pool1|lp_pool|fractional|adaptive|blur_pool1)")
@each(REGULAR + IRREGULAR + STRETCHED[2:4])
def test_no_gradient_of_two_orders_scatters_in_a_plain_tensorflow_graph(case):
    function = GRAPH.compiled(with_gradient(GRAPH, lambda x: with_gradient(GRAPH, case)(x)[1]))
    graph = function.get_concrete_function(case.x).graph
    kinds = {op.type for op in graph.get_operations()}
    assert len(kinds) > 3 and not scatters_in(graph)


WIDE = {"pool_size": (70, 2), "strides": (6, 1), "dilation_rate": (4, 3), **SAME}
DYNAMIC = tf.TensorSpec((None, None, None, 3))


@pytest.mark.each_value(1)
@pytest.mark.parametrize("op", ["max_pool", "average_pool"])
@pytest.mark.parametrize("adapter", [GRAPH, XLA], ids=str)
def test_no_gradient_of_wide_dilated_windows_scatters_at_dynamic_sizes(op, adapter):
    both = with_gradient(adapter, Case(op, X, WIDE))
    with use_engine("portable"):
        function = adapter.compiled(both).get_concrete_function(DYNAMIC)
    assert not scatters_in(function.graph)
    for shape in (2, 24, 22, 3), (1, 400, 4, 3):
        x = data(np.random.default_rng(0), shape, "float32")
        wanted, (_, dx) = Case(op, x, WIDE).expected(), function(tf.constant(x))
        agree("gradient", dx.numpy(), wanted.gradient(wanted.values), 1e-4)


@pytest.mark.each_value(1)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("adapter", [GRAPH, XLA], ids=str)
def test_no_gradient_of_compat_torch_scatters_at_dynamic_sizes(dtype, adapter):
    def pool(x, samples):
        return torch_nn.fractional_max_pool2d(x, (3, 2), None, 0.75, _random_samples=samples)

    rng, specs = np.random.default_rng(0), [tf.TensorSpec((2, 3, None, None), dtype)]
    with use_engine("portable"):
        both = adapter.compiled(with_gradient(adapter, pool))
        function = both.get_concrete_function(*specs, tf.TensorSpec((2, 3, 2)))
    assert not scatters_in(function.graph)
    for size in 9, 3000:  # bfloat16 rounds many of the longer axis's starts to one cell
        x, samples = data(rng, (2, 3, size, 4), dtype), rng.random((2, 3, 2), "float32")
        with use_engine("numpy"):
            _, wanted = TORCH.call(with_gradient(TORCH, pool), x, samples)
        agree("gradient", function(tf.constant(x), tf.constant(samples))[1].numpy(), wanted)


def test_the_windows_over_each_cell_at_a_dynamic_size():
    shapes = itertools.product((1, 2, 5), (1, 2, 3, 4), (1, 2, 6), ("valid", "same", "causal"))
    for (size, stride, dilation, padding), n in itertools.product(shapes, (25, 26, 31)):
        (axis,) = sliding.axes(HOST, sliding.rules(1, size, stride, padding, dilation), (n,))
        over = [[] for _ in range(n)]
        for i, (start, count, _) in enumerate(zip(*tables.host_table(axis))):
            for tap in range(count):
                over[start + tap * axis.dilation].append(i)
        first, count, _ = transposed.TransposedSliding(axis.rule, axis.period).table(
            HOST, axis.output_size, n
        )
        assert [[a + t * axis.period for t in range(c)] for a, c in zip(first, count)] == over


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


class Adding(TorchDispatchMode):
    """Notes the most terms, other than 0, that any scatter has added to one cell."""

    most = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = function.overloadpacket.__name__
        assert not re.match(r"index_put|reflection_pad\dd_backward", name)
        if name in ("index_add", "scatter_add"):
            x, dim, index, terms = args
            counts = function(torch.zeros_like(x), dim, index, (terms != 0).to(x.dtype))
            self.most = max(self.most, counts.max().item())
        if re.match(r"(_?adaptive|\w+pool3d).*backward", name):  # these may add atomically
            self.most = math.inf
        return function(*args, **kwargs or {})


@each(REGULAR + IRREGULAR + STRETCHED + OVERLAPPING_IN_3D)
def test_torchs_deterministic_mode_gets_gradients_whose_order_cannot_matter(case, deterministic):
    """A sum of two terms is the same in either order."""
    with use_engine("portable"), as_on_a_gpu(), Adding() as added:
        y, dx = TORCH.call(with_gradient(TORCH, case), case.x)
    agree("gradient", dx, case.expected().gradient(y), 1e-4)
    assert added.most <= 2


def test_the_count_of_terms_finds_a_scatter():
    indices = torch.zeros(X.shape, dtype=torch.int32)
    with use_engine("portable"), Adding() as added:
        ops.max_unpool(torch.tensor(X), indices, 30)
    assert added.most > 2


@pytest.mark.each_value(1)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_no_gradient_of_compat_torch_scatters_under_xla(dtype, compiler):
    samples = np.random.default_rng(0).random((2, 24, 2), "float32")
    samples[:, :2] = [[0], [1]]

    def pool(x, samples):
        return torch_nn.fractional_max_pool2d(x, (3, 2), (20, 2), _random_samples=samples)

    assert ("scatter", "f32") not in lowered(compiler, pool, compiler.tensor(samples))
    x = X.astype(numpy_dtype(dtype))
    with use_engine("numpy"):
        wanted = TORCH.call(with_gradient(TORCH, pool), x, samples)
    for found, expected in zip(compiler.call(with_gradient(compiler, pool), x, samples), wanted):
        agree("the result and its gradient", found, expected)


@pytest.mark.slow_except("^max_pool|fractional")
@pytest.mark.parametrize(
    ("op", "options"),
    [
        ("max_pool", {"pool_size": 3, "strides": 2, "dilation_rate": 2, **SAME}),
        slow("average_pool", {"pool_size": 300, "strides": 2, **SAME}),
        slow("max_pool", {"pool_size": 150, "strides": 3, "dilation_rate": 2, **SAME}),
        ("fractional_average_pool", {"output_size": 4, "overlapping": True, "seed": 1}),
        ("adaptive_max_pool", {"output_size": 13}),
    ],
)
def test_stock_ops_serve_many_sizes_in_one_torch_program(op, options):
    """It is what `torch.compile` gets on a GPU."""
    programs = []

    def noting(graph, _):
        programs.append(str(graph.graph))
        return make_boxed_func(graph)

    torch.compiler.reset()
    backend = aot_autograd(fw_compiler=noting)
    pool = torch.compile(
        lambda x: getattr(ops, op)(x, **options), dynamic=True, fullgraph=True, backend=backend
    )
    for size in 9, 12, 31:
        x = data(np.random.default_rng(size), (2, size, 3), "float32")
        wanted, tensor = Case(op, x, options).expected(), torch.tensor(x, requires_grad=True)
        with use_engine("portable"):
            y = pool(tensor)
            (dx,) = torch.autograd.grad(y, tensor, y)
        agree("values", y.detach().numpy(), wanted.values, 1e-5)
        agree("gradient", dx.numpy(), wanted.gradient(wanted.values), 1e-4)
    _, backward = programs
    assert not re.search("scatter_add|index_add|index_put", backward)


def functionalized(pool, x):
    return torch.func.functionalize(pool)


def symbolically_traced(pool, x):
    return torch.fx.symbolic_trace(lambda x: pool(x))


def recorded(pool, x):
    return make_fx(lambda x: pool(x))(x)


@each([REGULAR[1], REGULAR[4], REGULAR[8], IRREGULAR[0], IRREGULAR[4]])
@pytest.mark.parametrize("tool", [recorded, functionalized, symbolically_traced])
def test_the_tools_of_torch_give_a_function_that_pools_other_values(case, tool):
    """A kernel's result would be a constant of a recorded graph."""
    pool, wanted = tool(case, torch.tensor(X)), case.expected(-X)
    x = torch.tensor(-X, requires_grad=True)
    y = pool(x)
    agree("values", y.detach().numpy(), wanted.values, 1e-5)
    (dx,) = torch.autograd.grad(y, x, y)
    agree("gradient", dx.numpy(), wanted.gradient(wanted.values), 1e-4)


@each(REGULAR + IRREGULAR)
def test_a_tensorflow_graph_for_a_gpu_keeps_large_tensors_on_it(case):
    # The indices that a caller asks for are int32, which TensorFlow keeps on the host.
    options = {name: value for name, value in case.options.items() if name != "return_indices"}

    def on_host(pool):
        x = tf.TensorSpec((64, *X.shape[1:]))
        graph = GRAPH.compiled(with_gradient(GRAPH, pool)).get_concrete_function(x).graph
        plumbing = ("Const", "Placeholder", "Identity", "IdentityN")
        return {
            op.type
            for op in graph.get_operations()
            if op.type not in plumbing
            for x, is_there in zip([*op.inputs, *op.outputs], tensorflow_graph.on_host(op))
            if is_there and (x.shape.num_elements() or 0) > 1000
        }

    if case is IRREGULAR[1]:  # the search finds int32 indices where they are used
        assert "AddV2" in on_host(case)
    with tensorflow_graph.as_on_a_gpu():
        assert on_host(Case(case.op, X, options)) == set()
        check(case, GRAPH)
