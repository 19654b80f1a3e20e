"""`multiscale_roi_align` against a loop over the levels."""

import numpy as np
import pytest

from keras_pooling import ops
from tests import roi_reference
from tests.conformance import agree, data, inf, nan
from tests.frameworks import GRAPH, JIT, NUMPY, TENSORFLOW, TORCH, XLA

RULE = {"strides": (2, 4, 8), "canonical_size": 12, "canonical_stride": 4}


def example(rank, image=32):
    rng = np.random.default_rng(rank)
    sizes = [[(image + 8 * a) // stride for a in range(rank)] for stride in RULE["strides"]]
    levels = [data(rng, (2, *own, 2), "float32", "distinct") for own in sizes]
    starts = rng.integers(-8, 40, (2, 9, rank)) / 2
    boxes = np.concatenate([starts, starts + rng.integers(1, 72, starts.shape) / 2], 2)
    boxes[0, :3] = [[0] * rank + [size] * rank for size in (11.5, 12, 24)]
    boxes[1, 0], boxes[1, 1, 0], boxes[1, 2, -1] = [30] * rank + [0] * rank, nan, inf
    return levels, boxes.astype("float32")


@pytest.mark.parametrize(
    ("adapter", "rank", "ratio", "image"),
    [
        (TORCH, 1, 2, 32),
        (TORCH, 3, 1, 16),
        (TORCH, 2, None, 32),
        (TORCH, 2, None, 64),
        (TENSORFLOW, 2, 2, 32),
        (JIT, 2, 2, 32),
        (JIT, 1, None, 800),
        (GRAPH, 2, 2, 32),
        (XLA, 1, None, 32),
    ],
    ids=str,
)
def test_values_and_gradients_are_those_of_each_box_on_its_level(adapter, rank, ratio, image):
    levels, boxes = example(rank, image)
    options = {**RULE, "sampling_ratio": ratio, "aligned": rank != 1}
    wanted = roi_reference.multiscale_roi_align(levels, boxes, 2, **options)
    dy = data(np.random.default_rng(0), wanted.values.shape, "float32")

    def pool(middle, first, last, boxes):
        return ops.multiscale_roi_align([first, middle, last], boxes, 2, **options)

    (y,), dx = adapter.vjp(pool, dy, levels[1], levels[0], levels[2], boxes)
    agree("values", y, wanted.values, 1e-4 * abs(wanted.values).max())
    agree("gradient", dx, wanted.gradient(dy)[1], 1e-4)
    assert all(each.any() for each in wanted.gradient(dy))


@pytest.mark.parametrize("adapter", [NUMPY, TENSORFLOW, JIT, TORCH], ids=str)
@pytest.mark.parametrize("ratio", [2, None])
def test_nan_in_the_other_levels_does_not_reach_a_box(adapter, ratio):
    levels = [np.full((1, 1, n, n), value, "float32") for n, value in ((16, nan), (8, 3), (4, inf))]
    boxes, options = [[[2, 2, 16, 16], [0, 0, 30, 30]]], {**RULE, "sampling_ratio": ratio}
    (y,) = adapter.call(
        lambda *x: ops.multiscale_roi_align(x, boxes, 1, "channels_first", **options), *levels
    )
    agree("values", y.ravel(), np.array([3, inf]), 1e-5)


def test_the_default_rule_is_that_of_the_paper():
    """Level `floor(4 + log2(size / 224))` of levels 2 to 5."""
    sizes = np.array([1, 111, 112, 223.9, 224, 447, 448, 900])
    levels = [np.full((1, 2**11 >> k, 2**11 >> k, 1), k, "uint8") for k in (2, 3, 4, 5)]
    boxes = np.stack([sizes * 0, sizes * 0, sizes * 2, sizes / 2], 1)[None] + 64
    y = ops.multiscale_roi_align(levels, boxes, 1, strides=(4, 8, 16, 32))
    agree("levels", y.ravel(), np.floor(4 + np.log2(sizes / 224)).clip(2, 5), 1e-5)


def test_one_level_and_a_scale_for_each_axis():
    (x, *_), boxes = example(2)
    y = ops.multiscale_roi_align([x], boxes, 2, strides=[2])
    np.testing.assert_array_equal(y, ops.roi_align(x, boxes, 2, spatial_scale=0.5))
    wanted = roi_reference.roi_align(x, boxes, 2, spatial_scale=(0.25, 0.5)).values
    agree("values", ops.roi_align(x, boxes, 2, spatial_scale=(0.25, 0.5)), wanted, 1e-4)


X = np.zeros((1, 4, 4, 2))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("levels", X),
        ("levels", [X]),
        ("levels", [X, X[..., :1]]),
        ("levels", [X, X.astype("float32")]),
        ("levels", [X, X[0]]),
        ("strides", (8, 4)),
        ("strides", 4),
        ("strides", (0, 4)),
        ("canonical_size", 0),
        ("canonical_stride", nan),
    ],
)
def test_bad_arguments_are_named(name, value):
    given = {"levels": [X, X], "boxes": np.zeros((1, 3, 4)), "output_size": 2, "strides": (4, 8)}
    with pytest.raises((TypeError, ValueError), match=f"`{name}` .*Received: {name}"):
        ops.multiscale_roi_align(**{**given, name: value})
