"""Counts the ATen ops of an eager call on torch, without CuPy. Each is taken as one launch."""

import functools
import math
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import keras_pooling
from benchmarks.counts import Count
from keras_pooling.ops.backends.torch import constants, context

_FREE = ("empty", "new_empty", "_unsafe_view", "scalar_tensor")
"""Besides views, these launch nothing."""
_WAITS = ("_local_scalar_dense", "nonzero", "lift_fresh")
"""The last makes a tensor of the host's data."""
_GATHERS = ("index_select", "gather")
"""These read only as much of their first argument as they write."""
_READ_NOTHING = ("new_zeros", "zeros_like", "ones_like")


def _bytes(tensors):
    """An axis that is broadcast is read once."""
    return sum(
        x.element_size() * math.prod(n for n, stride in zip(x.shape, x.stride()) if stride)
        for x in tree_leaves(tensors)
        if torch.is_tensor(x)
    )


class _Launches(TorchDispatchMode):
    launches = traffic = waits = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        made, name = function(*args, **kwargs or {}), function.overloadpacket.__name__
        self.waits += name in _WAITS
        if function.is_view or name.startswith(_FREE) or torch.Tag.inplace_view in function.tags:
            return made
        read = list(args)
        if name in _GATHERS:
            read[0] = made
        elif name in _READ_NOTHING:
            read = []
        elif "pool" in name and name.endswith("backward"):
            del read[1]  # the input gives only its shape
        self.launches += 1
        self.traffic += _bytes([read, made])
        return made


class _Downloads(TorchFunctionMode):
    waits = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.waits += function in (torch.Tensor.numpy, torch.Tensor.tolist)
        return function(*args, **kwargs or {})


def _counting_copies():
    """A copy from pinned memory is a launch, and no wait. Between two CPUs it would be nothing."""
    return mock.patch.object(constants, "upload", lambda table, _: table.clone())


def as_on_a_gpu(device="cuda"):
    """Makes the ops treat every tensor as one on that device."""
    real = context._eager
    return mock.patch.object(
        context, "_eager", functools.cache(lambda *facts: real(*facts)._replace(device=device))
    )


def count(layer, shape, dtype, backward):
    x = torch.randn(shape, dtype=getattr(torch, dtype), requires_grad=backward)
    with as_on_a_gpu(), keras_pooling.use_engine("portable"):
        dy = torch.ones_like(layer(x, training=backward))
        for _ in "cold", "warm", "counted":
            with _Downloads() as downloads, _Launches() as counted, _counting_copies():
                y = layer(x, training=backward)
                if backward:
                    torch.autograd.grad(y, x, dy)
    return Count(counted.launches, counted.traffic / _bytes(x), counted.waits + downloads.waits)
