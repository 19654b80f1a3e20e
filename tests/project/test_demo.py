import re

from matplotlib.image import imread

from examples import demo
from keras_pooling.ops.core.primitives import Primitive
from tests import spies


def test_the_demo_learns_on_the_engine_that_it_names(tmp_path, monkeypatch, capsys):
    primitives = []
    monkeypatch.chdir(tmp_path)
    with spies.kernel_runs(primitives.append):
        demo.main()
    printed = capsys.readouterr().out

    assert len(printed.splitlines()) == 6 and printed.replace("\n", "").isprintable()
    assert float(re.search(r"Held-out accuracy: +([\d.]+)%", printed)[1]) >= 95
    assert "Engine in training: numba (our CPU kernels)\n" in printed
    layers, steps = 2, 44 * demo.EPOCHS
    assert primitives.count(Primitive.SCATTER_ADD) == layers * steps  # only a backward pass places
    assert "(1, 32, 32, 32, 4) to (1, 22, 22, 22, 4)" in printed
    assert imread(tmp_path / "out" / "regions.png")[..., :3].std() > 0.1
