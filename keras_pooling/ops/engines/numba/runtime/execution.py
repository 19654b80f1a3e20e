"""Runs a plan in native code: allocates its scratch memory, and shares its jobs among threads.

The worker threads are native too. They sleep on the locks of Python's C API, which need no GIL and
exist on every platform.
"""

import contextlib
import ctypes
import mmap
import os
import platform
from collections.abc import Callable, Iterator
from typing import Any

from llvmlite import ir

from keras_pooling.ops.core import caching
from keras_pooling.ops.engines import threads
from keras_pooling.ops.engines.numba.codegen import code, compiler
from keras_pooling.ops.engines.numba.codegen.code import Int, Ints, Record, Variable, Word, builder
from keras_pooling.ops.engines.numba.codegen.vectors import CACHE_LINE
from keras_pooling.ops.engines.numba.kernels import records
from keras_pooling.ops.engines.numba.kernels.records import Status, Structure

X86 = platform.machine().lower() in ("x86_64", "amd64")
_STANDARD_FLOATS = 0x1F80
"""The default of x86's MXCSR register: denormals are kept, nothing traps, and rounding is to
nearest."""
_HUGE = 2**22
"""A result of this many bytes or more asks for huge pages."""
_IDLE, _RUNNING, _FINISHED = 0, 1, 2
_POLLS_FOR_WORK = 2**6
_POLLS_FOR_COMPLETION = 2**13
"""How many times a thread polls before it sleeps. An idle worker polls briefly, so that the
framework soon has the core again. A caller that waits for a worker polls for a few hundred
microseconds, since the worker is already on its last job."""


class Semaphore(Structure):
    """Lets one thread sleep until another signals it."""

    sleeping: int
    lock: int


class Worker(Structure):
    task: int
    """`_IDLE`, `_RUNNING`, `_FINISHED`, or the address of a call that the worker may join."""
    offered: Semaphore
    finished: Semaphore


_Workers: Any = records.array(Worker, threads.MOST_THREADS)


class Pool(Structure):
    size: int
    workers: _Workers


_pool = Pool()
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_pool))  # its threads outlive the interpreter
POOL = ctypes.addressof(_pool)


def _forget_workers() -> None:
    """A forked child has none of its parent's threads."""
    _pool.size = 0


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_workers)


def python_api(name: str, *arguments: int) -> int:
    """Calls a function of Python's C API."""
    kind = ctypes.PYFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * len(arguments))
    return kind((name, ctypes.pythonapi))(*arguments)


def start_workers(wanted: int) -> None:
    """Starts workers until there are `wanted` threads with the caller, or one fails to start."""
    if _pool.size + 1 >= wanted:
        return
    serving = compiler.address(serve)
    with caching.compile_lock:
        while _pool.size + 1 < wanted:
            semaphores = [Semaphore(lock=python_api("PyThread_allocate_lock")) for _ in range(2)]
            for semaphore in semaphores:
                python_api("PyThread_acquire_lock", semaphore.lock, 1)
            _pool.workers[_pool.size] = Worker(_IDLE, *semaphores)
            worker = ctypes.addressof(_pool.workers[_pool.size])
            if python_api("PyThread_start_new_thread", serving, worker) == -1:
                return
            _pool.size += 1


def _wait(semaphore: Record, ready: Callable[[], Int], polls: int) -> None:
    left, sleeping = Variable(polls), semaphore.address_of("sleeping")
    with code.as_long_as(lambda: ready() == 0):
        left.add(-1)
        if X86:
            builder().call(code.declared("llvm.x86.sse2.pause", ir.VoidType()), [])
        with code.when(left.get() < 0):
            code.atomic("xchg", sleeping, 1)
            sleeps = Variable(1)
            # If `_signal` has already cleared `sleeping`, it is about to release the lock, so this
            # thread must still acquire it.
            with code.when(ready()):
                sleeps.set(code.atomic("xchg", sleeping, 0) == 0)
            with code.when(sleeps.get()):
                code.call("PyThread_acquire_lock", semaphore.lock, 1)


def _signal(semaphore: Record) -> None:
    with code.when(code.atomic("xchg", semaphore.address_of("sleeping"), 0)):
        code.call("PyThread_release_lock", semaphore.lock)


def serve(address: Int) -> None:
    """The main loop of a worker thread."""
    worker = Record(Worker, address)
    task = worker.address_of("task")
    with code.as_long_as(lambda: 1):
        _wait(worker.offered, lambda: code.atomic_load(task) > _FINISHED, _POLLS_FOR_WORK)
        call = code.atomic_load(task)
        with code.when(call > _FINISHED), code.when(code.compare_and_swap(task, call, _RUNNING)):
            code.call(Record(records.PlanRecord, Record(records.Call, call).plan).work, call)
            code.atomic("xchg", task, _FINISHED)
            _signal(worker.finished)


def _share(call: Record, plan: Record, offers: Ints) -> None:
    """Offers the call to idle workers, and works on it in this thread too.

    When no job is left, it withdraws the offer from any worker that has not started yet.
    """
    pool, offered = Record(Pool, plan.pool), Variable(0)
    for number in code.loop(0, pool.size):
        worker = pool.workers[number]
        with (
            code.when(offered.get() + 1 < call.threads),
            code.when(code.compare_and_swap(worker.address_of("task"), _IDLE, call.address)),
        ):
            _signal(worker.offered)
            offers[offered.get()] = worker.address
            offered.add(1)
    code.call(plan.work, call.address)
    for number in code.loop(0, offered.get()):
        _withdraw_or_wait(Record(Worker, offers[number]), call)


def _withdraw_or_wait(worker: Record, call: Record) -> None:
    task = worker.address_of("task")
    with code.when(code.compare_and_swap(task, call.address, _IDLE) == 0):
        _wait(worker.finished, lambda: code.atomic_load(task) == _FINISHED, _POLLS_FOR_COMPLETION)
        code.atomic("xchg", task, _IDLE)


def _ask_for_huge_pages(address: Int, size: Int) -> None:
    """Requests huge pages for a large result, as NumPy does on Linux.

    The page faults on a newly allocated result can cost more than the pooling.
    """
    if advice := getattr(mmap, "MADV_HUGEPAGE", None):
        with code.when((size >= _HUGE) & (address != 0)):
            first = (address + (mmap.PAGESIZE - 1)) & -mmap.PAGESIZE
            code.call("madvise", first, (address + size - first) & -mmap.PAGESIZE, advice)


def execute(address: Int) -> Word:
    """Runs a `Call`, and returns its `Status`."""
    call = Record(records.Call, address)
    plan = Record(records.PlanRecord, call.plan)
    derived_bytes = code.select(plan.derive, plan.table_bytes, 0)
    scratch_bytes = call.threads * plan.scratch_bytes
    memory = code.call("malloc", CACHE_LINE + scratch_bytes + derived_bytes + 8 * call.threads)
    with code.when(memory == 0):
        code.return_(Status.NO_MEMORY)
    scratch = (memory + (CACHE_LINE - 1)) & -CACHE_LINE
    call.scratch, call.tables = scratch, plan.tables
    with code.when(plan.derive):
        call.tables = scratch + scratch_bytes
        code.call("memcpy", call.tables, plan.tables, plan.known_bytes)
        code.call(plan.derive, address)
    _ask_for_huge_pages(call.target, plan.sizes.target)
    _ask_for_huge_pages(call.indices, plan.sizes.indices)
    with code.either(call.team) as (borrowed, own):
        with borrowed:
            code.call(call.team, plan.work, address, call.team_size, 0)
        with own:
            _share(call, plan, Ints(scratch + scratch_bytes + derived_bytes))
    code.call("free", memory)
    return call.status


@contextlib.contextmanager
def _standard_floats() -> Iterator[None]:
    """Turns denormals on inside the block.

    TensorFlow's and XLA's threads flush denormals to zero, which would change results.
    """

    def mxcsr(instruction: str, address: Int) -> None:
        slot = code.pointer(address, ir.IntType(8))
        function = code.declared(f"llvm.x86.sse.{instruction}", ir.VoidType(), slot.type)
        builder().call(function, [slot])

    if not X86:
        yield
        return
    theirs, ours = code.stack_words(1), code.stack_words(1)
    Ints(ours)[0] = _STANDARD_FLOATS
    mxcsr("stmxcsr", theirs)
    mxcsr("ldmxcsr", ours)
    yield
    mxcsr("ldmxcsr", theirs)


def work(address: Int) -> None:
    """One thread's part of a call: it takes jobs until none is left."""
    call = Record(records.Call, address)
    plan = Record(records.PlanRecord, call.plan)
    thread = code.atomic("add", call.address_of("threads_joined"), 1)
    with code.when(thread < call.threads), _standard_floats():
        job, number, passed = Record.on_stack(records.Job), Variable(0), Variable(0)
        job.launch, job.scratch = plan.launches, call.scratch + thread * plan.scratch_bytes

        # The atomic add also acts as a fence for the previous job's non-temporal stores.
        def claim() -> Int:
            number.set(code.atomic("add", call.address_of("next_job"), 1))
            return number.get() < plan.jobs

        def jobs_of_launch() -> Int:
            return Record(records.Launch, job.launch).jobs

        with code.as_long_as(claim):
            with code.as_long_as(lambda: number.get() - passed.get() >= jobs_of_launch()):
                passed.add(jobs_of_launch())
                job.launch += ctypes.sizeof(records.Launch)
            job.number = number.get() - passed.get()
            with code.when(status := code.call(plan.kernel, address, job.address)):
                code.atomic("or", call.address_of("status"), status)
