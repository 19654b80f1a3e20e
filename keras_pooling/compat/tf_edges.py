"""The fractional edges that TensorFlow draws for a pair of seeds.

Its generator is Philox-4x32-10 (Salmon et al., "Parallel Random Numbers: As Easy as 1, 2, 3").
"""

from collections.abc import Sequence

import numpy as np

from keras_pooling.ops.core import caching

_WORD = 2**32
_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)


def _philox_words(seed: int, seed2: int, first: int, count: int) -> list[int]:
    """Generates `count` Philox blocks of four 32-bit words each, starting at block `first`."""
    keys = seed % _WORD, seed // _WORD % _WORD
    b, a = np.divmod(np.arange(first, first + count, dtype=np.uint64), _WORD)
    c, d = (np.full(count, half % _WORD, np.uint64) for half in (seed2, seed2 // _WORD))
    for round_number in range(10):
        low, high = ((key + round_number * step) % _WORD for key, step in zip(keys, _KEY_STEPS))
        left, right = a * _MULTIPLIERS[0], c * _MULTIPLIERS[1]
        a, b, c, d = right >> 32 ^ b ^ low, right % _WORD, left >> 32 ^ d ^ high, left % _WORD
    return np.stack([a, b, c, d], 1).ravel().tolist()


def _shuffled_edges(words: Sequence[int], n: int, m: int) -> list[int]:
    steps = [n // m + (i < n % m) for i in range(m)]
    for i in range(m - 1):
        other = i + words[i] % (m - i)
        steps[i], steps[other] = steps[other], steps[i]
    return [0, *np.cumsum(steps).tolist()]


def _pseudo_random_edges(words: Sequence[int], n: int, m: int) -> list[int]:
    ratio, step = n / m, n // m
    max_u = min((step + 2) / ratio - 1, (n + 1 - step) / ratio - (m - 1))
    u = (words[0] % 2**20 * _WORD + words[1]) / 2**52 * max_u
    return [0, *(np.ceil(ratio * (np.arange(1, m) + u)).astype(np.int64) - 1).tolist(), n]


@caching.cached(lambda edges: sum(row.nbytes for row in edges))
def draw(
    seed: int, seed2: int, sizes: tuple[int, ...], lengths: tuple[int, ...], pseudo_random: bool
) -> tuple[np.ndarray, ...]:
    """Returns the edges of each axis.

    All axes read one Philox stream. Each axis starts at the first block that the earlier axes have
    not used.
    """
    edges, block = [], 0
    for n, m in zip(sizes, lengths):
        count = 1 if pseudo_random else -(-m // 4)
        words = _philox_words(seed, seed2, block, count)
        edges.append(
            np.array((_pseudo_random_edges if pseudo_random else _shuffled_edges)(words, n, m))
        )
        block += count
    return tuple(edges)
