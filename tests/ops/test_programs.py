"""Compiled programs: they reach the kernels with no Python, or else hold the right stock ops."""

import functools
import itertools
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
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

from keras_pooling import ops, use_engine
from keras_pooling.compat import torch_nn
from keras_pooling.ops import adaptive
from keras_pooling.ops.core.host import HOST
from keras_pooling.ops.engines import numba
from keras_pooling.ops.engines.numba.runtime import plan_directory, planning
from keras_pooling.ops.geometry import sampler, sliding, tables, transposed
from tests import spies
from tests.conformance import Case, agree, check, data, numpy_dtype
from tests.engines import stretches
from tests.frameworks import GRAPH, JIT, NUMPY, TENSORFLOW, TORCH, XLA, Torch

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
LISTED = [
    Case("fractional_max_pool", X, FRACTIONAL),
    Case("fractional_max_pool", X, {**FRACTIONAL, "per_sample": True, "return_indices": True}),
    Case("fractional_average_pool", X, {**FRACTIONAL, "per_sample": True}),
    Case("adaptive_max_pool", X, {"output_size": (2, 30)}),
    Case("adaptive_average_pool", X, {"output_size": (7, 2)}),
    Case("blur_pool", X, {"pool_size": 4}),
]
STRETCHED = list(stretches.cases())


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
        with mock.patch("keras_pooling.ops.backends.jax.buffers.has_kernel", lambda *_: False):
            jax.clear_caches()
            yield JIT
        jax.clear_caches()
    else:
        with use_engine("portable"):
            yield XLA if request.param == "xla" else JIT


@each(REGULAR)
def test_regular_windows_are_slices_under_xla(case, compiler):
    names = {name for name, _ in lowered(compiler, case)}
    assert not names & {"gather", "scatter", "transpose", "custom-call"}
    check(case, compiler)


@each(LISTED)
def test_no_gradient_scatters_under_xla(case, compiler):
    assert ("scatter", "f32") not in lowered(compiler, case)
    check(case, compiler)


@pytest.mark.parametrize("op", [ops.fractional_max_pool, ops.fractional_average_pool])
def test_nor_does_it_with_a_traced_seed(op, compiler):
    def pool(x, seed):
        return op(x, 1.5, overlapping=True, seed=seed)

    seed = np.array([1, 0], "int32")
    assert ("scatter", "f32") not in lowered(compiler, pool, compiler.tensor(seed))
    y, dx = compiler.call(with_gradient(compiler, pool), X, seed)
    agree("gradient", dx, Case(op.__name__, X, FRACTIONAL).expected().gradient(y), 1e-5)


@each(STRETCHED[2:4] + STRETCHED[6:])
def test_nor_does_it_with_a_traced_mask(case, compiler):
    kept, wanted = stretches.KEPT, case.expected()
    assert ("scatter", "f32") not in lowered(compiler, case, compiler.tensor(kept), x=case.x)
    dy = data(np.random.default_rng(1), wanted.values.shape, "float32")
    agree("gradient", compiler.vjp(case, dy, case.x, kept)[1], wanted.gradient(dy), 1e-5)


@pytest.mark.parametrize("op", ["adaptive_max_pool", "adaptive_average_pool"])
def test_windows_pile_up_in_every_way_on_stretches_of_every_length(op):
    x, kept = data(np.random.default_rng(0), (12, 12, 2), "float32"), np.tri(12, dtype=bool)
    for length in range(1, 27):
        windows = adaptive.stretch_windows(kept, length)
        pool = functools.partial(
            adaptive.stretch_pool, windows=windows, selects="max" in op, data_format="channels_last"
        )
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


@each(REGULAR + LISTED + STRETCHED[2:4])
def test_no_gradient_of_two_orders_scatters_in_a_plain_tensorflow_graph(case):
    function = GRAPH.compiled(with_gradient(GRAPH, lambda x: with_gradient(GRAPH, case)(x)[1]))
    graph = function.get_concrete_function(case.x).graph
    kinds = {op.type for op in graph.get_operations()}
    assert len(kinds) > 3 and not scatters_in(graph)


WIDE = {"pool_size": (70, 2), "strides": (6, 1), "dilation_rate": (4, 3), **SAME}
OPEN = tf.TensorSpec((None, None, None, 3))


@pytest.mark.parametrize("op", ["max_pool", "average_pool"])
@pytest.mark.parametrize("adapter", [GRAPH, XLA], ids=str)
def test_nor_does_that_of_wide_dilated_windows_at_open_sizes(op, adapter):
    both = with_gradient(adapter, Case(op, X, WIDE))
    with use_engine("portable"):
        function = adapter.compiled(both).get_concrete_function(OPEN)
    assert not scatters_in(function.graph)
    for shape in (2, 24, 22, 3), (1, 400, 4, 3):
        x = data(np.random.default_rng(0), shape, "float32")
        wanted, (_, dx) = Case(op, x, WIDE).expected(), function(tf.constant(x))
        agree("gradient", dx.numpy(), wanted.gradient(wanted.values), 1e-4)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("adapter", [GRAPH, XLA], ids=str)
def test_nor_does_that_of_the_fractional_pooling_of_torch_at_open_sizes(dtype, adapter):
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


def test_the_windows_over_each_cell_of_an_open_axis():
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


class Noting(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.names.add(function.__name__)
        return function(*args, **kwargs or {})


@each(REGULAR + LISTED + STRETCHED)
def test_no_gradient_scatters_on_torch(case):
    on_a_device = mock.patch.object(torch.Tensor, "is_cpu", False)
    with use_engine("portable"), on_a_device, Noting() as noted:
        y, dx = TORCH.call(with_gradient(TORCH, case), case.x)
    agree("gradient", dx, case.expected().gradient(y), 1e-4)
    scatters = r"scatter|index_(add|put)|reflection_pad\dd_backward"
    assert noted.names and not any(re.match(scatters, name) for name in noted.names)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_nor_does_that_of_the_fractional_pooling_of_torch(dtype, compiler):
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


@pytest.mark.parametrize(
    ("op", "options"),
    [
        ("max_pool", {"pool_size": 3, "strides": 2, "dilation_rate": 2, **SAME}),
        ("average_pool", {"pool_size": 300, "strides": 2, **SAME}),
        ("max_pool", {"pool_size": 150, "strides": 3, "dilation_rate": 2, **SAME}),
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


def test_make_fx_gets_stock_ops():
    graph = make_fx(lambda x: ops.max_pool(x, 2))(torch.tensor(X)).graph
    assert "keras_pooling" not in str(graph)


def fractional(x, seed):
    return ops.fractional_max_pool(x, 1.5, overlapping=True, seed=seed)


@pytest.mark.parametrize("adapter", [GRAPH, JIT], ids=str)
def test_a_warm_call_runs_no_python_and_draws_for_itself(adapter):
    function, x = adapter.compiled(with_gradient(adapter, fractional)), adapter.tensor(X)
    wanted = [
        Case("fractional_max_pool", X, {**FRACTIONAL, "seed": (4, i)}).expected() for i in (1, 2)
    ]
    with use_engine("numba"), mock.patch.object(sampler, "draw", None):
        np.asarray(function(x, adapter.tensor(np.array([4, 0], "int32")))[1])
        with (
            mock.patch.object(plan_directory, "_planned", None),
            mock.patch.object(numba, "run", None),
        ):
            for draw, result in enumerate(wanted, 1):
                y, dx = function(x, adapter.tensor(np.array([4, draw], "int32")))
                agree("values", np.asarray(y), result.values)
                agree("gradient", np.asarray(dx), result.gradient(result.values))


@pytest.mark.parametrize("pseudo_random", [False, True])
def test_the_kernels_draw_the_edges_of_the_sampler(pseudo_random):
    rng = np.random.default_rng(0)
    for n in [*range(1, 40), 1000, 70_001]:
        for m in {1, n, *rng.integers(1, n + 1, 6).tolist()}:
            options = {"pseudo_random": pseudo_random, "seed": rng.integers(0, 2**31, 2)}
            (edges,) = ops.fractional_boundaries(n, m, **options)
            cells = np.arange(n, dtype="float32").reshape(1, n, 1)
            with use_engine("numba"):
                last = ops.fractional_max_pool(cells, output_size=m, **options)
            np.testing.assert_array_equal(last.ravel() + 1, edges[1:])


def open_graph():
    with use_engine("numba"):
        function = tf.function(lambda x: ops.max_pool(x, 3, 2, "same"))
        return function.get_concrete_function(tf.TensorSpec((None, None, 4)))


def test_plans_come_and_go_while_threads_use_them(monkeypatch):
    monkeypatch.setattr(plan_directory, "MOST_PLANS", 3)
    monkeypatch.setattr(planning, "plan", planning.Plan)  # so that the directory alone keeps them
    function = open_graph()

    def work(number):
        x = data(np.random.default_rng(number), (1, 20 + number % 17, 4), "float32")
        with use_engine("numpy"):
            return np.array_equal(function(x), ops.max_pool(x, 3, 2, "same"))

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(300))) == [True] * 300
    function(np.ones((1, 99, 4), "float32"))
    assert len(plan_directory._entries) == 3 and len(plan_directory._retired) <= 2


@pytest.mark.parametrize("adapter", [GRAPH, JIT], ids=str)
def test_a_plan_that_cannot_be_made_is_an_error_of_the_framework(adapter):
    function, x = adapter.compiled(REGULAR[0]), adapter.tensor(X)
    with use_engine("numba"):
        np.asarray(function(x))
    spies.forget_plans()
    broken = mock.patch.object(planning, "plan", side_effect=OSError("no room"))
    with broken, pytest.raises((tf.errors.OpError, ValueError, RuntimeError), match="no room"):
        np.asarray(function(x))
    agree("values", np.asarray(function(x)), REGULAR[0].expected().values)


def test_a_graph_traced_without_a_tape_can_be_differentiated():
    with use_engine("numba"):
        pool = GRAPH.compiled(REGULAR[1]).get_concrete_function(tf.TensorSpec(X.shape))
    result = REGULAR[1].expected()
    _, dx = TENSORFLOW.vjp(pool, result.values.astype("float32"), X)
    agree("gradient", dx, result.gradient(result.values))


CACHED = """
import sys, jax, numpy as np
from keras_pooling import ops
jax.config.update("jax_compilation_cache_dir", sys.argv[1])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
x = np.array([1, 5, 3, 2], "float32").reshape(1, 4, 1)
pool = jax.jit(jax.grad(lambda x: ops.max_pool(x, 2).sum()))
assert "keras_pooling" in pool.lower(x).as_text()
hits = []
jax.monitoring.register_event_listener(lambda event, **_: hits.append(event))
print(np.asarray(pool(x)).ravel().tolist(), hits.count("/jax/compilation_cache/cache_hits"))
"""


def test_jax_finds_a_program_in_its_persistent_cache(tmp_path):
    command, env = [sys.executable, "-c", CACHED, tmp_path], {**os.environ, "XLA_FLAGS": ""}
    said = [subprocess.check_output(command, env=env, text=True).strip() for _ in range(2)]
    assert said == ["[0.0, 1.0, 1.0, 0.0] 0", "[0.0, 1.0, 1.0, 0.0] 1"]


class FirstOrder(Torch):
    def pull(self, function, x, dy):
        results = function(x.requires_grad_())
        return results, torch.autograd.grad(results[0], x, dy)[0]


@pytest.mark.parametrize(
    ("adapter", "scale", "shape"),
    [
        (NUMPY, 1e30, (16, 7, 8, 3)),
        (FirstOrder(), 1e-30, (2, 11, 10, 24)),
        (FirstOrder(), 1e30, (1, 4, 1200, 1)),
        (GRAPH, 1e30, (2, 11, 10, 24)),
        (JIT, 1e-30, (16, 7, 8, 3)),
    ],
    ids=str,
)
def test_the_fused_norm(adapter, scale, shape):
    x = data(np.random.default_rng(0), shape, "float32", "special") * np.float32(scale)
    x[:, :4, :4] = 0
    noted = []
    with use_engine("numba"), spies.kernel_runs(lambda primitive: noted.append(primitive.name)):
        for size, stride in (2, 2), (3, 2), (9, 1):
            options = {"pool_size": size, "strides": stride, **SAME}
            check(Case("lp_pool", x, options, dy=np.arange(-8, 9) / 4), adapter)
    assert set(noted) == ({"NORM", "NORM_GRADIENT"} if adapter.differentiable else {"NORM"})


def in_host_memory(op):
    """The op's large tensors that TensorFlow's GPU kernel for it keeps on the host."""
    from tensorflow.python.framework import kernels

    def fits(kernel):
        allowed = ((c.name, c.allowed_values.list.type) for c in kernel.constraint)
        return all(op.node_def.attr[name].type in types for name, types in allowed)

    found = kernels.get_registered_kernels_for_op(op.type).kernel
    found = [k for k in found if k.device_type in ("GPU", "DEFAULT") and fits(k)]
    names = [arg.name for arg in (*op.op_def.input_arg, *op.op_def.output_arg)]
    tensors = [*op.inputs, *op.outputs]
    names = names if len(names) == len(tensors) else names[:1] * len(tensors)
    large = {name for name, x in zip(names, tensors) if (x.shape.num_elements() or 0) > 1000}
    return large & set(found[0].host_memory_arg) if found else large


@each(REGULAR + LISTED)
def test_a_tensorflow_graph_for_a_gpu_keeps_large_tensors_on_it(case, monkeypatch):
    # The indices that a caller asks for are int32, which TensorFlow keeps on the host.
    options = {name: value for name, value in case.options.items() if name != "return_indices"}
    pool = Case(case.op, X, options)

    def on_host():
        x = tf.TensorSpec((64, *X.shape[1:]))
        graph = GRAPH.compiled(with_gradient(GRAPH, pool)).get_concrete_function(x).graph
        plumbing = ("Const", "Placeholder", "Identity", "IdentityN", "If", "StatelessIf")
        return {
            op.type
            for op in graph.get_operations()
            if op.type not in plumbing and in_host_memory(op)
        }

    if case is LISTED[0]:  # the search finds int32 labels where they are used
        assert "AddV2" in on_host()
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda kind: ["GPU"] * (kind == "GPU"))
    assert on_host() == set()
    check(case, GRAPH)
