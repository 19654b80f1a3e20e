"""The tests that run on the mock GPUs. `test_cuda.py` starts them in a process of their own.

torch, JAX and TensorFlow keep their tensors on the CPU, and are only told that it is a GPU.
"""

import gc
import types
from unittest import mock

from tests.engines import device  # isort: skip

import cupy
import jax
import numpy as np
import pytest
import tensorflow as tf
import torch

from keras_pooling import explain, ops, use_engine
from keras_pooling.ops import routing
from keras_pooling.ops.backends import jax as jax_backend
from keras_pooling.ops.backends import tensorflow as tensorflow_backend
from keras_pooling.ops.backends import torch as torch_backend
from keras_pooling.ops.core import caching
from keras_pooling.ops.engines import cuda
from keras_pooling.ops.engines.cuda import driver
from tests import conformance, frameworks
from tests.conformance import Case, agree, check, data
from tests.engines.adapter import Engine
from tests.ops import test_route_table

state = device.state
X = data(np.random.default_rng(0), (2, 9, 8, 4), "float32")
FRACTIONAL = {"pooling_ratio": 1.4, "overlapping": True}
EVERY_OP = [
    Case("max_pool", X, {"pool_size": 3, "strides": 2, "padding": "same"}),
    Case("average_pool", X, {"pool_size": 2}),
    Case("fractional_max_pool", X, {**FRACTIONAL, "seed": 1, "per_sample": True}),
    Case("fractional_average_pool", X, {"boundaries": [[0, 4, 9], [0, 2, 8]]}),
    Case("adaptive_max_pool", X, {"output_size": 3, "return_indices": True}),
    Case("adaptive_average_pool", X, {"output_size": 4}),
    Case("channel_max_pool", X, {"pool_size": 2}),
    Case("channel_average_pool", X, {"pool_size": 2}),
    Case("max_unpool", X, {"output_size": 9}, others=(abs(X * 20).astype("int32"),)),
]
# CuPy's own kernels cannot run here, and Lp pooling and replicated padding use them.
CASES = [
    *(case for case in conformance.ROWS if case.op != "lp_pool" and "pad_mode" not in case.options),
    *EVERY_OP,
]
CUPY, STREAM = frameworks.CuPy(), 0x77


@pytest.fixture(autouse=True)
def clean_device():
    state.at_once, state.device, state.faults = False, 0, []
    for number in range(device.DEVICES):
        assert cuda.trial(number) is None, state.faults
    forget()
    yield
    device.finish()
    assert state.faults == []


def forget():
    state.launches.clear()
    state.counts.clear()


def places():
    return {(number, stream) for _, number, stream in state.launches}


def on_gpu(gather_context, number):
    return lambda *args: gather_context(*args)._replace(device="cuda", gpus=(number,))


@pytest.fixture
def on_torch(monkeypatch):
    state.at_once = True
    stream = types.SimpleNamespace(device_index=1, cuda_stream=STREAM)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: stream)
    monkeypatch.setattr(torch_backend.context, "_eager", on_gpu(torch_backend.context._eager, 1))
    return frameworks.TORCH


@pytest.fixture
def on_jax(monkeypatch):
    state.at_once = True
    buffers, launch = jax_backend.buffers, jax_backend.buffers._on_gpu
    context = types.SimpleNamespace(stream=STREAM)
    for name in "of_array", "of_program":
        monkeypatch.setattr(
            jax_backend.context, name, on_gpu(getattr(jax_backend.context, name), 0)
        )
    monkeypatch.setattr(buffers, "_on_gpu", lambda k, w, _, *rest: launch(k, w, context, *rest))
    return frameworks.JIT


@pytest.fixture
def on_tensorflow(monkeypatch):
    def from_dlpack(array):
        return tf.constant(array.get())

    gpu = tf.DeviceSpec.from_string("/device:GPU:0")
    monkeypatch.setattr(tensorflow_backend.context, "device_of", lambda _: gpu)
    monkeypatch.setattr(tf.test, "is_built_with_cuda", lambda: True)
    monkeypatch.setattr(tensorflow_backend.buffers.unstable, "from_dlpack", from_dlpack)
    allocate = driver.Queue.allocate

    def exporting(queue, shape, dtype):  # this TensorFlow would refuse a capsule of a GPU's
        buffer = allocate(queue, shape, dtype)
        owner = types.SimpleNamespace(__dlpack__=lambda: buffer.owner, get=buffer.owner.get)
        return buffer._replace(owner=owner)

    monkeypatch.setattr(driver.Queue, "allocate", exporting)
    return frameworks.TENSORFLOW


def test_cupy():
    assert explain(cupy.asarray(X)).startswith("cuda: ")
    for case in CASES:
        widens = case.op == "blur_pool" and case.x.dtype == "float16"  # by a kernel of CuPy's
        if case.x.dtype.name != "bfloat16" and case.x.size and not widens:
            check(case, CUPY)
    assert places() == {(0, 0)}


def test_torch(on_torch):
    for case, has_op in (EVERY_OP[1], True), (EVERY_OP[2], False):
        check(case, on_torch)
        assert bool(state.launches) != has_op
    with use_engine("cuda"):
        for case in CASES:
            check(case, on_torch)
    assert places() == {(1, STREAM)}


def test_jax_only_on_request(on_jax):
    check(EVERY_OP[2], on_jax)
    assert not state.launches
    with use_engine("cuda"):
        for case in CASES:
            check(case, on_jax)
    assert places() == {(0, STREAM)}


def test_a_jax_program_is_tried_on_the_gpus_that_jax_has(monkeypatch):
    gpu = types.SimpleNamespace(platform="gpu", local_hardware_id=1)
    monkeypatch.setattr(jax, "local_devices", lambda: [gpu])
    program = jax_backend.unstable.Program("cuda", False, False, [X], [])
    cuda.trial.cache_clear()
    context = jax_backend.context.of_program(program)
    route = routing.decide(context, test_route_table.MAX, "cuda")
    assert (route.engine, places()) == ("cuda", {(1, 0)})


def test_tensorflow_only_on_request(on_tensorflow, monkeypatch):
    assert explain(tf.constant(X)).startswith("portable: ")
    with use_engine("cuda"):
        for case in *CASES, Case("max_pool", X > 0, {"pool_size": 2}):
            check(case, on_tensorflow)
        assert places() == {(0, 0)}
        gpus = [tf.config.PhysicalDevice(f"/physical_device:GPU:{n}", "GPU") for n in range(2)]
        monkeypatch.setattr(tf.config, "list_physical_devices", lambda _: gpus)
        monkeypatch.setattr(tf.config, "get_visible_devices", lambda _: gpus[1:])
        monkeypatch.setattr(tf.config, "get_logical_device_configuration", lambda _: None)
        with pytest.raises(RuntimeError, match="CUDA_VISIBLE_DEVICES"):
            ops.max_pool(tf.constant(X), 2)


def test_an_array_is_pooled_on_its_own_device_behind_the_work_of_its_stream():
    case = EVERY_OP[0]
    with cupy.cuda.Device(1):
        case(cupy.asarray(X)).get()
        stream = cupy.cuda.Stream(non_blocking=True)
        stream.use()
        x = cupy.asarray(X)  # it has not arrived yet
    forget()
    y = case(x)
    assert (y.device.id, places(), state.counts, state.device) == (1, {(1, stream.ptr)}, {}, 0)
    with cupy.cuda.Device(1):
        agree(case, y.get(), case.expected().values)
        cupy.cuda.Stream.null.use()


@pytest.mark.parametrize("per_sample", [False, True])
@pytest.mark.parametrize("kind", ["max", "average"])
def test_a_fractional_step_is_four_launches_with_no_upload_or_wait(on_torch, kind, per_sample):
    for draw, known in enumerate((True, True, False, False)):
        case = Case(
            f"fractional_{kind}_pool",
            X,
            {**FRACTIONAL, "per_sample": per_sample, "seed": (5, draw)},
        )
        wanted, x = case.expected(), torch.tensor(X, requires_grad=True)
        forget()
        # A seed on a device is one that the host cannot read.
        with mock.patch.object(type(torch_backend.arrays(x)), "host", lambda *_, **__: None):
            y = Case(
                case.op,
                X,
                {**case.options, "seed": (5, draw) if known else torch.tensor([5, draw])},
            )(x)
            y.backward(y.detach())
        assert (len(state.launches), state.counts) == (4, {})
        agree(case, x.grad.numpy(), wanted.gradient(wanted.values), 1e-5)


def test_the_channels_last_format_is_pooled_in_place(on_torch):
    x = torch.tensor(X).permute(0, 3, 1, 2)
    with mock.patch.object(cuda, "run", side_effect=cuda.run) as spy, use_engine("cuda"):
        y = ops.max_pool(x, 2, data_format="channels_first")
    assert spy.call_args.args[2][0].pointer == x.data_ptr()
    np.testing.assert_array_equal(y.permute(0, 2, 3, 1), ops.max_pool(X, 2))


def captured(primitive, windows, operands, runtime_tables):
    """A primitive's results from a graph, after a warm-up on another stream and an eviction."""
    arrays = [cupy.asarray(operand) for operand in operands]
    cupy.cuda.Stream.null.synchronize()

    def run(stream):
        queue = cuda.Queue(0, stream.ptr)
        return cuda.run(primitive, windows, [queue.describe(a) for a in arrays], runtime_tables)

    side, capturing = cupy.cuda.Stream(non_blocking=True), cupy.cuda.Stream(non_blocking=True)
    run(side)
    forget()
    with device.capture(capturing.ptr) as replay:
        made = run(capturing)
    assert state.launches and not state.counts
    caching._kept.clear()
    gc.collect(0)
    replay()
    return [buffer.owner.get() for buffer in made]


@pytest.mark.parametrize("case", EVERY_OP, ids=lambda case: case.op)
def test_a_graph_is_captured_after_a_warm_up_and_keeps_its_tables(case):
    Engine("captured", captured).check(case)


def test_a_capture_with_no_warm_up_is_refused():
    x = cupy.asarray(X)
    refused = pytest.raises(RuntimeError, match="once before the capture")
    with cupy.cuda.Stream(non_blocking=True) as stream, device.capture(stream.ptr), refused:
        ops.max_pool(x, (5, 7))


@pytest.mark.parametrize(
    ("name", "fault", "cause"),
    [
        ("_kernel", mock.Mock(side_effect=RuntimeError("no headers")), "no headers"),
        ("fetch", lambda _: np.zeros(2), r"it gave \[0.0, 0.0\]"),
    ],
)
def test_a_failed_trial_costs_one_warning_and_the_kernels(
    on_torch, name, fault, cause, monkeypatch
):
    monkeypatch.setattr(driver, name, fault)
    cuda.trial.cache_clear()
    with pytest.warns(UserWarning, match=rf"keras-pooling\[cuda13\].*{cause}") as caught:
        check(EVERY_OP[2], on_torch)
    assert len(caught) == 1
    assert explain(torch.tensor(X)).startswith("portable: ")
    with use_engine("cuda"), pytest.raises(RuntimeError, match=cause):
        ops.max_pool(torch.tensor(X), 2)
    cuda.trial.cache_clear()
