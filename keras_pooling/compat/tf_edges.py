"""The fractional edges that TensorFlow draws for a pair of seeds.

Its generator is Philox-4x32-10 (Salmon et al., "Parallel Random Numbers: As Easy as 1, 2, 3").
"""

from collections.abc import Sequence

import numpy as np

from keras_pooling.ops.core import caching

_WORD = 2**32
_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)


def _words(seed: int, seed2: int, first: int, count: int) -> list[int]:
    """The four words of each of `count` blocks, from block `first` on."""
    keys = seed % _WORD, seed // _WORD % _WORD
    b, a = np.divmod(np.arange(first, first + count, dtype=np.uint64), _WORD)
    c, d = (np.full(count, half % _WORD, np.uint64) for half in (seed2, seed2 // _WORD))
    for turn in range(10):
        low, high = ((key + turn * step) % _WORD for key, step in zip(keys, _KEY_STEPS))
        left, right = a * _MULTIPLIERS[0], c * _MULTIPLIERS[1]
        a, b, c, d = right >> 32 ^ b ^ low, right % _WORD, left >> 32 ^ d ^ high, left % _WORD
    return np.stack([a, b, c, d], 1).ravel().tolist()


def _shuffled(words: Sequence[int], n: int, m: int) -> list[int]:
    steps = [n // m + (i < n % m) for i in range(m)]
    for i in range(m - 1):
        other = i + words[i] % (m - i)
        steps[i], steps[other] = steps[other], steps[i]
    return [0, *np.cumsum(steps).tolist()]


def _spread(words: Sequence[int], n: int, m: int) -> list[int]:
    ratio, step = n / m, n // m
    room = min((step + 2) / ratio - 1, (n + 1 - step) / ratio - (m - 1))
    u = (words[0] % 2**20 * _WORD + words[1]) / 2**52 * room
    return [0, *(np.ceil(ratio * (np.arange(1, m) + u)).astype(np.int64) - 1).tolist(), n]


@caching.cached(lambda edges: sum(row.nbytes for row in edges))
def draw(
    seed: int, seed2: int, sizes: tuple[int, ...], lengths: tuple[int, ...], pseudo_random: bool
) -> tuple[np.ndarray, ...]:
    """Each axis's edges. An axis starts at the block after the last one of the axis before."""
    edges, block = [], 0
    for n, m in zip(sizes, lengths):
        count = 1 if pseudo_random else -(-m // 4)
        words = _words(seed, seed2, block, count)
        edges.append(np.array((_spread if pseudo_random else _shuffled)(words, n, m)))
        block += count
    return tuple(edges)
