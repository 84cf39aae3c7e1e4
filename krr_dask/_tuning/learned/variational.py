"""Learning the kernel from few rows, by variational Bayes.

The kernel has hundreds of parameters, and the best values for a small table mostly fit its noise. So each parameter
gets a Gaussian prior, and a Gaussian approximation of its posterior, whose mean is kept. Every step takes its gradient
at a random draw from that posterior (Blundell et al., 2015), so a gain that needs finely set parameters is not taken.
The priors' widths are learned as well. On few or noisy rows, all therefore stays near the start, and the variances
decide between a smooth function, a linear one and a constant.
"""

import math
from collections.abc import Sequence

import numpy as np

from krr_dask._runtime.context import Context
from krr_dask._runtime.stages import CheckpointedLoop
from krr_dask._tuning.learned.adam import ROUND, Adam, AdamState
from krr_dask._tuning.learned.earlier import EarlierKernel
from krr_dask._tuning.learned.effort import TWO_FORMS, Effort
from krr_dask._tuning.learned.objectives import (
    held_out_error,
    inverted,
    likelihood_sensitivity,
    residual_kurtosis,
    same_group,
)
from krr_dask._tuning.learned.pool import NearestRows, Pool
from krr_dask._tuning.learned.terms import Learned, LinearTerm, Role, TermSum, WarpedTerm
from krr_dask._types import Array
from krr_dask.kernels._similarity import Linear

#: The priors' deviations. A feature's relevance is a log scale that all the terms share.
_DEVIATIONS = {
    Role.VARIANCE: 2.0,
    Role.COMMON_SCALE: 1.0,
    Role.SCALE: 0.3,
    Role.SLOPE: 0.5,
    Role.MIXING: 0.1,
    Role.LINEAR_SCALE: 1.0,
    Role.NOISE: 3.0,
    Role.RELEVANCE: 0.6,
}
#: The roles whose priors widen or narrow with what their parameters show, and how many parameters the above count as.
_ADAPTED, _PRIOR_COUNT = (Role.SCALE, Role.SLOPE, Role.MIXING, Role.LINEAR_SCALE, Role.RELEVANCE), 2
#: The prior means of the log variance of a term, of a group's offset, and of the noise. The targets' variance is one.
_TERM_VARIANCE, _GROUP_VARIANCE, _NOISE = -1.5, -3.0, -1.0
_LEAST_NOISE = 1e-6
#: The held-out error's share of the objective, beside the likelihood: with one batch of rows, and with very many.
_LEAST_HELD_OUT, _MOST_HELD_OUT = 0.3, 0.7
#: The kernels that its terms warp.
PROFILES = (*(form.kernel for form in TWO_FORMS), Linear())


def step_count(effort: Effort, rows: int) -> int:
    """Return the steps for a pool of so many rows. They are more where a batch holds only some of those."""
    steps = effort.steps * 2 / 3 * math.sqrt(max(1, rows / effort.rows))
    return ROUND * math.ceil(steps / ROUND)


class Variational:
    """The *parameters* are those of the terms, the log variances of groups and of the noise, and the relevances.

    They are measured from the priors' means. Adam's point holds their posterior means, and then their log deviations.
    """

    def __init__(self, pool: Pool, effort: Effort, seed: Sequence[int]) -> None:
        rows, features = pool.rows, pool.rows.X.shape[1]
        self._spread = float(np.mean(rows.y**2)) or 1.0
        self._pool, self._rows = pool, rows.replace(y=rows.y / math.sqrt(self._spread))
        self._seed, self._batch_rows = seed, min(effort.rows, len(pool))
        terms = [WarpedTerm(form, rows.X) for form in TWO_FORMS]
        self.sum = TermSum([*terms, LinearTerm(rows.X)])
        self._roles = np.concatenate([self.sum.roles, np.full(2, Role.NOISE), np.full(features, Role.RELEVANCE)])
        self._prior_means = np.append(self.sum.start, [_GROUP_VARIANCE, _NOISE])
        self._prior_means[np.flatnonzero(self._roles == Role.VARIANCE)] = _TERM_VARIANCE
        self._scales = np.flatnonzero(np.isin(self._roles, [Role.SCALE, Role.LINEAR_SCALE])).reshape(-1, features)
        self._deviations = np.array([_DEVIATIONS[role] for role in Role])[self._roles]
        self._deviations[self._roles == Role.MIXING] *= terms[0].mixing_freedom
        self._units = np.minimum(self._deviations, 1)
        self.start = np.append(np.zeros(len(self._roles)), np.full(len(self._roles), -1.0))
        rates = effort.rate * np.append(self._units, np.full(len(self._roles), 0.7))
        self.steps = step_count(effort, len(pool))
        self._adam = Adam(rates, self.steps, 0.8, 0.95)
        unseen = 1 - self._batch_rows / len(pool)
        self.held_out_share = _LEAST_HELD_OUT + (_MOST_HELD_OUT - _LEAST_HELD_OUT) * unseen

    def start_from(self, earlier: EarlierKernel) -> None:
        """Start from an earlier kernel, whose variance is scaled to suit a batch of these targets."""
        values = np.append(self.sum.resumed(earlier), [_GROUP_VARIANCE, math.log(earlier.noise)])
        batch = self._rows.take(slice(None, None, len(self._pool) // self._batch_rows))
        covariance = self.sum.matrix(values, batch.X)[0] + np.diag((earlier.noise + _LEAST_NOISE) / batch.w)
        variance = np.mean(batch.y * (inverted(covariance) @ batch.y))
        values[[*np.flatnonzero(self._roles == Role.VARIANCE), -1]] += math.log(variance or 1)
        self.start[: len(values)] = values - self._prior_means
        relevances = self.start[self._scales].mean(axis=0)
        self.start[self._scales] -= relevances
        self.start[len(values) : len(self._roles)] = relevances

    def values(self, parameters: Array) -> Array:
        """Return the terms' parameters and the two log variances, with the priors' means and the relevances added."""
        count = len(self._prior_means)
        values = self._prior_means + parameters[:count]
        values[self._scales] += parameters[count:]
        return values

    def gradient(self, parameters: Array, index: Array) -> tuple[float, Array, float]:
        """Return the batch's held-out error, the gradient of its objective, and the kurtosis of its residuals."""
        values, batch = self.values(parameters), self._rows.take(index)
        group_variance, noise = np.exp(values[-2:])
        covariance, by_terms = self.sum.matrix(values, batch.X)
        covariance += 1  # the intercept's prior
        covariance[np.diag_indices(len(batch))] += (noise + _LEAST_NOISE) / batch.w
        together = same_group(batch)
        if together is not None:
            covariance += group_variance * together
        inverse = inverted(covariance)
        error, sensitivity = held_out_error(inverse, batch, 0.0)
        sensitivity *= self.held_out_share
        sensitivity += (1 - self.held_out_share) * likelihood_sensitivity(inverse, batch.y)
        by_groups = 0.0 if together is None else group_variance * sensitivity[together].sum() / 2
        by_noise = noise * (sensitivity.diagonal() @ (0.5 / batch.w))
        gradient = np.append(by_terms(sensitivity), [by_groups, by_noise])
        by_relevances = gradient[self._scales].sum(axis=0)
        return error, np.append(gradient, by_relevances), residual_kurtosis(inverse, batch.y)

    def _prior_variances(self, second_moments: Array, steps: int) -> Array:
        """Return the priors' variances. After the first steps, each role's follow its posterior (empirical Bayes)."""
        variances = self._deviations**2
        if steps > self.steps // 4:
            for role in _ADAPTED:
                members = self._roles == role
                relative = second_moments[members] / variances[members]
                variances[members] *= (_PRIOR_COUNT + relative.sum()) / (_PRIOR_COUNT + len(relative))
        return variances

    def _batch(self, random: np.random.Generator, steps: int, neighborhoods: NearestRows | None) -> Array:
        """Return all the rows if they make one batch, or else by turns random ones and a row's neighbours."""
        count = len(self._pool)
        if neighborhoods is None:
            return np.arange(count)
        if steps % 4 < 2:
            return random.choice(count, self._batch_rows, replace=False)
        return neighborhoods.around(int(random.integers(count)), self._batch_rows)

    def _step(self, state: AdamState, neighborhoods: NearestRows | None) -> AdamState:
        means, log_deviations = np.split(state.point, 2)
        deviations = self._units * np.exp(log_deviations)
        # Two steps in a row use opposite draws, whose noise largely cancels in the momentum.
        random = np.random.default_rng([*self._seed, state.steps // 2])
        draw = (-1) ** state.steps * deviations * random.normal(size=len(means))
        error, gradient, kurtosis = self.gradient(means + draw, self._batch(random, state.steps, neighborhoods))
        # Heavy tails make the rows less informative than Gaussian ones, and a batch stands for the whole pool.
        gradient *= math.sqrt(2 / max(kurtosis - 1, 2))
        gradient *= max(1, self._pool.worth / self._batch_rows)
        prior_variances = self._prior_variances(means**2 + deviations**2, state.steps)
        by_means = gradient + means / prior_variances
        by_log_deviations = gradient * draw + deviations**2 / prior_variances - 1
        return self._adam.advanced(state, np.append(by_means, by_log_deviations), error)

    def _mean_values(self, point: Array) -> Array:
        return self.values(point[: len(self._roles)])

    def round(self, state: AdamState) -> AdamState:
        """Take the steps between two checkpoints."""
        neighborhoods = None
        if self._batch_rows < len(self._pool):
            neighborhoods = NearestRows(self.sum.places(self._mean_values(state.point), self._rows.X))
        for _ in range(min(ROUND, self.steps - state.steps)):
            state = self._step(state, neighborhoods)
        return state

    def learned(self, state: AdamState) -> Learned:
        """Return the kernel at the posterior mean."""
        values = self._mean_values(state.average)
        group_variance, noise = np.exp(values[-2:])
        if same_group(self._rows) is not None:  # rows that are alike share their group's offset, so it averages less
            noise += group_variance * len(self._pool) / self._pool.worth
        return self.sum.learned(values, noise + _LEAST_NOISE, state.usual_error * self._spread)


def run_together(context: Context, learners: list[Variational]) -> list[Learned]:
    """Run the learners side by side on the driver's threads, or go on from their checkpoints."""
    loops = [CheckpointedLoop(context, f"variational{number}", AdamState) for number in range(len(learners))]
    states = [loop.saved() or AdamState.at(learner.start) for loop, learner in zip(loops, learners, strict=True)]
    total = sum(learner.steps for learner in learners)
    done = sum(state.steps for state in states)
    context.progress.resumed(done % total, "step")
    while done < total:
        states = context.runner.local.map(Variational.round, zip(learners, states, strict=True))
        done = sum(state.steps for state in states)
        for loop, state in zip(loops, states, strict=True):
            loop.record(state, f"step {done} of {total}", done / total)
    return [learner.learned(state) for learner, state in zip(learners, states, strict=True)]
