"""Fitting in stages, as in boosting: each learns a kernel for the left-out residuals of those before it.

Some rows are held out throughout. Each cell is solved with and without them, so they decide which stages are kept,
and calibrate the model, and are still part of it.
"""

import logging
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from krr_dask._data.rows import Block, Rows, dense
from krr_dask._records import Record, stored
from krr_dask._runtime.context import Context
from krr_dask._runtime.stages import once
from krr_dask._solvers.local.basis import MOST_STAGES
from krr_dask._solvers.local.cell_solvers import CellSolver, ExactCells, ValidatedRidge
from krr_dask._solvers.local.clustering import cluster_count
from krr_dask._solvers.local.global_part import global_stage, less_global
from krr_dask._solvers.local.posterior import CellEvidence
from krr_dask._solvers.local.records import Layout
from krr_dask._solvers.local.scores import is_least_squares
from krr_dask._solvers.local.sizes import Sizes
from krr_dask._solvers.local.solver import prior_rows
from krr_dask._solvers.local.solving import SolvedStage, residual_records, solve_stage
from krr_dask._solvers.local.stage import Stage
from krr_dask._tiles.base import spans
from krr_dask._training.problem import Problem
from krr_dask._tuning.learned.design import Design
from krr_dask._tuning.learned.terms import Learned
from krr_dask._tuning.path import PenaltyGrid, ridge_weight
from krr_dask._tuning.staged.choosing import (
    HOPELESS_NOISE,
    KernelChoice,
    Penalties,
    StageKernel,
    bound,
    records_at,
    searched_penalties,
)
from krr_dask._tuning.staged.schedule import Schedule
from krr_dask._tuning.staged.trials import Trials
from krr_dask._types import Array, State
from krr_dask.kernels._base import Kernel

_log = logging.getLogger("krr_dask")
#: A later stage is solved if it takes this share off the squared error of the trial cells, and kept if it takes this
#: share off that of the held-out rows. Another is tried only after one that gains the third share.
_PROMISING, _WORTH_KEEPING, _WORTH_ANOTHER = 0.005, 0.003, 0.02
#: Past this share of the targets' variance, what a stage leaves is too little to look for structure in.
_NOTHING_LEFT = 1e-6
_HELD_OUT_TASK_ROWS = 1024


@dataclass(frozen=True)
class _HeldOutValues(Record):
    values: Array = stored("values")


def _predicted(stage: Stage, X: Array) -> Array:
    return stage.predict(X)


class StagedFit:
    """The stages so far, with what they leave of the records and of the held-out rows."""

    def __init__(
        self,
        problem: Problem,
        design: Design,
        schedule: Schedule,
        records: Rows,
        held_out: Block,
        evidence: CellEvidence,
    ) -> None:
        self._problem = problem
        self._design = design
        self._schedule = schedule
        self._records = records
        self._held_out = held_out
        self._evidence = evidence
        self._layout = Layout(problem.rows.features, problem.rows.targets)
        self._is_ridge = is_least_squares(problem.settings)
        variances = np.average(held_out.y**2, axis=0, weights=held_out.w)
        # Each target of a regression counts alike, and a rare class for less, as it does in the loss.
        units = np.full(len(variances), variances.mean()) if problem.settings.classifies else variances
        self._importance = np.divide(1, units * len(units), out=np.zeros(len(units)), where=units > 0)
        self.stages: list[Stage] = []
        self.weights: list[Array] = []
        #: The sum of the stages at the held-out rows, each stage solved without them.
        self.values = np.zeros(held_out.y.shape)
        #: Of the first stage of cells: its kernel, its penalties' scores, its cells' sums, and the errors after it.
        self.kernel: Kernel
        self.penalties: Penalties
        self.sums: State
        self.first_errors: Array

    def _total(self, scores: Array) -> float:
        return float(scores @ self._importance if self._is_ridge else scores.mean())

    def errors(self, values: Array | float = 0.0) -> Array:
        """Return each target's mean squared error on the held-out rows, with these values added to the stages' sum."""
        return np.average((self._held_out.y - self.values - values) ** 2, axis=0, weights=self._held_out.w)

    def _solver(self, kernel: Kernel, alphas: Array | float) -> CellSolver:
        shared: dict[str, Any] = {
            "kernel": bound(self._problem, kernel),
            "layout": self._layout,
            "alphas": np.full((1, self._layout.targets), alphas),
        }
        if self._is_ridge:
            return ValidatedRidge(**shared, may_round=cluster_count(self._records.count, self._schedule.cell_size) > 1)
        settings = self._problem.settings
        return ExactCells(**shared, settings=settings, prior=prior_rows(settings, self._evidence), validates=True)

    def _alpha(self, noise: float) -> float:
        """Return the penalty that goes with a learned noise."""
        weight = float(self._evidence.row_weight[0])
        return noise * weight * (1.0 if self._is_ridge else ridge_weight(self._problem, self._held_out))

    def _best(self, penalties: Penalties) -> tuple[float, float]:
        """Return the least total score, and its penalty."""
        return min(
            (self._total(scores), float(alpha))
            for scores, alpha in zip(penalties.scores, penalties.alphas, strict=True)
        )

    def _learned(self, context: Context, number: int) -> StageKernel:
        def score(learned: Learned, cells: list[Array]) -> float:
            solver = self._solver(learned.kernel, self._alpha(learned.noise))
            return self._total(Trials(context, self._problem.settings, cells).scores(solver)[0])

        choice = KernelChoice(
            self._problem,
            self._design,
            self._schedule,
            self._records,
            self._problem.seed + 1 + number,
            number > 0,
            score,
        )
        return once(context, "kernel", StageKernel, choice.learned)

    def _tried(
        self, context: Context, name: str, records: Rows, learned: StageKernel, given: PenaltyGrid | None
    ) -> Penalties:
        """Return the scores of some penalties on the trial cells."""

        def tried(inner: Context) -> Penalties:
            cells = records_at(inner, records, learned.trial_rows)
            trials = Trials(inner, self._problem.settings, cells)

            def score(alpha: float) -> Array:
                return trials.scores(self._solver(learned.kernel, alpha))[0]

            if given is None:
                found = searched_penalties(score, self._total, self._alpha(learned.noise))
            else:
                found = {alpha: score(alpha) for alpha in given.alphas}
            rows = np.vstack(cells)
            unexplained = np.average(rows[:, self._layout.y] ** 2, axis=0, weights=rows[:, self._layout.w])
            return Penalties(np.sort(list(found)), np.array([found[alpha] for alpha in sorted(found)]), unexplained)

        with context.progress.stage("validation"):
            return once(context, name, Penalties, tried)

    def _held_out_values(self, context: Context, stage: Stage) -> Array:
        def predicted(inner: Context) -> _HeldOutValues:
            X = dense(self._held_out.X)
            # Rows of one region go to one task, which then visits few cells.
            order = np.arange(len(X))
            if len(stage.partition) > 1:
                regions = stage.partition.regions
                order = np.argsort(regions.assigned(regions.centred(stage.kernel.places(X)), order), kind="stable")
            shared = inner.runner.share(stage)
            tasks = ((shared, X[order[rows]]) for rows in spans(len(X), _HELD_OUT_TASK_ROWS))
            values = np.empty(self.values.shape)
            values[order] = np.vstack(inner.runner.map(_predicted, tasks))
            return _HeldOutValues(values)

        with context.progress.stage("validation"):
            return once(context, "held-out", _HeldOutValues, predicted).values

    def _shrinkage(self, values: Array) -> Array:
        """Return the one weight, between zero and one, with which these values best serve the held-out rows."""
        weighted = self._held_out.w[:, None] * self._importance * values
        weight = np.vdot(weighted, self._held_out.y - self.values) / (np.vdot(weighted, values) or 1)
        return np.full(self._layout.targets, np.clip(weight, 0, 1))

    def _keep(self, stage: Stage, weights: Array, values: Array) -> None:
        self.stages.append(stage)
        self.weights.append(weights)
        self.values = self.values + weights * values

    def _solved(self, context: Context, kernel: Kernel, alpha: float, number: int) -> tuple[SolvedStage, Array]:
        """Solve a stage, and return it with its predictions of the held-out rows."""
        sizes = Sizes.of(self._problem.plan.request, self._schedule.cell_size)
        noise = alpha / self._alpha(1.0)
        solved = solve_stage(
            context, self._records, self._solver(kernel, alpha), sizes, noise, self._problem.seed + number
        )
        targets = self._layout.targets
        return solved, self._held_out_values(context, solved.stage.with_outputs(targets, targets))

    def _with_global_part(
        self, context: Context, learned: StageKernel, alone: Penalties, given: PenaltyGrid | None
    ) -> Penalties:
        """Fit a global part, and keep it if the trial cells gain by it. Return the scores of their penalties."""
        problem = self._problem
        training = replace(problem.training, kernel=bound(problem, learned.kernel))
        stage = global_stage(
            context, training, self._records, self._alpha(learned.noise), self._schedule.global_centers
        )
        weights = np.ones(self._layout.targets)
        records = less_global(self._records, stage, weights)
        beneath = self._tried(context, "penalties-beneath", records, learned, given)
        _log.debug(
            "The trial cells score %.5g alone, and %.5g above a global part.",
            self._best(alone)[0],
            self._best(beneath)[0],
        )
        if self._best(beneath)[0] >= self._best(alone)[0]:
            return alone
        self._records = records
        self._keep(stage, weights, self._held_out_values(context.within("global"), stage))
        return beneath

    def add_first(self, context: Context, given: PenaltyGrid | None) -> None:
        """Add the first stage of cells, after a global part if that helps. It is kept whatever it gains."""
        learned = self._learned(context, 0)
        self.kernel = learned.kernel
        self.penalties = self._tried(context, "penalties", self._records, learned, given)
        if self._schedule.global_centers:
            self.penalties = self._with_global_part(context, learned, self.penalties, given)
        solved, values = self._solved(context, learned.kernel, self._best(self.penalties)[1], 0)
        # Alone it is the model, and one cell is to give the exact one.
        weights = self._shrinkage(values) if self.stages else np.ones(self._layout.targets)
        _log.debug(
            "Before the first stage %.5g; noise %.3g, alpha %.3g, weight %.3g",
            self._total(self.errors()),
            learned.noise,
            self._best(self.penalties)[1],
            weights[0],
        )
        self._keep(solved.stage.with_outputs(0, self._layout.targets), weights, values)
        self._records = residual_records(solved, weights)
        self.sums = solved.sums
        self.first_errors = self.errors()
        _log.info("The first stage leaves %.3g of the held-out variance.", self._total(self.first_errors))

    def add_another(self, context: Context, number: int) -> bool:
        """Add a stage if it helps, and return whether yet another is worth trying."""
        before = self._total(self.errors())
        if before < _NOTHING_LEFT or len(self.stages) == MOST_STAGES:
            return False
        learned = self._learned(context, number)
        if learned.noise > HOPELESS_NOISE:
            _log.info("Stage %d learns that only noise is left.", number + 1)
            return False
        penalties = self._tried(context, "penalties", self._records, learned, None)
        score, alpha = self._best(penalties)
        _log.debug(
            "Trial %.5g of %.5g; noise %.3g, alpha %.3g",
            score,
            self._total(penalties.unexplained),
            learned.noise,
            alpha,
        )
        if score > (1 - _PROMISING) * self._total(penalties.unexplained):
            _log.info("Stage %d finds nothing more in its trial cells.", number + 1)
            return False
        solved, values = self._solved(context, learned.kernel, alpha, number)
        weights = self._shrinkage(values)
        gain = 1 - self._total(self.errors(weights * values)) / before
        _log.info("Stage %d takes %.1f%% off the held-out squared error.", number + 1, 100 * gain)
        if gain < _WORTH_KEEPING:
            return False
        stage = replace(solved.stage.with_outputs(0, self._layout.targets), definition=learned.kernel)
        self._keep(stage, weights, values)
        self._records = residual_records(solved, weights)
        return gain >= _WORTH_ANOTHER
