"""Times the ops beside torch's and JAX's on an NVIDIA GPU, and writes a CSV.

`python -m benchmarks.models --gpu` times whole Keras models there.
"""

import os
import time

import keras_pooling
from benchmarks import cases, machine, options, timing

_CALLS = 10
_CLIFFS = (
    cases.Case("global average", "average", (8, 16000, 64), 16000),
    cases.Case("long fractional average", "fractional_average", (8, 16000, 64), 1.41),
)
"""Shapes that leave a GPU idle unless they are planned for."""
_FRACTIONAL = cases.Case(
    "fractional max", "fractional_max", (32, 94, 94, 64), 1.41, overlapping=True
)
_NARROW = (
    _FRACTIONAL._replace(dtype="float16"),
    _FRACTIONAL._replace(dtype="float16", first=True),
    _FRACTIONAL._replace(shape=(32, 223, 223, 3)),
    _FRACTIONAL._replace(shape=(32, 95, 95, 33)),
    _FRACTIONAL._replace(shape=(1, 4001, 4001, 1)),
)
"""The shapes and types on which the kernels for narrow windows spend the most instructions."""


def within(minutes, chosen):
    """Yields cases until the time is up, and names those that are left."""
    end = time.monotonic() + 60 * minutes
    for number, case in enumerate(chosen):
        if time.monotonic() > end:
            left = "; ".join(case.name for case in chosen[number:])
            print(f"Out of time. Raise --minutes, or pass --only, for: {left}")
            return
        yield case


def device_clock(run):
    """Seconds a call, between two events. Calls queue up, which hides the time to launch them."""
    import torch

    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda.synchronize()
    start.record()
    for _ in range(_CALLS):
        results = run()
    timing.settle(results)  # JAX has a stream of its own, which the event does not wait for
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3 / _CALLS


def require_gpu():
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # torch needs memory too
    try:
        import cupy
        import jax
        import torch

        if not torch.cuda.is_available():
            raise RuntimeError(f"torch {torch.__version__} finds no CUDA device")
        jax.devices("cuda")
        cupy.cuda.runtime.getDeviceCount()
    except (ImportError, RuntimeError) as error:
        raise SystemExit(
            f"This needs an NVIDIA GPU that CuPy, torch and JAX can use: {error}"
        ) from None
    return torch.cuda.get_device_name()


def main():
    parser = options.parser("benchmarks.gpu", __doc__)
    text = "start no case after this long; default: %(default)s"
    parser.add_argument("--minutes", type=float, default=3, help=text)
    given = parser.parse_args()
    chosen = options.chosen((*cases.CASES, *_NARROW, *_CLIFFS), given.only)
    chosen.sort(key=lambda case: "fractional" not in case.name)  # the kernels' default cases first
    card = require_gpu()

    from benchmarks import contest

    bandwidth = contest.copy_bandwidth("cuda", device_clock, 2**30)
    device = contest.Device(
        name="cuda",
        peers=("torch", "jax"),
        hosts=("torch",),
        clock=device_clock,
        bandwidth=bandwidth,
    )
    with keras_pooling.use_engine("cuda"):  # by name, so that it cannot fall back unseen
        table = contest.run(within(given.minutes, chosen), device, given.rounds)
    table.write(
        given.out / "gpu.csv", machine.conditions(card, copy_gb_per_s=round(bandwidth / 1e9, 1))
    )


if __name__ == "__main__":
    main()
