"""torch's own pooling as a second opinion, wherever it takes the case."""

import itertools
import math

import numpy as np
import pytest
import torch
from torch.nn import functional

import keras_pooling
from keras_pooling import ops
from tests.conformance import agree, data

FIRST = "channels_first"


def same(what, ours, theirs, x, allowed=0):
    for got, wanted in zip(ours, theirs, strict=True):
        agree(what, got.detach().numpy(), wanted.detach().numpy(), allowed)
    dy = torch.arange(ours[0].numel()).reshape(ours[0].shape) % 5 - 2.0
    got, wanted = (torch.autograd.grad(y, x, dy)[0].numpy() for y in (ours[0], theirs[0]))
    agree(f"{what}: gradient", got, wanted, 10 * allowed)


def tensor(*shape):
    return torch.tensor(data(np.random.default_rng(0), shape, "float32"), requires_grad=True)


@pytest.mark.slow_except("numba")
@pytest.mark.parametrize("name", ["numpy", "numba"])
def test_adaptive_pooling_for_every_pair_of_lengths(name):
    with keras_pooling.use_engine(name), torch.no_grad():
        for n in range(1, 65):
            x = tensor(1, 3, n)
            for m in range(1, 65):
                ours = ops.adaptive_max_pool(x, m, FIRST, return_indices=True)
                theirs = functional.adaptive_max_pool1d(x, m, return_indices=True)
                assert [y.tolist() for y in ours] == [y.tolist() for y in theirs], (n, m)
                ours = ops.adaptive_average_pool(x, m, FIRST)
                agree((n, m), ours.numpy(), functional.adaptive_avg_pool1d(x, m).numpy(), 1e-6)


@pytest.mark.parametrize("size", [(5,), (7, 13), (2, 11, 4)])
def test_adaptive_pooling_with_gradients(size, engine):
    x, rank = tensor(2, 3, *(12, 9, 7)[: len(size)]), len(size)
    theirs = getattr(functional, f"adaptive_max_pool{rank}d")(x, size, return_indices=True)
    same("max", ops.adaptive_max_pool(x, size, FIRST, return_indices=True), theirs, x)
    theirs = getattr(functional, f"adaptive_avg_pool{rank}d")(x, size)
    same("average", [ops.adaptive_average_pool(x, size, FIRST)], [theirs], x, 1e-6)


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_regular_pooling(rank, engine):
    x = tensor(2, 3, *(9, 8, 7)[:rank])
    for k, s, ceil in itertools.product((2, 3, 4), (1, 2, 3), (False, True)):
        for pad in range(k // 2 + 1):
            call, what = (x, k, s, pad), (k, s, pad, ceil)
            for d in (1, 2):
                theirs = getattr(functional, f"max_pool{rank}d")(*call, d, ceil, True)
                options = {"dilation_rate": d, "ceil_mode": ceil, "return_indices": True}
                same((*what, d), ops.max_pool(*call, FIRST, **options), theirs, x)
            for counted in (False, True):
                theirs = getattr(functional, f"avg_pool{rank}d")(*call, ceil, counted)
                ours = ops.average_pool(*call, FIRST, ceil_mode=ceil, count_include_pad=counted)
                same((*what, counted), [ours], [theirs], x, 1e-6)


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_unpooling_and_lp(rank, engine):
    sizes = (9, 8, 7)[:rank]
    x = tensor(2, 3, *sizes)
    values, indices = getattr(functional, f"max_pool{rank}d")(x.detach(), 2, return_indices=True)
    values.requires_grad_()
    theirs = getattr(functional, f"max_unpool{rank}d")(values, indices, 2, output_size=sizes)
    same("unpool", [ops.max_unpool(values, indices, sizes, FIRST)], [theirs], values)
    x = (x.detach().abs() + 0.5).requires_grad_()  # torch takes no magnitudes
    theirs = getattr(functional, f"lp_pool{rank}d")(x, 3, 3, 2)
    same("lp", [ops.lp_pool(x, 3, 2, data_format=FIRST, p=3)], [theirs], x, 1e-5)


@pytest.mark.parametrize(("size", "stride"), [*itertools.product(range(2, 8), (1, 2, 3))])
def test_blur_is_the_reflection_and_convolution_of_timm(size, stride):
    x, row = tensor(2, 3, 9, 12), torch.tensor([math.comb(size - 1, k) for k in range(size)])
    kernel = (torch.outer(row, row) / row.sum() ** 2).expand(3, 1, size, size)
    padded = functional.pad(x, [(stride + size - 2) // 2] * 4, "reflect")
    theirs = functional.conv2d(padded, kernel, stride=stride, groups=3)
    same((size, stride), [ops.blur_pool(x, size, stride, FIRST)], [theirs], x, 1e-6)
