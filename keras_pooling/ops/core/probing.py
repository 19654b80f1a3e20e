"""Tests the kernels' dependencies. If one fails, the user's call falls back to stock ops."""

import functools
import warnings
from collections.abc import Callable


@functools.cache
def obstacle(what: str, probe: Callable[[], object]) -> str | None:
    """Runs `probe` once. If it raises, this warns and returns the reason."""
    try:
        probe()
    except Exception as error:  # frameworks, drivers and compilers each have errors of their own
        cause = " ".join(f"{type(error).__name__}: {error}".split())
        reason = f"{what} cannot be used ({cause})"
        warnings.warn(f"keras_pooling falls back to stock ops: {reason}.", stacklevel=1)
        return reason
    return None
