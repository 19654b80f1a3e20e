"""The facts about a call that decide its engine and its form. The backend collects them."""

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

    # `Enum.__hash__` is slow, and every call hashes its `Context` for a lookup.
    __hash__ = object.__hash__


class Export(NamedTuple):
    runtime: Literal["ONNX", "LiteRT", "Keras", None] = None
    """The runtime that will run the export. It is "Keras" for a twin, which is a layer or model
    rebuilt from Keras's own layers and ops. It is None for a SavedModel, which may be converted to
    another format later."""
    quantised: bool = False
    """Whether LiteRT's converter is known to turn the graph into integers."""
    open_sizes: bool = False
    """Whether a TorchScript trace must also work at other sizes than the traced input's."""
    has_roi_align: bool = False
    """Whether we can emit an ONNX `RoiAlign` node, in an opset version that ONNX Runtime runs."""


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
    """Whether the call runs under a `torch.func` transform or torch's forward-mode autodiff."""
    holds_values: bool = True
    """False for a tensor with no values to read, such as a meta tensor."""
    convolution_channels: int = 0
    """The channels of the convolution that XLA could fuse with the pooling on JAX, or 0 if there is
    none. It is the larger of the convolution's input and output channels."""
    follows_relu: bool = False
    """Whether the operand comes from a ReLU after that convolution, and nothing else reads it."""
    provisional: bool = False
    """Whether these fields may still change. On JAX they are final once a primitive runs or is
    lowered, and not before."""
    obstacle: str | None = None
    """Why no kernel of ours can reach the tensor's memory, if none can."""
    probe_program: Callable[[], str | None] | None = None
    """Returns why this program cannot call the CPU kernels, or None if it can. The probe has to
    compile, so it is called as late as possible."""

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
        """Describes the input for errors and logs, such as "a traced JAX array on cuda"."""
        traced = "" if self.mode is Mode.EAGER else "traced "
        kind = "tensor" if self.framework in ("TensorFlow", "torch") else "array"
        place = "" if self.device == "cpu" else f" on {self.device}"
        return f"a {traced}{self.framework} {kind}{place}"
