"""What is timed: shapes from real networks."""

import math
from typing import NamedTuple

import ml_dtypes  # noqa: F401  (gives NumPy the name "bfloat16")
import numpy as np

FORWARD, BOTH = PASSES = ("forward", "forward+backward")


class Case(NamedTuple):
    label: str
    kind: str
    shape: tuple[int, ...]
    """Batch, spatial sizes and channels, whatever the layout."""
    size: float | tuple[int, ...]
    """The window; the ratio of a fractional case; the output size of an adaptive one."""
    stride: int | tuple[int, ...] | None = None
    padding: str = "valid"
    first: bool = False
    """Whether channels come first."""
    dtype: str = "float32"
    overlapping: bool = False

    @property
    def name(self):
        parts = self.label, "x".join(map(str, self.shape)), "first" if self.first else "last"
        return " ".join(parts) + ("" if self.dtype == "float32" else f" {self.dtype}")

    @property
    def sizes(self):
        return self.shape[1:-1]

    @property
    def rank(self):
        return len(self.sizes)

    @property
    def window(self):
        return self.size if isinstance(self.size, tuple) else (self.size,) * self.rank

    @property
    def strides(self):
        stride = self.stride or self.size
        return stride if isinstance(stride, tuple) else (stride,) * self.rank

    @property
    def pads(self):
        """Each axis's `(before, after)`."""
        totals = [
            max(0, (math.ceil(n / s) - 1) * s + k - n) * (self.padding == "same")
            for n, k, s in zip(self.sizes, self.window, self.strides)
        ]
        return [(total // 2, total - total // 2) for total in totals]

    @property
    def data_format(self):
        return "channels_first" if self.first else "channels_last"

    @property
    def passes(self):
        return (FORWARD,) if self.dtype == "uint8" else PASSES

    def laid_out(self, batch, spatial, channels):
        return (batch, channels, *spatial) if self.first else (batch, *spatial, channels)

    def data(self):
        return noise(self.laid_out(self.shape[0], self.sizes, self.shape[-1]), self.dtype)


def noise(shape, dtype):
    """Spread widely enough that ties, which the frameworks treat differently, are rare."""
    x = np.random.default_rng(shape).random(shape, np.float32)
    x *= 256
    x -= 0 if dtype == "uint8" else 128
    return x.astype(dtype, copy=False)


_VGG = Case("vgg max 2/2", "max", (16, 56, 56, 256), 2)
_STEM = Case("resnet max 3/2", "max", (32, 112, 112, 64), 3, 2, "same")
_INCEPTION = Case("inception average 3/1", "average", (16, 35, 35, 256), 3, 1, "same")
_YOLO = Case("yolo max 13/1", "max", (8, 40, 40, 256), 13, 1, "same")
_UNET = Case("unet max 2/2", "max", (2, 64, 64, 64, 32), 2)
_AUDIO = Case("audio max 4/4", "max", (8, 48000, 24), 4)
_FRACTIONAL = Case("fractional max", "fractional_max", (32, 94, 94, 64), 1.41, overlapping=True)
_VOLUME = _FRACTIONAL._replace(shape=(2, 48, 48, 48, 32))
_AVERAGED = {"label": "fractional average", "kind": "fractional_average"}
_UNPOOL = Case("unpool 2/2", "unpool", (16, 56, 56, 64), 2)

CASES = (
    _VGG,
    _VGG._replace(first=True),
    _VGG._replace(shape=(1, 224, 224, 64)),
    _VGG._replace(shape=(32, 512, 512, 1)),
    _VGG._replace(dtype="bfloat16"),
    _VGG._replace(dtype="float16"),
    _VGG._replace(dtype="uint8"),
    _STEM,
    _STEM._replace(shape=(16, 112, 112, 64), first=True),
    _STEM._replace(shape=(32, 224, 224, 3)),
    _STEM._replace(shape=(32, 112, 112, 24)),
    Case("densenet average 2/2", "average", (32, 56, 56, 128), 2),
    Case("image average 2/2", "average", (32, 224, 224, 3), 2, first=True),
    _INCEPTION,
    _INCEPTION._replace(first=True),
    _INCEPTION._replace(dtype="bfloat16"),
    _YOLO._replace(label="yolo max 5/1", size=5),
    _YOLO,
    _YOLO._replace(first=True),
    Case("blur average 11/1", "average", (8, 128, 128, 24), 11, 1, "same"),
    _UNET,
    _UNET._replace(first=True),
    Case("unet max 3/2", "max", (1, 64, 64, 64, 32), 3, 2, "same"),
    Case("video max 1x3x3", "max", (2, 16, 56, 56, 64), (1, 3, 3), (1, 2, 2), "same"),
    _AUDIO,
    _AUDIO._replace(first=True),
    Case("audio average 3/2", "average", (8, 480000, 1), 3, 2),
    _FRACTIONAL,
    _FRACTIONAL._replace(shape=(8, 94, 94, 64), first=True),
    _FRACTIONAL._replace(**_AVERAGED),
    _VOLUME,
    _VOLUME._replace(**_AVERAGED),
    _FRACTIONAL._replace(label="per-sample max", kind="per_sample", shape=(8, 94, 94, 64)),
    Case("fractional max, width 2", "one_width", (8, 94, 94, 64), 1.41),
    Case("fractional max, width 2", "one_width", (8, 94, 94, 64), 1.41, first=True),
    Case("torch_nn fractional max", "torch_nn", (8, 94, 94, 64), 1.41, first=True),
    Case("maxout 2/2", "channel", (16, 56, 56, 128), 2),
    Case("adaptive max to 7", "adaptive_max", (32, 30, 30, 256), 7),
    Case("adaptive average to 7", "adaptive_average", (32, 30, 30, 256), 7, first=True),
    Case("l2 2/2", "lp", (16, 56, 56, 64), 2),
    _UNPOOL,
    _UNPOOL._replace(first=True),
)
