"""Finds torch's own pooling op for some windows.

`routing` calls this module too, so it does not import torch.
"""

import math
from typing import Any, NamedTuple

from keras_pooling.ops.core import dtypes
from keras_pooling.ops.core.context import Context, Mode
from keras_pooling.ops.core.windows import Axis, Windows
from keras_pooling.ops.core.work import Work
from keras_pooling.ops.geometry import stock_windows
from keras_pooling.ops.geometry.adaptive import Adaptive
from keras_pooling.ops.geometry.sliding import Sliding

_EXACT_IN_FLOAT32 = 2**24
"""Some of torch's adaptive kernels place their windows in float32."""
_LONGEST_IN_SHARED_MEMORY = 2**11


class TorchOp(NamedTuple):
    name: str
    """A function of `torch.nn.functional`."""
    options: dict[str, Any]
    surplus: tuple[int, ...] = ()
    """How many unwanted windows it gives at the start of each axis."""
    adds_atomically: bool = False
    """Whether its gradient on a GPU may add several terms to a cell in any order."""
    needs_channels_first: bool = False
    """Whether its gradient on a GPU fails on channels-last memory."""


def find(context: Context, work: Work) -> TorchOp | None:
    """Returns torch's op for a maximum of floats or an average, or None if there is none.

    The op neither skips NaN nor finds minima.
    """
    if not (work.is_maximum or work.is_average):
        return None
    kind, windows = "max" if work.is_maximum else "avg", work.windows
    op = _regular(context, kind, windows) or _adaptive(context, kind, windows)
    may_be_refused = windows.rank == 3 or (op and op.name.startswith("adaptive"))
    return None if may_be_refused and context.deterministic and context.wants_gradient else op


def is_reduction(context: Context, work: Work) -> bool:
    """Whether to compute a global pooling as a reduction over whole axes.

    In an export an average is not, so that it stays the runtime's pooling op.
    """
    is_plain_mean = work.windows.divisor is None and context.mode is not Mode.EXPORTABLE
    return work.is_global and (work.is_maximum or (work.is_average and is_plain_mean))


def serves(context: Context, work: Work) -> bool:
    """Whether one op of torch's does all of the work."""
    windows = work.windows
    work = work._replace(is_global=stock_windows.is_global(windows))
    plain = work.dtype in dtypes.FLOATS and not (windows.skip_nans or windows.smallest)
    return plain and (is_reduction(context, work) or find(context, work) is not None)


def _regular(context: Context, kind: str, windows: Windows) -> TorchOp | None:
    converted = context.mode is Mode.EXPORTABLE  # the converters lack some of the options
    axes = stock_windows.explicit(windows, dilated=kind == "max" and not converted)
    if axes is None or (placed := _torch_padding(axes)) is None:
        return None
    rules = windows.rules
    pads, ceil_mode, surplus = placed
    options = {
        "kernel_size": [axis.window_size for axis in axes],
        "stride": [axis.stride for axis in axes],
        "padding": pads,
        "ceil_mode": ceil_mode,
    }
    if any(rule.dilation > 1 for rule in rules):
        # An extra dilated window might hold only padding.
        if not _adds_no_windows(windows, pads, ceil_mode):
            return None
        options["dilation"] = [rule.dilation for rule in rules]
    if kind == "avg":
        overhangs = any(axis.window_size > n for axis, n in zip(axes, windows.input_sizes))
        divisors = _divisors(windows, pads, converted)
        # torch's `avg_pool3d` refuses a window that is larger than the input.
        if divisors is None or (overhangs and windows.rank == 3):
            return None
        # In compiled code, the gradient of the last window has the wrong divisor, up to torch 2.14
        # at least:
        # https://github.com/pytorch/pytorch/issues/198119
        if ceil_mode and divisors.get("count_include_pad") and context.mode is not Mode.EAGER:
            return None
        options |= divisors
    overlaps = any(rule.dilated_size > rule.stride for rule in rules)
    # CUDA's channels-last gradient ignores the padding, in releases from before July 2026:
    # https://github.com/pytorch/pytorch/issues/188344
    ignores_padding = kind == "avg" and any(pads) and windows.rank < 3
    name = f"{kind}_pool{windows.rank}d"
    return TorchOp(name, options, surplus, overlaps and windows.rank == 3, ignores_padding)


def _torch_padding(
    axes: list[stock_windows.StockAxis],
) -> tuple[list[int], bool, tuple[int, ...]] | None:
    """Returns torch's `padding` and `ceil_mode`, and the extra windows they add at the start.

    torch pads both ends equally, by at most half a window. To get more padding at the end, whole
    strides are added to the padding, which adds windows at both ends. `ceil_mode` adds one more
    window at the end. The result is None if the padding would exceed torch's limit.
    """
    for ceil_mode in (False, True):
        surplus = tuple(
            max(0, -((a.before - a.after + ceil_mode * (a.stride - 1)) // a.stride)) for a in axes
        )
        pads = [axis.before + count * axis.stride for axis, count in zip(axes, surplus)]
        if all(pad <= axis.window_size // 2 for pad, axis in zip(pads, axes)):
            return pads, ceil_mode, surplus
    return None


def _adds_no_windows(windows: Windows, pads: list[int], ceil_mode: bool) -> bool:
    axes: Any = windows.axes
    return all(
        axis.rule._replace(pads=(pad, pad), ceil_mode=ceil_mode).output_size(axis.input_size)
        == axis.output_size
        for axis, pad in zip(axes, pads)
    )


def _divisors(windows: Windows, pads: list[int], converted: bool) -> dict[str, Any] | None:
    """The options that give an average its divisors."""
    if windows.divisor is not None:
        return None if converted or windows.rank == 1 else {"divisor_override": windows.divisor}
    if not stock_windows.counts_padding(windows):
        return {"count_include_pad": False}
    axes: Any = windows.axes
    same_padding = all(axis.rule.pads == (pad, pad) for axis, pad in zip(axes, pads))
    return {"count_include_pad": True} if same_padding and not converted else None


def _adaptive(context: Context, kind: str, windows: Windows) -> TorchOp | None:
    def fits(axis: Axis) -> bool:
        is_adaptive = axis.rule in (Adaptive(), Sliding(1, 1))
        return is_adaptive and axis.input_size * axis.output_size < _EXACT_IN_FLOAT32

    if context.mode is Mode.EXPORTABLE or not (windows.static and all(map(fits, windows.axes))):
        return None
    cells = math.prod(axis.window_size or 0 for axis in windows.axes)
    if windows.divisor is not None or cells > stock_windows.MOST_CELLS:
        return None
    overlaps = any(axis.input_size % axis.output_size for axis in windows.axes)
    options = {"output_size": windows.output_sizes}
    # CUDA's channels-last gradient keeps tables in 48 KiB, and raises if they do not fit:
    # https://github.com/pytorch/pytorch/issues/70701
    is_long = max(windows.input_sizes[-1], sum(windows.output_sizes)) > _LONGEST_IN_SHARED_MEMORY
    name = f"adaptive_{kind}_pool{windows.rank}d"
    return TorchOp(name, options, (), overlaps, kind == "avg" and is_long and windows.rank < 3)
