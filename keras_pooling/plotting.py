"""Pictures of pooling regions. They need matplotlib, which the `examples` extra installs."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_pooling.ops.core import arguments
from keras_pooling.ops.core.arrays import Array
from keras_pooling.ops.core.host import HOST
from keras_pooling.ops.geometry import fractional
from keras_pooling.ops.inputs import entry

__all__ = ["draw_regions"]


def draw_regions(
    image: Array,
    boundaries: Sequence[Any],
    *,
    overlapping: bool = False,
    ax: Any = None,
    color: Any = "cyan",
) -> Any:
    """Shows an image with the regions of a fractional pooling drawn over it.

    Lines mark the edges. The regions on the diagonal are also tinted, to show their full extent.

    Args:
        image: An array or eager tensor, `(height, width)` or `(height, width, channels)`. One
            channel is shown in grey, and three or four as colours: floats in `[0, 1]`, or bytes.
        boundaries: The row edges and the column edges, as `ops.fractional_boundaries` gives them.
        overlapping: Each region also covers the first row and column of the regions after it.
        ax: The matplotlib axes to draw on. `None` makes a new figure.
        color: The matplotlib colour of the tinted regions.

    Returns:
        The axes.

    Example:
        >>> import numpy as np
        >>> from keras_pooling import ops, plotting
        >>> edges = ops.fractional_boundaries((25, 25), (17, 17), seed=0)
        >>> title = plotting.draw_regions(np.eye(25), edges).set_title("25 to 17")
    """
    try:
        from matplotlib import colors, patches, pyplot
    except ImportError as error:
        raise ImportError("`draw_regions` needs matplotlib: pip install matplotlib") from error

    pixels = _pixels(image)
    height, width = pixels.shape[:2]
    overlapping = arguments.flag("overlapping", overlapping)
    target = fractional.target(2, None, None, boundaries)
    for axis, size in enumerate((height, width)):
        # Raises if the edges do not fit the image's size.
        fractional.output_size(HOST, target, axis, size)
    rows, columns = target.boundaries or ()
    style = {"facecolor": colors.to_rgba(color, alpha=0.35), "edgecolor": color, "linewidth": 1.5}

    ax = pyplot.subplots()[1] if ax is None else ax
    # Cell `i` is drawn from `i` to `i + 1`, so a region's edges can be used as plot coordinates.
    extent = 0, width, height, 0
    ax.imshow(pixels, cmap="gray", extent=extent, origin="upper", interpolation="nearest")
    ax.hlines(rows, 0, width, colors="silver", linewidth=0.8)
    ax.vlines(columns, 0, height, colors="silver", linewidth=0.8)
    bottoms = np.minimum(rows[1:] + overlapping, height)
    rights = np.minimum(columns[1:] + overlapping, width)
    for top, bottom, left, right in zip(rows, bottoms, columns, rights):
        ax.add_patch(patches.Rectangle((left, top), right - left, bottom - top, zorder=3, **style))
    ax.set(xticks=[], yticks=[])
    return ax


def _pixels(image: Array) -> np.ndarray:
    _, xp, x = entry.read(image, "a layer", "image")
    pixels = xp.host(x, wait=True)
    if pixels is None:
        raise arguments.argument_error("image", "must have values, not be traced", image, TypeError)
    if pixels.ndim < 2 or pixels.shape[2:] not in ((), (1,), (3,), (4,)):
        raise ValueError(
            "`image` must have a height, a width and, optionally, 1, 3 or 4 channels. "
            f"Received: image.shape={pixels.shape}"
        )
    # matplotlib does not support bfloat16.
    return pixels if pixels.dtype.kind in "fiu" else pixels.astype("float32")
