"""How each op's time and memory grow with its input, its window and its boxes, on torch tensors."""

import functools

import numpy as np

from benchmarks import cases, timing
from keras_pooling import ops

IMAGE, SIGNAL = (2, 96, 96, 32), (2, 48_000, 8)


def _boxes(x, count, size=24):
    """Of one size whatever the input's, so that they cover the same number of cells."""
    starts = np.random.default_rng(0).random((len(x), count, x.ndim - 2), np.float32)
    starts *= np.float32(x.shape[1:-1]) - size
    return np.concatenate([starts, starts + size], 2)


def _sliding(op, **options):
    return IMAGE, lambda x, window=9: op(x, window, 1, "same", **options)


def _adaptive(op):
    return IMAGE, lambda x, window=3: op(x, [n // window for n in x.shape[1:-1]])


def _fractional(op):
    return IMAGE, lambda x, window=1.5: op(x, window, seed=0)


def _roi(shape, size=24, **options):
    return shape, lambda x, boxes=64: ops.roi_align(x, _boxes(x, boxes, size), 7, **options)


def _pyramid(x, boxes=64):
    rule = {"strides": (1, 2), "canonical_size": 24, "canonical_stride": 2}
    return ops.multiscale_roi_align([x, x[:, ::2, ::2]], _boxes(x, boxes), 7, **rule)


def _unpooled(x, window=2):
    return ops.max_unpool(*ops.max_pool(x, window, return_indices=True), x.shape[1:-1])


POOLS = {
    "max_pool": _sliding(ops.max_pool),
    "min_pool": _sliding(ops.min_pool),
    "average_pool": _sliding(ops.average_pool),
    "average_pool, skipping NaN": _sliding(ops.average_pool, propagate_nans=False),
    "lp_pool": _sliding(ops.lp_pool),
    "lp_pool, p=3": _sliding(ops.lp_pool, p=3),
    "adaptive_max_pool": _adaptive(ops.adaptive_max_pool),
    "adaptive_average_pool": _adaptive(ops.adaptive_average_pool),
    "fractional_max_pool": _fractional(ops.fractional_max_pool),
    "fractional_average_pool": _fractional(ops.fractional_average_pool),
    "channel_max_pool": (IMAGE, lambda x, window=2: ops.channel_max_pool(x, window)),
    "channel_average_pool": (IMAGE, lambda x, window=2: ops.channel_average_pool(x, window)),
    "blur_pool": (IMAGE, lambda x, window=3: ops.blur_pool(x, window)),
    "max_unpool": (IMAGE, _unpooled),
    "global_max_pool": (IMAGE, lambda x: ops.global_max_pool(x)),
    "global_min_pool": (IMAGE, lambda x: ops.global_min_pool(x)),
    "global_average_pool": (IMAGE, lambda x: ops.global_average_pool(x)),
    "generalized_mean_pool": (IMAGE, lambda x: ops.generalized_mean_pool(x)),
    "spatial_pyramid_pool": (IMAGE, lambda x: ops.spatial_pyramid_pool(x)),
    "sequence_pool": (SIGNAL, lambda x: ops.sequence_pool(x, ("mean", "std", "max"))),
    "roi_align": _roi(IMAGE),
    "roi_align, adaptive": _roi(IMAGE, sampling_ratio=None),
    "roi_align, adaptive, 1-D": _roi(SIGNAL, 500, sampling_ratio=None),
    "multiscale_roi_align": (IMAGE, _pyramid),
}
"""Each op's input, and a function of it whose keyword is what can be made ten times as large."""
_WITHOUT_A_GRADIENT = {"fractional_boundaries", "mode_pool"}
assert {name.partition(",")[0] for name in POOLS} == set(ops.__all__) - _WITHOUT_A_GRADIENT


def _run(pool, shape, backward, **options):
    import torch

    x = torch.from_numpy(cases.noise(shape, "float32")).requires_grad_(backward)

    def run():
        y = pool(x, **options)
        return [torch.autograd.grad(y, x, y.detach())[0]] if backward else [y]

    return run


def rows(peak, rounds):
    """Yields each op, pass and change, with the times and the memory in inputs before and after."""
    for name, (shape, pool) in POOLS.items():
        longer = (shape[0], 10 * shape[1], *shape[2:])
        changes = {"input": (longer, {})}
        for keyword, value in zip(pool.__code__.co_varnames[1:], pool.__defaults__ or ()):
            changes[keyword] = shape, {keyword: 10 * value}
        for backward in (False, True):
            for change, (own_shape, options) in changes.items():
                run = functools.partial(_run, pool, backward=backward)
                runs = {"": run(shape), "_tenfold": run(own_shape, **options)}
                for warm_up in runs.values():
                    warm_up()
                seconds, size = timing.race(runs, rounds), 4 * np.prod(shape)
                yield {
                    "case": name,
                    "pass": "both" if backward else "forward",
                    "tenfold": change,
                    **{f"ms{key}": round(1e3 * time, 3) for key, time in seconds.items()},
                    **{
                        f"inputs{key}": round(float(max(peak(run)[0], 0) / size), 2)
                        for key, run in runs.items()
                    },
                }
