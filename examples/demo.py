"""Trains a fractional-pooling network on handwritten digits, pools a volume, and draws regions.

KERAS_BACKEND picks the backend. The digits are scikit-learn's copy of E. Alpaydin's UCI data set.
"""

import os
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")  # TensorFlow would list what it finds

import keras
import numpy as np
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from keras_pooling import explain, ops
from keras_pooling.layers import FractionalMaxPooling2D
from keras_pooling.plotting import draw_regions

EPOCHS = 15
REGIONS = {"pseudo_random": True, "overlapping": True}
PICTURE = Path("out/regions.png")
ENGINES = {
    "numba": "our CPU kernels",
    "cuda": "our GPU kernels",
    "portable": "the framework's own ops",
    "numpy": "plain NumPy",
}


class ReportingPooling(FractionalMaxPooling2D):
    """Notes its engine from inside the training step, for the choice may differ outside it."""

    engine = None

    def call(self, inputs, training=None):
        if training:
            self.engine = explain(inputs).partition(":")[0]
        return super().call(inputs, training)


def digits():
    """Training images, test images, and the labels of each."""
    data = load_digits()
    images = (data.images[..., None] / 16).astype("float32")
    labels = data.target.astype("int32")  # JAX warns of 64-bit labels
    # 1,408 training images make 44 whole batches, so the step is compiled for one shape.
    return train_test_split(images, labels, train_size=1408, stratify=labels, random_state=0)


def network(first_pooling=ReportingPooling):
    return keras.Sequential(
        [
            keras.Input((8, 8, 1)),
            keras.layers.Conv2D(16, 3, padding="same", activation="relu"),
            keras.layers.Conv2D(32, 3, padding="same", activation="relu"),
            first_pooling(2**0.5, **REGIONS, name="first_pooling"),  # 8 to 5
            keras.layers.Conv2D(48, 3, padding="same", activation="relu"),
            FractionalMaxPooling2D(2**0.5, **REGIONS),  # 5 to 3
            keras.layers.Flatten(),
            keras.layers.Dense(10, activation="softmax"),
        ]
    )


def train(model, images, labels):
    rate = keras.optimizers.schedules.CosineDecay(1e-2, EPOCHS * len(images) // 32)
    model.compile(
        keras.optimizers.Adam(rate), "sparse_categorical_crossentropy", metrics=["accuracy"]
    )
    model.fit(images, labels, batch_size=32, epochs=EPOCHS, verbose=0)


def draw(digit):
    """Three draws and the even regions over a digit, and under each what it makes of the digit."""
    figure = Figure(figsize=(9, 5.2), layout="constrained")
    figure.suptitle(
        "Fractional max pooling from 8x8 to 5x5. Regions are drawn to train, even to predict.\n"
        "They overlap by one cell, as the tinted ones on the diagonal show."
    )
    for number, (above, below) in enumerate(figure.subplots(2, 4).T):
        training = number < 3
        edges = ops.fractional_boundaries(
            (8, 8), 5, pseudo_random=True, seed=(0, number), training=training
        )
        pooled = ops.fractional_max_pool(digit[None], boundaries=edges, overlapping=True)
        title = f"draw {number}" if training else "even"
        draw_regions(digit, edges, overlapping=True, ax=above).set_title(title)
        below.imshow(pooled[0], cmap="gray", vmin=0, vmax=1)
        below.set(xticks=[], yticks=[], title="pooled")
    PICTURE.parent.mkdir(exist_ok=True)
    figure.savefig(PICTURE)


def main():
    keras.utils.set_random_seed(0)
    x_train, x_test, y_train, y_test = digits()
    model = network()
    print(f"Training on {len(x_train)} digits for {EPOCHS} epochs...", flush=True)
    train(model, x_train, y_train)
    predicted = model.predict(x_test, batch_size=len(x_test), verbose=0).argmax(-1)
    layer = model.get_layer("first_pooling")
    draw(x_test[y_test == 3][0])

    volume = keras.random.normal((1, 32, 32, 32, 4))
    pooled = ops.fractional_max_pool(volume, 2**0.5, seed=0)

    print(f"Backend:            {keras.backend.backend()}")
    print(f"Engine in training: {layer.engine} ({ENGINES[layer.engine]})")
    print(f"Held-out accuracy:  {np.mean(predicted == y_test):.1%} of {len(y_test)} digits")
    print(f"3-D pooling:        {tuple(volume.shape)} to {tuple(pooled.shape)}")
    print(f"Picture:            {PICTURE}")


if __name__ == "__main__":
    main()
