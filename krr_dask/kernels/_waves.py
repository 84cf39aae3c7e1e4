"""Random cosines that add up to a kernel of distance, for draws from its prior.

What data leave of a field lies in its spectrum's far tail, and a mean over a wide region near its origin. Plain draws
of the frequencies would seldom reach either. So their lengths are spread over the spectrum's quantiles, and each is
weighted by the share that it stands for.
"""

from collections.abc import Callable
from functools import lru_cache

import numpy as np
from scipy.special import betaincinv, gammainccinv

from krr_dask._tiles.distance import cosine_tile
from krr_dask._types import Array, Matrix

#: The shares of the spectrum beyond which its tail, and its origin, are no longer resolved.
_FARTHEST, _NEAREST = 1e-12, 1e-6
_HIGHEST_FREQUENCY = 1e9


@lru_cache(maxsize=16)
def _strata(count: int, features: int, nu: float) -> tuple[Array, Array]:
    """Return the lengths and the shares of a Matérn kernel's frequencies. An infinite nu is the Gaussian kernel."""
    in_tail = np.geomspace(_FARTHEST, 1, count // 2, endpoint=False)
    at_origin = 1 - np.geomspace(_NEAREST, 1, count // 6, endpoint=False)
    evenly = np.linspace(0, 1, count + 1 - len(in_tail) - len(at_origin))
    edges = np.sort(np.concatenate([in_tail, at_origin, evenly]))
    beyond = (edges[1:] + edges[:-1]) / 2
    if nu == np.inf:
        squares = 2 * gammainccinv(features / 2, beyond)
    else:
        squares = 2 * nu * (1 / np.maximum(betaincinv(nu, features / 2, beyond), 1e-200) - 1)
    return np.minimum(np.sqrt(squares), _HIGHEST_FREQUENCY), np.diff(edges)


def stratified_frequencies(count: int, features: int, nu: float, random: np.random.Generator) -> tuple[Array, Array]:
    """Return angular frequencies at unit length scale, in random order and directions, and the share of each."""
    order = random.permutation(count)
    lengths, shares = (values[order] for values in _strata(count, features, nu))
    directions = random.standard_normal((count, features))
    return directions * (lengths / np.linalg.norm(directions, axis=1))[:, None], shares


def waves(frequencies: Array, shares: Array, random: np.random.Generator) -> Callable[[Matrix], Array]:
    """Return the function from rows to cosines of these angular frequencies, with random phases."""
    turns = frequencies / (2 * np.pi)
    phases = random.random(len(shares))
    amplitudes = np.sqrt(2 * shares)

    def values(X: Matrix) -> Array:
        cosines = cosine_tile(X, np.zeros(X.shape[1]), turns, phases, np.float64).matrix()
        cosines *= amplitudes
        return cosines

    return values
