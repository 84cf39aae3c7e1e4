"""Vecchia's (1988) approximation to the likelihood of many rows, each of which is conditioned on some earlier ones.

A sample would not do: its rows lie far apart, so it cannot tell a short range from noise. The result is the density of
a proper Gaussian process, and its maximum is a consistent estimate whichever rows are conditioned on.
"""

import copy
import math
from abc import abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any, Self

import numpy as np
from scipy.linalg import solve_triangular

from krr_dask._linalg.factor import shifted_cholesky
from krr_dask._runtime.context import Context
from krr_dask._space import kdtree
from krr_dask._space.conditioning import VACANT, conditioned
from krr_dask._space.neighbors import TASK_ROWS, earlier_neighbors
from krr_dask._tiles.base import spans
from krr_dask._tuning.likelihood.base import Covariance, Likelihood, Observations, Slopes, Sums
from krr_dask._types import Array

#: Takes a covariance to the logarithms of some rows' conditional variances, and to their *innovations*: what the
#: conditional mean misses of each target and then of each term, over the conditional deviation.
_Innovations = Callable[[Covariance], tuple[Array, Array]]
#: A search starts on about so many rows, each still conditioned as it is among all.
_FIRST_ROWS = 8192


class SequentialLikelihood(Likelihood):
    """A likelihood that is a sum over *runs* of rows. Its slopes are differences of their innovations."""

    MOST_TARGETS = 16
    STEPS = (5e-5,)
    _runs: list[Any]

    def __init__(self, context: Context, rows: Observations) -> None:
        self.rows = rows
        self._run = context.runner.local.map
        self._last: tuple[Covariance, Sums, Array, Array] | None = None

    @abstractmethod
    def _prepared(self, run: Any) -> _Innovations:
        """Gather what a run's rows need, whatever the covariance."""

    @abstractmethod
    def _few_runs(self) -> list[Any]:
        """Return runs of about ``_FIRST_ROWS`` rows in all, from every part of the order."""

    def _changed(self, **attributes: Any) -> Self:
        changed = copy.copy(self)
        vars(changed).update(attributes, _last=None)
        return changed

    def on_few_rows(self) -> Self:
        return self._changed(_runs=self._few_runs())

    def with_targets(self, rows: Observations) -> Self:
        """Return the likelihood of the same rows with other targets."""
        return self._changed(rows=rows)

    def _values(self, index: Array) -> Array:
        return np.hstack([self.rows.y[index], self.rows.terms[index]])

    def _run_sums(self, covariance: Covariance, run: Any) -> tuple[int, float, Array, Array]:
        log_variances, innovations = self._prepared(run)(covariance)
        targets, terms = np.split(innovations, [self.rows.y.shape[1]], axis=1)
        return len(innovations), log_variances.sum(), np.sum(targets**2, axis=0), terms.T @ innovations

    def _fitted(self, covariance: Covariance) -> tuple[Sums, Array, Array]:
        """Return the sums, the terms' generalised least-squares coefficients, and the inverse of their Gram matrix."""
        if self._last is None or self._last[0] is not covariance:
            parts = self._run(partial(self._run_sums, covariance), zip(self._runs))
            count, log_determinant, squares, products = (np.sum(sums, axis=0) for sums in zip(*parts, strict=True))
            with_targets, gram = np.split(products, [len(squares)], axis=1)
            values, vectors = np.linalg.eigh(gram)
            kept = values > 1e-13 * values.max(initial=0)
            inverse = vectors[:, kept] / values[kept] @ vectors[:, kept].T
            coefficients = inverse @ with_targets
            left = np.maximum(squares - np.sum(with_targets * coefficients, axis=0), 1e-14 * squares)
            sums = Sums(log_determinant + np.log(values[kept]).sum(), left, int(count - kept.sum()))
            self._last = covariance, sums, coefficients, inverse
        return self._last[1:]

    def sums(self, covariance: Covariance) -> Sums:
        return self._fitted(covariance)[0]

    def slopes(self, covariance: Covariance, moved: list[Covariance]) -> Slopes:
        sums, coefficients, inverse = self._fitted(covariance)
        signals = sums.signals(covariance.signal)
        targets = len(signals)
        to_residuals = np.vstack([np.eye(targets), -coefficients]) / np.sqrt(signals)

        def of_run(run: Any) -> Slopes:
            innovations_at = self._prepared(run)
            log_variances, innovations = innovations_at(covariance)
            residuals = innovations @ to_residuals
            leverages = innovations[:, targets:] @ inverse
            gradient = np.zeros(len(moved) + 1)
            # How far each step moves the conditional variances' logarithms, and the means in deviations.
            of_variances = np.ones((len(gradient), len(residuals)))
            of_means = np.zeros((len(gradient), residuals.size))
            for number, other in enumerate(moved):
                other_log_variances, other_innovations = innovations_at(other)
                of_variances[number] = other_log_variances - log_variances
                change = other_innovations - innovations
                of_residuals = change @ to_residuals
                of_determinant = of_variances[number].sum() / 2 + np.vdot(leverages, change[:, targets:])
                gradient[number] = targets * of_determinant + np.vdot(residuals, of_residuals)
                of_means[number] = (of_residuals + residuals * of_variances[number, :, None] / 2).ravel()
            return Slopes(gradient, of_means @ of_means.T + targets / 2 * of_variances @ of_variances.T)

        first, *others = self._run(of_run, zip(self._runs))
        total = sum(others, first)
        total.gradient[-1] = (targets * sums.freedom - np.sum(sums.squares / signals)) / 2
        return total


class NeighborLikelihood(SequentialLikelihood):
    """Conditions each row on its nearest earlier rows. It needs a kernel that is made of distances."""

    _RUN_ROWS = 512

    def __init__(self, context: Context, rows: Observations, covariance: Covariance, count: int) -> None:
        """Find so many neighbours of each row, by the distances of this covariance."""
        super().__init__(context, rows)
        geometry = covariance.bound.traits.geometry
        assert geometry is not None
        self.description = f"from each row's {count} nearest earlier rows"
        points = geometry.places(rows.X) * geometry.embedded_units
        self._order, self._neighbors = earlier_neighbors(points, count, self._run)
        self._runs = list(spans(len(rows), min(TASK_ROWS, len(rows) // 4 + 1)))

    def _few_runs(self) -> list[slice]:
        runs = list(spans(len(self.rows), self._RUN_ROWS))
        return runs[:: math.ceil(len(self.rows) / _FIRST_ROWS)] if len(self.rows) > _FIRST_ROWS else self._runs

    def _prepared(self, run: slice) -> _Innovations:
        ranks = np.column_stack([self._neighbors[run], np.arange(run.start, run.stop, dtype=np.int32)])
        is_vacant = ranks == ranks[:, -1:]
        is_vacant[:, -1] = False
        used, index = np.unique(ranks, return_inverse=True)
        index = index.reshape(ranks.shape).astype(np.int32)
        used = self._order[used]
        X = self.rows.X[used]
        values = self._values(used)

        def innovations(covariance: Covariance) -> tuple[Array, Array]:
            geometry = covariance.bound.traits.geometry
            assert geometry is not None
            noise = covariance.noise(self.rows, used)[index]
            noise[is_vacant] = VACANT
            points = geometry.places(X)
            parts = spans(values.shape[1], 2 * self.MOST_TARGETS)
            left = [conditioned(geometry, points, index, noise, values[:, part])[1][:, 0].copy() for part in parts]
            variances = np.maximum(left[0][:, 0], np.maximum(noise[:, -1], 1e-15 * geometry.variance))
            return np.log(variances), np.hstack([part[:, 1:] for part in left]) / np.sqrt(variances)[:, None]

        return innovations


class BlockLikelihood(SequentialLikelihood):
    """Conditions blocks of near rows on earlier rows near them, and on *landmarks* from all over, for any kernel.

    The landmarks carry what reaches far, such as a period or a linear term.
    """

    LANDMARKS, NEAR, BLOCK_ROWS = 192, 96, 96
    description = f"from blocks of rows, each given {LANDMARKS + NEAR} earlier rows"
    _MOST_COORDINATES = 8

    def __init__(self, context: Context, rows: Observations, covariance: Covariance) -> None:
        from scipy.spatial import KDTree

        super().__init__(context, rows)
        landmarks, others = np.split(np.random.default_rng(0).permutation(len(rows)), [self.LANDMARKS])
        points = self._coordinates(covariance)[others]
        others = others[kdtree.build(points, np.ones(points.shape[1]), self.BLOCK_ROWS // 8).order]  # and the points
        distances, neighbors = KDTree(points).query(points, 24, eps=1)
        #: The rows of each run, and how many of them are only conditioned on.
        self._runs = [(landmarks, 0)]
        for block in spans(len(others), self.BLOCK_ROWS):
            nearest_first = neighbors[block].ravel()[np.argsort(distances[block], axis=None, kind="stable")]
            candidates = np.append(nearest_first, np.arange(max(block.start - self.NEAR, 0), block.start)[::-1])
            near = list(dict.fromkeys(candidates[candidates < block.start].tolist()))[: self.NEAR]
            self._runs.append((np.concatenate([landmarks, others[near], others[block]]), len(landmarks) + len(near)))

    def _coordinates(self, covariance: Covariance) -> Array:
        """Return a few coordinates in which near rows are alike to the kernel, or else in their features."""
        X, kernel = self.rows.X, covariance.bound
        points = kernel.places(X) if kernel.traits.place_width else X
        if points.shape[1] <= self._MOST_COORDINATES:
            return points @ np.eye(points.shape[1])
        return points @ np.random.default_rng(0).standard_normal((points.shape[1], self._MOST_COORDINATES))

    def _few_runs(self) -> list[tuple[Array, int]]:
        return self._runs[:: math.ceil(2 * len(self.rows) / _FIRST_ROWS)]

    def _prepared(self, run: tuple[Array, int]) -> _Innovations:
        index, given = run
        X = self.rows.X[index]
        values = self._values(index)

        def innovations(covariance: Covariance) -> tuple[Array, Array]:
            matrix = covariance.bound.tile(X, X).matrix()
            matrix.flat[:: len(matrix) + 1] += covariance.noise(self.rows, index)
            factor = shifted_cholesky(matrix, 0.0, 1)
            whitened = solve_triangular(factor, values, lower=True, check_finite=False)
            return 2 * np.log(factor.diagonal()[given:]), whitened[given:]

        return innovations
