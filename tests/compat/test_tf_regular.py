"""`tf_nn`'s regular pooling, against the installed TensorFlow."""

import inspect
import itertools
import re
import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
import torch

from keras_pooling.compat import tf_nn
from tests.frameworks import ADAPTERS, EAGER, GRAPH, JIT, TORCH, XLA

FORMATS = {1: ("NWC", "NCW"), 2: ("NHWC", "NCHW"), 3: ("NDHWC", "NCDHW")}


def negative(*shape, dtype="float32"):
    """Padding with zeros would win every window of this."""
    return np.random.default_rng(shape).integers(-9, 0, shape).astype(dtype)


def first(x):
    return np.moveaxis(x, -1, 1)


def close(ours, theirs):
    np.testing.assert_allclose(ours, np.asarray(theirs), rtol=1e-6, strict=True)


@pytest.mark.parametrize("name", tf_nn.__all__)
def test_signatures_are_tensorflows(name):
    def positional(module):
        found = inspect.signature(getattr(module, name)).parameters.values()
        return [
            (p.name, getattr(p.default, "name", p.default))
            for p in found
            if p.kind is p.POSITIONAL_OR_KEYWORD
        ]

    assert positional(tf_nn) == positional(tf.nn)


@pytest.mark.parametrize("rank", FORMATS)
@pytest.mark.parametrize("kind", ["MAX", "AVG"])
@pytest.mark.usefixtures("uncompiled")
def test_pool_over_a_grid(rank, kind):
    x, compared = negative(2, *(9, 8, 7)[:rank], 3), 0
    windows = [(1, 1, 1), (2, 2, 2), (3, 2, 1), (4, 3, 3)]
    strides = [(1, 1, 1), (2, 2, 2), (3, 1, 1)]
    rates = [(1, 1, 1), (2, 2, 2), (2, 3, 1)]
    for *sizes, padding in itertools.product(windows, strides, rates, ["VALID", "SAME"]):
        window, stride, rate = (size[:rank] for size in sizes)
        dilated = max(rate) > 1
        if np.greater(stride, window).any() or (dilated and (max(stride) > 1 or padding == "SAME")):
            continue  # TensorFlow refuses these
        theirs = tf.nn.pool(x, window, kind, stride, padding, None, rate)
        close(tf_nn.pool(x, window, kind, stride, padding, None, rate), theirs)
        ours = tf_nn.pool(first(x), window, kind, stride, padding, FORMATS[rank][1], rate)
        close(ours, first(theirs))
        compared += 1
    assert compared >= 22


@pytest.mark.usefixtures("uncompiled")
def test_pool_takes_dilations_that_tensorflow_refuses():
    x = np.float32([-1, -5, -3, -2, -4]).reshape(1, 5, 1)
    assert tf_nn.pool(x, [2], "max", [2], "same", None, [2]).ravel().tolist() == [-5, -2, -2]


@pytest.mark.parametrize("rank", FORMATS)
@pytest.mark.parametrize("kind", ["max", "avg"])
@pytest.mark.usefixtures("uncompiled")
def test_every_spelling_of_a_window(rank, kind):
    x, spatial = negative(2, *(9, 8, 7)[:rank], 3), [3, 2, 4][:rank]
    ksizes = [2, [3], spatial, [1, *spatial, 1]]
    for name in (f"{kind}_pool", f"{kind}_pool{rank}d"):
        ours, theirs = getattr(tf_nn, name), getattr(tf.nn, name)
        for arguments in itertools.product(ksizes, [None, 4, spatial[::-1]], ["VALID", "SAME"]):
            # Without oneDNN, TensorFlow's 3-D kernel shifts "SAME" windows that leave gaps.
            shifted = rank == 3 and arguments[1] is not None and arguments[2] == "SAME"
            oracle = XLA.compiled(theirs) if shifted else theirs
            close(ours(x, *arguments), oracle(x, *arguments))
        expected = first(theirs(x, spatial, 2, "SAME"))
        close(ours(first(x), [1, 1, *spatial], 2, "SAME", FORMATS[rank][1]), expected)


@pytest.mark.parametrize("pads", [[[1, 2]], [[2, 0]], [[1, 0], [2, 2]], [[0, 2], [1, 1]]])
@pytest.mark.usefixtures("uncompiled")
def test_explicit_padding(pads):
    x = negative(2, *(9, 8)[: len(pads)], 3)
    theirs = tf.nn.max_pool(x, 3, 2, [[0, 0], *pads, [0, 0]])
    close(tf_nn.max_pool(x, 3, 2, [[0, 0], *pads, [0, 0]]), theirs)
    ours = tf_nn.max_pool(first(x), 3, 2, [[0, 0], [0, 0], *pads], FORMATS[len(pads)][1])
    close(ours, first(theirs))


@pytest.mark.usefixtures("uncompiled")
def test_window_on_the_channel_axis():
    x = negative(2, 4, 5, 6)
    theirs = tf.nn.max_pool(x, [1, 1, 1, 3], [1, 1, 1, 3], "VALID")
    close(tf_nn.max_pool(x, [1, 1, 1, 3], [1, 1, 1, 3], "VALID"), theirs)
    close(tf_nn.max_pool(first(x), [1, 3, 1, 1], [1, 3, 1, 1], "VALID", "NCHW"), first(theirs))


@pytest.mark.parametrize("name", ["max_pool2d", "avg_pool2d"])
@pytest.mark.parametrize("data_format", FORMATS[2])
@pytest.mark.usefixtures("uncompiled")
def test_window_on_all_axes_is_a_volume(name, data_format):
    """Ties and all: the gradient goes to the first maximum of the whole box."""
    x, dy = negative(2, 5, 6, 7), negative(2, 3, 3, 4)
    box = [1, 2, 3, 3], [1, 2, 2, 2], "SAME"
    ours = TORCH.vjp(lambda x: getattr(tf_nn, name)(x, *box, data_format), dy, x)
    volume = getattr(tf_nn, name.replace("2d", "3d"))
    expected = TORCH.vjp(lambda x: volume(x[..., None], [2, 3, 3], 2, "SAME")[..., 0], dy, x)
    close(ours[0][0], expected[0][0])
    close(ours[1], expected[1])


@pytest.mark.parametrize("adapter", [*EAGER, GRAPH], ids=repr)
@pytest.mark.usefixtures("uncompiled")
def test_vectorised_channels(adapter):
    """TensorFlow has this layout on GPUs only, so its result is repacked from NHWC."""

    def packed(x):
        return np.reshape(x, (*x.shape[:3], 2, 4)).transpose(0, 3, 1, 2, 4)

    x = negative(3, 5, 6, 8, dtype="int8")
    window = [1, 1, 3, 2], 2, "SAME", "NCHW_VECT_C"
    (ours,) = adapter.call(lambda x: tf_nn.max_pool(x, *window), packed(x))
    close(ours, packed(tf.nn.max_pool(tf.constant(x), [3, 2], 2, "SAME").numpy()))


@pytest.mark.usefixtures("uncompiled")
def test_quantised_tensors_keep_their_type():
    x = negative(1, 2, 4, 4, 4, dtype="int8")
    y = tf_nn.max_pool2d(tf.bitcast(x, tf.qint8), 2, 2, "VALID", "NCHW_VECT_C")
    assert y.dtype == tf.qint8
    close(tf.bitcast(y, tf.int8).numpy(), x.reshape(1, 2, 2, 2, 2, 2, 4).max((3, 5)))


@pytest.mark.parametrize("adapter", [*EAGER, XLA], ids=repr)
def test_integer_averages_truncate_exactly(adapter):
    x = np.int32([-7, 0, 2**29 + 1, 2**29 + 2, 7]).reshape(1, 5, 1)
    (y,) = adapter.call(lambda x: tf_nn.avg_pool(x, 2, 2, "SAME"), x)
    np.testing.assert_array_equal(y, np.int32([[[-3], [2**29 + 1], [7]]]), strict=True)


def test_integer_averages_truncate_once_and_do_not_wrap():
    x = np.int8([[127, 126], [127, 124]]).reshape(1, 2, 2)
    y = tf_nn.avg_pool(x, [1, 2, 2], 1, "VALID")
    np.testing.assert_array_equal(y, np.int8([[[126]]]), strict=True)


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize("padding", ["VALID", "SAME"])
@pytest.mark.parametrize("dtype", [tf.int64, tf.int32, np.int32, torch.int64, "int32"], ids=str)
@pytest.mark.usefixtures("uncompiled")
def test_argmax_is_tensorflows(batched, padding, dtype):
    x = negative(3, 7, 6, 2)
    ours = tf_nn.max_pool_with_argmax(x, [3, 2], 2, padding, "NHWC", dtype, batched)
    wanted = tf.int64 if "64" in str(dtype) else tf.int32
    theirs = tf.nn.max_pool_with_argmax(x, [3, 2], 2, padding, "NHWC", wanted, batched)
    close(ours.output, theirs.output)
    np.testing.assert_array_equal(ours.argmax, theirs.argmax.numpy(), strict=True)


def several(nn, x):
    y, argmax = nn.max_pool_with_argmax(x, 3, 2, "SAME", include_batch_in_index=True)
    depthwise = nn.max_pool(x, [1, 1, 1, 2], [1, 1, 1, 2], "VALID")
    return y + nn.avg_pool(x, 3, 2, "SAME"), argmax, depthwise


@pytest.mark.parametrize("adapter", [a for a in ADAPTERS if a.differentiable], ids=repr)
def test_every_framework_gives_tensorflows_values_and_gradient(adapter):
    x, dy = negative(2, 7, 6, 4), negative(2, 4, 3, 4)
    expected, slope = EAGER[1].vjp(lambda x: several(tf.nn, x), dy, x)
    results, gradient = adapter.vjp(lambda x: several(tf_nn, x), dy, x)
    for ours, theirs in zip((*results, gradient), (*expected, slope), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-5)


def test_one_graph_serves_all_sizes():
    signature = [tf.TensorSpec((None,) * 4)]
    graph = tf.function(lambda x: several(tf_nn, x), input_signature=signature, autograph=False)
    for x in (negative(2, 7, 6, 4), negative(3, 4, 9, 2)):
        for ours, theirs in zip(graph(x), several(tf.nn, x), strict=True):
            close(ours.numpy(), theirs)


def test_torch_compiles_it_whole():
    x = negative(2, 7, 6, 4)
    compiled = torch.compile(lambda x: several(tf_nn, x), backend="aot_eager", fullgraph=True)
    for ours, theirs in zip(compiled(torch.tensor(x)), several(tf.nn, x), strict=True):
        close(ours.numpy(), theirs)


@pytest.mark.parametrize("shape", [(0, 4, 4, 2), (2, 4, 4, 0)])
def test_empty_input(shape):
    y = tf_nn.max_pool(np.zeros(shape, "float32"), [1, 2, 2, 2], [1, 2, 2, 2], "VALID")
    assert y.shape == (shape[0], 2, 2, shape[3] // 2)


REFUSED = [
    ("max_pool", {"ksize": 0}, "ksize=0"),
    ("max_pool", {"ksize": 1.5}, "ksize=1.5"),
    ("max_pool", {"ksize": [2, 2, 2]}, "ksize=[2, 2, 2]"),
    ("max_pool", {"ksize": [2, 1, 1, 1]}, "ksize=[2, 1, 1, 1]"),
    ("avg_pool", {"ksize": 7}, "ksize=(7, 7)"),
    ("avg_pool", {"ksize": [1, 1, 1, 5]}, "ksize=(5,)"),
    ("max_pool", {"strides": True}, "strides=True"),
    ("max_pool", {"padding": "causal"}, "padding='causal'"),
    ("max_pool", {"padding": 1}, "padding=1"),
    ("max_pool", {"padding": [[0, 0], [2, 0], [0, 0], [0, 0]]}, "padding=((2, 0), (0, 0))"),
    ("max_pool", {"padding": [[0, 0]] * 3 + [[0, 1]]}, "padding=[[0, 0], [0, 0], [0, 0], [0, 1]]"),
    ("max_pool", {"data_format": "NWC"}, "data_format='NWC'"),
    ("max_pool", {"data_format": "NCHW_VECT_C"}, "input.shape=(1, 6, 6, 4)"),
    ("max_pool3d", {}, "input.shape=(1, 6, 6, 4)"),
    ("max_pool_with_argmax", {"data_format": "NCHW"}, "data_format='NCHW'"),
    ("max_pool_with_argmax", {"ksize": [1, 1, 1, 2]}, "ksize=[1, 1, 1, 2]"),
    ("max_pool_with_argmax", {"output_dtype": "float32"}, "output_dtype='float32'"),
]


@pytest.mark.parametrize(("name", "change", "received"), REFUSED)
def test_refusals_name_the_callers_argument(name, change, received):
    arguments = {"ksize": 2, "strides": 2, "padding": "VALID", **change}
    pattern = rf"(?m)^`{re.match(r'[a-z_]+', received)[0]}` .* Received: {re.escape(received)}$"
    for adapter in (*EAGER, JIT):
        with pytest.raises(ValueError, match=pattern):
            adapter.call(lambda x: getattr(tf_nn, name)(x, **arguments), negative(1, 6, 6, 4))


def test_other_refusals():
    x = negative(1, 4, 1)
    with pytest.raises(ValueError, match="pooling_type='SUM'"):
        tf_nn.pool(x, [2], "SUM")
    with pytest.raises(ValueError, match=r"window_shape=\(3,\)"):
        tf_nn.pool(x, [3], "MAX", dilations=[2])
    with pytest.raises(TypeError, match=r"input\.dtype=complex64"):
        tf_nn.max_pool(x.astype("complex64"), 2, 2, "VALID")
    with pytest.raises(TypeError, match="MaxPooling2D"):
        tf_nn.max_pool(keras.Input((4, 4, 1)), 2, 2, "VALID")
    huge = np.broadcast_to(np.uint8(0), (1, 2**11, 2**11, 2**10))
    with pytest.raises(ValueError, match="output_dtype='int32'"):
        tf_nn.max_pool_with_argmax(huge, 2, 2, "VALID", output_dtype="int32")


def test_no_framework_is_imported():
    script = """
import sys, numpy as np, keras_pooling
from keras_pooling.compat import tf_nn, torch_nn
with keras_pooling.use_engine("numpy"):
    tf_nn.fractional_avg_pool(np.ones((1, 6, 6, 1)), 1.5, seed=1)
    tf_nn.max_pool_with_argmax(np.ones((1, 6, 6, 1)), 2, 2, "SAME")
    torch_nn.fractional_max_pool2d(np.ones((1, 6, 6)), 2, 4)
print(sorted({"keras", "tensorflow", "jax", "torch"} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"
