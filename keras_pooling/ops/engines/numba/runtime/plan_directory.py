"""Lets a compiled program find and run its plans, without calling Python once a plan exists.

A program holds only a *name*: a digest of the primitive, its windows and types. When it runs, its
framework's handler looks the name and the shapes up in a directory of plans.

Python is called only to make a missing plan, and then on a new thread. Python runs signal handlers
only on the main thread, so Ctrl-C cannot raise `KeyboardInterrupt` while the C frames of the
framework's handler are on the stack.
"""

import atexit
import contextlib
import ctypes
import hashlib
import os
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from llvmlite import binding

from keras_pooling.ops.core import caching, dtypes
from keras_pooling.ops.core.primitives import Primitive
from keras_pooling.ops.core.windows import Windows
from keras_pooling.ops.engines import threads
from keras_pooling.ops.engines.numba.codegen import code
from keras_pooling.ops.engines.numba.codegen.code import Int, Ints, Record, Variable, Word
from keras_pooling.ops.engines.numba.kernels import records
from keras_pooling.ops.engines.numba.kernels.records import Structure
from keras_pooling.ops.engines.numba.runtime import execution, planning

MOST_ARGUMENTS = 6
"""The most arguments of a call: three operands, or two operands and three runtime tables, plus one
argument for the dynamic sizes."""
MOST_PLANS, MOST_BYTES = 512, 2**25
"""When the directory exceeds either limit, its oldest plans are removed."""
_KEY_WORDS = 32
"""The length of a key. A key holds the name, the rank and shape of each operand and runtime table,
and any dynamic sizes."""
_Key: Any = ctypes.c_int64 * _KEY_WORDS
_Shape: Any = ctypes.c_int64 * 5
_Pair: Any = ctypes.c_int64 * 2


class Entry(Structure):
    """A plan in the directory, and what a handler has to know to run it."""

    key: _Key
    error: int
    """The address of an error message if planning failed, and otherwise 0."""
    plan: int
    threads: int
    operands: int
    rank: int
    shape: _Shape
    results: int
    result_bytes: _Pair


class _Directory(Structure):
    entries: int
    """The address of an array of the entries' addresses, which ends with 0."""
    users: int
    """How many calls may be looking at entries."""
    make_plan: int
    """The address of `_make_plan`, or 0 once Python is shutting down."""
    waiting: int
    """How many calls may be waiting for `make_plan`."""


class _Order(Structure):
    """A handler's request for a plan."""

    key: int
    entry: int
    done: int
    """A lock that is released once `entry` is set."""


class _Named(NamedTuple):
    primitive: Primitive
    windows: Windows
    types: tuple[str, ...]
    results: tuple[str, ...]
    runtime_tables: int


_names: dict[int, _Named] = {}
_entries: list[Entry] = []
_retired: list[object] = []
"""Arrays and entries that are not in the directory any more. They are kept alive until no call can
be using them."""


def name_of(
    primitive: Primitive,
    windows: Windows,
    types: Sequence[str],
    results: Sequence[str],
    runtime_tables: int,
) -> int:
    """Returns a name that is the same in every process, so that programs can be cached on disk."""
    named = _Named(
        primitive, windows.without_dynamic_sizes(), tuple(types), tuple(results), runtime_tables
    )
    name = int.from_bytes(hashlib.sha256(repr(named).encode()).digest()[:7])
    _names[name] = named
    return name


def _planned(key: Any) -> Entry:
    words = iter(key)
    primitive, windows, types, results, runtime_tables = _names[next(words)]
    shapes = tuple(
        tuple([next(words) for _ in range(next(words))])
        for _ in range(primitive.operands + runtime_tables)
    )
    if not windows.static:
        windows = windows.with_sizes(list(words))
    plan = planning.plan(primitive, windows, shapes, types)
    if plan.types != results:
        raise ValueError(f"The indices of an input of shape {shapes[0]} need a known size.")
    entry = Entry(key, plan=plan.address, operands=primitive.operands, results=len(results))
    entry.rank, entry.shape = len(plan.shape), _Shape(*plan.shape)
    entry.result_bytes = _Pair(*(plan.elements * dtypes.itemsize(dtype) for dtype in results))
    entry.threads = min(plan.record.threads, threads.count())
    entry.owned = plan
    execution.start_workers(entry.threads)
    return entry


def _publish(entry: Entry) -> None:
    """Adds an entry. The array of entries is replaced, since other threads may be reading it."""
    with caching.compile_lock:
        # The only user is the call that waits for this entry, so nothing reads the retired objects.
        if _directory.users == 1:
            _retired.clear()
        _retired.append(vars(_directory).get("owned"))
        if entry.error:
            _retired.append(entry)
        else:
            _entries.insert(0, entry)
        size = sum(each.owned.nbytes for each in _entries[1:])
        while len(_entries) > MOST_PLANS or size > MOST_BYTES:
            size -= _entries[-1].owned.nbytes
            _retired.append(_entries.pop())
        addresses = (ctypes.c_int64 * (len(_entries) + 1))(*map(ctypes.addressof, _entries))
        _directory.entries, _directory.owned = ctypes.addressof(addresses), addresses


@ctypes.CFUNCTYPE(None, ctypes.c_int64)
def _make_plan(address: int) -> None:
    order = _Order.from_address(address)
    try:
        try:
            entry = _planned(_Key.from_buffer_copy(_Key.from_address(order.key)))
        except Exception as error:  # the framework raises it in the user's thread
            entry = _failure(f"{type(error).__name__}: {error}")
        _publish(entry)
        order.entry = ctypes.addressof(entry)
    finally:
        execution.python_api("PyThread_release_lock", order.done)


def _failure(text: str) -> Entry:
    message = ctypes.create_string_buffer(text.encode())
    entry = Entry(error=ctypes.addressof(message))
    entry.owned = message
    return entry


class _Closer:
    """Disables `_make_plan` at exit, and waits for the plans that are being made.

    Otherwise Python would halt a planning thread at shutdown, and the framework would wait for it
    forever.

    This is done in `__del__`, because `atexit` releases its arguments only after the last exit
    handler has run. A user's exit handler can therefore still pool.
    """

    process = os.getpid()

    def __del__(self) -> None:
        _directory.make_plan = 0
        while os.getpid() == self.process:  # the child of a fork has none of those threads
            time.sleep(0.001)
            if not _directory.waiting:
                break


_NO_ENTRIES = ctypes.c_int64(0)
_NO_MEMORY = _failure("keras_pooling's kernel has no memory, or overran it.")
_NO_PLANNER = _failure("keras_pooling cannot plan a new shape: Python is exiting or has no thread.")
_directory = _Directory(
    entries=ctypes.addressof(_NO_ENTRIES), make_plan=ctypes.cast(_make_plan, ctypes.c_void_p).value
)
binding.add_symbol("keras_pooling_directory", ctypes.addressof(_directory))
binding.add_symbol("keras_pooling_failure", _NO_MEMORY.error)
binding.add_symbol("keras_pooling_no_planner", ctypes.addressof(_NO_PLANNER))
atexit.register(id, _Closer())
# A framework's thread may still be in a kernel while Python shuts down.
_NEVER_FREED = _directory, _entries, _retired, _make_plan, _NO_MEMORY, _NO_PLANNER
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_NEVER_FREED))


def _newly_planned_entry(directory: Record, key: Int) -> Int:
    """Writes the code that starts `_make_plan` on a new thread, and waits for its entry."""
    order = Record.on_stack(_Order)
    order.key, order.entry = key, code.address_of("keras_pooling_no_planner")
    code.atomic("add", directory.address_of("waiting"), 1)
    with code.when(make_plan := code.atomic_load(directory.address_of("make_plan"))):
        order.done = done = code.call("PyThread_allocate_lock")
        code.call("PyThread_acquire_lock", done, 1)
        thread = code.call("PyThread_start_new_thread", make_plan, order.address)
        with code.when((thread + 1) % 2**32):  # a failure is -1, as a C `long`
            code.call("PyThread_acquire_lock", done, 1)
        code.call("PyThread_free_lock", done)
    code.atomic("add", directory.address_of("waiting"), -1)
    return order.entry


class Request:
    """Writes the part of a handler that is the same for every framework."""

    def __init__(self, name: Int) -> None:
        self._key, self._length = code.stack_words(_KEY_WORDS), Variable(0)
        self.inputs = Ints(code.stack_words(MOST_ARGUMENTS))
        """The addresses of the operands and the runtime tables, for the handler to fill in."""
        self.outputs = Ints(code.stack_words(2))
        self.add(name)

    def add(self, word: Word) -> None:
        """Appends a word to the key. A key that is too long overwrites its last word.

        Such a key matches no plan.
        """
        Ints(self._key)[code.minimum(self._length.get(), _KEY_WORDS - 1)] = word
        self._length.add(1)

    def add_shape(self, rank: Int, size: Callable[[Int], Int]) -> None:
        self.add(rank)
        for axis in code.loop(0, rank):
            self.add(size(axis))

    def _is_for(self, address: Int) -> Int:
        theirs, ours, difference = Ints(address), Ints(self._key), Variable(1)
        with code.when(theirs[0] == ours[0]):
            difference.set(0)
            for word in code.loop(1, _KEY_WORDS):
                difference.set(difference.get() | (theirs[word] != ours[word]))
        return difference.get() == 0

    @contextlib.contextmanager
    def entry(self, fail: Callable[[Int], None]) -> Iterator[Record]:
        """Looks up the plan. The code inside runs if there is one; otherwise `fail` is called."""
        directory = Record(_Directory, code.address_of("keras_pooling_directory"))
        code.atomic("add", directory.address_of("users"), 1)
        entries = Ints(code.atomic_load(directory.address_of("entries")))
        number, found = Variable(0), Variable(0)
        with code.as_long_as(lambda: (found.get() == 0) & (entries[number.get()] != 0)):
            candidate = entries[number.get()]
            found.set(code.select(self._is_for(candidate), candidate, 0))
            number.add(1)
        with code.when(found.get() == 0):
            found.set(_newly_planned_entry(directory, self._key))
        entry = Record(Entry, found.get())
        with code.either(entry.error) as (refused, planned):
            with refused:
                fail(entry.error)
            with planned:
                yield entry
        code.atomic("add", directory.address_of("users"), -1)

    def run(self, entry: Record, fail: Callable[[Int], None]) -> None:
        call, plan = Record.on_stack(records.Call), Record(records.PlanRecord, entry.plan)
        call.plan, call.threads = entry.plan, entry.threads
        call.source, call.target, call.cells = self.inputs[0], self.outputs[0], self.inputs[2]
        call.indices = code.select(entry.operands > 1, self.inputs[1], self.outputs[1])
        for a in range(3):
            Ints(call.address_of("runtime_tables"))[a] = self.inputs[entry.operands + a]
        with code.when(plan.jobs), code.when(code.call(plan.execute, call.address)):
            fail(code.address_of("keras_pooling_failure"))
