"""Every op under each framework's other modes: traces, dynamic sizes, sharding, recomputation."""

import subprocess
import sys

import jax
import numpy as np
import pytest
import tensorflow as tf
import torch
from torch.utils.checkpoint import checkpoint

from keras_pooling import ops
from keras_pooling.compat import tf_nn
from tests.conformance import agree
from tests.frameworks import JAX, JIT, NUMPY, TORCH
from tests.ops.calls import OPTIONS, assert_right, case_of

each_op = pytest.mark.parametrize("op", OPTIONS)


def on_torch(function, case):
    x = torch.tensor(case.x, requires_grad=True)
    y = function(x)
    (y * y / 2).sum().backward()
    return y.detach(), x.grad


@each_op
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_a_torch_trace_is_right_or_refuses_at_other_sizes(op):
    traced = torch.jit.trace(case_of(op).__call__, torch.tensor(case_of(op).x), check_trace=False)
    assert_right(case_of(op), *on_torch(traced, case_of(op)))
    for sizes in (9, 6), (4, 12), (16, 12):
        other = case_of(op, *sizes)
        try:
            y = traced(torch.tensor(other.x))
        except RuntimeError:
            continue
        assert_right(other, y)


@pytest.mark.slow_except("^(max|lp|fractional_average|adaptive_max)_pool")
@each_op
@torch._dynamo.config.patch(cache_size_limit=4)
def test_one_torch_program_serves_many_sizes(op):
    torch.compiler.reset()
    options = OPTIONS[op]
    pool = torch.compile(
        lambda x: getattr(ops, op)(x, **options), dynamic=True, fullgraph=True, backend="aot_eager"
    )
    for height in range(9, 21):
        case = case_of(op, height, height + 2)
        assert_right(case, *on_torch(pool, case))


@pytest.mark.slow
def test_a_compiled_ratio_gives_the_length_of_float32_division():
    for ratio, rounding, half in (1.1, "floor", 0), (1.2, "floor", 0), (1.2, "nearest", 0.5):
        torch.compiler.reset()
        options = {"pooling_ratio": ratio, "rounding": rounding, "seed": 0}
        pool = torch.compile(
            lambda x, options=options: ops.fractional_max_pool(x, **options).shape[1],
            dynamic=True,
            backend="eager",
        )
        for n in range(10, 70):
            assert pool(torch.ones(2, n, 3)) == np.floor(np.float32(n) / np.float32(ratio) + half)


def test_python_ints_that_change_under_torch_compile():
    torch.compiler.reset()
    options = {"fullgraph": True, "backend": "aot_eager"}
    drawn = torch.compile(
        lambda x, step: ops.fractional_max_pool(x, 1.5, seed=(7, step)), **options
    )
    sized = torch.compile(lambda x, size: ops.max_pool(x, size, 2, "same"), **options)
    for step in range(12):
        case = case_of("fractional_max_pool", seed=(7, step), overlapping=False)
        assert_right(case, *on_torch(lambda x, step=step: drawn(x, step), case))
    for size in (2, 3, 4):
        case = case_of("max_pool", pool_size=size)
        assert_right(case, *on_torch(lambda x, size=size: sized(x, size), case))


@each_op
@pytest.mark.parametrize("reentrant", [False, True])
def test_torch_checkpoint(op, reentrant):
    case = case_of(op)
    assert_right(case, *on_torch(lambda x: checkpoint(case, x, use_reentrant=reentrant), case))


@pytest.mark.parametrize("op", [ops.fractional_max_pool, ops.fractional_average_pool])
@pytest.mark.parametrize("reentrant", [False, True])
def test_an_unseeded_draw_is_repeated_by_recomputation(op, reentrant):
    x = torch.randn(1, 13, 13, 2, dtype=torch.float64, requires_grad=True)
    y = checkpoint(lambda x: op(x, output_size=8), x, use_reentrant=reentrant)
    y.sum().backward()
    assert (x * x.grad).sum().item() == pytest.approx(y.sum().item())


@pytest.mark.parametrize(
    ("tensor", "seed"), [(torch.tensor, torch.manual_seed), (tf.constant, tf.random.set_seed)]
)
def test_an_unseeded_draw_comes_from_the_framework(tensor, seed):
    x = tensor(np.arange(50.0).reshape(1, 50, 1))

    def draws():
        seed(3)
        return [np.asarray(ops.fractional_max_pool(x, 1.5)).tobytes() for _ in range(2)]

    try:
        assert draws() == draws() and len(set(draws())) == 2
    finally:
        tf.random.set_seed(None)


@pytest.mark.parametrize("options", [{}, {"deterministic": True}], ids=str)
@pytest.mark.parametrize("tensor", [np.asarray, tf.constant])
def test_tf_nn_follows_the_global_seed_of_tensorflow(tensor, options):
    def draws():
        tf.random.set_seed(3)
        x = tensor(np.zeros((1, 50, 2, 1), "float32"))
        return [np.asarray(tf_nn.fractional_max_pool(x, 1.5, **options)[1]).tolist() for _ in "ab"]

    try:
        first, second = draws()
        assert draws() == [first, second] and first != second
    finally:
        tf.random.set_seed(None)


@each_op
def test_tensorflow_takes_a_gradient_of_unknown_rank_and_recomputes(op, engine):
    case = case_of(op)

    @tf.function(input_signature=[tf.TensorSpec(case.x.shape), tf.TensorSpec(None)])
    def gradient(x, dy):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = tf.recompute_grad(case.__call__)(x) if "max" in op else case(x)
        return y, tape.gradient(y, x, dy)

    assert_right(case, *gradient(case.x, case(case.x)))
    if engine != "portable" or "max" in op:  # what TensorFlow differentiates itself, it broadcasts
        with pytest.raises(tf.errors.InvalidArgumentError, match=r"(?i)shape"):
            gradient(case.x, case(case.x)[:, 1:])


@pytest.mark.each_value(1)
@each_op
@pytest.mark.parametrize("known", [True, False])
def test_a_session_gives_values_and_gradients(op, known):
    case = case_of(op)
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        x = tf.compat.v1.placeholder(tf.float32, case.x.shape if known else (None, None, None, 4))
        y = case(x)
        found = session.run([y, tf.convert_to_tensor(tf.gradients(y, x, y)[0])], {x: case.x})
    assert_right(case, *found)


def test_a_session_finds_winners_and_unpools():
    def unpooled(x):
        return ops.max_unpool(*ops.max_pool(x, 6, 2, "same", return_indices=True), (8, 6))

    images = case_of("max_pool").x
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        x = tf.compat.v1.placeholder(tf.float32, (None, None, None, 4))
        np.testing.assert_array_equal(session.run(unpooled(x), {x: images}), unpooled(images))


@pytest.mark.parametrize("pseudo_random", [False, True])
@pytest.mark.parametrize("folding", [False, True])
def test_seeded_tf_nn_in_a_session_follows_the_size(pseudo_random, folding):
    def pool(x):
        return tf_nn.fractional_max_pool(x, 1.4, pseudo_random, seed=5)

    config = tf.compat.v1.ConfigProto()
    config.graph_options.rewrite_options.constant_folding = 1 if folding else 2
    with tf.Graph().as_default(), tf.compat.v1.Session(config=config) as session:
        images = tf.compat.v1.placeholder(tf.float32, (None, None, None, 3))
        results, inputs = (
            pool(images),
            [np.random.default_rng(0).random((1, n, n + 1, 3), "f4") for n in (32, 45, 32)],
        )
        found = [session.run(tuple(results), {images: x}) for x in inputs]
    for x, parts in zip(inputs, found, strict=True):
        for part, wanted in zip(parts, pool(x), strict=True):
            np.testing.assert_array_equal(part, wanted)


@each_op
def test_jax_infers_shapes_at_unknown_sizes(op):
    shape = jax.export.symbolic_shape("batch, height, width, 4")
    found = jax.eval_shape(case_of(op).__call__, jax.ShapeDtypeStruct(shape, "float32"))
    assert found.shape[-1] == case_of(op)(case_of(op).x).shape[-1]


def test_jax_exports_poolings_in_a_row_at_unknown_sizes():
    def pool(x):
        return ops.blur_pool(ops.max_pool(ops.average_pool(x, 3, 1), 2, 1), (4, 5), (2, 3))

    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("2, height, width, 4"), "float32")
    x = case_of("max_pool", 9, 12).x
    agree("values", np.asarray(jax.export.export(jax.jit(pool))(spec).call(x)), pool(x), 1e-6)


def test_jax_refuses_to_export_what_needs_fixed_sizes():
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("2, height, 6, 4"), "float32")
    for op in "fractional_max_pool", "fractional_average_pool":
        with pytest.raises(ValueError, match="needs fixed spatial sizes"):
            jax.export.export(jax.jit(case_of(op).__call__))(x)


def test_jax_exports_adaptive_windows_whose_edges_overflow_int32():
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("1, steps, 1"), "float32")
    program = jax.export.export(jax.jit(lambda x: ops.adaptive_max_pool(x, 30_001)))(spec)
    for steps in (7, 100_003):
        x = np.random.default_rng(0).random((1, steps, 1), "float32")
        agree("values", np.asarray(program.call(x)), ops.adaptive_max_pool(x, 30_001))


@pytest.mark.parametrize("make", ["key", "PRNGKey"])
def test_jax_keys_are_seeds(make):
    x = np.arange(60, dtype="float32").reshape(1, 60, 1)
    keys = [getattr(jax.random, make)(0), *jax.random.split(getattr(jax.random, make)(0))]

    def pool(x, key):
        return ops.fractional_max_pool(x, 1.5, seed=key)

    eager = [np.asarray(pool(JAX.tensor(x), key)).tobytes() for key in keys]
    assert len(set(eager)) == 3
    assert [np.asarray(JIT.compiled(pool)(x, key)).tobytes() for key in keys] == eager
    assert [pool(x, key).tobytes() for key in keys] == eager


INTERRUPTED = """
import os, signal, threading, jax, numpy as np
from keras_pooling import ops
signal.signal(signal.SIGINT, signal.default_int_handler)
step = jax.jit(jax.grad(lambda x: ops.fractional_max_pool(x, 1.5, seed=0).sum()))
x = step(np.ones((1, 16, 16, 8), "float32"))
for turn in range(16):
    try:
        threading.Timer(0.01 + turn / 997, os.kill, (os.getpid(), signal.SIGINT)).start()
        while True:
            step(x).block_until_ready()
    except KeyboardInterrupt:
        print("interrupted")
"""


def test_an_interrupt_in_a_jitted_step_stays_one():
    said = subprocess.check_output([sys.executable, "-c", INTERRUPTED], text=True, timeout=120)
    assert said.split() == ["interrupted"] * 16


def test_an_exponent_that_wants_a_gradient_is_refused():
    x = case_of("lp_pool").x
    variable, parameter = tf.Variable(3.0), torch.tensor(3.0, requires_grad=True)
    with tf.GradientTape(), pytest.raises(TypeError, match="`p` gets no gradient"):
        ops.lp_pool(tf.constant(x), 2, p=variable)
    with pytest.raises(TypeError, match="`p` gets no gradient"):
        ops.lp_pool(torch.tensor(x), 2, p=parameter)
    with pytest.raises(ValueError, match="`p` must be a number"):
        jax.grad(lambda p: ops.lp_pool(JAX.tensor(x), 2, p=p).sum())(3.0)
    with torch.no_grad():
        for p in variable, parameter:
            np.testing.assert_array_equal(ops.lp_pool(x, 2, p=p), ops.lp_pool(x, 2, p=3))


@pytest.mark.parametrize("adapter", [NUMPY, TORCH], ids=str)
@pytest.mark.parametrize(
    ("op", "typed", "clean"),
    [
        ("max_pool", {"data_format": None}, {}),
        (
            "max_pool",
            {"padding": 0, "ceil_mode": np.array(True)},
            {"padding": 0, "ceil_mode": True},
        ),
        ("max_pool", {"propagate_nans": torch.tensor(False)}, {"propagate_nans": False}),
        ("adaptive_average_pool", {"output_size": (None, 3)}, {"output_size": (8, 3)}),
        ("fractional_max_pool", {"seed": np.float64(3)}, {"seed": 3}),
        ("fractional_max_pool", {"seed": (np.float32(3), np.array(2))}, {"seed": (3, 2)}),
    ],
)
def test_arguments_as_people_write_them(adapter, op, typed, clean):
    case = case_of(op, **typed)
    assert_right(case_of(op, **clean), *adapter.call(case, case.x))
