"""What happens when a framework has moved a private API: one warning, and stock ops."""

import functools
import warnings
from collections.abc import Callable


@functools.cache
def obstacle(framework: str, probe: Callable[[], object]) -> str | None:
    """Why the kernels cannot be reached, if `probe`, which tries each private API, fails."""
    try:
        probe()
    except (ImportError, AttributeError, TypeError, OSError) as error:
        reason = f"{framework} has moved what the kernels are called through ({error})"
        warnings.warn(f"keras_pooling falls back to stock ops: {reason}.", stacklevel=1)
        return reason
    return None
