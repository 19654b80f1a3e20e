"""Times ONNX files of unpooling beside Python, and of ROI align beside the runtime's `RoiAlign`."""

import functools
import sys
from importlib.metadata import version

import numpy as np

from benchmarks import machine, options, roi, runtimes, timing
from benchmarks.cases import Case, noise
from benchmarks.results import OURS, Result, Table

PYTHON, ROI_ALIGN = "python", "RoiAlign"
CASES = (Case("pooling and unpooling", "max", (8, 56, 56, 64), 2), roi.CASES[0])


def _runs(case):
    import keras

    from keras_pooling import layers

    x, image = noise(case.shape, "float32"), keras.Input(case.shape[1:])
    if case in roi.CASES:
        boxes, given = roi.random_boxes(case), keras.Input((case.size, 4))
        model = keras.Model([image, given], layers.ROIAlign2D(roi.BINS)([image, given]))
        inputs, peer = [x, boxes], {ROI_ALIGN: roi.onnx_runtime(case, x, boxes)}
    else:
        pooled = layers.MaxPooling2D(case.size, return_indices=True)(image)
        model = keras.Model([image], layers.MaxUnpooling2D()([*pooled, image]))
        inputs, peer = [x], {PYTHON: functools.partial(model.predict_on_batch, [x])}
    expected = keras.ops.convert_to_numpy(model(inputs))
    run, _ = runtimes.session(model, *inputs)
    np.testing.assert_allclose(run()[0], expected, 0, 1e-4 * abs(expected).max())
    return {OURS: run, **peer}


def run(cases, given):
    import keras

    table = Table([PYTHON, ROI_ALIGN])
    for case in cases:
        table.add(Result(case.name, "predict", timing.race(_runs(case), given.rounds)))
    runtime = f"onnxruntime {version('onnxruntime')}"
    conditions = machine.conditions(runtime=runtime, allocator=given.allocator)
    table.write(given.out / f"exported-{keras.backend.backend()}-{given.allocator}.csv", conditions)


def main():
    parser = options.parser("benchmarks.exported", __doc__)
    machine.add_allocator_option(parser)
    parser.add_argument("--backends", nargs="+", default=["tensorflow", "torch"])
    given = parser.parse_args()
    if machine.is_child():
        return run(options.chosen(CASES, given.only), given)
    return machine.run_on_backends("benchmarks.exported", given)


if __name__ == "__main__":
    sys.exit(main())
