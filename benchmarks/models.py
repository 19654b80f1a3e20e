"""Times whole models with our pooling layers beside the same models with Keras's."""

import os
import sys
from typing import NamedTuple

from benchmarks import machine, options, timing
from benchmarks.results import CONTROL, KERAS, OURS, SKIPPING, Result, Table


class Job(NamedTuple):
    label: str
    builder: str
    """A function of `benchmarks.networks`, which cannot be imported before a backend is chosen."""
    shape: tuple[int, ...]
    batch: int

    @property
    def name(self):
        return f"{self.label} {'x'.join(map(str, self.shape))}, batch {self.batch}"


JOBS = (
    Job("MNIST example", "mnist", (28, 28, 1), 128),
    Job("CIFAR tutorial", "cifar", (32, 32, 3), 32),
    Job("flowers tutorial", "flowers", (180, 180, 3), 8),
    Job("LeNet", "lenet", (28, 28, 1), 32),
    Job("image stem", "stem", (112, 112, 3), 8),
    Job("branching block", "branching", (64, 64, 3), 8),
    Job("encoder and decoder", "encoder_decoder", (64, 64, 3), 8),
    Job("text", "text", (200, 100), 32),
    Job("audio", "audio", (8000, 1), 4),
    Job("volume", "volume", (32, 32, 32, 1), 1),
)


def _path(backend, given):
    return given.out / f"models-{backend}-{given.allocator}.csv"


def run(jobs, backend, given):
    from benchmarks import networks

    print(f"\nKeras on {backend}")
    table = Table([KERAS], (OURS, SKIPPING, CONTROL))
    for job in jobs:
        runs = networks.runs(getattr(networks, job.builder), job.shape, job.batch)
        for step in runs:
            table.add(Result(job.name, step, timing.interleave(runs[step], given.rounds)))
    for step in runs:
        table.summarise("models", step)
    conditions = machine.conditions(backend=backend, allocator=given.allocator)
    table.write(_path(backend, given), conditions)


def main():
    parser = options.parser("benchmarks.models", __doc__)
    machine.add_allocator_option(parser)
    machine.add_backends_option(parser)
    parser.add_argument("--gpu", action="store_true", help="let the backends see a GPU")
    given = parser.parse_args()
    jobs = options.chosen(JOBS, given.only)
    if machine.is_child():
        return run(jobs, os.environ["KERAS_BACKEND"], given)
    if machine.run_on_backends("benchmarks.models", given):
        return 1

    from benchmarks import chart

    sources = [_path(backend, given) for backend in given.backends]
    chart.draw_models(sources, given.out / f"models-{given.allocator}.png")


if __name__ == "__main__":
    sys.exit(main())
