"""`roi_align` against the exact reference and ONNX Runtime."""

import numpy as np
import pytest

from keras_pooling import ops
from tests import roi_reference
from tests.conformance import data, inf, nan, numpy_dtype
from tests.frameworks import EAGER, GRAPH, JAX, JIT, NUMPY, TENSORFLOW, TORCH, XLA

ADAPTERS = (*EAGER, GRAPH, XLA)
SIZES = {1: (11,), 2: (10, 7), 3: (5, 4, 6)}
each_adapter = pytest.mark.parametrize("adapter", ADAPTERS, ids=repr)
each_sampling = pytest.mark.parametrize("ratio", [2, None])


def example(rank, kind="distinct", seed=0):
    """Boxes inside, across and outside the input, and empty, reversed and non-finite ones."""
    rng = np.random.default_rng(seed)
    boxes = np.sort(rng.integers(-12, 48, (2, 12, 2, rank)) / 4, 2)
    boxes[0, 0], boxes[0, 1] = boxes[0, 0, ::-1], boxes[0, 1, :1]
    boxes[0, 2] = [[-0.5] * rank, [-0.5] * rank]  # on the first point in range
    boxes[0, 3] = np.add(SIZES[rank], 0.5)  # on the last
    boxes[0, 4], boxes[0, 5] = [[-30] * rank, [-20] * rank], [[-40] * rank, [56] * rank]
    boxes[1, :3, 1, -1] = nan, inf, -inf
    x = data(rng, (2, *SIZES[rank], 3), "float32", "distinct")
    if kind == "special":
        x.flat[rng.choice(x.size, 9, replace=False)] = [nan, inf, -inf] * 3
    return x, boxes.reshape(2, 12, 2 * rank).astype("float32")


def check(adapter, x, boxes, **options):
    wanted = roi_reference.roi_align(x, boxes, **options)

    def pool(x, boxes):
        return ops.roi_align(x, boxes, **options)

    if adapter.differentiable and np.isfinite(x).all():
        dy = data(np.random.default_rng(1), wanted.values.shape, x.dtype.name)
        (y,), dx = adapter.vjp(pool, dy, x, boxes)
        np.testing.assert_allclose(dx, wanted.gradient(dy), 1e-5, 2e-5)
    else:
        (y,) = adapter.call(pool, x, boxes)
    np.testing.assert_allclose(y, wanted.values.astype(x.dtype), 1e-5, 1e-5, strict=True)


@pytest.mark.each_value(2)
@each_adapter
@each_sampling
@pytest.mark.parametrize("rank", SIZES)
def test_values_and_gradients_equal_the_reference(adapter, ratio, rank):
    x, boxes = example(rank)
    options = {"output_size": (3, 2, 2)[:rank], "sampling_ratio": ratio, "aligned": rank != 3}
    if rank == 1:
        x, options["data_format"] = np.moveaxis(x, -1, 1), "channels_first"
    check(adapter, x, boxes, **options)


@pytest.mark.parametrize("rank", SIZES)
@pytest.mark.parametrize("ratio", [1, 2, 3, 40, 0, -1])
@pytest.mark.parametrize("aligned", [True, False])
def test_every_sampling_and_alignment_keeps_nan_in_its_bins(rank, ratio, aligned):
    x, boxes = example(rank, "special", seed=ratio + 2)
    options = {"sampling_ratio": ratio, "aligned": aligned, "spatial_scale": 0.5}
    with np.errstate(invalid="ignore"):
        check(
            NUMPY,
            np.moveaxis(x, -1, 1),
            boxes * 2,
            output_size=2,
            data_format="channels_first",
            **options,
        )


@pytest.mark.parametrize("adapter", ADAPTERS[1:], ids=repr)
@each_sampling
def test_nan_and_infinity_reach_only_their_own_bins(adapter, ratio):
    check(adapter, *example(2, "special"), output_size=(3, 2), sampling_ratio=ratio)


@pytest.mark.each_value(1)
@pytest.mark.parametrize("adapter", [NUMPY, TENSORFLOW, GRAPH, JIT, TORCH], ids=repr)
@pytest.mark.parametrize(("rank", "ratio"), [(1, None), (1, 64), (2, None), (3, 3)])
def test_a_large_input_that_is_read_in_tiles(adapter, rank, ratio):
    """With 64 samples a bin, float32 holds their positions exactly, even near cell 700."""
    sizes, rng = {1: (700,), 2: (41, 30), 3: (12, 9, 11)}[rank], np.random.default_rng(rank)
    x, boxes = data(rng, (2, *sizes, 2), "float32"), example(rank)[1]
    boxes[1] *= np.tile(np.float32(sizes) // 8, 2)
    options = {"output_size": (2, 3, 1)[:rank], "sampling_ratio": ratio, "aligned": rank != 3}
    check(adapter, x, boxes, **options)
    if not adapter.traced:
        x.flat[rng.choice(x.size, 9, replace=False)] = [nan, inf, -inf] * 3
        with np.errstate(invalid="ignore"):
            check(adapter, x, boxes, **options)


@pytest.mark.parametrize("adapter", [NUMPY, JIT, XLA], ids=repr)
def test_a_size_that_is_a_multiple_of_the_bins_takes_no_extra_sample(adapter):
    x = data(np.random.default_rng(0), (1, 200, 1), "float32")
    boxes = np.array([[[0.25, 0.25 + 7 * g] for g in range(1, 28)]], "float32")
    (y,) = adapter.call(lambda *a: ops.roi_align(*a, 7, sampling_ratio=None), x, boxes)
    wanted = roi_reference.roi_align(x, boxes, 7, sampling_ratio=None).values
    np.testing.assert_allclose(y, wanted, atol=1e-4)


@each_sampling
@pytest.mark.parametrize("aligned", [True, False])
def test_onnx_runtime_agrees(ratio, aligned):
    import onnx
    import onnxruntime

    x, boxes = example(2)
    boxes = boxes[1:, 3:] * 4 + 0.3  # it refuses the reversed and the non-finite
    node = onnx.helper.make_node(
        "RoiAlign",
        ["x", "boxes", "samples"],
        ["y"],
        output_height=3,
        output_width=4,
        sampling_ratio=ratio or 0,
        spatial_scale=0.25,
        coordinate_transformation_mode="half_pixel" if aligned else "output_half_pixel",
    )
    info = onnx.helper.make_tensor_value_info
    inputs = [info("x", 1, None), info("boxes", 1, None), info("samples", 7, None)]
    graph = onnx.helper.make_graph([node], "roi", inputs, [info("y", 1, None)])
    versions = {"opset_imports": [onnx.helper.make_opsetid("", 16)], "ir_version": 8}
    model = onnx.helper.make_model(graph, **versions).SerializeToString()
    x = np.moveaxis(x[1:], -1, 1).copy()
    feed = {"x": x, "boxes": boxes[0][:, [1, 0, 3, 2]], "samples": np.zeros(9, "int64")}
    (wanted,) = onnxruntime.InferenceSession(model).run(None, feed)
    options = {"spatial_scale": 0.25, "sampling_ratio": ratio, "aligned": aligned}
    y = ops.roi_align(x, boxes, (3, 4), "channels_first", **options)
    np.testing.assert_allclose(y[0], wanted, atol=1e-5)


@each_sampling
def test_huge_boxes_give_finite_values_at_once(ratio):
    boxes = [[[0, 0, size, size], [-size, -size, size, size]] for size in (1e6, 1e12, 3e38)]
    with np.errstate(over="ignore", invalid="ignore"):
        y = ops.roi_align(np.ones((3, 4, 4, 1), "float32"), boxes, 2, sampling_ratio=ratio)
    np.testing.assert_allclose(y, 0, atol=1e-9)
    if ratio is None:  # 5 of the first bin's 500,000 samples are in range on each axis
        np.testing.assert_allclose(y[0, 0, 0, 0], 1e-10, 1e-5)


@pytest.mark.parametrize("adapter", EAGER, ids=repr)
@each_sampling
@pytest.mark.parametrize(("batch", "count"), [(0, 2), (2, 0)])
def test_no_samples_or_no_boxes(adapter, ratio, batch, count):
    x, boxes = np.ones((batch, 4, 5, 3), "float32"), np.ones((batch, count, 4), "float32")
    check(adapter, x, boxes, output_size=2, sampling_ratio=ratio)


@pytest.mark.parametrize("adapter", EAGER, ids=repr)
@pytest.mark.parametrize("dtype", ["bfloat16", "float64", "uint8"])
def test_coordinates_keep_their_precision_whatever_the_input(adapter, dtype):
    x = (np.arange(1200) % 2 * 200).astype(numpy_dtype(dtype)).reshape(1, -1, 1)
    (y,) = adapter.call(lambda x: ops.roi_align(x, [[[1001.25, 1002.25]]], 1, sampling_ratio=1), x)
    assert (y.item(), y.dtype.name) == (150, "float32" if dtype == "uint8" else dtype)


@pytest.mark.each_value(1)
@pytest.mark.parametrize("adapter", [TENSORFLOW, JAX, TORCH], ids=repr)
@each_sampling
def test_second_derivatives_and_no_gradient_for_boxes(adapter, ratio):
    x, boxes = example(2)
    linear = roi_reference.roi_align(x, boxes, 2, sampling_ratio=ratio)

    def pool(x, boxes):
        return ops.roi_align(x, boxes, 2, sampling_ratio=ratio)

    def slope(x, boxes):
        return adapter.pull(lambda x: [pool(x, boxes)], x, pool(x, boxes))[1]

    _, curvature = adapter.vjp(slope, x, x, boxes)
    np.testing.assert_allclose(curvature, linear.gradient(linear.values), atol=2e-5)
    _, of_boxes = adapter.vjp(lambda b, x: pool(x, b), linear.values.astype("float32"), boxes, x)
    assert not of_boxes.any()


@pytest.mark.slow_except("(xla|torch.compile)-2|(graph|jax.export)-None")
@each_sampling
@pytest.mark.parametrize("compiler", ["graph", "xla", "jax.export", "torch.compile"])
def test_one_program_takes_any_number_of_boxes(compiler, ratio):
    def pool(x, boxes):
        return ops.roi_align(x, boxes, (3, 2), sampling_ratio=ratio)

    x, boxes = example(2)
    if compiler == "jax.export":
        jax, adapter = JAX.module, JAX
        shapes = jax.export.symbolic_args_specs((x, boxes), ("b, h, w, 3", "b, k, 4"))
        program = jax.export.export(jax.jit(pool))(*shapes).call
    elif compiler == "torch.compile":
        adapter = TORCH
        program = TORCH.module.compile(pool, fullgraph=True, dynamic=True, backend="aot_eager")
    else:
        tf, adapter = TENSORFLOW.module, TENSORFLOW
        specs = tf.TensorSpec((None, None, None, 3)), tf.TensorSpec((None, None, 4))
        program = tf.function(pool, specs, jit_compile=compiler == "xla")
    for count in (12, 5):
        (y,) = adapter.call(program, x, boxes[:, :count])
        wanted = roi_reference.roi_align(x, boxes[:, :count], (3, 2), sampling_ratio=ratio)
        np.testing.assert_allclose(y, wanted.values, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("boxes", np.zeros((3, 4))),
        ("boxes", np.zeros((1, 3, 5))),
        ("boxes", np.zeros((2, 3, 4))),
        ("boxes", "0 0 1 1"),
        ("output_size", 0),
        ("output_size", (2, 2, 2)),
        ("output_size", 2**24),
        ("spatial_scale", 0),
        ("spatial_scale", nan),
        ("sampling_ratio", -2),
        ("sampling_ratio", 1.5),
        ("aligned", "yes"),
    ],
)
def test_bad_arguments_are_named(name, value):
    arguments = {"boxes": np.zeros((1, 3, 4)), "output_size": 2, name: value}
    with pytest.raises((TypeError, ValueError), match=f"`{name}` .*Received: {name}"):
        ops.roi_align(np.zeros((1, 4, 4, 1)), **arguments)


@pytest.mark.slow
@each_sampling
@pytest.mark.parametrize(("batch", "count"), [(0, 2), (2, 0)])
def test_a_graph_of_unknown_sizes_takes_no_samples_or_no_boxes(ratio, batch, count):
    tf, x = TENSORFLOW.module, np.ones((batch, 4, 5, 3), "float32")

    def both(x, boxes):
        def pool(x):
            options = {"output_size": 2, "sampling_ratio": ratio}
            on_levels = ops.multiscale_roi_align([x, x], boxes, strides=(1, 2), **options)
            return [ops.roi_align(x, boxes, **options) + on_levels]

        return TENSORFLOW.pull(pool, x, None)

    specs = tf.TensorSpec((None, None, None, 3)), tf.TensorSpec((None, None, 4))
    (y,), dx = tf.function(both, specs, autograph=False)(x, np.ones((batch, count, 4), "float32"))
    assert y.shape == (batch, count, 2, 2, 3) and np.array_equal(dx, x * 0)
