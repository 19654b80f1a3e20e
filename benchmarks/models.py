"""Times whole models with our pooling layers beside the same models with Keras's."""

import contextlib
import os
import sys
from typing import NamedTuple

from benchmarks import machine, options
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


SETTINGS = {
    "default": "one device, on default settings",
    "stock": "one device, on the framework's own ops",
    "replicas": "two replicas, on default settings",
}
_STEPS = ("predict", "training")
_SETTING = "KERAS_POOLING_BENCHMARK_SETTING"

JOBS = (
    Job("VGG's blocks", "vgg", (32, 32, 3), 64),
    Job("normalised blocks", "normalised", (32, 32, 3), 32),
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


def _path(given, setting, backend=None):
    parts = "models", backend, setting, "warm" if given.allocator == "warm" else None
    return given.out / f"{'-'.join(filter(None, parts))}.{'csv' if backend else 'png'}"


def run(jobs, backend, setting, given):
    """All models predict before any trains, which would leave the allocator warm."""
    from benchmarks import networks, replicas

    table = Table([KERAS], (OURS, SKIPPING, CONTROL))
    one = contextlib.nullcontext(replicas.OneDevice())
    with replicas.started() if setting == "replicas" else one as devices:
        if devices.reports:
            print(f"\nKeras on {backend}: {SETTINGS[setting]}")
        for step in given.steps:
            for job in jobs:
                builder, batch = getattr(networks, job.builder), job.batch * devices.batches
                runs = networks.runs(builder, job.shape, batch, step, devices.scope)
                if seconds := devices.interleave(runs, given.rounds):
                    table.add(Result(job.name, step, seconds))
    if devices.reports:
        for step in given.steps:
            table.summarise("models", step)
        conditions = machine.conditions(backend=backend, allocator=given.allocator)
        table.write(_path(given, setting, backend), conditions)


def main():
    parser = options.parser("benchmarks.models", __doc__)
    machine.add_allocator_option(parser)
    machine.add_backends_option(parser)
    parser.add_argument("--settings", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    parser.add_argument("--steps", nargs="+", choices=_STEPS, default=_STEPS)
    parser.add_argument("--gpu", action="store_true", help="let the backends see a GPU")
    given = parser.parse_args()
    jobs = options.chosen(JOBS, given.only)
    if machine.is_child():
        return run(jobs, os.environ["KERAS_BACKEND"], os.environ[_SETTING], given)

    for setting in given.settings:
        engine = {"KERAS_POOLING_ENGINE": "portable"} if setting == "stock" else {}
        if machine.run_on_backends("benchmarks.models", given, **{_SETTING: setting}, **engine):
            return 1
        if not given.gpu:  # a GPU's environment need not have Matplotlib
            from benchmarks import chart

            sources = [_path(given, setting, backend) for backend in given.backends]
            chart.draw_models(sources, _path(given, setting))


if __name__ == "__main__":
    sys.exit(main())
