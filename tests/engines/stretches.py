"""Cases with the tables of `follow_mask`, which leave gaps and may pile windows on one cell."""

import numpy as np

from keras_pooling.ops.geometry import adaptive
from keras_pooling.ops.inputs import entry
from tests import conformance, reference

STEPS = 70
STRETCHES = [slice(*ends) for ends in [(0, 70), (3, 41), (59, 70), (30, 33), (69, 70)]]
KEPT = np.array([np.isin(np.arange(STEPS), np.r_[own]) for own in STRETCHES])


def pool(op, x, kept, output_size, data_format="channels_last"):
    """The primitive alone. The op also fills the masked steps, which would hide its faults."""
    source, (_, own, kept) = entry.spatial(x, data_format, "it"), entry.read(kept, "it")
    axes = (adaptive.runtime_axis(source.xp, source.sizes[0], output_size),)
    tables = (adaptive.over_stretches(own, kept, output_size),)
    return (source.maximum if "max" in op else source.average)(axes, tables)


class Stretched(conformance.Case):
    def __call__(self, x, kept=KEPT):
        return pool(self.op, x, kept, **self.options)

    def expected(self, x=None):
        x, last = self.x if x is None else x, self.options["data_format"] == "channels_last"
        parts = [
            (slice(i, i + 1), own) if last else (slice(i, i + 1), slice(None), own)
            for i, own in enumerate(STRETCHES)
        ]
        alone = [getattr(reference, self.op)(x[part], **self.options) for part in parts]

        def gradient(dy):
            dx = np.zeros(x.shape)
            for part, result in zip(parts, alone):
                dx[part] = result.gradient(dy[part[0]])
            return dx

        return reference.Result(np.concatenate([result.values for result in alone]), None, gradient)


def cases():
    rng = np.random.default_rng(0)
    for windows, channels, last in (2, 200, True), (9, 24, True), (9, 20, False), (80, 3, True):
        shape = (5, STEPS, channels) if last else (5, channels, STEPS)
        options = {"output_size": windows, "data_format": f"channels_{'last' if last else 'first'}"}
        for op in "adaptive_max_pool", "adaptive_average_pool":
            x = conformance.data(rng, shape, "float32", "special")
            yield Stretched(op, x, options, dy=np.arange(-8, 9) / 4)
