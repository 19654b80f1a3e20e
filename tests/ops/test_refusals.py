"""Bad calls get an error that names the argument, in the same words on every framework."""

import math

import keras
import numpy as np
import pytest
import tensorflow as tf
import torch

from keras_pooling import ops
from keras_pooling.ops import engines
from keras_pooling.ops.core.host import HOST
from keras_pooling.ops.core.primitives import Primitive
from keras_pooling.ops.core.windows import Windows
from keras_pooling.ops.geometry import sliding
from tests.conformance import OPS
from tests.frameworks import ADAPTERS, EAGER, JAX, TENSORFLOW, TORCH

X = np.ones((1, 10, 10, 4), "float32")
INDICES = np.zeros(X.shape, "int32")
GOOD = {
    "fractional": {"pooling_ratio": 1.5, "seed": 0},
    "adaptive": {"output_size": 2},
    "unpool": {"indices": INDICES, "output_size": 10},
}
BAD_SIZES = [
    0,
    -1,
    1.5,
    True,
    "2",
    math.nan,
    math.inf,
    2**24 + 1,
    10**400,
    2j,
    (),
    (2, 2, 2),
    (2, 0),
]
BAD_SIZES += [(2, None), [[2, 2], [2, 2]], {2, 3}, np.array([1.5, 2]), np.True_]
REGULAR = ["max_pool", "min_pool", "average_pool", "lp_pool"]
CHANNEL = ["channel_max_pool", "channel_average_pool"]
FRACTIONAL = ["fractional_max_pool", "fractional_average_pool"]
ADAPTIVE = ["adaptive_max_pool", "adaptive_average_pool"]
BAD_FLAGS = ["false", None, 2, 0.5, (True, False)]
WHOLE = [0, 10]
BAD = [
    (REGULAR + CHANNEL, "pool_size", [*BAD_SIZES, None, 11]),
    (REGULAR + CHANNEL, "strides", BAD_SIZES),
    (REGULAR, "dilation_rate", [*BAD_SIZES, None]),
    (REGULAR, "padding", ["full", "causal", "", None, -1, 2, 0.5, True, (1,), (0, (0, 2))]),
    (REGULAR, "padding", [(1, 1, 1, 1), ((1, 1, 1), (1, 1)), ("same", "same"), b"same"]),
    (REGULAR, "ceil_mode", BAD_FLAGS),
    (["max_pool", FRACTIONAL[0], ADAPTIVE[0], CHANNEL[0]], "propagate_nans", BAD_FLAGS),
    (["max_pool", "min_pool", FRACTIONAL[0], ADAPTIVE[0]], "return_indices", BAD_FLAGS),
    (["average_pool"], "count_include_pad", BAD_FLAGS),
    (["average_pool"], "divisor_override", BAD_SIZES),
    (["lp_pool"], "p", [0, -1, -math.inf, math.nan, None, True, "two", (2, 2), 2j]),
    (OPS, "data_format", ["NHWC", "", 1]),
    (FRACTIONAL, "pooling_ratio", [-1, 0, 0.5, math.nan, math.inf, 11, 10**400, True, "1.5"]),
    (FRACTIONAL, "pooling_ratio", [(1.5,), (1, 1.5, 1.5, 1), (1.5, None), (1.5, 10.5)]),
    (FRACTIONAL, "output_size", [*BAD_SIZES, 11]),
    (FRACTIONAL, "boundaries", [3, "edges", [], [WHOLE], [WHOLE] * 3, WHOLE]),
    *(
        (FRACTIONAL, "boundaries", [[WHOLE, edges]])
        for edges in (
            *([], [0], [1, 10], [0, 9], [0, 11], [-1, 10], [0, 5, 5, 10], [0, 6, 4, 10]),
            *([0, 2.5, 10], [0, math.nan, 10], [0, 2**40, 10], [[0, 10]], None, [False, 10]),
        )
    ),
    (FRACTIONAL, "seed", [-1, 2**31, 0.5, True, "0", (), (1,), (1, 2, 3), (0, -1), (0, None)]),
    (FRACTIONAL, "seed", [np.float32([1, 2]), np.int32([[1, 2], [3, 4]]), np.int64([2**31, 0])]),
    *((FRACTIONAL, name, BAD_FLAGS) for name in ("pseudo_random", "overlapping", "per_sample")),
    (["max_unpool"], "output_size", [*BAD_SIZES, None]),
    (
        ADAPTIVE,
        "output_size",
        [*(bad for bad in BAD_SIZES if repr(bad) != "(2, None)"), None, (0, None)],
    ),
]


def call(op, x, **options):
    good = next((good for word, good in GOOD.items() if word in op), {"pool_size": 2})
    if "fractional" in op and options.keys() & {"output_size", "boundaries"}:
        good = {"seed": 0}
    return getattr(ops, op)(x, **{**good, **options})


def bound(op, options):
    return lambda x: call(op, x, **options)


def refusal(function, *arrays, adapters=ADAPTERS, kind=ValueError):
    """The one message that all frameworks give."""
    messages = set()
    for adapter in adapters:
        with pytest.raises(kind) as caught:
            adapter.call(function, *arrays)
        messages.add(str(caught.value))
    assert len(messages) == 1, messages
    return messages.pop()


@pytest.mark.parametrize(
    ("op", "name", "values"),
    [(op, name, values) for names, name, values in BAD for op in names],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_argument(op, name, values):
    assert values
    for value in values:
        message = refusal(bound(op, {name: value}), X)
        assert message.startswith(f"`{name}` "), message
        assert f". Received: {name}=" in message


@pytest.mark.parametrize(
    ("op", "options", "message"),
    [
        (
            "max_pool",
            {"pool_size": (2, 11)},
            "`pool_size` leaves no output: a window that spans 11 does not fit the 10 cells of "
            "pooled axis 1. Received: pool_size=(2, 11)",
        ),
        (
            "average_pool",
            {"dilation_rate": 12, "padding": "same", "strides": 1},
            "`dilation_rate` makes a window that holds no cell: it steps over the 10 cells of "
            "pooled axis 0. Received: dilation_rate=(12, 12)",
        ),
        (
            "fractional_max_pool",
            {"pooling_ratio": None},
            "Give exactly one of `pooling_ratio`, `output_size` and `boundaries`. Received: "
            "pooling_ratio=None, output_size=None, boundaries=None",
        ),
        (
            "fractional_max_pool",
            {"boundaries": [WHOLE, WHOLE], "per_sample": True},
            "`per_sample` needs drawn regions, not given `boundaries`. Received: per_sample=True",
        ),
    ],
    ids=["no-output", "no-cell", "no-target", "per-sample-boundaries"],
)
def test_the_whole_message(op, options, message):
    assert refusal(bound(op, options), X) == message


@pytest.mark.parametrize("op", OPS)
def test_a_bad_shape(op):
    shapes = [(), (4,), (1, 2, 2, 2, 2, 2)] + [(4, 4), (1, 0, 4, 1)] * (op not in CHANNEL)
    for shape in shapes:
        message = refusal(lambda x: call(op, x), np.ones(shape, "float32"))
        assert message.startswith("`inputs` must have ")
        assert message.endswith(f"Received: inputs.shape={shape}")


@pytest.mark.parametrize("op", OPS)
def test_complex_input(op):
    message = refusal(lambda x: call(op, x), X.astype("complex64"), kind=TypeError)
    assert message.endswith("Received: inputs.dtype=complex64")


@pytest.mark.parametrize(
    "make",
    [
        lambda: None,
        lambda: "text",
        lambda: {"x": X},
        lambda: X.astype(str),
        lambda: X.astype(object),
        lambda: X.astype("datetime64[s]"),
        lambda: [[[1], [2, 3]]],
        lambda: tf.constant([[["a"], ["b"]]]),
        lambda: tf.ragged.constant([[[1.0], [2.0]], [[3.0]]]),
        lambda: tf.sparse.from_dense(X),
        lambda: torch.tensor(X).to_sparse(),
        lambda: torch.tensor(X).to(torch.float8_e5m2),
    ],
)
def test_what_is_no_dense_array_of_numbers(make):
    with pytest.raises((TypeError, ValueError), match=r"(?s)^`inputs` must .*Received: inputs"):
        ops.max_pool(make(), 2)


@pytest.mark.parametrize("op", OPS)
def test_a_symbolic_tensor_is_sent_to_a_layer(op):
    with pytest.raises(TypeError, match="is symbolic") as caught:
        call(op, keras.Input((10, 10, 4)))
    layer = op.title().replace("_", "") + "ing" + "2D" * (op not in CHANNEL)
    assert f"use `{layer}` from `keras_pooling.layers`" in str(caught.value)


def test_bad_indices():
    def unpool(x, indices):
        return ops.max_unpool(x, indices, 10)

    for indices in (INDICES[:, 1:], INDICES[0], INDICES[..., :1], INDICES.repeat(2, 0)):
        assert refusal(unpool, X, indices).endswith(f"Received: indices.shape={indices.shape}")
    for dtype in ("float32", "bool"):
        message = refusal(unpool, X, INDICES.astype(dtype), kind=TypeError)
        assert message.endswith(f"Received: indices.dtype={dtype}")
    for index in (-1, 100, 2**32):
        indices = INDICES.astype("int64")
        indices[0, 3, 4, 1] = index
        assert refusal(unpool, X, indices, adapters=EAGER).endswith(f"Received: indices={index}")


@pytest.mark.parametrize(
    ("name", "sizes", "lengths"),
    [
        *(("input_size", bad, 1) for bad in (0, -1, 1.5, True, None, "9", 2**31, (), (9,) * 4)),
        *(("output_size", (9, 9), bad) for bad in (0, 10, 1.5, None, (3,), (3, 3, 3))),
    ],
)
def test_bad_sizes_for_boundaries(name, sizes, lengths):
    with pytest.raises(ValueError, match=f"^`{name}` .* Received: {name}="):
        ops.fractional_boundaries(sizes, lengths, seed=0)


@pytest.mark.parametrize("name", ["numpy", "numba"])
@pytest.mark.parametrize(
    ("primitive", "lengths"),
    [
        (Primitive.MAX, [5]),
        (Primitive.SUM, [7]),
        (Primitive.SUM_TRANSPOSE, [2]),
        (Primitive.SCATTER_ADD, [4, 3]),
        (Primitive.SCATTER_ADD, [3, 2]),
        (Primitive.GATHER, [5, 3]),
        (Primitive.GATHER, [6, 4]),
    ],
)
def test_no_kernel_runs_on_an_operand_of_the_wrong_shape(primitive, lengths, name):
    windows = Windows(1, sliding.axes(HOST, sliding.rules(1, 2), (6,)))
    operands = [np.zeros((1, n, 1), dtype) for n, dtype in zip(lengths, ("float32", "uint8"))]
    with pytest.raises(ValueError, match=r"must have shape .* Received: shape="):
        engines.load(name).run(primitive, windows, operands, ())


@pytest.mark.parametrize("adapter", [TENSORFLOW, JAX, TORCH], ids=str)
@pytest.mark.parametrize("op", ["max_pool", "average_pool", "fractional_max_pool"])
def test_a_gradient_of_the_wrong_shape(op, adapter):
    batch, rows, columns, channels = call(op, X).shape
    for shape in [
        (batch, rows - 1, columns, channels),
        (batch, rows, columns + 1, channels),
        (batch + 1, rows, columns, channels),
        (batch, rows, columns, channels - 1),
        (batch, rows, columns),
    ]:
        with pytest.raises((ValueError, RuntimeError), match=r"(?i)shape"):
            adapter.vjp(lambda x: call(op, x), np.ones(shape, "float32"), X)
