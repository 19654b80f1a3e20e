"""One backend's part in `test_processes.py`. It names no layer: the files have to bring them."""

import keras
import numpy as np


def load(folder, name):
    # JAX saves `jit_compile=True`, with which torch would spend a minute in its compiler.
    return keras.saving.load_model(folder / f"{name}.keras", compile=False)


def train(folder):
    """Trains the folder's first model, and saves it with its predictions under this backend."""
    keras.utils.set_random_seed(0)  # unseeded layers take their draws from it when they are loaded
    model, data = load(folder, "first"), np.load(folder / "data.npz")
    x = [data["images"], data["volumes"]]
    model.compile(keras.optimizers.SGD(0.05, momentum=0.5), "mse")
    model.fit(x, data["targets"], batch_size=4, epochs=3, shuffle=False, verbose=0)
    model.save(folder / f"{keras.backend.backend()}.keras")
    np.save(folder / f"{keras.backend.backend()}.npy", model.predict(x, verbose=0))


def predict(folder, maker):
    """Records what the model that another backend saved predicts here."""
    model, data = load(folder, maker), np.load(folder / "data.npz")
    y = model.predict([data["images"], data["volumes"]], verbose=0)
    np.save(folder / f"{maker} on {keras.backend.backend()}.npy", y)
