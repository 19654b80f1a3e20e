"""Other libraries' pooling functions, on any kind of array and without those libraries."""

from keras_pooling.compat import tf_nn, torch_nn

__all__ = ["tf_nn", "torch_nn"]
