"""What the windowed ops owe each framework's transforms beyond `test_checklist.py`."""

import jax
import numpy as np
import pytest
import tensorflow as tf
import torch

from keras_pooling import ops
from tests.conformance import Case, agree
from tests.engines import stretches
from tests.frameworks import JIT, TENSORFLOW, TORCH

RNG = np.random.default_rng(0)
X = RNG.permutation(40).reshape(2, 5, 4, 1) / 8 - 2.3
V = RNG.standard_normal(X.shape)
FRACTIONAL = {"pooling_ratio": 1.5, "overlapping": True, "seed": 1}
CORE = [
    Case("max_pool", X, {"pool_size": 3, "strides": 2, "padding": "same"}),
    Case("average_pool", X, {"pool_size": 3, "strides": 2, "padding": "same"}),
    Case("fractional_max_pool", X, {**FRACTIONAL, "per_sample": True}),
    Case("fractional_average_pool", X, FRACTIONAL),
]
REST = [
    Case("adaptive_max_pool", X, {"output_size": 3}),
    Case("adaptive_average_pool", X, {"output_size": 3}),
    Case("lp_pool", X, {"pool_size": 2, "strides": 1, "p": 3}),
    Case("max_unpool", X, {"output_size": 4}, others=(RNG.integers(0, 16, X.shape),)),
]


def on(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.op)


def jacobian(case):
    result = case.expected()
    units = np.eye(result.values.size).reshape(-1, *result.values.shape)
    return np.stack([result.gradient(unit).ravel() for unit in units])


def close(got, wanted):
    agree("result", np.asarray(got), np.reshape(wanted, got.shape), 1e-12)


@pytest.mark.parametrize("adapter", [JIT, TORCH], ids=str)
def test_vmap_over_seeds(adapter, engine):
    transforms = jax if adapter is JIT else torch.func
    seeds = np.array([[1, 0], [1, 1], [2, 0]], "int32")

    def mapped(x, seeds):
        return transforms.vmap(lambda seed: ops.fractional_max_pool(x, 1.5, seed=seed))(seeds)

    (found,) = adapter.call(mapped, X, seeds)
    close(found, [ops.fractional_max_pool(X, 1.5, seed=seed) for seed in seeds])


@on(CORE + REST)
def test_torch_gradcheck(case, engine):
    def pool(x):
        return case(x, *map(torch.tensor, case.others)) ** 2

    x = torch.tensor(X, requires_grad=True)
    options = {"check_batched_grad": True, "fast_mode": True}
    assert torch.autograd.gradcheck(pool, x, check_forward_ad=True, **options)
    if engine == "portable" and case.op in ("max_pool", "adaptive_max_pool"):
        # torch's own op takes batched gradients of the second order in one memory format alone.
        assert torch.autograd.gradgradcheck(pool, x, check_fwd_over_rev=True, fast_mode=True)
        case = Case(case.op, X, {**case.options, "data_format": "channels_first"})
        x = torch.tensor(np.moveaxis(X, 3, 1).copy(), requires_grad=True)
    assert torch.autograd.gradgradcheck(pool, x, check_fwd_over_rev=True, **options)


def test_torch_batched_gradients_of_windows_that_pile_up():
    x = torch.tensor(RNG.standard_normal((5, stretches.STEPS, 1)), requires_grad=True)
    options = {"output_size": 9, "data_format": "channels_last"}
    case = stretches.Stretched("adaptive_average_pool", x.detach().numpy(), options)
    dy = RNG.standard_normal((2, 5, 9, 1))
    (found,) = torch.autograd.grad(case(x), x, torch.tensor(dy), is_grads_batched=True)
    close(found, np.stack([case.expected().gradient(row) for row in dy]))


@on(CORE)
def test_torch_forward_over_forward(case, engine):
    def tangent(function):
        return lambda x: torch.func.jvp(function, (x,), (torch.tensor(V),))[1]

    found = tangent(tangent(lambda x: case(x) ** 2))(torch.tensor(X))
    close(found, 2 * (jacobian(case) @ V.ravel()) ** 2)


@on(CORE)
def test_torch_results_may_be_changed_in_place(case, engine):
    x = torch.tensor(X, requires_grad=True)
    case(x).mul_(3).sum().backward()
    close(x.grad, 3 * jacobian(case).sum(0))


@on(CORE)
def test_tensorflow_gradient_through_a_gather(case, engine):
    """The gradient of `tf.gather` is an `IndexedSlices`, not a tensor."""
    result = case.expected()
    dy = np.ones_like(result.values)
    _, dx = TENSORFLOW.vjp(lambda x: tf.gather(case(x), [1]), dy[1:], X)
    dy[0] = 0
    close(dx, result.gradient(dy))


@pytest.mark.parametrize("adapter", [TENSORFLOW, JIT, TORCH], ids=str)
def test_the_fused_norm_has_the_higher_derivatives_of_the_formula(adapter):
    x, v = X.astype("float32"), V.astype("float32")
    case = Case("lp_pool", x, {"pool_size": 3, "strides": 2, "padding": "same"})

    def derivatives(x, v):
        def slope(x):
            return adapter.pull(lambda x: [case(x) ** 2], x, case(v) * 0 + 1)[1]

        if adapter is TENSORFLOW:
            with tf.autodiff.ForwardAccumulator(x, v) as forward:
                y = case(x)
            tangent = forward.jvp(y)
        else:
            tangent = (jax if adapter is JIT else torch.func).jvp(case, (x,), (v,))[1]
        return tangent, adapter.pull(lambda x: [slope(x)], x, v)[1]

    tangent, curvature = adapter.call(derivatives, x, v)
    agree("tangent", tangent.ravel(), jacobian(case) @ V.ravel(), 1e-5)
    # The sum of the squared norms is that of the cells' squares, once for each window over them.
    windows = Case("average_pool", x, {**case.options, "divisor_override": 1}).expected()
    agree("curvature", curvature, 2 * V * windows.gradient(np.ones_like(tangent)), 1e-4)


@on(CORE)
def test_torch_gradient_of_zeros_that_have_no_memory(case, engine):
    x = torch.tensor(X, requires_grad=True)
    case(x).sgn().sum().backward()
    close(x.grad, np.zeros(X.shape))


@pytest.mark.parametrize("op", [ops.max_pool, ops.average_pool, ops.lp_pool])
@pytest.mark.parametrize("is_resource", [True, False])
def test_a_gradient_behind_a_variable_in_a_v1_graph(op, is_resource):
    tf, x = TENSORFLOW.module, np.float32([1, 5, 3, 2]).reshape(1, 4, 1)
    _, wanted = TENSORFLOW.vjp(lambda x: op(x, 2), np.ones((1, 2, 1), "float32"), x)
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        variable = tf.compat.v1.Variable(x, use_resource=is_resource)
        gradients = [tf.gradients(op(each, 2), variable)[0] for each in (variable, variable * 1)]
        session.run(variable.initializer)
        np.testing.assert_allclose(session.run(gradients), [wanted] * 2, 1e-6)


def _two_levels(x, boxes, **options):
    return ops.multiscale_roi_align([x, x[:, ::2, ::2]], boxes, 2, strides=(1, 2), **options)


ROI_OPS = {
    "fixed": lambda x, boxes: ops.roi_align(x, boxes, 2),
    "adaptive": lambda x, boxes: ops.roi_align(x, boxes, 2, sampling_ratio=None),
    "pyramid": lambda x, boxes: _two_levels(x, boxes, canonical_size=8, canonical_stride=2),
}


def _map_and_boxes(count):
    rng = np.random.default_rng(count)
    x, boxes = rng.random((2, 30, 28, 3), "float32"), rng.random((2, count, 4), "float32") * 25
    return TORCH.tensor(x), TORCH.tensor(np.sort(boxes, 2))


@pytest.mark.parametrize("name", ROI_OPS)
def test_a_torch_trace_of_roi_align_takes_any_count_of_boxes(name):
    traced = TORCH.module.jit.trace(ROI_OPS[name], _map_and_boxes(3))
    for count in 1, 5:
        inputs = _map_and_boxes(count)
        np.testing.assert_allclose(traced(*inputs), ROI_OPS[name](*inputs), atol=1e-5)


@pytest.mark.parametrize("name", ROI_OPS)
def test_vmap_over_torchs_own_gradient_of_roi_align(name):
    torch, (x, boxes) = TORCH.module, _map_and_boxes(3)
    y = ROI_OPS[name](x.requires_grad_(), boxes)
    seeds = torch.rand(2, *y.shape, generator=torch.Generator().manual_seed(0))

    def gradient(dy):
        return torch.autograd.grad(y, x, dy, retain_graph=True)[0]

    wanted = torch.stack([*map(gradient, seeds)])
    np.testing.assert_allclose(torch.func.vmap(gradient)(seeds), wanted, atol=1e-5)
