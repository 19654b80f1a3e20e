"""Which engine serves a call on each framework: `use_engine`, `explain`, probes and the log."""

import logging
import sys

import jax
import numpy as np
import pytest
import tensorflow as tf
import torch

import keras_pooling
from keras_pooling import explain, ops, use_engine
from keras_pooling.ops import engines
from keras_pooling.ops.backends.jax import native as jax_native
from keras_pooling.ops.backends.tensorflow import context as tensorflow_context
from keras_pooling.ops.backends.tensorflow import native as tensorflow_native
from keras_pooling.ops.core import probing
from tests import spies
from tests.conformance import Case, check, signal
from tests.frameworks import ADAPTERS, EAGER, GRAPH, JAX, JIT, NUMPY, ROUTES, TENSORFLOW, TORCH, XLA

X = signal([1, 5, 3, 2])
CASE = Case("max_pool", X, {"pool_size": 2})


@pytest.fixture
def kernel_calls(monkeypatch):
    calls = []

    def run(*args, real=engines.load("numpy").run):  # noqa: B008
        calls.append("numpy")
        return real(*args)

    monkeypatch.setattr(engines.load("numpy"), "run", run)
    with spies.kernel_runs(lambda _: calls.append("numba")):
        yield calls


@pytest.mark.parametrize(("adapter", "name"), [*ROUTES, *((a, "auto") for a in ADAPTERS)], ids=str)
def test_explain_names_the_engine_that_runs(adapter, name, kernel_calls):
    lines = []

    def pool(x):
        lines.append(explain(x))
        return CASE(x)

    with use_engine(name):
        adapter.call(pool, X)
    if name == "auto":
        name = "portable" if adapter in (GRAPH, XLA) else "numba"
    (line,) = lines
    assert line.startswith(f"{name}: ")
    assert "because" in line
    assert "\n" not in line
    assert kernel_calls == [name] * (name != "portable")


@pytest.mark.parametrize("adapter", [TENSORFLOW, JAX, TORCH], ids=str)
def test_a_gradient_runs_on_the_engine_of_its_forward_pass(adapter, kernel_calls):
    def pool(x):
        with use_engine("numpy"):
            return CASE(x)

    adapter.vjp(pool, signal([1, 1]), X)
    assert kernel_calls == ["numpy", "numpy"]


def test_a_compiled_function_keeps_its_engine(kernel_calls):
    pool = JIT.compiled(CASE)
    for name in ("numpy", "numba"):
        with use_engine(name):
            pool(X).block_until_ready()
    assert kernel_calls == ["numpy", "numpy"]


def chosen():
    return explain(X).split(":")[0]


def test_choices_nest_and_end_with_an_error_too():
    with use_engine("NumPy"):
        with pytest.raises(ValueError, match="pool_size"), use_engine("portable"):
            assert chosen() == "portable"
            ops.max_pool(X, 0)
        assert chosen() == "numpy"
    assert chosen() == "numba"


def test_the_variable_sets_the_default(monkeypatch):
    monkeypatch.setenv("KERAS_POOLING_ENGINE", "numpy")
    assert chosen() == "numpy"
    with use_engine("auto"):
        assert chosen() == "numba"
    monkeypatch.setenv("KERAS_POOLING_ENGINE", "")
    assert chosen() == "numba"
    monkeypatch.setenv("KERAS_POOLING_ENGINE", "fast")
    with pytest.raises(ValueError, match="Received: KERAS_POOLING_ENGINE='fast'"):
        CASE(X)


@pytest.mark.parametrize("name", ["fast", "", None, 1])
def test_an_unknown_name_is_refused_at_once(name):
    with pytest.raises(ValueError, match="must be one of 'auto', 'numpy', 'numba', 'cuda'"):
        keras_pooling.use_engine(name)


@pytest.mark.parametrize(
    ("adapter", "name", "reason"),
    [*((a, "cuda", "NVIDIA GPU") for a in (*EAGER, GRAPH, JIT)), (XLA, "numba", "XLA")],
    ids=str,
)
def test_a_named_engine_that_cannot_serve_says_why(adapter, name, reason):
    with use_engine(name), pytest.raises(RuntimeError, match=f"'{name}' engine cannot .*{reason}"):
        adapter.call(CASE, X)


def test_portable_on_numpy_arrays():
    with use_engine("portable"):
        check(CASE, NUMPY)


def test_meta_tensors_get_their_shape_whatever_the_engine(engine):
    y = ops.fractional_max_pool(torch.empty((2, 9, 9, 3), device="meta"), 1.5, seed=0)
    assert (y.shape, y.device.type) == ((2, 6, 6, 3), "meta")


@pytest.fixture
def probed_anew():
    probing.obstacle.cache_clear()
    yield
    probing.obstacle.cache_clear()


@pytest.mark.parametrize(
    ("adapter", "owner", "name"),
    [
        (TORCH, torch._C, "_get_dispatch_mode"),
        (TORCH, torch._C._functorch, "is_legacy_batchedtensor"),
        (TENSORFLOW, tf.experimental.dlpack, "from_dlpack"),
        (GRAPH, tf.__internal__, "get_enclosing_xla_context"),
        (XLA, tf.__internal__, "get_enclosing_xla_context"),
        (JAX, jax.interpreters.batching, "primitive_batchers"),
        (JIT, jax.interpreters.mlir, "lower_fun"),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_a_missing_private_api_costs_one_warning_and_the_kernels(
    adapter, owner, name, monkeypatch, kernel_calls, probed_anew
):
    monkeypatch.delattr(owner, name)
    with pytest.warns(UserWarning, match="falls back to stock ops") as caught:
        check(CASE, adapter)
        check(Case("fractional_average_pool", X, {"pooling_ratio": 1.3, "seed": 0}), adapter)
    assert sum("falls back" in str(warning.message) for warning in caught) == 1
    with use_engine("numba"), pytest.raises(RuntimeError, match=f"cannot serve .*{name}"):
        adapter.call(CASE, X)
    assert kernel_calls == []


def test_jax_falls_back_with_a_warning_if_its_callback_has_moved(
    monkeypatch, kernel_calls, probed_anew
):
    monkeypatch.setitem(sys.modules, "jax.experimental.buffer_callback", None)
    jax.clear_caches()
    with pytest.warns(UserWarning, match="falls back to stock ops"):
        check(CASE, JIT)
    assert kernel_calls == []
    jax.clear_caches()


@pytest.mark.parametrize(
    ("adapter", "owner", "name"),
    [
        (JIT, jax_native, "register"),
        (GRAPH, tensorflow_native, "register"),
        (JAX, jax.interpreters.mlir, "register_lowering"),
        (TORCH, torch._C, "_get_dispatch_mode"),
    ],
    ids=["XLA's handler", "TensorFlow's op", "JAX", "torch"],
)
def test_a_probe_that_fails_in_any_way_costs_one_warning(
    adapter, owner, name, monkeypatch, kernel_calls, probed_anew
):
    monkeypatch.setattr(owner, name, lambda *_: 1 / 0)
    with tensorflow_context.training_step(), pytest.warns(UserWarning, match="Zero") as caught:
        check(CASE, adapter)
        check(Case("average_pool", X, {"pool_size": 3}), adapter)
    assert sum("falls back" in str(warning.message) for warning in caught) == 1
    assert kernel_calls == []


def test_numba_that_does_not_import_costs_one_warning(monkeypatch, probed_anew):
    def load(name, real=engines.load):
        if name == "numba":
            raise ImportError("Numba needs an older NumPy")
        return real(name)

    monkeypatch.setattr(engines, "load", load)
    with pytest.warns(UserWarning, match="older NumPy"):
        check(CASE, NUMPY)
    assert chosen() == "portable"


def test_eager_tensorflow_needs_no_c_api(monkeypatch, kernel_calls, probed_anew):
    monkeypatch.setattr(tensorflow_native.unstable, "c_api", lambda: 1 / 0)
    TENSORFLOW.call(CASE, X)
    assert kernel_calls == ["numba"]


@pytest.mark.filterwarnings("error")
def test_a_tpu_host_gets_stock_ops_with_no_warning(monkeypatch, probed_anew):
    def lower(traced, lowering_platforms=("tpu",), real=jax.stages.Traced.lower, **options):
        return real(traced, lowering_platforms=lowering_platforms or ("tpu",), **options)

    monkeypatch.setattr(jax.stages.Traced, "lower", lower)
    program = jax.jit(jax.grad(lambda x: CASE(x).sum())).trace(X).lower().as_text()
    assert "select" in program and "custom_call" not in program


@pytest.fixture
def logged(caplog):
    """The engines that the log has named."""
    caplog.set_level(logging.DEBUG, "keras_pooling")
    return lambda: [
        r.getMessage().split(":")[0] for r in caplog.records if r.name == "keras_pooling"
    ]


@pytest.mark.parametrize("adapter", ADAPTERS, ids=str)
def test_the_log_names_the_engine_that_runs(adapter, logged, kernel_calls):
    adapter.call(CASE, X)
    assert logged() == (kernel_calls or ["portable"])


def test_the_log_knows_what_explain_cannot(logged):
    lines = []

    def pool(x):
        lines.append(explain(x))
        return ops.max_pool(x, 2)

    jax.export.export(jax.jit(pool))(X)
    torch.compiler.reset()
    torch.compile(pool, backend="aot_eager", fullgraph=True)(torch.tensor(X))
    assert set(logged()) == {"portable"}
    assert [line.split(":")[0] for line in lines] == ["numba", "numba"]
    assert "or is exported" in lines[0] and "fuse" in lines[1]


def test_the_name_of_a_users_function_decides_nothing(kernel_calls):
    def to_onnx():
        return JIT.call(CASE, X)

    def export_onnx():
        volume = tf.TensorSpec((1, 4, 4, 4, 1))
        graph = tf.function(lambda x: ops.average_pool(x, 2)).get_concrete_function(volume).graph
        return {op.type for op in graph.get_operations()}

    with use_engine("numba"):
        to_onnx()
    assert kernel_calls == ["numba"]
    assert "AvgPool" in export_onnx()  # and not `AvgPool3D`, which LiteRT lacks


def test_xla_refuses_a_graph_that_holds_a_kernel_with_the_remedy():
    def compiled_after_a_plain_call():
        pool = tf.function(lambda x: CASE(x))
        with tensorflow_context.training_step():
            pool(X)
        return tf.function(lambda x: pool(x), jit_compile=True)(X)

    with pytest.raises(tf.errors.InvalidArgumentError, match=r"Trace_.*use_engine_portable"):
        compiled_after_a_plain_call()
    with use_engine("portable"):
        assert np.ravel(compiled_after_a_plain_call()).tolist() == [5, 3]


def test_autograph_leaves_the_ops_alone(monkeypatch):
    monkeypatch.setenv("AUTOGRAPH_STRICT_CONVERSION", "1")

    @tf.function
    def pool(x):
        with use_engine("portable"):
            return ops.max_pool(x, 2, padding="same"), explain(x)

    y, line = pool(X)
    assert np.ravel(y).tolist() == [5, 3]
    assert line.numpy().startswith(b"portable")
