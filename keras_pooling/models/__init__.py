"""Functions of whole Keras models."""
