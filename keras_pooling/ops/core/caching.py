"""One cache, bounded by its bytes, for the tables and plans whose size grows with an axis."""

import functools
import logging  # noqa: F401  (a fork is to take `preparing` first, and logging's lock after it)
import os
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import cachetools

F = TypeVar("F", bound=Callable[..., Any])

MOST_BYTES = 2**26
_OVERHEAD = 2**13
"""About the bytes that an entry's key and Python objects take."""
_kept: Any = cachetools.FIFOCache(MOST_BYTES, getsizeof=lambda entry: _OVERHEAD + entry[1])

preparing = threading.RLock()
"""Held while anything is imported, compiled or cached. A fork waits for it, because the child
would inherit the locks inside, but not the thread that releases them."""
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=preparing.acquire,
        after_in_parent=preparing.release,
        after_in_child=preparing.release,
    )


def cached(size: Callable[[Any], int]) -> Callable[[F], F]:
    """Keeps a function's results, each of `size(result)` bytes, until newer ones need the room."""

    def decorate(function: F) -> F:
        @functools.wraps(function)
        def wrapper(*args: Any) -> Any:
            key = function, args
            try:
                return _kept[key][0]
            except KeyError:
                result = function(*args)
            if _OVERHEAD + (nbytes := size(result)) <= MOST_BYTES:
                with preparing:
                    _kept[key] = result, nbytes
            return result

        vars(wrapper)["cache_clear"] = _kept.clear
        return wrapper  # type: ignore[return-value]

    return decorate
