"""Fitting in stages, as in boosting: each learns a kernel for the left-out residuals of those before it.

Some rows are held out throughout. Each cell is solved with and without them, so they decide which stages are kept,
and calibrate the model, and are still part of it.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np

from krr_dask._data.rows import Block, Rows, dense
from krr_dask._runtime.context import Context
from krr_dask._runtime.stages import once
from krr_dask._solvers.local.additive import AdditiveFit, AdditivePart, fit_additive, stepped
from krr_dask._solvers.local.basis import MOST_STAGES
from krr_dask._solvers.local.cell_solvers import CellSolver, ExactCells
from krr_dask._solvers.local.global_part import all_less_global, global_stage, less_global
from krr_dask._solvers.local.posterior import CellEvidence
from krr_dask._solvers.local.records import Layout
from krr_dask._solvers.local.scores import Scoring, has_stages, starts_by_newton
from krr_dask._solvers.local.sizes import Sizes
from krr_dask._solvers.local.solver import prior_rows
from krr_dask._solvers.local.solving import SolvedStage, residual_records, solve_stage
from krr_dask._solvers.local.stage import Stage
from krr_dask._space.clustering import cluster_count
from krr_dask._training.problem import Problem
from krr_dask._tuning.learned.design import Design
from krr_dask._tuning.learned.earlier import WarmStart
from krr_dask._tuning.learned.terms import Learned
from krr_dask._tuning.path import PenaltyGrid, ridge_weight
from krr_dask._tuning.staged.choosing import HOPELESS_NOISE, KernelChoice, StageKernel, bound, records_at
from krr_dask._tuning.staged.held_out import HeldOut
from krr_dask._tuning.staged.schedule import GLOBAL_ROWS, TRIED_GLOBAL_ROWS, Schedule
from krr_dask._tuning.staged.trials import Penalties, searched, trial_scores
from krr_dask._types import Array, State
from krr_dask.kernels._base import Kernel

_log = logging.getLogger("krr_dask")
#: A later stage is solved if it takes this share off the squared error of the trial cells, and kept if it takes this
#: share off that of the held-out rows. Another is tried only after one that gains the third share.
_PROMISING, _WORTH_KEEPING, _WORTH_ANOTHER = 0.005, 0.003, 0.05
#: A global part is kept if it takes this share off the squared error of the trial cells.
_GLOBAL_GAIN = 0.002
#: Under this share of the targets' variance, what a stage leaves is too little to look for structure in.
_NOTHING_LEFT = 1e-6
_ADDITIVE_NEWTON_STEPS = 2


@dataclass(frozen=True)
class FirstStage:
    """What the model reports of its first stage of cells."""

    kernel: Kernel
    #: The scores and the best penalty of the cells alone, and the penalty that they have above any global part.
    penalties: Penalties
    alpha: float
    solved_alpha: float
    sums: State
    #: The held-out rows' squared errors after it.
    errors: Array


class StagedFit:
    """The stages so far, with what they leave of the records and of the held-out rows."""

    def __init__(
        self,
        problem: Problem,
        design: Design,
        schedule: Schedule,
        scoring: Scoring,
        records: Rows,
        held_out: Block,
        start: WarmStart | None,
    ) -> None:
        self._problem = problem
        self._design = design
        self._schedule = schedule
        self._scoring = scoring
        self._records = records
        self._start = start
        self._layout = Layout(problem.rows.features, problem.rows.targets)
        self._row_weight = problem.survey.weight / problem.survey.active
        self._held_out_weight = held_out.w.sum()
        self.evidence = CellEvidence(scoring.target_means, np.array([self._row_weight]))
        self.held_out = HeldOut.of(held_out, problem.settings.classifies)
        self.stages: list[Stage] = []
        self.weights: list[Array] = []
        self.additive: AdditivePart | None = None

    @property
    def _is_first(self) -> bool:
        return all(stage.is_global for stage in self.stages)

    @property
    def _is_least_squares(self) -> bool:
        """Whether the next stage minimises the squared error."""
        settings = self._problem.settings
        return has_stages(settings) and not (self._is_first and starts_by_newton(settings, self._layout.targets))

    def _total(self, scores: Array) -> float:
        return self.held_out.total(scores) if self._is_least_squares else float(scores.mean())

    def _best(self, penalties: Penalties) -> tuple[float, float]:
        """Return the least total score, and its penalty."""
        return min(zip(map(self._total, penalties.scores), penalties.alphas.tolist(), strict=True))

    @property
    def _ridge_weight(self) -> float:
        """The mean weight of a row in the next stage's ridge problems."""
        rows = self.held_out.rows
        if not self._is_least_squares:
            return self._row_weight * ridge_weight(self._problem, rows)
        return self._row_weight * rows.w.sum() / self._held_out_weight

    def _solver(self, kernel: Kernel, alpha: float) -> CellSolver:
        settings = self._problem.settings
        fields: dict[str, Any] = {
            "kernel": bound(self._problem, kernel),
            "layout": self._layout,
            "alphas": np.full((1, self._layout.targets), alpha),
        }
        if not has_stages(settings):
            return ExactCells(settings=settings, prior=prior_rows(settings, self.evidence), validates=True, **fields)
        may_round = cluster_count(self._records.count, self._schedule.cell_size) > 1
        return self._scoring.cell_solver(settings, self._is_first, may_round=may_round, **fields)

    def _learned(self, context: Context, number: int) -> StageKernel:
        def score(learned: Learned, cells: list[Array]) -> float:
            solver = self._solver(learned.kernel, learned.noise * self._ridge_weight)
            return self._total(trial_scores(context, solver, cells))

        seed = self._problem.seed + 1 + number
        earlier = self._start.kernel(number, self._ridge_weight) if self._start else None
        choice = KernelChoice(
            self._problem, self._design, self._schedule, self._records, seed, number > 0, score, earlier
        )
        return once(context, "kernel", StageKernel, choice.learned)

    def _trial_cells(self, context: Context, learned: StageKernel) -> Callable[[], list[Array]]:
        """Return a function that gives the records of the trial cells, and reads them when it is first called."""
        return cache(partial(records_at, context, self._records, learned.trial_rows))

    def _tried(
        self, context: Context, trial_cells: Callable[[], list[Array]], learned: StageKernel, given: PenaltyGrid | None
    ) -> Penalties:
        """Return the scores on the trial cells of the given penalties, or of those that a search comes to."""

        def tried(inner: Context) -> Penalties:
            cells = trial_cells()

            def score(alpha: float) -> Array:
                return trial_scores(inner, self._solver(learned.kernel, alpha), cells)

            if given is None:
                found = searched(score, self._total, learned.noise * self._ridge_weight)
            else:
                found = {alpha: score(alpha) for alpha in given.alphas}
            rows = self._layout.block(np.vstack(cells))
            unexplained = np.average(rows.y**2, axis=0, weights=rows.w)
            return Penalties(np.sort(list(found)), np.array([found[alpha] for alpha in sorted(found)]), unexplained)

        with context.progress.stage("validation"):
            return once(context, "penalties", Penalties, tried)

    def _solved(self, context: Context, kernel: Kernel, alpha: float, number: int) -> tuple[SolvedStage, Array]:
        """Solve a stage, and return it with its predictions of the held-out rows."""
        sizes = Sizes.of(self._problem.plan.request, self._schedule.cell_size)
        solver = self._solver(kernel, alpha)
        seed = self._problem.seed + number
        solved = solve_stage(context, self._records, solver, sizes, alpha / self._ridge_weight, seed)
        targets = self._layout.targets
        return solved, self.held_out.predicted(context, solved.stage.with_outputs(targets, targets))

    def _keep(self, solved: SolvedStage, weights: Array, values: Array, definition: Kernel | None) -> None:
        """Add a stage of these weights. ``values`` are what it adds at the held-out rows."""
        additive = self.additive if self._is_first else None
        self.stages.append(replace(solved.stage.with_outputs(0, self._layout.targets), definition=definition))
        self.weights.append(weights)
        self.held_out = self.held_out.after(solved.solver, values)
        self._records = residual_records(solved, weights, additive)

    def _try_global_part(
        self,
        context: Context,
        trial_cells: Callable[[], list[Array]],
        learned: StageKernel,
        alone: Penalties,
        given: PenaltyGrid | None,
    ) -> Penalties:
        """Fit a global part, and keep it if the trial cells gain by it. Return the scores of their penalties."""
        solver = self._solver(learned.kernel, learned.noise * self._ridge_weight)
        training = replace(self._problem.training, kernel=solver.kernel)
        alpha, centers = float(solver.alphas.flat[0]), self._schedule.global_centers
        fitted = partial(
            global_stage, training=training, records=self._records, alpha=alpha, noise=learned.noise, components=centers
        )
        stage, freedom = fitted(context.within("tried"), most_rows=TRIED_GLOBAL_ROWS)
        beneath = self._tried(context, lambda: [less_global(cell, stage) for cell in trial_cells()], learned, given)
        # It has seen some of the trial cells' rows, which flatters it as generalised cross-validation says.
        optimism = (1 - freedom / training.active) ** 2
        gain = 1 - self._best(beneath)[0] / optimism / (self._best(alone)[0] or 1)
        _log.info("A global part takes %.2f%% off the squared error of the trial cells.", 100 * gain)
        if gain < _GLOBAL_GAIN:
            return alone
        if training.active > TRIED_GLOBAL_ROWS:
            stage, _ = fitted(context.within("kept"), most_rows=GLOBAL_ROWS)
        self.stages.append(stage)
        self.weights.append(np.ones(self._layout.targets))
        self.held_out = self.held_out.after(solver, self.held_out.predicted(context, stage))
        self._records = all_less_global(self._records, stage)
        return beneath

    def _try_additive_part(
        self, context: Context, solved: SolvedStage, weights: Array, values: Array
    ) -> tuple[Array, Array]:
        """Fit an additive part beside the first stage, and keep it if it helps.

        Return that stage's weights, and what both add at the held-out rows, where the stage alone has the ``values``.
        """
        cells: dict[str, Any] = {"solved": solved.solved, "solver": solved.solver}
        steps = 1 if self._is_least_squares else _ADDITIVE_NEWTON_STEPS
        fit = once(context, "tried", AdditiveFit, partial(fit_additive, **cells, steps=steps, seed=self._problem.seed))
        change = (fit.cell_weight - weights) * values + fit(dense(self.held_out.rows.X))
        without = self.held_out.after(solved.solver, weights * values)
        shrinkage = float(without.shrinkage(change)[0])
        if not without.is_clearly_better(shrinkage * change):
            _log.info("An additive part does not clearly help the held-out rows.")
            return weights, weights * values
        _log.info("An additive part helps the held-out rows.")
        fit = once(context, "kept", AdditiveFit, partial(stepped, **cells, fit=fit, with_held_out=True))
        self.additive = fit.part(shrinkage)
        return weights + shrinkage * (fit.cell_weight - weights), weights * values + shrinkage * change

    def add_first(self, context: Context, given: PenaltyGrid | None) -> FirstStage:
        """Add the first stage of cells, after a global part if that helps. It is kept whatever it gains."""
        learned = self._learned(context, 0)
        trial_cells = self._trial_cells(context, learned)
        penalties = alone = self._tried(context, trial_cells, learned, given)
        if self._schedule.global_centers:
            penalties = self._try_global_part(context.within("global"), trial_cells, learned, alone, given)
        (_, alpha), (_, solved_alpha) = self._best(alone), self._best(penalties)
        solved, values = self._solved(context, learned.kernel, solved_alpha, 0)
        weights = self.held_out.shrinkage(values) if self.stages else np.ones(self._layout.targets)
        if self._schedule.has_additive_part:
            with context.progress.stage("additive part"):
                weights, values = self._try_additive_part(context.within("additive"), solved, weights, values)
        else:
            values = weights * values
        self._keep(solved, weights, values, definition=None)
        return FirstStage(learned.kernel, alone, alpha, solved_alpha, solved.sums, self.held_out.errors())

    def add_another(self, context: Context, number: int) -> bool:
        """Add a stage if it helps, and return whether yet another is worth trying."""
        held_out = self.held_out
        before = held_out.total(held_out.errors())
        if before < _NOTHING_LEFT or len(self.stages) == MOST_STAGES:
            return False
        learned = self._learned(context, number)
        if learned.noise > HOPELESS_NOISE:
            _log.info("Stage %d learns that only noise is left.", number + 1)
            return False
        penalties = self._tried(context, self._trial_cells(context, learned), learned, None)
        score, alpha = self._best(penalties)
        if score > (1 - _PROMISING) * self._total(penalties.unexplained):
            _log.info("Stage %d finds nothing more in its trial cells.", number + 1)
            return False
        solved, values = self._solved(context, learned.kernel, alpha, number)
        weights = held_out.shrinkage(values)
        gain = 1 - held_out.total(held_out.errors(weights * values)) / before
        _log.info("Stage %d takes %.1f%% off the held-out squared error.", number + 1, 100 * gain)
        if gain >= _WORTH_KEEPING:
            self._keep(solved, weights, weights * values, learned.kernel)
        return gain >= _WORTH_ANOTHER
