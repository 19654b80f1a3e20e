"""Counts what a layer would cost a GPU, on a machine that has none. A count is not a timing.

Each framework's module has `count(layer, shape, dtype, backward)`, for a warm call in the forms
that a GPU gets by default.
"""

from typing import NamedTuple


class Count(NamedTuple):
    launches: int
    traffic: float
    """The bytes that the launches read and write, as a multiple of the input's."""
    waits: int = 0
    """How often the host waits for the device, or uploads something to it."""
