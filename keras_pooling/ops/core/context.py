"""The facts about a call that decide which code serves it. A backend gathers them."""

import enum
from collections.abc import Callable
from typing import Literal, NamedTuple


class Mode(enum.Enum):
    EAGER = "eager"
    COMPILED = "compiled"
    """The call is traced for a program that stays in this process."""
    EXPORTABLE = "exportable"
    """The call is traced for a program that may run where this package is not installed.

    On TensorFlow that is any graph outside Keras's own loops, such as a user's `tf.function`."""

    __hash__ = object.__hash__  # an enum's own hash is slow, and every call looks its context up


class Export(NamedTuple):
    runtime: Literal["ONNX", "LiteRT", "Keras", None] = None
    """What will run it: "Keras" for a twin, and None for a SavedModel, which may be converted."""
    quantised: bool = False
    """Whether LiteRT's converter is known to turn the graph into integers."""
    open_sizes: bool = False
    """Whether a TorchScript trace has to serve other sizes than the batch's."""
    has_roi_align: bool = False
    """Whether the exporter lets us name ONNX's `RoiAlign`, in a version that ONNX Runtime has."""


class Context(NamedTuple):
    framework: Literal["NumPy", "CuPy", "TensorFlow", "JAX", "torch", "Keras"]
    device: str = "cpu"
    """"cpu", "cuda", or the framework's name for any other."""
    mode: Mode = Mode.EAGER
    compiler: Literal["XLA", "torch.compile", "torch.export", "torch.jit", None] = None
    """What will compile the trace, on the frameworks that have a choice."""
    gpus: tuple[int, ...] = ()
    """CUDA's numbers for the GPUs that the call may run on."""
    distributed: bool = False
    """Whether the program is spread over several devices."""
    sees_accelerator: bool = False
    """Whether TensorFlow may place new ops on a GPU or TPU."""
    export: Export | None = None
    """Set if the trace is known to go to a file, and is never run in Python."""
    training: bool = False
    """Whether a layer makes the call with `training=True`. Only TensorFlow records this."""
    wants_gradient: bool = False
    deterministic: bool = False
    """Whether torch has been told to refuse GPU ops whose results may differ from run to run."""
    transformed: bool = False
    """Whether a `torch.func` transform or torch's forward mode is differentiating or mapping."""
    holds_values: bool = True
    """False for a tensor with no values to read, such as a meta tensor."""
    convolution_channels: int = 0
    """The width of the convolution that JAX's compiler could fuse the pooling with, or 0."""
    follows_relu: bool = False
    """Whether a ReLU behind that convolution gives the operand, and nothing else reads it."""
    provisional: bool = False
    """Whether the facts may yet change. JAX learns them when it runs or lowers a primitive."""
    obstacle: str | None = None
    """Why no kernel of ours can reach the tensor's memory, if none can."""
    probe_program: Callable[[], str | None] | None = None
    """Finds out why this program cannot call the CPU kernels. It compiles, so it is called late."""

    @property
    def runtime(self) -> str | None:
        return self.export.runtime if self.export else None

    @property
    def for_onnx(self) -> bool:
        return self.runtime == "ONNX"

    @property
    def quantised(self) -> bool:
        return bool(self.export and self.export.quantised)

    @property
    def may_be_converted(self) -> bool:
        """Whether the trace may reach another runtime, as any plain TensorFlow graph may."""
        if self.framework != "TensorFlow":
            return self.runtime is not None
        return self.mode is Mode.EXPORTABLE and not (self.compiler or self.wants_gradient)

    @property
    def dynamic_sizes(self) -> bool:
        """Whether an array's values can decide the size of another."""
        return self.framework == "TensorFlow" or bool(self.export and self.export.open_sizes)

    @property
    def place(self) -> str:
        """The device on which new ops will run, as far as that is known."""
        return "an accelerator" if self.sees_accelerator and self.device == "cpu" else self.device

    @property
    def description(self) -> str:
        """The input, in the words of a message."""
        traced = "" if self.mode is Mode.EAGER else "traced "
        kind = "tensor" if self.framework in ("TensorFlow", "torch") else "array"
        place = "" if self.device == "cpu" else f" on {self.device}"
        return f"a {traced}{self.framework} {kind}{place}"
