"""A network that was trained with torch's fractional layer works through ours."""

import keras
import numpy as np
import pytest
import scipy.ndimage
import torch
from torch import nn

from examples import demo
from keras_pooling import layers

WIDTH = 16


def trained(pool_size, sizes, images, labels):
    torch.manual_seed(0)
    stages = []
    for channels, size in zip((1, WIDTH), sizes):
        pool = nn.FractionalMaxPool2d(pool_size, output_size=size)
        stages += [nn.Conv2d(channels, WIDTH, 3, padding=1), nn.ReLU(), pool]
    network = nn.Sequential(*stages, nn.Flatten(), nn.Linear(WIDTH * sizes[-1] ** 2, 10))
    optimizer = torch.optim.Adam(network.parameters(), 3e-3)
    for _ in range(12):
        for batch in torch.randperm(len(images)).split(32):
            optimizer.zero_grad()
            nn.functional.cross_entropy(network(images[batch]), labels[batch]).backward()
            optimizer.step()
    return network.eval().requires_grad_(False)


def ported(network, pool_size, sizes):
    """Follows the migration page."""
    model = keras.Sequential([keras.Input((None, None, 1))])
    for conv, size in zip(network[:6:3], sizes):
        model.add(keras.layers.Conv2D(WIDTH, 3, padding="same", activation="relu"))
        model.layers[-1].set_weights([conv.weight.permute(2, 3, 1, 0).numpy(), conv.bias.numpy()])
        model.add(layers.FractionalMaxPooling2D(output_size=size, pool_size=pool_size))
    for layer in keras.layers.Permute((3, 1, 2)), keras.layers.Flatten(), keras.layers.Dense(10):
        model.add(layer)
    model.layers[-1].set_weights([network[-1].weight.T.numpy(), network[-1].bias.numpy()])
    return model


@pytest.mark.slow
@pytest.mark.parametrize("pool_size", [2, 3])
def test_it_errs_at_most_one_point_more(pool_size):
    *images, y_train, y_test = demo.digits()
    x_train, x_test = (scipy.ndimage.zoom(x, (1, 3, 3, 1), order=1) for x in images)
    train, test = (torch.tensor(x).float().permute(0, 3, 1, 2) for x in (x_train, x_test))
    sizes = 14, 8  # `output_ratio=0.6` of 24 cells
    network = trained(pool_size, sizes, train, torch.tensor(y_train).long())
    # torch draws its windows in `eval` mode too, so its error is a mean over draws.
    theirs = np.mean([network(test).argmax(1).numpy() != y_test for _ in range(10)])
    predictions = ported(network, pool_size, sizes).predict(x_test, verbose=0)
    ours = np.mean(predictions.argmax(1) != y_test)
    print(f"Width {pool_size}: {theirs:.1%} errors with torch's layer, {ours:.1%} with ours")
    assert theirs < 0.1 and ours <= theirs + 0.01
