import sys

import jax
import numpy as np
import pytest
from matplotlib import pyplot
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

from keras_pooling import ops
from keras_pooling.plotting import draw_regions

IMAGE = np.random.default_rng(0).integers(-3, 4, (7, 9)).astype("float32")
EDGES = [0, 2, 3, 7], [0, 1, 4, 8, 9]


@pytest.fixture
def ax():
    return FigureCanvasAgg(Figure()).figure.subplots()


def test_lines_lie_on_the_edges_between_cells(ax):
    assert draw_regions(IMAGE, EDGES, ax=ax) is ax
    level, upright = (np.array(lines.get_segments()).tolist() for lines in ax.collections)
    assert level == [[[0, y], [9, y]] for y in EDGES[0]]
    assert upright == [[[x, 0], [x, 7]] for x in EDGES[1]]
    assert tuple(ax.images[0].get_extent()) == (0, 9, 7, 0)


@pytest.mark.parametrize("overlapping", [False, True])
def test_tinted_regions_are_those_that_the_op_pools(ax, overlapping):
    edges = ops.fractional_boundaries((7, 9), 5, seed=3)
    draw_regions(IMAGE, edges, overlapping=overlapping, ax=ax)
    boxes = [patch.get_bbox().extents.astype(int) for patch in ax.patches]
    means = [IMAGE[top:bottom, left:right].mean() for left, top, right, bottom in boxes]
    pooled = ops.fractional_average_pool(
        IMAGE[None, ..., None], output_size=5, seed=3, overlapping=overlapping
    )
    np.testing.assert_allclose(means, pooled[0, ..., 0].diagonal(), atol=1e-6)
    assert boxes[-1][2:].tolist() == [9, 7]


@pytest.mark.parametrize(
    "image",
    [
        IMAGE.tolist(),
        IMAGE > 0,
        IMAGE[..., None],
        np.stack([IMAGE + 3] * 3, -1).astype("uint8"),
        jax.numpy.asarray(IMAGE, "bfloat16"),
    ],
    ids=["list", "bool", "one channel", "colour", "JAX bfloat16"],
)
def test_takes_any_kind_of_image(ax, image):
    edges = [jax.numpy.asarray(row) for row in EDGES]
    draw_regions(image, edges, ax=ax).figure.canvas.draw()
    np.testing.assert_array_equal(ax.images[0].get_array(), np.array(image, "float32").squeeze())


def test_makes_a_figure_when_given_no_axes():
    before = pyplot.get_fignums()
    figure = draw_regions(IMAGE, EDGES).figure
    pyplot.close(figure)
    assert figure.number not in before


@pytest.mark.parametrize(
    ("image", "edges", "named"),
    [
        (IMAGE[0], EDGES, "image.shape"),
        (IMAGE[None, ..., None], EDGES, "image.shape"),
        (np.zeros((7, 9, 2)), EDGES, "image.shape"),
        (IMAGE.astype(complex), EDGES, "image.dtype"),
        (IMAGE.T, EDGES, "boundaries"),
        (IMAGE, EDGES[:1], "boundaries"),
        (IMAGE, ([0, 3, 2, 7], EDGES[1]), "boundaries"),
        (IMAGE, None, "boundaries"),
    ],
)
def test_refuses_before_drawing(ax, image, edges, named):
    with pytest.raises((ValueError, TypeError), match=f"Received: .*{named}="):
        draw_regions(image, edges, ax=ax)
    assert not ax.has_data()


def test_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match="pip install matplotlib"):
        draw_regions(IMAGE, EDGES)
