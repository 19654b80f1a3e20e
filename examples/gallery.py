"""Draws one small photograph through each kind of pooling, to out/gallery.png or a given path."""

import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from skimage import data

from keras_pooling import ops

IMAGE = {"axes": (0, 1)}
BOX = [[[13, 10, 28, 26]]]


def pooled(photo):
    maxima, indices = ops.max_pool(photo, 2, return_indices=True, **IMAGE)
    return {
        "input": photo,
        "max_pool, 3": ops.max_pool(photo, 3, **IMAGE),
        "min_pool, 3": ops.min_pool(photo, 3, **IMAGE),
        "average_pool, 3": ops.average_pool(photo, 3, **IMAGE),
        "lp_pool, 3, scaled": ops.lp_pool(photo, 3, **IMAGE) / 3,
        "blur_pool": ops.blur_pool(photo, **IMAGE),
        "fractional_max_pool, 1.4": ops.fractional_max_pool(photo, 1.4, seed=0, **IMAGE),
        "adaptive_average_pool": ops.adaptive_average_pool(photo, (5, 7), **IMAGE),
        "max_unpool": ops.max_unpool(maxima, indices, photo.shape[:2], **IMAGE),
        "channel_max_pool": ops.channel_max_pool(photo[None], 3)[0].repeat(3, -1),
        "roi_align, on an eye": ops.roi_align(photo[None], BOX, 12)[0, 0],
        "global_average_pool": ops.global_average_pool(photo[None], keepdims=True)[0],
    }


def main(path="out/gallery.png"):
    photo = ops.average_pool(data.chelsea()[:288, 80:368] / 255, 6, **IMAGE)
    figure = Figure((11, 4.4), layout="constrained")
    for axes, (title, image) in zip(figure.subplots(2, 6).flat, pooled(photo).items(), strict=True):
        axes.imshow(np.clip(image, 0, 1), extent=(0, 1, 0, 1), interpolation="nearest")
        axes.set(xticks=[], yticks=[], xlabel="x".join(map(str, image.shape[:2])))
        axes.set_title(title, fontsize=10)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=90)


if __name__ == "__main__":
    main(*sys.argv[1:])
