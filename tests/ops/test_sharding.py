"""Every way to shard on JAX, in a process that has two devices."""

import os
import subprocess
import sys

import pytest

from tests.ops.calls import OPTIONS

SHARDED = """
import sys, jax, numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec as P
from tests.ops.calls import assert_right, case_of

for op in sys.argv[1:]:
    case = case_of(op)

    def both(x):
        y, backward = jax.vjp(case, x)
        return y, backward(y)[0]

    for kind, spec in [("Auto", P("d")), ("Explicit", P("d")), ("Explicit", P(None, "d"))]:
        mesh = jax.make_mesh((2,), ("d",), axis_types=(getattr(AxisType, kind),))
        x = jax.device_put(case.x, NamedSharding(mesh, spec))
        assert_right(case, *jax.jit(both)(x))
        assert_right(case, case(x))
    case = case_of(op, **({"per_sample": False} if "per_sample" in case.options else {}))
    x = jax.device_put(case.x, NamedSharding(mesh, P("d")))
    manual = jax.shard_map(both, mesh=mesh, in_specs=P("d"), out_specs=P("d"))
    assert_right(case, *jax.jit(manual)(x))
    print(op)
"""


QUICK = ["average_pool", "fractional_max_pool"]


@pytest.mark.parametrize(
    "names",
    [QUICK, pytest.param([op for op in OPTIONS if op not in QUICK], marks=pytest.mark.slow)],
)
def test_each_way_to_shard_on_jax(names):
    flags = f"--xla_force_host_platform_device_count=2 {os.getenv('XLA_FLAGS', '')}"
    command, env = [sys.executable, "-c", SHARDED, *names], {**os.environ, "XLA_FLAGS": flags}
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.stdout.split() == names, done.stderr[-3000:]
