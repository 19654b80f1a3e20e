"""Times a small CNN in ONNX Runtime and LiteRT: with our layers, their twins and Keras's."""

import functools
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks import machine, options, timing
from benchmarks.results import KERAS, OURS, Result, Table

TWIN = f"{OURS}_twin"
_SHAPE = (32, 32, 3)


class Job(NamedTuple):
    label: str
    runtime: str
    batch: int

    @property
    def name(self):
        return f"{self.label} pooling in {self.runtime}, batch {self.batch}"


JOBS = tuple(
    Job(label, runtime, batch)
    for runtime in ("ONNX Runtime", "LiteRT")
    for label in ("max", "average", "fractional max")
    for batch in (1, 32)
)


def _network(pools):
    import keras

    stack = [keras.Input(_SHAPE)]
    for filters, pool in zip((16, 32), pools, strict=True):
        stack += [keras.layers.Conv2D(filters, 3, padding="same", activation="relu"), pool]
    return keras.Sequential([*stack, keras.layers.Flatten(), keras.layers.Dense(10)])


def session(model, *inputs):
    """A run of the model's ONNX file, and the number of its nodes."""
    import onnx
    import onnxruntime

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = machine.THREADS
    # Each session has its own threads, which would spin through the next one's turn.
    settings.add_session_config_entry("session.force_spinning_stop", "1")
    with tempfile.TemporaryDirectory() as folder:
        path = str(Path(folder, "model.onnx"))
        model.export(path, format="onnx", verbose=False)
        loaded = onnxruntime.InferenceSession(path, settings, ["CPUExecutionProvider"])
        nodes = len(onnx.load(path).graph.node)
    feed = {each.name: x for each, x in zip(loaded.get_inputs(), inputs, strict=True)}
    return functools.partial(loaded.run, None, feed), nodes


def _interpreter(model, x):
    from ai_edge_litert import schema_py_generated as schema
    from ai_edge_litert.interpreter import Interpreter

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.tflite")
        model.export(path, format="litert", verbose=False)
        # With more threads, each interpreter's would spin through the next one's turn.
        runner = Interpreter(model_content=path.read_bytes(), num_threads=1).get_signature_runner()
        nodes = len(schema.ModelT.InitFromPackedBuf(path.read_bytes(), 0).subgraphs[0].operators)
    feed = dict.fromkeys(runner.get_input_details(), x)
    return lambda: [*runner(**feed).values()], nodes


def _runs(job):
    """A run and a count of nodes for each contestant, whose file predicts what its model does."""
    import keras

    from keras_pooling import from_keras, layers, to_keras

    keras.utils.set_random_seed(0)
    if job.label == "fractional max":
        ours = _network([layers.FractionalMaxPooling2D(1.5) for _ in range(2)])
        # Keras has no such layer. Cropped, its 2x2 windows give the same sizes: 32 to 21 to 14.
        crops = [keras.layers.Cropping2D(cut) for cut in (5, 3)]
        theirs = _network([keras.Sequential([c, keras.layers.MaxPooling2D(2, 1)]) for c in crops])
        theirs.set_weights(ours.get_weights())
    else:
        kind = keras.layers.MaxPooling2D if job.label == "max" else keras.layers.AveragePooling2D
        theirs = _network([kind(2) for _ in range(2)])
        ours = from_keras(theirs)
    x, runs, nodes = np.random.default_rng(0).random((job.batch, *_SHAPE), "float32"), {}, {}
    for name, model in {OURS: ours, TWIN: to_keras(ours), KERAS: theirs}.items():
        expected = model(x).numpy()
        export = _interpreter if job.runtime == "LiteRT" else session
        runs[name], nodes[f"{name}_nodes"] = export(model, x)
        np.testing.assert_allclose(runs[name]()[0], expected, 0, 1e-4 * abs(expected).max())
    return runs, nodes


def run(jobs, given):
    table = Table([KERAS], (OURS, TWIN))
    for job in jobs:
        runs, nodes = _runs(job)
        result = Result(job.name, "predict", timing.interleave(runs, given.rounds))
        table.append(result.row(table.ours, table.peers) | nodes)
    runtime = ", ".join(f"{name} {version(name)}" for name in ("onnxruntime", "ai-edge-litert"))
    conditions = machine.conditions(runtime=runtime, allocator=given.allocator)
    table.write(given.out / f"runtimes-{given.allocator}.csv", conditions)


def main():
    parser = options.parser("benchmarks.runtimes", __doc__)
    machine.add_allocator_option(parser)
    given = parser.parse_args()
    jobs = options.chosen(JOBS, given.only)
    if machine.is_child():
        return run(jobs, given)
    return machine.run_child(
        "benchmarks.runtimes", given.allocator, sys.argv[1:], KERAS_BACKEND="tensorflow"
    )


if __name__ == "__main__":
    sys.exit(main())
