"""Refuses a rebuilt model in which code with an old size written into it would mix samples."""

import re
from typing import Any

import keras

from keras_pooling.models.mask_tracing import traced

_FAILED_RESHAPE = re.compile("reshape|invalid for input of size|total size", re.IGNORECASE)
"""In the words of each backend. Any other failure of a trace says nothing about the samples."""
_OPEN_SIZE = 96
"""Stands for an unknown size. It can be halved five times."""


def check_kept_apart(source: keras.Model, made: keras.Model) -> None:
    """Traces both models on the shapes of one sample, whose cells cannot fill another's row."""
    if not getattr(source, "inputs", None):
        return
    batch = source.inputs[0].shape[0] or 1
    try:
        found: Any = _rows(made, batch)
        if all(rows == batch for rows in found):
            return
        cause = f"a batch of {batch} gives outputs of {found} rows"
    except Exception as error:  # the user's own code may raise anything
        if not _FAILED_RESHAPE.search(str(error)):
            return
        found, cause = None, f"a batch of {batch} fails: {error}"
    try:
        wanted = _rows(source, batch)
    except Exception:  # the source cannot be traced either, so nothing can be told
        return
    if found is None or any(old == batch != new for old, new in zip(wanted, found)):
        raise ValueError(
            f"The new model {made.name!r} would mix its samples, because code after a replaced "
            "layer has an old size written into it, such as a number in `keras.ops.reshape`. Use "
            f"`Flatten` or `Reshape` there, or keep the size. The evidence: {cause}"
        )


def _rows(model: keras.Model, batch: int) -> list[int | None]:
    """The first size of each output."""
    inputs = [
        keras.KerasTensor((x.shape[0] or batch, *(n or _OPEN_SIZE for n in x.shape[1:])), x.dtype)
        for x in model.inputs
    ]
    rows: list[int | None] = []

    def trace(tensors: list[Any]) -> None:
        structure = model.inputs[0] if isinstance(model, keras.Sequential) else model.input
        outputs = model(keras.tree.pack_sequence_as(structure, tensors))
        rows[:] = [y.shape[0] if len(y.shape) else None for y in keras.tree.flatten(outputs)]

    traced(trace, inputs)
    return rows
