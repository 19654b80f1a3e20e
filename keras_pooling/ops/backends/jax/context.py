"""Builds the `Context` of a call on JAX. It is final only once our primitive is run or lowered."""

from typing import Any

import jax

from keras_pooling.ops.backends.callers import Caller, caller
from keras_pooling.ops.backends.jax import unstable
from keras_pooling.ops.core import probing
from keras_pooling.ops.core.arrays import Array
from keras_pooling.ops.core.context import Context, Export, Mode


def _platform(device: Any) -> str:
    if device.platform != "gpu":
        return device.platform
    return "cuda" if "cuda" in device.client.platform_version.lower() else "ROCm"


def _gpus(devices: Any) -> tuple[int, ...]:
    return tuple(device.local_hardware_id for device in devices if device.platform == "gpu")


def of_array(x: Array) -> Context:
    """Returns the context of a concrete array, as opposed to a tracer."""
    devices = x.sharding.device_set
    return Context(
        "JAX",
        _platform(next(iter(devices))),
        gpus=_gpus(devices),
        distributed=len(devices) > 1,
        obstacle=unstable.obstacle(),
    )


def of_call(x: Array | None) -> Context:
    """Returns the context at the time when an op is called.

    It is always provisional, because even a call on a concrete array may be traced into a program.
    """
    if x is not None and not isinstance(x, jax.core.Tracer):
        return of_array(x)._replace(provisional=True)
    who = caller()
    return Context(
        "JAX",
        _platform(jax.local_devices()[0]),
        Mode.EXPORTABLE if who in (Caller.ONNX_EXPORTER, Caller.JAX2TF) else Mode.COMPILED,
        gpus=_gpus(jax.local_devices()),
        export=Export("ONNX") if who is Caller.ONNX_EXPORTER else None,
        provisional=True,
        obstacle=unstable.obstacle(),
    )


def of_program(program: unstable.Program) -> Context:
    """Returns the context of a program that is being lowered.

    It lists all local GPUs, since JAX may run the program on any of them without lowering it again.
    """
    return Context(
        "JAX",
        program.platform,
        Mode.EXPORTABLE if program.exported else Mode.COMPILED,
        gpus=_gpus(jax.local_devices()),
        distributed=program.sharded,
        holds_values=0 not in program.operands[0].shape,
        convolution_channels=program.convolution.channels,
        follows_relu=program.convolution.ends_in_relu,
        probe_program=_handler_obstacle,
    )


def _register_handler() -> None:
    from keras_pooling.ops.backends.jax import native

    native.register()


def _handler_obstacle() -> str | None:
    return probing.obstacle("XLA's foreign function interface", _register_handler)
