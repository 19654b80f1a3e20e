"""Arrays and arguments in the forms that people have them."""

import itertools

import jax.numpy as jnp
import keras
import numpy as np
import pytest
import tensorflow as tf
import torch

import keras_pooling
from keras_pooling import ops
from tests.conformance import Case, agree, data
from tests.frameworks import CPU_ENGINES, EAGER

X = data(np.random.default_rng(0), (2, 8, 6, 4), "float32", "distinct")
CASES = [
    Case("max_pool", X, {"pool_size": 3, "strides": 2, "padding": "same"}),
    Case("average_pool", X, {"pool_size": 2, "data_format": "channels_first"}),
    Case("fractional_max_pool", X, {"pooling_ratio": 1.5, "seed": 0}),
    Case("channel_max_pool", X, {"pool_size": 2}),
    Case("lp_pool", X, {"pool_size": 2}),
]


def read_only(x):
    x = x.copy()
    x.flags.writeable = False
    return x


def check_all(x, values):
    for case in CASES:
        agree(case, np.asarray(case(x)), case.expected(values).values, 1e-5)


VIEWS = {
    "sliced": lambda x: x[:, 1::2, :5],
    "reversed": lambda x: x[::-1, ::-1, :, ::-1],
    "transposed": lambda x: x.transpose(0, 3, 1, 2),
    "fortran": np.asfortranarray,
    "broadcast": lambda x: np.broadcast_to(x[:1, :, :1], x.shape),
    "read-only": read_only,
    "big-endian": lambda x: x.astype(">f4"),
    "misaligned": lambda x: np.frombuffer(b"." + x.tobytes(), x.dtype, offset=1).reshape(x.shape),
    "unmasked": np.ma.array,
    "buffer": memoryview,
}


@pytest.mark.parametrize("name", CPU_ENGINES)
@pytest.mark.parametrize("view", VIEWS)
def test_numpy_views(view, name):
    x = VIEWS[view](X)
    with keras_pooling.use_engine(name):
        check_all(x, np.array(x, "float32"))


def test_memory_mapped_input(tmp_path, engine):
    np.save(tmp_path / "x.npy", X)
    x = np.load(tmp_path / "x.npy", mmap_mode="r")
    check_all(x, X)
    assert type(ops.max_pool(x, 2)) is np.ndarray


def test_unpooling_views(engine):
    values, indices = (a[::-1, :, ::-1] for a in ops.max_pool(X, 2, return_indices=True))
    case = Case("max_unpool", values, {"output_size": (8, 6)}, others=(indices,))
    for given in (indices, read_only(indices), indices.astype("uint8"), indices.tolist()):
        agree(case, case(values, given), case.expected().values)


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[:, 1::2, :5],
        lambda x: x.permute(0, 3, 1, 2),
        lambda x: x.contiguous(memory_format=torch.channels_last),
        lambda x: x[:1, :, :1].expand(x.shape),
        lambda x: torch.complex(x, x).conj().imag,
        torch.nn.Parameter,
    ],
    ids=["sliced", "permuted", "channels-last", "expanded", "lazily-negated", "parameter"],
)
def test_torch_views(view, engine):
    x = view(torch.tensor(X)).requires_grad_()
    for case in CASES:
        wanted, y = case.expected(np.float32(x.tolist())), case(x)
        (dx,) = torch.autograd.grad(y.sum(), x)  # the gradient of a sum is an expanded view
        agree(case, y.detach().numpy(), wanted.values, 1e-5)
        agree(case, dx.numpy(), wanted.gradient(np.ones(y.shape)), 1e-5)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.op)
def test_torch_tensors_and_gradients_with_their_axes_in_any_order_in_memory(case):
    def stored(values, order):
        return torch.tensor(values.transpose(order).copy()).permute(*np.argsort(order))

    values = data(np.random.default_rng(0), (4, 4, 4, 4), "float32", "distinct")
    orders, expected = list(itertools.permutations(range(4))), case.expected(values)
    dy = expected.values.astype("float32")
    for order, other in [*zip(orders, orders), *zip(orders, reversed(orders))]:
        x = stored(values, order).requires_grad_()
        y = case(x)
        y.backward(stored(dy, other))
        agree(case, y.detach().numpy(), expected.values, 1e-5)
        np.testing.assert_allclose(x.grad, expected.gradient(dy), 1e-4, 1e-4)


@pytest.mark.parametrize("variable", [tf.Variable, keras.Variable], ids=["tensorflow", "keras"])
def test_variables(variable):
    check_all(variable(X), X)


def test_nested_lists():
    assert ops.channel_max_pool([[1.0, 5, 3, 2]], 2).tolist() == [[5, 3]]
    assert ops.average_pool((((1.0,), (2,)),), 2).tolist() == [[[1.5]]]


@pytest.mark.parametrize("adapter", EAGER, ids=str)
@pytest.mark.parametrize(
    "size",
    [
        [3, 2],
        np.array([3, 2]),
        (np.int64(3), np.uint8(2)),
        (3.0, 2.0),
        range(3, 1, -1),
        tf.TensorShape([9, 3, 2, 9])[1:3],
        torch.Size([3, 2]),
        tf.constant([3, 2]),
        torch.tensor([3, 2]),
        jnp.array([3, 2]),
    ],
    ids=lambda size: type(size).__name__,
)
def test_sizes(size, adapter):
    def results(x, size):
        return [
            ops.max_pool(x, size, size, "same", dilation_rate=size),
            ops.max_pool(x, 4, padding=size),
            ops.adaptive_max_pool(x, size),
            ops.fractional_max_pool(x, size, seed=0),
            ops.fractional_max_pool(x, output_size=size, seed=0),
            ops.max_unpool(*ops.max_pool(x[:, :3, :2], 2, return_indices=True), size),
        ]

    found = adapter.call(lambda x: results(x, size), X)
    for got, wanted in zip(found, results(X, (3, 2)), strict=True):
        agree("y", got, wanted)
    edges = ops.fractional_boundaries(size, size, seed=0)
    assert [np.asarray(row).tolist() for row in edges] == [[0, 1, 2, 3], [0, 1, 2]]


@pytest.mark.parametrize(
    ("op", "typed", "plain"),
    [
        ("max_pool", {"pool_size": np.int16(2)}, {"pool_size": 2}),
        ("max_pool", {"pool_size": np.array(2)}, {"pool_size": 2}),
        ("max_pool", {"strides": None}, {"strides": 3}),
        ("max_pool", {"padding": "SAME"}, {"padding": "same"}),
        ("max_pool", {"padding": 1}, {"padding": ((1, 1), (1, 1))}),
        ("max_pool", {"padding": [2, 0]}, {"padding": ((2, 2), (0, 0))}),
        ("max_pool", {"padding": [1, [0, 2]]}, {"padding": ((1, 1), (0, 2))}),
        ("max_pool", {"padding": np.array([[1, 0], [0, 2]])}, {"padding": ((1, 0), (0, 2))}),
        ("max_pool", {"data_format": "Channels_First"}, {"data_format": "channels_first"}),
        ("max_pool", {"ceil_mode": np.True_}, {"ceil_mode": True}),
        ("max_pool", {"ceil_mode": 1}, {"ceil_mode": True}),
        ("average_pool", {"divisor_override": np.int32(2)}, {"divisor_override": 2}),
        ("lp_pool", {"p": np.float32(3)}, {"p": 3}),
        ("lp_pool", {"p": "inf"}, {"p": np.inf}),
    ],
    ids=str,
)
def test_spellings(op, typed, plain):
    wanted = Case(op, X, {"pool_size": 3, **plain}).expected().values
    agree(typed, getattr(ops, op)(X, **{"pool_size": 3, **typed}), wanted, 1e-5)


def test_in_one_dimension_a_bare_pair_is_before_and_after():
    x = X[:, :, 0]
    agree("padding", ops.max_pool(x, 3, 1, (2, 0)), ops.max_pool(x, 3, 1, "causal"))
    bare, nested = (ops.fractional_max_pool(x, boundaries=b) for b in ([0, 3, 8], [[0, 3, 8]]))
    agree("boundaries", bare, nested)


@pytest.mark.parametrize("adapter", EAGER, ids=str)
@pytest.mark.parametrize(
    "seed",
    [
        np.int64(5),
        [5, 0],
        np.uint32([5, 0]),
        tf.constant(5),
        torch.tensor([5, 0]),
        jnp.array([5, 0]),
    ],
    ids=lambda seed: type(seed).__name__,
)
def test_seeding(seed, adapter):
    (y,) = adapter.call(lambda x: ops.fractional_max_pool(x, 1.5, seed=seed), X)
    agree("y", y, ops.fractional_max_pool(X, 1.5, seed=5))


@pytest.mark.parametrize("adapter", EAGER, ids=str)
@pytest.mark.parametrize("owner", EAGER, ids=str)
def test_indices_and_edges_of_another_framework(owner, adapter):
    values, indices = ops.max_pool(X, 2, return_indices=True)
    (y,) = adapter.call(lambda x: ops.max_unpool(x, owner.tensor(indices), (8, 6)), values)
    agree("unpooled", y, ops.max_unpool(values, indices, (8, 6)))
    edges = [owner.tensor(np.arange(0, n + 1, 2, "int32")) for n in (8, 6)]
    agree(
        "pooled", adapter.call(lambda x: ops.fractional_max_pool(x, boundaries=edges), X)[0], values
    )


def test_ops_ignore_the_config_of_keras():
    keras.config.set_image_data_format("channels_first")
    try:
        assert ops.max_pool(X, 2).shape == (2, 4, 3, 4)
    finally:
        keras.config.set_image_data_format("channels_last")
