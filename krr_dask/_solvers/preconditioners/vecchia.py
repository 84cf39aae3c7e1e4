"""Inverses of ``K + diag(noise)`` that condition each row on its nearest earlier rows."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from krr_dask._linalg.factor import cholesky_solve, shifted_cholesky
from krr_dask._space.conditioning import conditioned, with_targets
from krr_dask._space.geometry import Geometry
from krr_dask._space.neighbors import TASK_ROWS, Map
from krr_dask._space.vecchia import VecchiaFactor
from krr_dask._tiles.base import spans
from krr_dask._types import Array

Solve = Callable[[Array], Array]
#: Past this share of noise in what a row's neighbours leave, a few neighbours no longer screen it from the rest.
_NOISY = 0.1
#: The shares of the noise that may stay with the kernel, tried in turn.
_KEPT_NOISE = (1e-3, 3e-2)
_INNER_STEPS = 25


@dataclass(frozen=True)
class VecchiaPattern:
    geometry: Geometry
    points: Array
    neighbors: Array
    run: Map

    def _rows(self, rows: slice, noise: Array, factor: Array | None = None) -> tuple[Array, Array, Array]:
        """Weights and inverse variances, and these rows' part of ``F' Q F``."""
        index, noises = with_targets(self.neighbors, rows, noise)
        near = None if factor is None else factor[index]
        less = None if near is None else near @ near.transpose(0, 2, 1)
        weights, left = conditioned(self.geometry, self.points, index, noises, less=less)
        weights, inverses = weights.astype(np.float32), 1 / np.maximum(left[:, 0, 0], noise[rows])
        if near is None:
            return weights, inverses, np.zeros((0, 0))
        return weights, inverses, np.sqrt(inverses)[:, None] * (near[:, -1] - (weights[:, None] @ near[:, :-1])[:, 0])

    def _precision(self, noise: Array, factor: Array | None = None) -> tuple[VecchiaFactor, Array]:
        weights, inverses = np.empty(self.neighbors.shape, np.float32), np.empty(len(noise))
        rank = 0 if factor is None else factor.shape[1]

        def fill(rows: slice) -> Array:
            whitened = []
            for part in spans(rows.stop - rows.start, 32 if rank else TASK_ROWS):
                own = slice(rows.start + part.start, rows.start + part.stop)
                weights[own], inverses[own], new = self._rows(own, noise, factor)
                whitened.append(new)
            joined = np.vstack(whitened)
            return joined.T @ joined

        grams = self.run(fill, zip(spans(len(noise), 2048 if rank else TASK_ROWS)))
        return VecchiaFactor(self.neighbors, weights, inverses), sum(grams, np.zeros((rank, rank)))

    def inverse(self, noise: Array) -> Solve:
        middle = slice(len(noise) // 2, min(len(noise) // 2 + 512, len(noise)))
        if np.median(noise[middle] * self._rows(middle, noise)[1]) > _NOISY:
            for kept in _KEPT_NOISE:
                if (latent := _Latent(self._precision(kept * noise)[0], 1 / ((1 - kept) * noise))).is_sound():
                    return latent
                del latent
        return self._precision(noise)[0].__matmul__

    def inverse_above(self, noise: Array, factor: Array) -> Solve:
        """With the neighbours applied to what ``F F'`` leaves."""
        rest, gram = self._precision(noise, factor)
        core = shifted_cholesky(gram, 1.0, 1)
        return lambda vector: rest @ (vector - factor @ cholesky_solve(core, ((rest @ vector) @ factor)[:, None])[:, 0])


class _Latent:
    """``(Q^-1 + W^-1)^-1 = Q - Q (Q + W)^-1 Q``, where Q is the sparse precision of the process without its noise.

    The terms nearly cancel, so an incomplete factor of Q + W is too rough as it is. It steers a few steps of CG.
    """

    def __init__(self, prior: VecchiaFactor, added: Array) -> None:
        self._prior, self._added, self._factor = prior, added, prior.plus(added)

    def _solved(self, vector: Array) -> tuple[Array, bool]:
        out = self._prior @ vector
        residual, direction, before = out.copy(), np.zeros(len(out)), np.inf
        for _ in range(_INNER_STEPS):
            steered = self._factor.solve(residual)
            if not (now := float(residual @ steered)) > 0:
                return out, now == 0
            direction, before = steered + now / before * direction, now
            pulled = self._prior @ direction
            product = pulled + self._added * direction
            length = now / (direction @ product)
            out -= length * pulled
            residual -= length * product
            if residual @ (residual / self._added) < 0.01 * (out @ vector):
                return out, True
        return out, False

    def is_sound(self) -> bool:
        with np.errstate(all="ignore"):
            return self._solved(np.random.default_rng(0).standard_normal(len(self._added)) / np.sqrt(self._added))[1]

    def __call__(self, vector: Array) -> Array:
        return self._solved(vector)[0]
