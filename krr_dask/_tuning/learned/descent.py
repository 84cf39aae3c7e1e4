"""Learning the kernel from many rows, by stochastic descent on the leave-one-out error of small batches.

Each step has a batch of random rows, which shows the long ranges, and one of a random row's nearest neighbours, which
shows what the whole fit will see. The marginal likelihood in place of that error leaves skewed targets a fifth worse.
"""

import copy
import math
from dataclasses import replace

import numpy as np

from krr_dask._runtime.context import Context
from krr_dask._runtime.stages import CheckpointedLoop
from krr_dask._tuning.learned.adam import ROUND, Adam, AdamState
from krr_dask._tuning.learned.earlier import EarlierKernel
from krr_dask._tuning.learned.effort import Effort
from krr_dask._tuning.learned.objectives import held_out_error, inverted
from krr_dask._tuning.learned.pool import NearestRows, Pool
from krr_dask._tuning.learned.terms import Learned, Role, TermSum, WarpedTerm
from krr_dask._types import Array

#: The name of its checkpoint.
STAGE = "descent"
#: The noise is at least this share of the kernel's variance.
_LEAST_NOISE = 1e-7
#: A batch's error counts relative to itself plus this share of the usual one, so that easy batches do not rule.
_USUAL_SHARE = 0.5
#: The most by which a narrow start raises the logarithm of the scales.
_MOST_NARROWING = 2.5


class Descent:
    """A point holds the terms' parameters, and last the logarithm of the noise."""

    def __init__(self, pool: Pool, effort: Effort, seed: int) -> None:
        self._pool, self._seed, self._batch_rows = pool, seed, min(effort.rows, len(pool))
        self._terms = [WarpedTerm(form, pool.rows.X) for form in effort.forms]
        self.sum = TermSum(self._terms)
        self.start = np.append(self.sum.start, -2.0)
        rates = effort.rate * np.hstack([*(term.rates for term in self._terms), 1.0])
        self._adam = Adam(rates, effort.steps, 0.85, 0.98)
        self._end = self.start
        #: For each batch of a step, whether it is one of nearest neighbours.
        self._are_near = False, True

    def start_narrow(self) -> None:
        """Start with scales at which a row's nearest neighbour is one unit away, and with more noise than signal.

        That suits residuals, whose broad structure is gone. From the usual start, they look like pure noise.
        """
        places = self._terms[0].places(self._terms[0].start, self._pool.rows.X)
        distance = NearestRows(places).typical_distance()
        self.start[:-1][self.sum.roles == Role.COMMON_SCALE] += np.clip(
            -math.log(distance + 1e-300), 0, _MOST_NARROWING
        )
        self.start[-1] = 1.0

    def start_from(self, earlier: EarlierKernel) -> Learned:
        """Start from an earlier kernel, and return that as it is on today's features."""
        self.start = self._end = np.append(self.sum.resumed(earlier), math.log(earlier.noise))
        return self.sum.learned(self.start, earlier.noise, 0.0)

    def continued(self, pool: Pool, steps: int) -> "Descent":
        """Return a descent that goes on from where ``run`` ended, with the same knots, on neighbourhoods.

        Random rows of those show nothing, so both of its batches are of nearest neighbours.
        """
        later = copy.copy(self)
        later._pool = pool
        later._batch_rows = min(self._batch_rows, len(pool))
        later._adam = replace(self._adam, steps=steps)
        later.start = self._end
        later._are_near = True, True
        return later

    def noise(self, point: Array) -> float:
        return math.exp(point[-1]) + _LEAST_NOISE * self.sum.variance(point)

    def gradient(self, point: Array, index: Array, offset: float) -> tuple[float, Array]:
        """Return the held-out error of the batch at these positions, and the objective's gradient."""
        batch = self._pool.rows.take(index)
        covariance, by_terms = self.sum.matrix(point, batch.X)
        covariance[np.diag_indices(len(batch))] += self.noise(point) / batch.w
        error, sensitivity = held_out_error(inverted(covariance), batch, offset)
        by_noise = math.exp(point[-1]) * (sensitivity.diagonal() @ (0.5 / batch.w))
        return error, np.append(by_terms(sensitivity), by_noise)

    def _prior_gradient(self, point: Array) -> Array:
        """Return one batch's share of the priors' gradient."""
        pairs = zip(self._terms, self.sum.split(point), strict=True)
        gradient = np.hstack([*(term.prior_gradient(parameters) for term, parameters in pairs), 0.0])
        return gradient * self._batch_rows / len(self._pool)

    def _batches(self, steps: int, number: int, neighborhoods: NearestRows) -> Array:
        """Return the positions of the first or the second batch of each step of the round after so many steps."""
        count, size = len(self._pool), self._batch_rows
        generators = [np.random.default_rng([self._seed, steps + step, number]) for step in range(ROUND)]
        if not self._are_near[number]:
            return np.array([random.choice(count, size, replace=False) for random in generators])
        return neighborhoods.around_each([int(random.integers(count)) for random in generators], size)

    def round(self, context: Context, state: AdamState) -> AdamState:
        """Take the steps between two checkpoints."""
        neighborhoods = NearestRows(self.sum.places(state.point, self._pool.rows.X))
        numbers = (0, 1) if self._batch_rows < len(self._pool) else (0,)
        for positions in zip(*(self._batches(state.steps, number, neighborhoods) for number in numbers), strict=True):
            offset = _USUAL_SHARE * state.usual_error
            batches = context.runner.local.map(self.gradient, [(state.point, index, offset) for index in positions])
            errors, gradients = zip(*batches, strict=True)
            gradient = np.mean(gradients, axis=0) + self._prior_gradient(state.point)
            state = self._adam.advanced(state, gradient, float(np.mean(errors)))
        return state

    def run(self, context: Context) -> Learned:
        """Learn the kernel, or go on from a checkpoint."""
        total = self._adam.steps
        loop = CheckpointedLoop(context, STAGE, AdamState, "step")
        state = loop.resume(lambda: AdamState.at(self.start), lambda saved: saved.steps % total)
        while state.steps < total:
            state = self.round(context, state)
            loop.record(state, f"step {state.steps} of {total}", state.steps / total)
        self._end = state.average
        return self.sum.learned(state.average, self.noise(state.average), state.usual_error)
