"""Benchmarks, run from the checkout. Each command takes `--help`.

- `python -m benchmarks`: the ops beside TensorFlow's, torch's and JAX's, on the CPU.
- `python -m benchmarks.gpu`: the same cases beside torch's and JAX's, on a GPU.
- `python -m benchmarks.layers`: the layers in training and prediction, beside Keras's own.
- `python -m benchmarks.scaling`: growth with size and width, call overhead, start-up and memory.
- `python -m benchmarks.chart`: a picture of a CSV that one of the first three wrote.
"""
