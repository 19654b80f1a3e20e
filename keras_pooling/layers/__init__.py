"""The pooling ops as Keras layers, which differentiate, save and export on every backend.

`import keras_pooling` is all that `keras.saving.load_model` needs to load them.
"""

try:
    import keras  # noqa: F401
except ModuleNotFoundError as error:
    raise ImportError(
        f"`keras_pooling.layers` needs a Keras backend, and Keras could not import {error.name!r}. "
        "Install one of the extras keras-pooling[tensorflow], keras-pooling[jax] and "
        "keras-pooling[torch], and set KERAS_BACKEND to its name."
    ) from error

from keras_pooling.layers import averaged as _averaged  # noqa: F401  (for `load_model`)
from keras_pooling.layers import subclasses as _subclasses  # noqa: F401  (likewise)
from keras_pooling.layers.adaptive import (
    AdaptiveAveragePooling1D,
    AdaptiveAveragePooling2D,
    AdaptiveAveragePooling3D,
    AdaptiveMaxPooling1D,
    AdaptiveMaxPooling2D,
    AdaptiveMaxPooling3D,
)
from keras_pooling.layers.blur import BlurPooling1D, BlurPooling2D, BlurPooling3D
from keras_pooling.layers.channel import ChannelAveragePooling, ChannelMaxPooling
from keras_pooling.layers.fractional import (
    FractionalAveragePooling1D,
    FractionalAveragePooling2D,
    FractionalAveragePooling3D,
    FractionalMaxPooling1D,
    FractionalMaxPooling2D,
    FractionalMaxPooling3D,
)
from keras_pooling.layers.global_pooling import (
    GeneralizedMeanPooling1D,
    GeneralizedMeanPooling2D,
    GeneralizedMeanPooling3D,
    GlobalAveragePooling1D,
    GlobalAveragePooling2D,
    GlobalAveragePooling3D,
    GlobalMaxPooling1D,
    GlobalMaxPooling2D,
    GlobalMaxPooling3D,
    GlobalMinPooling1D,
    GlobalMinPooling2D,
    GlobalMinPooling3D,
)
from keras_pooling.layers.pyramid import (
    SpatialPyramidPooling1D,
    SpatialPyramidPooling2D,
    SpatialPyramidPooling3D,
)
from keras_pooling.layers.regular import (
    AveragePooling1D,
    AveragePooling2D,
    AveragePooling3D,
    LpPooling1D,
    LpPooling2D,
    LpPooling3D,
    MaxPooling1D,
    MaxPooling2D,
    MaxPooling3D,
    MinPooling1D,
    MinPooling2D,
    MinPooling3D,
)
from keras_pooling.layers.roi import (
    MultiScaleROIAlign1D,
    MultiScaleROIAlign2D,
    MultiScaleROIAlign3D,
    ROIAlign1D,
    ROIAlign2D,
    ROIAlign3D,
)
from keras_pooling.layers.sequence import AttentionPooling1D, SequencePooling1D
from keras_pooling.layers.unpool import MaxUnpooling1D, MaxUnpooling2D, MaxUnpooling3D

# isort: split
# Keras's short names, so that a change of import is all that a model needs. They are imported
# because editors show no arguments for a name that is assigned.
from keras_pooling.layers.global_pooling import GlobalAveragePooling1D as GlobalAvgPool1D
from keras_pooling.layers.global_pooling import GlobalAveragePooling2D as GlobalAvgPool2D
from keras_pooling.layers.global_pooling import GlobalAveragePooling3D as GlobalAvgPool3D
from keras_pooling.layers.global_pooling import GlobalMaxPooling1D as GlobalMaxPool1D
from keras_pooling.layers.global_pooling import GlobalMaxPooling2D as GlobalMaxPool2D
from keras_pooling.layers.global_pooling import GlobalMaxPooling3D as GlobalMaxPool3D
from keras_pooling.layers.regular import AveragePooling1D as AvgPool1D
from keras_pooling.layers.regular import AveragePooling2D as AvgPool2D
from keras_pooling.layers.regular import AveragePooling3D as AvgPool3D
from keras_pooling.layers.regular import MaxPooling1D as MaxPool1D
from keras_pooling.layers.regular import MaxPooling2D as MaxPool2D
from keras_pooling.layers.regular import MaxPooling3D as MaxPool3D

__all__ = [
    "AdaptiveAveragePooling1D",
    "AdaptiveAveragePooling2D",
    "AdaptiveAveragePooling3D",
    "AdaptiveMaxPooling1D",
    "AdaptiveMaxPooling2D",
    "AdaptiveMaxPooling3D",
    "AttentionPooling1D",
    "AveragePooling1D",
    "AveragePooling2D",
    "AveragePooling3D",
    "AvgPool1D",
    "AvgPool2D",
    "AvgPool3D",
    "BlurPooling1D",
    "BlurPooling2D",
    "BlurPooling3D",
    "ChannelAveragePooling",
    "ChannelMaxPooling",
    "FractionalAveragePooling1D",
    "FractionalAveragePooling2D",
    "FractionalAveragePooling3D",
    "FractionalMaxPooling1D",
    "FractionalMaxPooling2D",
    "FractionalMaxPooling3D",
    "GeneralizedMeanPooling1D",
    "GeneralizedMeanPooling2D",
    "GeneralizedMeanPooling3D",
    "GlobalAveragePooling1D",
    "GlobalAveragePooling2D",
    "GlobalAveragePooling3D",
    "GlobalAvgPool1D",
    "GlobalAvgPool2D",
    "GlobalAvgPool3D",
    "GlobalMaxPool1D",
    "GlobalMaxPool2D",
    "GlobalMaxPool3D",
    "GlobalMaxPooling1D",
    "GlobalMaxPooling2D",
    "GlobalMaxPooling3D",
    "GlobalMinPooling1D",
    "GlobalMinPooling2D",
    "GlobalMinPooling3D",
    "LpPooling1D",
    "LpPooling2D",
    "LpPooling3D",
    "MaxPool1D",
    "MaxPool2D",
    "MaxPool3D",
    "MaxPooling1D",
    "MaxPooling2D",
    "MaxPooling3D",
    "MaxUnpooling1D",
    "MaxUnpooling2D",
    "MaxUnpooling3D",
    "MinPooling1D",
    "MinPooling2D",
    "MinPooling3D",
    "MultiScaleROIAlign1D",
    "MultiScaleROIAlign2D",
    "MultiScaleROIAlign3D",
    "ROIAlign1D",
    "ROIAlign2D",
    "ROIAlign3D",
    "SequencePooling1D",
    "SpatialPyramidPooling1D",
    "SpatialPyramidPooling2D",
    "SpatialPyramidPooling3D",
]
