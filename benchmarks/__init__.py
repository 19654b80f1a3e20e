"""Benchmarks, run from the checkout. Each command takes `--help`.

- `python -m benchmarks.models`: whole models with our layers, beside the same with Keras's.
- `python -m benchmarks`: the ops beside TensorFlow's, torch's and JAX's, on the CPU.
- `python -m benchmarks.gpu`: the same cases beside torch's and JAX's, on a GPU.
- `python -m benchmarks.counts`: a GPU's launches, bytes and waits, without a GPU (`make counts`).
- `python -m benchmarks.counts.instructions`: the CUDA kernels' instructions for each byte.
- `python -m benchmarks.host`: the host's time for a fractional step on torch without CuPy.
- `python -m benchmarks.compilers`: the ops beside the stock ones, under XLA and `torch.compile`.
- `python -m benchmarks.layers`: single layers in training and prediction, beside Keras's own.
- `python -m benchmarks.arrays`: `axes=` beside SciPy and scikit-image, and minima beside maxima.
- `python -m benchmarks.roi`: ROI align beside ONNX Runtime and TensorFlow.
- `python -m benchmarks.runtimes`: exported models and their twins in ONNX Runtime, beside Keras's.
- `python -m benchmarks.exported`: unpooling and ROI align in ONNX Runtime.
- `python -m benchmarks.scaling`: growth with size and width, call overhead, start-up and memory.
- `python -m benchmarks.chart`: a picture of the CSVs that the others wrote.
"""
