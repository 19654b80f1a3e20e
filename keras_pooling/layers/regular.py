"""Layers with regular windows: max, min, average and Lp pooling."""

import math
from collections.abc import Sequence
from typing import Any, SupportsIndex

import keras

from keras_pooling import ops
from keras_pooling.layers.base import Shape, bind_op, saveable
from keras_pooling.layers.windowed import WindowPooling
from keras_pooling.ops.core import arguments
from keras_pooling.ops.core.arguments import Padding, Sizes
from keras_pooling.ops.core.arrays import Array
from keras_pooling.ops.geometry import sliding
from keras_pooling.ops.inputs import masks
from keras_pooling.ops.inputs.masks import Pool

_WINDOWS = ("pool_size", "strides", "padding", "dilation_rate", "ceil_mode")


class RegularPooling(WindowPooling):
    count_include_pad = False
    divisor_override: int | None = None

    def __init__(
        self,
        pool_size: Sizes,
        strides: Sizes | None,
        padding: Padding,
        data_format: str | None,
        dilation_rate: Sizes,
        ceil_mode: bool,
        **kwargs: Any,
    ) -> None:
        super().__init__(data_format, **kwargs)
        self.pool_size = arguments.sizes("pool_size", pool_size, self.rank)
        strides = self.pool_size if strides is None else strides
        self.strides = arguments.sizes("strides", strides, self.rank)
        self.padding = arguments.padding(padding, self.rank)
        self.dilation_rate = arguments.sizes("dilation_rate", dilation_rate, self.rank)
        self.ceil_mode = arguments.flag("ceil_mode", ceil_mode)
        self._rules()  # Raises if the padding is too wide for the window.

    def _rules(self) -> tuple[sliding.Sliding, ...]:
        windows = (getattr(self, name) for name in (*_WINDOWS, "count_include_pad"))
        return sliding.rules(self.rank, *windows)

    def _output_sizes(self, sizes: Shape) -> Sequence[int | None]:
        rules = self._rules()
        return [n and sliding.static_axis(rules, a, n).output_size for a, n in enumerate(sizes)]

    def _bound(self, training: Any) -> Pool:
        return bind_op(self._op, **self._arguments())

    def _without_padding(self, windows: Array, kept: Array) -> Array:
        has_extra_window = self.ceil_mode and max(self.strides) > 1
        if self.padding == "same" or (self.padding == "causal" and not has_extra_window):
            # Window `i` is kept only if one of the `stride` cells from `i * stride` on is unmasked.
            has_kept_cell = ops.max_pool(
                kept, self.strides, data_format=self.data_format, ceil_mode=True
            )
            return keras.ops.logical_and(windows, has_kept_cell > 0)
        min_lengths = [rule.dilated_size - sum(rule.padding_at_any_size) for rule in self._rules()]
        return masks.within_length(windows, kept, min_lengths, self.strides, self.data_format)

    @property
    def _equals_keras(self) -> bool:
        matches_by_padding = {"valid": not self.ceil_mode, "same": not self.count_include_pad}
        is_plain = max(self.dilation_rate) == 1 and not self.divisor_override
        is_plain = is_plain and bool(self._replaces) and not self.return_indices
        return is_plain and matches_by_padding.get(str(self.padding), False)


class ExtremumPooling(RegularPooling):
    _keywords = (*_WINDOWS, "propagate_nans", "return_indices")
    _keeps_input_dtype = True

    def __init__(
        self,
        pool_size: Sizes = 2,
        strides: Sizes | None = None,
        padding: Padding = "valid",
        data_format: str | None = None,
        name: str | None = None,
        *,
        dilation_rate: Sizes = 1,
        ceil_mode: bool = False,
        propagate_nans: bool = True,
        return_indices: bool = False,
        mask_rule: str | None = "unpadded",
        **kwargs: Any,
    ) -> None:
        """Takes the extremum of each window: its maximum or its minimum, as the name says.

        The arguments are those of Keras's max pooling, then the keywords of `ops.max_pool`.

        Args:
            pool_size: Cells in a window, along all axes or along each.
            strides: Distance between windows. `None` means `pool_size`.
            padding: `"valid"`, `"same"`, `"causal"` (1-D), or amounts as in `ZeroPadding` layers.
            data_format: `"channels_last"`, `"channels_first"`, or `None` for Keras's setting.
            name: The layer's name.
            dilation_rate: Distance between the cells of a window.
            ceil_mode: Keeps a last, partial window.
            propagate_nans: With `False`, NaN is skipped instead of being returned.
            return_indices: Returns `(values, indices)`, for a `MaxUnpooling` layer.
            mask_rule: Which windows the output's mask keeps. `"any"` keeps every window with an
                unmasked cell. `"unpadded"` keeps only those that the sample would also have without
                its padding. Both skip masked cells. `None` ignores the mask, as Keras's layers do.
            **kwargs: The other keywords of `keras.layers.Layer`, such as `dtype`.

        Example:
            >>> import keras
            >>> from keras_pooling.layers import MaxPooling3D, MinPooling1D
            >>> MaxPooling3D(3, 2, padding=1)(keras.Input((16, 16, None, 4))).shape
            (None, 8, 8, None, 4)
            >>> MinPooling1D(5, 1, "same")(keras.Input((100, 2))).shape
            (None, 100, 2)
        """
        super().__init__(
            pool_size,
            strides,
            padding,
            data_format,
            dilation_rate,
            ceil_mode,
            name=name,
            mask_rule=mask_rule,
            **kwargs,
        )
        self.propagate_nans = arguments.flag("propagate_nans", propagate_nans)
        self.return_indices = arguments.flag("return_indices", return_indices)


class MaxPooling(ExtremumPooling):
    _op = staticmethod(ops.max_pool)
    _replaces = "windowed"


class MinPooling(ExtremumPooling):
    _op = staticmethod(ops.min_pool)
    _smallest = True


class AveragePooling(RegularPooling):
    _op = staticmethod(ops.average_pool)
    _keywords = (*_WINDOWS, "count_include_pad", "divisor_override", "propagate_nans")
    _replaces = "windowed"

    def __init__(
        self,
        pool_size: Sizes,
        strides: Sizes | None = None,
        padding: Padding = "valid",
        data_format: str | None = None,
        name: str | None = None,
        *,
        dilation_rate: Sizes = 1,
        ceil_mode: bool = False,
        count_include_pad: bool = False,
        divisor_override: SupportsIndex | None = None,
        propagate_nans: bool = True,
        mask_rule: str | None = "unpadded",
        **kwargs: Any,
    ) -> None:
        """Takes the mean of each window.

        The arguments are those of Keras's layer, then the keywords of `ops.average_pool`.

        Args:
            pool_size: Cells in a window, along all axes or along each.
            strides: Distance between windows. `None` means `pool_size`.
            padding: `"valid"`, `"same"`, `"causal"` (1-D), or amounts as in `ZeroPadding` layers.
            data_format: `"channels_last"`, `"channels_first"`, or `None` for Keras's setting.
            name: The layer's name.
            dilation_rate: Distance between the cells of a window.
            ceil_mode: Keeps a last, partial window.
            count_include_pad: Counts padding in the divisor, except padding that `ceil_mode` adds.
            divisor_override: Divides each sum by this, not by the cell count; 1 gives sum pooling.
            propagate_nans: With `False`, NaN is skipped, as in `numpy.nanmean`.
            mask_rule: Which windows the output's mask keeps. `"any"` keeps every window with an
                unmasked cell. `"unpadded"` keeps only those that the sample would also have without
                its padding. Both skip masked cells. `None` ignores the mask, as Keras's layers do.
            **kwargs: The other keywords of `keras.layers.Layer`, such as `dtype`.

        Example:
            >>> import keras
            >>> from keras_pooling.layers import AveragePooling2D
            >>> AveragePooling2D(2, ceil_mode=True)(keras.Input((7, 9, 4))).shape
            (None, 4, 5, 4)
        """
        super().__init__(
            pool_size,
            strides,
            padding,
            data_format,
            dilation_rate,
            ceil_mode,
            name=name,
            mask_rule=mask_rule,
            **kwargs,
        )
        self.count_include_pad = arguments.flag("count_include_pad", count_include_pad)
        if divisor_override is not None:
            divisor_override = arguments.size("divisor_override", divisor_override)
        self.divisor_override = divisor_override
        self.propagate_nans = arguments.flag("propagate_nans", propagate_nans)


class LpPooling(RegularPooling):
    _op = staticmethod(ops.lp_pool)
    _keywords = (*_WINDOWS, "p")

    def __init__(
        self,
        pool_size: Sizes,
        strides: Sizes | None = None,
        padding: Padding = "valid",
        data_format: str | None = None,
        name: str | None = None,
        *,
        p: float = 2,
        dilation_rate: Sizes = 1,
        ceil_mode: bool = False,
        mask_rule: str | None = "unpadded",
        **kwargs: Any,
    ) -> None:
        """Takes the `p`-norm of each window.

        Args:
            pool_size: Cells in a window, along all axes or along each.
            strides: Distance between windows. `None` means `pool_size`.
            padding: `"valid"`, `"same"`, `"causal"` (1-D), or amounts as in `ZeroPadding` layers.
            data_format: `"channels_last"`, `"channels_first"`, or `None` for Keras's setting.
            name: The layer's name.
            p: Any number above 0, or infinity for the largest magnitude.
            dilation_rate: Distance between the cells of a window.
            ceil_mode: Keeps a last, partial window.
            mask_rule: Which windows the output's mask keeps. `"any"` keeps every window with an
                unmasked cell. `"unpadded"` keeps only those that the sample would also have without
                its padding. Both skip masked cells. `None` ignores the mask, as Keras's layers do.
            **kwargs: The other keywords of `keras.layers.Layer`, such as `dtype`.

        Example:
            >>> import keras
            >>> from keras_pooling.layers import LpPooling1D
            >>> LpPooling1D(3, strides=2, p=3)(keras.Input((11, 4))).shape
            (None, 5, 4)
        """
        super().__init__(
            pool_size,
            strides,
            padding,
            data_format,
            dilation_rate,
            ceil_mode,
            name=name,
            mask_rule=mask_rule,
            **kwargs,
        )
        if getattr(p, "trainable", False) or getattr(p, "requires_grad", False):
            raise arguments.argument_error(
                "p", "is not trained, so it must be a number", p, TypeError
            )
        self.p = arguments.exponent(p)

    def get_config(self) -> dict[str, Any]:
        # JSON has no infinity, so it is saved as a string.
        return {**super().get_config(), "p": "inf" if self.p == math.inf else self.p}


@saveable
class MaxPooling1D(MaxPooling):
    """Max pooling in 1-D."""

    rank = 1


@saveable
class MaxPooling2D(MaxPooling):
    """Max pooling in 2-D."""

    rank = 2


@saveable
class MaxPooling3D(MaxPooling):
    """Max pooling in 3-D."""

    rank = 3


@saveable
class MinPooling1D(MinPooling):
    """Min pooling in 1-D."""

    rank = 1


@saveable
class MinPooling2D(MinPooling):
    """Min pooling in 2-D."""

    rank = 2


@saveable
class MinPooling3D(MinPooling):
    """Min pooling in 3-D."""

    rank = 3


@saveable
class AveragePooling1D(AveragePooling):
    """Average pooling in 1-D."""

    rank = 1


@saveable
class AveragePooling2D(AveragePooling):
    """Average pooling in 2-D."""

    rank = 2


@saveable
class AveragePooling3D(AveragePooling):
    """Average pooling in 3-D."""

    rank = 3


@saveable
class LpPooling1D(LpPooling):
    """Lp pooling in 1-D."""

    rank = 1


@saveable
class LpPooling2D(LpPooling):
    """Lp pooling in 2-D."""

    rank = 2


@saveable
class LpPooling3D(LpPooling):
    """Lp pooling in 3-D."""

    rank = 3
