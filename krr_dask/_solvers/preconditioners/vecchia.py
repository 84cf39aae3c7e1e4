"""Vecchia's inverses of ``K + diag(noise)``, which condition each row on its nearest earlier rows."""

from dataclasses import dataclass

import numpy as np

from krr_dask._records import Record, stored
from krr_dask._space.conditioning import conditioned, with_targets
from krr_dask._space.geometry import Geometry
from krr_dask._space.neighbors import TASK_ROWS, Map
from krr_dask._space.vecchia import VecchiaFactor
from krr_dask._tiles.base import spans
from krr_dask._types import Array

#: Past this share of noise in what a row's neighbours leave, a few neighbours no longer screen it from the rest.
_NOISY = 0.1
#: The shares of the noise that may stay with the kernel, tried in turn.
_KEPT_NOISE = (1e-3, 3e-2)
_INNER_STEPS = 25
_LEAST_SHARE = 0.05


def noises(geometry: Geometry, shift: float, weights: Array) -> Array:
    """Return the noise variance of rows of these weights, within what the factorisations can hold."""
    return np.clip(shift / weights, 1e-13 * geometry.variance, 1e50)


@dataclass(frozen=True)
class VecchiaInverse(Record):
    """A sparse precision Q, or with ``added`` the matrix ``(Q^-1 + W^-1)^-1 = Q - Q (Q + W)^-1 Q``.

    There Q is the precision of the process without its noise, and W that of the noise. The terms nearly cancel, so an
    incomplete factor of Q + W is too rough as it is. It steers a few steps of CG.
    """

    neighbors: Array = stored("neighbors")
    weights: Array = stored("weights")
    inverses: Array = stored("inverses")
    #: The diagonal of W, and the incomplete factor.
    added: Array | None = stored("added", None)
    steering_weights: Array | None = stored("steering_weights", None)
    steering_inverses: Array | None = stored("steering_inverses", None)

    @classmethod
    def of(cls, precision: VecchiaFactor, added: Array | None = None) -> "VecchiaInverse":
        inverse = cls(precision.neighbors, precision.weights, precision.inverses)
        if added is None:
            return inverse
        steering = precision.plus(added)
        return inverse.replace(added=added, steering_weights=steering.weights, steering_inverses=steering.inverses)

    def _solved(self, vector: Array) -> tuple[Array, bool]:
        """Return the inverse times the vector, and whether the inner CG converged."""
        prior = VecchiaFactor(self.neighbors, self.weights, self.inverses)
        out = prior @ vector
        if self.added is None or self.steering_weights is None or self.steering_inverses is None:
            return out, True
        steering = VecchiaFactor(self.neighbors, self.steering_weights, self.steering_inverses)
        residual = out.copy()
        direction = np.zeros(len(out))
        before = np.inf
        for _ in range(_INNER_STEPS):
            steered = steering.solve(residual)
            now = float(residual @ steered)
            if not now > 0:
                return out, now == 0
            direction = steered + now / before * direction
            before = now
            pulled = prior @ direction
            product = pulled + self.added * direction
            length = now / (direction @ product)
            out -= length * pulled
            residual -= length * product
            if residual @ (residual / self.added) < 0.01 * (out @ vector):
                return out, True
        return out, False

    def is_sound(self, noise: Array) -> bool:
        """Return whether the inner CG converges on random noise of these variances."""
        with np.errstate(all="ignore"):
            return self._solved(np.random.default_rng(0).standard_normal(len(noise)) * np.sqrt(noise))[1]

    def __call__(self, vector: Array) -> Array:
        return self._solved(vector)[0]


@dataclass(frozen=True)
class VecchiaPattern:
    """Ordered points with each one's nearest earlier neighbours, from which inverses are made for any noise."""

    geometry: Geometry
    points: Array
    neighbors: Array
    run: Map
    #: Where several patterns overlap, the share that this one has of each row's term in the inverse.
    shares: Array | float = 1.0

    def _rows(self, rows: slice, noise: Array) -> tuple[Array, Array]:
        """Return these rows' weights on their neighbours, and their inverse variances."""
        weights, left = conditioned(self.geometry, self.points, *with_targets(self.neighbors, rows, noise))
        return weights, 1 / np.maximum(left[:, 0, 0], noise[rows])

    def _precision(self, noise: Array) -> VecchiaFactor:
        """Return the sparse precision of ``K + diag(noise)``."""
        weights = np.empty(self.neighbors.shape, np.float32)
        inverses = np.empty(len(noise))

        def fill(rows: slice) -> None:
            weights[rows], inverses[rows] = self._rows(rows, noise)

        self.run(fill, zip(spans(len(noise), TASK_ROWS)))
        return VecchiaFactor(self.neighbors, weights, self.shares * inverses)

    def inverse(self, noise: Array) -> VecchiaInverse:
        """Return the inverse of ``K + diag(noise)``. Where the noise is large, it approximates the latent process."""
        middle = slice(len(noise) // 2, min(len(noise) // 2 + 512, len(noise)))
        if np.median(noise[middle] * self._rows(middle, noise)[1]) > _NOISY:
            # A row without a share is there to be conditioned on, for which its value must count in full.
            observed = np.where(self.shares, np.maximum(self.shares, _LEAST_SHARE), 1)
            for kept in _KEPT_NOISE:
                latent = VecchiaInverse.of(self._precision(kept * noise), observed / ((1 - kept) * noise))
                if latent.is_sound(noise):
                    return latent
                del latent
        return VecchiaInverse.of(self._precision(noise))
