"""A random permutation that can be evaluated at any row, so splits and samples need nothing of length n."""

import numpy as np

from krr_dask._types import Array


def mix(values: Array, seed: int) -> Array:
    """Return a well-spread 64-bit hash of each integer (the SplitMix64 finaliser)."""
    x = values.astype(np.uint64) + np.uint64((seed + 1) * 0x9E3779B97F4A7C15 % 2**64)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def drawn(index: Array, share: float, seed: int) -> Array:
    """Mark about this share of the integers, each by its own hash."""
    return mix(index, seed) < share * 2.0**64


def permuted(index: Array, count: int, seed: int) -> Array:
    """Return where each index goes under a seeded permutation of ``range(count)``.

    A Feistel network permutes the next power of four; values past ``count`` go through it again.
    """
    half = np.uint64((max(count - 1, 1).bit_length() + 1) // 2)
    mask = (np.uint64(1) << half) - np.uint64(1)
    result = index.astype(np.uint64)
    pending = np.arange(len(result))
    while len(pending):
        left = result[pending] >> half
        right = result[pending] & mask
        for round_ in range(6):
            left, right = right, left ^ (mix(right, 6 * seed + round_) & mask)
        result[pending] = (left << half) | right
        pending = pending[result[pending] >= count]
    return result.astype(np.int64)
