"""Models that hold many layers side by side, since each export costs seconds whatever its size."""

import keras
import numpy as np

from keras_pooling import ensemble, layers, use_engine
from tests.keras.catalogue import host

SIZES = {1: (13,), 2: (11, 10), 3: (5, 6, 7)}
OTHER_SIZES = {1: (22,), 2: (9, 17), 3: (8, 5, 6)}
CHANNELS = 4
DRAWN = {"inference": "drawn"}
# NaN goes through a convolution of the runtime's in one, and its own maximum in the other.
LEFT_TO_THE_RUNTIME = ("segnet", "skipping_max")


def sample(shape, seed=0):
    """Signed, shuffled and full of ties."""
    return np.random.default_rng(seed).integers(-6, 7, shape).astype("float32") / 4


def batch(count, sizes=SIZES, seed=0):
    """One input for each rank in `sizes`."""
    made = [sample((count, *size, CHANNELS), seed + rank) for rank, size in sizes.items()]
    if 1 in sizes:
        made[0][np.random.default_rng(seed).random(made[0].shape[:2]) < 0.4] = 0  # masked steps
    return made


def spoiled(inputs):
    """The same inputs, with NaN and infinities here and there."""
    made = []
    for x in inputs:
        lot = np.random.default_rng(0).random(x.shape)
        made.append(np.select([lot < 0.02, lot < 0.04, lot > 0.8], [np.nan, np.inf, -np.inf], x))
    return [x.astype("float32") for x in made]


def expected(model, inputs):
    """The outputs in Python, from an engine that needs no compiler and is never exported."""
    with use_engine("numpy"), np.errstate(invalid="ignore"):
        outputs = model([keras.ops.convert_to_tensor(x) for x in inputs])
    return keras.tree.map_structure(host, outputs)


def assert_matches(outputs, model, inputs, but=()):
    """`outputs` is a dict, or a list in the order of the names."""
    wanted = expected(model, inputs)
    if not isinstance(outputs, dict):
        outputs = dict(zip(sorted(wanted), outputs, strict=True))
    assert outputs.keys() == wanted.keys()
    compared = sorted(wanted.keys() - set(but))
    assert compared
    for name in compared:
        actual = host(outputs[name])
        np.testing.assert_allclose(actual, wanted[name], 1e-5, 1e-5, err_msg=name, strict=True)


def _signals(x):
    masked = keras.layers.Masking()(x)
    return {
        "masked_max": layers.MaxPooling1D(3, 2, "causal")(masked),
        "masked_average": layers.AveragePooling1D(2)(masked),
        "masked_global_max": layers.GlobalMaxPooling1D()(masked),
        "masked_global_average": layers.GlobalAveragePooling1D()(masked),
        "masked_generalized_mean": layers.GeneralizedMeanPooling1D()(masked),
        "following_max": layers.AdaptiveMaxPooling1D(3, follow_mask=True)(masked),
        "following_average": layers.AdaptiveAveragePooling1D(4, follow_mask=True)(masked),
        "wide_max": layers.MaxPooling1D(11, 1, "same")(x),
    }


def _images(x):
    first = {"data_format": "channels_first"}
    keras.utils.set_random_seed(0)
    unseeded = layers.FractionalMaxPooling2D(2**0.5, rounding="nearest")
    return {
        "fractional_max": layers.FractionalMaxPooling2D(1.41, overlapping=True, seed=2, **DRAWN)(x),
        "fractional_average": layers.FractionalAveragePooling2D(1.7, pseudo_random=True, seed=3)(x),
        "one_width": layers.FractionalMaxPooling2D(1.7, pool_size=(2, 3), seed=6, **DRAWN)(x),
        "plain_max": layers.MaxPooling2D(3, 2, "same")(x),
        "plain_average": layers.AveragePooling2D(3, 2, "same")(x),
        "dilated_max": layers.MaxPooling2D(2, 2, "same", dilation_rate=3)(x),
        "padded_max": layers.MaxPooling2D(3, 2, ((1, 0), (2, 1)), ceil_mode=True)(x),
        "padded_average": layers.AveragePooling2D(3, 2, 1, count_include_pad=True)(x),
        "skipping_max": layers.MaxPooling2D(2, propagate_nans=False, **first)(x),
        "channel_max": layers.ChannelMaxPooling(2)(x),
        "channel_average": layers.ChannelAveragePooling(3, 1)(x),
        "adaptive_average": layers.AdaptiveAveragePooling2D((4, 3))(x),
        "pyramid": layers.SpatialPyramidPooling2D((2,))(x),
        "lp": layers.LpPooling2D(2, p=3)(x),
        "blur": layers.BlurPooling2D()(x),
        "even_blur": layers.BlurPooling2D(4, (2, 4))(x),
        "generalized_mean": layers.GeneralizedMeanPooling2D()(x),
        "global_average": layers.GlobalAveragePooling2D(keepdims=True)(x),
        "ensemble": ensemble(keras.Sequential([keras.Input(x.shape[1:]), unseeded]), 2)(x),
        "segnet": segnet(x.shape[1:3])(x),
    }


def _volumes(x):
    return {
        "fractional_max_3d": layers.FractionalMaxPooling3D(
            1.5, pseudo_random=True, seed=4, **DRAWN
        )(x),
        "plain_max_3d": layers.MaxPooling3D(2)(x),
        "plain_average_3d": layers.AveragePooling3D(2, padding="same")(x),
        "dilated_average_3d": layers.AveragePooling3D(2, 1, 1, dilation_rate=(2, 1, 2))(x),
        "global_max_3d": layers.GlobalMaxPooling3D()(x),
        "channel_max_3d": layers.ChannelMaxPooling(2)(x),
    }


def every_kind(sizes=SIZES):
    """Maps an input for each rank to a dict with an output for each kind of pooling."""
    inputs, outputs = [], {}
    for rank, size in sizes.items():
        inputs.append(keras.Input((*size, CHANNELS), name=f"input_{rank}d"))
        outputs |= {1: _signals, 2: _images, 3: _volumes}[rank](inputs[-1])
    return keras.Model(inputs, outputs)


def ordinary(rank):
    """The two poolings that formats have an op for, on one window."""
    x = keras.Input((*[2] * rank, CHANNELS))
    average, maximum = (getattr(layers, f"{kind}Pooling{rank}D") for kind in ("Average", "Max"))
    outputs = {"average": average(2)(x), "max": maximum(2)(x)}
    return keras.Model([x], outputs)


def with_nans(rank):
    """An input for `ordinary`. NaN is first in channel 0, last in 1, all of 2 and not in 3."""
    x = sample((1, 2**rank, CHANNELS))
    x[0, 0, 0] = x[0, -1, 1] = x[0, :, 2] = np.nan
    return [x.reshape(1, *[2] * rank, CHANNELS)]


def segnet(size=SIZES[2]):
    """An encoder and decoder joined by the indices of a fractional and a regular pooling."""
    keras.utils.set_random_seed(0)
    image = keras.Input((*size, CHANNELS))
    fine = keras.layers.Conv2D(4, 3, padding="same")(image)
    coarse, outer = layers.FractionalMaxPooling2D(1.5, seed=5, return_indices=True)(fine)
    x, inner = layers.MaxPooling2D(2, padding="same", return_indices=True)(coarse)
    x = layers.MaxUnpooling2D()([keras.layers.Dense(4)(x), inner, coarse])
    x = layers.MaxUnpooling2D()([x, outer, fine])
    return keras.Model(image, keras.layers.Conv2D(CHANNELS, 3, padding="same")(x), name="segnet")
