"""Sees the `numba` engine's kernels run, though no Python stands between a program and them."""

import contextlib
import ctypes
from unittest import mock

from keras_pooling.ops.core import caching
from keras_pooling.ops.engines.numba.runtime import plan_directory, planning

_EXECUTE = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)


def forget_plans():
    """Empties the directory in which programs find their plans."""
    plan_directory._directory.entries = ctypes.addressof(plan_directory._NO_ENTRIES)
    plan_directory._retired.extend(plan_directory._entries)
    plan_directory._entries.clear()
    caching._kept.clear()  # torch's way in keeps its plans there


@contextlib.contextmanager
def kernel_runs(note):
    """Calls `note(primitive)` whenever a plan is run."""

    def watched(primitive, *args):
        plan = planning.Plan(primitive, *args)
        execute = _EXECUTE(plan.record.execute)
        plan.spy = _EXECUTE(lambda call: (note(primitive), execute(call))[1])
        plan.record.execute = ctypes.cast(plan.spy, ctypes.c_void_p).value
        return plan

    forget_plans()
    try:
        with mock.patch.object(planning, "plan", watched):
            yield
    finally:
        forget_plans()
