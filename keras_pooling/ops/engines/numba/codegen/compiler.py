"""Compiles the C functions that `code.py` writes, through Numba, and caches them on disk."""

import contextlib
import ctypes
import functools
import hashlib
import inspect
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numba
from llvmlite import ir
from numba.core.caching import FunctionCache
from numba.extending import intrinsic

from keras_pooling.ops.core import caching
from keras_pooling.ops.engines.numba.codegen import code

_SOURCES = (
    "engines/numba/**/*.py",
    "engines/*.py",
    "backends/*/native.py",
    "core/dtypes.py",
    "core/primitives.py",
    "core/windows.py",
    "geometry/sampler.py",
)
"""The files under `ops/` that write native code, or hold constants that go into it."""
_compiled: dict[str, Any] = {}
"""The compiled functions. Their machine code lives as long as they do."""
# A framework's thread may still be in a kernel while Python shuts down.
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_compiled))


@functools.cache
def _source_digest() -> str:
    folder = Path(__file__).parents[3]
    sources = sorted(path for pattern in _SOURCES for path in folder.glob(pattern))
    return hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()


def address(body: Callable[..., Any], *variant: Any) -> int:
    """Compiles `body(*variant, *words)`, a function of one or two words. Returns its address."""
    # Numba's cache notices changes to one source file only, and two processes can confuse variants
    # that share a function name. Both problems are avoided by putting a digest of the sources, the
    # variant and the settings into the name.
    settings = numba.config.BOUNDSCHECK, int(numba.config.OPT)
    key = repr((body.__module__, variant, _source_digest(), settings))
    name = f"{body.__name__}_{hashlib.sha256(key.encode()).hexdigest()[:20]}"
    with caching.compile_lock:
        if name not in _compiled:
            _bodies[name] = functools.partial(body, *variant)
            _compiled[name] = _compile(name)
    return _compiled[name].address


_bodies: dict[str, Callable[..., Any]] = {}


@intrinsic(prefer_literal=True)
def _written(_: Any, name: Any, first: Any, second: Any) -> Any:
    def build(context: Any, b: Any, signature: Any, args: Any) -> Any:
        body = _bodies[name.literal_value]
        words = len(inspect.signature(body).parameters)
        kind = ir.FunctionType(code.WORD, [code.WORD] * words)
        function = ir.Function(b.module, kind, name.literal_value)
        function.linkage = "internal"
        function.attributes.add("noinline")  # or LLVM would optimise it again in each wrapper
        code.write_function(function, body)
        return b.call(function, args[1 : 1 + words])

    return numba.int64(name, first, second), build


def _compile(name: str) -> Any:
    def function(first: int, second: int) -> int:
        return _written(name, first, second)

    function.__qualname__ = name
    compile_ = functools.partial(numba.cfunc, "int64(int64, int64)", _nrt=False)
    try:
        with _checked_files(Path(FunctionCache(function).cache_path), name):
            return compile_(cache=True)(function)
    except (RuntimeError, OSError):  # no folder is writable, or a write has failed
        return compile_()(function)


@contextlib.contextmanager
def _checked_files(folder: Path, name: str) -> Iterator[None]:
    """Removes a function's cached files unless their checksum is the one that was recorded.

    Numba would load damaged machine code without noticing.
    """
    record = folder / f"{name}.{sys.implementation.cache_tag}.sha256"

    def files() -> list[Path]:
        version = f"py{sys.version_info.major}{sys.version_info.minor}"
        return sorted(folder.glob(f"compiler.{name}-*.{version}*.nb[ic]"))

    def digest() -> bytes:
        return hashlib.sha256(b"".join(map(Path.read_bytes, files()))).digest()

    recorded = record.read_bytes() if record.exists() else b""
    if recorded != digest():
        for path in files():
            path.unlink(missing_ok=True)
    yield
    if recorded != (now := digest()):
        record.write_bytes(now)
