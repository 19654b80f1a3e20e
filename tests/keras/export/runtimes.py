"""Each exported format as a function from a list of arrays to a list of arrays."""

import subprocess
import sys
from pathlib import Path

import numpy as np


def served(folder, model, batches):
    """What a SavedModel of `model` gives for each batch, in a process that has TensorFlow alone."""
    model.export(folder / "model", verbose=False)
    for number, batch in enumerate(batches):
        np.savez(folder / f"input{number}.npz", *batch)
    script = Path(__file__).with_name("serve.py")
    subprocess.run([sys.executable, "-I", script], cwd=folder, check=True, timeout=300)
    return [dict(np.load(folder / f"output{number}.npz")) for number in range(len(batches))]


class Onnx:
    """A model in ONNX Runtime. `ops` names the nodes of its graph."""

    def __init__(self, folder, model, **options):
        import onnx
        import onnxruntime

        path = str(folder / "model.onnx")
        model.export(path, format="onnx", verbose=False, **options)
        self.ops = [node.op_type for node in onnx.load(path).graph.node]
        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads = 1
        self.session = onnxruntime.InferenceSession(path, settings, ["CPUExecutionProvider"])

    def __call__(self, inputs):
        names = [argument.name for argument in self.session.get_inputs()]
        return self.session.run(None, dict(zip(names, inputs, strict=True)))


class LiteRT:
    """A model in LiteRT's interpreter. `ops` names the nodes of its main graph."""

    def __init__(self, folder, model):
        import tensorflow as tf
        from ai_edge_litert import schema_py_generated as schema
        from ai_edge_litert.interpreter import Interpreter

        path = folder / "model.tflite"
        built_in = {"supported_ops": [tf.lite.OpsSet.TFLITE_BUILTINS]}
        model.export(path, format="litert", verbose=False, target_spec=built_in)
        graph = schema.ModelT.InitFromPackedBuf(path.read_bytes(), 0)
        names = {
            code: name for name, code in vars(schema.BuiltinOperator).items() if name.isupper()
        }
        self.ops = [
            names[graph.operatorCodes[op.opcodeIndex].builtinCode]
            for op in graph.subgraphs[0].operators
        ]
        self.runner = Interpreter(str(path)).get_signature_runner("serving_default")

    def __call__(self, inputs):
        names = sorted(self.runner.get_input_details())
        outputs = self.runner(**dict(zip(names, inputs, strict=True)))
        return [outputs[name] for name in sorted(outputs)]
