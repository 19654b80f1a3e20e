"""Times `roi_align` beside ONNX Runtime's `RoiAlign`, and with its gradient beside TensorFlow's."""

import functools
import sys

import numpy as np

from benchmarks import machine, options, scaling, timing
from benchmarks.cases import BOTH, FORWARD, Case, noise
from benchmarks.results import OURS, Result, Table
from keras_pooling import ops

BINS = 7
CASES = (
    Case("256 boxes each, 2 samples", "roi", (2, 50, 68, 256), 256, stride=2),
    Case("512 boxes, 2 samples", "roi", (1, 200, 272, 256), 512, stride=2),
    Case("256 boxes each, adaptive", "roi", (2, 50, 68, 256), 256),
)
"""A case's `size` is its number of boxes, and its `stride` is the sampling ratio."""


def random_boxes(case):
    corners = np.random.default_rng(0).random((case.shape[0], case.size, 2, 2), np.float32)
    return (np.sort(corners, 2) * np.float32(case.sizes)).reshape(-1, case.size, 4)


def onnx_runtime(case, x, boxes):
    import onnxruntime
    from onnx import helper

    bins = {"output_height": BINS, "output_width": BINS, "sampling_ratio": case.stride or 0}
    feed = {
        "x": np.moveaxis(x, -1, 1).copy(),
        "boxes": boxes.reshape(-1, 4)[:, [1, 0, 3, 2]].copy(),
        "samples": np.arange(len(x)).repeat(case.size),
    }
    types = {name: helper.np_dtype_to_tensor_dtype(array.dtype) for name, array in feed.items()}
    *inputs, output = (
        helper.make_tensor_value_info(name, types.get(name, types["x"]), None)
        for name in (*feed, "y")
    )
    graph = helper.make_graph(
        [helper.make_node("RoiAlign", feed, ["y"], **bins)], "roi", inputs, [output]
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 16)], ir_version=8)
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = machine.THREADS
    session = onnxruntime.InferenceSession(model.SerializeToString(), settings)
    return functools.partial(session.run, None, feed)


def cropped(x, boxes):
    """The usual stand-in on TensorFlow, which samples at other points."""
    import tensorflow as tf

    batch, count, _ = boxes.shape
    shares = tf.reshape(boxes, (-1, 4)) / [*x.shape[1:3], *x.shape[1:3]]
    crops = tf.image.crop_and_resize(x, shares, np.arange(batch).repeat(count), [2 * BINS] * 2)
    return tf.reshape(tf.nn.avg_pool2d(crops, 2, 2, "VALID"), (batch, count, BINS, BINS, -1))


def entries(case):
    """Ours on each framework, with TensorFlow both eager and in a graph that may be exported."""
    import tensorflow as tf

    from benchmarks import contestants

    def pool(x, boxes):
        return ops.roi_align(x, boxes, BINS, sampling_ratio=case.stride)

    graph = contestants.on_tensorflow(pool)
    eager = graph._replace(forward=graph.forward.python_function, both=graph.both.python_function)
    tf.get_logger().setLevel("ERROR")
    return {
        OURS: contestants.on_torch(pool, "cpu"),
        f"{OURS}_jax": contestants.on_jax(pool, "cpu"),
        f"{OURS}_tensorflow": graph,
        f"{OURS}_tensorflow_eager": eager,
    }


def contest(case, rounds):
    from benchmarks import contestants

    x, boxes = case.data(), random_boxes(case)
    dy = noise((len(x), case.size, BINS, BINS, x.shape[-1]), "float32")
    runs = {FORWARD: {"peer": onnx_runtime(case, x, boxes)}, BOTH: {}}
    wanted = np.moveaxis(runs[FORWARD]["peer"]()[0], 1, -1).reshape(dy.shape)
    for name, entry in {**entries(case), "peer": contestants.on_tensorflow(cropped)}.items():
        own_x, own_dy, own_boxes = map(entry.tensor, (x, dy, boxes))
        runs[BOTH][name] = functools.partial(entry.both, own_x, own_dy, own_boxes)
        timing.settle(runs[BOTH][name]())
        if name != "peer":
            runs[FORWARD][name] = functools.partial(entry.forward, own_x, own_boxes)
            np.testing.assert_allclose(entry.array(runs[FORWARD][name]()[0]), wanted, atol=0.05)
    return [Result(case.name, step, timing.race(runs[step], rounds)) for step in runs]


def on_a_pyramid(rounds):
    """Four levels beside `roi_align` of the same boxes on the largest, which is the peer here."""
    from benchmarks import contestants

    case, strides = CASES[1], (4, 8, 16, 32)
    levels = [noise((1, *(4 * n // s for n in case.sizes), 256), "float32") for s in strides]
    boxes, dy = 4 * random_boxes(case), noise((1, case.size, BINS, BINS, 256), "float32")

    def pyramid(*x):
        return ops.multiscale_roi_align(x[:-1], x[-1], BINS, strides=strides)

    def largest(*x):
        return ops.roi_align(x[0], x[-1], BINS, spatial_scale=1 / 4)

    def on_tensorflow(pool):
        graph = contestants.on_tensorflow(pool)
        return graph._replace(
            forward=graph.forward.python_function, both=graph.both.python_function
        )

    frameworks = {
        "torch": lambda pool: contestants.on_torch(pool, "cpu"),
        "JAX": lambda pool: contestants.on_jax(pool, "cpu"),
        "TensorFlow, eager": on_tensorflow,
        "TensorFlow, in a graph": contestants.on_tensorflow,
    }
    for name, make in frameworks.items():
        runs = {FORWARD: {}, BOTH: {}}
        for key, entry in ((OURS, make(pyramid)), ("peer", make(largest))):
            x, own_dy, *rest = map(entry.tensor, (levels[0], dy, *levels[1:], boxes))
            runs[FORWARD][key] = functools.partial(entry.forward, x, *rest)
            runs[BOTH][key] = functools.partial(entry.both, x, own_dy, *rest)
        for step, pair in runs.items():
            yield Result(f"four levels on {name}", step, timing.interleave(pair, rounds))


def memory(case):
    """Peak memory of a forward pass beyond its input and output, at ten times the boxes too."""
    for count in (case.size, 10 * case.size):
        x, boxes = case.data(), random_boxes(case._replace(size=count))
        for name, entry in entries(case).items():
            run = functools.partial(entry.forward, entry.tensor(x), entry.tensor(boxes))
            extra, (y,) = scaling.peak(lambda run=run: [np.asarray(run()[0])])
            scaling.report(f"{case.label}: {count}, {name}", extra / y.nbytes, "outputs")


def main():
    parser = options.parser("benchmarks.roi", __doc__)
    parser.add_argument("--memory", action="store_true", help="measure memory instead of time")
    parser.add_argument("--pyramid", action="store_true", help="time four levels beside one")
    given = parser.parse_args()
    chosen = options.chosen(CASES, given.only)
    if not machine.is_child():
        # TensorFlow's own allocator would keep what an earlier case took.
        allocator = {"TF_ENABLE_ONEDNN_OPTS": "0"} if given.memory else {}
        return machine.run_child("benchmarks.roi", "default", sys.argv[1:], **allocator)
    if given.memory:
        for case in chosen:
            memory(case)
        return None
    if given.pyramid:
        table = Table(["peer"])
        for result in on_a_pyramid(given.rounds):
            table.add(result)
        return table.write(
            given.out / "pyramid-default.csv", machine.conditions(allocator="default")
        )
    table = Table(["peer"], tuple(entries(chosen[0])))
    for case in chosen:
        for result in contest(case, given.rounds):
            table.add(result)
    table.write(given.out / "roi-default.csv", machine.conditions(allocator="default"))


if __name__ == "__main__":
    sys.exit(main())
