import gzip
import re

import keras
import numpy as np
import pytest

from examples import paper_experiment as experiment

IMAGES = np.random.default_rng(0).integers(0, 256, (6, 28, 28), "uint8")
LABELS = np.array([3, 9, 0, 3, 1, 7], "uint8")


def idx(array):
    return bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.tobytes()


def write(folder, images=IMAGES, labels=LABELS):
    for split in ("train", "t10k"):
        (folder / f"{split}-images-idx3-ubyte.gz").write_bytes(gzip.compress(idx(images)))
        (folder / f"{split}-labels-idx1-ubyte").write_bytes(idx(labels))


def test_reads_sizes_big_endian_and_values_row_major(tmp_path):
    values = bytes(i % 251 for i in range(516))
    (tmp_path / "file").write_bytes(bytes.fromhex("00000802 00000002 00000102") + values)
    assert experiment.read_idx(tmp_path / "file").tolist() == [[*values[:258]], [*values[258:]]]


def test_reads_a_folder_of_plain_and_gzipped_files(tmp_path):
    write(tmp_path)
    images, labels = experiment.read_split(tmp_path, "t10k")
    np.testing.assert_array_equal(images, IMAGES, strict=True)
    np.testing.assert_array_equal(labels, LABELS, strict=True)


ZIPPED = gzip.compress(idx(IMAGES))
BAD_FILES = {
    "empty": (b"", "not an IDX file"),
    "web page": (b"<html>Not found</html>", "not an IDX file"),
    "floats": (b"\0\0\x0d" + idx(LABELS)[3:], "not an IDX file of unsigned bytes"),
    "cut header": (idx(IMAGES)[:10], "ends inside its header"),
    "cut values": (idx(LABELS)[:-1], "holds 5 values"),
    "extra values": (idx(LABELS) + b"\0", "holds 7 values"),
    "huge sizes": (b"\0\0\x08\x03" + b"\xff" * 12, "holds 0 values"),
    "cut gzip": (ZIPPED[:-20], "damaged gzip"),
    "wrong checksum": (ZIPPED[:-8] + bytes(8), "damaged gzip"),
    "garbled gzip": (ZIPPED[:10] + b"\xff" * 50, "damaged gzip"),
}


@pytest.mark.parametrize(("content", "reason"), BAD_FILES.values(), ids=BAD_FILES)
def test_refuses_a_bad_file_by_name(tmp_path, content, reason):
    (tmp_path / "culprit").write_bytes(content)
    with pytest.raises(ValueError, match=f"culprit .*{reason}"):
        experiment.read_idx(tmp_path / "culprit")


@pytest.mark.parametrize(
    ("files", "options", "reason"),
    [
        (None, [], "holds neither train-images-idx3-ubyte nor"),
        ({"labels": LABELS[:5]}, [], "a label for each"),
        ({"images": IMAGES[:, :20]}, [], "images of 28x28"),
        ({"images": IMAGES[:0], "labels": LABELS[:0]}, [], "images of 28x28"),
        ({"labels": LABELS + 1}, [], "labels from 0 to 9"),
        ({}, ["--epochs", "0"], "at least 1"),
    ],
)
def test_the_command_explains_bad_input(tmp_path, capsys, files, options, reason):
    if files is not None:
        write(tmp_path, **files)
    with pytest.raises(SystemExit, match="2"):
        experiment.main(["--data", str(tmp_path), *options])
    assert reason in capsys.readouterr().err


def test_the_networks_end_at_2x2_with_like_parameter_counts():
    with keras.StatelessScope(initialize_variables=False):  # JAX compiles each initialiser
        models = [experiment.build(name) for name in experiment.NETWORKS]
    for model in models:
        assert model.count_params() == pytest.approx(models[0].count_params(), rel=0.03)
        (flatten,) = (layer for layer in model.layers if isinstance(layer, keras.layers.Flatten))
        assert flatten.input.shape[1:3] == (2, 2)


def test_no_test_digit_is_trained_on():
    train, test = experiment.datasets((IMAGES, LABELS), (IMAGES, LABELS))["MNIST, little"]
    assert len(train[0]) == len(test[0]) == 2500
    assert set(train[1]) == set(test[1]) == set(range(10))
    assert not {x.tobytes() for x in train[0]} & {x.tobytes() for x in test[0]}


def test_the_table_gives_mean_and_sample_deviation():
    runs = [
        {"data": "d", "pooling": "p", **dict(zip(experiment.ERRORS, (error, 1, 2, 3)))}
        for error in (7.0, 8.0, 12.0)
    ]
    last = experiment.table(runs).splitlines()[-1]
    assert last == "| d | p | 9.00 ± 2.65 | 1.00 ± 0.00 | 2.00 ± 0.00 | 3.00 ± 0.00 |"


@pytest.mark.slow
def test_runs_on_the_data_of_keras_datasets(monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(keras.datasets.fashion_mnist, "load_data", lambda: [(IMAGES, LABELS)] * 2)
    # One stage on one set of data is enough to run every line, and compiles much sooner.
    monkeypatch.setattr(experiment, "NETWORKS", {"tiny": (experiment.fractional, 1, 2)})
    monkeypatch.setattr(experiment, "EPOCHS", {"digits": 1})
    monkeypatch.setattr(experiment, "LITTLE", 4950)
    experiment.main(["--seeds", "1", "--out", str(tmp_path)])
    assert re.search(r"^\| digits \| tiny( \| \d+\.\d\d){4} \|$", capsys.readouterr().out, re.M)
    assert (tmp_path / "experiment.csv").read_text().splitlines()[1].startswith("digits,tiny,0,")
    assert (tmp_path / "experiment.png").read_bytes().startswith(b"\x89PNG")
