"""The edges of `tf_edges.py` in TensorFlow's ops, for a graph that leaves the sizes open.

TensorFlow's own op cannot draw them: in a session, it keeps the edges of the first size it sees.
"""

from typing import Any

import numpy as np

from keras_pooling.ops.core.arrays import Array, Arrays, Size

_PHILOX = 1


def _words(tf: Any, seed: int, seed2: int, first: Size, blocks: Size) -> Array:
    key, high = (np.array([part], np.int64).view(np.uint64) for part in (seed, seed2))
    counter = tf.concat([tf.cast(tf.reshape(first, [1]), tf.uint64), high], 0)
    words = tf.raw_ops.StatelessRandomUniformFullIntV2(
        shape=tf.reshape(4 * blocks, [1]), key=key, counter=counter, alg=_PHILOX, dtype=tf.uint32
    )
    return tf.cast(words, tf.int64)


def _shuffled(tf: Any, words: Array, n: Array, m: Array) -> Array:
    def swap(i: Array, steps: Array) -> tuple[Array, Array]:
        pair = tf.stack([i, i + words[i] % (m - i)])
        return i + 1, tf.tensor_scatter_nd_update(steps, pair[::-1, None], tf.gather(steps, pair))

    steps = n // m + tf.cast(tf.range(m) < n % m, tf.int64)
    _, steps = tf.while_loop(lambda i, _: i < m - 1, swap, (tf.constant(0, tf.int64), steps))
    return tf.pad(tf.cumsum(steps), [[1, 0]])


def _spread(tf: Any, words: Array, n: Array, m: Array) -> Array:
    cells, windows, narrow = (tf.cast(size, tf.float64) for size in (n, m, n // m))
    ratio = cells / windows
    room = tf.minimum((narrow + 2) / ratio - 1, (cells + 1 - narrow) / ratio - (windows - 1))
    u = tf.cast(words[0] % 2**20 * 2**32 + words[1], tf.float64) / 2**52 * room
    inner = tf.cast(tf.math.ceil(ratio * (tf.cast(tf.range(1, m), tf.float64) + u)), tf.int64) - 1
    return tf.concat([tf.zeros(1, tf.int64), inner, [n]], 0)


def draw(
    xp: Arrays,
    seeds: tuple[int, int],
    sizes: tuple[Size, ...],
    lengths: tuple[Size, ...],
    pseudo_random: bool,
) -> list[Array]:
    edges, block = [], xp.asarray(0, "int64")
    for size, length in zip(sizes, lengths):
        n, m = xp.asarray(size, "int64"), xp.asarray(length, "int64")
        count = xp.asarray(1, "int64") if pseudo_random else (m + 3) // 4
        words = _words(xp.module, *seeds, block, count)
        edges.append((_spread if pseudo_random else _shuffled)(xp.module, words, n, m))
        block = block + count
    return edges
