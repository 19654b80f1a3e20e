"""What a user's type checker infers for the result of each op."""

import subprocess
import sys
from pathlib import Path

from keras_pooling import ops

ROOT = Path(__file__).parents[2]

# The project's mypy settings skip the frameworks, so `Tensor` stands in for theirs.
PREAMBLE = """\
from typing import Any, assert_type

import numpy as np

from keras_pooling import ops

class Tensor:
    shape: tuple[int, ...]

Floats = np.ndarray[tuple[int, int, int], np.dtype[np.float32]]
tensor: Tensor
floats: Floats
"""
RESULTS = {"tensor": "Tensor", "floats": "Floats", "[[[1.0], [2.0]]]": "np.ndarray"}
INDEXED = ("adaptive_max_pool", "fractional_max_pool", "max_pool", "min_pool")
FURTHER_ARGUMENTS = {
    **dict.fromkeys(("max_unpool", "roi_align"), "tensor, 2"),
    **dict.fromkeys(("global_average_pool", "global_max_pool", "global_min_pool"), "mask=tensor"),
    "sequence_pool": "('mean', 'std')",
    "spatial_pyramid_pool": "(1, 2)",
}


def assertions():
    for name in ops.__all__:
        if name == "fractional_boundaries":  # takes no array
            continue
        for given, result in RESULTS.items():
            arguments = f"{given}, {FURTHER_ARGUMENTS.get(name, 2)}"
            if name == "multiscale_roi_align":
                level = "np.ones(1)" if given.startswith("[") else given
                arguments = f"[{level}], tensor, 2, strides=[4]"
                result = (
                    "np.ndarray[tuple[int], np.dtype[np.float64]]" if level != given else result
                )
            yield f"assert_type(ops.{name}({arguments}), {result})"
            if name in INDEXED:
                call = f"ops.{name}({arguments}, return_indices=True)"
                yield f"assert_type({call}, tuple[{result}, Any])"
    yield "ops.max_pool(floats, np.int64(2), [np.int64(1)], np.int32(1), axes=np.int64(0))"
    yield "ops.channel_max_pool(floats, np.int64(2))"
    yield "ops.average_pool(floats, 2, padding='same')"
    yield "ops.average_pool(floats, 2, padding='smae')  # type: ignore[arg-type]"


def test_ops_are_typed_to_return_the_kind_of_array_given(tmp_path):
    snippet = tmp_path / "snippet.py"
    snippet.write_text(PREAMBLE + "\n".join(assertions()))
    options = ["--pretty", "--follow-imports=silent", f"--cache-dir={tmp_path / 'cache'}"]
    done = subprocess.run(
        [sys.executable, "-m", "mypy", *options, snippet], cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
