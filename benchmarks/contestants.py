"""Each library's way to pool a case, behind one interface."""

# ruff: noqa: E731

import contextlib
import functools
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch.nn import functional

from keras_pooling import ops, use_engine
from keras_pooling.compat import tf_nn, torch_nn

_DRAWN = ("fractional_max", "fractional_average", "per_sample", "one_width")


class Entry(NamedTuple):
    """One library on one case. Both passes return a tuple of its own tensors."""

    pool: Callable
    """The function that both passes are made from."""
    tensor: Callable
    """Takes a NumPy array to the library and the device."""
    forward: Callable
    both: Callable
    """From `x` and `dy` to `y` and `dx`."""
    array: Callable = np.asarray
    twin: Callable | None = None
    """Our function with the library's result, where that is not the one that we time."""
    errors: tuple = ()
    """What the library raises where it has no kernel."""
    alike: bool = True
    """Whether it runs our algorithm."""


def on_torch(pool, device):
    """The entry for a function of torch tensors."""

    def tensor(x):
        if x.dtype.name == "bfloat16":
            return tensor(x.view(np.int16)).view(torch.bfloat16)
        return torch.from_numpy(x).to(device)

    def both(x, dy, *more):
        x = x.detach().requires_grad_()
        y = pool(x, *more)
        return y.detach(), *torch.autograd.grad(y, x, dy)

    return Entry(
        pool, tensor, lambda *given: (pool(*given),), both, lambda y: y.cpu().float().numpy()
    )


def on_jax(pool, device):
    import jax

    def both(x, dy, *more):
        y, backward = jax.vjp(lambda x: pool(x, *more), x)
        return y, *backward(dy)

    place = functools.partial(jax.device_put, device=jax.devices(device)[0])
    return Entry(pool, place, jax.jit(lambda *given: (pool(*given),)), jax.jit(both))


def on_tensorflow(pool, engine=None, jit_compile=None):
    import tensorflow as tf

    tf.get_logger().setLevel("ERROR")  # it takes a new function for each case for retracing

    def both(x, dy, *more):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = pool(x, *more)
        return y, tape.gradient(y, x, dy)

    def traced(function):
        @tf.function(autograph=False, jit_compile=jit_compile)
        def under_engine(*given):
            with use_engine(engine) if engine else contextlib.nullcontext():
                return function(*given)

        return under_engine

    return Entry(pool, tf.constant, traced(lambda *given: (pool(*given),)), traced(both))


@functools.lru_cache(maxsize=1)
def _winners(case, device):
    """Indices to unpool the case's input by, and the output's size."""
    sizes = tuple(n * s for n, s in zip(case.sizes, case.strides))
    x = case._replace(shape=(case.shape[0], *sizes, case.shape[-1])).data()
    x = torch.from_numpy(x).to(device)
    _, indices = ops.max_pool(x, case.window, data_format=case.data_format, return_indices=True)
    return indices, sizes


def _fixed_width(module, case, device):
    """torch's fractional pooling, from `module`, with the narrowest window that covers."""
    shape, generator = (case.shape[0], case.shape[-1], case.rank), torch.Generator().manual_seed(0)
    return functools.partial(
        getattr(module, f"fractional_max_pool{case.rank}d"),
        kernel_size=math.ceil(case.size),
        output_size=[int(n / case.size) for n in case.sizes],
        _random_samples=torch.rand(shape, generator=generator).to(device),
    )


def our_function(case, device):
    """Takes `x`, and then the indices to unpool by or the number of a fractional draw."""
    kind, layout = case.kind, case.data_format
    if kind in ("max", "average", "lp"):
        pool = getattr(ops, f"{kind}_pool")
        return lambda x: pool(x, case.size, case.stride, case.padding, layout)
    if kind.startswith("adaptive"):
        return lambda x: getattr(ops, f"{kind}_pool")(x, case.size, layout)
    if kind == "channel":
        return lambda x: ops.channel_max_pool(x, case.size, None, layout)
    if kind == "unpool":
        _, sizes = _winners(case, device)
        return lambda x, indices: ops.max_unpool(x, indices, sizes, layout)
    if kind == "torch_nn":
        return _fixed_width(torch_nn, case, device)
    pool = ops.fractional_average_pool if "average" in kind else ops.fractional_max_pool
    options = {"overlapping": case.overlapping, "per_sample": kind == "per_sample"}
    if kind == "one_width":  # as a model from torch is ported
        options = {"pool_size": math.ceil(case.size), "pseudo_random": True, "per_sample": True}
    return lambda x, draw: pool(x, case.size, seed=(0, draw), data_format=layout, **options)


def ours(case, device, host="torch"):
    """Our op on the tensors of `host`: eager on torch, and traced on the others."""
    if case.kind == "torch_nn" and host != "torch":
        return None
    pool = our_function(case, device)
    if host == "tensorflow":
        entry = on_tensorflow(pool, engine="numba")
    else:
        entry = (on_jax if host == "jax" else on_torch)(pool, device)
    # These are arguments, because a compiler could fold the work on a constant away.
    if case.kind == "unpool":
        more = itertools.repeat(entry.tensor(_winners(case, device)[0].cpu().numpy()))
    elif case.kind in _DRAWN:  # new regions at each call, as in training
        more = (n if host == "torch" else np.array(n, np.int32) for n in itertools.count())
    else:
        return entry
    return entry._replace(
        forward=lambda x: entry.forward(x, next(more)),
        both=lambda x, dy: entry.both(x, dy, next(more)),
    )


def torch_peer(case, device):
    kind, rank, twin = case.kind, case.rank, None

    def seen(pool):
        """A channels-last array is, to torch, a view in its channels-last memory format."""
        return pool if case.first else lambda x: pool(x.movedim(-1, 1)).movedim(1, -1)

    if kind in ("max", "average"):
        lifted = rank == 1 and not case.first  # torch has that format from two axes on
        regular = functools.partial(
            getattr(functional, f"{'max' if kind == 'max' else 'avg'}_pool{rank + lifted}d"),
            kernel_size=(1,) * lifted + case.window,
            stride=(1,) * lifted + case.strides,
            padding=[0] * lifted + [before for before, _ in case.pads],
            ceil_mode=any(before != after for before, after in case.pads),
            **({} if kind == "max" else {"count_include_pad": False}),
        )
        pool = (lambda x: seen(regular)(x[:, None]).squeeze(1)) if lifted else seen(regular)
    elif kind.startswith("adaptive"):
        adaptive = getattr(functional, f"{kind.replace('average', 'avg')}_pool{rank}d")
        pool = seen(lambda x: adaptive(x, case.size))
    elif kind == "lp":
        pool = seen(lambda x: getattr(functional, f"lp_pool{rank}d")(x, 2, case.size))
    elif kind == "channel":
        pool = lambda x: x.unflatten(-1, (-1, case.size)).amax(-1)
    elif kind == "unpool":
        indices = _winners(case, device)[0].long()
        indices = indices if case.first else indices.movedim(-1, 1)
        pool = seen(lambda x: getattr(functional, f"max_unpool{rank}d")(x, indices, case.window))
    elif kind == "fractional_average":
        return None
    else:
        pool, twin = (seen(_fixed_width(m, case, device)) for m in (functional, torch_nn))
    # Its channels-last kernel for uint8 raises on all but tiny planes.
    errors = (RuntimeError if case.dtype == "uint8" else NotImplementedError,)
    return on_torch(pool, device)._replace(twin=twin, errors=errors, alike=kind not in _DRAWN)


def jax_peer(case, device):
    if case.kind not in ("max", "average", "lp", "channel"):
        return None
    import jax

    def reduced(x, start, merge):
        window, strides = (case.laid_out(1, sizes, 1) for sizes in (case.window, case.strides))
        pads = case.laid_out((0, 0), case.pads, (0, 0))
        return jax.lax.reduce_window(x, np.array(start, x.dtype), merge, window, strides, pads)

    def pool(x):
        if case.kind == "max":
            return reduced(x, 0 if case.dtype == "uint8" else -np.inf, jax.lax.max)
        if case.kind == "channel":
            return x.reshape(*x.shape[:-1], -1, case.size).max(-1)
        if case.kind == "lp":
            return jax.numpy.sqrt(reduced(x * x, 0, jax.lax.add))
        with jax.ensure_compile_time_eval():
            cells = reduced(
                jax.numpy.ones(case.laid_out(1, case.sizes, 1), x.dtype), 0, jax.lax.add
            )
        return reduced(x, 0, jax.lax.add) / cells

    return on_jax(pool, device)


def tensorflow_peer(case, device):
    import tensorflow as tf

    kind, twin = case.kind, None
    axes = "DHW"[-case.rank :]
    windows = case.window, case.strides, case.padding.upper()
    windows += (f"NC{axes}" if case.first else f"N{axes}C",)
    if kind in ("max", "average"):
        regular = tf.nn.max_pool if kind == "max" else tf.nn.avg_pool
        pool = lambda x: regular(x, *windows)
    elif kind == "lp":
        pool = lambda x: tf.sqrt(tf.nn.avg_pool(x * x, *windows) * math.prod(case.window))
    elif kind == "channel":  # its depthwise op has no gradient
        pool = lambda x: tf.reduce_max(tf.reshape(x, (*x.shape[:-1], -1, case.size)), -1)
    elif kind.startswith("fractional") and case.rank == 2 and not case.first:
        name = f"{kind.replace('average', 'avg')}_pool"
        arguments = [1, *case.window, 1], False, case.overlapping, 1
        pool, twin = (lambda x, m=m: getattr(m, name)(x, *arguments)[0] for m in (tf.nn, tf_nn))
    else:
        return None
    return on_tensorflow(pool)._replace(twin=twin, errors=(tf.errors.OpError, TypeError))


PEERS = {"tensorflow": tensorflow_peer, "torch": torch_peer, "jax": jax_peer}
