"""Every exported layer with arguments away from its defaults, and the op that it must equal."""

import functools
import re
from typing import NamedTuple

import keras
import numpy as np
import pytest

import keras_pooling
from keras_pooling import layers, ops
from tests import reference, roi_reference
from tests.frameworks import EAGER, JAX, JIT

FRAMEWORK = next(adapter for adapter in EAGER if adapter.name == keras.backend.backend())
QUICKEST = JIT if FRAMEWORK is JAX else FRAMEWORK
"""Eager JAX compiles each op for each shape, which takes longer than compiling the whole call."""

LAYOUTS = ("channels_last", "channels_first")
SIZES = {1: (13,), 2: (7, 9), 3: (5, 4, 6)}
CHANNELS = 4

ARGUMENTS = {
    "MaxPooling1D": dict(pool_size=3, strides=2, padding="causal", dilation_rate=2),
    "MaxPooling2D": dict(
        pool_size=(3, 2), padding=((1, 0), (0, 1)), ceil_mode=True, return_indices=True
    ),
    "MaxPooling3D": dict(pool_size=2, strides=(2, 1, 2), padding="same", propagate_nans=False),
    "MinPooling1D": dict(pool_size=3, strides=2, padding="same", return_indices=True),
    "MinPooling2D": dict(pool_size=(2, 3), strides=2, dilation_rate=(2, 1)),
    "MinPooling3D": dict(pool_size=2, propagate_nans=False),
    "AveragePooling1D": dict(pool_size=4, strides=3, padding=(2, 1), count_include_pad=True),
    "AveragePooling2D": dict(pool_size=2, strides=2, padding="same", dilation_rate=(2, 3)),
    "AveragePooling3D": dict(pool_size=(2, 3, 2), ceil_mode=True, divisor_override=5),
    "LpPooling1D": dict(pool_size=3, strides=2, padding="same", p=3),
    "LpPooling2D": dict(pool_size=2, dilation_rate=2, ceil_mode=True, p=float("inf")),
    "LpPooling3D": dict(pool_size=2, p=1),
    "FractionalMaxPooling1D": dict(pooling_ratio=1.6, pool_size=3, seed=0, per_sample=True),
    "FractionalMaxPooling2D": dict(
        pooling_ratio=(1.4, 2.2), overlapping=True, seed=1, inference="drawn", return_indices=True
    ),
    "FractionalMaxPooling3D": dict(
        output_size=(3, 1, 2), pool_size=(2, 3, 2), seed=2, deterministic=True
    ),
    "FractionalAveragePooling1D": dict(boundaries=((0, 1, 6, 8, 13),), overlapping=True, seed=3),
    "FractionalAveragePooling2D": dict(output_size=(5, 4), pseudo_random=True, seed=2**31 - 1),
    "FractionalAveragePooling3D": dict(
        pooling_ratio=1.3, seed=5, deterministic=True, rounding="nearest"
    ),
    "AdaptiveMaxPooling1D": dict(output_size=5, return_indices=True),
    "AdaptiveMaxPooling2D": dict(output_size=(3, 11)),
    "AdaptiveMaxPooling3D": dict(output_size=(2, 3, 4)),
    "AdaptiveAveragePooling1D": dict(output_size=17, follow_mask=True),
    "AdaptiveAveragePooling2D": dict(output_size=1),
    "AdaptiveAveragePooling3D": dict(output_size=(3, 1, 4)),
    "ChannelMaxPooling": dict(pool_size=2),
    "ChannelAveragePooling": dict(pool_size=3, strides=1),
    "SpatialPyramidPooling1D": dict(levels=(1, 3), mode="average", follow_mask=True),
    "SpatialPyramidPooling2D": dict(levels=((2, 3), 1)),
    "SpatialPyramidPooling3D": dict(levels=(2,), mode="average"),
    "MaxUnpooling1D": {},
    "MaxUnpooling2D": {},
    "MaxUnpooling3D": dict(output_size=SIZES[3]),
    "BlurPooling1D": dict(pool_size=4, strides=3),
    "BlurPooling2D": dict(pool_size=3, pad_mode="replicate"),
    "BlurPooling3D": dict(pool_size=(5, 2, 3), strides=(2, 1, 2)),
    "GlobalMaxPooling1D": dict(propagate_nans=False),
    "GlobalMaxPooling2D": dict(keepdims=True),
    "GlobalMaxPooling3D": {},
    "GlobalMinPooling1D": dict(keepdims=True),
    "GlobalMinPooling2D": dict(propagate_nans=False),
    "GlobalMinPooling3D": {},
    "GlobalAveragePooling1D": dict(keepdims=True),
    "GlobalAveragePooling2D": {},
    "GlobalAveragePooling3D": {},
    "GeneralizedMeanPooling1D": dict(p=2.5),
    "GeneralizedMeanPooling2D": dict(epsilon=1e-4, per_channel=True),
    "GeneralizedMeanPooling3D": dict(p=1, keepdims=True),
    "SequencePooling1D": dict(mode=tuple(reference.SEQUENCE_MODES)),
    "AttentionPooling1D": dict(units=3, mode=("std", "mean"), return_scores=True),
    "ROIAlign1D": dict(output_size=4, sampling_ratio=None, aligned=False),
    "ROIAlign2D": dict(output_size=(2, 4), spatial_scale=0.5),
    "ROIAlign3D": dict(output_size=2, sampling_ratio=1, spatial_scale=(1, 0.5, 1)),
    "MultiScaleROIAlign1D": dict(output_size=3, strides=(1, 2), canonical_size=64, aligned=False),
    "MultiScaleROIAlign2D": dict(
        output_size=2, strides=(1, 3), canonical_size=4, canonical_stride=1
    ),
    "MultiScaleROIAlign3D": dict(
        output_size=1, strides=(2, 4), canonical_size=32, sampling_ratio=1
    ),
}
ATTENTION = [np.sin(np.arange(np.prod(s)) * 2).reshape(s) / 4 for s in ((CHANNELS, 3), 3, (3, 1))]
"""The weights of `AttentionPooling1D`."""


def quick_on(*backends):
    """Marks a test or a case as slow on the other backends, where it mostly repeats itself."""
    return pytest.mark.quick if FRAMEWORK.name in backends else pytest.mark.slow


def boxes(rank):
    """Two boxes, of which one reaches past the input."""
    return np.array([[[0.5] * rank + [3.75] * rank, [-4] * rank + [12] * rank]], "float32")


def tied(shape, seed=0, dtype="float32"):
    """Small signed whole numbers, which every type holds exactly."""
    return np.random.default_rng(seed).integers(-6, 7, shape).astype(dtype)


def host(x):
    """Tensors as NumPy arrays."""
    return keras.tree.map_structure(keras.ops.convert_to_numpy, x)


def samples(layout, dtype="float32"):
    """A batch for each rank, from 1 to 3."""
    batches = [tied((3, *sizes, CHANNELS), rank, dtype) for rank, sizes in SIZES.items()]
    return [x if layout == "channels_last" else np.moveaxis(x, -1, 1).copy() for x in batches]


class Case(NamedTuple):
    name: str

    @property
    def rank(self):
        return int(self.name[-2]) if self.name.endswith("D") else 2

    def layer(self, layout=None, **kwargs):
        return getattr(layers, self.name)(**ARGUMENTS[self.name], data_format=layout, **kwargs)

    def inputs(self, x, layout, **kwargs):
        """What the layer is called on, made from one tensor."""
        if "ROI" in self.name:
            first_cell = x[(slice(None), *[0] * self.rank, slice(1))]
            # LiteRT's converter would make `cell * 0` a constant with an empty batch.
            zeros = keras.ops.minimum(keras.ops.abs(keras.ops.cast(first_cell, "float32")), 0)
            levels = _levels(x, layout) if "MultiScale" in self.name else [x]
            return [*levels, zeros[:, None] + self._boxes(x)]
        if "Unpooling" not in self.name:
            return x
        pool = getattr(layers, f"MaxPooling{self.rank}D")
        pooled = pool(2, data_format=layout, return_indices=True, **kwargs)(x)
        return [*pooled] if ARGUMENTS[self.name] else [*pooled, x]

    def _boxes(self, x):
        symbolic = keras.backend.is_keras_tensor(x)
        return boxes(self.rank) if symbolic else keras.ops.convert_to_tensor(boxes(self.rank))

    def apply(self, x, layout, **kwargs):
        layer = self.layer(layout, **kwargs)
        if "Attention" in self.name:
            layer.build(x.shape)
            layer.set_weights(ATTENTION)
        return layer(self.inputs(x, layout, **kwargs))

    def expected(self, x, layout, training=False):
        """The ops' answer. A layer's first training step uses draw 0."""
        options = {**ARGUMENTS[self.name], "data_format": layout}
        is_fixed, inference = options.pop("deterministic", False), options.pop("inference", None)
        if "Fractional" in self.name:
            options["training"] = training or is_fixed or inference == "drawn"
        options.pop("follow_mask", None)
        options.pop("per_channel", None)
        mean_dtype = "float32" if x.dtype.kind == "i" else x.dtype
        if not training:
            options.pop("per_sample", None)
        with keras_pooling.use_engine("numpy"):
            if "Unpooling" in self.name:
                options = {"data_format": layout}
                pooled = ops.max_pool(x, 2, return_indices=True, **options)
                return ops.max_unpool(*pooled, SIZES[self.rank], **options)
            if "ROI" in self.name:
                each_sample = boxes(self.rank).repeat(len(x), 0)
                if "MultiScale" in self.name:
                    result = roi_reference.multiscale_roi_align(
                        _levels(x, layout), each_sample, **options
                    )
                    return result.values.astype(mean_dtype)
                return roi_reference.roi_align(x, each_sample, **options).values.astype(mean_dtype)
            if "Sequence" in self.name:
                return reference.sequence_pool(x, **options).astype(mean_dtype)
            if "Attention" in self.name:
                x = x if layout == "channels_last" else np.moveaxis(x, 1, -1)
                pooled = reference.attention_pool(x, *ATTENTION, options["mode"])
                return tuple(y.astype(mean_dtype) for y in pooled)
            if "Pyramid" in self.name:
                return _pyramid(x, **options)
            if self.name.startswith(("Global", "Generalized")):
                return _global(self.name, x, **options)
            words = re.findall("[A-Z][a-z]+", self.name.replace("Pooling", "Pool"))
            return getattr(ops, "_".join(words).lower())(x, **options)


def _levels(x, layout):
    """`x`, and a second level of every other row."""
    return [x, x[:, ::2] if layout == "channels_last" else x[:, :, ::2]]


def _pyramid(x, levels, data_format, mode="max"):
    x = x if data_format == "channels_last" else np.moveaxis(x, 1, -1)
    pool = getattr(ops, f"adaptive_{mode}_pool")
    return np.concatenate([pool(x, level).reshape(len(x), -1) for level in levels], 1)


def _global(name, x, data_format, keepdims=False, propagate_nans=True, **options):
    reduce = functools.partial(reference.generalized_mean, **options)
    selects = np.max if "Max" in name else np.min if "Min" in name else None
    if name.startswith("Global"):
        reduce = functools.partial(selects or np.mean, axis=0)
    y = reference.global_pool(x, reduce, None, data_format)
    y = y.astype("float32" if x.dtype.kind == "i" and not selects else x.dtype)
    first = 1 if data_format == "channels_last" else 2
    return np.expand_dims(y, tuple(range(first, first + x.ndim - 2))) if keepdims else y


CASES = [Case(name) for name in ARGUMENTS]


def every_layer(layout, input_dtype="float32", before=lambda x: x, **kwargs):
    """One model with a branch for each case. It takes `samples`; `before` starts each branch."""
    inputs = [keras.Input(x.shape[1:], dtype=input_dtype) for x in samples(layout)]
    outputs = {c.name: c.apply(before(inputs[c.rank - 1]), layout, **kwargs) for c in CASES}
    return keras.Model(inputs, outputs)
