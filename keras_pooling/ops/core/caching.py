"""One cache, limited in bytes, for the tables and plans that grow with the length of an axis."""

import functools
import logging  # noqa: F401  (see `register_at_fork` below)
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

compile_lock = threading.RLock()
"""Held while anything is imported, compiled or cached. A fork waits for this lock. Otherwise the
child would inherit the locks that such work holds, but not the thread that releases them."""
# A fork must acquire `compile_lock` before the lock of `logging`. `before` hooks run in reverse
# order of registration, so `logging` is imported above to register its hook first.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=compile_lock.acquire,
        after_in_parent=compile_lock.release,
        after_in_child=compile_lock.release,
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
                with compile_lock:
                    _kept[key] = result, nbytes
            return result

        vars(wrapper)["cache_clear"] = _kept.clear
        return wrapper  # type: ignore[return-value]

    return decorate
