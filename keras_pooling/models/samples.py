"""Rejects a rebuilt model in which a hard-coded old size would mix the samples of a batch."""

import re
from typing import Any

import keras

from keras_pooling.models.mask_tracing import traced

_FAILED_RESHAPE = re.compile("reshape|invalid for input of size|total size", re.IGNORECASE)
"""Matches each backend's error for a failed reshape. Other errors do not show mixed samples."""
_OPEN_SIZE = 96
"""The size that is traced in place of an unknown size. It can be halved five times."""


def check_kept_apart(source: keras.Model, made: keras.Model) -> None:
    """Raises if the new model changes the batch size where the source does not.

    Both models are traced with a batch of one, unless the batch size is fixed. With one sample, a
    reshape to a wrong size cannot take cells from another sample, so it fails or gives a different
    number of rows.
    """
    if not getattr(source, "inputs", None):
        return
    batch = source.inputs[0].shape[0] or 1
    try:
        found: Any = _output_batch_sizes(made, batch)
        if all(rows == batch for rows in found):
            return
        cause = f"a batch of {batch} gives outputs of {found} rows"
    except Exception as error:  # the user's own code may raise anything
        if not _FAILED_RESHAPE.search(str(error)):
            return
        found, cause = None, f"a batch of {batch} fails: {error}"
    try:
        wanted = _output_batch_sizes(source, batch)
    except Exception:  # The source cannot be traced either, so there is nothing to compare with.
        return
    if found is None or any(old == batch != new for old, new in zip(wanted, found)):
        raise ValueError(
            f"The new model {made.name!r} would mix its samples, because code after a replaced "
            "layer has an old size written into it, such as a number in `keras.ops.reshape`. Use "
            f"`Flatten` or `Reshape` there, or keep the size. The evidence: {cause}"
        )


def _output_batch_sizes(model: keras.Model, batch: int) -> list[int | None]:
    """Traces the model, and returns the size of each output's first axis."""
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
