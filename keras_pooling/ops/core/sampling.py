"""The extra array functions that ROI align needs. The defaults work in any namespace."""

from collections.abc import Callable, Sequence
from typing import Any

from keras_pooling.ops.core.arrays import Array, Arrays, Size
from keras_pooling.ops.core.host import NumPyLike


class SamplingArrays(Arrays):
    def matmul(self, a: Array, b: Array) -> Array:
        """The product at the full precision of its operands' type."""
        return self.module.matmul(a, b)

    def weighted_rows(self, rows: Array, cells: Array, weights: Array) -> Array:
        """`y[b, i]` is the sum over `t` of `weights[b, i, t] * rows[b, cells[b, i, t]]`.

        The weights of one `y[b, i]` are all above 0, or all 0. If they are all 0, `y[b, i]` is 0
        even where `rows` holds NaN.
        """
        # A compiler fuses a sum of small gathers into one pass. It does not fuse one large gather.
        total = self.take(rows, cells[:, :, 0], 1) * weights[:, :, :1]
        for t in range(1, cells.shape[2]):
            total = total + self.take(rows, cells[:, :, t], 1) * weights[:, :, t : t + 1]
        return self.where(weights[:, :, :1] > 0, total, 0)

    def weighted_levels(self, levels: Sequence[Array], cells: Array, weights: Array) -> Array:
        """`weighted_rows` of the concatenated levels. An override may avoid the concatenation.

        `cells` and `weights` are `(batch, boxes, bins, taps)`, and each box reads one level.
        """
        batch, count, bins, taps = self.shape(cells)
        cells, weights = (self.reshape(a, (batch, count * bins, taps)) for a in (cells, weights))
        rows = self.concatenate(levels, 1) if len(levels) > 1 else levels[0]
        return self.weighted_rows(rows, cells, weights)

    def sum_of(self, term: Callable[[Any], Array], count: Size) -> Array:
        """`term(0) + term(1) + ...`, with one term in memory at a time. `count` is at least 1."""
        total = term(0)
        for number in range(1, count):
            total = total + term(number)
        return total

    def can_loop_on_values(self, x: Array) -> bool:
        """Whether values in `x` can set a loop's trip count without waiting for a device."""
        return self.host(x) is not None

    def linear_sum(
        self, term: Callable[..., Array], count: Array, x: Array, constants: Any
    ) -> Array:
        """`sum_of` for a `term(number, x, constants)` that is linear in `x`.

        `can_loop_on_values(count)` must be true. `constants` holds the other arrays that `term`
        reads.
        """
        return self.sum_of(lambda number: term(number, x, constants), int(count))

    def added_rows(self, rows: Array, targets: Array, size: Size) -> Array:
        """Adds `rows[b, i]` to row `targets[b, i]` of `size` rows of zeros."""
        return self.scatter(rows, self.broadcast(targets[:, :, None], self.shape(rows)), size)

    def plus_if(self, x: Array, flags: Array, term: Callable[[], Array]) -> Array:
        """Returns `x + term()`, where `term()` is 0 unless one of `flags` is true.

        On the CPU, `term` is skipped if no flag is true. On a GPU it always runs, because branching
        on the flags would wait for the device.
        """
        known = self.host(flags)
        return x + term() if known is None or known.any() else x

    def fused(self, function: Callable[..., Array], options: Any, *arrays: Array) -> Array:
        """Calls `function(self, options, *arrays)`.

        A framework whose single ops are costly overrides this to run the function as one program.
        """
        return function(self, options, *arrays)


class NumPySampling(NumPyLike, SamplingArrays):
    """For NumPy and CuPy."""
