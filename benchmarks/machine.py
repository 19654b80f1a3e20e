"""The conditions of a run: allocator, threads, hardware and versions."""

import contextlib
import os
import platform
import subprocess
import sys
from pathlib import Path

import keras_pooling

BACKENDS = ("tensorflow", "jax", "torch")
THREADS = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
"""JAX's thread count cannot be set, so all libraries get every core. `taskset` gives them fewer."""

# glibc then keeps freed memory. Page faults on fresh buffers can cost more than the pooling.
_WARM = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "8000000000", "MALLOC_ARENA_MAX": "1"}
_CHILD = "KERAS_POOLING_BENCHMARK_CHILD"


def add_allocator_option(parser):
    parser.add_argument(
        "--allocator",
        choices=("default", "warm"),
        default="default",
        help="warm makes glibc keep freed memory; default: default",
    )


def add_backends_option(parser):
    parser.add_argument("--backends", nargs="+", choices=BACKENDS, default=BACKENDS)


def is_child():
    return _CHILD in os.environ


def run_child(module, allocator, arguments, **variables):
    """Runs `module` in a new process, because glibc reads its settings at start-up."""
    env = {name: value for name, value in os.environ.items() if name not in _WARM}
    env |= _WARM if allocator == "warm" else {}
    env |= {_CHILD: "1", "KERAS_POOLING_NUM_THREADS": str(THREADS), "TF_CPP_MIN_LOG_LEVEL": "3"}
    env |= {"OMP_NUM_THREADS": str(THREADS), "TF_NUM_INTRAOP_THREADS": str(THREADS)}
    env |= {"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu", **variables}
    return subprocess.run([sys.executable, "-m", module, *arguments], env=env).returncode


def run_on_backends(module, given, **variables):
    """Runs `module` again for each backend, since a process has only one. Says if any failed."""
    shown = {
        "CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0"),
        "JAX_PLATFORMS": "",
    }
    variables |= shown if getattr(given, "gpu", False) else {}
    codes = [
        run_child(module, given.allocator, sys.argv[1:], KERAS_BACKEND=backend, **variables)
        for backend in given.backends
    ]
    return any(codes)


def processor():
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def conditions(hardware=None, **others):
    """The columns that every row of a CSV ends in. Versions are those of what has been imported."""
    names = "numpy", "numba", "cupy", "keras", "tensorflow", "torch", "jax"
    modules = keras_pooling, *(sys.modules[name] for name in names if name in sys.modules)
    versions = ", ".join(f"{module.__name__} {module.__version__}" for module in modules)
    return {
        "hardware": hardware or f"{processor()}, {THREADS} threads",
        **others,
        "versions": f"python {platform.python_version()}, {versions}",
    }
