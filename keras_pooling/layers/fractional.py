"""Fractional pooling layers."""

import functools
from collections.abc import Sequence
from typing import Any, ClassVar

from keras_pooling import ops
from keras_pooling.layers.base import Shape, bind_op, saveable
from keras_pooling.layers.retracing import note_tracing_models
from keras_pooling.layers.seeding import SeededPooling, current_pass
from keras_pooling.ops.core import arguments
from keras_pooling.ops.core.arguments import Sizes
from keras_pooling.ops.core.host import HOST
from keras_pooling.ops.core.windows import NextDraw
from keras_pooling.ops.geometry import fractional
from keras_pooling.ops.inputs import seeds
from keras_pooling.ops.inputs.masks import Pool


class FractionalPooling(SeededPooling):
    """Pooling over regions that are drawn anew at each training step."""

    _keywords: ClassVar[tuple[str, ...]] = (
        "pooling_ratio",
        "output_size",
        "boundaries",
        "pool_size",
        "pseudo_random",
        "overlapping",
        "per_sample",
        "rounding",
    )
    _newer_keywords = (*SeededPooling._newer_keywords, "pool_size")

    def __init__(
        self,
        pooling_ratio: float | Sequence[float] | None,
        *,
        output_size: Sizes | None,
        boundaries: Sequence[Any] | None,
        pool_size: Sizes | None,
        pseudo_random: bool,
        overlapping: bool,
        seed: int | None,
        inference: str | None,
        data_format: str | None,
        deterministic: bool,
        per_sample: bool,
        rounding: str,
        **kwargs: Any,
    ) -> None:
        super().__init__(data_format, seed, inference, **kwargs)
        target = fractional.target(
            self.rank, pooling_ratio, output_size, boundaries, rounding, pool_size
        )
        self.pooling_ratio, self.output_size = target.pooling_ratio, target.output_size
        self.rounding, self.pool_size = target.rounding, target.pool_size
        self.boundaries = target.boundaries and tuple(
            tuple(row.tolist()) for row in target.boundaries
        )
        self.pseudo_random = arguments.flag("pseudo_random", pseudo_random)
        self.overlapping = arguments.flag("overlapping", overlapping)
        self.deterministic = arguments.flag("deterministic", deterministic)
        self.per_sample = arguments.flag("per_sample", per_sample)
        fractional.check_compatible(target, self.overlapping, self.per_sample)

    @property
    def _draws_regions(self) -> bool:  # type: ignore[override]
        return not self.boundaries

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "deterministic": self.deterministic}

    def rematerialized_call(self, layer_call: Any, *args: Any, **kwargs: Any) -> Any:
        # Rematerialisation is skipped, because repeating the call would draw different regions. It
        # would save no memory either, since the backward pass does not keep the input.
        return layer_call

    def _target(self) -> fractional.Target:
        given = self.pooling_ratio, self.output_size, self.boundaries, self.rounding, self.pool_size
        return fractional.target(self.rank, *given)

    def _output_sizes(self, sizes: Shape) -> Sequence[int | None]:
        target = self._target()
        fixed = self.output_size or [len(row) - 1 for row in self.boundaries or ()]
        return [
            fractional.output_size(HOST, target, a, n) if n else fixed[a] if fixed else None
            for a, n in enumerate(sizes)
        ]

    def _bound(self, training: Any) -> Pool:
        options = self._arguments()
        if training and self._windows_vary:
            seed = seeds.next_draw(self.seed_generator)
            bind = bind_op if type(seed) is NextDraw else functools.partial
            return bind(self._op, seed=seed, **options)
        note_tracing_models()
        seed, options["per_sample"] = self._fixed_draw(current_pass.get()), False
        return bind_op(self._op, seed=seed, training=seed is not None, **options)


class FractionalMaxPooling(FractionalPooling):
    _op = staticmethod(ops.fractional_max_pool)
    _keywords = (*FractionalPooling._keywords, "return_indices", "propagate_nans")
    _keeps_input_dtype = True

    def __init__(
        self,
        pooling_ratio: float | Sequence[float] | None = None,
        *,
        output_size: Sizes | None = None,
        boundaries: Sequence[Any] | None = None,
        pool_size: Sizes | None = None,
        pseudo_random: bool = False,
        overlapping: bool = False,
        seed: int | None = None,
        inference: str | None = None,
        data_format: str | None = None,
        deterministic: bool = False,
        per_sample: bool = False,
        rounding: str = "floor",
        return_indices: bool = False,
        propagate_nans: bool = True,
        mask_rule: str | None = "unpadded",
        **kwargs: Any,
    ) -> None:
        """Takes the maxima of regions that are drawn anew at each training step.

        Outside training the regions are fixed, and by default evenly spaced. Give exactly one of
        `pooling_ratio`, `output_size` and `boundaries`.

        Args:
            pooling_ratio: The factor, at least 1, by which all axes or each of them shrink.
            output_size: The number of regions, along all axes or along each.
            boundaries: The regions' edges: for each axis, ints that rise strictly from 0 to its
                length.
            pool_size: Gives every window this width, as torch's fractional pooling does. Windows
                may then overlap or leave gaps. It cannot be combined with `overlapping` or
                `boundaries`.
            pseudo_random: Spreads the wide regions evenly, instead of shuffling them.
            overlapping: Neighbouring regions share the cell on their edge.
            seed: An int in `[0, 2**31)` that seeds the draws in training. With `None` they follow
                `keras.utils.set_random_seed`.
            inference: The regions outside training: `"even"` for evenly spaced ones, or `"drawn"`
                for the first draw of `seed`. `None` means `"even"`, unless a weights file records
                other regions.
            data_format: `"channels_last"`, `"channels_first"`, or `None` for Keras's setting.
            deterministic: Uses the same regions in training and outside it: the first draw of
                `seed` if there is one, or else evenly spaced ones. `inference` overrides that.
            per_sample: In training, each sample of a batch gets regions of its own.
            rounding: How `length / pooling_ratio` is rounded to an output size: `"floor"`, as in
                TensorFlow, or `"nearest"`, as in the paper.
            return_indices: Returns `(maxima, indices)`, for a `MaxUnpooling` layer.
            propagate_nans: With `False`, NaN is skipped instead of being returned.
            mask_rule: Which windows the output's mask keeps. `"any"` keeps every window with an
                unmasked cell. `"unpadded"` keeps only those that the sample would also have without
                its padding. Both skip masked cells. `None` ignores the mask, as Keras's layers do.
            **kwargs: The keywords of `keras.layers.Layer`, such as `name` and `dtype`.

        Example:
            >>> import keras
            >>> from keras_pooling.layers import FractionalMaxPooling2D
            >>> FractionalMaxPooling2D(2**0.5, overlapping=True)(keras.Input((25, 25, 8))).shape
            (None, 17, 17, 8)
        """
        super().__init__(
            pooling_ratio,
            output_size=output_size,
            boundaries=boundaries,
            pool_size=pool_size,
            pseudo_random=pseudo_random,
            overlapping=overlapping,
            seed=seed,
            inference=inference,
            data_format=data_format,
            deterministic=deterministic,
            per_sample=per_sample,
            rounding=rounding,
            mask_rule=mask_rule,
            **kwargs,
        )
        self.return_indices = arguments.flag("return_indices", return_indices)
        self.propagate_nans = arguments.flag("propagate_nans", propagate_nans)


class FractionalAveragePooling(FractionalPooling):
    _op = staticmethod(ops.fractional_average_pool)
    _keywords = (*FractionalPooling._keywords, "propagate_nans")

    def __init__(
        self,
        pooling_ratio: float | Sequence[float] | None = None,
        *,
        output_size: Sizes | None = None,
        boundaries: Sequence[Any] | None = None,
        pool_size: Sizes | None = None,
        pseudo_random: bool = False,
        overlapping: bool = False,
        seed: int | None = None,
        inference: str | None = None,
        data_format: str | None = None,
        deterministic: bool = False,
        per_sample: bool = False,
        rounding: str = "floor",
        propagate_nans: bool = True,
        mask_rule: str | None = "unpadded",
        **kwargs: Any,
    ) -> None:
        """Takes the means of regions that are drawn anew at each training step.

        Outside training the regions are fixed, and by default evenly spaced. Give exactly one of
        `pooling_ratio`, `output_size` and `boundaries`.

        Args:
            pooling_ratio: The factor, at least 1, by which all axes or each of them shrink.
            output_size: The number of regions, along all axes or along each.
            boundaries: The regions' edges: for each axis, ints that rise strictly from 0 to its
                length.
            pool_size: Gives every window this width, as torch's fractional pooling does. Windows
                may then overlap or leave gaps. It cannot be combined with `overlapping` or
                `boundaries`.
            pseudo_random: Spreads the wide regions evenly, instead of shuffling them.
            overlapping: Neighbouring regions share the cell on their edge.
            seed: An int in `[0, 2**31)` that seeds the draws in training. With `None` they follow
                `keras.utils.set_random_seed`.
            inference: The regions outside training: `"even"` for evenly spaced ones, or `"drawn"`
                for the first draw of `seed`. `None` means `"even"`, unless a weights file records
                other regions.
            data_format: `"channels_last"`, `"channels_first"`, or `None` for Keras's setting.
            deterministic: Uses the same regions in training and outside it: the first draw of
                `seed` if there is one, or else evenly spaced ones. `inference` overrides that.
            per_sample: In training, each sample of a batch gets regions of its own.
            rounding: How `length / pooling_ratio` is rounded to an output size: `"floor"`, as in
                TensorFlow, or `"nearest"`, as in the paper.
            propagate_nans: With `False`, NaN is skipped, as in `numpy.nanmean`.
            mask_rule: Which windows the output's mask keeps. `"any"` keeps every window with an
                unmasked cell. `"unpadded"` keeps only those that the sample would also have without
                its padding. Both skip masked cells. `None` ignores the mask, as Keras's layers do.
            **kwargs: The keywords of `keras.layers.Layer`, such as `name` and `dtype`.

        Example:
            >>> import keras
            >>> from keras_pooling.layers import FractionalAveragePooling2D
            >>> FractionalAveragePooling2D(output_size=(7, 5))(keras.Input((25, 25, 8))).shape
            (None, 7, 5, 8)
        """
        super().__init__(
            pooling_ratio,
            output_size=output_size,
            boundaries=boundaries,
            pool_size=pool_size,
            pseudo_random=pseudo_random,
            overlapping=overlapping,
            seed=seed,
            inference=inference,
            data_format=data_format,
            deterministic=deterministic,
            per_sample=per_sample,
            rounding=rounding,
            mask_rule=mask_rule,
            **kwargs,
        )
        self.propagate_nans = arguments.flag("propagate_nans", propagate_nans)


@saveable
class FractionalMaxPooling1D(FractionalMaxPooling):
    """Fractional max pooling in 1-D."""

    rank = 1


@saveable
class FractionalMaxPooling2D(FractionalMaxPooling):
    """Fractional max pooling in 2-D."""

    rank = 2


@saveable
class FractionalMaxPooling3D(FractionalMaxPooling):
    """Fractional max pooling in 3-D."""

    rank = 3


@saveable
class FractionalAveragePooling1D(FractionalAveragePooling):
    """Fractional average pooling in 1-D."""

    rank = 1


@saveable
class FractionalAveragePooling2D(FractionalAveragePooling):
    """Fractional average pooling in 2-D."""

    rank = 2


@saveable
class FractionalAveragePooling3D(FractionalAveragePooling):
    """Fractional average pooling in 3-D."""

    rank = 3
