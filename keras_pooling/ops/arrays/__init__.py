"""One small array namespace per framework: all that geometry and `portable` are written in."""

from keras_pooling.ops.arrays.numpy import HOST, Array, Arrays, Size

__all__ = ["HOST", "Array", "Arrays", "Size"]
