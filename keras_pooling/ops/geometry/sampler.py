"""Draws the edges of fractional windows (B. Graham, "Fractional Max-Pooling", arXiv 1412.6071).

Saved models depend on every number drawn here, so none of it may ever change.

The generator is counter-based and works on 31-bit words with `+`, `*`, `//` and `%` alone. Every
graph format has those ops, and they need neither 64-bit types on JAX nor unsigned ones on torch.
"""

from keras_pooling.ops.core.arrays import Array, Arrays, Size
from keras_pooling.ops.core.host import HOST

# The first 31 bits of the fractional parts of the square roots of 2, 3, 5 and 7.
ROUNDS = (0x3504F333, 0x5DB3D742, 0x1E3779B9, 0x52A7FA9D)
FIRST_SAMPLE = 3
"""Samples are numbered from 3, because the counters 0 to 2 generate the keys of the axes."""


def _word(xp: Arrays, x: Array) -> Array:
    """Converts a number or a column to `xp.hash_dtype`. On the host a number stays a fast int."""
    if len(getattr(x, "shape", ())) == 2:
        return xp.asarray(x, xp.hash_dtype)
    return int(x) if xp is HOST else xp.reshape(xp.asarray(x, xp.hash_dtype), (1,))


def mix(x: Array, modulus: Array) -> Array:
    """One round of the generator. `modulus` is `2**31`."""
    x = x % modulus
    x = x * (2 * x + 1) % modulus  # one to one, and not linear
    return x % 2**16 * 2**15 + x // 2**16  # the well-mixed high bits move to the bottom


def _scramble(xp: Arrays, x: Array, key: Array) -> Array:
    """A permutation of the 31-bit words, chosen by `key`."""
    modulus = 2**31 if xp is HOST else xp.asarray(2**31, xp.hash_dtype)
    # If a compiler folded the rounds into one formula, it would grow several times in each round.
    x = xp.opaque(x)
    for constant in ROUNDS:
        x = mix(x + key + constant, modulus)
    return x


def _stream(xp: Arrays, seed: Array, draw: Array, sample: Array | None = None) -> Array:
    """The key of one draw, or of one sample in it. Columns give a column of keys."""
    modulus = 2**31 if xp is HOST else xp.asarray(2**31, xp.hash_dtype)
    seed, draw = (_word(xp, part) % modulus for part in (seed, draw))
    key = _scramble(xp, draw, _scramble(xp, seed, 0))
    return key if sample is None else _scramble(xp, _word(xp, sample) + FIRST_SAMPLE, key)


def _random_words(
    xp: Arrays, key: Array, output_sizes: tuple[Size, ...], pseudo_random: bool
) -> list[Array]:
    """Returns random words for each axis.

    With `pseudo_random`, an axis gets one word, which sets the offset of its edges. Otherwise it
    gets one word for each window, and their order decides which windows are wide.

    All axes are scrambled in the same ops, because on a GPU each op costs a kernel launch.
    """
    rank = len(output_sizes)
    keys = _scramble(xp, xp.asarray(HOST.arange(rank), xp.hash_dtype), key)
    last = len(keys.shape) - 1
    if pseudo_random:
        words = _scramble(xp, keys, keys)
        return [xp.slice(words, last, a, 1) for a in range(rank)]
    known = all(type(m) is int for m in output_sizes)
    numbers = HOST.arange(max(output_sizes)) if known else xp.arange(sum(output_sizes))
    words = _scramble(xp, xp.asarray(numbers, xp.hash_dtype), xp.expand_dims(keys, last + 1))
    return [xp.slice(words[..., a, :], last, 0, m) for a, m in enumerate(output_sizes)]


def _edges(xp: Arrays, words: Array, n: Size, m: Size, pseudo_random: bool) -> Array:
    """The `m + 1` edges of `m` windows over `n` cells, for each row of `words`."""
    narrow, longer = n // m, n % m
    ip = HOST if type(m) is int and type(n) is int else xp
    i = ip.arange(m + 1)

    def word(x: Array) -> Array:
        return xp.asarray(x, xp.hash_dtype)

    if pseudo_random:
        # With a = n / m, ceil(a * (i + u)) - 1 is (n * i + w) // m for w = ceil(n * u) - 1, and
        # u's range makes w uniform on the integers below `choices`.
        choices = ip.minimum(ip.asarray(2 * m - longer, ip.index), m + longer)
        w = words % word(choices)
        inner = word(narrow * i + longer * i // m) + (word(longer * i % m) + w) // word(m)
        drawn = xp.minimum(inner * word(ip.minimum(i, 1)), word(n))
    else:
        # The windows with the lowest words are the wide ones. A permutation gives no equal words.
        threshold = xp.kth_smallest(words, ip.reshape(ip.asarray(longer, ip.index), (1,)))
        wide_so_far = xp.cumsum(xp.cast(words < threshold, xp.small_index_dtype()))
        before = xp.take(wide_so_far, ip.maximum(i - 1, 0), len(words.shape) - 1)
        drawn = word(narrow * i) + word(before) * word(ip.minimum(i, 1))
    return xp.cast(drawn, xp.small_index_dtype())


def draw(
    xp: Arrays,
    seed: tuple[Array, ...],
    sizes: tuple[Size, ...],
    output_sizes: tuple[Size, ...],
    pseudo_random: bool,
) -> tuple[Array, ...]:
    """Draws each axis's edges, for `(seed, draw)` or `(seed, draw, sample)`.

    Each part is a number or a column. Columns give one row of edges for each entry.
    """
    words = _random_words(xp, _stream(xp, *seed), output_sizes, pseudo_random)
    return tuple(_edges(xp, *axis, pseudo_random) for axis in zip(words, sizes, output_sizes))
