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
    """A model in ONNX Runtime. `ops` names its nodes, and `work` those that read the data."""

    LAYOUT = frozenset(("Cast", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze"))

    def __init__(self, folder, model, **options):
        import onnx
        import onnxruntime

        path = self.path = str(folder / "model.onnx")
        model.export(path, format="onnx", verbose=False, **options)
        graph = onnx.load(path).graph
        self.ops, self.work = [node.op_type for node in graph.node], []
        data = {argument.name for argument in graph.input}
        for node in graph.node:
            if node.op_type != "Shape" and data & set(node.input):
                data.update(node.output)
                self.work.append(node.op_type)
        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads = 1
        self.session = onnxruntime.InferenceSession(path, settings, ["CPUExecutionProvider"])

    def __call__(self, inputs):
        names = [argument.name for argument in self.session.get_inputs()]
        return self.session.run(None, dict(zip(names, inputs, strict=True)))

    def quantised(self, batches, **options):
        """Replaces the file by ONNX Runtime's static quantisation of it."""
        import onnx
        import onnxruntime
        from onnxruntime import quantization

        names = [argument.name for argument in self.session.get_inputs()]
        feeds = (dict(zip(names, batch, strict=True)) for batch in batches)

        class Reader(quantization.CalibrationDataReader):
            def get_next(self):
                return next(feeds, None)

        quantization.quantize_static(self.path, self.path, Reader(), **options)
        self.ops = [node.op_type for node in onnx.load(self.path).graph.node]
        self.session = onnxruntime.InferenceSession(self.path, providers=["CPUExecutionProvider"])
        return self


class Int8:
    """A model in LiteRT with integer ops, input and output alone, calibrated on `examples`."""

    def __init__(self, model, examples):
        import tensorflow as tf
        from ai_edge_litert.interpreter import Interpreter

        converter = tf.lite.TFLiteConverter.from_keras_model(model)
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
        converter.representative_dataset = lambda: ([x[None]] for x in examples)
        converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS_INT8]
        converter.inference_input_type = converter.inference_output_type = tf.int8
        self.interpreter = Interpreter(model_content=converter.convert())
        self.interpreter.allocate_tensors()
        self.subgraphs = self.interpreter.num_subgraphs()
        self.types = {np.dtype(t["dtype"]).name for t in self.interpreter.get_tensor_details()}
        (self.input,) = self.interpreter.get_input_details()
        (self.output,) = self.interpreter.get_output_details()

    def _quantised(self, x):
        scale, zero = self.input["quantization"]
        return np.clip(np.round(x / scale + zero), -128, 127).astype("int8")

    def rounded(self, x):
        """`x` as the model sees it."""
        scale, zero = self.input["quantization"]
        return (self._quantised(x).astype("float32") - zero) * np.float32(scale)

    def __call__(self, batch):
        (scale, zero), results = self.output["quantization"], []
        for x in self._quantised(batch):
            self.interpreter.set_tensor(self.input["index"], x[None])
            self.interpreter.invoke()
            results.append(self.interpreter.get_tensor(self.output["index"])[0])
        return (np.array(results, "float32") - zero) * scale


class LiteRT:
    """A model in LiteRT's interpreter. `ops` names the nodes of its main graph."""

    def __init__(self, folder, model, **options):
        import tensorflow as tf
        from ai_edge_litert import schema_py_generated as schema
        from ai_edge_litert.interpreter import Interpreter

        path = folder / "model.tflite"
        built_in = {"supported_ops": [tf.lite.OpsSet.TFLITE_BUILTINS]}
        model.export(path, format="litert", verbose=False, **{"target_spec": built_in, **options})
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
