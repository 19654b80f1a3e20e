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
    runtime: Literal["ONNX", "LiteRT", "Keras", None] = None
    """The runtime that the trace is known to be for; "Keras" for a twin. Its input is finite."""
    quantised: bool = False
    """Whether LiteRT's converter is known to turn the graph into integers."""
    exported: bool = False
    """Whether TensorFlow's graph is known to go to a file, which may be converted later."""
    open_sizes: bool = False
    """Whether a TorchScript trace has to serve other sizes than the batch's."""
    has_roi_align: bool = False
    """Whether the exporter lets us name ONNX's `RoiAlign`, in a version that ONNX Runtime has."""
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
    provisional: bool = False
    """Whether the facts may yet change. JAX learns them when it runs or lowers a primitive."""
    obstacle: str | None = None
    """Why no kernel of ours can reach the tensor's memory, if none can."""
    probe_program: Callable[[], str | None] | None = None
    """Finds out why this program cannot call the CPU kernels. It compiles, so it is called late."""

    @property
    def for_onnx(self) -> bool:
        return self.runtime == "ONNX"

    @property
    def description(self) -> str:
        """The input, in the words of a message."""
        traced = "" if self.mode is Mode.EAGER else "traced "
        kind = "tensor" if self.framework in ("TensorFlow", "torch") else "array"
        place = "" if self.device == "cpu" else f" on {self.device}"
        return f"a {traced}{self.framework} {kind}{place}"
