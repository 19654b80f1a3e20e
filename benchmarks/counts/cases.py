"""The layers that are counted."""

from typing import NamedTuple

import keras

from keras_pooling import layers

SHAPES = {1: (8, 1024, 64), 2: (8, 56, 56, 64), 3: (4, 16, 32, 32, 32)}


class Case(NamedTuple):
    kind: str
    """The class's name, which is Keras's too where Keras has the layer."""
    arguments: tuple = ()
    dtype: str = "float32"
    keywords: tuple[tuple[str, object], ...] = ()

    @property
    def name(self):
        arguments = [*map(str, self.arguments), *(f"{key}={value}" for key, value in self.keywords)]
        return f"{self.kind}({', '.join(arguments)}) {self.dtype}"

    @property
    def shape(self):
        batch, *sizes, channels = SHAPES[int(self.kind[-2])]
        first = dict(self.keywords).get("data_format") == "channels_first"
        return (batch, channels, *sizes) if first else (batch, *sizes, channels)

    def ours(self):
        return self._made(layers)

    def keras(self):
        return self._made(keras.layers) if hasattr(keras.layers, self.kind) else None

    def _made(self, module):
        return getattr(module, self.kind)(*self.arguments, **dict(self.keywords), dtype=self.dtype)


def _of_both_kinds(pattern, *rest):
    return [Case(pattern.format(kind), *rest) for kind in ("Max", "Average")]


REGULAR = [
    *_of_both_kinds("{}Pooling2D", (2,)),
    *_of_both_kinds("{}Pooling2D", (2,), "bfloat16"),
    *_of_both_kinds("{}Pooling2D", (2,), "float32", (("data_format", "channels_first"),)),
    *_of_both_kinds("{}Pooling2D", (3, 2, "same")),
    *_of_both_kinds("{}Pooling2D", (3, 2, "same"), "float16"),
    *_of_both_kinds("{}Pooling2D", (3, 1, "same")),
    *_of_both_kinds("{}Pooling1D", (4,)),
    *_of_both_kinds("{}Pooling3D", (2,)),
]
WHOLE_AXES = [
    *_of_both_kinds("Global{}Pooling1D"),
    *_of_both_kinds("Global{}Pooling2D"),
    *_of_both_kinds("Global{}Pooling2D", (), "float16"),
    *_of_both_kinds("Global{}Pooling3D"),
    *_of_both_kinds("Adaptive{}Pooling1D", (100,)),
    *_of_both_kinds("Adaptive{}Pooling2D", (7,)),
    *_of_both_kinds("Adaptive{}Pooling2D", (10,)),
    *_of_both_kinds("Adaptive{}Pooling3D", (5,)),
]
FRACTIONAL = [
    *_of_both_kinds("Fractional{}Pooling2D", (1.41,)),
    *_of_both_kinds(
        "Fractional{}Pooling2D",
        (1.41,),
        "float32",
        (("pseudo_random", True), ("overlapping", True)),
    ),
]
CASES = [*REGULAR, *WHOLE_AXES, Case("MinPooling2D", (2,)), *FRACTIONAL]
