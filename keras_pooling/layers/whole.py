"""The module that the files of version 0.2.0 name for the global layers."""

from keras_pooling.layers.global_pooling import *  # noqa: F403
