"""Adding rows to a local model. They join their nearest cells, and only those are solved again, stage after stage.

The kernels, the penalties, the stages' weights, any global or additive part and any link stay as they are.
"""

from dataclasses import replace
from functools import partial
from typing import Any

from krr_dask._data.rows import Rows
from krr_dask._model.model import Model
from krr_dask._plan.shape import Work
from krr_dask._runtime.context import Context
from krr_dask._settings import Settings
from krr_dask._solvers.base import Exported, RidgeProblem, Solution, Solver
from krr_dask._solvers.capabilities import Capability
from krr_dask._solvers.growth import Growth, Planner
from krr_dask._solvers.local.basis import StagedBasis
from krr_dask._solvers.local.cell_solvers import CellSolver, ExactCells
from krr_dask._solvers.local.global_part import all_less_global
from krr_dask._solvers.local.posterior import CellEvidence
from krr_dask._solvers.local.records import as_records, none_of
from krr_dask._solvers.local.scores import has_stages
from krr_dask._solvers.local.sizes import Sizes
from krr_dask._solvers.local.solver import prior_rows, solution_from
from krr_dask._solvers.local.solving import grow_stage, residual_records, where_files_are_seen
from krr_dask._solvers.local.stage import Stage
from krr_dask._solvers.method import Plan, Training
from krr_dask._space.clustering import cluster_count
from krr_dask._types import Array
from krr_dask.errors import InputError


class _GrowingSolver(Solver):
    def __init__(self, model: Model, training: Training, sizes: Sizes) -> None:
        assert isinstance(model.basis, StagedBasis)
        self.rows = training.rows
        self.size = len(model.coefficients)
        self._model = model
        self._basis = model.basis
        self._active = training.active
        self._sizes = sizes

    def _cell_solver(self, stage: Stage, settings: Settings) -> CellSolver:
        scoring = self._basis.scoring
        fields: dict[str, Any] = {"kernel": stage.kernel, "layout": stage.layout, "alphas": stage.alphas[None]}
        if scoring is not None and has_stages(settings):
            is_first = stage is self._basis.first_of_cells
            return scoring.cell_solver(settings, is_first, may_round=len(stage.partition) > 1, **fields)
        prior = None
        if cluster_count(self._active, stage.cell_size) > 1:
            prior = prior_rows(settings, self._model.required(CellEvidence))
        return ExactCells(settings=settings, prior=prior, **fields)

    def _grow(self, context: Context, settings: Settings) -> Solution:
        context = where_files_are_seen(context)
        model, scoring = self._model, self._basis.scoring
        rows = self.rows if scoring is None else self.rows.map(partial(scoring.scored, settings=settings))
        # As held-out rows, they get from each stage the prediction that it made before it had them.
        records = as_records(rows, training=none_of)
        solution = Solution.exact(model.coefficients, model.intercept)
        stages = []
        for number, (stage, weights) in enumerate(zip(self._basis.stages, model.coefficients, strict=True)):
            if stage.is_global:
                stages.append(stage)
                records = all_less_global(records, stage)
                continue
            solver = self._cell_solver(stage, settings)
            # The cells of a given kernel keep their intercepts as differences from the model's.
            shift = 0 if solver.validates else model.intercept
            additive = self._basis.additive if stage is self._basis.first_of_cells else None
            stage = replace(stage, intercepts=stage.intercepts + shift)
            grown = grow_stage(context.within(f"stage{number}"), stage, records, solver, self._sizes)
            stages.append(replace(grown.stage, intercepts=grown.stage.intercepts - shift))
            if solver.validates:
                records = residual_records(grown, weights, additive, only_held_out=True)
            else:
                solution = solution_from(grown.sums, model.intercept)
        self._basis = replace(self._basis, stages=tuple(stages))
        return solution.replace(signal=self._signal(solution))

    def _signal(self, solution: Solution) -> Array:
        """Return what gives the signal variance: that of one cell afresh, and otherwise the one that the model has."""
        if self._basis.scoring is None and len(self._basis.first_of_cells.partition) == 1:
            return solution.signal
        return self._model.signal_variance * self._active

    def solve(self, context: Context, problem: RidgeProblem) -> Solution:
        return self._grow(context, self._model.settings)

    def solved(self, context: Context, name: str, problem: RidgeProblem) -> Solution:
        return self.solve(context.within(name), problem)

    def minimise_all(self, context: Context, rows: Rows, settings: Settings, alphas: Array) -> Solution:
        return self._grow(context, settings)

    def scored(self, context: Context, rows: Rows, image: Array, intercept: Array, keep: bool = False) -> Rows:
        raise NotImplementedError("Nothing is held out when rows are added.")

    def export(self, context: Context, coefficients: Array, with_posterior: bool) -> Exported:
        return Exported(self._basis.lasting(context), coefficients, (self._model.required(CellEvidence),))


class LocalGrowth(Growth):
    def __init__(self, model: Model) -> None:
        if model.trend is not None:
            raise InputError(Capability.TREND_AND_ADDED_ROWS.refusal.format(subject="the local solver") + " Call fit.")
        assert isinstance(model.basis, StagedBasis)
        self._model = model
        self._stage = model.basis.first_of_cells

    @property
    def summarised_rows(self) -> int:
        return int(self._stage.table.sizes.sum())

    def settings(self, fitted: Settings) -> Settings:
        return fitted.replace(solver=self._model.facts.solver)

    def plans(self, plan: Planner, settings: Settings, rows: int) -> list[Plan]:
        best = plan(settings.replace(cell_size=self._stage.cell_size), Work(earlier_rows=self.summarised_rows))[0]
        return [replace(best, reason=self._model.facts.reason)]

    def solver(self, context: Context, plan: Plan, training: Training) -> Solver:
        return _GrowingSolver(self._model, training, Sizes.of(plan.request, self._stage.cell_size))
