"""The calls that a GPU would get avoid the faults that the frameworks' own ops have there."""

import re
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf
import torch
from torch._prims_common import suggest_memory_format
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.counts import tensorflow_graph
from keras_pooling import ops, use_engine
from tests import roi_reference
from tests.conformance import Case, agree, check, data, inf, random_cases
from tests.devices import described_as
from tests.frameworks import GRAPH, TENSORFLOW, TORCH


def noise(*shape):
    return data(np.random.default_rng(0), shape, "float32")


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.made = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.made.append((function.overloadpacket.__name__, args))
        return function(*args, **kwargs or {})

    def named(self, pattern):
        return [args for name, args in self.made if re.search(pattern, name)]


def is_channels_last(x):
    return suggest_memory_format(x) != torch.contiguous_format


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize(
    ("sizes", "op", "options"),
    [
        ((9, 8), "average_pool", {"pool_size": 3, "strides": 1, "padding": "same"}),
        ((9,), "average_pool", {"pool_size": 3, "strides": 1, "padding": "same"}),
        ((9,), "average_pool", {"pool_size": 2, "strides": 1, "padding": "causal"}),
        ((9, 8), "average_pool", {"pool_size": 3, "padding": 1, "mask": np.ones((2, 9, 8))}),
        ((9, 8), "blur_pool", {}),
        ((16_000,), "adaptive_average_pool", {"output_size": 300}),
        ((2, 7_000), "adaptive_average_pool", {"output_size": (2, 300)}),
    ],
)
def test_cudas_faulty_channels_last_gradients_are_never_called(sizes, op, options, channels):
    x = noise(2, *sizes, channels)
    case = Case(op, x, options)
    with described_as(TORCH, "cuda"), Calls() as calls:
        y = case(tensor := torch.tensor(x, requires_grad=True))
        y.backward(y.detach())
    padded = [args[1] for args in calls.named("^avg_pool2d_backward") if any(args[4])]
    exposed = padded + [args[1] for args in calls.named("adaptive_avg_pool2d_backward")]
    assert exposed and not any(map(is_channels_last, exposed))
    wanted = Case(op, x, {k: v for k, v in options.items() if k != "mask"}).expected()
    agree(case, tensor.grad.numpy(), wanted.gradient(wanted.values), 1e-5)


def test_a_compiled_average_has_the_right_gradient_in_its_last_window():
    options = {"pool_size": 3, "strides": 2, "padding": 1, "ceil_mode": True}
    case = Case("average_pool", noise(1, 6, 6, 1), {**options, "count_include_pad": True})
    x = torch.tensor(case.x, requires_grad=True)
    with use_engine("portable"):
        torch.compile(lambda x: case(x), fullgraph=True)(x).sum().backward()
    agree(case, x.grad.numpy(), case.expected().gradient(np.ones((1, 4, 4, 1))), 1e-6)


def check_that_apple_could_take(calls):
    assert not calls.named("adaptive|pool3d|embedding_bag|reflection_pad|constant_pad")
    for name, args in calls.made:
        tensors = [x for x in tree_leaves(args) if torch.is_tensor(x)]
        assert torch.float64 not in [x.dtype for x in tensors], name
        if "pool" in name:
            x = tensors[name.endswith("backward")]
            assert x.is_contiguous() and not is_channels_last(x), name


def test_apples_gpus_get_only_the_plainest_calls():
    cases = [
        Case("adaptive_max_pool", noise(2, 5, 10, 3), {"output_size": (3, 7)}),
        Case("adaptive_average_pool", noise(2, 5, 3), {"output_size": 3}),
        Case("average_pool", noise(2, 6, 6, 3), {"pool_size": 2}),
        Case("blur_pool", noise(2, 6, 7, 6, 3), {"pool_size": 4, "strides": 4}),
        Case("max_pool", noise(1, 3, 4, 4, 2), {"pool_size": 3, "strides": 1, "padding": "same"}),
        *random_cases(7, 40),
    ]
    with described_as(TORCH, "mps"), Calls() as calls:
        for case in cases:
            check(case, TORCH)
    assert calls.named("avg_pool2d_backward") and calls.named("max_pool2d")
    check_that_apple_could_take(calls)


def test_apples_gpus_get_no_float64_from_masks_boxes_or_weights():
    x, boxes = noise(1, 14, 14, 3), np.array([[[1.0, 2, 9, 11]]])
    with described_as(TORCH, "mps"), Calls() as calls:
        tensor = torch.tensor(x, requires_grad=True)
        bins = ops.roi_align(tensor, boxes, 2, sampling_ratio=2)
        results = [
            bins,
            ops.spatial_pyramid_pool(tensor),
            ops.average_pool(tensor, 2, mask=np.ones((1, 14, 14))),
            ops.generalized_mean_pool(tensor, np.array([2.0, 3, 4])),
            ops.sequence_pool(tensor[:, 0], "mean", weights=np.ones((1, 14))),
        ]
        sum(y.sum() for y in results).backward()
    check_that_apple_could_take(calls)
    wanted = roi_reference.roi_align(x, boxes, 2, sampling_ratio=2).values
    agree("bins", bins.detach().numpy(), wanted, 1e-5)


@pytest.mark.parametrize("dtype", ["float32", "int64"])
def test_tensorflow_pads_int64_with_an_op_that_a_gpu_has(dtype):
    x = data(np.random.default_rng(0), (2, 9, 8, 3), dtype)
    case = Case("max_pool", x, {"pool_size": 3, "padding": 1, "return_indices": True})
    with described_as(GRAPH, "cuda"):
        check(case, TENSORFLOW)

        def step(x):
            with tf.GradientTape():  # as in training
                return case(x)

        graph = GRAPH.compiled(step).get_concrete_function(x).graph
    kinds = "Pad", "Concat", "Broadcast"
    pads = [op for op in graph.get_operations() if op.type.startswith(kinds)]
    assert pads and not any(tensorflow_graph.on_host(op)[-1] for op in pads)


@pytest.mark.parametrize(
    ("shape", "data_format"), [((2, 3, 32, 32), "channels_first"), ((2, 1024, 1), "channels_last")]
)
def test_a_long_maximum_of_minus_infinity_survives_cub(shape, data_format, real=tf.reduce_max):
    def as_cub(x, axis):
        return tf.maximum(real(x, axis), x.dtype.min)

    x = np.full(shape, -inf, "float32")
    x[1] = np.finfo("float32").min
    with described_as(TENSORFLOW, "cuda"), mock.patch.object(tf, "reduce_max", as_cub):
        y = ops.global_max_pool(tf.constant(x), data_format)
    np.testing.assert_array_equal(y[:, 0], [-inf, x.max()])
