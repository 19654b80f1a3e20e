"""Times the host's share of a training step on torch without CuPy, beside Keras's max pooling.

The input is tiny, so nearly all of the time is Python's and the dispatcher's. The layers take the
ops that a GPU gets, on CPU tensors, so the driver's time for each launch is not in it.
"""

import functools
import os
import sys

from benchmarks import machine, options, timing
from benchmarks.results import KERAS, OURS, Result, Table

SHAPE = (2, 10, 10, 4)


def run(given):
    import keras
    import torch

    import keras_pooling
    from benchmarks.counts import cases, eager_torch

    x, table = torch.randn(SHAPE, requires_grad=True), Table([KERAS])

    def step(layer):
        y = layer(x, training=True)
        torch.autograd.grad(y, x, y)

    with eager_torch.as_on_a_gpu(), keras_pooling.use_engine("portable"):
        for case in options.chosen(cases.FRACTIONAL, given.only):
            layers = {OURS: case.ours(), KERAS: keras.layers.MaxPooling2D(2)}
            runs = {name: functools.partial(step, layer) for name, layer in layers.items()}
            table.add(Result(case.name, "training", timing.interleave(runs, given.rounds)))
    table.write(given.out / "host-torch.csv", machine.conditions())


def main():
    given = options.parser("benchmarks.host", __doc__).parse_args()
    if os.environ.get("KERAS_BACKEND") == "torch":
        return run(given)
    return machine.run_child("benchmarks.host", "default", sys.argv[1:], KERAS_BACKEND="torch")


if __name__ == "__main__":
    sys.exit(main())
