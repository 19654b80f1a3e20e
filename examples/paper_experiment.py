"""Compares 2x2 max pooling with fractional max pooling on Fashion-MNIST.

This is the experiment of B. Graham, "Fractional Max-Pooling" (arXiv 1412.6071), cut down to run on
two cores. The data and the networks are not the paper's. docs/experiment.md has the results.
"""

import argparse
import gzip
import math
import statistics
import time
import zlib
from pathlib import Path

import keras
import numpy as np

import keras_pooling
from keras_pooling.layers import FractionalMaxPooling2D, MaxPooling2D

BATCH_SIZE = 100
PASSES = 12

# For each network: its pooling layer, how many it has, and the filters that each stage adds. The
# last number is set so that the two have about as many parameters.
NETWORKS = {
    "2x2 max": (lambda: MaxPooling2D(2, ceil_mode=True), 3, 23),
    "fractional": (lambda: FractionalMaxPooling2D(2**0.5, overlapping=True), 5, 16),
}


def read_idx(path):
    """The array in an IDX file of unsigned bytes, gzipped or not."""
    content = Path(path).read_bytes()
    if content.startswith(b"\x1f\x8b"):
        try:
            content = gzip.decompress(content)
        except (OSError, EOFError, zlib.error) as error:
            raise ValueError(f"{path} is a damaged gzip file: {error}") from error
    if len(content) < 4 or content[:3] != b"\0\0\x08":
        raise ValueError(f"{path} is not an IDX file of unsigned bytes.")
    start = 4 + 4 * content[3]
    if len(content) < start:
        raise ValueError(f"{path} ends inside its header.")
    shape = tuple(np.frombuffer(content[4:start], ">u4").tolist())
    if len(content) - start != math.prod(shape):
        raise ValueError(f"{path} declares {shape} but holds {len(content) - start} values.")
    return np.frombuffer(content, np.uint8, offset=start).reshape(shape)


def read_split(folder, split):
    """The images and labels of "train" or "t10k", from files named as MNIST's are."""
    arrays = []
    for name in (f"{split}-images-idx3-ubyte", f"{split}-labels-idx1-ubyte"):
        found = [path for path in (folder / name, folder / f"{name}.gz") if path.is_file()]
        if not found:
            raise ValueError(f"{folder} holds neither {name} nor {name}.gz.")
        arrays.append(read_idx(found[0]))
    images, labels = arrays
    if images.shape[1:] != (28, 28) or labels.shape != images.shape[:1] or not labels.size:
        raise ValueError(
            f"{folder} must hold {split} images of 28x28 and a label for each, "
            f"not the shapes {images.shape} and {labels.shape}."
        )
    if labels.max() > 9:
        raise ValueError(f"{folder} must hold {split} labels from 0 to 9, not {labels.max()}.")
    return images, labels


def build(name):
    pooling, stages, growth = NETWORKS[name]
    options = {"kernel_initializer": "he_normal"}
    x = inputs = keras.Input((28, 28, 1))
    for stage in range(1, stages + 1):
        x = keras.layers.Conv2D(growth * stage, 2, **options)(x)
        # A rising activation commutes with the maximum, and after it there are fewer cells.
        x = keras.layers.LeakyReLU(0.1)(pooling()(x))
    x = keras.layers.Flatten()(x)
    for stage in (stages + 1, stages + 2):
        x = keras.layers.LeakyReLU(0.1)(keras.layers.Dense(growth * stage, **options)(x))
    return keras.Model(inputs, keras.layers.Dense(10, activation="softmax")(x))


def run(name, seed, epochs, train, test):
    """Trains one network. Errors are in percent."""
    started = time.process_time()
    keras.utils.set_random_seed(seed)
    model = build(name)
    steps = epochs * math.ceil(len(train[0]) / BATCH_SIZE)
    optimizer = keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(2e-3, steps))
    model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
    history = model.fit(*train, batch_size=BATCH_SIZE, epochs=epochs, verbose=0).history
    seconds = time.process_time() - started

    def error(probabilities):
        return 100 * float(np.mean(probabilities.argmax(-1) != test[1]))

    options = {"batch_size": 500, "verbose": 0}
    return {
        "parameters": model.count_params(),
        "training error, last epoch": 100 * (1 - history["accuracy"][-1]),
        "test error, 1 pass": error(model.predict(test[0], **options)),
        f"test error, {PASSES} passes": error(
            keras_pooling.predict_averaged(model, test[0], PASSES, seed=seed, **options)
        ),
        "CPU seconds to train": seconds,
    }


def table(results):
    """Markdown, with each figure's mean and sample standard deviation over the seeds."""

    def cell(values):
        if isinstance(values[0], int):
            return f"{values[0]:,}"
        spread = f" ± {statistics.stdev(values):.2f}" if len(values) > 1 else ""
        return f"{statistics.mean(values):.2f}{spread}"

    columns = list(next(iter(results.values()))[0])
    rows = [["pooling", *columns], ["---"] * (1 + len(columns))]
    for name, runs in results.items():
        rows.append([name, *(cell([run[column] for run in runs]) for column in columns)])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, help="a folder of IDX files (default: download)")
    parser.add_argument("--epochs", type=int, default=8, help="default: %(default)s")
    parser.add_argument("--seeds", type=int, default=3, help="default: %(default)s")
    args = parser.parse_args(argv)
    if min(args.epochs, args.seeds) < 1:
        parser.error("--epochs and --seeds must be at least 1")
    if args.data is None:
        splits = keras.datasets.fashion_mnist.load_data()
    else:
        try:
            splits = [read_split(args.data, split) for split in ("train", "t10k")]
        except (OSError, ValueError) as error:
            parser.error(str(error))
    train, test = ((x[..., None] / np.float32(255), y.astype("int32")) for x, y in splits)

    print(f"{len(train[0])} images, {args.epochs} epochs, on {keras.backend.backend()}", flush=True)
    results = {name: [] for name in NETWORKS}
    for seed in range(args.seeds):
        for name in NETWORKS:
            result = run(name, seed, args.epochs, train, test)
            results[name].append(result)
            figures = "; ".join(f"{key} {round(value, 2)}" for key, value in result.items())
            print(f"{name}, seed {seed}: {figures}", flush=True)
    print(f"\n{table(results)}\n\n{time.process_time() / 60:.1f} CPU minutes in all")


if __name__ == "__main__":
    main()
