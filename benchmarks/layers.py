"""Times the layers inside `train_on_batch`, `predict_on_batch` and `fit`, beside Keras's own."""

import os
import sys
from typing import NamedTuple

from benchmarks import machine, options, timing
from benchmarks.results import KERAS, Result, Table
from keras_pooling.ops import sequence


class Job(NamedTuple):
    name: str
    builder: str
    """A function of `benchmarks.probes`, which cannot be imported before the backend is chosen."""
    arguments: tuple
    steps: tuple[str, ...] = ("training", "predict")
    options: tuple = ()


_VGG = "MaxPooling2D", (16, 56, 56, 256), (2,)
_STEM = "MaxPooling2D", (16, 112, 112, 64), (3, 2, "same")
_SKIP_NANS = ("predict",), (("propagate_nans", False),)
_MAPS, _TEXT, _EARLY = (32, 14, 14, 512), (32, 512, 256), (16, 56, 56, 64)


def _formula(name, layer, shape, formula, **options):
    """A layer that Keras lacks, beside the same in `keras.ops`."""
    name, arguments = f"{name} {'x'.join(map(str, shape))}", (layer, shape, formula)
    return Job(name, "beside_a_formula", arguments, options=tuple(options.items()))


_FOLLOWING = {"padded": True, "argument": 4, "follow_mask": True}

JOBS = (
    Job("vgg max 2/2 16x56x56x256", "regular", _VGG),
    Job("vgg max 2/2 16x56x56x256 propagate_nans=False", "regular", _VGG, *_SKIP_NANS),
    Job("resnet max 3/2 16x112x112x64", "regular", _STEM),
    Job("resnet max 3/2 16x112x112x64 propagate_nans=False", "regular", _STEM, *_SKIP_NANS),
    Job("unet max 2/2 1x64x64x64x32", "regular", ("MaxPooling3D", (1, 64, 64, 64, 32), (2,))),
    Job(
        "inception average 3/1 16x35x35x256",
        "regular",
        ("AveragePooling2D", (16, 35, 35, 256), (3, 1, "same")),
    ),
    Job("fractional max 32x94x94x64", "fractional", ((32, 94, 94, 64), 1.41)),
    Job("pyramid 1, 2, 4 16x32x32x256", "pyramid", ((16, 32, 32, 256), (1, 2, 4))),
    _formula(
        "masked average 4/4",
        "AveragePooling1D",
        (32, 2000, 64),
        "windowed_average",
        padded=True,
        argument=4,
    ),
    _formula("global max", "GlobalMaxPooling2D", _MAPS, "global_max"),
    _formula("global average", "GlobalAveragePooling2D", _MAPS, "global_average"),
    _formula("masked global max", "GlobalMaxPooling1D", _TEXT, "global_max", padded=True),
    _formula(
        "masked global average", "GlobalAveragePooling1D", _TEXT, "global_average", padded=True
    ),
    *(
        _formula(
            f"sequence {mode}", "SequencePooling1D", _TEXT, "sequence", padded=True, argument=mode
        )
        for mode in sequence.MODES
    ),
    _formula("follow_mask max 4", "AdaptiveMaxPooling1D", _TEXT, "following_max", **_FOLLOWING),
    _formula(
        "follow_mask average 4",
        "AdaptiveAveragePooling1D",
        _TEXT,
        "following_average",
        **_FOLLOWING,
    ),
    Job("generalised mean 32x14x14x512", "generalized_mean", (_MAPS,)),
    _formula("blur 3/2", "BlurPooling2D", _EARLY, "blur", argument=3),
    _formula("blur 4/2", "BlurPooling2D", _EARLY, "blur", argument=4),
    _formula("blur 5/2", "BlurPooling2D", _EARLY, "blur", argument=5),
    Job("max and unpool 2/2 16x56x56x64", "unpooling", (_EARLY,)),
    Job("predict_averaged, 12 passes over 128 images", "averaged", (12,), ("predict",)),
    Job("epoch of a small network, 1024 images", "epoch", (1024,), ("training",)),
)


def run(jobs, backend, given):
    from benchmarks import chart, probes

    print(f"\nKeras on {backend}")
    table = Table([KERAS])
    for job in jobs:
        for step in job.steps:
            runs = getattr(probes, job.builder)(*job.arguments, step, **dict(job.options))
            table.add(Result(job.name, step, timing.interleave(runs, given.rounds)))
    path = given.out / f"layers-{backend}-{given.allocator}.csv"
    table.write(path, machine.conditions(backend=backend, allocator=given.allocator))
    chart.draw(path, path.with_suffix(".png"))


def main():
    parser = options.parser("benchmarks.layers", __doc__)
    machine.add_allocator_option(parser)
    machine.add_backends_option(parser)
    given = parser.parse_args()
    jobs = options.chosen(JOBS, given.only)
    if machine.is_child():
        return run(jobs, os.environ["KERAS_BACKEND"], given)
    return machine.run_on_backends("benchmarks.layers", given)


if __name__ == "__main__":
    sys.exit(main())
