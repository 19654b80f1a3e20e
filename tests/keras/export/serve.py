"""Serves the SavedModel in the working directory, as a host without this package would."""

import gc
import sys
from pathlib import Path

sys.modules.update(keras_pooling=None, numba=None, jax=None, torch=None)
gc.disable()  # loading makes millions of objects, and all are kept

import numpy as np  # noqa: E402
import tensorflow as tf  # noqa: E402

model = tf.saved_model.load("model")
for path in Path().glob("input*.npz"):
    outputs = model.serve(list(np.load(path).values()))
    np.savez(path.name.replace("input", "output"), **outputs)
